"""Declares `PoolingParams`, which holds the options of a request for an embedding or for scores."""

from dataclasses import dataclass
from numbers import Integral

import numpy as np

from intarsia.serving.types.errors import InputError

POOLING_TASKS = ("embed", "classify", "token_embed", "token_classify")


@dataclass
class PoolingParams:
    """Holds the options of `embed`, `classify`, `score` and `encode`. None leaves one to the engine's `pooler_config`.

    Args:
        use_activation: Whether a head's logits become probabilities, and whether an embedding is scaled to length 1.
        dimensions: How many of an embedding's numbers are kept.
        step_tag_id: For the task "token_classify", only the positions that have this id are scored.
        task: "embed", "classify", "token_embed" or "token_classify". It must agree with the method that is called.

    Raises:
        InputError: If an option has the wrong type or is out of range.
    """

    use_activation: bool | None = None
    dimensions: int | None = None
    step_tag_id: int | None = None
    task: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.use_activation, bool | np.bool_ | None):
            raise InputError(f"use_activation must be True or False, got {self.use_activation!r}.", "use_activation")
        _check_integer("dimensions", self.dimensions, least=1)
        _check_integer("step_tag_id", self.step_tag_id, least=0)
        if self.task not in (None, *POOLING_TASKS):
            raise InputError(f"The pooling task must be one of {', '.join(POOLING_TASKS)}, got {self.task!r}.", "task")


def _check_integer(name: str, value: int | None, least: int) -> None:
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
        raise InputError(f"{name} must be an integer from {least} up, got {value!r}.", name)
