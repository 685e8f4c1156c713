"""Reads a tokenizer's files through transformers, or on a warm start, what transformers made of them before."""

import hashlib
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers

from intarsia.compile_cache.remembered import remembered
from intarsia.model.loading.converted import TEMPLATES

_FILE_PATTERNS = ("*.json", "*.jinja", "*.txt", "*.model*", f"{TEMPLATES}/*")


@dataclass(frozen=True)
class LoadedTokenizer:
    backend: tokenizers.Tokenizer
    splits_special_tokens: bool  # a setting of the back end that pickling loses
    eos_id: int | None
    special_tokens: dict[str, Any]
    chat_template: Any
    pickled: bytes  # the transformers tokenizer


def load_tokenizer(folder: Path, hub_name: str | None) -> LoadedTokenizer:
    files = sorted(file for pattern in _FILE_PATTERNS for file in folder.glob(pattern) if file.is_file())
    contents = {str(file.relative_to(folder)): hashlib.sha256(file.read_bytes()).digest() for file in files}
    loaded = remembered("tokenizer", (contents, hub_name), lambda: _parts_of(_load(folder, hub_name)))
    loaded.backend.encode_special_tokens = loaded.splits_special_tokens
    return loaded


def _parts_of(hf: Any) -> LoadedTokenizer:
    backend = hf.backend_tokenizer
    parts = backend.encode_special_tokens, hf.eos_token_id, hf.special_tokens_map, hf.chat_template
    return LoadedTokenizer(backend, *parts, pickle.dumps(hf))


def _load(folder: Path, hub_name: str | None) -> Any:
    import transformers

    # Where mistral_common is installed, transformers would pick a class that has no `tokenizers` back end.
    options: dict[str, Any] = {"trust_remote_code": False, "mistral_format": False}
    if hub_name is None:
        return transformers.AutoTokenizer.from_pretrained(folder, **options)
    # Load by name: transformers has a list of repositories whose files name the wrong tokenizer class.
    # The folder is CACHE/REPOSITORY/snapshots/COMMIT.
    options |= {"cache_dir": folder.parents[2], "revision": folder.name, "local_files_only": True}
    return transformers.AutoTokenizer.from_pretrained(hub_name, **options)
