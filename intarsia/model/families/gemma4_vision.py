"""Builds Gemma 4's vision. Most sizes have a tower, whose patches are pooled; the unified one only projects pixels."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from intarsia.model.block import Block
from intarsia.model.blocks.activations import ACTIVATIONS, check_activation
from intarsia.model.blocks.linear import Linear
from intarsia.model.blocks.norm import LayerNorm, RMSNorm, UnitNorm
from intarsia.model.blocks.rope import Rope
from intarsia.model.context import LayerContext, PagedKV
from intarsia.model.families.gemma import GemmaLayer
from intarsia.model.families.gemma4_video import Gemma4Video
from intarsia.model.modalities.context import TowerContext
from intarsia.model.modalities.grid import GridVision
from intarsia.model.modalities.vision import UNSPLIT, Grid, ImageItem, Layout, ProcessedImage
from intarsia.model.params import Param, Role, Tree
from intarsia.model.spec import ModelSpec
from intarsia.model.stack import Stack
from intarsia.ops.matmul.linear import take_rows

_SOFT_TOKENS = (70, 140, 280, 560, 1120)  # The processor takes these values of max_soft_tokens.
_PROJECTION = Linear.of("embed_vision.embedding_projection")
_BOUNDS = ("input_min", "input_max", "output_min", "output_max")
_LAYER_NORM_EPS = 1e-5


def gemma4_vision(hf: Any, language_model: ModelSpec) -> ModelSpec:
    vision = None
    if tower := hf.vision_config:
        vision = Gemma4Tower(
            **_shared_fields(hf),
            width=tower.hidden_size,
            table_size=tower.position_embedding_size,
            layers=Stack((_tower_layer(tower),) * tower.num_hidden_layers, "vision.encoder.layers.{}."),
            standardizes=tower.standardize,
        )
    return _with_vision(hf, language_model, vision)


def gemma4_unified_vision(hf: Any, language_model: ModelSpec) -> ModelSpec:
    vision = None
    if embedder := hf.vision_config:
        width = embedder.mm_embed_dim
        vision = Gemma4Embedder(
            **_shared_fields(hf),
            width=width,
            table_size=embedder.mm_posemb_size,
            pixel_norm=LayerNorm("vision_embedder.patch_ln1", 3 * embedder.model_patch_size**2, _LAYER_NORM_EPS),
            patch_norm=LayerNorm("vision_embedder.patch_ln2", width, _LAYER_NORM_EPS),
            position_norm=LayerNorm("vision_embedder.pos_norm", width, _LAYER_NORM_EPS),
        )
    return _with_vision(hf, language_model, vision)


def _with_vision(hf: Any, language_model: ModelSpec, vision: GridVision | None) -> ModelSpec:
    video = None
    if vision and hf.video_token_id is not None:
        video = Gemma4Video(vision.hidden_size, hf.video_token_id, vision, vision.patch, vision.merge)
    return language_model.with_vision(vision, hf.tie_word_embeddings, video)


def _shared_fields(hf: Any) -> dict[str, Any]:
    return {
        "hidden_size": hf.text_config.hidden_size,
        "token_id": hf.image_token_id,
        "is_bidirectional": hf.text_config.use_bidirectional_attention == "vision",
        "start_id": hf.boi_token_id,
        "end_id": hf.eoi_token_id,
        "patch": hf.vision_config.patch_size,
        "merge": hf.vision_config.pooling_kernel_size,
        "final_norm": UnitNorm(hf.vision_config.rms_norm_eps),
    }


def _tower_layer(hf: Any) -> GemmaLayer:
    def linear(module: str, inputs: int, outputs: int) -> ClippedLinear:
        return ClippedLinear(module, inputs, outputs, hf.use_clipped_linears)

    width = hf.hidden_size
    queries = hf.num_attention_heads * hf.head_dim
    keys = hf.num_key_value_heads * hf.head_dim
    attention = TowerAttention(
        kv=PagedKV(hf.num_attention_heads, hf.num_key_value_heads, hf.head_dim, scale=1.0),
        q=linear("self_attn.q_proj", width, queries),
        k=linear("self_attn.k_proj", width, keys),
        v=linear("self_attn.v_proj", width, keys),
        out=linear("self_attn.o_proj", queries, width),
        q_norm=RMSNorm.of(hf, "self_attn.q_norm", hf.head_dim),
        k_norm=RMSNorm.of(hf, "self_attn.k_norm", hf.head_dim),
        v_norm=UnitNorm(hf.rms_norm_eps),
        rope=HalvesRope(hf.head_dim // 2, hf.rope_parameters["rope_theta"]),
    )
    check_activation(hf.hidden_activation)
    mlp = TowerMLP(
        activation=hf.hidden_activation,
        gate=linear("mlp.gate_proj", width, hf.intermediate_size),
        up=linear("mlp.up_proj", width, hf.intermediate_size),
        down=linear("mlp.down_proj", hf.intermediate_size, width),
    )
    return GemmaLayer(
        attention_norm=RMSNorm.of(hf, "input_layernorm"),
        attention=attention,
        post_attention_norm=RMSNorm.of(hf, "post_attention_layernorm"),
        mlp_norm=RMSNorm.of(hf, "pre_feedforward_layernorm"),
        mlp=mlp,
        post_mlp_norm=RMSNorm.of(hf, "post_feedforward_layernorm"),
    )


@dataclass(frozen=True)
class ClippedLinear(Block):
    """A linear layer that may clip its input and output. Each has bounds of its own, so no two can be fused."""

    module: str
    inputs: int
    outputs: int
    is_clipped: bool

    def params(self) -> Tree:
        params = {"linear": Linear.of(f"{self.module}.linear").replicated(self.outputs, self.inputs)}
        bounds = {name: Param.of(f"{self.module}.{name}", (1,), Role.VECTOR) for name in _BOUNDS}
        return params | bounds if self.is_clipped else params

    def __call__(self, weights: Tree, x: Float[Array, "patches inputs"], context: LayerContext) -> Array:
        if not self.is_clipped:
            return context.linear(weights["linear"], x)
        x = jnp.clip(x, weights["input_min"], weights["input_max"]).astype(x.dtype)
        y = context.linear(weights["linear"], x)
        return jnp.clip(y, weights["output_min"], weights["output_max"]).astype(y.dtype)


@dataclass(frozen=True)
class HalvesRope(Rope):
    """A rope on the first half of each head follows x, and another on the second half follows y."""

    def table(self, positions: Int[Array, "patches 2"]) -> Float[Array, "2 2 patches head_dim/2"]:
        return jnp.stack([Rope.table(self, positions[:, axis, None]) for axis in (1, 0)])

    def __call__(self, weights: Tree, x: Float[Array, "patches heads 2*head_dim"], context: LayerContext) -> Array:
        halves = zip(jnp.split(x, 2, axis=2), context.rotary_tables[self], strict=True)
        return jnp.concatenate([context.tokenwise.rotate(half, table) for half, table in halves], axis=2)


@dataclass(frozen=True)
class TowerAttention(Block):
    kv: PagedKV
    q: ClippedLinear
    k: ClippedLinear
    v: ClippedLinear
    out: ClippedLinear
    q_norm: RMSNorm
    k_norm: RMSNorm
    v_norm: UnitNorm
    rope: HalvesRope

    def state(self) -> PagedKV:
        return self.kv

    def __call__(self, weights: Tree, x: Float[Array, "patches width"], context: LayerContext) -> Array:
        by_head = len(x), -1, self.kv.head_dim
        q = self.q_norm(weights["q_norm"], self.q(weights["q"], x, context).reshape(by_head), context)
        k = self.k_norm(weights["k_norm"], self.k(weights["k"], x, context).reshape(by_head), context)
        v = self.v_norm(weights["v_norm"], self.v(weights["v"], x, context).reshape(by_head), context)
        y = context.attend(self.rope(weights["rope"], q, context), self.rope(weights["rope"], k, context), v)
        return self.out(weights["out"], y.reshape(len(x), -1), context)


@dataclass(frozen=True)
class TowerMLP(Block):
    activation: str
    gate: ClippedLinear
    up: ClippedLinear
    down: ClippedLinear

    def __call__(self, weights: Tree, x: Float[Array, "patches width"], context: LayerContext) -> Array:
        gate = context.tokenwise.activate(ACTIVATIONS[self.activation], self.gate(weights["gate"], x, context))
        return self.down(weights["down"], gate * self.up(weights["up"], x, context), context)


@dataclass(frozen=True)
class Gemma4Vision(GridVision):
    final_norm: UnitNorm
    width: int
    table_size: int  # Each axis has this many learned positions.

    # The unified model's own processor needs torchvision. It resizes as this one does.
    processor_class = "Gemma4ImageProcessorPil"

    def params(self) -> Tree:
        return super().params() | {"projection": _PROJECTION.replicated(self.hidden_size, self.width)}

    def project(self, weights: Tree, x: Float[Array, "rows width"], context: LayerContext) -> Array:
        assert context.live is not None
        x = self.final_norm(weights["final_norm"], x, context)
        return replace(context, live=context.live // self.merge**2).linear(weights["projection"], x)

    def buckets(self, max_rows: int) -> tuple[int, ...]:
        return tuple(rows for rows in _SOFT_TOKENS if rows <= max_rows) or _SOFT_TOKENS[:1]

    def input_specs(self, bucket: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        """Returns the shapes of the patches, of the y and x of each, and of the count of the picture's patches."""
        patches = bucket * self.merge**2
        return (
            jax.ShapeDtypeStruct((patches, 3, self.patch**2), np.uint8),
            jax.ShapeDtypeStruct((patches, 2), np.int32),
            jax.ShapeDtypeStruct((), np.int32),
        )

    def rows_allowed_by(self, options: Mapping[str, Any]) -> int:
        return min(options.get("max_soft_tokens", 0), _SOFT_TOKENS[-1])

    def processor_options(self, processor: Any, given: Mapping[str, Any], buckets: tuple[int, ...]) -> dict[str, Any]:
        return {**given, "max_soft_tokens": min(given.get("max_soft_tokens", processor.max_soft_tokens), buckets[-1])}

    def to_calls(self, processed: Mapping[str, Any], buckets: tuple[int, ...]) -> ProcessedImage:
        width, height = (int(last) + 1 for last in np.max(processed["image_position_ids"][0], axis=0))
        pixels = np.asarray(processed["pixel_values"][0][: height * width], np.uint8)
        if height % self.merge or width % self.merge or pixels.shape[1] != 3 * self.patch**2:
            raise ValueError(f"was not processed into whole rows of {self.merge * self.patch} pixels square")
        layout = self.whole_layout((1, height, width), self.rows_in((1, height, width)))
        y, x = np.moveaxis(self.patch_positions(layout), 2, 0)
        by_channel = pixels.reshape(height, width, -1, 3)[y, x].swapaxes(2, 3)
        return self.in_one_call(by_channel, layout, buckets)

    def whole_layout(self, grid: Grid | None, rows: int) -> Layout:
        """Lays the rows out even without a grid, since the language model counts them as it counts text."""
        if grid is None:
            return Layout(UNSPLIT, np.zeros((rows, 3), np.int32))
        return super().whole_layout(grid, rows)

    def expand(self, layout: Layout) -> list[ImageItem]:
        return [self.start_id, *super().expand(layout), self.end_id]


@dataclass(frozen=True)
class Gemma4Tower(Gemma4Vision):
    layers: Stack
    standardizes: bool

    def params(self) -> Tree:
        params = super().params()
        params["patches"] = Linear.of("vision.patch_embedder.input_proj").replicated(self.width, 3 * self.patch**2)
        table = "vision.patch_embedder.position_embedding_table"
        params["positions"] = Param.of(table, (2, self.table_size, self.width), Role.VECTOR)
        if self.standardizes:
            params["bias"] = Param.of("vision.std_bias", (self.width,), Role.VECTOR)
            params["scale"] = Param.of("vision.std_scale", (self.width,), Role.NORM)
        return params

    def flatten(self, pixels: Float[Array, "patches 3 places"]) -> Float[Array, "patches pixels"]:
        return 2 * pixels.swapaxes(1, 2).reshape(len(pixels), -1) - 1

    def __call__(self, weights: Tree, x: Array, context: LayerContext) -> Array:
        assert isinstance(context, TowerContext) and context.positions is not None
        of_x, of_y = weights["positions"].reshape(2, self.table_size, self.width)
        positions = of_x[context.positions[:, 1]] + of_y[context.positions[:, 0]]
        x = context.linear(weights["patches"], x) + positions.astype(x.dtype)
        x = context.run(self.layers, weights["layers"], x)
        pooled = x.reshape(-1, self.merge**2, self.width).mean(1, jnp.float32) * self.width**0.5
        if self.standardizes:
            pooled = (pooled - weights["bias"]) * weights["scale"]
        return self.project(weights, pooled.astype(x.dtype), context)


@dataclass(frozen=True)
class Gemma4Embedder(Gemma4Vision):
    """Takes all of a row's patches as one."""

    pixel_norm: LayerNorm
    patch_norm: LayerNorm
    position_norm: LayerNorm

    def params(self) -> Tree:
        dense = Linear.of("vision_embedder.patch_dense", bias=True)
        return super().params() | {
            "patches": dense.replicated(self.width, self.pixel_norm.size),
            "positions": Param.of("vision_embedder.pos_embedding", (self.table_size, 2, self.width), Role.TABLE),
        }

    def flatten(self, pixels: Float[Array, "patches 3 places"]) -> Float[Array, "rows pixels"]:
        """Lays the pixels out line by line over the whole row, with the channels last."""
        square = pixels.reshape(-1, self.merge, self.merge, 3, self.patch, self.patch)
        return square.transpose(0, 1, 4, 2, 5, 3).reshape(len(square), -1)

    def __call__(self, weights: Tree, x: Array, context: LayerContext) -> Array:
        assert context.positions is not None and context.live is not None
        of_rows = replace(context, live=context.live // self.merge**2)
        x = of_rows.linear(weights["patches"], self.pixel_norm(weights["pixel_norm"], x, context))
        x = self.patch_norm(weights["patch_norm"], x, context)
        y_of_row, x_of_row = context.positions[:: self.merge**2].T // self.merge
        x += take_rows(weights["positions"], x_of_row)[:, : self.width].astype(x.dtype)
        x += take_rows(weights["positions"], y_of_row)[:, self.width :].astype(x.dtype)
        return self.project(weights, self.position_norm(weights["position_norm"], x, context), context)
