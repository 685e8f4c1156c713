"""Describes a language model as blocks. A family is a function from a transformers config to a `ModelSpec`."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from jax import Array
from jaxtyping import Float, Int

from intarsia.model.block import Block
from intarsia.model.blocks.experts import Experts
from intarsia.model.blocks.rope import LongRope, Rope
from intarsia.model.blocks.score_head import ScoreHead, TokenHead
from intarsia.model.blocks.vocabulary import BiasedMatrix, Embedding, Head
from intarsia.model.context import LayerContext, State
from intarsia.model.modalities.audio import Audio
from intarsia.model.modalities.modality import Modality
from intarsia.model.modalities.video import Video
from intarsia.model.modalities.vision import Vision
from intarsia.model.params import Tree
from intarsia.model.quantization import Quantization
from intarsia.model.stack import Stack
from intarsia.ops.matmul.linear import Matrix


@dataclass(frozen=True)
class ModelSpec:
    """A language model, as blocks.

    Rows take the place of the embedding's output. So all that acts on tokens and rows alike comes after it.
    """

    embedding: Embedding
    layers: Stack
    head: Head
    max_positions: int
    before_layers: Block | None = None  # This block, such as learned positions, runs before the first layer.
    pad_id: int | None = None  # If the model reads ids beside its rows, a row that came without one gets this id.
    vision: Vision | None = None
    video: Video | None = None
    audio: Audio | None = None
    quantization: Quantization | None = None
    why_capped: str | None = None  # If `max_positions` is below the model's own context, this says why.
    # The repr keys the programs on disk. It leaves this head out, since that runs on the host.
    score_head: ScoreHead | TokenHead | None = field(default=None, repr=False)

    @classmethod
    def of(cls, hf: Any, embedding: Embedding, layers: Sequence[Block], head: Head) -> "ModelSpec":
        """Builds a spec with Llama's names for the layers, and the context length that the rope allows."""
        stack = Stack(tuple(layers))
        lengths = [rope.context_length(hf.max_position_embeddings) for rope in stack.find(Rope)]
        return cls(embedding, stack, head, max(lengths, default=hf.max_position_embeddings))

    def with_vision(self, vision: Vision | None, is_tied: bool | None, video: Video | None = None) -> "ModelSpec":
        return replace(self.with_tied_head(is_tied), vision=vision, video=video)

    def with_tied_head(self, is_tied: bool | None) -> "ModelSpec":
        """Sets whether the head is tied. In a model with a tower, the outer config decides that."""
        return replace(self, head=replace(self.head, is_tied=bool(is_tied)))

    def with_score_head(self, score_head: ScoreHead | TokenHead | None) -> "ModelSpec":
        """Returns the model as a classifier. A head with weights of its own takes the place of the one for tokens."""
        spec = self.without_head() if isinstance(score_head, ScoreHead) else self
        return replace(spec, score_head=score_head)

    def without_head(self) -> "ModelSpec":
        """Returns the model for a checkpoint that has no head for tokens. The embedding stands in for it."""
        return replace(self, head=replace(self.head, is_tied=True, has_bias=False, scheme=None))

    def for_context(self, length: int | None) -> "ModelSpec":
        """Returns the model as it serves this many positions. By default a long rope keeps to its original context."""
        original = min((rope.original_max_position_embeddings for rope in self.layers.find(LongRope)), default=None)
        if original is None or original >= self.max_positions:
            return self
        if (length or 0) > original:
            return replace(self, layers=self.layers.with_each(LongRope, is_long=True))
        why = f"a max_model_len of up to {self.max_positions} gives all requests the rope for long contexts"
        return replace(self, max_positions=original, why_capped=why)

    def with_whole_experts(self) -> "ModelSpec":
        """Returns the model under expert parallelism."""
        return replace(self, layers=self.layers.with_each(Experts, are_whole=True))

    @property
    def has_whole_experts(self) -> bool:
        """Returns True if the shards divide the experts among them, and False if each has a slice of every expert."""
        return any(experts.are_whole for experts in self.layers.find(Experts))

    @property
    def modalities(self) -> list[Modality]:
        """Returns those that have a tower of their own. Videos share that of the pictures."""
        return [modality for modality in (self.vision, self.audio) if modality]

    @property
    def added_layers(self) -> int:
        """Counts the first layers that may have rows added to their outputs, as by Qwen3-VL's deepstack."""
        return self.vision.row_width // self.hidden_size - 1 if self.vision else 0

    @property
    def vocab_size(self) -> int:
        """Counts the tokens, including those that only adapters have."""
        return self.embedding.split.count

    @property
    def hidden_size(self) -> int:
        """Returns the width of a row."""
        return self.embedding.hidden_size

    def params(self) -> Tree:
        """Declares the language model's weights. A tower has its own."""
        return {
            "embedding": self.embedding.params(),
            "before_layers": self.before_layers.params() if self.before_layers else None,
            "layers": self.layers.params(),
            "head": self.head.params(self.embedding),
        }

    def states(self) -> list[State | None]:
        """Returns what each layer keeps between steps."""
        return [layer.state() for layer in self.layers.layers]

    def rotary_tables(self, positions: Int[Array, "tokens axes"]) -> dict[Rope, Array]:
        return {rope: rope.table(positions) for rope in self.layers.find(Rope)}

    def embed(self, weights: Tree, ids: Int[Array, " tokens"], shards: int = 1) -> Float[Array, "tokens hidden"]:
        return self.embedding(weights["embedding"], ids, shards)

    def hidden_states(
        self, weights: Tree, x: Float[Array, "tokens hidden"], context: LayerContext
    ) -> Float[Array, "tokens hidden"]:
        """Takes rows through the layers and the final norm."""
        if self.before_layers:
            x = self.before_layers(weights["before_layers"], x, context)
        x = self.layers(weights["layers"], x, context)
        x = context.leave_layers(x, len(self.layers.layers))
        return self.head.norm(weights["head"]["norm"], x, context)

    def logits(self, weights: Tree, hidden: Float[Array, "tokens hidden"]) -> Float[Array, "tokens vocab"]:
        """Computes the logits of a model that has only one shard."""
        return self.head(self.head_matrix(weights), hidden, shards=1, live=None)[:, : self.vocab_size]

    def head_matrix(self, weights: Tree) -> Matrix:
        matrix = weights["embedding"] if self.head.is_tied else weights["head"]["weight"]
        return BiasedMatrix(matrix, weights["head"]["bias"]) if self.head.has_bias else matrix
