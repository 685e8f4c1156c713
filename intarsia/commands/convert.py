"""Runs `intarsia convert`, which writes a model as a self-contained Orbax checkpoint."""

import json
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from intarsia.model.adapters.own_adapter import open_weights
from intarsia.model.config.hf_config import is_stored, read_config, read_config_json, with_stored_head
from intarsia.model.config.schemes import without_schemes
from intarsia.model.loading import converted, linked
from intarsia.model.loading.checkpoint import ADAPTER_CONFIG, Checkpoint
from intarsia.model.loading.tensor_reader import TensorReader
from intarsia.model.params import CheckpointTensor, Role, params_in
from intarsia.model.spec import ModelSpec
from intarsia.ops.matmul.formats import quantize_int8
from intarsia.progress import progress_bar
from intarsia.serving.tokenizer.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_SCORE = "score.weight"


def run(
    model: str,
    folder: str,
    quantization: str | None = None,
    revision: str | None = None,
    download_dir: str | None = None,
    hf_token: str | None = None,
) -> None:
    checkpoint = Checkpoint(model, revision, download_dir, hf_token)
    source = checkpoint.small_files()
    _, spec = read_config(source, {}, checkpoint.links)
    quantization = quantization or (converted.read_manifest(source) or {}).get("quantization")
    tensors = _tensors(checkpoint, spec, bool(quantization))
    with tempfile.TemporaryDirectory() as scratch:
        files = _small_files(checkpoint, source, Path(scratch))
        converted.write(folder, tensors, files, quantization, has_quantized_source=spec.quantization is not None)
    logger.info("Wrote %s. Serve it with: intarsia serve %s", folder, folder)


def _small_files(checkpoint: Checkpoint, source: Path, scratch: Path) -> dict[str, Path]:
    """Lists the small files to copy.

    The result stands alone, so it gets what the model would take from other repositories.
    """
    files = checkpoint.small_paths()
    if linked.TEXT in checkpoint.links and not Tokenizer.is_in(source):
        files = checkpoint.links[linked.TEXT].small_paths() | files
    if checkpoint.links:
        config = read_config_json(source, checkpoint.links) | dict.fromkeys(linked.LINK_KEYS.values())
        files["config.json"] = scratch / "config.json"
        files["config.json"].write_text(json.dumps(config, indent=2))
    return {name: path for name, path in files.items() if name not in (converted.MANIFEST, ADAPTER_CONFIG)}


def _tensors(checkpoint: Checkpoint, spec: ModelSpec, int8: bool) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the tensors as the checkpoint has them.

    They are not fused, packed or sharded, so that any mesh and back end can load them.
    """
    read = open_weights(checkpoint, spec)
    of_language_model = params_in(without_schemes(with_stored_head(spec, read)).params())
    of_tower = params_in([modality.params() for modality in spec.modalities if is_stored(modality, read)])
    tensors = {name: tensor for param in of_language_model + of_tower for name, tensor in param.named_tensors()}
    tensors |= _score_tensors(spec, read)
    matrices = {name for param in of_language_model if param.role is Role.MATRIX for name, _ in param.named_tensors()}
    copied: set[str] = set()  # Several experts may be stored in one tensor.
    for name, tensor in progress_bar(tensors.items(), "Converting", unit=" tensors"):
        if read.scheme_of(name):
            parts = read.parts_of(name)
            yield from ((part, stored.read(())) for part, stored in parts.items() if part not in copied)
            copied |= parts.keys()
            continue
        values = read(name, tensor.stored_shape, (slice(None),))
        if not int8 or name not in matrices:
            yield name, values
        elif tensor.transposed:
            integers, scales = quantize_int8(values.T)
            yield name, integers.T
            yield name + converted.SCALES, scales[None]
        else:
            integers, scales = quantize_int8(values)
            yield name, integers
            yield name + converted.SCALES, scales


def _score_tensors(spec: ModelSpec, read: TensorReader) -> dict[str, CheckpointTensor]:
    """Lists the score head's tensors. One that the config does not mention is kept too, for `--convert classify`."""
    declared = spec.score_head.params() if spec.score_head else []
    tensors = {name: tensor for param in declared for name, tensor in param.named_tensors()}
    if not tensors and _SCORE in read.names:
        tensors[_SCORE] = CheckpointTensor(_SCORE, read.as_stored(_SCORE).shape)
    return tensors
