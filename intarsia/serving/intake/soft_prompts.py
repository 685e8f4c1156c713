"""Rows that the operator loads once and requests name."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from intarsia.model.loading.checkpoint import Checkpoint
from intarsia.serving.engine.limits import Limits
from intarsia.serving.intake.draft import own_copy, read_rows

_ROWS_ALONE = ("PROMPT_TUNING", "P_TUNING")  # the latter is saved with its encoder already applied


class SoftPrompt(NamedTuple):
    rows: Float[np.ndarray, "rows hidden"]
    leads: bool  # PEFT trains one in front of everything, BOS and template included


def load_soft_prompt(name: str, source: Any, model: Checkpoint, limits: Limits) -> SoftPrompt:
    """From a PEFT folder or its name on the hub, a tensor file, or an array. The hub is reached as for the model."""
    field = f"The soft prompt {name!r}"
    leads = False
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        leads = not path.is_file()
        source = _from_peft(model.beside(source), field) if leads else path.read_bytes()
    rows = read_rows(source, limits.hidden_size, field)
    return SoftPrompt(own_copy(rows, limits.activation_dtype, field), leads)


def _from_peft(files: Checkpoint, field: str) -> np.ndarray:
    if (kind := files.adapter_config().get("peft_type")) not in _ROWS_ALONE:
        raise ValueError(f"{field} has the peft_type {kind}; these are supported: {', '.join(_ROWS_ALONE)}.")
    tensors = files.adapter_tensors()
    if list(tensors) != ["prompt_embeddings"]:
        raise ValueError(f"{field} holds {', '.join(tensors)}; expected prompt_embeddings alone.")
    return tensors["prompt_embeddings"]
