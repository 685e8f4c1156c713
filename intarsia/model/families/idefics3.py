"""Idefics3 and SmolVLM: a grid of tiles, then the whole picture as one more."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from jax import Array

from intarsia.model.config import DecoderConfig
from intarsia.model.families.llama import llama
from intarsia.model.vision import vit
from intarsia.model.vision.base import Cut, Layout, Segment, TiledVision
from intarsia.ops.backend import Backend

_FENCE = "<fake_token_around_image>"


def idefics3(hf: Any) -> DecoderConfig:
    tower = vit.Vit.from_transformers(hf.vision_config)
    rows = (tower.side // hf.scale_factor) ** 2
    vision = Idefics3(tower, hf.text_config.hidden_size, hf.image_token_id, rows, hf.scale_factor)
    return replace(llama(hf.text_config), vision=vision, tied_head=hf.tie_word_embeddings)


@dataclass(frozen=True)
class Idefics3(TiledVision):
    merge: int

    def sources(self) -> vit.Tree:
        shape = self.hidden_size, self.vit.width * self.merge**2
        projection = vit.module("connector.modality_projection.proj", *shape, bias=False)
        return vit.tile_sources(self.vit, final_norm=True) | {"projection": projection}

    def encode(self, backend: Backend, weights: vit.Tree, patches: Array, *more: Array) -> Array:
        side = self.vit.side // self.merge
        x = vit.encode_tile(self.vit, backend, weights, patches).reshape(side, self.merge, side, -1)
        return vit.project(x.swapaxes(1, 2).reshape(side**2, -1), weights["projection"])

    def processor_options(self, processor: Any, given: Mapping[str, Any], buckets: tuple[int, ...]) -> dict[str, Any]:
        return {**given, "return_row_col_info": True, "do_pad": False}

    def cut(self, processed: Mapping[str, Any], buckets: tuple[int, ...]) -> Cut:
        return self.cut_tiles(processed["pixel_values"], (1, processed["rows"][0][0], processed["cols"][0][0]))

    def surround(self, layout: Layout) -> list[Segment]:
        (_, _, columns), (*tiles, whole) = layout.grid, self.rows_by_tile(layout)
        segments: list[Segment] = []
        for tile, rows in enumerate(tiles):
            y, x = divmod(tile, columns)
            segments += [f"{_FENCE}<row_{y + 1}_col_{x + 1}>", rows, "\n" * (x + 1 == columns)]
        return [*segments, "\n" * bool(tiles) + f"{_FENCE}<global-img>", whole, _FENCE]
