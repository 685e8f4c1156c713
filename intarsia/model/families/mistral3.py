"""Builds Mistral 3's vision. Its tower is Pixtral's, and in a prompt a token ends each line of an image's rows."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from intarsia.model.blocks.attention import Attention
from intarsia.model.blocks.layer import PreNormLayer
from intarsia.model.blocks.linear import Linear
from intarsia.model.blocks.mlp import MLP, GatedMLP
from intarsia.model.blocks.norm import RMSNorm
from intarsia.model.blocks.rope import Rope
from intarsia.model.context import LayerContext
from intarsia.model.modalities.context import TowerContext
from intarsia.model.modalities.grid import GridVision
from intarsia.model.modalities.vision import ImageItem, Layout, ProcessedImage
from intarsia.model.params import Tree
from intarsia.model.spec import ModelSpec
from intarsia.model.stack import Stack

logger = logging.getLogger(__name__)

_NORM_EPS = 1e-5
_MIN_ROWS = 64
# The config has no ids for these two, so the tokenizer finds them.
_LINE_END = "[IMG_BREAK]"
_IMAGE_END = "[IMG_END]"


def mistral3(hf: Any, language_model: ModelSpec) -> ModelSpec:
    """Adds the tower. Many of these checkpoints are used for text alone, so one that we lack does not refuse them."""
    try:
        vision = _vision(hf)
    except ValueError as error:
        logger.warning("%s So the model takes no images.", error)
        vision = None
    return language_model.with_vision(vision, hf.tie_word_embeddings)


def _vision(hf: Any) -> "PixtralVision":
    _check_supported(hf)
    tower = hf.vision_config
    width = tower.hidden_size
    hidden_size = hf.text_config.hidden_size
    depth = hf.vision_feature_layer % (tower.num_hidden_layers + 1)
    up = Linear.of("multi_modal_projector.linear_1", bias=hf.multimodal_projector_bias)
    down = Linear.of("multi_modal_projector.linear_2", bias=hf.multimodal_projector_bias)
    return PixtralVision(
        hidden_size=hidden_size,
        token_id=hf.image_token_id,
        patch=tower.patch_size,
        merge=hf.spatial_merge_size,
        width=width,
        longest_edge=tower.image_size,
        first_norm=RMSNorm("vision.ln_pre", width, _NORM_EPS),
        layers=Stack((_tower_layer(tower),) * depth, "vision.transformer.layers.{}."),
        merger_norm=RMSNorm("multi_modal_projector.norm", width, hf.text_config.rms_norm_eps),
        projector=MLP(width, hidden_size, hf.projector_hidden_act, up, down, output_size=hidden_size),
    )


def _check_supported(hf: Any) -> None:
    tower = hf.vision_config
    if tower.model_type != "pixtral":
        raise ValueError(f"The model_type {tower.model_type!r} in vision_config is not supported; pixtral is.")
    if (rope_type := tower.rope_parameters["rope_type"]) != "axial":
        raise ValueError(f"The rope_type {rope_type!r} in vision_config is not supported; axial is.")
    for key, value in (
        ("vision_feature_layer", hf.vision_feature_layer),
        ("patch_size", tower.patch_size),
        ("image_size", tower.image_size),
    ):
        if not isinstance(value, int):
            raise ValueError(f"The {key} {value} is not supported; it must be one number.")


def _tower_layer(hf: Any) -> PreNormLayer:
    width = hf.hidden_size
    heads = hf.num_attention_heads
    head_dim = width // heads
    qkv = Linear.of("attention.q_proj", "attention.k_proj", "attention.v_proj")
    rope = AlternatingRope(head_dim, hf.rope_parameters["rope_theta"])
    attention = Attention(width, heads, heads, head_dim, qkv, Linear.of("attention.o_proj"), rope=rope)
    mlp = GatedMLP.named("feed_forward", width, hf.intermediate_size, hf.hidden_act)
    attention_norm = RMSNorm("attention_norm", width, _NORM_EPS)
    mlp_norm = RMSNorm("ffn_norm", width, _NORM_EPS)
    return PreNormLayer(attention_norm, attention, mlp_norm, mlp)


@dataclass(frozen=True)
class AlternatingRope(Rope):
    """A rope whose even frequencies come first and follow y, and whose odd ones follow x."""

    def axis_of_frequency(self) -> Int[np.ndarray, " head_dim/2"]:
        return np.repeat([0, 1], self.head_dim // 4)

    def frequencies(self) -> Float[np.ndarray, " head_dim/2"]:
        plain = super().frequencies()
        return np.concatenate([plain[0::2], plain[1::2]])


@dataclass(frozen=True)
class PixtralVision(GridVision):
    # No pair of tokens stands around the rows.
    start_id: int = field(default=-1, init=False)
    end_id: int = field(default=-1, init=False)

    width: int
    longest_edge: int  # The tower was trained on pictures of up to this many pixels a side.
    first_norm: RMSNorm
    layers: Stack
    merger_norm: RMSNorm
    projector: MLP

    @property
    def row_edge(self) -> int:
        """Counts the pixels along the edge of the square that makes one row."""
        return self.merge * self.patch

    def params(self) -> Tree:
        merger = Linear.of("multi_modal_projector.patch_merger.merging_layer")
        return super().params() | {
            "patches": Linear.of("vision.patch_conv").replicated(self.width, 3, self.patch, self.patch),
            "merger": merger.replicated(self.width, self.width * self.merge**2),
        }

    def __call__(
        self, weights: Tree, x: Float[Array, "patches pixels"], context: LayerContext
    ) -> Float[Array, "rows hidden"]:
        assert isinstance(context, TowerContext) and context.live is not None
        x = context.linear(weights["patches"], x)
        x = self.first_norm(weights["first_norm"], x, context)
        x = context.run(self.layers, weights["layers"], x)
        x = self.merger_norm(weights["merger_norm"], x, context)

        # The merger takes a row's patches channel by channel.
        by_channel = x.reshape(-1, self.merge**2, self.width).swapaxes(1, 2)
        of_rows = replace(context, live=context.live // self.merge**2)
        x = of_rows.linear(weights["merger"], by_channel.reshape(len(by_channel), -1))
        return self.projector(weights["projector"], x, of_rows)

    def buckets(self, max_rows: int) -> tuple[int, ...]:
        """Ends with a square picture's rows, since the processor bounds the edges and not the area."""
        side = min(math.isqrt(max_rows), math.ceil(self.longest_edge / self.row_edge))
        top = side**2
        doublings = (_MIN_ROWS << power for power in range(top.bit_length()))
        return (*(rows for rows in doublings if rows < top), top)

    def input_specs(self, bucket: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        """Returns the shapes of the patches, of the y and x of each, and of the count of the picture's patches."""
        patches = bucket * self.merge**2
        return (
            jax.ShapeDtypeStruct((patches, 3, self.patch**2), np.uint8),
            jax.ShapeDtypeStruct((patches, 2), np.int32),
            jax.ShapeDtypeStruct((), np.int32),
        )

    def rows_allowed_by(self, options: Mapping[str, Any]) -> int:
        edge = max(_edges(options.get("size")).values(), default=0)
        return math.ceil(min(edge, self.longest_edge) / self.row_edge) ** 2

    def processor_options(self, processor: Any, given: Mapping[str, Any], buckets: tuple[int, ...]) -> dict[str, Any]:
        """Has the processor round a picture's edges up to whole rows, and keep it within the largest bucket."""
        if given.get("do_center_crop"):
            raise ValueError("do_center_crop is not supported")
        asked = _edges(given.get("size"))
        if max(asked.values(), default=0) > self.longest_edge:
            raise ValueError(f"size may be at most {self.longest_edge}, which is the tower's image_size")
        most = math.isqrt(buckets[-1]) * self.row_edge
        size = {name: min(pixels, most) for name, pixels in (asked or _edges(processor.size)).items()}
        return {**given, "size": size, "patch_size": self.row_edge}

    def to_calls(self, processed: Mapping[str, Any], buckets: tuple[int, ...]) -> ProcessedImage:
        pixels = np.asarray(processed["pixel_values"][0], np.uint8)
        _, height, width = pixels.shape
        if height % self.row_edge or width % self.row_edge:
            raise ValueError(f"was not processed into whole rows of {self.row_edge} pixels square")
        grid = 1, height // self.patch, width // self.patch
        layout = self.whole_layout(grid, self.rows_in(grid))
        patches = pixels.reshape(3, grid[1], self.patch, grid[2], self.patch).transpose(1, 3, 0, 2, 4)
        y, x = np.moveaxis(self.patch_positions(layout), 2, 0)
        return self.in_one_call(patches[y, x], layout, buckets)

    def expand(self, layout: Layout) -> list[ImageItem]:
        """Ends each of the grid's lines with a token, even one whose rows have all been pruned."""
        lines = layout.grid[1] // self.merge
        bounds = 1, lines, layout.grid[2] // self.merge
        if (layout.positions < 0).any() or (layout.positions >= bounds).any():
            raise ValueError(f"has image_positions outside its grid; expected values from 0 to below {bounds}")
        line_of_row = layout.positions[:, 1]
        by_line = np.argsort(line_of_row, kind="stable")
        line_starts = np.searchsorted(line_of_row[by_line], range(1, lines))
        items: list[ImageItem] = []
        for rows in np.split(by_line, line_starts):
            items += [rows, _LINE_END]
        return [*items[:-1], _IMAGE_END]


def _edges(size: Any) -> dict[str, int]:
    """Reads the bounds on a picture's edges, in any of transformers' spellings."""
    if isinstance(size, int):
        return {"longest_edge": size}
    if isinstance(size, list | tuple):
        return dict(zip(("height", "width"), size, strict=True))
    return {name: pixels for name, pixels in dict(size or {}).items() if pixels is not None}
