"""Records with each result of a batch what it depends on, so that a run does not add to another model's results.

A fingerprint maps the name of each such thing to a digest. Files count by their content, so they may be moved.
Digests are stored: a change to what goes into one makes earlier results look like another model's.
"""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path
from typing import Any

from intarsia.model.adapters.own_adapter import unless_served_apart
from intarsia.model.loading.checkpoint import Checkpoint
from intarsia.server.http.json_parser import PAIR_FIELDS
from intarsia.server.settings import Settings
from intarsia.serving.config.engine import EngineConfig
from intarsia.serving.digests import file_digest, weight_digests
from intarsia.serving.inputs.tensors.weight_digest import digest_of_encoders, digest_of_hooks
from intarsia.serving.service import Service

_DIGEST_CHARACTERS = 12
_GENERATION_FILE = "generation_config.json"
_TEMPLATE_FILES = ("*.jinja", "chat_template.json")
# A trainer leaves other JSON files beside these, which change no result.
_MODEL_FILES = ("*config*.json", "*token*", "tekken.json", "vocab.*", "merges.*", "*.model", "modules.json", "*/*")
_TYPE_SYNONYMS = {"half": "float16", "float": "float32", "fp8_e4m3": "fp8"}
_PLAIN_PARTS = {"text", "refusal", "token_ids", "prompt_embeds", "latent", "kv_prefix", "audio_embeds"}
# A user's encoder may take the place of the audio tower.
_ENCODER_PARTS = {"encoder", "input_audio", "audio_url", "audio"}
# For each name in a fingerprint, this says what has changed. Some names go on with a colon and what a request names.
_CHANGES = {
    "model": "another model (its weights, config or tokenizer, --revision or --hf-overrides)",
    "dtype": "another --dtype, --quantization or --kv-cache-dtype",
    "sampling": "other sampling defaults (the generation config, --seed, or the flags for logprobs)",
    "pooling": "another --runner, --convert or --pooler-config",
    "chat": "another chat template, --default-chat-template-kwargs or --reasoning-parser",
    "tools": "another --tool-call-parser",
    "images": "other --mm-processor-kwargs",
    "videos": "other --mm-processor-kwargs, --media-io-kwargs or --video-pruning-rate",
    "encoders": "other --encoders",
    "encoder_weights": "--encoders with other weights",
    "hooks": "other --hooks",
    "hook_weights": "--hooks with other weights",
    "adapter": "another model or adapter under the name {!r}",
    "soft_prompt": "another soft prompt under the name {!r}",
}


class RunIdentity:
    """Identifies the model and the settings of one run. The files are read on first use."""

    def __init__(self, options: EngineConfig, settings: Settings) -> None:
        self._options = options
        self._settings = settings
        checkpoint = Checkpoint(
            options.model, options.revision, options.download_dir, options.hf_token, options.hf_overrides
        )
        adapters = [*(options.lora_modules or {}).values(), *(options.soft_prompts or {}).values()]
        self._checkpoint = unless_served_apart(checkpoint, adapters, options.enable_lora)
        self._other_tokenizers = [checkpoint.beside(options.tokenizer)] if options.tokenizer else []

    @cached_property
    def digests(self) -> dict[str, str]:
        """Returns the digest of everything that any result of this run could depend on.

        The weights of users' encoders and hooks are missing until `add_loaded` has been called.
        """
        options = self._options
        settings = self._settings
        types = [_TYPE_SYNONYMS.get(name, name) for name in (options.dtype, options.kv_cache_dtype)]
        values = {
            "model": self._model(self._checkpoint),
            "dtype": [*types, options.quantization == "int8"],
            "sampling": self._sampling(),
            "pooling": [options.runner, options.convert, options.pooler_config or {}],
            "chat": [
                self._chat_template(),
                settings.chat_template_content_format,
                settings.default_chat_template_kwargs or {},
                options.reasoning_parser,
            ],
            "tools": settings.tool_call_parser,
            "images": options.mm_processor_kwargs or {},
            "videos": [
                options.mm_processor_kwargs or {},
                options.media_io_kwargs or {},
                options.video_pruning_rate or 0,
            ],
            "encoders": sorted(map(_users_code, options.encoders or ())),
            "hooks": list(map(_users_code, options.hooks or ())),
        }
        for name, source in (options.lora_modules or {}).items():
            values[f"adapter:{name}"] = self._adapter(source)
        for name in settings.served_model_name:
            values[f"adapter:{name}"] = None
        for name, source in (options.soft_prompts or {}).items():
            values[f"soft_prompt:{name}"] = self._adapter(source)
        return {name: _digest(value) for name, value in values.items()}

    @property
    def needs_loading(self) -> bool:
        """Says whether the run has users' code, whose weights are known only once it has been loaded."""
        return bool(self._options.encoders or self._options.hooks)

    def add_loaded(self, service: Service) -> None:
        """Adds the digests of the weights that the encoders and hooks have loaded."""
        self.digests["encoder_weights"] = _digest(digest_of_encoders(service.encoders))
        self.digests["hook_weights"] = _digest(digest_of_hooks(traced.hook for traced in service.model.hooks))

    def is_another_model(self, name: str) -> bool:
        """Returns True if the name in a response is evidently that of another model's folder or repository."""
        if f"adapter:{name}" in self.digests or name == self._options.model:
            return False
        if Path(name, "config.json").expanduser().is_file():
            return _digest(self._model(self._checkpoint.beside(name))) != self.digests["model"]
        is_hub_name = name.count("/") == 1 and name[0].isalnum()
        return is_hub_name and self._checkpoint.is_on_hub

    def _model(self, checkpoint: Checkpoint) -> list[Any]:
        options = self._options
        checkpoints = [checkpoint, *checkpoint.links.values()]
        weights = [weight_digests(one) for one in checkpoints if options.load_format != "dummy"]
        checkpoints += self._other_tokenizers
        files = [_small_files(one, _MODEL_FILES, but=(_GENERATION_FILE, *_TEMPLATE_FILES)) for one in checkpoints]
        return [weights, files, options.hf_overrides or {}, options.skip_tokenizer_init]

    def _sampling(self) -> list[Any]:
        options = self._options
        chosen = options.generation_config
        if chosen not in ("auto", "vllm"):
            chosen = file_digest(Path(chosen, _GENERATION_FILE))
        of_model = _small_files(self._checkpoint, (_GENERATION_FILE,))
        logprobs = [options.logprobs_mode, self._settings.return_tokens_as_token_ids]
        return [of_model, chosen, options.override_generation_config or {}, options.seed, logprobs]

    def _chat_template(self) -> Any:
        given = self._options.chat_template
        if given is None:
            return [_small_files(one, _TEMPLATE_FILES) for one in (self._checkpoint, *self._other_tokenizers)]
        # Unlike pathlib's check, this one takes a text that is too long for a path.
        if os.path.isfile(os.path.expanduser(given)):
            return file_digest(Path(given))
        return hashlib.sha256(given.encode()).hexdigest()

    def _adapter(self, source: Any) -> Any:
        """Identifies a PEFT folder or repository, a tensor file, or rows that a config file gives as lists."""
        if not isinstance(source, str):
            return source
        if Path(source).expanduser().is_file():
            return file_digest(Path(source))
        return list(map(file_digest, self._checkpoint.beside(source).adapter_paths()))


def fingerprint_of(body: Mapping[str, Any], generates_tokens: bool, digests: Mapping[str, str]) -> dict[str, str]:
    """Returns the fingerprint of a request that has been accepted.

    It has only what that request uses. So a flag that mends other lines, such as a new adapter, outdates nothing.
    """
    names = ["model", "dtype"]
    names.append("sampling" if generates_tokens else "pooling")
    if body.get("model"):
        names.append(f"adapter:{body['model']}")
    is_scored_pair = any(body.get(name) for name in PAIR_FIELDS) and "label_token_ids" not in body
    if body.get("messages") or is_scored_pair:
        names.append("chat")
    if body.get("tools") and body.get("tool_choice") != "none":
        names.append("tools")
    if body.get("hooks") or any(part.get("hook") for part in _parts_in(body)):
        names += ["hooks", "hook_weights"]
    for part in _parts_in(body):
        if part.get("type") == "soft_prompt":
            names.append(f"soft_prompt:{part['name']}")
        elif part.get("type") in _ENCODER_PARTS or any(key in _ENCODER_PARTS for key in part):
            names += ["encoders", "encoder_weights"]
        elif part.get("video_url") or part.get("video_embeds") or part.get("type") in ("video_url", "video_embeds"):
            names.append("videos")
        elif part.get("type") not in _PLAIN_PARTS:
            names.append("images")
    return {name: digests[name] for name in names}


def describe_change(name: str) -> str:
    """Says what differs between two runs that have different digests under this name."""
    kind, _, named = name.partition(":")
    return _CHANGES[kind].format(named)


def _parts_in(body: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    contents = [message.get("content") for message in body.get("messages") or ()]
    for name in PAIR_FIELDS:
        sides = body.get(name)
        listed = sides if isinstance(sides, list) else [sides]
        contents += [side.get("content") for side in listed if isinstance(side, dict)]
    for content in (body.get("prompt_parts"), *contents):
        if isinstance(content, list):
            yield from (part for part in content if isinstance(part, dict))


def _small_files(checkpoint: Checkpoint, patterns: tuple[str, ...], but: tuple[str, ...] = ()) -> dict[str, str]:
    digests = {}
    for name, path in checkpoint.small_paths().items():
        if any(fnmatch(name, one) for one in patterns) and not any(fnmatch(name, one) for one in but):
            digests[name] = file_digest(path)
    return digests


def _users_code(reference: str) -> str:
    """Identifies an encoder or a hook by its file's content, or else by its module's name."""
    place, _, attribute = reference.rpartition(":")
    if place.endswith(".py"):
        return f"{file_digest(Path(place))}:{attribute}"
    return reference


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:_DIGEST_CHARACTERS]
