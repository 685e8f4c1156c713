"""A model's files, in a folder or on the hub: config, generation defaults, tokenizer and tensors."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import ml_dtypes  # noqa: F401  (teaches NumPy the bfloat16 that safetensors asks it for)
import numpy as np
import safetensors

from intarsia.model import converted
from intarsia.model.config import DecoderConfig
from intarsia.model.families import FAMILIES

_INDEX = "model.safetensors.index.json"
SMALL_FILES = ["*.json", "*.jinja", "tokenizer*", "merges.txt", "vocab.*"]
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
        try:
            return Path(
                huggingface_hub.snapshot_download(
                    self.name,
                    revision=self.revision,
                    cache_dir=self.download_dir,
                    token=self.token,
                    allow_patterns=patterns,
                    ignore_patterns=["*/*"],
                )
            )
        except (OSError, ValueError) as error:
            raise ValueError(f"{self.name!r} is not a folder, and the hub did not provide it: {error}") from error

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
            folder = self.fetch(names)
            # Without a network, the hub's client may hand back whatever part it has.
            if not Path(self.name).expanduser().is_dir() and not all((folder / name).exists() for name in names):
                raise ValueError(
                    f"The weights of {self.name} are not on this machine. Either there is no connection to the hub, "
                    "or the model has no safetensors weights, which alone can be loaded."
                )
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


def read_config(folder: Path, overrides: Mapping[str, Any]) -> tuple[Any, DecoderConfig]:
    """The config as transformers reads it, whichever version wrote it, and as our decoder needs it."""
    import transformers

    written = read_json(folder / "config.json") | dict(overrides)
    if "rope_scaling" in overrides or "rope_theta" in overrides:
        written = _in_older_spelling(written, overrides)
    names = written.get("architectures") or [_causal_architecture(written.get("model_type"))]
    family = next((FAMILIES[name] for name in names if name in FAMILIES), None)
    if family is None:
        raise ValueError(f"The architecture {names[0]} is not supported; these are: {', '.join(FAMILIES)}.")
    try:
        hf_config = transformers.AutoConfig.for_model(**written)
    except Exception as error:  # transformers' validators raise classes of their own
        raise ValueError(f"{folder / 'config.json'} is not a valid config: {error}") from error
    return hf_config, family(hf_config)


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


def _in_older_spelling(written: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Lets overrides in transformers 4's words take effect on a config that transformers 5 wrote."""
    newer = dict(written.pop("rope_parameters", None) or {})
    if "full_attention" in newer:
        raise ValueError("This model has rope_parameters per layer type: override rope_parameters instead.")
    if newer:
        written |= {"rope_theta": newer.pop("rope_theta"), "rope_scaling": newer} | dict(overrides)
    return written


def _causal_architecture(model_type: str | None) -> str:
    """By its spelling, since transformers' own table needs torch. The last match is the one with images."""
    stem = str(model_type).removesuffix("_text").replace("_", "") + "for"
    names = [name for name in FAMILIES if name.lower().replace("_", "").startswith(stem)]
    return names[0 if str(model_type).endswith("_text") else -1] if names else f"of model_type {model_type!r}"


def _open(path: Path) -> Any:
    try:
        return safetensors.safe_open(path, framework="numpy")
    except FileNotFoundError:
        raise ValueError(f"{path.parent} has no {path.name}. Only safetensors weights can be loaded.") from None
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged ({error}). Delete it and download it again.") from None
