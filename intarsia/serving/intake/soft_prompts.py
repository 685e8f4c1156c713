"""Rows that the operator loads once and requests name."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from intarsia.model.loading.checkpoint import Checkpoint
from intarsia.serving.engine.limits import Limits
from intarsia.serving.intake.raw_rows import own_copy, read_rows

# These are saved as nothing but rows. P-tuning is saved with its encoder already applied.
_PEFT_TYPES = ("PROMPT_TUNING", "P_TUNING")


class SoftPrompt(NamedTuple):
    rows: Float[np.ndarray, "rows hidden"]
    leads: bool  # it goes before a chat's template and BOS, which is where PEFT trains it


def load_soft_prompt(name: str, source: Any, model: Checkpoint, limits: Limits) -> SoftPrompt:
    """Reads a PEFT folder or its name on the hub, a tensor file, or an array. The hub is reached as for the model."""
    field = f"The soft prompt {name!r}"
    leads = False
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if path.is_file():
            source = path.read_bytes()
        else:
            source = _from_peft(model.beside(source), field)
            leads = True
    rows = read_rows(source, limits.hidden_size, field)
    return SoftPrompt(own_copy(rows, limits.activation_dtype, field), leads)


def _from_peft(files: Checkpoint, field: str) -> np.ndarray:
    peft_type = files.adapter_config().get("peft_type")
    if peft_type not in _PEFT_TYPES:
        raise ValueError(f"{field} has the peft_type {peft_type}; these are supported: {', '.join(_PEFT_TYPES)}.")
    tensors = files.adapter_tensors()
    if list(tensors) != ["prompt_embeddings"]:
        raise ValueError(f"{field} holds {', '.join(tensors)}; expected prompt_embeddings alone.")
    return tensors["prompt_embeddings"]
