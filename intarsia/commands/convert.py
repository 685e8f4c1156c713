"""`intarsia convert`: writes a model as a self-contained Orbax checkpoint."""

import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from tqdm.auto import tqdm

from intarsia.model.loading import converted
from intarsia.model.loading.checkpoint import Checkpoint, select_small_files
from intarsia.model.loading.hf_config import read_config, with_stored_head
from intarsia.model.loading.hub import files_in
from intarsia.model.loading.quantized.schemes import without_schemes
from intarsia.model.params import Role, params_in
from intarsia.model.spec import ModelSpec
from intarsia.ops.matmul.formats import quantize_int8

logger = logging.getLogger(__name__)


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
    _, spec = read_config(source, {})
    quantization = quantization or (converted.read_manifest(source) or {}).get("quantization")
    files = [source / name for name in select_small_files(files_in(source)) if name != converted.MANIFEST]
    tensors = _tensors(checkpoint, source, spec, bool(quantization))
    converted.write(folder, tensors, files, quantization, has_quantized_source=spec.quantization is not None)
    logger.info("Wrote %s. Serve it with: intarsia serve %s", folder, folder)


def _tensors(checkpoint: Checkpoint, source: Path, spec: ModelSpec, int8: bool) -> Iterator[tuple[str, np.ndarray]]:
    """As the checkpoint has them: not fused, packed or sharded, so that any mesh and back end can load them."""
    read = checkpoint.tensor_reader(source, spec.quantization)
    of_language_model = params_in(without_schemes(with_stored_head(spec, read)).params())
    of_tower = params_in(spec.vision.params()) if spec.vision else []
    tensors = {name: tensor for param in of_language_model + of_tower for name, tensor in param.named_tensors()}
    matrices = {name for param in of_language_model if param.role is Role.MATRIX for name, _ in param.named_tensors()}
    copied: set[str] = set()  # several experts may be stored in one tensor
    for name, tensor in tqdm(tensors.items(), "Converting", unit=" tensors"):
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
