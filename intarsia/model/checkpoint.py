"""A model's files, in a folder or on the hub: config, generation defaults, tokenizer and tensors."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the bfloat16 that safetensors asks it for)
import numpy as np
import safetensors

from intarsia.model import converted, hub

_INDEX = "model.safetensors.index.json"
SMALL_FILES = ["*.json", "*.jinja", "tokenizer*", "merges.*", "vocab.*", f"{converted.TEMPLATES}/*"]
# Models with a vision tower nest their parts in several ways, which differ between the hub and transformers 5.
_RENAMINGS = (
    (r"^(model\.)?language_model\.lm_head\.", "lm_head."),
    (r"^(model\.)?(language_model|text_model)\.(model\.)?", "model."),
    (r"^(model\.)?(vision_tower\.vision_model|vision_tower|vision_model|visual)\.", "vision."),
    (r"^model\.(multi_modal_projector|connector|image_newline)", r"\1"),
)

# (name, expected shape, the stretch wanted of each axis) -> that block
ReadTensor = Callable[[str, tuple[int, ...], tuple[slice, ...]], np.ndarray]


@dataclass(frozen=True)
class Checkpoint:
    name: str
    revision: str | None = None
    download_dir: str | None = None
    token: str | bool | None = None

    def fetch(self, patterns: list[str]) -> Path:
        """The folder that holds the matching files, downloaded if need be."""
        if (folder := Path(self.name).expanduser()).is_dir():
            return folder
        if folder.exists() or folder.is_absolute() or self.name.startswith("."):
            raise ValueError(f"{self.name!r} is not a folder. Give a model's folder, or its name on the hub.")
        return hub.download(self.name, patterns, self.revision, self.download_dir, self.token)

    def small_files(self) -> Path:
        is_remote = converted.is_url(self.name)
        folder = Path(converted.local_copy(self.name).name) if is_remote else self.fetch(SMALL_FILES)
        converted.read_manifest(folder)  # a newer format is refused before anything else is read
        return folder

    def tensor_reader(self, folder: Path) -> ReadTensor:
        """Fetches the weight files. `folder` is what `small_files` gave."""
        if manifest := converted.read_manifest(folder):
            return converted.tensor_reader(self.name if converted.is_url(self.name) else str(folder), manifest)
        names = ["model.safetensors"]
        if (folder / _INDEX).exists():
            names = sorted(set(read_json(folder / _INDEX)["weight_map"].values()))
        if not all((folder / name).exists() for name in names):
            folder = replace(self, revision=folder.name).fetch(names)  # of the same commit, if from the hub
        files: dict[str, tuple[Path, str]] = {}
        for name in names:
            with _open(folder / name) as file:
                files |= {our_name(stored): (folder / name, stored) for stored in file.keys()}  # noqa: SIM118

        def read(name: str, shape: tuple[int, ...], index: tuple[slice, ...]) -> np.ndarray:
            if name not in files:
                raise ValueError(f"The weights of {self.name} lack the tensor {name}.")
            # Opened for each read, as pages that stay mapped would count as a second copy of the weights.
            path, name = files[name]
            with _open(path) as file:
                tensor = file.get_slice(name)
                if tuple(tensor.get_shape()) != shape:
                    raise ValueError(f"{name} has the shape {tuple(tensor.get_shape())}; the config says {shape}.")
                if tensor.get_dtype() not in ("F16", "BF16", "F32", "F64"):
                    raise ValueError(f"{name} is {tensor.get_dtype()}; quantized weights are not supported.")
                return tensor[index]

        return read


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise ValueError(f"{path.parent} has no {path.name}.") from None
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object.")
    return content


def read_tensors(path: Path) -> dict[str, np.ndarray]:
    """All of a small file."""
    with _open(path) as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def our_name(name: str) -> str:
    for pattern, ours in _RENAMINGS:
        name = re.sub(pattern, ours, name)
    return name


def _open(path: Path) -> Any:
    try:
        return safetensors.safe_open(path, framework="numpy")
    except FileNotFoundError:
        raise ValueError(f"{path.parent} has no {path.name}. Only safetensors weights can be loaded.") from None
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged ({error}). Delete it and download it again.") from None
