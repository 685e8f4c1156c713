"""Defines rotary position embeddings, with the scalings that stretch them over longer contexts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from intarsia.model.block import Block
from intarsia.model.context import LayerContext
from intarsia.model.params import Tree

# Up to max_position_embeddings, which is as far as we go, transformers' "dynamic" is "default".
_TYPES = ("default", "dynamic", "linear", "llama3", "longrope", "proportional", "yarn")


@dataclass(frozen=True)
class Rope(Block):
    """A rotary embedding. All fields but the first are named as in transformers' `rope_parameters`."""

    head_dim: int  # This much of each head is rotated.
    rope_theta: float
    rope_type: str = "default"
    factor: float = 1.0
    original_max_position_embeddings: int = 0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_slow: float = 1.0
    beta_fast: float = 32.0
    truncate: bool = True
    attention_factor: float = 1.0
    partial_rotary_factor: float = 1.0  # With "proportional", this share of the frequencies is not zero.
    # This says how many frequencies follow each axis of the positions. If it is empty, all follow the first.
    mrope_section: tuple[int, ...] = ()

    @classmethod
    def of(cls, hf: Any, head_dim: int, layer_type: str, is_partial: bool = False) -> "Rope":
        """Reads a layer type's rope from a config.

        Keys that transformers ignores are ignored here too. It warns of them as it reads the config.
        """
        parameters = hf.rope_parameters.get(layer_type, hf.rope_parameters)
        given = {name: value for name, value in parameters.items() if value is not None}
        rope_type = given.get("rope_type", "default")
        if rope_type not in _TYPES:
            raise ValueError(f"The rope_type {rope_type!r} is not supported; these are: {', '.join(_TYPES)}.")
        rotated_share = 1 if rope_type == "proportional" else given.pop("partial_rotary_factor", 1)
        if is_partial:
            head_dim = int(head_dim * rotated_share)
            if head_dim % 2:
                raise ValueError(f"The partial_rotary_factor gives the rope an odd width, {head_dim}.")
        elif rope_type != "default" and rotated_share != 1:
            raise ValueError(f"partial_rotary_factor is not supported with the rope_type {rope_type!r}.")
        given["head_dim"] = head_dim
        if rope_type in ("yarn", "longrope"):
            given.setdefault("factor", hf.max_position_embeddings / given["original_max_position_embeddings"])
        if rope_type == "longrope":
            return LongRope.of_parameters(given)
        if rope_type == "yarn":
            given.setdefault("attention_factor", _yarn_attention_factor(given))
        given["mrope_section"] = tuple(given.get("mrope_section", ()))
        return cls(**{field.name: given[field.name] for field in fields(cls) if field.name in given})

    def __call__(self, weights: Tree, x: Float[Array, "tokens heads head_dim"], context: LayerContext) -> Array:
        return context.tokenwise.rotate(x, context.rotary_tables[self])

    def context_length(self, max_position_embeddings: int) -> int:
        """Returns the context length that the scaling allows, as vLLM does.

        Scaling is often switched on in a config whose max_position_embeddings stays as it was.
        """
        if self.rope_type == "linear":
            return int(max_position_embeddings * max(self.factor, 1))
        if self.rope_type == "yarn":
            return max(max_position_embeddings, int(self.original_max_position_embeddings * self.factor))
        return max_position_embeddings

    def table(self, positions: Int[Array, "tokens axes"]) -> Float[Array, "2 tokens head_dim/2"]:
        """Returns the cosines and the sines at these positions."""
        angles = positions[:, self.axis_of_frequency()].astype(jnp.float32) * self.frequencies()
        return self.gain() * jnp.stack([jnp.cos(angles), jnp.sin(angles)])

    def gain(self) -> float:
        return self.attention_factor if self.rope_type == "yarn" else 1.0

    def axis_of_frequency(self) -> Int[np.ndarray, " #head_dim/2"]:
        if not self.mrope_section:
            return np.zeros(1, int)
        return np.repeat(np.arange(len(self.mrope_section)), self.mrope_section)

    def frequencies(self) -> Float[np.ndarray, " head_dim/2"]:
        plain = self.rope_theta ** (-2 * np.arange(self.head_dim // 2) / self.head_dim)
        plain[int(self.partial_rotary_factor * self.head_dim // 2) :] = 0
        scaled_share = self._scaled_share(plain)
        return (plain * (1 - scaled_share + scaled_share / self.factor)).astype(np.float32)

    def _scaled_share(self, plain: Float[np.ndarray, " head_dim/2"]) -> Float[np.ndarray, " head_dim/2"]:
        """Returns 1 for each frequency that is divided by `factor`, 0 for one that is left alone, or a blend."""
        # Each frequency makes this many turns over the original context.
        turns = self.original_max_position_embeddings * plain / math.tau
        if self.rope_type == "llama3":
            return np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [1, 0])
        if self.rope_type == "yarn":
            # These are the indices of the frequencies that make beta_fast and beta_slow turns.
            low = self.head_dim / 2 * math.log(turns[0] / self.beta_fast, self.rope_theta)
            high = self.head_dim / 2 * math.log(turns[0] / self.beta_slow, self.rope_theta)
            if self.truncate:
                low = math.floor(low)
                high = math.ceil(high)
            return np.interp(np.arange(len(plain)), [max(low, 0), min(high, self.head_dim - 1)], [0, 1])
        return np.full(len(plain), float(self.rope_type in ("linear", "proportional")))


@dataclass(frozen=True)
class InterleavedRope(Rope):
    """A rope whose frequencies follow time, y and x in turn, until y and x have had their sections."""

    @classmethod
    def like(cls, rope: Rope | None, default_section: tuple[int, ...]) -> "InterleavedRope":
        assert rope
        return replace(cls(**vars(rope)), mrope_section=rope.mrope_section or default_section)

    def axis_of_frequency(self) -> Int[np.ndarray, " head_dim/2"]:
        turn, axis = np.divmod(np.arange(self.head_dim // 2), 3)
        return np.where(turn < np.take(self.mrope_section, axis), axis, 0)


@dataclass(frozen=True)
class PairwiseRope(Rope):
    """A rope that turns each element with its neighbour, and not with the one half a head further on."""

    @classmethod
    def like(cls, rope: Rope) -> "PairwiseRope":
        if type(rope) is not Rope:
            raise ValueError(f"The rope_type {rope.rope_type!r} is not supported in this model.")
        return cls(**vars(rope))

    def __call__(self, weights: Tree, x: Float[Array, "tokens heads head_dim"], context: LayerContext) -> Array:
        turned, rest = jnp.split(x, [self.head_dim], axis=2)
        halves = turned.reshape(*x.shape[:2], -1, 2).swapaxes(2, 3).reshape(turned.shape)
        halves = super().__call__(weights, halves, context)
        pairs = halves.reshape(*x.shape[:2], 2, -1).swapaxes(2, 3).reshape(turned.shape)
        return jnp.concatenate([pairs, rest], axis=2)


@dataclass(frozen=True, kw_only=True)
class LongRope(Rope):
    """A rope with one set of divisors for the original context, and another for a longer one.

    transformers changes over once a sequence is long, and computes it again. As in vLLM, an engine keeps to one set.
    """

    # Each has the short context's value and then the long one's.
    divisors: tuple[tuple[float, ...], ...]
    gains: tuple[float, float]
    is_long: bool = False

    @classmethod
    def of_parameters(cls, given: Mapping[str, Any]) -> "LongRope":
        original = given["original_max_position_embeddings"]
        gain = given.get("attention_factor", math.sqrt(1 + math.log(max(given["factor"], 1), original)))
        return cls(
            head_dim=given["head_dim"],
            rope_theta=given["rope_theta"],
            rope_type="longrope",
            factor=given["factor"],
            original_max_position_embeddings=original,
            divisors=(tuple(given["short_factor"]), tuple(given["long_factor"])),
            gains=(given.get("short_mscale", gain), given.get("long_mscale", gain)),
        )

    def gain(self) -> float:
        return self.gains[self.is_long]

    def frequencies(self) -> Float[np.ndarray, " head_dim/2"]:
        return super().frequencies() / np.array(self.divisors[self.is_long], np.float32)


def _yarn_attention_factor(parameters: Mapping[str, Any]) -> float:
    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(parameters["factor"], 1))

    if parameters.get("mscale") and parameters.get("mscale_all_dim"):
        return gain(parameters["mscale"]) / gain(parameters["mscale_all_dim"])
    return gain(1)
