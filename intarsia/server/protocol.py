"""What the bodies of all requests share, and the sampling parameters that they ask for."""

from abc import abstractmethod
from dataclasses import fields as dataclass_fields
from functools import cache
from typing import Annotated, Any, Literal, NotRequired, Self

from pydantic import (
    BaseModel,
    Field,
    InstanceOf,
    PrivateAttr,
    SkipValidation,
    StrictInt,
    ValidationError,
    with_config,
)
from pydantic.json_schema import SkipJsonSchema
from typing_extensions import TypedDict

from intarsia.server import fields
from intarsia.server.errors import ApiError
from intarsia.server.field_tables import Keys
from intarsia.server.settings import Settings
from intarsia.serving.errors import InputError, context_length_is
from intarsia.serving.intake.forms import Tokenization
from intarsia.serving.intake.tensors import Base64
from intarsia.serving.sampling_params import RequestOutputKind, SamplingParams, warn_of_ignored
from intarsia.serving.service import Service

MAX_PROMPTS = 1024
MAX_CHOICES = MAX_PARTS = 16384
MAX_TOOLS = 1024
_POSITION_BYTES, _LOGPROB_BYTES = 16, 450  # as Python objects and then as JSON

Ids = Annotated[list[StrictInt], Field(fail_fast=True)]
Tensor = str | SkipJsonSchema[InstanceOf[Base64] | InstanceOf[bytes]]
Texts = Annotated[list[str], Field(fail_fast=True)]


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


@with_config(extra="allow")
class Part(TypedDict, total=False):
    """Has the field that its type names; `prompt_embeds` has `data`. Tensors are the base64 of a tensor file."""

    type: Literal[
        "text", "refusal", "token_ids", "prompt_embeds", "image_url", "image_embeds", "soft_prompt", "encoder"
    ]
    text: str | None
    token_ids: Ids | None
    data: Tensor | list[Any] | None
    name: str | None
    image_url: str | dict[str, Any] | None
    image_embeds: Tensor | dict[str, Any] | None
    uuid: str | None


@with_config(extra="allow")
class Message(TypedDict):
    role: str
    content: NotRequired[str | Annotated[list[str | Part], Field(fail_fast=True)] | None]


class JsonSchema(BaseModel):
    name: str | None = None
    schema_: dict[str, Any] = Field(alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


_NESTED = {*Part.__annotations__, *Message.__annotations__, "function", "name", "parameters", "json_schema", "schema"}


class RequestBody(BaseModel):
    """A null means the same as leaving the field out."""

    model: str | None = None
    cache_salt: str | None = Field(None, description="Only requests with the same salt share cached pages and images.")
    mm_processor_kwargs: dict[str, Any] | None = None

    _ignored: list[str] = PrivateAttr(default_factory=list)

    @classmethod
    def declared(cls) -> set[str]:
        return {field.alias or name for name, field in cls.model_fields.items()}

    @classmethod
    @cache
    def keys(cls) -> Keys:
        return fields.keys_of_route(cls.declared(), generates=issubclass(cls, GenerationRequest))

    @classmethod
    def parse(cls, content: Any, service: Service, settings: Settings) -> Self:
        if not isinstance(content, dict):
            raise ApiError(400, "The body must be a JSON object.", kind="Bad Request")
        content = fields.respelled(content, cls.declared())
        try:
            body = cls.model_validate(content)
        except ValidationError as error:
            raise _explained(error) from None
        if body.model and body.model not in (*settings.served_model_name, *service.adapters.paths):
            message = f"The model `{body.model[:200]}` does not exist; `{settings.served_model_name[0]}` does."
            raise ApiError(404, message, "model")
        body._ignored = fields.check(content, cls.keys())
        for name in body._ignored:
            warn_of_ignored(name)
        return body

    def headers(self) -> dict[str, str]:
        """For the response."""
        return {fields.IGNORED_HEADER: ", ".join(self._ignored)} if self._ignored else {}

    def extras(self, settings: Settings) -> dict[str, Any]:
        if self.mm_processor_kwargs and not settings.trust_request_mm_kwargs:
            raise InputError("mm_processor_kwargs needs --trust-request-mm-kwargs.", "mm_processor_kwargs")
        return {"cache_salt": self.cache_salt, "mm_processor_kwargs": self.mm_processor_kwargs}


class EngineRequest(RequestBody):
    """What every route that runs the model has."""

    add_special_tokens: bool | None = Field(None, description="Default: for a text, and for a chat as its processor.")
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    request_id: str | None = Field(None, max_length=256)
    user: str | None = None

    @abstractmethod
    def take_prompts(self, settings: Settings) -> list[Any]:
        """The payloads are handed over, so that they are freed once decoded."""

    @abstractmethod
    def sampling_params(self, service: Service, settings: Settings) -> SamplingParams: ...

    def bytes_per_position(self, params: SamplingParams, vocab_size: int) -> int:
        """About what each position of a prompt costs beside its row: each sample, and each choice, may repeat it."""
        if (best := params.prompt_logprobs) is not None:
            return params.n * _LOGPROB_BYTES * (1 + (vocab_size if best == -1 else best))
        return (params.n - 1) * _POSITION_BYTES

    def tokenization(self) -> Tokenization:
        return Tokenization(self.add_special_tokens, self.truncate_prompt_tokens, self.truncation_side)


class GenerationRequest(EngineRequest):
    """What completions and chat share."""

    stream: bool = False
    stream_options: StreamOptions | None = None
    echo: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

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
    logit_bias: SkipValidation[dict[str, float] | None] = None  # pydantic would list millions of faults
    allowed_token_ids: Ids | None = None
    bad_words: Texts | None = None
    return_hidden_states: Literal["all", "last", "mean"] | None = Field(None, description="As a base64 .npy file.")
    hidden_states_layer: int | None = None
    latent_steps: int | None = Field(None, description="How often to feed the last hidden state back before sampling.")
    response_format: ResponseFormat | None = None
    structured_outputs: dict[str, Any] | None = Field(None, description="One of json, regex, choice and grammar.")

    @property
    def most_tokens(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    @abstractmethod
    def own_sampling(self, service: Service, settings: Settings) -> dict[str, Any]:
        """The sampling parameters that this route spells in its own way."""

    def sampling_params(self, service: Service, settings: Settings) -> SamplingParams:
        if self.best_of not in (None, 1, self.n):
            raise InputError("best_of is not supported, unless it equals n.", "best_of")
        if self.stream_options and not self.stream:
            raise InputError("stream_options needs stream to be true.", "stream_options")
        if self.hidden_states_layer not in (None, -1) and not settings.enable_hidden_states_layer:
            raise InputError("hidden_states_layer needs --enable-hidden-states-layer.", "hidden_states_layer")
        names = {field.name for field in dataclass_fields(SamplingParams)}
        defaults = service.defaults.sampling
        sent: dict[str, Any] = vars(self) | {"structured_outputs": self.structure(), "max_tokens": self.most_tokens}
        if not self.do_sample:
            sent["temperature"] = 0
        sent |= self.own_sampling(service, settings)
        given = {name: value for name, value in sent.items() if name in names and value is not None}
        if (asked := given.get("max_tokens", 0)) > (most := service.model_config.max_model_len):
            message = f"max_tokens is {asked}; expected at most max_model_len. {context_length_is(most)}"
            raise InputError(message, "max_tokens")
        given["output_kind"] = RequestOutputKind.DELTA if self.stream else RequestOutputKind.FINAL_ONLY
        given.setdefault("max_tokens", defaults.get("max_tokens"))
        return SamplingParams(**defaults | given)

    def structure(self) -> dict[str, Any] | None:
        """The fields of `structured_outputs`, with what `response_format` asks for."""
        given = {name: value for name, value in (self.structured_outputs or {}).items() if value is not None}
        wanted = self.response_format or ResponseFormat(type="text")
        if (wanted.type == "json_schema") != (wanted.json_schema is not None):
            message = "response_format needs json_schema if it is of that type, and takes it only then."
            raise InputError(message, "response_format")
        if wanted.json_schema:
            if given.setdefault("json", wanted.json_schema.schema_) != wanted.json_schema.schema_:
                raise InputError("response_format and structured_outputs have different schemas.", "response_format")
        elif wanted.type == "json_object" and "json" not in given:
            given["json_object"] = True
        # Alone, a pattern for the white space in JSON asks for nothing.
        return given if given.keys() - {"whitespace_pattern"} else None


def _explained(error: ValidationError) -> ApiError:
    """Says where and what, and quotes nothing that was sent."""
    problems = [problem for problem in error.errors(include_input=False)[:16] if problem["type"] != "is_instance_of"]
    name = str(problems[0]["loc"][0])
    # A union reports each of its members. The one that got furthest is likely the one that was meant.
    problems = [problem for problem in problems if problem["loc"][:1] == problems[0]["loc"][:1]]
    deepest = max((problem["loc"] for problem in problems), key=len)
    reasons = dict.fromkeys(problem["msg"] for problem in problems if len(problem["loc"]) == len(deepest))
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" * (step in _NESTED) for step in deepest[1:])
    return ApiError(400, f"{name}{''.join(steps)}: {'; or '.join(reasons)}.", name, "Bad Request")
