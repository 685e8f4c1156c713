"""The hooks that a request has switched on, and the records that they make for it."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int, UInt32

from intarsia.serving.engine.request.spans.latent import LatentRows
from intarsia.serving.types.hook import AT_LOGITS

Leaves = list[np.ndarray]  # The engine sees each of a hook's trees as a flat list.


def words_of_seed(seed: int) -> tuple[int, int]:
    return divmod(seed % 2**64, 2**32)


@dataclass(frozen=True, eq=False)
class Arrays:
    """A hook's weights, or a request's arguments for it."""

    leaves: Leaves
    key: bytes

    @classmethod
    def of(cls, leaves: Leaves) -> "Arrays":
        digest = hashlib.sha256()
        for leaf in leaves:
            digest.update(leaf.reshape(-1).view(np.uint8).data)
        return cls(leaves, digest.digest())

    @property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in self.leaves)


@dataclass(frozen=True, eq=False)
class HookUse:
    """One hook with one request's arguments. The request keeps these weights, even if the hook gets new ones."""

    name: str
    at: int | str
    weights: Arrays
    args: Arrays
    is_random: bool = False  # This is True if its function reads the random key.
    no_records: Leaves = field(default_factory=list)  # These have the records' shapes, for no position.
    as_tree: Callable[[Leaves], Any] = list  # This gives records the form in which the function returns them.

    @property
    def key(self) -> bytes:
        return hashlib.sha256(self.name.encode() + self.weights.key + self.args.key).digest()

    @property
    def is_at_layer(self) -> bool:
        return isinstance(self.at, int)


@dataclass(frozen=True, eq=False)
class UsedHooks:
    by_name: dict[str, HookUse]
    # The latent steps that name no hook pass through this one. If there are several, such steps are refused.
    for_bare_steps: tuple[str, ...] = ()
    # In a stream or a session, the positions before each end had that seed. The others have the request's own.
    seed_ends: tuple[int, ...] = ()
    earlier_seeds: tuple[int, ...] = ()

    @cached_property
    def is_random(self) -> bool:
        return any(use.is_random for use in self.by_name.values())

    @cached_property
    def recording(self) -> list[HookUse]:
        return [use for use in self.by_name.values() if use.no_records]

    @cached_property
    def on_logits(self) -> list[HookUse]:
        return [use for use in self.by_name.values() if use.at == AT_LOGITS]

    @property
    def allows_caching(self) -> bool:
        """Returns False if keys and values depend on the seed."""
        return not any(use.is_random and use.at != AT_LOGITS for use in self.by_name.values())

    @property
    def key_of_layers(self) -> bytes:
        """Hashes the hooks that change every position."""
        return b"".join(use.key for _, use in sorted(self.by_name.items()) if use.is_at_layer)

    def for_steps(self, steps: LatentRows) -> HookUse | None:
        if steps.hook:
            return self.by_name[steps.hook]
        return self.by_name[self.for_bare_steps[0]] if self.for_bare_steps and not steps.top_k else None

    def with_seed_until(self, end: int, seed: int) -> "UsedHooks":
        """Notes the seed of the positions so far, so that they draw the same if they are computed again."""
        if not self.is_random:
            return self
        kept = len(self.seed_ends) - (self.earlier_seeds[-1:] == (seed,))
        return replace(self, seed_ends=(*self.seed_ends[:kept], end), earlier_seeds=(*self.earlier_seeds[:kept], seed))

    def seeds_at(self, positions: Int[np.ndarray, " positions"], own_seed: int) -> UInt32[np.ndarray, "positions 2"]:
        seeds = [words_of_seed(seed) for seed in (*self.earlier_seeds, own_seed)]
        return np.array(seeds, np.uint32)[np.searchsorted(self.seed_ends, positions, side="right")]


class _Piece(NamedTuple):
    positions: Int[np.ndarray, " positions"]
    leaves: Leaves


class HookRecords:
    """Collects what a request's hooks record. Recomputing after a preemption records nothing twice."""

    def __init__(self, start: int = 0) -> None:
        self._start = start  # The positions before this belong to a KV prefix, or to earlier pieces of a stream.
        self._uses: dict[str, HookUse] = {}
        self._pieces: dict[str, list[_Piece]] = {}

    def following(self) -> "HookRecords":
        """Returns a collector that goes on from what this one has."""
        other = HookRecords(self._start)
        other._uses = self._uses.copy()
        other._pieces = {name: pieces.copy() for name, pieces in self._pieces.items()}
        return other

    def expecting(self, hooks: UsedHooks) -> "HookRecords":
        for use in hooks.recording:
            self._uses[use.name] = use
            self._pieces.setdefault(use.name, [])
        return self

    def next_position(self, name: str) -> int:
        """Returns the first position at which this hook's record is still wanted."""
        pieces = self._pieces[name]
        return int(pieces[-1].positions[-1]) + 1 if pieces else self._start

    def record(self, name: str, positions: Int[np.ndarray, " positions"], leaves: Leaves) -> None:
        is_new = positions >= self.next_position(name)
        if is_new.any():
            self._pieces[name].append(_Piece(positions[is_new], [leaf[is_new] for leaf in leaves]))

    def result(self, fed: int) -> dict[str, Any]:
        """Returns each hook's records of the first `fed` positions. The engine may have run past those."""
        records = {}
        for name, use in self._uses.items():
            pieces = [_Piece(np.zeros(0, np.int64), use.no_records), *self._pieces[name]]
            count = np.searchsorted(np.concatenate([piece.positions for piece in pieces]), fed)
            by_leaf = zip(*(piece.leaves for piece in pieces), strict=True)
            records[name] = use.as_tree([np.concatenate(of_leaf)[:count] for of_leaf in by_leaf])
        return records
