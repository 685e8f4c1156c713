"""Finds the `Pooler` of a task by the task's name."""

from collections.abc import Callable

from intarsia.serving.entrypoints.pooling.classifier import Classifier, TokenClassifier
from intarsia.serving.entrypoints.pooling.embedder import Embedder, TokenEmbedder
from intarsia.serving.entrypoints.pooling.pooler import Pooler
from intarsia.serving.service import Service
from intarsia.serving.types.errors import InputError

_POOLERS: dict[str, Callable[[Service], Pooler]] = {
    "embed": Embedder,
    "classify": Classifier,
    "token_embed": TokenEmbedder,
    "token_classify": TokenClassifier,
}


def pooler_for(service: Service, task: str | None) -> Pooler:
    """Returns a pooler for one call. Without a task, it takes that of the engine's options or of the model."""
    if task is None:
        task = service.abilities.default_task
    if not isinstance(task, str) or task not in _POOLERS:
        raise InputError(f"The pooling task must be one of {', '.join(_POOLERS)}, got {task!r}.", "task")
    return _POOLERS[task](service)
