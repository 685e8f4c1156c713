"""Defines what a drafter does: it follows the positions that its target computes, and guesses the tokens after them.

Papers pair the target's state at position i with the token at i + 1, and call that entry i. We call it entry i + 1.
So an entry depends on no later token, and lies in the target's own pages, where it is cached, chunked and forked
with them. Rotary positions are relative, so the result is the same.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from jax import Array
from jaxtyping import Float

from intarsia.model.blocks.rope import Rope
from intarsia.model.context import LayerContext, State
from intarsia.model.drafters.vocabulary import DraftVocabulary
from intarsia.model.params import Tree
from intarsia.model.stack import Stack

Rows = Float[Array, "tokens hidden"]
# A summary is what a drafter makes of the target's states at one position. Past the target, it is the drafter's guess.
Summaries = Float[Array, "tokens summary_width"]


@dataclass(frozen=True, kw_only=True)
class Drafter(ABC):
    layers: Stack
    vocabulary: DraftVocabulary
    tapped_layers: tuple[int, ...] = ()  # It reads what enters these layers of the target.
    summary_width: int = 0  # This is 0 if an entry needs nothing from the position before.
    block_size: int = 1  # One pass takes this many positions. With more than one, it gives all drafts at once.
    usual_drafts: int | None = None  # Its config suggests this many draft tokens.

    # If True, it has keys and values that depend on attention, so that following costs it a whole pass.
    is_whole_model: ClassVar[bool] = False
    # If True, it has no cache of its own. It attends over the target's, and stays at one position.
    reads_target_cache: ClassVar[bool] = False

    def params(self) -> Tree:
        return {"layers": self.layers.params(), "vocabulary": self.vocabulary.params()}

    def states(self) -> list[State | None]:
        return [layer.state() for layer in self.layers.layers]

    def rotary_tables(self, positions: Array) -> dict[Rope, Array]:
        return {rope: rope.table(positions) for rope in self.layers.find(Rope)}

    def summarise(self, weights: Tree, hidden: Rows, taps: Sequence[Rows], context: LayerContext) -> Summaries:
        """Makes each position's summary, of the target's final hidden state and of the tapped layers' inputs."""
        return hidden

    def follow(self, weights: Tree, rows: Rows, summaries: Summaries, context: LayerContext) -> None:
        """Caches its keys and values for positions that the target has computed.

        With a `summary_width`, each row comes with the summary of the position before it, and otherwise with its own.
        """
        self.advance(weights, rows, summaries, context)

    @abstractmethod
    def advance(self, weights: Tree, rows: Rows, summaries: Summaries, context: LayerContext) -> tuple[Rows, Summaries]:
        """Runs on the rows of tokens that the target has not seen. Returns the head's input, and their summaries."""

    def block_after(self, ids: Array) -> Array:
        """Returns the ids of one pass, `block_size` for each sequence, given each one's latest token."""
        return ids

    def logits(self, weights: Tree, hidden: Rows, context: LayerContext) -> Float[Array, "tokens vocab"]:
        """Returns logits over the target's vocabulary, given what `advance` gave."""
        return self.vocabulary.logits(weights["vocabulary"], hidden, context)
