"""From logits to tokens and logprobs, with no sort.

An entry is one position to sample or score. Optional work is skipped unless some entry asks for it.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Bool, Float, Int, UInt32

Tree = TypeVar("Tree")
_DRAW_BLOCK = 256  # tokens per block of the vocabulary
_MASK_WORD_BITS = 32
_MAGNITUDE_BITS = 31  # of a float32: all but the sign


@struct.dataclass
class Randomness:
    """The sampling parameters of each entry."""

    temperature: Float[Array, " entries"]
    top_k: Int[Array, " entries"]
    top_p: Float[Array, " entries"]
    min_p: Float[Array, " entries"]
    seed: UInt32[Array, "entries 2"]
    # Which of its request's tokens the entry draws. The noise depends only on this and the seed.
    index: Int[Array, " entries"]


def when(needed: Bool[Array, " entries"], work: Callable[[], Tree], otherwise: Tree) -> Tree:
    """Runs `work` for all entries if any of them needs it."""
    return lax.cond(needed.any(), work, lambda: otherwise)


def argmax(scores: Float[Array, "entries n"]) -> Int[Array, " entries"]:
    """Uses two plain reductions, which XLA vectorises on a CPU. It does not vectorise that of `jnp.argmax`."""
    indices = jnp.arange(scores.shape[1], dtype=jnp.float32)
    is_best = scores == scores.max(1, keepdims=True)
    return jnp.where(is_best, indices, indices[-1]).min(1).astype(jnp.int32)


def penalise(
    logits: Float[Array, "entries vocab"],
    in_prompt: Bool[Array, "entries vocab"],
    generated: Int[Array, "entries vocab"],
    repetition: Float[Array, " entries"],
    frequency: Float[Array, " entries"],
    presence: Float[Array, " entries"],
) -> Float[Array, "entries vocab"]:
    """`generated` counts how often each token has been generated."""
    was_generated = generated > 0
    factor = jnp.where(in_prompt | was_generated, repetition[:, None], 1)
    logits = jnp.where(logits > 0, logits / factor, logits * factor)
    return logits - frequency[:, None] * generated - presence[:, None] * was_generated


def apply_mask(
    logits: Float[Array, "entries vocab"], token_mask: UInt32[Array, "entries words"]
) -> Float[Array, "entries vocab"]:
    """Rules out token t wherever bit t % 32 of word t // 32 is set."""
    entries, vocab = logits.shape
    shifts = jnp.arange(_MASK_WORD_BITS, dtype=jnp.uint32)
    bits = (token_mask[:, :, None] >> shifts) & 1
    is_masked = bits.reshape(entries, -1)[:, :vocab] == 1
    return jnp.where(is_masked, -jnp.inf, logits)


def sample(logits: Float[Array, "entries vocab"], params: Randomness) -> Int[Array, " entries"]:
    """The best token at temperature 0; otherwise a draw after temperature, min-p, top-k and top-p."""
    is_random = params.temperature > 0

    def draw() -> Array:
        temperature = jnp.where(is_random, params.temperature, 1)
        scores = (logits - logits.max(1, keepdims=True)) / temperature[:, None]
        drawn = _draw(truncate(scores, params), params)
        return jnp.where(is_random, drawn, argmax(logits))

    return lax.cond(is_random.any(), draw, lambda: argmax(logits))


def truncate(scores: Float[Array, "entries vocab"], params: Randomness) -> Float[Array, "entries vocab"]:
    """Applies min-p, top-k and top-p to scores whose maximum is 0. Tokens that tie at a threshold all stay."""
    is_random = params.temperature > 0

    def top_k_threshold(scores: Array) -> Array:
        return _find_threshold(scores, jnp.ones_like(scores), params.top_k)

    def top_p_threshold(scores: Array) -> Array:
        mass = jnp.exp(scores)
        return _find_threshold(scores, mass, params.top_p * mass.sum(1))

    scores = _drop_below(scores, jnp.log(params.min_p))
    scores = _truncate_where(is_random & (params.top_k > 0), scores, top_k_threshold)
    return _truncate_where(is_random & (params.top_p < 1), scores, top_p_threshold)


def _truncate_where(
    wanted: Bool[Array, " entries"], scores: Float[Array, "entries vocab"], threshold_of: Callable[[Array], Array]
) -> Float[Array, "entries vocab"]:
    no_threshold = jnp.full(len(scores), -jnp.inf)
    threshold = when(wanted, lambda: threshold_of(scores), no_threshold)
    return _drop_below(scores, jnp.where(wanted, threshold, no_threshold))


def _drop_below(
    scores: Float[Array, "entries vocab"], threshold: Float[Array, " entries"]
) -> Float[Array, "entries vocab"]:
    return jnp.where(scores >= threshold[:, None], scores, -jnp.inf)


def _find_threshold(
    scores: Float[Array, "entries vocab"], mass: Float[Array, "entries vocab"], target: Float[Array, " entries"]
) -> Float[Array, " entries"]:
    """The highest threshold that has at least `target` mass on or above it.

    No score is above 0, so the magnitudes of the scores sort as their bit patterns do. A binary search finds the
    threshold's magnitude, from its highest bit to its lowest.
    """
    magnitudes = jnp.abs(scores).view(jnp.int32)

    def decide_bit(step: Array, bound: Array) -> Array:
        trial = bound | (1 << (_MAGNITUDE_BITS - 1 - step))
        mass_above = jnp.where(magnitudes < trial[:, None], mass, 0).sum(1)
        keeps_too_little = (mass_above < target) | (mass_above == 0)
        return jnp.where(keeps_too_little, trial, bound)

    bound = lax.fori_loop(0, _MAGNITUDE_BITS, decide_bit, jnp.zeros(len(scores), jnp.int32))
    infinity_bits = jnp.float32(jnp.inf).view(jnp.int32)  # larger patterns are NaN
    return -jnp.minimum(bound, infinity_bits).view(jnp.float32)


def _draw(scores: Float[Array, "entries vocab"], params: Randomness) -> Int[Array, " entries"]:
    """Gumbel-max over blocks of the vocabulary, then within the winning block.

    This needs hundreds of random numbers, not one per token. Unlike a walk along the cumulative sum, it rarely picks
    another token when rounding changes the logits a little.
    """
    entries, vocab = scores.shape
    padded = jnp.pad(scores, [(0, 0), (0, -vocab % _DRAW_BLOCK)], constant_values=-jnp.inf)
    blocks = padded.reshape(entries, -1, _DRAW_BLOCK)
    block_count = blocks.shape[1]

    def noise_for(seed: Array, index: Array) -> Array:
        request_key = jax.random.wrap_key_data(seed, impl="threefry2x32")
        key = jax.random.fold_in(request_key, index)
        return jax.random.gumbel(key, (_DRAW_BLOCK + block_count,), jnp.float32)

    noise = jax.vmap(noise_for)(params.seed, params.index)
    token_noise = noise[:, :_DRAW_BLOCK]
    block_noise = noise[:, _DRAW_BLOCK:]

    block_scores = jnp.log(jnp.exp(blocks).sum(2))
    block = argmax(block_scores + block_noise)
    token_scores = blocks[jnp.arange(entries), block]
    return block * _DRAW_BLOCK + argmax(token_scores + token_noise)


def logprobs(
    logits: Float[Array, "entries vocab"],
    token: Int[Array, " entries"],
    listed: Int[Array, "entries listed"],
    top: int,
) -> tuple[Int[Array, " entries"], Int[Array, "entries top"], Float[Array, "entries 1+top+listed"]]:
    """Returns the token's rank, the `top` best ids, and the logprobs of the token, the best ids and the listed ids."""
    if top:
        _, top_ids = lax.top_k(logits, top)
    else:
        top_ids = jnp.zeros((len(logits), 0), jnp.int32)
    ids = jnp.concatenate([token[:, None], top_ids, listed], axis=1)
    picked_logits = jnp.take_along_axis(logits, ids, axis=1)
    token_logit = picked_logits[:, :1]
    rank = 1 + (logits > token_logit).sum(1, dtype=jnp.int32)
    return rank, top_ids, picked_logits - jax.nn.logsumexp(logits, axis=1, keepdims=True)
