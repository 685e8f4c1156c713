"""The vision transformer of CLIP, SigLIP and Qwen2.5-VL. Its attention is the decoder's kernel, on scratch pages."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from intarsia.model.activations import ACTIVATIONS, check_activation
from intarsia.model.weights import Part, Source
from intarsia.ops.attention import NO_WINDOW, Attention, RaggedBatch, pieces_of
from intarsia.ops.backend import Backend
from intarsia.ops.linear import at_layer, linear, take_rows

Tree = dict[str, Any]
# (q, k, v, layer) -> output
Attend = Callable[[Array, Array, Array, Array], Array]
_PAGE_SIZE = 64


@dataclass(frozen=True)
class Vit:
    width: int
    inner: int
    heads: int
    layers: int
    patch: int
    activation: str
    norm_eps: float
    # Patches along a tile's edge; 0 where images keep their shape.
    side: int = 0
    is_clip: bool = False  # a class token, a norm before the layers, and no bias on the patches

    def __post_init__(self) -> None:
        check_activation(self.activation)

    @classmethod
    def from_transformers(cls, hf: Any, layers: int | None = None) -> "Vit":
        if not hf.model_type.startswith(("clip_", "siglip_", "idefics3", "smolvlm")):
            raise ValueError(f"The vision tower {hf.model_type} is not supported; CLIP and SigLIP are.")
        sizes = hf.hidden_size, hf.intermediate_size, hf.num_attention_heads
        return cls(
            *sizes,
            layers=hf.num_hidden_layers if layers is None else layers,
            patch=hf.patch_size,
            activation=hf.hidden_act,
            norm_eps=hf.layer_norm_eps,
            side=hf.image_size // hf.patch_size,
            is_clip=hf.model_type.startswith("clip_"),
        )

    @property
    def head_dim(self) -> int:
        return self.width // self.heads

    @property
    def tokens(self) -> int:
        return self.side**2 + self.is_clip


def module(names: str | list[str], *shape: int, bias: bool = True, layers: int | None = None) -> dict[str, Source]:
    """The weight and bias of a norm or a projection, or of several projections side by side."""
    names = [names] if isinstance(names, str) else names
    shapes = {"weight": shape, "bias": shape[:1]} if bias else {"weight": shape}
    return {kind: Source({f"{name}.{kind}": Part.whole(*of) for name in names}, layers) for kind, of in shapes.items()}


def tile_sources(vit: Vit, final_norm: bool) -> Tree:
    """As CLIP and SigLIP name them."""

    def stacked(names: list[str], *shape: int) -> dict[str, Source]:
        return module([f"vision.encoder.layers.{{layer}}.{name}" for name in names], *shape, layers=vit.layers)

    width, patch = vit.width, vit.patch
    tree: Tree = {
        "patches": module("vision.embeddings.patch_embedding", width, 3, patch, patch, bias=not vit.is_clip),
        "positions": module("vision.embeddings.position_embedding", vit.tokens, width, bias=False),
        "layers": {
            "attention_norm": stacked(["layer_norm1"], width),
            "qkv": stacked([f"self_attn.{name}_proj" for name in "qkv"], width, width),
            "out": stacked(["self_attn.out_proj"], width, width),
            "mlp_norm": stacked(["layer_norm2"], width),
            "up": stacked(["mlp.fc1"], vit.inner, width),
            "down": stacked(["mlp.fc2"], width, vit.inner),
        },
    }
    if vit.is_clip:
        tree["class"] = Source({"vision.embeddings.class_embedding": Part.whole(width)})
        tree["first_norm"] = module("vision.pre_layrnorm", width)
    if final_norm:
        tree["final_norm"] = module("vision.post_layernorm", width)
    return tree


def encode_tile(
    vit: Vit, backend: Backend, weights: Tree, patches: Float[Array, "patches pixels"]
) -> Float[Array, "tokens width"]:
    x = project(patches, weights["patches"])
    if vit.is_clip:
        x = jnp.concatenate([weights["class"][None].astype(x.dtype), x])
    x += take_rows(weights["positions"]["weight"], jnp.arange(len(x))).astype(x.dtype)
    lengths = jnp.array([len(x)])
    x = norm(vit, x, weights.get("first_norm"))
    x = run_layers(vit, weights["layers"], x, lambda q, k, v, _: attend_within(backend, lengths, len(x), q, k, v))
    return norm(vit, x, weights.get("final_norm"))


def run_layers(
    vit: Vit, stacked: Tree, x: Float[Array, "tokens width"], attend: Attend, live: Int[Array, ""] | None = None
) -> Float[Array, "tokens width"]:
    def run_layer(x: Array, index: Array) -> tuple[Array, None]:
        layer = at_layer(stacked, index)
        qkv = project(norm(vit, x, layer["attention_norm"]), layer["qkv"], live).reshape(len(x), 3, vit.heads, -1)
        x += project(attend(qkv[:, 0], qkv[:, 1], qkv[:, 2], index).reshape(x.shape), layer["out"], live)
        up = project(norm(vit, x, layer["mlp_norm"]), layer["up"], live)
        inner = ACTIVATIONS[vit.activation](up[:, : vit.inner])
        if up.shape[1] > vit.inner:  # a gated MLP
            inner *= up[:, vit.inner :]
        return x + project(inner, layer["down"], live), None

    return lax.scan(run_layer, x, jnp.arange(vit.layers))[0]


def attend_within(
    backend: Backend, lengths: Int[Array, " groups"], longest: int, q: Array, k: Array, v: Array
) -> Float[Array, "tokens heads head_dim"]:
    """Each token sees all of its own group of neighbours, and no others."""
    backend, pages = scratch_backend(backend), -(-longest // _PAGE_SIZE)
    table = jnp.arange(len(lengths) * pages).reshape(len(lengths), pages)
    last_visible = lengths[pieces_of(lengths, len(q)).seq] - 1
    batch = RaggedBatch(table, lengths, jnp.cumulative_sum(lengths, include_initial=True), last_visible)
    call = Attention(batch, q.shape[2] ** -0.5, None, q, k, v, jnp.int32(0), jnp.int32(NO_WINDOW))
    return backend.attend(call, backend.new_cache(backend.cache_spec(1, table.size, *k.shape[1:])))[0]


def scratch_backend(backend: Backend) -> Backend:
    return replace(backend, page_size=_PAGE_SIZE, block_queries=None, block_keys=None)


def project(x: Float[Array, "tokens in"], weights: Mapping[str, Any], live: Array | None = None) -> Array:
    return linear(x, weights["weight"], weights.get("bias"), live=live)


def norm(vit: Vit, x: Float[Array, "tokens width"], weights: Mapping[str, Any] | None) -> Array:
    """A layer norm; or, where there is no bias, an RMS norm."""
    if weights is None:
        return x
    wide = x.astype(jnp.float32)
    if "bias" in weights:
        wide -= wide.mean(-1, keepdims=True)
    wide *= lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + vit.norm_eps)
    return (wide * weights["weight"] + weights.get("bias", 0)).astype(x.dtype)
