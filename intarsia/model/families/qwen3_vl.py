"""Builds Qwen3-VL, whose deepstack adds features from inside the tower to the language model's first layers.

Qwen3.5 has the same tower, without the deepstack.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from intarsia.model.block import Block
from intarsia.model.blocks.attention import FULL
from intarsia.model.blocks.layer import PreNormLayer
from intarsia.model.blocks.linear import Linear
from intarsia.model.blocks.mlp import MLP, GatedMLP
from intarsia.model.blocks.norm import LayerNorm
from intarsia.model.blocks.rope import InterleavedRope
from intarsia.model.blocks.vocabulary import Embedding, Head
from intarsia.model.context import LayerContext
from intarsia.model.families.qwen import has_experts, normed_attention, qwen_experts
from intarsia.model.families.qwen_video import Qwen3Video
from intarsia.model.families.qwen_vision import NORM_EPS, QwenVision, tower_attention
from intarsia.model.modalities.context import TowerContext
from intarsia.model.modalities.vision import ProcessedImage
from intarsia.model.params import Param, Role, Tree
from intarsia.model.spec import ModelSpec
from intarsia.model.stack import Stack
from intarsia.ops.matmul.linear import take_rows

_DEFAULT_MROPE_SECTION = (24, 20, 20)


def qwen3_vl_text(hf: Any) -> ModelSpec:
    return _decoder(hf, [GatedMLP.of(hf)] * hf.num_hidden_layers)


def qwen3_vl_moe_text(hf: Any) -> ModelSpec:
    def mlp(index: int) -> Block:
        return qwen_experts(hf, renormalises=True) if has_experts(hf, index) else GatedMLP.of(hf)

    return _decoder(hf, [mlp(index) for index in range(hf.num_hidden_layers)])


def _decoder(hf: Any, mlps: list[Block]) -> ModelSpec:
    attention = normed_attention(hf, FULL)
    attention = replace(attention, rope=InterleavedRope.like(attention.rope, _DEFAULT_MROPE_SECTION))
    return ModelSpec.of(hf, Embedding.of(hf), [PreNormLayer.of(hf, attention, mlp) for mlp in mlps], Head.of(hf))


def qwen3_vl(hf: Any, language_model: ModelSpec) -> ModelSpec:
    # The layers are taken in the tower's order, which need not be that of the list that numbers their mergers.
    listed = list(hf.vision_config.deepstack_visual_indexes)
    layers = sorted(set(listed) & set(range(hf.vision_config.depth)))
    return _with_tower(hf, language_model, {layer: listed.index(layer) for layer in layers})


def qwen3_5_vision(hf: Any, language_model: ModelSpec) -> ModelSpec:
    return _with_tower(hf, language_model, {})


def _with_tower(hf: Any, language_model: ModelSpec, merger_by_layer: dict[int, int]) -> ModelSpec:
    tower = hf.vision_config
    width = tower.hidden_size
    merged_width = width * tower.spatial_merge_size**2

    def merger(module: str, norm_size: int) -> Merger:
        up = Linear.of(f"{module}.linear_fc1", bias=True)
        down = Linear.of(f"{module}.linear_fc2", bias=True)
        mlp = MLP(merged_width, merged_width, "gelu", up, down, output_size=language_model.hidden_size)
        return Merger(LayerNorm(f"{module}.norm", norm_size, NORM_EPS), mlp)

    up = Linear.of("mlp.linear_fc1", bias=True)
    mlp = MLP(width, tower.intermediate_size, tower.hidden_act, up, Linear.of("mlp.linear_fc2", bias=True))
    norms = [LayerNorm(module, width, NORM_EPS) for module in ("norm1", "norm2")]
    layer = PreNormLayer(norms[0], tower_attention(tower), norms[1], mlp)
    deepstack = [merger(f"vision.deepstack_merger_list.{number}", merged_width) for number in merger_by_layer.values()]
    vision = Qwen3Vision(
        **QwenVision.fields_of(hf),
        table_size=tower.num_position_embeddings,
        blocks=Stack((layer,) * tower.depth, "vision.blocks.{}."),
        mergers=(merger("vision.merger", width), *deepstack),
        deepstack_layers=tuple(merger_by_layer),
    )
    return language_model.with_vision(vision, hf.tie_word_embeddings, Qwen3Video.of(hf, vision))


@dataclass(frozen=True)
class Merger(Block):
    """Joins a row's patches. Its norm is of each patch or of all together, as its size says."""

    norm: LayerNorm
    mlp: MLP

    def __call__(self, weights: Tree, x: Float[Array, "patches width"], context: LayerContext) -> Array:
        x = self.norm(weights["norm"], x.reshape(-1, self.norm.size), context)
        return self.mlp(weights["mlp"], x.reshape(-1, self.mlp.hidden_size), context)


@dataclass(frozen=True)
class Qwen3Vision(QwenVision):
    """Qwen3-VL's vision. As in vLLM, a row is the main feature and then the deepstack's, end to end."""

    table_size: int  # This counts the learned positions, which form a square.
    blocks: Stack
    mergers: tuple[Merger, ...]  # The main one comes first.
    deepstack_layers: tuple[int, ...]  # The other mergers take these layers' outputs.

    @property
    def row_width(self) -> int:
        return self.hidden_size * len(self.mergers)

    def sub_blocks(self) -> Iterator[tuple[str, Block]]:
        yield from super().sub_blocks()
        yield from ((f"merger_{number}", merger) for number, merger in enumerate(self.mergers))

    def params(self) -> Tree:
        return super().params() | {
            "patches": self.patch_embedding(bias=True),
            "positions": Param.of("vision.pos_embed.weight", (self.table_size, self.width), Role.TABLE),
        }

    def __call__(self, weights: Tree, x: Array, context: LayerContext) -> Float[Array, "rows row_width"]:
        assert isinstance(context, TowerContext) and context.live is not None
        x = context.linear(weights["patches"], x)
        x += self._resampled_positions(weights["positions"], context).astype(x.dtype)
        # A layer's output is what enters the next.
        tapped = tuple(layer + 1 for layer in self.deepstack_layers if layer + 1 < len(self.blocks.layers))
        x = context.run(self.blocks, weights["blocks"], x, tapped)
        taps = [] if context.state.taps is None else list(context.state.taps)

        of_rows = replace(context, live=context.live // self.merge**2)
        features = zip(self.mergers, [x, *taps, x], strict=False)  # The last `x` is for a deepstack on the last layer.
        return jnp.hstack([merger(weights[f"merger_{n}"], own, of_rows) for n, (merger, own) in enumerate(features)])

    def _resampled_positions(self, table: Tree, context: LayerContext) -> Float[Array, "patches width"]:
        """Interpolates the learned positions bilinearly, with the table's corners on the picture's."""
        assert context.positions is not None
        side = int(self.table_size**0.5)
        places = context.positions * (side - 1) / jnp.maximum(context.positions.max(0), 1)
        total = jnp.zeros((len(places), self.width), jnp.float32)
        for offset in product((0, 1), repeat=2):
            corner = jnp.floor(places) + np.array(offset)
            share = (1 - jnp.abs(places - corner)).prod(1, keepdims=True)
            y, x = jnp.minimum(corner.astype(jnp.int32), side - 1).T
            total += share * take_rows(table, y * side + x)
        return total

    def input_specs(self, bucket: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        """Returns the shapes of Qwen's inputs, and last that of the count of patches that are the picture's."""
        return *super().input_specs(bucket), jax.ShapeDtypeStruct((), np.int32)

    def to_calls(self, processed: Mapping[str, Any], buckets: tuple[int, ...]) -> ProcessedImage:
        return self.in_one_call(*self.read_processed(processed), buckets)
