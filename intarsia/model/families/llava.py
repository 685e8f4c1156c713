"""LLaVA 1.5, and LLaVA-NeXT, which adds a grid of tiles with its padding cut off and a row after each line."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from intarsia.model.activations import ACTIVATIONS, check_activation
from intarsia.model.config import DecoderConfig
from intarsia.model.families.llama import llama, mistral
from intarsia.model.families.qwen import qwen2
from intarsia.model.vision import vit
from intarsia.model.vision.base import UNSPLIT, Cut, Grid, Layout, Vision
from intarsia.model.weights import Part, Source
from intarsia.ops.backend import Backend

_DECODERS = {"llama": llama, "mistral": mistral, "qwen2": qwen2}


def llava(hf: Any) -> DecoderConfig:
    if hf.text_config.model_type not in _DECODERS:
        raise ValueError(f"LLaVA on {hf.text_config.model_type} is not supported; these are: {', '.join(_DECODERS)}.")
    if not isinstance(hf.vision_feature_layer, int):
        raise ValueError("A vision_feature_layer that lists several layers is not supported.")
    check_activation(hf.projector_hidden_act)
    layers = hf.vision_feature_layer % (hf.vision_config.num_hidden_layers + 1)
    tower = vit.Vit.from_transformers(hf.vision_config, layers)
    rows = tower.tokens - (hf.vision_feature_select_strategy == "default")
    shared = hf.text_config.hidden_size, hf.image_token_id
    projector = hf.projector_hidden_act, hf.multimodal_projector_bias
    vision = Llava(tower, *shared, rows, *projector)
    if hf.model_type == "llava_next":
        if rows != tower.side**2:
            raise ValueError("LLaVA-NeXT needs a vision_feature_select_strategy that leaves one row per patch.")
        vision = LlavaNext(tower, *shared, rows, *projector, tuple(map(tuple, hf.image_grid_pinpoints)))
    decoder = _DECODERS[hf.text_config.model_type](hf.text_config)
    return replace(decoder, vision=vision, tied_head=hf.tie_word_embeddings or decoder.tied_head)


@dataclass(frozen=True)
class Llava(Vision):
    activation: str
    has_bias: bool

    def sources(self) -> vit.Tree:
        return vit.tile_sources(self.vit, final_norm=False) | {
            name: vit.module(f"multi_modal_projector.{name}", self.hidden_size, width, bias=self.has_bias)
            for name, width in (("linear_1", self.vit.width), ("linear_2", self.hidden_size))
        }

    def encode(self, backend: Backend, weights: vit.Tree, patches: Array, *more: Array) -> Array:
        x = vit.encode_tile(self.vit, backend, weights, patches)[-self.tile_rows :]
        return vit.project(ACTIVATIONS[self.activation](vit.project(x, weights["linear_1"])), weights["linear_2"])


@dataclass(frozen=True)
class LlavaNext(Llava):
    """Each call gives the newline row after its tile's. In a layout, that row's position is (-1, -1, -1)."""

    resolutions: tuple[tuple[int, ...], ...]

    def sources(self) -> vit.Tree:
        return super().sources() | {"newline": Source({"image_newline": Part.whole(self.hidden_size)})}

    def encode(self, backend: Backend, weights: vit.Tree, patches: Array, *more: Array) -> Array:
        rows = super().encode(backend, weights, patches)
        return jnp.concatenate([rows, weights["newline"][None].astype(rows.dtype)])

    def buckets(self, most_rows: int) -> tuple[int, ...]:
        return (self.tile_rows + 1,)

    def rows_in(self, grid: Grid) -> int:
        return 0  # it depends on the padding, which the grid does not tell

    def cut(self, processed: Mapping[str, Any], buckets: tuple[int, ...]) -> Cut:
        from transformers.image_processing_utils import select_best_resolution

        tiles, side, size = (
            self.cut_tiles(processed["pixel_values"], UNSPLIT),
            self.vit.side,
            processed["image_sizes"][0],
        )
        down, across = (edge // (side * self.vit.patch) for edge in select_best_resolution(size, self.resolutions))
        if len(tiles.calls) != 1 + down * across:
            raise ValueError("was not cut as the image_grid_pinpoints of the model's config say")
        index = np.arange(len(tiles.calls) * buckets[0]).reshape(len(tiles.calls), -1)
        plane = index[1:, :-1].reshape(down, across, side, side).swapaxes(1, 2).reshape(down * side, -1)
        lines = np.pad(_unpadded(plane, *size), [(0, 0), (0, 1)], constant_values=index[0, -1])
        order = np.concatenate([index[0, :-1], lines.ravel()])
        tile, place = np.divmod(order, buckets[0])
        positions = np.where(place == self.tile_rows, -1, [tile, *np.divmod(place, side)]).T.astype(np.int32)
        return Cut(buckets[0], tiles.calls, buckets[0], tiles.patches, order, Layout((1, down, across), positions))


def _unpadded(plane: np.ndarray, height: int, width: int) -> np.ndarray:
    """The middle of the plane, which has the picture's proportions."""
    if width / height <= plane.shape[1] / plane.shape[0]:
        margin = (plane.shape[1] - int(round(width * (plane.shape[0] / height), 7))) // 2
        return plane[:, margin : plane.shape[1] - margin]
    margin = (plane.shape[0] - int(round(height * (plane.shape[1] / width), 7))) // 2
    return plane[margin : plane.shape[0] - margin]
