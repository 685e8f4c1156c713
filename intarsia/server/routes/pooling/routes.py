"""Lists the routes for embeddings and scores, for the server and for batches."""

from typing import Any, NamedTuple

from pydantic import BaseModel

from intarsia.server.protocol import schemas
from intarsia.server.routes.pooling.any_task import PoolingWriter
from intarsia.server.routes.pooling.classify import ClassifyWriter
from intarsia.server.routes.pooling.generative_scoring import GenerativeScoringWriter
from intarsia.server.routes.pooling.score import RerankWriter, ScoreWriter
from intarsia.server.routes.writers import Writer


class Route(NamedTuple):
    paths: tuple[str, ...]
    writer_type: type[Writer[Any]]
    response_type: type[BaseModel]
    example: dict[str, Any]
    description: str


_QUERY = "What is the capital of France?"
_DOCUMENTS = ["Paris is in France.", "Cats purr."]
SCORING_ROUTES = {
    "classify": Route(
        ("/classify",),
        ClassifyWriter,
        schemas.Classifications,
        {"input": "Hello"},
        "Gives each prompt the probabilities of the head's labels.",
    ),
    "score": Route(
        ("/score", "/v1/score"),
        ScoreWriter,
        schemas.Scores,
        {"queries": _QUERY, "documents": _DOCUMENTS},
        "Scores each document against its query.",
    ),
    "rerank": Route(
        ("/rerank", "/v1/rerank", "/v2/rerank"),
        RerankWriter,
        schemas.Ranking,
        {"query": _QUERY, "documents": _DOCUMENTS},
        "Scores documents against one query, and lists the best first.",
    ),
    "pooling": Route(
        ("/pooling",),
        PoolingWriter,
        schemas.PooledArrays,
        {"input": "Hello"},
        "Gives the embedding or the labels of each prompt, or of each of its positions.",
    ),
    "generative_scoring": Route(
        ("/generative_scoring",),
        GenerativeScoringWriter,
        schemas.Scores,
        {"query": "Is this a city? ", "items": ["Paris:", "Cats:"], "label_token_ids": [1, 2]},
        "Gives the probability that a label is the next token after the query and each item.",
    ),
}
