"""Tells from a checkpoint's config which kind of drafter it is, builds that, and opens its weights."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from intarsia.model.adapters.own_adapter import open_weights
from intarsia.model.config.hf_config import as_stored, parse_config, read_config_json
from intarsia.model.config.schemes import with_expected_schemes, with_stored_schemes
from intarsia.model.drafters.dflash import DFlash
from intarsia.model.drafters.draft_model import DraftModel
from intarsia.model.drafters.drafter import Drafter
from intarsia.model.drafters.eagle3 import MIDLAYER, Eagle3
from intarsia.model.drafters.gemma4_assistant import TOKEN_ORDERING, Gemma4Assistant
from intarsia.model.drafters.mtp import Mtp
from intarsia.model.drafters.row_map import fit_row_map
from intarsia.model.drafters.vocabulary import OFFSETS, OWN_EMBEDDING, OWN_HEAD, ROW_MAP
from intarsia.model.loading.checkpoint import Checkpoint
from intarsia.model.loading.dummy import DummyReader
from intarsia.model.loading.tensor_reader import ReadTensor, TensorReader
from intarsia.model.loading.weight_files import StoredTensor
from intarsia.model.quantization import Quantization, read_quantization
from intarsia.model.spec import ModelSpec


class TargetModel(NamedTuple):
    spec: ModelSpec
    config: Mapping[str, Any]  # This is its config.json, as written.
    read: ReadTensor


def method_of(config: Mapping[str, Any]) -> str:
    """Returns vLLM's name for the method that a drafter's config is of."""
    architecture = str((config.get("architectures") or [""])[0]).lower()
    if config.get("model_type") in ("gemma4_assistant", "gemma4_unified_assistant"):
        return "mtp"
    if named := config.get("speculators_model_type"):
        return named
    if "dspark" in architecture:
        return "dspark"
    if "dflash" in architecture or "dflash_config" in config:
        return "dflash"
    if "eagle3" in architecture or "draft_vocab_size" in config:
        return "eagle3"
    return "eagle" if "eagle" in architecture else "draft_model"


def open_drafter(method: str | None, checkpoint: Checkpoint | None, target: TargetModel) -> tuple[Drafter, ReadTensor]:
    """Returns a drafter and its tensors. Without a checkpoint, that is the target's own MTP head.

    If the target's weights are made up, so are the drafter's, and only its config is fetched.
    """
    read = target.read if isinstance(target.read, TensorReader) else None
    drafter: Drafter
    if checkpoint is None:
        drafter = _with_schemes(Mtp.of(target.config, target.spec), target.spec, target.spec.quantization, read)
    else:
        drafter, read = _open_published(method, checkpoint, target.spec, has_weights=read is not None)
    if read is None:
        return drafter, DummyReader(drafter.params())
    return drafter, _with_derived_tensors(drafter, read, target)


def _open_published(
    method: str | None, checkpoint: Checkpoint, target: ModelSpec, has_weights: bool
) -> tuple[Drafter, TensorReader | None]:
    folder = checkpoint.small_files()
    config = read_config_json(folder, checkpoint.links)
    found = method_of(config)
    # A head's config may be a plain model's, so the user's word counts there.
    if method and found not in (method, "draft_model") and (method, found) != ("draft_model", "mtp"):
        raise ValueError(f"its config is of the method {found}, not {method}")
    kind = found if found != "draft_model" else method or found

    if kind == "draft_model":
        _, spec = parse_config(folder, config, {})
        read = open_weights(checkpoint, spec) if has_weights else None
        return DraftModel.of(as_stored(spec, read) if read else spec, target), read

    quantization = read_quantization(config)
    read = checkpoint.tensor_reader(folder, quantization) if has_weights else None
    tensors = {name for name in (OWN_EMBEDDING, OWN_HEAD, MIDLAYER) if read and read.has(name)}
    drafter: Drafter
    if kind == "eagle3":
        drafter = Eagle3.of(config, tensors, target)
    elif kind == "dflash":
        drafter = DFlash.of(config, tensors, target)
    elif found == "mtp":
        drafter = Gemma4Assistant.of(config, target)
    elif kind == "mtp":
        raise ValueError("it is no Gemma 4 assistant. For the model's own MTP head, leave model out")
    else:
        raise ValueError(f"its method {kind} is not supported")
    return _with_schemes(drafter, target, quantization, read), read


def _with_schemes(
    drafter: Drafter, target: ModelSpec, quantization: Quantization | None, read: TensorReader | None
) -> Drafter:
    """Marks the quantized matrices in a drafter's layers. Any other that is quantized is widened as it loads."""
    head = replace(target.head, is_tied=True)
    as_model = ModelSpec(target.embedding, drafter.layers, head, target.max_positions, quantization=quantization)
    marked = with_stored_schemes(as_model, read) if read else with_expected_schemes(as_model)
    return replace(drafter, layers=marked.layers)


def _with_derived_tensors(drafter: Drafter, read: TensorReader, target: TargetModel) -> TensorReader:
    """Adds the map for rows, and lets the tables of ids be read as vectors, which float32 holds exactly."""
    tensors = {name: partial(read.as_stored, name) for name in (OFFSETS, TOKEN_ORDERING) if name in read.names}
    embedding = drafter.vocabulary.embedding
    if embedding and drafter.vocabulary.maps_rows:
        fitted = cache(partial(fit_row_map, target.spec.embedding, target.read, embedding, read))
        shape = embedding.hidden_size, target.spec.hidden_size
        tensors[f"{ROW_MAP}.weight"] = partial(StoredTensor, shape, np.dtype(np.float32), lambda index: fitted()[index])
    return read.with_replaced(tensors)
