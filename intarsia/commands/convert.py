"""`intarsia convert`: writes a model as a self-contained Orbax checkpoint."""

import logging
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from tqdm.auto import tqdm

from intarsia.model import converted
from intarsia.model.checkpoint import Checkpoint, select_small_files
from intarsia.model.hf_config import as_stored, read_config
from intarsia.model.hub import files_in
from intarsia.model.weights import Part, sources
from intarsia.ops.int8 import quantized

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
    small = checkpoint.small_files()
    config = read_config(small, {})[1]
    quantization = quantization or (converted.read_manifest(small) or {}).get("quantization")

    def tensors() -> Iterator[tuple[str, np.ndarray]]:
        """As the checkpoint has them: not fused, packed or sharded, so that any mesh and back end can load them."""
        read = checkpoint.tensor_reader(small)
        of_decoder = _parts(sources(as_stored(config, read)))
        for name, part in tqdm(
            (of_decoder | _parts(config.vision.sources() if config.vision else None)).items(),
            "Converting",
            unit=" tensors",
        ):
            tensor = read(name, part.shape[:: -1 if part.transposed else 1], (slice(None),))
            if quantization and name in of_decoder and tensor.ndim == 2:
                yield from zip((name, name + converted.SCALES), quantized(tensor), strict=True)
            else:
                yield name, tensor

    files = [small / name for name in select_small_files(files_in(small)) if name != converted.MANIFEST]
    converted.write(folder, tensors(), files, quantization)
    logger.info("Wrote %s. Serve it with: intarsia serve %s", folder, folder)


def _parts(tree: Any) -> dict[str, Part]:
    return {
        name.format(layer=layer): part
        for source in jax.tree.leaves(tree)
        for layer in range(source.layers or 1)
        for name, part in source.parts.items()
    }
