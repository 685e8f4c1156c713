"""Reads what a generation config says about sampling, stopping and banned tokens, and obeys or refuses all of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from intarsia.formats.json_file import read_json
from intarsia.serving.config.engine import EngineConfig
from intarsia.serving.engine.request.bans import Bans
from intarsia.serving.inputs.params.generate_options import HARMLESS, LACKING, RENAMED
from intarsia.serving.reasoning.harmony import CALL, Harmony
from intarsia.serving.reasoning.thinking import Thinking
from intarsia.serving.tokenizer.tokenizer import Tokenizer
from intarsia.serving.types.errors import InputError
from intarsia.serving.types.sampling_params import SamplingParams

_FILE = "generation_config.json"
_SAMPLING_OPTIONS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "max_new_tokens",
    "min_new_tokens",
    "stop_strings",
)
_BANS = ("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "no_repeat_ngram_size")
_SUPPORTED_OPTIONS = (*_SAMPLING_OPTIONS, *_BANS, "eos_token_id", "do_sample")

# In a file, these change no token. As in transformers, `max_length` gives way to a request's own limit.
_IDLE_IN_A_FILE = (
    "max_length",
    "output_attentions",
    "output_hidden_states",
    "output_scores",
    "output_logits",
    "remove_invalid_values",
    # These need `num_beams`, which is refused.
    "length_penalty",
    "num_beam_groups",
    "diversity_penalty",
)
_ONLY_WITH_DO_SAMPLE = ("top_h", "typical_p", "epsilon_cutoff", "eta_cutoff")
# transformers 4 wrote its own defaults into a nested config, where these say nothing about the model.
_WRITTEN_BY_DEFAULT = (("do_sample", False), ("top_k", 50))
_NEUTRAL_VALUES = LACKING | {"min_length": (0, 1), "num_return_sequences": (1,)}


@dataclass(frozen=True)
class GenerationDefaults:
    sampling: dict[str, Any]  # The keys are fields of `SamplingParams`.
    is_greedy: bool
    eos_ids: frozenset[int]
    bans: Bans
    # The operator's max_new_tokens is a cap; the model's own is only a default.
    max_tokens_cap: int | None

    @classmethod
    def read(
        cls, options: EngineConfig, folder: Path, eos_of_tokenizer: Any, eos_of_config: Any
    ) -> "GenerationDefaults":
        """Merges the model's generation config with the operator's. Each `eos_of_*` is an id, a list or None."""
        model_config = _read_model_config(folder)
        operator_config = _read_operator_config(options)
        config = operator_config
        if options.generation_config == "auto":
            config = model_config | operator_config
        _check_supported(config)

        eos_of_model = model_config.get("eos_token_id", eos_of_config)
        eos_ids = _union_of_ids(eos_of_tokenizer, eos_of_model, operator_config.get("eos_token_id"))
        return cls(
            sampling=_sampling_defaults(config),
            is_greedy=config.get("do_sample") is False,
            eos_ids=eos_ids,
            bans=_read_bans(config, eos_ids),
            max_tokens_cap=operator_config.get("max_new_tokens"),
        )

    def params(self, requested: Mapping[str, Any], must_sample: bool = False) -> SamplingParams:
        """Fills in the fields that a request leaves out. No default contradicts what it asks for."""
        defaults = dict(self.sampling)
        if self.is_greedy and not must_sample:
            defaults["temperature"] = 0
        max_tokens = (defaults | dict(requested)).get("max_tokens", SamplingParams.max_tokens)
        if max_tokens is not None and "min_tokens" in defaults:
            defaults["min_tokens"] = min(defaults["min_tokens"], max_tokens)
        return SamplingParams(**(defaults | dict(requested)))


def ends_of_turn(tokenizer: Tokenizer | None, thinking: Thinking | None) -> list[int | None]:
    """Lists the tokens that end an output whether or not the generation config names them."""
    if tokenizer is None:
        return []
    ids = [tokenizer.eos_id]
    if isinstance(thinking, Harmony):
        ids += map(tokenizer.backend.token_to_id, (CALL, "<|return|>"))
    return ids


def _read_model_config(folder: Path) -> dict[str, Any]:
    """Reads the generation config, or as transformers does without one, its options in config.json."""
    if (folder / _FILE).exists():
        return read_json(folder / _FILE)
    config = read_json(folder / "config.json")
    nested = [option for option in (config.get("text_config") or {}).items() if option not in _WRITTEN_BY_DEFAULT]
    known = {*_SUPPORTED_OPTIONS, *LACKING, *RENAMED} - {"eos_token_id"}  # The model's facts have its `eos_token_id`.
    return {name: value for name, value in (*nested, *config.items()) if name in known and value is not None}


def _read_operator_config(options: EngineConfig) -> dict[str, Any]:
    override = options.override_generation_config or {}
    # A file may hold notes and options for other programs. What the operator typed is meant for us.
    if unsupported := _unsupported_options(override):
        raise ValueError(
            f"override_generation_config cannot set {unsupported[0]}; it takes {', '.join(_SUPPORTED_OPTIONS)}."
        )
    if override.get("temperature"):
        override = {"do_sample": None} | override  # A typed temperature outranks a file's `do_sample: false`.
    if options.generation_config in ("auto", "vllm"):
        return override
    return read_json(Path(options.generation_config).expanduser() / _FILE) | override


def _check_supported(config: dict[str, Any]) -> None:
    idle = set(_IDLE_IN_A_FILE)
    if not config.get("do_sample"):
        idle.update(_ONLY_WITH_DO_SAMPLE)
    for name in _unsupported_options(config):
        if name in _NEUTRAL_VALUES and name not in idle:
            raise ValueError(
                f"The generation config sets {name} to {config[name]!r:.100}, which is not supported. "
                f'To run without it, set override_generation_config to {{"{name}": null}} (None in Python).'
            )


def _unsupported_options(config: dict[str, Any]) -> list[str]:
    """Lists the options that ask for something and would have no effect."""
    unsupported = []
    for name, value in config.items():
        if name in _SUPPORTED_OPTIONS or name in HARMLESS:
            continue
        if value not in (None, *_NEUTRAL_VALUES.get(name, ())):
            unsupported.append(name)
    return unsupported


def _sampling_defaults(config: dict[str, Any]) -> dict[str, Any]:
    sampling = {RENAMED.get(name, name): config[name] for name in _SAMPLING_OPTIONS if config.get(name) is not None}
    fields: dict[str, Any] = {"max_tokens": None} | sampling  # Without a limit, any min_tokens fits.
    try:
        SamplingParams(**fields)  # A bad value should fail the start, and not every request.
    except InputError as error:
        raise ValueError(f"In the generation config, {error}") from None
    return sampling


def _read_bans(config: dict[str, Any], eos_ids: frozenset[int]) -> Bans:
    suppressed, at_start, words, ngram_size = (config.get(name) for name in _BANS)
    for name in ("suppress_tokens", "begin_suppress_tokens"):
        if config.get(name) and not _is_ids(config[name]):
            raise ValueError(f"In the generation config, {name} must be a list of token ids.")
    if words and not (isinstance(words, list) and all(word and _is_ids(word) for word in words)):
        raise ValueError("In the generation config, bad_words_ids must be a list of lists of token ids.")
    if ngram_size and not (isinstance(ngram_size, int) and ngram_size > 0):
        raise ValueError("In the generation config, no_repeat_ngram_size must be an integer from 0 up.")

    # As in transformers, an end of text is no bad word.
    sequences = [word for word in words or () if len(word) > 1 or word[0] not in eos_ids]
    sequences += [[token] for token in suppressed or ()]
    return Bans(sequences, at_start or (), ngram_size or 0)


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(token, int) and token >= 0 for token in value)


def _union_of_ids(*given: Any) -> frozenset[int]:
    union = set()
    for ids in given:
        union.update(ids if isinstance(ids, list) else [ids])
    union.discard(None)
    return frozenset(union)
