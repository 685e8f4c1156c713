"""Builds Idefics3 and SmolVLM, which see a grid of tiles and then the whole picture as one more."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax import Array
from jaxtyping import Int

from intarsia.model.blocks.linear import Linear
from intarsia.model.context import LayerContext
from intarsia.model.families.llava import plain_language_model
from intarsia.model.modalities.tiles import FramedTileVision
from intarsia.model.modalities.vision import ImageItem, Layout, ProcessedImage
from intarsia.model.modalities.vit import Vit
from intarsia.model.params import Tree
from intarsia.model.spec import ModelSpec

_FENCE = "<fake_token_around_image>"


def idefics3(hf: Any) -> ModelSpec:
    vit = Vit.of(hf.vision_config)
    tile_rows = (vit.side // hf.scale_factor) ** 2
    vision = Idefics3Vision(hf.text_config.hidden_size, hf.image_token_id, vit, tile_rows, merge=hf.scale_factor)
    return plain_language_model(hf).with_vision(vision, hf.tie_word_embeddings)


@dataclass(frozen=True)
class Idefics3Vision(FramedTileVision):
    merge: int  # A row is `merge` x `merge` patches.

    def params(self) -> Tree:
        projector = Linear.of("connector.modality_projection.proj")
        return super().params() | {"projector": projector.replicated(self.hidden_size, self.vit.width * self.merge**2)}

    def __call__(self, weights: Tree, x: Array, context: LayerContext) -> Array:
        side = self.vit.side // self.merge
        x = self.vit(weights["vit"], x, context).reshape(side, self.merge, side, -1)
        return context.linear(weights["projector"], x.swapaxes(1, 2).reshape(self.tile_rows, -1))

    def processor_options(self, processor: Any, given: Mapping[str, Any], buckets: tuple[int, ...]) -> dict[str, Any]:
        return {**given, "return_row_col_info": True, "do_pad": False}

    def to_calls(self, processed: Mapping[str, Any], buckets: tuple[int, ...]) -> ProcessedImage:
        return self.tiles_to_calls(processed["pixel_values"], (1, processed["rows"][0][0], processed["cols"][0][0]))

    def expand(self, layout: Layout) -> list[ImageItem]:
        columns = layout.grid[2]
        *tiles, whole = self.rows_by_tile(layout)
        items: list[ImageItem] = []
        for tile, rows in enumerate(tiles):
            y, x = divmod(tile, columns)
            items += [f"{_FENCE}<row_{y + 1}_col_{x + 1}>", rows]
            if x + 1 == columns:
                items.append("\n")
        if tiles:
            items.append("\n")
        return items + as_whole_picture(whole)


def as_whole_picture(rows: Int[np.ndarray, " rows"]) -> list[ImageItem]:
    return [f"{_FENCE}<global-img>", rows, _FENCE]
