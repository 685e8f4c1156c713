"""All that the shared decoder needs to know about a model."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from intarsia.model.activations import check_activation
from intarsia.model.rope import Rope

if TYPE_CHECKING:
    from intarsia.model.vision.base import Vision


@dataclass(frozen=True)
class DecoderConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    max_positions: int
    norm_eps: float
    activation: str
    attention_scale: float
    tied_head: bool
    # One entry per layer.
    windows: tuple[int | None, ...]
    ropes: tuple[Rope, ...]

    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    # Normalises what attention and the MLP give, as well as what they get.
    post_norms: bool = False
    norm_offset: float = 0.0
    embedding_scale: float = 1.0
    attention_soft_cap: float | None = None
    logit_soft_cap: float | None = None
    # Where a layer's weights are not named as Llama's are: our name to the checkpoint's.
    renamed: Mapping[str, str] = field(default_factory=dict)
    vision: "Vision | None" = None
    # The tensor-parallel size.
    shards: int = 1

    def __post_init__(self) -> None:
        check_activation(self.activation)
        if self.heads % self.kv_heads:
            raise ValueError(f"num_attention_heads ({self.heads}) is no multiple of num_key_value_heads.")
        if self.shards not in self.shard_counts():
            raise ValueError(
                f"tensor_parallel_size {self.shards} cannot split {self.heads} heads, {self.kv_heads} KV heads and "
                f"an MLP of {self.intermediate_size}; these sizes can: {', '.join(map(str, self.shard_counts()))}."
            )

    def sharded(self, shards: int) -> "DecoderConfig":
        return replace(self, shards=shards)

    def shard_counts(self) -> list[int]:
        """With more shards than KV heads, several shards each hold a copy of one."""
        even = (n for n in range(1, self.heads + 1) if self.heads % n == self.intermediate_size % n == 0)
        return [n for n in even if self.kv_heads % n == 0 or n % self.kv_heads == 0]

    @property
    def shard_heads(self) -> int:
        return self.heads // self.shards

    @property
    def shard_kv_heads(self) -> int:
        return max(self.kv_heads // self.shards, 1)

    @property
    def shard_vocab(self) -> int:
        """The last shard is padded to this."""
        return -(-self.vocab_size // self.shards)

    @property
    def layers(self) -> int:
        return len(self.windows)

    @classmethod
    def from_transformers(cls, hf: Any, **differences: Any) -> "DecoderConfig":
        """Reads the fields that transformers' decoders share; a family passes in what it does differently."""
        head_dim = getattr(hf, "head_dim", None) or hf.hidden_size // hf.num_attention_heads
        kinds = getattr(hf, "layer_types", None) or ["full_attention"] * hf.num_hidden_layers
        if unknown := set(kinds) - {"full_attention", "sliding_attention"}:
            raise ValueError(f"The layer_types {sorted(unknown)} are not supported.")
        if hf.to_dict().get("per_layer_config"):
            raise ValueError("The model's config sets per_layer_config, which is not supported.")
        if not getattr(hf, "is_causal", True):
            raise ValueError("The model's config sets is_causal to false, which is not supported.")
        ropes = tuple(Rope.of(hf, kind) for kind in kinds)
        shared = {
            "vocab_size": hf.vocab_size,
            "hidden_size": hf.hidden_size,
            "intermediate_size": hf.intermediate_size,
            "heads": hf.num_attention_heads,
            "kv_heads": hf.num_key_value_heads or hf.num_attention_heads,
            "head_dim": head_dim,
            "max_positions": ropes[-1].context_length(hf.max_position_embeddings),
            "norm_eps": hf.rms_norm_eps,
            "activation": getattr(hf, "hidden_act", None),
            "attention_scale": head_dim**-0.5,
            "tied_head": getattr(hf, "tie_word_embeddings", False),
            "windows": tuple(hf.sliding_window if kind == "sliding_attention" else None for kind in kinds),
            "ropes": ropes,
        }
        return cls(**shared | differences)
