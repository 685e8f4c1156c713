"""Scores documents against queries: by a head that reads each pair, or by the cosine of two embeddings."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from intarsia.serving.entrypoints.pooling.classifier import Classifier
from intarsia.serving.entrypoints.pooling.embedder import Embedder
from intarsia.serving.entrypoints.pooling.pair_formats import TemplateOptions, pair_format
from intarsia.serving.entrypoints.pooling.pairs import Side, paired
from intarsia.serving.entrypoints.pooling.pooler import Pooled, Pooler
from intarsia.serving.inputs.prompt.tokenization import Tokenization
from intarsia.serving.pooling.sentence_modules import normalized
from intarsia.serving.service import Service
from intarsia.serving.types.errors import InputError


class ScorePlan(NamedTuple):
    prompts: list[Any]
    by_pair: list[tuple[int, ...]]  # Each pair's score is made from the results of the prompts at these places.


class Scorer(ABC):
    """Plans the prompts for the pairs of one call, and makes the scores of their results."""

    pooler: Pooler
    tokenization: Tokenization

    @abstractmethod
    def plan(self, queries: list[Side], documents: list[Side], extras: Mapping[str, Any]) -> ScorePlan:
        """Plans the prompts. Each gets the `extras`, such as a `cache_salt`."""

    @abstractmethod
    def score(self, results: Sequence[Pooled]) -> float:
        """Makes one pair's score of its prompts' results."""


class HeadScorer(Scorer):
    """The query comes first in each prompt, so the prefix cache computes it once for all of its documents."""

    def __init__(self, service: Service, options: TemplateOptions, requested: Tokenization) -> None:
        self.pooler = classifier = Classifier(service)
        if len(classifier.labels) != 1:
            count = len(classifier.labels)
            raise InputError(f"A score needs a head with one label, and this has {count}. Use it to classify.", "model")
        rules = service.abilities.pair_rules
        requested = replace(
            requested,
            truncate_prompt_tokens=requested.truncate_prompt_tokens or rules.max_length,
            truncation_side=requested.truncation_side or rules.truncation_side,
        )
        self._format = pair_format(service, options, classifier.tokenization(requested))
        self.tokenization = self._format.tokenization

    def plan(self, queries: list[Side], documents: list[Side], extras: Mapping[str, Any]) -> ScorePlan:
        places = paired(queries, documents)
        prompts = [self._format.prompt(queries[query], documents[document], extras) for query, document in places]
        return ScorePlan(prompts, [(place,) for place in range(len(prompts))])

    def score(self, results: Sequence[Pooled]) -> float:
        [of_pair] = results
        return float(of_pair[0])


class CosineScorer(Scorer):
    def __init__(self, service: Service, options: TemplateOptions, requested: Tokenization) -> None:
        options.refuse_any("this model is scored by the cosine of two embeddings")
        self._media = service.multimodal.media
        self.pooler = Embedder(service)
        self.tokenization = self.pooler.tokenization(requested)

    def plan(self, queries: list[Side], documents: list[Side], extras: Mapping[str, Any]) -> ScorePlan:
        by_pair: list[tuple[int, ...]] = []
        for query, document in paired(queries, documents):
            by_pair.append((query, len(queries) + document))
        return ScorePlan([{**self._as_prompt(side), **extras} for side in (*queries, *documents)], by_pair)

    def score(self, results: Sequence[Pooled]) -> float:
        query, document = results
        return float(normalized(query) @ normalized(document))

    def _as_prompt(self, side: Side) -> dict[str, Any]:
        if side.text is None:
            return {"prompt_parts": side.framed_parts(self._media)}
        return {"prompt": side.text}


def scorer_for(service: Service, options: TemplateOptions, requested: Tokenization) -> Scorer:
    abilities = service.abilities
    if abilities.is_for_embeddings:
        return CosineScorer(service, options, requested)
    if abilities.head is None:
        raise InputError(f"{abilities.why_no_scores} For the cosine of two embeddings, set convert to embed.", "model")
    return HeadScorer(service, options, requested)
