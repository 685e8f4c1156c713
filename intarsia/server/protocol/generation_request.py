"""The fields that completions and chat share, and the `SamplingParams` that they ask for."""

import dataclasses
from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Literal, NotRequired

from pydantic import BaseModel, Field, SkipValidation, StrictInt, with_config
from typing_extensions import TypedDict

from intarsia.server.protocol.base import MAX_CHOICES, MAX_PARTS, EngineRequest, Ids, Tensor, Texts
from intarsia.server.settings import Settings
from intarsia.serving.inputs.params.generation_defaults import GenerationDefaults
from intarsia.serving.service import Service
from intarsia.serving.types.beam_params import BeamSampling
from intarsia.serving.types.errors import InputError, context_length_is
from intarsia.serving.types.sampling_params import RequestOutputKind, SamplingParams

_SAMPLING_FIELDS = {field.name for field in dataclasses.fields(SamplingParams)}
# An option's items are held as Python objects, in the body and in `SamplingParams`, and then indexed for the engine.
_BYTES_PER_ID = 128
_BYTES_PER_BAD_CHARACTER = 256
_BeforeNorm = Literal["before_norm"]


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class JsonSchema(BaseModel):
    name: str | None = None
    schema_: dict[str, Any] = Field(alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


@with_config(extra="allow")  # This lets `SamplingParams` see an unknown key, and refuse it.
class SteeringEntry(TypedDict):
    """Changes what enters a layer by `scale` times `rows`. One row without `positions` applies from `start` on."""

    layer: StrictInt
    rows: Tensor | list[Any]
    positions: NotRequired[Ids | None]
    scale: NotRequired[float | None]
    mode: NotRequired[Literal["add", "set", "project"] | None]
    start: NotRequired[StrictInt | Literal["generated"] | None]
    norm_match: NotRequired[bool | None]


class GenerationRequest(EngineRequest):
    """The fields that completions and chat share."""

    generates_tokens: ClassVar[bool] = True

    stream: bool = False
    stream_options: StreamOptions | None = None
    echo: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = Field(False, description="If left out, --return-tokens-as-token-ids decides.")

    n: int = Field(1, le=MAX_CHOICES)
    best_of: int | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = Field(None, description="Takes the place of max_tokens.")
    min_tokens: int | None = None
    do_sample: bool = Field(True, description="False is greedy, whatever the temperature.")
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    stop: str | Texts | None = None
    stop_token_ids: Ids | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None
    prompt_logprobs: int | None = None
    logprob_token_ids: Ids | None = None
    logit_bias: SkipValidation[dict[str, float] | None] = None  # pydantic might list millions of errors.
    allowed_token_ids: Ids | None = None
    bad_words: Texts | None = None
    return_hidden_states: Literal["all", "last", "mean"] | None = Field(None, description="As a base64 .npy file.")
    hidden_states_layer: int | _BeforeNorm | Annotated[list[StrictInt | _BeforeNorm], Field(fail_fast=True)] | None = (
        None
    )
    return_attention: StrictInt | None = Field(None, description="A layer's index. As a base64 .npy file.")
    steering: Annotated[list[SteeringEntry], Field(fail_fast=True, max_length=MAX_PARTS)] | None = None
    hooks: dict[str, Any] | Texts | None = Field(None, description="The server's hooks by name, with their arguments.")
    latent_steps: int | None = Field(None, description="How often to feed the last hidden state back before sampling.")
    soft_steps: int | None = Field(None, description="How often to feed a mix of the likeliest tokens before sampling.")
    soft_top_k: int | None = None
    use_beam_search: bool = Field(False, description="The choices are the best n sequences of a search with n beams.")
    length_penalty: float = 1.0
    thinking_token_budget: int | None = Field(None, description="The most tokens of reasoning; -1 for no limit.")
    response_format: ResponseFormat | None = None
    structured_outputs: dict[str, Any] | None = Field(None, description="One of json, regex, choice and grammar.")

    @property
    def requested_max_tokens(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    def option_bytes(self) -> int:
        lists = (self.stop_token_ids, self.allowed_token_ids, self.logit_bias)
        words = self.bad_words or ()
        return _BYTES_PER_ID * sum(len(one or ()) for one in lists) + _BYTES_PER_BAD_CHARACTER * sum(map(len, words))

    @abstractmethod
    def sampling_overrides(self, service: Service, settings: Settings) -> dict[str, Any]:
        """Returns the fields of `SamplingParams` that this route derives in its own way."""

    def sampling_defaults(self, service: Service) -> GenerationDefaults:
        """Returns what fills in the sampling fields that the request leaves out."""
        return service.defaults

    def sampling_params(self, service: Service, settings: Settings) -> SamplingParams:
        self._check_options(settings)
        defaults = self.sampling_defaults(service)
        requested = self._requested_sampling(service, settings)

        max_tokens = requested.get("max_tokens", 0)
        max_model_len = service.limits.max_model_len
        if max_tokens > max_model_len:
            message = f"max_tokens is {max_tokens}; expected at most max_model_len. {context_length_is(max_model_len)}"
            raise InputError(message, "max_tokens")

        # With no default from the model, this is None, for no limit, in place of the default of `SamplingParams`.
        requested.setdefault("max_tokens", defaults.sampling.get("max_tokens"))
        requested["output_kind"] = RequestOutputKind.DELTA if self.stream else RequestOutputKind.FINAL_ONLY
        if self.use_beam_search:  # The model's defaults are for drawing tokens, and do not apply.
            return BeamSampling(length_penalty=self.length_penalty, **requested)
        must_sample = self.n > 1 or "do_sample" in self.model_fields_set
        return defaults.params(requested, must_sample)

    def merged_structured_outputs(self) -> dict[str, Any] | None:
        """Returns the fields of `structured_outputs`, together with what `response_format` asks for."""
        merged = {name: value for name, value in (self.structured_outputs or {}).items() if value is not None}
        response_format = self.response_format or ResponseFormat(type="text")
        needs_schema = response_format.type == "json_schema"
        has_schema = response_format.json_schema is not None
        if needs_schema != has_schema:
            message = "response_format needs json_schema if it is of that type, and takes it only then."
            raise InputError(message, "response_format")

        if response_format.json_schema:
            schema = response_format.json_schema.schema_
            merged.setdefault("json", schema)
            if merged["json"] != schema:
                raise InputError("response_format and structured_outputs have different schemas.", "response_format")
        elif response_format.type == "json_object" and "json" not in merged:
            merged["json_object"] = True

        # A whitespace pattern on its own constrains nothing.
        constraints = merged.keys() - {"whitespace_pattern"}
        return merged if constraints else None

    def _check_options(self, settings: Settings) -> None:
        if self.best_of not in (None, 1, self.n):
            raise InputError("best_of is not supported, unless it equals n.", "best_of")
        if self.stream_options and not self.stream:
            raise InputError("stream_options needs stream to be true.", "stream_options")
        if self.length_penalty != 1 and not self.use_beam_search:
            raise InputError("length_penalty needs use_beam_search.", "length_penalty")
        if settings.enable_hidden_states_layer:
            return
        if self.hidden_states_layer not in (None, -1, [-1]):
            raise InputError("hidden_states_layer needs --enable-hidden-states-layer.", "hidden_states_layer")
        if self.return_attention is not None:
            raise InputError("return_attention needs --enable-hidden-states-layer.", "return_attention")

    def _requested_sampling(self, service: Service, settings: Settings) -> dict[str, Any]:
        """Returns the fields of `SamplingParams` that the request sets. Most have the same name in the body."""
        values = dict(vars(self))
        values["structured_outputs"] = self.merged_structured_outputs()
        values["max_tokens"] = self.requested_max_tokens
        if not self.do_sample:
            values["temperature"] = 0
        values |= self.sampling_overrides(service, settings)
        return {name: value for name, value in values.items() if name in _SAMPLING_FIELDS and value is not None}
