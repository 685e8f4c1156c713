"""Defines the options of generation, with vLLM's names, defaults and ranges."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from enum import Enum
from functools import lru_cache
from numbers import Integral, Real
from typing import Any, NamedTuple

from intarsia.serving.types.display import as_call
from intarsia.serving.types.errors import InputError
from intarsia.serving.types.reaching_in import HiddenStatesLayer, as_hooks, as_layers, as_steering

logger = logging.getLogger(__name__)

MAX_LISTED_IDS = 128
MAX_SOFT_TOP_K = 128
# vLLM hands these keys of `extra_args` to its cache connectors.
CONNECTOR_ARGS = ("kv_transfer_params", "ec_transfer_params")

# Stop strings and bad words are matched at every token while other requests wait, so their size is bounded.
_MAX_STOP_STRINGS = 256
_MAX_BAD_WORDS = 16384
_MAX_CHARACTERS_EACH = 1024
_MAX_CHARACTERS_IN_ALL = 2**19

_MIN_TEMPERATURE = 0.01
_MAX_BIAS = 100.0
_SWITCHES = (
    "ignore_eos",
    "detokenize",
    "skip_special_tokens",
    "spaces_between_special_tokens",
    "include_stop_str_in_output",
)


class _NumberRule(NamedTuple):
    kind: type  # This is Integral or Real.
    allows: Callable[[Any], bool]
    expected: str  # This follows "must be" in the message.
    may_be_none: bool = False


_LOGPROBS_RULE = _NumberRule(Integral, lambda x: x >= -1, "an integer from 0 up, or -1 for all", may_be_none=True)
_NUMBER_RULES = {
    "n": _NumberRule(Integral, lambda x: x >= 1, "an integer from 1 up"),
    "temperature": _NumberRule(Real, lambda x: 0 <= x <= 2, "in [0, 2]"),
    "top_p": _NumberRule(Real, lambda x: 0 < x <= 1, "in (0, 1]"),
    "top_k": _NumberRule(Integral, lambda x: x >= -1, "a positive integer, or 0 or -1 for no limit"),
    "min_p": _NumberRule(Real, lambda x: 0 <= x <= 1, "in [0, 1]"),
    "presence_penalty": _NumberRule(Real, lambda x: -2 <= x <= 2, "in [-2, 2]"),
    "frequency_penalty": _NumberRule(Real, lambda x: -2 <= x <= 2, "in [-2, 2]"),
    "repetition_penalty": _NumberRule(Real, lambda x: 0 < x < 1e38, "finite and above 0"),
    "seed": _NumberRule(Integral, lambda x: True, "an integer", may_be_none=True),
    "max_tokens": _NumberRule(Integral, lambda x: x >= 0, "an integer from 1 up, or 0 to score", may_be_none=True),
    "latent_steps": _NumberRule(Integral, lambda x: x >= 0, "an integer from 0 up"),
    "soft_steps": _NumberRule(Integral, lambda x: x >= 0, "an integer from 0 up"),
    "soft_top_k": _NumberRule(Integral, lambda x: 1 <= x <= MAX_SOFT_TOP_K, f"an integer from 1 to {MAX_SOFT_TOP_K}"),
    "return_attention": _NumberRule(Integral, lambda x: not isinstance(x, bool), "a layer's index", may_be_none=True),
    "min_tokens": _NumberRule(Integral, lambda x: x >= 0, "an integer from 0 up"),
    "thinking_token_budget": _NumberRule(Integral, lambda x: x >= -1, "an integer from 0 up, or -1", may_be_none=True),
    "logprobs": _LOGPROBS_RULE,
    "prompt_logprobs": _LOGPROBS_RULE,
}


class RequestOutputKind(Enum):
    """Says what each output of `LLM.stream` or `AsyncLLM.generate` holds.

    Attributes:
        CUMULATIVE: Everything that has been generated so far.
        DELTA: Only what is new since the prompt's last output.
        FINAL_ONLY: Everything, in a single output once the prompt has finished.
    """

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """Constrains the output to a grammar. Give exactly one of the first five fields. See docs/sampling.md.

    Attributes:
        json: A JSON schema that the output fits: a dict, its text, or a pydantic model.
        regex: A pattern that the whole output matches, in Rust's syntax: no look-around or back-references.
        choice: Texts, of which the output is one.
        grammar: A grammar in Lark, with a `start` rule, or in GBNF, with a `root` rule.
        json_object: If True, the output is any JSON object.
        disable_any_whitespace: If True, the model is not free to add white space to JSON.
        disable_additional_properties: If True, an object whose schema lists its properties may have no others.
        whitespace_pattern: A pattern for the white space that JSON may have.

    Raises:
        InputError: If not exactly one of the first five is given, or if a choice, pattern or grammar is no string.
    """

    json: Any = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None

    def __post_init__(self) -> None:
        has_json = self.json is not None  # The empty schema {} counts as given.
        constraints = (has_json, self.regex, self.choice, self.grammar, self.json_object)
        if sum(bool(constraint) for constraint in constraints) != 1:
            message = "structured_outputs needs exactly one of json, regex, choice, grammar and json_object."
            raise InputError(message, "structured_outputs")

        texts = (self.regex, self.grammar, self.whitespace_pattern)
        texts_are_valid = all(isinstance(text, str | None) for text in texts)
        if not (texts_are_valid and _is_valid_choice(self.choice)):
            message = "In structured_outputs, choice must be a list of texts, and each pattern or grammar a text."
            raise InputError(message, "structured_outputs")


@dataclass(kw_only=True)
class AnswerOrCalls(StructuredOutputsParams):
    """Lets the output of a chat with tools either meet the inherited constraint, or be tool calls."""

    calls: str  # This is the grammar of the tool calls.


@dataclass(kw_only=True)
class SamplingParams:
    """Says how to generate from a prompt, with vLLM's fields, defaults and ranges. See docs/sampling.md.

    Attributes:
        n: How many samples to draw. Above 1 it needs a temperature above 0.
        temperature: From 0, which is greedy, to 2. Other values below 0.01 become 0.01.
        top_p: Keeps the likeliest tokens that together reach this probability. In (0, 1].
        top_k: Keeps this many of the likeliest tokens. 0 or -1 keeps all.
        min_p: Keeps the tokens whose probability is at least this share of the likeliest one's. In [0, 1].
        presence_penalty: Is subtracted from the logit of each token that has been generated. In [-2, 2].
        frequency_penalty: Is subtracted from a token's logit once for each time it has been generated. In [-2, 2].
        repetition_penalty: Above 1, discourages the prompt's ids and the generated tokens. Must be above 0.
        seed: Sample i draws with `seed + i`. With None or -1, the engine assigns a seed.
        stop: One string, or up to 256 of 1,024 characters each, at which the output ends.
        stop_token_ids: Ids at which the output ends, beside the model's end-of-text tokens.
        ignore_eos: If True, generation goes on past the model's end-of-text tokens.
        max_tokens: The most tokens per sample, cut to what the context leaves. None is the rest of the context.
            0 only reads the prompt, for its `prompt_logprobs`, hidden states, attention or hooks' records.
        min_tokens: Until this many have been generated, no end of text, stop token or stop string ends the output.
        thinking_token_budget: After this many tokens of reasoning, the tag that ends it is forced. None or -1 is no
            limit. Needs the engine's `reasoning_parser`.
        logprobs: Returns the logprobs of each chosen token and of this many of the likeliest, up to the engine's
            `max_logprobs`. -1 is the whole vocabulary.
        prompt_logprobs: The same, for each position of the prompt.
        logprob_token_ids: Up to 128 ids whose logprobs are returned in place of those of the likeliest.
        detokenize: If False, outputs have ids and no text, and `stop` cannot be used.
        skip_special_tokens: If True, special tokens are left out of the text.
        spaces_between_special_tokens: If False, special tokens that are shown follow each other without a space.
        include_stop_str_in_output: If True, the text ends after the stop string or stop token, and not before it.
        structured_outputs: A grammar that the output must fit: a `StructuredOutputsParams`, or a dict of its fields.
        logit_bias: Maps ids to numbers that are added to their logits. They are clipped to ±100.
        allowed_token_ids: The only ids that may be generated.
        bad_words: Texts that may not be generated, with or without a leading space. Up to 16,384, of 1,024
            characters each and 524,288 in all.
        return_hidden_states: Fills `CompletionOutput.hidden_states`. "all" gives a row for every position that was
            fed, "last" the last of those rows, and "mean" their mean.
        hidden_states_layer: Which hidden states, as an index into transformers' `hidden_states`: 0 is the input, and
            -1, the default, is after the final norm. "before_norm" is the last layer's output. A list adds a leading
            axis. Needs `return_hidden_states`.
        return_attention: The index of a layer, whose attention at the prompt's last position fills
            `CompletionOutput.attention`.
        steering: A list of dicts. Each adds `scale` (1) times `rows` to what enters its `layer`, or by its `mode` sets
            that state or projects a direction out. One row without `positions` applies everywhere, or from its `start`
            on. See docs/reaching-in.md.
        hooks: Switches on some of the engine's hooks: a dict from each one's name to its arguments, where None is its
            default, or a list of names. See docs/hooks.md.
        latent_steps: After the prompt, feeds the final hidden state back as the next row this many times before
            sampling. The steps count toward the context, and not toward `max_tokens`.
        soft_steps: After those, this many times, feeds a mix of the embeddings of the likeliest tokens, weighted by
            their probabilities at `temperature`, or at 1 if that is 0. They count as latent steps do.
        soft_top_k: How many tokens a soft step mixes, up to 128.
        extra_args: Accepted for vLLM's sake. `kv_transfer_params` and `ec_transfer_params` are refused, and other
            keys are logged and ignored.
        output_kind: What each output of a stream holds. `LLM.generate` ignores it.

    Raises:
        InputError: If a field has the wrong type, is out of range, or conflicts with another. Limits that depend on
            the model are checked when a prompt is submitted.
    """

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
    thinking_token_budget: int | None = None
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
    hidden_states_layer: HiddenStatesLayer | None = None
    return_attention: int | None = None
    steering: list[dict[str, Any]] | None = None
    hooks: dict[str, Any] | None = None
    latent_steps: int = 0
    soft_steps: int = 0
    soft_top_k: int = 10
    extra_args: dict[str, Any] | None = None
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE

    def __post_init__(self) -> None:
        self._normalise_numbers()
        self._normalise_switches()
        self._normalise_collections()
        self._check_combinations()
        self._check_hidden_states()
        if self.structured_outputs is not None:
            self.structured_outputs = as_structure(self.structured_outputs)
        self.steering = as_steering(self.steering)
        self.hooks = as_hooks(self.hooks)
        _check_extra_args(self.extra_args)

    def __repr__(self) -> str:
        return as_call(self, _changed_from(vars(SamplingParams()), vars(self)))

    @property
    def steps_after_prompt(self) -> int:
        """Counts the latent and soft steps together."""
        return self.latent_steps + self.soft_steps

    def clone(self) -> "SamplingParams":
        """Returns a copy that has its own lists and `logit_bias`.

        Raises:
            InputError: If a field has been set to a bad value since construction.
        """
        return replace(self)

    def _normalise_numbers(self) -> None:
        for name, rule in _NUMBER_RULES.items():
            value = getattr(self, name)
            if value is None and rule.may_be_none:
                continue
            if not (isinstance(value, rule.kind) and rule.allows(value)):
                raise InputError(f"{name} must be {rule.expected}, got {value!r}.", name)
            builtin: Any = int if rule.kind is Integral else float  # The value may be a NumPy scalar.
            setattr(self, name, builtin(value))

        if 0 < self.temperature < _MIN_TEMPERATURE:
            self.temperature = _MIN_TEMPERATURE
        if self.seed == -1:
            self.seed = None
        if self.thinking_token_budget == -1:
            self.thinking_token_budget = None

    def _normalise_switches(self) -> None:
        for name in _SWITCHES:
            value = getattr(self, name)
            if value not in (True, False, None):  # A text such as "false" would count as true.
                raise InputError(f"{name} must be True or False, got {value!r}.", name)
            setattr(self, name, bool(value))

    def _normalise_collections(self) -> None:
        self.stop = _as_strings("stop", self.stop, _MAX_STOP_STRINGS)
        self.bad_words = _as_strings("bad_words", self.bad_words, _MAX_BAD_WORDS)
        self.stop_token_ids = _as_ids("stop_token_ids", self.stop_token_ids) or []

        self.allowed_token_ids = _as_ids("allowed_token_ids", self.allowed_token_ids)
        if self.allowed_token_ids == []:
            raise InputError("allowed_token_ids is empty, so no token could be chosen.", "allowed_token_ids")

        self.logprob_token_ids = _as_ids("logprob_token_ids", self.logprob_token_ids)
        if self.logprob_token_ids and len(self.logprob_token_ids) > MAX_LISTED_IDS:
            raise InputError(f"logprob_token_ids may list at most {MAX_LISTED_IDS} ids.", "logprob_token_ids")

        if self.logit_bias is not None:
            self.logit_bias = _as_biases(self.logit_bias)

    def _check_combinations(self) -> None:
        if self.temperature == 0 and self.n > 1:
            raise InputError(f"n must be 1 when temperature is 0, got {self.n}.", "n")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InputError(f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens}).", "min_tokens")
        if self.stop and not self.detokenize:
            raise InputError("stop strings need detokenize=True.", "stop")
        if self.max_tokens == 0:
            self._check_only_reading()

    def _check_only_reading(self) -> None:
        # Some clients send 0 for no limit, and they must not get an empty answer without a word.
        reads_states = self.return_attention is not None or self.return_hidden_states or self.hooks
        if self.prompt_logprobs is None and not reads_states:
            raise InputError(
                "max_tokens is 0, which generates nothing, and so needs prompt_logprobs, return_hidden_states, "
                "return_attention or hooks.",
                "max_tokens",
            )
        if self.n > 1:
            raise InputError(f"n must be 1 when max_tokens is 0, got {self.n}.", "n")

    def _check_hidden_states(self) -> None:
        if self.return_hidden_states not in (None, "all", "last", "mean"):
            raise InputError("return_hidden_states must be 'all', 'last' or 'mean'.", "return_hidden_states")
        if self.hidden_states_layer is None:
            return
        self.hidden_states_layer = as_layers(self.hidden_states_layer)
        if not self.return_hidden_states:
            raise InputError("hidden_states_layer needs return_hidden_states.", "hidden_states_layer")


def as_structure(given: Any) -> StructuredOutputsParams:
    """Makes a checked copy of a `StructuredOutputsParams`, or makes one from a dict of its fields."""
    if isinstance(given, StructuredOutputsParams):
        return replace(given)
    if not isinstance(given, Mapping):
        raise InputError("structured_outputs must be a StructuredOutputsParams.", "structured_outputs")

    values = {name: value for name, value in given.items() if value is not None}
    unknown = sorted(values.keys() - StructuredOutputsParams.__annotations__.keys())
    if unknown:
        fields = ", ".join(StructuredOutputsParams.__annotations__)
        message = f"structured_outputs.{unknown[0][:64]} is not supported; its fields are {fields}."
        raise InputError(message, "structured_outputs")
    return StructuredOutputsParams(**values)


@lru_cache(256)  # Each name is logged only once.
def warn_of_ignored(field: str) -> None:
    logger.warning("The request field %.80r is ignored.", field)


def _changed_from(defaults: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    # Types are compared first, since a field may have been set to an array.
    return {
        name: value
        for name, value in values.items()
        if type(value) is not type(defaults.get(name)) or value != defaults.get(name)
    }


def _is_valid_choice(choice: Any) -> bool:
    if isinstance(choice, list | tuple):
        return all(isinstance(text, str) for text in choice)
    if isinstance(choice, str):
        return choice == ""  # An empty string counts as not given.
    return choice is None


def _check_extra_args(extra_args: Any) -> None:
    # vLLM hands these to its connectors and to plug-ins. We have neither.
    if extra_args is None:
        return
    if not isinstance(extra_args, Mapping):
        raise InputError("extra_args must be a dict.", "extra_args")
    for name, value in extra_args.items():
        if name not in CONNECTOR_ARGS:
            warn_of_ignored(f"extra_args.{name}")
        elif value:
            raise InputError(f"extra_args.{name} is not supported.", "extra_args")


def _as_strings(name: str, given: Any, max_count: int) -> list[str]:
    if given is None:
        return []
    items = list(given) if isinstance(given, list | tuple | set) else [given]
    if not all(isinstance(item, str) and item for item in items):
        raise InputError(f"{name} must hold strings that are not empty.", name)

    lengths = [len(item) for item in items]
    if len(items) > max_count or max(lengths, default=0) > _MAX_CHARACTERS_EACH:
        raise InputError(f"{name} may hold at most {max_count} strings of {_MAX_CHARACTERS_EACH} characters.", name)
    if sum(lengths) > _MAX_CHARACTERS_IN_ALL:
        raise InputError(f"{name} may hold at most {_MAX_CHARACTERS_IN_ALL} characters in all.", name)
    return items


def _as_ids(name: str, given: Any) -> list[int] | None:
    """Returns the ids in their order, without duplicates."""
    if given is None:
        return None
    if isinstance(given, Iterable):
        items = list(given)
        if all(isinstance(item, Integral) for item in items):
            return list(dict.fromkeys(int(item) for item in items))
    raise InputError(f"{name} must be a list of integers.", name)


def _as_biases(given: Any) -> dict[int, float]:
    if not hasattr(given, "items"):
        raise InputError("logit_bias must map token ids to numbers.", "logit_bias")

    biases = {}
    # A bad key may be a word of the prompt, so the messages give its place and do not quote it.
    for place, (token, bias) in enumerate(given.items(), start=1):
        try:
            token_id = int(token)
        except (OverflowError, TypeError, ValueError):
            message = f"Key {place} of logit_bias is not a token id. Keys are ids such as 42, not the text of tokens."
            raise InputError(message, "logit_bias") from None
        try:
            biases[token_id] = float(bias)
        except (OverflowError, TypeError, ValueError):
            message = f"Value {place} of logit_bias is not a number that a float can hold."
            raise InputError(message, "logit_bias") from None

    if any(math.isnan(bias) for bias in biases.values()):
        raise InputError("logit_bias holds NaN.", "logit_bias")
    return {token: min(max(bias, -_MAX_BIAS), _MAX_BIAS) for token, bias in biases.items()}
