"""Drafts with a smaller language model that has the target's tokens."""

from dataclasses import dataclass, replace

from intarsia.model.block import Block
from intarsia.model.context import LayerContext, SlotState
from intarsia.model.drafters.drafter import Drafter, Rows, Summaries
from intarsia.model.drafters.vocabulary import DraftVocabulary
from intarsia.model.params import Tree
from intarsia.model.spec import ModelSpec

# Sizes of one family pad their vocabularies differently, and a model with pictures adds a few tokens.
_MOST_UNSHARED_TOKENS = 0.01


@dataclass(frozen=True, kw_only=True)
class DraftModel(Drafter):
    before_layers: Block | None
    norm: Block

    is_whole_model = True

    @classmethod
    def of(cls, spec: ModelSpec, target: ModelSpec) -> "DraftModel":
        sizes = spec.embedding.vocab_size, target.embedding.vocab_size
        if abs(sizes[0] - sizes[1]) > _MOST_UNSHARED_TOKENS * sizes[1]:
            raise ValueError(f"it has {sizes[0]} tokens and the model has {sizes[1]}, but they must share a tokenizer")
        for index, state in enumerate(spec.states()):
            if isinstance(state, SlotState):
                raise ValueError(f"its layer {index} is recurrent, and so could not take a wrong draft back")
        head = spec.embedding if spec.head.is_tied else replace(spec.embedding, tensor=spec.head.tensor)
        vocabulary = DraftVocabulary.of(
            target, embedding=spec.embedding, head=head, finish=spec.head.without_weights(), maps_rows=True
        )
        return cls(layers=spec.layers, vocabulary=vocabulary, before_layers=spec.before_layers, norm=spec.head.norm)

    def params(self) -> Tree:
        before_layers = self.before_layers.params() if self.before_layers else None
        return super().params() | {"before_layers": before_layers, "norm": self.norm.params()}

    def advance(self, weights: Tree, rows: Rows, summaries: Summaries, context: LayerContext) -> tuple[Rows, Summaries]:
        if self.before_layers:
            rows = self.before_layers(weights["before_layers"], rows, context)
        x = self.layers(weights["layers"], rows, context)
        return self.norm(weights["norm"], x, context), summaries
