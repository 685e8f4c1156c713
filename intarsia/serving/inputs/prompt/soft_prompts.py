"""Keeps the soft prompts, which are rows or KV prefixes that the operator loads and that requests name."""

import os
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from intarsia.model.loading.checkpoint import Checkpoint
from intarsia.model.loading.weight_files import index_file, read_floats
from intarsia.serving.engine.batch.limits import Limits
from intarsia.serving.engine.request.spans.kv_prefix import KVPrefix
from intarsia.serving.inputs.lora import check_new_name
from intarsia.serving.inputs.prompt.kv_prefixes import check_model_takes_prefix, read_prefix
from intarsia.serving.inputs.tensors.raw_rows import own_copy, read_rows, stored_bytes
from intarsia.serving.thread_pools.cancellable import committing
from intarsia.serving.types.errors import InputError, NotLoadedError

# These are saved as one tensor, with any encoder or projection already applied.
_PEFT_TYPES = ("PROMPT_TUNING", "P_TUNING", "PREFIX_TUNING")


class SoftPrompt(NamedTuple):
    rows: Float[np.ndarray, "rows hidden"] | KVPrefix
    leads: bool  # If True, it goes before a chat's template and BOS, which is where PEFT trains it.
    precedes_bos: bool = True  # A KV prefix that is not PEFT's has its own BOS, as it does when it is given as a part.


class SoftPrompts:
    def __init__(self, sources: Mapping[str, Any], model: Checkpoint, limits: Limits) -> None:
        self._model = model
        self._limits = limits
        self._lock = threading.Lock()
        self.by_name = {name: _load(name, source, model, limits, lambda size: None) for name, source in sources.items()}
        self._added_bytes: dict[str, int] = {}

    @property
    def added_bytes(self) -> int:
        """Counts the bytes of the soft prompts that were loaded after the start."""
        return sum(self._added_bytes.copy().values())

    def load(
        self, name: str, source: Any, load_inplace: bool, admit: Callable[[int], None] = lambda size: None
    ) -> None:
        """Reads a soft prompt and gives it a name. Running requests keep the rows that they have.

        `admit` is told the bytes of the rows, and may raise.
        """
        try:
            soft_prompt = _load(name, source, self._model, self._limits, admit)
        except (OSError, ValueError) as error:
            raise InputError(str(error), "source") from None
        with committing(), self._lock:
            check_new_name(name, self.by_name, load_inplace, "name")
            self.by_name[name] = soft_prompt
            self._added_bytes[name] = soft_prompt.rows.nbytes

    def unload(self, name: str) -> None:
        with self._lock:
            if self.by_name.pop(name, None) is None:
                raise NotLoadedError(f"No soft prompt named {name!r:.200} is loaded.", "name")
            self._added_bytes.pop(name, None)


def _load(name: str, source: Any, model: Checkpoint, limits: Limits, admit: Callable[[int], None]) -> SoftPrompt:
    """Reads a PEFT folder or its name on the hub, a tensor file, or arrays. The hub is reached as for the model."""
    field = f"The soft prompt {name!r}"
    is_pefts = False
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if path.is_file():
            source = _from_file(path)
        elif path.suffix in (".pt", ".pth", ".bin", ".npy", ".safetensors") and not path.exists():
            raise ValueError(f"{field} names {path}, and there is no such file.")
        else:
            source = _from_peft(model.beside(source), field)
            is_pefts = True
    if isinstance(source, Mapping) and "keys" in source:
        check_model_takes_prefix(limits, field)
        prefix = read_prefix(source["keys"], source.get("values"), limits, field, lambda _, size: admit(size))
        return SoftPrompt(prefix, leads=True, precedes_bos=is_pefts)
    rows = read_rows(source, limits.hidden_size, field)
    admit(stored_bytes(rows, limits.activation_dtype))
    return SoftPrompt(own_copy(rows, limits.activation_dtype, field), leads=is_pefts)


def _from_file(path: Path) -> bytes | dict[str, np.ndarray]:
    """Returns the tensors of a safetensors file that has keys and values, and the bytes of any other file."""
    if path.suffix == ".safetensors" and (tensors := index_file(path)).keys() == {"keys", "values"}:
        return read_floats(tensors)
    return path.read_bytes()


def _from_peft(files: Checkpoint, field: str) -> np.ndarray | dict[str, np.ndarray]:
    config = files.adapter_config()
    peft_type = config.get("peft_type")
    if peft_type not in _PEFT_TYPES:
        raise ValueError(f"{field} has the peft_type {peft_type}; these are supported: {', '.join(_PEFT_TYPES)}.")
    tensors = files.adapter_tensors()
    if list(tensors) != ["prompt_embeddings"]:
        raise ValueError(f"{field} holds {', '.join(tensors)}; expected prompt_embeddings alone.")
    saved = tensors["prompt_embeddings"]
    if peft_type != "PREFIX_TUNING":
        return saved
    try:
        by_position = saved.reshape(len(saved), config["num_layers"], 2, config["num_attention_heads"], -1)
    except (KeyError, TypeError, ValueError):
        raise ValueError(
            f"{field} has the shape {saved.shape}, which its config's layers and heads do not fit."
        ) from None
    keys, values = by_position.transpose(2, 1, 3, 0, 4)
    return {"keys": keys, "values": values}
