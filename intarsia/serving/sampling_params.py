"""How to generate, with vLLM's names, defaults and ranges."""

import logging
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from enum import Enum
from functools import lru_cache
from numbers import Integral, Real
from typing import Any

from intarsia.serving.errors import InputError

logger = logging.getLogger(__name__)

MAX_LISTED_IDS = 128
CONNECTOR_ARGS = ("kv_transfer_params", "ec_transfer_params")
# Stop strings and bad words are matched at every token, in time that other requests wait for.
_MAX_STOPS, _MAX_BAD_WORDS, _MAX_CHARACTERS, _MAX_IN_ALL = 256, 16384, 1024, 2**19
_SWITCHES = (
    "ignore_eos",
    "detokenize",
    "skip_special_tokens",
    "spaces_between_special_tokens",
    "include_stop_str_in_output",
)


class RequestOutputKind(Enum):
    """What each output of a stream holds: all so far, what is new, or nothing until the end."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """Exactly one of the first five. See docs/structured.md."""

    json: Any = None  # a schema, its text, or a pydantic model
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None

    def __post_init__(self) -> None:
        kinds = self.json is not None, self.regex, self.choice, self.grammar, self.json_object
        if sum(map(bool, kinds)) != 1:
            message = "structured_outputs needs exactly one of json, regex, choice, grammar and json_object."
            raise InputError(message, "structured_outputs")
        texts = [self.regex, self.grammar, self.whitespace_pattern]
        texts += self.choice if isinstance(self.choice, list | tuple) else [self.choice and 0]
        if not all(isinstance(text, str) for text in texts if text is not None) or None in (self.choice or ()):
            message = "In structured_outputs, choice must be a list of texts, and each pattern or grammar a text."
            raise InputError(message, "structured_outputs")


@dataclass(kw_only=True)
class AnswerOrCalls(StructuredOutputsParams):
    """For a chat with tools: the output has the form that was asked for, or else it is tool calls."""

    calls: str  # their grammar


@dataclass(kw_only=True)
class SamplingParams:
    """See docs/sampling.md for each field."""

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    max_tokens: int | None = 16
    min_tokens: int = 0
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logprob_token_ids: list[int] | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    structured_outputs: StructuredOutputsParams | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    return_hidden_states: str | None = None
    hidden_states_layer: int | None = None
    latent_steps: int = 0
    extra_args: dict[str, Any] | None = None
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE

    def __post_init__(self) -> None:
        self._check_numbers()
        self._check_switches()
        self._normalise_collections()
        if 0 < self.temperature < 0.01:
            self.temperature = 0.01
        if self.seed == -1:
            self.seed = None
        if self.temperature == 0 and self.n > 1:
            raise InputError(f"n must be 1 when temperature is 0, got {self.n}.", "n")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InputError(f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens}).", "min_tokens")
        if self.stop and not self.detokenize:
            raise InputError("stop strings need detokenize=True.", "stop")
        if self.return_hidden_states not in (None, "all", "last", "mean"):
            raise InputError("return_hidden_states must be 'all', 'last' or 'mean'.", "return_hidden_states")
        if self.hidden_states_layer is not None and not self.return_hidden_states:
            raise InputError("hidden_states_layer needs return_hidden_states.", "hidden_states_layer")
        if self.structured_outputs is not None:
            self.structured_outputs = as_structure(self.structured_outputs)
        _check_extra_args(self.extra_args)

    def clone(self) -> "SamplingParams":
        return replace(self)

    def _check_numbers(self) -> None:
        for name, kind, allowed, rule in (
            ("n", Integral, lambda x: x >= 1, "an integer from 1 up"),
            ("temperature", Real, lambda x: 0 <= x <= 2, "in [0, 2]"),
            ("top_p", Real, lambda x: 0 < x <= 1, "in (0, 1]"),
            ("top_k", Integral, lambda x: x >= -1, "a positive integer, or 0 or -1 for no limit"),
            ("min_p", Real, lambda x: 0 <= x <= 1, "in [0, 1]"),
            ("presence_penalty", Real, lambda x: -2 <= x <= 2, "in [-2, 2]"),
            ("frequency_penalty", Real, lambda x: -2 <= x <= 2, "in [-2, 2]"),
            ("repetition_penalty", Real, lambda x: 0 < x < 1e38, "finite and above 0"),
            ("seed", Integral, lambda x: True, "an integer"),
            ("max_tokens", Integral, lambda x: x >= 1, "an integer from 1 up"),
            ("latent_steps", Integral, lambda x: x >= 0, "an integer from 0 up"),
            ("hidden_states_layer", Integral, lambda x: True, "an integer"),
            ("min_tokens", Integral, lambda x: x >= 0, "an integer from 0 up"),
            ("logprobs", Integral, lambda x: x >= -1, "an integer from 0 up, or -1 for all"),
            ("prompt_logprobs", Integral, lambda x: x >= -1, "an integer from 0 up, or -1 for all"),
        ):
            value = getattr(self, name)
            if value is None and name in ("seed", "max_tokens", "logprobs", "prompt_logprobs", "hidden_states_layer"):
                continue
            if not isinstance(value, kind) or not allowed(value):
                raise InputError(f"{name} must be {rule}, got {value!r}.", name)
            setattr(self, name, int(value) if kind is Integral else float(value))  # type: ignore[call-overload]

    def _check_switches(self) -> None:
        for name in _SWITCHES:
            value = getattr(self, name)
            if value not in (True, False, None):  # a text such as "false" would count as true
                raise InputError(f"{name} must be True or False, got {value!r}.", name)
            setattr(self, name, bool(value))

    def _normalise_collections(self) -> None:
        self.stop = _strings("stop", self.stop, _MAX_STOPS)
        self.bad_words = _strings("bad_words", self.bad_words, _MAX_BAD_WORDS)
        self.stop_token_ids = _ids("stop_token_ids", self.stop_token_ids) or []
        self.allowed_token_ids = _ids("allowed_token_ids", self.allowed_token_ids)
        if self.allowed_token_ids == []:
            raise InputError("allowed_token_ids is empty, so no token could be chosen.", "allowed_token_ids")
        self.logprob_token_ids = _ids("logprob_token_ids", self.logprob_token_ids)
        if len(self.logprob_token_ids or ()) > MAX_LISTED_IDS:
            raise InputError(f"logprob_token_ids may list at most {MAX_LISTED_IDS} ids.", "logprob_token_ids")
        if self.logit_bias is not None:
            self.logit_bias = _biases(self.logit_bias)


def as_structure(given: Any) -> StructuredOutputsParams:
    """A copy, from the class or from a dict of its fields."""
    if isinstance(given, StructuredOutputsParams):
        return replace(given)
    if not isinstance(given, Mapping):
        raise InputError("structured_outputs must be a StructuredOutputsParams.", "structured_outputs")
    chosen = {name: value for name, value in given.items() if value is not None and name != "disable_fallback"}
    if unknown := sorted(chosen.keys() - StructuredOutputsParams.__annotations__.keys()):
        raise InputError(f"structured_outputs.{unknown[0][:64]} is not supported.", "structured_outputs")
    return StructuredOutputsParams(**chosen)


def _check_extra_args(given: Any) -> None:
    """vLLM hands them to its connectors and to plug-ins, and we have neither."""
    if not isinstance(given, Mapping | None):
        raise InputError("extra_args must be a dict.", "extra_args")
    for name, value in (given or {}).items():
        if name in CONNECTOR_ARGS and value:
            raise InputError(f"extra_args.{name} is not supported.", "extra_args")
        if name not in CONNECTOR_ARGS:
            warn_of_ignored(f"extra_args.{name}")


@lru_cache(256)  # once for each name
def warn_of_ignored(field: str) -> None:
    logger.warning("The request field %.80r is ignored.", field)


def _strings(name: str, given: Any, most: int) -> list[str]:
    items = [] if given is None else list(given) if isinstance(given, list | tuple | set) else [given]
    if not all(isinstance(item, str) and item for item in items):
        raise InputError(f"{name} must hold strings that are not empty.", name)
    if len(items) > most or any(len(item) > _MAX_CHARACTERS for item in items):
        raise InputError(f"{name} may hold at most {most} strings of {_MAX_CHARACTERS} characters.", name)
    if sum(map(len, items)) > _MAX_IN_ALL:
        raise InputError(f"{name} may hold at most {_MAX_IN_ALL} characters in all.", name)
    return items


def _ids(name: str, given: Any) -> list[int] | None:
    if given is None:
        return None
    items: list[Any] = list(given) if isinstance(given, Iterable) else [None]
    if not all(isinstance(item, Integral) for item in items):
        raise InputError(f"{name} must be a list of integers.", name)
    return list(dict.fromkeys(map(int, items)))


def _biases(given: Any) -> dict[int, float]:
    if not hasattr(given, "items"):
        raise InputError("logit_bias must map token ids to numbers.", "logit_bias")
    biases = {}
    # A key may be a word of the prompt, so the messages give its place.
    for place, (token, bias) in enumerate(given.items(), 1):
        try:
            token_id = int(token)
        except (OverflowError, TypeError, ValueError):
            message = f"Key {place} of logit_bias is not a token id. Keys are ids such as 42, not the text of tokens."
            raise InputError(message, "logit_bias") from None
        try:
            biases[token_id] = float(bias)
        except (OverflowError, TypeError, ValueError):
            raise InputError(
                f"Value {place} of logit_bias is not a number that a float can hold.", "logit_bias"
            ) from None
    if any(map(math.isnan, biases.values())):
        raise InputError("logit_bias holds NaN.", "logit_bias")
    return {token: min(max(bias, -100.0), 100.0) for token, bias in biases.items()}
