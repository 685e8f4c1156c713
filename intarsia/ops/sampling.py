"""Takes logits to tokens and logprobs, with no sort of the vocabulary.

An entry is one position to sample or score. Optional work is skipped unless some entry asks for it.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jaxtyping import Bool, Float, Int, UInt32

ABSENT_LOGIT = -1e30  # This is finite, since an infinity among the logits means an overflow.
Tree = TypeVar("Tree")
# A block of the vocabulary has this many tokens, for a draw and for the best ids.
_DRAW_BLOCK = 256
_TOP_BLOCK = 64
_MASK_WORD_BITS = 32
_GAP_BITS = range(31)  # These are all bits of a float32 but the sign.
_MASS_BITS = range(1, 29)  # No top-p below 1 reaches a mass of 2^-64.
_MASS_ULPS = 3  # Masses this close tie, since two kernels may round one exponential differently.
_ONE_BITS = np.float32(1).view(np.int32)
_INFINITY_BITS = np.float32(np.inf).view(np.int32)  # Larger patterns are NaN.
_BITS_PER_PASS = 4  # On an accelerator, 15 comparisons take about as long as reading the score.


@struct.dataclass
class Randomness:
    """The sampling parameters of each entry."""

    temperature: Float[Array, " entries"]
    top_k: Int[Array, " entries"]
    top_p: Float[Array, " entries"]
    min_p: Float[Array, " entries"]
    seed: UInt32[Array, "entries 2"]
    # This says which of its request's tokens the entry draws. The noise depends only on this and the seed.
    index: Int[Array, " entries"]


def when(needed: Bool[Array, " entries"], work: Callable[[], Tree], otherwise: Tree) -> Tree:
    """Runs `work` for all entries if any of them needs it."""
    # Without the barrier, XLA takes work that is all sums and selections for cheap, and does it every time.
    return lax.cond(needed.any(), lambda: lax.optimization_barrier(work()), lambda: otherwise)


def argmax(scores: Float[Array, "entries n"]) -> Int[Array, " entries"]:
    """Finds each entry's best index by two plain reductions.

    XLA vectorises those on a CPU, but not that of `jnp.argmax`.
    """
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
    """Applies the three penalties. `generated` counts how often each token has been generated."""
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


def sample(
    logits: Float[Array, "entries vocab"], params: Randomness, on_cpu: bool, best_of: Callable[[Array], Array] = argmax
) -> Int[Array, " entries"]:
    """Returns the best token at temperature 0, and otherwise a draw after temperature, min-p, top-k and top-p."""
    is_random = params.temperature > 0

    def draw() -> Array:
        drawn = _draw(truncate(logits, params, on_cpu), params)
        return jnp.where(is_random, drawn, best_of(logits))

    return lax.cond(is_random.any(), draw, lambda: best_of(logits))


def truncate(logits: Float[Array, "entries vocab"], params: Randomness, on_cpu: bool) -> Float[Array, "entries vocab"]:
    """Applies temperature, min-p, top-k and top-p. The best score is 0, and tokens that tie at a threshold all stay."""
    is_random = params.temperature > 0
    temperature = jnp.where(is_random, params.temperature, 1)
    peak = logits.max(1, keepdims=True)

    # Each use starts from the logits, since XLA would store an array that is passed into a conditional.
    def scores_within(widest_gap: Float[Array, " entries"]) -> Array:
        gaps = peak - logits
        return jnp.where(gaps <= widest_gap[:, None], -gaps / temperature[:, None], -jnp.inf)

    def top_k_gap() -> Array:
        ranks = jnp.abs(peak - logits).view(jnp.int32)  # Floats that are not negative sort as their bits do.
        last = _last_rank(ranks, jnp.ones_like(logits), params.top_k, _GAP_BITS, on_cpu)
        return jnp.minimum(last, _INFINITY_BITS).view(jnp.float32)

    widest_gap = _threshold_where(is_random & (params.top_k > 0), top_k_gap, jnp.inf)
    widest_gap = jnp.minimum(widest_gap, -jnp.log(params.min_p) * temperature)

    def top_p_mass() -> Array:
        # The masses give the ranks too, so that a pass reads one array.
        masses = jnp.exp(scores_within(widest_gap))
        ranks = _ONE_BITS - masses.view(jnp.int32)
        last = _last_rank(ranks, masses, params.top_p * masses.sum(1), _MASS_BITS, on_cpu)
        return (_ONE_BITS - last - _MASS_ULPS).view(jnp.float32)

    lowest_mass = _threshold_where(is_random & (params.top_p < 1), top_p_mass, 0)
    scores = scores_within(widest_gap)
    return jnp.where(jnp.exp(scores) >= lowest_mass[:, None], scores, -jnp.inf)


def _threshold_where(
    wanted: Bool[Array, " entries"], find: Callable[[], Array], keeps_all: float
) -> Float[Array, " entries"]:
    no_threshold = jnp.full(len(wanted), keeps_all, jnp.float32)
    return jnp.where(wanted, when(wanted, find, no_threshold), no_threshold)


def _last_rank(
    ranks: Int[Array, "entries vocab"],
    masses: Float[Array, "entries vocab"],
    target: Float[Array, " entries"],
    searched: range,
    on_cpu: bool,
) -> Int[Array, " entries"]:
    """Finds the first rank that has at least `target` mass up to it. Each pass decides some of the `searched` bits."""

    def decide_bits(bound: Array, shift: Array | int, bits: int) -> Array:
        trials = [bound | (digit << shift) for digit in range(1, 2**bits)]
        masses_before = _sums([jnp.where(ranks < trial[:, None], masses, 0) for trial in trials])
        for trial, mass_before in zip(trials, masses_before, strict=True):
            keeps_too_little = (mass_before < target) | (mass_before == 0)
            bound = jnp.where(keeps_too_little, trial, bound)
        return bound

    bound = jnp.zeros(len(ranks), jnp.int32)
    if on_cpu:  # The scores are in the CPU's cache, so the fewest comparisons win.
        return lax.fori_loop(0, len(searched), lambda step, bound: decide_bits(bound, searched[-1] - step, 1), bound)
    # The passes are unrolled, since a loop would keep the conditionals around it out of a CUDA graph.
    for shift in reversed(searched[::_BITS_PER_PASS]):
        bound = decide_bits(bound, shift, min(_BITS_PER_PASS, searched.stop - shift))
    return bound


def _sums(arrays: list[Float[Array, "entries vocab"]]) -> list[Float[Array, " entries"]]:
    """Sums several arrays in one reduction, so that what they are made from is read once."""
    zeros = [np.float32(0)] * len(arrays)
    return lax.reduce(arrays, zeros, lambda left, right: list(map(lax.add, left, right)), (1,))


def _draw(scores: Float[Array, "entries vocab"], params: Randomness) -> Int[Array, " entries"]:
    """Draws by Gumbel-max over blocks of the vocabulary, and then within the winning block.

    This needs hundreds of random numbers, not one per token. Unlike a walk along the cumulative sum, it rarely picks
    another token when rounding changes the logits a little.
    """
    blocks = _in_blocks(scores, _DRAW_BLOCK)
    entries, block_count, _ = blocks.shape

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
    ranked_by: Float[Array, "entries vocab"] | None = None,
) -> tuple[Int[Array, " entries"], Int[Array, "entries top"], Float[Array, "entries 1+top+listed"]]:
    """Returns the token's rank, the `top` best ids, and the logprobs of the token, the best ids and the listed ids.

    The best ids are those of `ranked_by`, if it is given.
    """
    top_ids = best_ids(logits if ranked_by is None else ranked_by, top)
    ids = jnp.concatenate([token[:, None], top_ids, listed], axis=1)
    picked_logits = jnp.take_along_axis(logits, ids, axis=1)
    token_logit = picked_logits[:, :1]
    rank = 1 + (logits > token_logit).sum(1, dtype=jnp.int32)
    return rank, top_ids, picked_logits - jax.nn.logsumexp(logits, axis=1, keepdims=True)


def best_ids(logits: Float[Array, "entries vocab"], top: int) -> Int[Array, "entries top"]:
    """Returns the ids of `lax.top_k`, which on a GPU would sort all the logits.

    The best tokens lie in the best blocks.
    """
    if not top:
        return jnp.zeros((len(logits), 0), jnp.int32)
    blocks = _in_blocks(logits, _TOP_BLOCK)
    entries, block_count, _ = blocks.shape
    if top >= block_count:
        return lax.top_k(logits, top)[1]
    best_blocks = lax.top_k(blocks.max(2), top)[1].sort(1)  # They are put in order, so that a tie goes to the lower id.
    candidates = jnp.take_along_axis(blocks, best_blocks[:, :, None], axis=1)
    block, offset = jnp.divmod(lax.top_k(candidates.reshape(entries, -1), top)[1], _TOP_BLOCK)
    return jnp.take_along_axis(best_blocks, block, axis=1) * _TOP_BLOCK + offset


def _in_blocks(scores: Float[Array, "entries vocab"], size: int) -> Float[Array, "entries blocks size"]:
    padded = jnp.pad(scores, [(0, 0), (0, -scores.shape[1] % size)], constant_values=-jnp.inf)
    return padded.reshape(len(scores), -1, size)
