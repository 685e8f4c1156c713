"""Defines what `embed`, `classify`, `score` and `encode` return."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from intarsia.serving.types.display import Count, Tabular, brief, brief_repr


@dataclass
class EmbeddingOutput:
    """Holds a prompt's pooled hidden states.

    Attributes:
        embedding: The vector. It has as many numbers as the model's hidden size, unless the folder's
            sentence-transformers modules or `dimensions` change that.
    """

    embedding: list[float]

    def __repr__(self) -> str:
        return brief_repr(self, embedding=Count.of(self.embedding, "numbers"))


@dataclass
class ClassificationOutput:
    """Holds what a head makes of a whole prompt.

    Attributes:
        probs: A probability for each label, or its logit with `use_activation=False`.
        label: The name of the label that has the highest.
    """

    probs: list[float]
    label: str

    @property
    def num_classes(self) -> int:
        """Counts the labels."""
        return len(self.probs)


@dataclass
class ScoringOutput:
    """Holds how well a document fits a query.

    Attributes:
        score: The value of the head's one label, or the cosine of the two embeddings.
    """

    score: float


@dataclass
class PoolingOutput:
    """Holds the result of any pooling task.

    Attributes:
        data: A float32 array. It is a vector for "embed" and "classify", and has a vector for each position for
            "token_embed" and "token_classify".
    """

    data: Float[np.ndarray, "*positions size"]

    def __repr__(self) -> str:
        return brief_repr(self)


class _Shown(Tabular):
    """Prints the result of a prompt briefly, and as a line of a table in a notebook."""

    prompt_token_ids: list[int]
    index: int

    def __repr__(self) -> str:
        return brief_repr(self, prompt_token_ids=Count.of(self.prompt_token_ids, "positions"))

    def _record_with(self, *cells: str) -> list[tuple[str, ...]]:
        return [(str(self.index), str(len(self.prompt_token_ids)), *cells)]


def _rounded(numbers: list[float]) -> str:
    return brief([round(number, 3) for number in numbers])


@dataclass(repr=False)
class EmbeddingRequestOutput(_Shown):
    """Holds what `LLM.embed` returns for one prompt.

    Attributes:
        request_id: An id that the engine made up.
        outputs: Holds the vector, as `outputs.embedding`.
        prompt_token_ids: One id for each position of the prompt. It is 0 where a row came without an id.
        num_cached_tokens: How many positions of the prompt came from the prefix cache.
        index: The prompt's place among the prompts of its call, from 0.
    """

    request_id: str
    outputs: EmbeddingOutput
    prompt_token_ids: list[int]
    num_cached_tokens: int
    index: int = 0

    _COLUMNS = ("", "Positions", "Embedding")

    def _records(self) -> list[tuple[str, ...]]:
        return self._record_with(_rounded(self.outputs.embedding))


@dataclass(repr=False)
class ClassificationRequestOutput(_Shown):
    """Holds what `LLM.classify` returns for one prompt.

    Attributes:
        request_id: An id that the engine made up.
        outputs: Holds the probabilities, as `outputs.probs`.
        prompt_token_ids: One id for each position of the prompt. It is 0 where a row came without an id.
        num_cached_tokens: How many positions of the prompt came from the prefix cache.
        index: The prompt's place among the prompts of its call, from 0.
    """

    request_id: str
    outputs: ClassificationOutput
    prompt_token_ids: list[int]
    num_cached_tokens: int
    index: int = 0

    _COLUMNS = ("", "Positions", "Label", "Probabilities")

    def _records(self) -> list[tuple[str, ...]]:
        return self._record_with(self.outputs.label, _rounded(self.outputs.probs))


@dataclass(repr=False)
class ScoringRequestOutput(_Shown):
    """Holds what `LLM.score` returns for one pair.

    Attributes:
        request_id: An id that the engine made up.
        outputs: Holds the score, as `outputs.score`.
        prompt_token_ids: One id for each position of the pair. It is 0 where a row came without an id.
        num_cached_tokens: How many of those positions came from the prefix cache.
        index: The pair's place among the pairs of its call, from 0.
    """

    request_id: str
    outputs: ScoringOutput
    prompt_token_ids: list[int]
    num_cached_tokens: int
    index: int = 0

    _COLUMNS = ("", "Positions", "Score")

    def _records(self) -> list[tuple[str, ...]]:
        return self._record_with(f"{self.outputs.score:.4g}")


@dataclass(repr=False)
class PoolingRequestOutput(_Shown):
    """Holds what `LLM.encode` and `AsyncLLM.encode` give for one prompt.

    Attributes:
        request_id: The id that the caller gave, or else one that the engine made up.
        outputs: Holds the array, as `outputs.data`.
        prompt_token_ids: One id for each position of the prompt. It is 0 where a row came without an id.
        num_cached_tokens: How many positions of the prompt came from the prefix cache.
        index: The prompt's place among the prompts of its call, from 0.
        finished: Always True.
    """

    request_id: str
    outputs: PoolingOutput
    prompt_token_ids: list[int]
    num_cached_tokens: int
    index: int = 0
    finished: bool = True

    _COLUMNS = ("", "Positions", "Data")

    def _records(self) -> list[tuple[str, ...]]:
        return self._record_with(brief(self.outputs.data))
