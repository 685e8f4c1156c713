"""Reads and writes Intarsia's own checkpoints, which are a model's small files beside its tensors in Orbax.

docs/models.md has the format.
"""

import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from intarsia.formats.json_file import read_json
from intarsia.formats.types import element_type
from intarsia.model.loading.fresh_folder import check_empty, fresh_folder
from intarsia.model.loading.weight_files import Index, OpenTensor, PinnedFile, StoredTensor

MANIFEST = "intarsia.json"
FORMATS = (1, 2)  # The second is written only for the tensors of a quantized checkpoint.
TEMPLATES = "additional_chat_templates"
_WEIGHTS = "weights"
SCALES = ".scales"  # This ends the name of an int8 tensor's scales.
_GROUP_BYTES = 2**30
_CHUNK_BYTES = 2**22


def is_url(name: str) -> bool:
    return "://" in name


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """Reads a converted checkpoint's manifest. Returns None for a folder in transformers' layout."""
    if not (folder / MANIFEST).exists():
        return None
    manifest = read_json(folder / MANIFEST)
    if manifest.get("format") not in FORMATS:
        raise ValueError(
            f"This checkpoint has the format {manifest.get('format')!r}, and this version of Intarsia reads formats "
            f"up to {FORMATS[-1]}. Upgrade Intarsia, or convert the model again."
        )
    return manifest


@cache
def local_copy(url: str) -> tempfile.TemporaryDirectory[str]:
    """Copies a remote checkpoint's small files to a temporary folder, since transformers reads only local ones."""
    from etils import epath

    copy = tempfile.TemporaryDirectory(prefix="intarsia-")
    try:
        if not (remote := epath.Path(url)).joinpath(MANIFEST).exists():
            raise FileNotFoundError(f"it has no {MANIFEST}")
        _copy(_small_files_in(remote), Path(copy.name))
    except Exception as error:  # Each storage library has its own classes.
        copy.cleanup()
        raise ValueError(f"{url} is no checkpoint from `intarsia convert` that can be read: {error}") from error
    return copy


def _small_files_in(remote: Any) -> dict[str, Any]:
    files = {}
    for path in remote.iterdir():
        if not path.is_dir():
            files[path.name] = path
        elif path.name != _WEIGHTS:
            files |= {f"{path.name}/{file.name}": file for file in path.iterdir() if not file.is_dir()}
    return files


def index_tensors(place: str, manifest: dict[str, Any]) -> dict[str, OpenTensor]:
    """Lists the tensors.

    They are read through TensorStore, which Orbax writes with, since Orbax restores no part of an array.
    """
    import tensorstore

    root = place.rstrip("/") if is_url(place) else Path(place).expanduser().resolve().as_uri()
    groups = {name: group for group, names in manifest["groups"].items() for name in names}
    types = manifest.get("types", {})
    local_manifest = None if is_url(place) else PinnedFile(Path(place).expanduser() / MANIFEST)

    def open_array(name: str) -> Any:
        if local_manifest:
            local_manifest.check_unchanged()
        store = {"driver": "ocdbt", "base": f"{root}/{_WEIGHTS}/{groups[name]}/", "path": name}
        # Without this, a chunk that is missing would read as zeros.
        spec = {"driver": "zarr", "kvstore": store, "fill_missing_data_reads": False}
        return wait(name, tensorstore.open(spec, read=True))

    def wait(name: str, future: Any) -> Any:
        try:
            return future.result()
        except ValueError as error:
            raise ValueError(f"{name} in {place} is damaged or unreadable: {str(error)[:300]}") from None

    def open_tensor(name: str) -> StoredTensor:
        array = open_array(name)
        dtype = element_type(types[name]) if name in types else array.dtype.numpy_dtype

        def read(index: Index) -> np.ndarray:
            block = wait(name, array[index].read())
            if name + SCALES not in groups:
                return block.view(dtype)
            scales = wait(name, open_array(name + SCALES).read())
            # There is one for each output, and a transposed matrix has its outputs on the second axis.
            by_element = np.broadcast_to(scales[:, None] if scales.ndim == 1 else scales, array.shape)
            return block * by_element[index]

        return StoredTensor(array.shape, np.dtype(np.float32) if name + SCALES in groups else dtype, read)

    return {name: partial(open_tensor, name) for name in groups}


def write(
    place: str,
    tensors: Iterable[tuple[str, np.ndarray]],
    files: Mapping[str, Path],
    quantization: str | None,
    has_quantized_source: bool = False,
) -> None:
    """Writes a checkpoint, holding one group of tensors at a time.

    The manifest comes last, and only then does the folder get its name.
    """
    import orbax.checkpoint as orbax

    with _folder_to_write(place) as folder:
        writer = orbax.Checkpointer(orbax.PyTreeCheckpointHandler(use_ocdbt=True, use_zarr3=False))
        groups = {}
        types = {}
        for number, group in enumerate(_grouped(tensors)):
            for name, tensor in group.items():
                if tensor.dtype.name.startswith("float8"):  # Zarr 2 has no name for these.
                    types[name] = tensor.dtype.name
                    group[name] = tensor.view(np.uint8)
            chunked = dict.fromkeys(group, orbax.SaveArgs(chunk_byte_size=_CHUNK_BYTES))
            # The free space is checked first, since Orbax meets a full disk with pages of tracebacks.
            size = sum(tensor.nbytes for tensor in group.values()) + _CHUNK_BYTES
            if not is_url(place) and shutil.disk_usage(folder).free < size:
                raise OSError(f"{place} cannot be written: No space left on its disk. Make room, or choose another.")
            writer.save(folder / _WEIGHTS / str(number), args=orbax.args.PyTreeSave(group, chunked))
            groups[str(number)] = list(group)
            group.clear()
        _copy(files, folder)
        manifest: dict[str, Any] = {"format": 1, "quantization": quantization, "groups": groups}
        if has_quantized_source:
            manifest |= {"format": 2, "types": types}
        (folder / MANIFEST).write_text(json.dumps(manifest))


def _copy(files: Mapping[str, Any], folder: Any) -> None:
    for name, file in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(file.read_bytes())


def _grouped(tensors: Iterable[tuple[str, np.ndarray]]) -> Iterator[dict[str, np.ndarray]]:
    group = {}
    size = 0
    for name, tensor in tensors:
        group[name] = tensor
        size += tensor.nbytes
        if size >= _GROUP_BYTES:
            yield group
            group = {}
            size = 0
    if group:
        yield group


def _folder_to_write(place: str) -> AbstractContextManager[Any]:
    if not is_url(place):
        return fresh_folder(Path(place).expanduser().resolve(), last_file=MANIFEST)
    from etils import epath

    check_empty(epath.Path(place))
    return nullcontext(epath.Path(place))  # Object stores cannot rename a folder.
