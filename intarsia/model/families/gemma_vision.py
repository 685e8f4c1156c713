"""Gemma 3 with images, whose rows attend to each other in both directions."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from jax import Array

from intarsia.model.config import DecoderConfig
from intarsia.model.families.gemma import gemma3
from intarsia.model.vision import vit
from intarsia.model.vision.base import UNSPLIT, Cut, Layout, Segment, TiledVision
from intarsia.model.weights import Part, Source
from intarsia.ops.backend import Backend
from intarsia.ops.linear import linear


def gemma3_vision(hf: Any) -> DecoderConfig:
    tower, marks = vit.Vit.from_transformers(hf.vision_config), (hf.boi_token_id, hf.eoi_token_id)
    vision = Gemma3(tower, hf.text_config.hidden_size, hf.image_token_id, hf.mm_tokens_per_image, *marks)
    # With images, transformers does not apply final_logit_softcapping.
    return replace(gemma3(hf.text_config), vision=vision, tied_head=bool(hf.tie_word_embeddings), logit_soft_cap=None)


@dataclass(frozen=True)
class Gemma3(TiledVision):
    """The first tile is the whole picture, and the grid counts the crops of pan-and-scan."""

    start_id: int
    end_id: int

    attends_both_ways = True

    @property
    def placeholder_id(self) -> int:
        return self.start_id

    def sources(self) -> vit.Tree:
        projection = replace(Part.whole(self.hidden_size, self.vit.width), transposed=True)
        return vit.tile_sources(self.vit, final_norm=True) | {
            "pooled_norm": vit.module("multi_modal_projector.mm_soft_emb_norm", self.vit.width, bias=False),
            "projection": Source({"multi_modal_projector.mm_input_projection_weight": projection}),
        }

    def encode(self, backend: Backend, weights: vit.Tree, patches: Array, *more: Array) -> Array:
        side = int(self.tile_rows**0.5)
        x = vit.encode_tile(self.vit, backend, weights, patches)
        x = x.reshape(side, self.vit.side // side, side, -1, self.vit.width).mean((1, 3)).reshape(side**2, -1)
        return linear(vit.norm(self.vit, x, {"weight": 1 + weights["pooled_norm"]["weight"]}), weights["projection"])

    def processor_options(self, processor: Any, given: Mapping[str, Any], buckets: tuple[int, ...]) -> dict[str, Any]:
        # Defaults that transformers keeps outside the image processor.
        usual = {"min_crop_size": 256, "max_num_crops": 4, "min_ratio_to_activate": 1.2}
        named = {f"pan_and_scan_{name}": value for name, value in usual.items()}
        return {name: getattr(processor, name, None) or value for name, value in named.items()} | dict(given)

    def cut(self, processed: Mapping[str, Any], buckets: tuple[int, ...]) -> Cut:
        crops = int(processed["num_crops"][0])
        return self.cut_tiles(processed["pixel_values"], (1, 1, crops) if crops else UNSPLIT)

    def surround(self, layout: Layout) -> list[Segment]:
        def framed(rows: Segment) -> list[Segment]:
            return ["\n\n", self.start_id, rows, self.end_id, "\n\n"]

        whole, *crops = map(framed, self.rows_by_tile(layout))
        if not crops:
            return whole
        # The words that the model was trained with.
        segments: list[Segment] = [
            "Here is the original image ",
            *whole,
            " and here are some crops to help you see better",
        ]
        for crop in crops:
            segments += [" ", *crop]
        return segments
