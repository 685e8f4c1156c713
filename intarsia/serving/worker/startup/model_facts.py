"""Reads what serving needs of a model's config, and caches it so that a warm start does without transformers."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from intarsia.compile_cache.metadata_cache import remembered
from intarsia.model.blocks.score_head import ScoreHead
from intarsia.model.config.hf_config import parse_config, read_config_json
from intarsia.model.config.score_heads import sequence_head
from intarsia.model.loading.checkpoint import Checkpoint
from intarsia.model.spec import ModelSpec


@dataclass(frozen=True)
class ModelFacts:
    spec: ModelSpec
    model_type: str
    stored_dtype: str
    eos_token_id: int | list[int] | None
    as_classifier: ScoreHead  # This is the head that the option convert="classify" gives it.
    matryoshka_dimensions: tuple[int, ...] | None  # An embedding may be cut to these lengths, or to any if it is empty.


def read_facts(
    folder: Path, overrides: Mapping[str, Any], links: Mapping[str, Checkpoint] | None = None
) -> tuple[ModelFacts, Callable[[], Any]]:
    """Returns the model's facts, and a function that makes the transformers config for a user who asks for it."""
    inputs = read_config_json(folder, links), copy.deepcopy(overrides)
    facts = remembered("config", inputs, lambda: _facts_of(*_parse(folder, inputs)))
    return facts, partial(_make_hf_config, folder, inputs)


def _parse(folder: Path, inputs: tuple[Any, Any]) -> tuple[Any, ModelSpec]:
    return parse_config(folder, *copy.deepcopy(inputs))  # transformers changes what it is given.


def _make_hf_config(folder: Path, inputs: tuple[Any, Any]) -> Any:
    return _parse(folder, inputs)[0]


def _facts_of(hf_config: Any, spec: ModelSpec) -> ModelFacts:
    eos_token_id = getattr(hf_config, "eos_token_id", None)
    if eos_token_id is None:
        eos_token_id = getattr(hf_config.get_text_config(), "eos_token_id", None)
    dtype = hf_config.dtype or hf_config.get_text_config().dtype
    dtype_name = str(dtype).removeprefix("torch.")
    head = sequence_head(hf_config)
    return ModelFacts(spec, hf_config.model_type, dtype_name, eos_token_id, head, _matryoshka_dimensions(hf_config))


def _matryoshka_dimensions(hf_config: Any) -> tuple[int, ...] | None:
    if listed := getattr(hf_config, "matryoshka_dimensions", None):
        return tuple(listed)
    return () if getattr(hf_config, "is_matryoshka", False) else None
