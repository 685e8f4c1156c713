"""Declares `PoolerConfig`, which holds an engine's defaults for embeddings and scores."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from intarsia.serving.config.option_fields import check_options, option
from intarsia.serving.types.pooling_params import POOLING_TASKS

_OF_PROMPTS = ("LAST", "MEAN", "CLS")
_OF_POSITIONS = ("ALL", "STEP")


@dataclass(frozen=True)
class PoolerConfig:
    """Holds an engine's defaults for embeddings and scores, as its `pooler_config`. A dict of these fields does too.

    Args:
        task: The pooling task of a request that names none. Default: the model's own.
        pooling_type: Sets whichever of the next two has this value.
        seq_pooling_type: Which states stand for a whole prompt: "LAST", "MEAN", or "CLS" for the first position's.
        tok_pooling_type: Which positions get a result of their own: "ALL", or "STEP" for those of `step_tag_id`.
        use_activation: Whether a head's logits become probabilities, and whether an embedding is scaled to length 1.
        dimensions: How many of an embedding's numbers are kept.
        step_tag_id: The id of the token that ends a step, for a process reward model.
        logit_mean: This is subtracted from a head's logits.
        logit_sigma: The logits are then divided by this.

    Raises:
        ValueError: If a field is out of range, or if two contradict each other.
    """

    task: str | None = option(None, "", POOLING_TASKS)
    pooling_type: str | None = option(None, "", _OF_PROMPTS + _OF_POSITIONS)
    seq_pooling_type: str | None = option(None, "", _OF_PROMPTS)
    tok_pooling_type: str | None = option(None, "", _OF_POSITIONS)
    use_activation: bool | None = None
    dimensions: int | None = option(None, "", least=1)
    step_tag_id: int | None = option(None, "", least=0)
    logit_mean: float | None = None
    logit_sigma: float | None = None

    def __post_init__(self) -> None:
        check_options(self)
        if self.pooling_type and (self.seq_pooling_type or self.tok_pooling_type):
            raise ValueError("pooling_type cannot be set beside seq_pooling_type or tok_pooling_type.")
        if self.logit_sigma == 0:
            raise ValueError("logit_sigma must not be 0.")


def read_pooler_config(given: Mapping[str, Any] | None) -> PoolerConfig:
    """Checks the option, and moves its `pooling_type` into the field that it stands for."""
    known = [declared.name for declared in fields(PoolerConfig)]
    values = {name: value for name, value in (given or {}).items() if value is not None}
    for name in values:
        if name not in known:
            raise ValueError(f"pooler_config has {name}, which is not supported; these are: {', '.join(known)}.")
    config = PoolerConfig(**values)
    if config.pooling_type in _OF_PROMPTS:
        return replace(config, pooling_type=None, seq_pooling_type=config.pooling_type)
    if config.pooling_type in _OF_POSITIONS:
        return replace(config, pooling_type=None, tok_pooling_type=config.pooling_type)
    return config
