"""Finds a model's files in a folder or on the hub, and chooses among them as transformers does."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from intarsia.formats.json_file import read_json
from intarsia.model.loading import converted, linked, weight_files
from intarsia.model.loading.hub import HubRepository, files_in
from intarsia.model.loading.tensor_reader import TensorReader
from intarsia.model.quantization import Quantization

_SMALL_FILES = ("*.json", "*.jinja", "*.model", "tokenizer*", "merges.*", "vocab.*", f"{converted.TEMPLATES}/*")
# The first that exists is used.
_MODEL_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
ADAPTER_CONFIG = "adapter_config.json"
_INDEX_SUFFIX = ".index.json"
_MODULES = "modules.json"  # sentence-transformers lists a model's pooling and projections in this file.


class _LocalFolder:
    """Stands in for a `HubRepository`, with nothing to download."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.files = files_in(folder)

    def fetch(self, files: Sequence[str]) -> Path:
        return self._folder


@dataclass(frozen=True)
class Checkpoint:
    name: str
    revision: str | None = None
    download_dir: str | None = None
    token: str | bool | None = field(default=None, repr=False)
    # The overrides may name other repositories.
    hf_overrides: Mapping[str, Any] | None = field(default=None, compare=False)
    merges_adapter: bool = True  # This is False if the adapter in the model's folder is served under a name of its own.

    @property
    def has_adapter(self) -> bool:
        """Returns True if a PEFT adapter beside the weights is to be merged. `convert` has done so already."""
        files = self._source.files
        return self.merges_adapter and ADAPTER_CONFIG in files and converted.MANIFEST not in files

    @property
    def is_on_hub(self) -> bool:
        return isinstance(self._source, HubRepository)

    @property
    def is_offline(self) -> bool:
        """Returns True if the hub did not give the files, so that only those in its cache are there."""
        return isinstance(self._source, HubRepository) and self._source.is_offline

    def beside(self, name: str | os.PathLike[str]) -> "Checkpoint":
        """Returns another folder or repository, such as an adapter's, with the same token and download folder."""
        return replace(self, name=os.fspath(name), revision=None, hf_overrides=None)

    def small_files(self) -> Path:
        """Returns the folder with the config, the generation defaults, the tokenizer and the processor."""
        folder = self.tokenizer_files()
        converted.read_manifest(folder)  # A newer format is refused before anything else is read.
        if ADAPTER_CONFIG in self._source.files and "config.json" not in self._source.files:
            base = self.adapter_config().get("base_model_name_or_path") or "its base model"
            raise ValueError(
                f"{self.name} has no config.json, and holds a PEFT adapter. Give {base} as the model, and name the "
                "adapter in lora_modules."
            )
        return folder

    def tokenizer_files(self) -> Path:
        """Returns the folder of small files for a caller that wants only the tokenizer. It may well be an adapter's."""
        return self._small_folder

    def small_paths(self) -> dict[str, Path]:
        """Returns the path of each small file, by its name within the folder."""
        folder = self.small_files()
        return {name: folder / name for name in self._small_names}

    def tensor_reader(self, folder: Path, quantization: Quantization | None = None) -> TensorReader:
        """Fetches the weights. `folder` is what `small_files` gave."""
        tensors: dict[str, weight_files.OpenTensor] = {}
        for part, other in self.links.items():
            if other.has_adapter:
                raise ValueError(f"{other.name}, a part of {self.name}, holds a PEFT adapter. Merge it into that part.")
            tensors |= linked.tensors_of_part(part, other._index(other.small_files()))
        own = self._index(folder)
        if self.links and any(".lora_A." in name for name in own):
            raise ValueError(f"{self.name} holds LoRA weights that have not been merged into its models. Merge them.")
        return TensorReader(self.name, tensors | own, quantization)

    def bare_tensor_reader(self, quantization: Quantization | None) -> TensorReader:
        """Opens a folder that has only weights, as trainers write them."""
        return TensorReader(self.name, self._index(self._small_folder), quantization)

    @cached_property
    def links(self) -> dict[str, "Checkpoint"]:
        """Returns the other checkpoints that hold parts of this model, by the name of that part's config."""
        config = read_json(self._small_folder / "config.json") | dict(self.hf_overrides or {})
        return {part: self.beside(name) for part, name in linked.links_in(config).items()}

    def weight_paths(self) -> list[Path]:
        """Fetches the files of weights in transformers' layout, and returns their paths."""
        names = self._weight_file_names(self._small_folder)
        folder = self._source.fetch(names)
        return [folder / name for name in names]

    def adapter_paths(self) -> list[Path]:
        """Fetches a PEFT adapter's config and weights, and returns their paths."""
        return [self._fetch_file(name) for name in (ADAPTER_CONFIG, self._first_of(_ADAPTER_WEIGHTS))]

    def adapter_config(self) -> dict[str, Any]:
        return read_json(self._fetch_file(ADAPTER_CONFIG))

    def index_adapter(self) -> dict[str, weight_files.OpenTensor]:
        return weight_files.index_file(self._fetch_file(self._first_of(_ADAPTER_WEIGHTS)))

    def adapter_tensors(self) -> dict[str, np.ndarray]:
        return weight_files.read_floats(self.index_adapter())

    def _index(self, folder: Path) -> dict[str, weight_files.OpenTensor]:
        if manifest := converted.read_manifest(folder):
            return converted.index_tensors(self.name if converted.is_url(self.name) else str(folder), manifest)
        tensors: dict[str, weight_files.OpenTensor] = {}
        for path in self.weight_paths():
            tensors |= weight_files.index_file(path)
        return tensors

    def _weight_file_names(self, folder: Path) -> list[str]:
        config = folder / "config.json"
        named_in_config = config.exists() and read_json(config).get("transformers_weights")
        name = named_in_config or self._first_of(_MODEL_WEIGHTS)
        if name.endswith(_INDEX_SUFFIX):
            return _shards_in(self._fetch_file(name))
        return [name]

    def _fetch_file(self, name: str) -> Path:
        return self._source.fetch([name]) / name

    def _first_of(self, names: Sequence[str]) -> str:
        for name in names:
            if name in self._source.files:
                return name
        self._source.fetch(names[:1])  # If the hub cannot be reached, this raises and says so.
        raise ValueError(f"{self.name} has no {' or '.join(names)}.")

    @cached_property
    def _small_folder(self) -> Path:
        return self._source.fetch(self._small_names)

    @cached_property
    def _small_names(self) -> list[str]:
        """Lists all that a model needs besides its weights and their index."""
        files = self._source.files
        names = set(filter(_is_small_file, files))
        if _MODULES in files:
            module_folders = _module_folders(self._fetch_file(_MODULES))
            names |= {file for file in files if PurePosixPath(file).parent in module_folders}
        return sorted(names)

    @cached_property
    def _source(self) -> _LocalFolder | HubRepository:
        if converted.is_url(self.name):
            return _LocalFolder(Path(converted.local_copy(self.name).name))
        folder = Path(self.name).expanduser()
        if folder.is_dir():
            return _LocalFolder(folder)
        looks_like_path = folder.is_absolute() or self.name.startswith((".", "~"))
        if folder.exists() or looks_like_path:
            raise ValueError(f"{self.name!r} is not a folder. Give a model's folder, or its name on the hub.")
        return HubRepository(self.name, self.revision, self.download_dir, self.token)


def has_processor(folder: Path) -> bool:
    """Returns True if an image processor's config is there, in a file of its own or inside the processor's."""
    if (folder / "preprocessor_config.json").exists():
        return True
    joined = folder / "processor_config.json"
    return joined.exists() and "image_processor" in read_json(joined)


def _module_folders(modules: Path) -> set[PurePosixPath]:
    """Returns the subfolders that a modules.json names, such as `1_Pooling` and `2_Dense`."""
    try:
        paths = {PurePosixPath(module["path"]) for module in json.loads(modules.read_bytes())}
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(f"{modules} must be a JSON list of modules, each with a path ({error!r}).") from None
    return paths - {PurePosixPath()}


def _is_small_file(file: str) -> bool:
    if file.endswith(_INDEX_SUFFIX):
        return False
    # Both are made absolute, so that a pattern matches only at its own depth.
    path = PurePosixPath("/", file)
    return any(path.match(f"/{pattern}") for pattern in _SMALL_FILES)


def _shards_in(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise ValueError(f"{index} has no weight_map.")
    return sorted(set(weight_map.values()))
