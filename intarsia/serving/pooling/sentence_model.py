"""Reads what a sentence-transformers folder says about embeddings. All of it is obeyed, or the folder is refused."""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from intarsia.formats.json_file import read_json
from intarsia.model.loading.converted import MANIFEST
from intarsia.serving.digests import digest_of
from intarsia.serving.pooling.sentence_modules import AFTER_POOLING, Module, Pooling

logger = logging.getLogger(__name__)

_MODULES = "modules.json"
_TRANSFORMER = "sentence_bert_config.json"
_TEXT_OUTPUT = {"method": "forward", "method_output_name": "last_hidden_state"}
# These hold the arguments for loading the model and its tokenizer, under their older and their newer names.
_LOADING = ("model_args", "model_kwargs", "config_args", "config_kwargs", "tokenizer_args", "processor_kwargs")
# These arguments change no embedding, or say where a text is cut.
_KNOWN_ARGUMENTS = {
    "trust_remote_code",
    "dtype",
    "torch_dtype",
    "attn_implementation",
    "use_cache",
    "padding",
    "padding_side",
    "model_max_length",
    "max_length",
    "truncation_side",
}
_DEFAULT_ARGUMENTS = {"truncation": (True, "longest_first"), "restore_suffix": (True,)}
# Among the options for the chat template, these are not its variables.
_OF_THE_TOKENIZER = ("padding", "max_length", "truncation", "restore_suffix")


@dataclass(frozen=True)
class TextRules:
    """Says how a text becomes the model's input."""

    prompts: Mapping[str, str] = field(default_factory=dict)  # These go before a text, and are chosen by name.
    default_prompt_name: str | None = None
    lowercases: bool = False
    chat_options: Mapping[str, Any] | None = None  # If this is set, a text is a user's message for the chat template.
    max_length: int | None = None
    truncation_side: str | None = None


@dataclass(frozen=True)
class SentenceModel:
    """Says how a prompt's embedding is made. The defaults are those of a folder without modules.json."""

    size: int  # An embedding has this many numbers.
    pooling: Pooling = Pooling(("lasttoken",))
    modules: tuple[Module, ...] = ()  # These follow the pooling. A last Normalize is left out.
    normalizes: bool = True
    text: TextRules = TextRules()
    is_from_modules: bool = False

    @classmethod
    def read(cls, folder: Path, hidden_size: int, max_positions: int, is_offline: bool = False) -> "SentenceModel":
        """Reads a folder's modules. `is_offline` says that it is the hub's cache, and that the hub gave no files."""
        if not has_modules(folder):
            return cls(hidden_size)
        config = read_if_there(folder / "config_sentence_transformers.json")
        if config.get("model_type", "SentenceTransformer") != "SentenceTransformer":
            return cls(hidden_size)  # The modules of a reranker, for example, make no embedding.
        try:
            if (is_offline or (folder / MANIFEST).exists()) and _lacks_module_folders(folder):
                _warn_of_missing_modules(folder, is_offline)
                return cls(hidden_size)
            return cls._of_modules(folder, config, hidden_size, max_positions)
        except ValueError as error:
            raise ValueError(
                f"{folder} cannot give the embeddings that sentence-transformers does. {error} "
                f"To serve the bare model, use a copy of the folder without {_MODULES}."
            ) from None

    def check_same_weights(self, other: "SentenceModel") -> None:
        """Refuses a newer checkpoint's modules if they were trained too, since an update replaces only the model."""
        weights, other_weights = ([module.weights for module in model.modules] for model in (self, other))
        if digest_of(weights) != digest_of(other_weights):
            raise ValueError("Its sentence-transformers modules have other weights, which only a restart loads.")

    @classmethod
    def _of_modules(cls, folder: Path, config: dict[str, Any], hidden_size: int, max_positions: int) -> "SentenceModel":
        listed = list_modules(folder)
        kinds = [kind for kind, _ in listed]
        if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= AFTER_POOLING.keys():
            raise ValueError(
                f"Its modules are {', '.join(kinds)}; expected Transformer, Pooling, and then any of "
                f"{', '.join(AFTER_POOLING)}."
            )
        if listed[0][1] != folder:
            raise ValueError("Its Transformer is in a subfolder.")

        pooling = Pooling.read(listed[1][1])
        size = hidden_size * len(pooling.modes)
        modules = []
        for kind, own_folder in listed[2:]:
            modules.append(AFTER_POOLING[kind](own_folder, size))
            size = modules[-1].size
        normalizes = kinds[-1] == "Normalize"
        if normalizes:
            modules.pop()
        size = min(size, config.get("truncate_dim") or size)
        _check_output(read_if_there(folder / _TRANSFORMER))
        text = read_text_rules(folder, config, max_positions)
        return cls(size, pooling, tuple(modules), normalizes, text, is_from_modules=True)


def has_modules(folder: Path) -> bool:
    """Returns True for a folder that sentence-transformers saved."""
    return (folder / _MODULES).exists()


def list_modules(folder: Path) -> list[tuple[str, Path]]:
    """Lists each module's class and folder. A class of the library has its bare name, and any other its full one."""
    try:
        listed = [(entry["type"], folder / entry["path"]) for entry in json.loads((folder / _MODULES).read_bytes())]
    except (KeyError, TypeError, ValueError):
        raise ValueError(f"{_MODULES} must be a JSON list of objects, each with a type and a path.") from None
    modules = []
    for kind, own_folder in listed:
        if kind.startswith("sentence_transformers."):
            kind = kind.rpartition(".")[2]
        if kind != "Dropout":  # Dropout acts only in training.
            modules.append((kind, own_folder))
    return modules


def _lacks_module_folders(folder: Path) -> bool:
    """Returns True if modules.json names subfolders and none is there, as in older conversions and caches."""
    subfolders = {own_folder for _, own_folder in list_modules(folder)} - {folder}
    return bool(subfolders) and not any(subfolder.exists() for subfolder in subfolders)


def _warn_of_missing_modules(folder: Path, is_offline: bool) -> None:
    remedy = "start once online" if is_offline else "convert the original model again"
    logger.warning(
        "%s lacks the subfolders that its %s names, so embeddings are the bare model's, by default of the last "
        "position. To get those of sentence-transformers, %s.",
        folder,
        _MODULES,
        remedy,
    )


def read_text_rules(folder: Path, config: dict[str, Any], max_positions: int) -> TextRules:
    transformer = read_if_there(folder / _TRANSFORMER)
    processing = transformer.get("processing_kwargs") or {}
    chat_options = dict(processing.get("chat_template") or {})
    arguments = {name: chat_options.pop(name) for name in _OF_THE_TOKENIZER if name in chat_options}
    for given in (*map(transformer.get, _LOADING), processing.get("common"), processing.get("text")):
        arguments |= given or {}
    for name, value in arguments.items():
        if name not in _KNOWN_ARGUMENTS and value not in _DEFAULT_ARGUMENTS.get(name, ()):
            raise ValueError(f"sentence_bert_config.json sets {name}, which is not supported.")

    tokenizer = read_if_there(folder / "tokenizer_config.json")
    stated_length = (
        arguments.get("max_length") or arguments.get("model_max_length") or transformer.get("max_seq_length")
    )
    prompts = {name: text or "" for name, text in (config.get("prompts") or {}).items()}
    default_prompt_name = config.get("default_prompt_name")
    if default_prompt_name and default_prompt_name not in prompts:
        raise ValueError(f"Its default_prompt_name {default_prompt_name!r} is not among its prompts.")
    return TextRules(
        prompts,
        default_prompt_name,
        lowercases=transformer.get("do_lower_case", False),
        chat_options=chat_options if "message" in transformer.get("modality_config", {}) else None,
        max_length=int(stated_length or min(tokenizer.get("model_max_length") or max_positions, max_positions)),
        truncation_side=(tokenizer | arguments).get("truncation_side"),
    )


def _check_output(transformer: dict[str, Any]) -> None:
    """Checks that what the Transformer module hands on is the final hidden states."""
    expected = {"transformer_task": "feature-extraction", "module_output_name": "token_embeddings"} | _TEXT_OUTPUT
    for part in (transformer, *transformer.get("modality_config", {}).values()):
        for name, value in expected.items():
            if part.get(name, value) != value:
                raise ValueError(f"sentence_bert_config.json sets {name} to {part[name]}; expected {value}.")
    if transformer.get("tokenizer_name_or_path"):
        raise ValueError("sentence_bert_config.json sets tokenizer_name_or_path, which is not supported.")


def read_if_there(file: Path) -> dict[str, Any]:
    return read_json(file) if file.exists() else {}
