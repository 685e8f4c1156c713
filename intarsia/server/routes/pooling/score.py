"""Reads the bodies of POST /score and POST /rerank, and writes the scores of their pairs."""

from abc import abstractmethod
from typing import Any, TypeVar

from pydantic import Field, PrivateAttr

from intarsia.server.protocol.pair_fields import OneSide, Sides, check_repeats, read_limited
from intarsia.server.protocol.pooling_request import PooledRequest
from intarsia.server.routes.pooling.writer import PooledWriter
from intarsia.server.settings import Settings
from intarsia.serving.entrypoints.pooling.pair_formats import TemplateOptions
from intarsia.serving.entrypoints.pooling.pairs import Side
from intarsia.serving.entrypoints.pooling.pooler import Pooled, Pooler
from intarsia.serving.entrypoints.pooling.scorers import Scorer, scorer_for
from intarsia.serving.inputs.prompt.tokenization import Tokenization
from intarsia.serving.service import Service
from intarsia.serving.tokenizer.tokenizer import Tokenizer
from intarsia.serving.types.errors import InputError
from intarsia.serving.types.outputs import CompletionOutput, RequestOutput
from intarsia.serving.types.pooling_params import PoolingParams


class PairRequest(PooledRequest):
    """The fields that scoring and reranking share."""

    use_activation: bool | None = Field(None, description="False gives logits.")
    instruction: str | None = Field(None, description="Says what makes a document fit, for the score template.")
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    max_tokens_per_query: int = Field(0, ge=0, description="A longer text is cut. 0 cuts none.")
    max_tokens_per_doc: int = Field(0, ge=0, description="A longer text is cut. 0 cuts none.")
    _scorer: Scorer = PrivateAttr()
    _tokenizer: Tokenizer | None = PrivateAttr()
    _by_pair: list[tuple[int, ...]] = PrivateAttr()

    @abstractmethod
    def take_sides(self) -> tuple[list[Side], list[Side]]:
        """Moves the queries and the documents out of the body."""

    def make_pooler(self, service: Service, settings: Settings) -> Pooler:
        if self.chat_template and not settings.trust_request_chat_template:
            raise InputError("chat_template needs --trust-request-chat-template.", "chat_template")
        template = TemplateOptions(self.chat_template, self.instruction, self.chat_template_kwargs)
        self._scorer = scorer_for(service, template, super().tokenization())
        self._tokenizer = service.tokenizer
        return self._scorer.pooler

    def make_options(self) -> PoolingParams:
        return PoolingParams(self.use_activation)

    def take_as_sent(self, settings: Settings) -> list[Any]:
        queries, documents = self.take_sides()
        queries = [one.cut_to(self.max_tokens_per_query, self._tokenizer, "max_tokens_per_query") for one in queries]
        documents = [one.cut_to(self.max_tokens_per_doc, self._tokenizer, "max_tokens_per_doc") for one in documents]
        if len(queries) == 1:
            check_repeats(queries[0], len(documents))
        prompts, self._by_pair = self._scorer.plan(queries, documents, self.prompt_extras(settings))
        return prompts

    def tokenization(self) -> Tokenization:
        return self._scorer.tokenization

    def scores_of(self, results: list[Pooled]) -> list[float]:
        return [self._scorer.score([results[place] for place in places]) for places in self._by_pair]


class ScoreRequest(PairRequest):
    """A request for scores has `queries` and `documents`, or the same two under vLLM's other names."""

    queries: Sides | None = Field(None, description="One for all documents, or one for each.")
    documents: Sides | None = None
    items: Sides | None = None
    text_1: Sides | None = None
    text_2: Sides | None = None
    data_1: Sides | None = None
    data_2: Sides | None = None

    def take_sides(self) -> tuple[list[Side], list[Side]]:
        queries = self._take_one_of("queries", "text_1", "data_1")
        return queries, self._take_one_of("documents", "items", "text_2", "data_2")

    def _take_one_of(self, *names: str) -> list[Side]:
        given = [name for name in names if getattr(self, name) is not None]
        if len(given) != 1:
            raise InputError(f"Exactly one of {', '.join(names)} must be given.", names[0])
        [name] = given
        sides = read_limited(getattr(self, name), name)
        setattr(self, name, None)
        return sides


class RerankRequest(PairRequest):
    query: OneSide
    documents: Sides
    top_n: int = Field(0, ge=0, description="How many of the best to return. 0 returns all.")
    return_documents: bool = True
    _shown: list[dict[str, Any]] = PrivateAttr()

    def take_sides(self) -> tuple[list[Side], list[Side]]:
        queries = read_limited(self.query, "query")
        documents = read_limited(self.documents, "documents")
        self._shown = list(map(_as_shown, documents))
        self.query = self.documents = ""
        return queries, documents

    def shown_document(self, index: int) -> dict[str, Any]:
        return self._shown[index]


def _as_shown(document: Side) -> dict[str, Any]:
    """Repeats a document in a result. A tensor or a file is left out, so its part has only its type."""
    if document.text is not None:
        return {"text": document.text, "multi_modal": None}
    parts: list[dict[str, Any]] = []
    for part in document.parts:
        if isinstance(part, str):
            parts.append({"type": "text", "text": part})
        else:
            parts.append({"type": part.get("type") if isinstance(part, dict) else "token_ids"})
    return {"text": None, "multi_modal": parts}


Body = TypeVar("Body", bound=PairRequest)


class _PairWriter(PooledWriter[Body]):
    def write(self, output: RequestOutput, completion: CompletionOutput) -> dict[str, Any]:
        """Hands the prompt's result on to `arrange`, since a score may need those of two prompts."""
        return {self.items_key: [{"index": self._prompt_index, "result": self._result(output)}]}


class ScoreWriter(_PairWriter[ScoreRequest]):
    body_type = ScoreRequest
    id_prefix = "score"

    def arrange(self, items: list[dict[str, Any]]) -> list[dict[str, Any]]:
        scores = self._body.scores_of([item["result"] for item in items])
        return [{"index": index, "object": "score", "score": score} for index, score in enumerate(scores)]


class RerankWriter(_PairWriter[RerankRequest]):
    body_type = RerankRequest
    id_prefix = "rerank"
    items_key = "results"

    def arrange(self, items: list[dict[str, Any]]) -> list[dict[str, Any]]:
        body = self._body
        scores = body.scores_of([item["result"] for item in items])
        best_first = sorted(range(len(scores)), key=lambda index: -scores[index])
        results = []
        for index in best_first[: body.top_n or None]:
            result: dict[str, Any] = {"index": index, "relevance_score": scores[index]}
            if body.return_documents:
                result["document"] = body.shown_document(index)
            results.append(result)
        return results
