"""From logits to tokens and logprobs, with no sort. Optional work is skipped unless a row asks for it."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Bool, Float, Int, UInt32

Tree = TypeVar("Tree")
_DRAW_BLOCK = 256


@struct.dataclass
class Randomness:
    temperature: Float[Array, " rows"]
    top_k: Int[Array, " rows"]
    top_p: Float[Array, " rows"]
    min_p: Float[Array, " rows"]
    seed: UInt32[Array, "rows 2"]
    # Which of its request's tokens the row draws: with the seed, all that the draw depends on.
    index: Int[Array, " rows"]


def when(needed: Bool[Array, " rows"], work: Callable[[], Tree], otherwise: Tree) -> Tree:
    return lax.cond(needed.any(), work, lambda: otherwise)


def argmax(scores: Float[Array, "rows n"]) -> Int[Array, " rows"]:
    """Two plain reductions, which XLA vectorises on CPU, unlike the paired one of `jnp.argmax`."""
    places = jnp.arange(scores.shape[1], dtype=jnp.float32)
    return jnp.where(scores == scores.max(1, keepdims=True), places, places[-1]).min(1).astype(jnp.int32)


def penalise(
    logits: Float[Array, "rows vocab"],
    in_prompt: Bool[Array, "rows vocab"],
    generated: Int[Array, "rows vocab"],
    repetition: Float[Array, " rows"],
    frequency: Float[Array, " rows"],
    presence: Float[Array, " rows"],
) -> Float[Array, "rows vocab"]:
    factor = jnp.where(in_prompt | (generated > 0), repetition[:, None], 1)
    logits = jnp.where(logits > 0, logits / factor, logits * factor)
    return logits - frequency[:, None] * generated - presence[:, None] * (generated > 0)


def apply_mask(logits: Float[Array, "rows vocab"], bits: UInt32[Array, "rows words"]) -> Float[Array, "rows vocab"]:
    """Rules out token t wherever bit t % 32 of word t // 32 is set."""
    banned = (bits[:, :, None] >> jnp.arange(32, dtype=jnp.uint32) & 1).reshape(len(bits), -1)
    return jnp.where(banned[:, : logits.shape[1]] == 1, -jnp.inf, logits)


def sample(logits: Float[Array, "rows vocab"], how: Randomness) -> Int[Array, " rows"]:
    """The best token at temperature 0; otherwise a draw after temperature, min-p, top-k and top-p."""
    random = how.temperature > 0

    def draw() -> Array:
        scores = (logits - logits.max(1, keepdims=True)) / jnp.where(random, how.temperature, 1)[:, None]
        return jnp.where(random, _draw(truncate(scores, how), how), argmax(logits))

    return lax.cond(random.any(), draw, lambda: argmax(logits))


def truncate(scores: Float[Array, "rows vocab"], how: Randomness) -> Float[Array, "rows vocab"]:
    """Applies min-p, top-k and top-p to scores that peak at 0. Ties at a cut all stay."""
    random = how.temperature > 0

    def from_floor(values: Array, floor: Array) -> Array:
        return jnp.where(values >= floor[:, None], values, -jnp.inf)

    def top_p_floor() -> Array:
        mass = jnp.exp(scores)
        return _floor_holding(scores, mass, how.top_p * mass.sum(1))

    no_floor = jnp.full(len(scores), -jnp.inf)
    scores = from_floor(scores, jnp.log(how.min_p))
    wanted = random & (how.top_k > 0)
    floor = when(wanted, lambda: _floor_holding(scores, jnp.ones_like(scores), how.top_k), no_floor)
    scores = from_floor(scores, jnp.where(wanted, floor, no_floor))
    wanted = random & (how.top_p < 1)
    return from_floor(scores, jnp.where(wanted, when(wanted, top_p_floor, no_floor), no_floor))


def _floor_holding(
    scores: Float[Array, "rows vocab"], mass: Float[Array, "rows vocab"], target: Float[Array, " rows"]
) -> Float[Array, " rows"]:
    """The highest floor with at least `target` mass on or above it.

    Scores are at most 0, so their magnitudes order as their bits do, and the search fixes one bit at a time.
    """
    depths = jnp.abs(scores).view(jnp.int32)

    def fix_bit(step: Array, too_shallow: Array) -> Array:
        trial = too_shallow | (1 << (30 - step))
        held = jnp.where(depths < trial[:, None], mass, 0).sum(1)
        return jnp.where((held < target) | (held == 0), trial, too_shallow)

    depth = lax.fori_loop(0, 31, fix_bit, jnp.zeros(len(scores), jnp.int32))
    return -jnp.minimum(depth, jnp.float32(jnp.inf).view(jnp.int32)).view(jnp.float32)


def _draw(scores: Float[Array, "rows vocab"], how: Randomness) -> Int[Array, " rows"]:
    """Gumbel-max over blocks of the vocabulary, then within the winning block.

    This needs hundreds of random numbers rather than one per token, and unlike a walk along the cumulative
    sum, it rarely changes its pick when rounding nudges the logits.
    """
    padded = jnp.pad(scores, [(0, 0), (0, -scores.shape[1] % _DRAW_BLOCK)], constant_values=-jnp.inf)
    blocks = padded.reshape(len(scores), -1, _DRAW_BLOCK)

    def noise_for(seed: Array, index: Array) -> Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), index)
        return jax.random.gumbel(key, (_DRAW_BLOCK + blocks.shape[1],), jnp.float32)

    noise = jax.vmap(noise_for)(how.seed, how.index)
    block = argmax(jnp.log(jnp.exp(blocks).sum(2)) + noise[:, _DRAW_BLOCK:])
    return block * _DRAW_BLOCK + argmax(blocks[jnp.arange(len(blocks)), block] + noise[:, :_DRAW_BLOCK])


def logprobs(
    logits: Float[Array, "rows vocab"],
    token: Int[Array, " rows"],
    listed: Int[Array, "rows listed"],
    top: int,
) -> tuple[Int[Array, " rows"], Int[Array, "rows top"], Float[Array, "rows 1+top+listed"]]:
    """The token's rank, the `top` best ids, and the logprobs of the token, of those and of the listed ids."""
    best = lax.top_k(logits, top)[1] if top else jnp.zeros((len(logits), 0), jnp.int32)
    picked = jnp.take_along_axis(logits, jnp.concatenate([token[:, None], best, listed], 1), 1)
    rank = 1 + (logits > picked[:, :1]).sum(1, dtype=jnp.int32)
    return rank, best, picked - jax.nn.logsumexp(logits, 1, keepdims=True)
