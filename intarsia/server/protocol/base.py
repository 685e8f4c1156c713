"""The types and base classes that the request bodies of all routes share."""

from abc import abstractmethod
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, NotRequired, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    Field,
    InstanceOf,
    PrivateAttr,
    StrictInt,
    ValidationError,
    with_config,
)
from pydantic.json_schema import SkipJsonSchema
from typing_extensions import TypedDict

from intarsia.server.http.errors import ApiError, malformed_body
from intarsia.server.protocol import fields
from intarsia.server.protocol.field_tables import FieldRules
from intarsia.server.settings import Settings
from intarsia.serving.inputs.prompt.tokenization import Tokenization
from intarsia.serving.inputs.tensors.conversion import Base64
from intarsia.serving.service import Service
from intarsia.serving.types.errors import InputError
from intarsia.serving.types.lora_request import LoRARequest
from intarsia.serving.types.sampling_params import SamplingParams, warn_of_ignored

MAX_PROMPTS = 1024
MAX_CHOICES = 16384
MAX_PARTS = 16384
MAX_TOOLS = 1024
_MAX_PROBLEMS = 16  # Only this many of a validation error's problems are looked at.

# One position and one logprob take this much memory, first as Python objects and then as JSON.
_POSITION_BYTES = 16
LOGPROB_BYTES = 450

Ids = Annotated[list[StrictInt], Field(fail_fast=True)]
# A client sends a string. Parsing the body may turn it into a `Base64` view, or the bytes of a multipart field.
Tensor = str | SkipJsonSchema[InstanceOf[Base64] | InstanceOf[bytes]]
PositionIds = Ids | Annotated[list[Ids], Field(fail_fast=True)]
Texts = Annotated[list[str], Field(fail_fast=True)]


class InputAudio(TypedDict, total=False):
    """The base64 of an audio file. Its format is read from the file."""

    data: Tensor | None
    format: str | None


@with_config(extra="allow")
class PartFields(TypedDict, total=False):
    """A part has the field that its type names; `prompt_embeds` has `data`. Tensors are the base64 of a tensor file."""

    type: Literal[
        "text",
        "refusal",
        "token_ids",
        "prompt_embeds",
        "image_url",
        "image_embeds",
        "video_url",
        "video_embeds",
        "soft_prompt",
        "encoder",
        "latent",
        "kv_prefix",
        "input_audio",
        "audio_url",
        "audio_embeds",
    ]
    text: str | None
    token_ids: Ids | None
    data: Tensor | list[Any] | None
    name: str | None
    image_url: str | dict[str, Any] | None
    image_embeds: Tensor | dict[str, Any] | None
    video_url: str | dict[str, Any] | None
    video_embeds: Tensor | dict[str, Any] | None
    input_audio: InputAudio | None
    audio_url: str | dict[str, Any] | None
    audio_embeds: Tensor | dict[str, Any] | None
    uuid: str | None
    position_ids: PositionIds | None
    steps: StrictInt | None
    hook: str | None
    keys: Tensor | list[Any] | None
    values: Tensor | list[Any] | None


def _without_clients_own_keys(part: PartFields) -> Mapping[str, Any]:
    """Drops the unknown keys of a part that OpenAI defines, since clients add their own, and vLLM ignores those.

    Any other part, and any key that sizes a picture, is left for the engine to refuse.
    """
    if part.get("type") not in _OPENAI_PARTS:
        return part
    return {key: value for key, value in part.items() if key in _KEYS_WITH_MEANING}


PART_TYPES = get_args(PartFields.__annotations__["type"])
_OPENAI_PARTS = ("text", "refusal", "image_url", "input_audio")
_KEYS_WITH_MEANING = {*PartFields.__annotations__, "min_pixels", "max_pixels", "resized_height", "resized_width"}
_KEYS_WITH_MEANING |= {"refusal", "image_pil"}
_KEYS_WITH_MEANING -= {"hook", "keys", "values"}  # Clients may use such common words for their own ends.
Part = Annotated[PartFields, AfterValidator(_without_clients_own_keys)]


@with_config(extra="allow")
class Message(TypedDict):
    role: str
    content: NotRequired[str | Annotated[list[str | Part], Field(fail_fast=True)] | None]


# An error message may name these nested keys. Any other is a union's member, or a key that the client chose.
_NESTED_FIELDS = {
    *PartFields.__annotations__,
    *Message.__annotations__,
    "function",
    "name",
    "parameters",
    "json_schema",
    "layer",
    "rows",
    "positions",
    "scale",
    "mode",
    "start",
    "norm_match",
    "schema",
}


class RequestBody(BaseModel):
    """The fields that every route takes. A null means the same as leaving a field out."""

    model: str | None = None
    cache_salt: str | None = Field(None, description="Only requests with the same salt share cached pages and media.")
    mm_processor_kwargs: dict[str, Any] | None = None
    media_io_kwargs: dict[str, Any] | None = Field(None, description="Picks a video's frames: num_frames and fps.")

    generates_tokens: ClassVar[bool] = False
    is_form: ClassVar[bool] = False  # This is True if the fields come in a multipart form, and not as JSON.
    _ignored_fields: list[str] = PrivateAttr(default_factory=list)

    @classmethod
    def declared_fields(cls) -> set[str]:
        """Returns the names of this class's fields, as clients send them."""
        return {field.alias or name for name, field in cls.model_fields.items()}

    @classmethod
    @cache
    def field_rules(cls) -> FieldRules:
        return fields.rules_for_route(cls.declared_fields(), cls.generates_tokens)

    @classmethod
    def parse(cls, content: Any, service: Service, settings: Settings) -> Self:
        if not isinstance(content, dict):
            raise malformed_body("The body must be a JSON object.")
        content = fields.normalize(content, cls.declared_fields())
        try:
            body = cls.model_validate(content)
        except ValidationError as error:
            raise describe_validation_error(error) from None
        body._check_model(service, settings)
        body._ignored_fields = fields.check(content, cls.field_rules())
        for name in body._ignored_fields:
            warn_of_ignored(name)
        return body

    @property
    def ignored_fields(self) -> list[str]:
        return self._ignored_fields

    def note_ignored(self, *names: str) -> None:
        """Adds to the fields that the response's header names as ignored."""
        self._ignored_fields = fields.reported([*self._ignored_fields, *names])

    def response_headers(self) -> dict[str, str]:
        if not self._ignored_fields:
            return {}
        return {fields.IGNORED_HEADER: ", ".join(self._ignored_fields)}

    def prompt_extras(self, settings: Settings) -> dict[str, Any]:
        """Returns the fields that go into each of the request's prompts, beside its content."""
        if self.mm_processor_kwargs and not settings.trust_request_mm_kwargs:
            raise InputError("mm_processor_kwargs needs --trust-request-mm-kwargs.", "mm_processor_kwargs")
        return {
            "cache_salt": self.cache_salt,
            "mm_processor_kwargs": self.mm_processor_kwargs,
            "media_io_kwargs": self.media_io_kwargs,
        }

    def lora_request(self, settings: Settings) -> LoRARequest | None:
        """Returns the adapter that `model` names, if any. If the base model has the same name, the base model wins."""
        if self.model and self.model not in settings.served_model_name:
            return LoRARequest(self.model)
        return None

    def _check_model(self, service: Service, settings: Settings) -> None:
        known_names = (*settings.served_model_name, *service.adapters.paths)
        if self.model and self.model not in known_names:
            message = f"The model `{self.model[:200]}` does not exist; `{settings.served_model_name[0]}` does."
            raise ApiError(404, message, "model")


class EngineRequest(RequestBody):
    """The fields of every route that runs the model."""

    add_special_tokens: bool | None = Field(None, description="Default: for a text, and for a chat as its processor.")
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    request_id: str | None = Field(None, max_length=256)
    user: str | None = None
    priority: int = Field(
        0,
        ge=-(2**63),
        lt=2**63,
        description="Among an API key's requests, lower comes first. Needs --scheduling-policy priority.",
    )

    @abstractmethod
    def take_prompts(self, settings: Settings) -> list[Any]:
        """Moves the prompts out of the body, so that their encoded tensors are freed once they are decoded."""

    @abstractmethod
    def sampling_params(self, service: Service, settings: Settings) -> SamplingParams: ...

    def bytes_per_position(self, params: SamplingParams, vocab_size: int) -> int:
        """Estimates the memory for one prompt position, beside its row. Each sample and choice may repeat it."""
        if params.prompt_logprobs is None:
            return (params.n - 1) * _POSITION_BYTES
        top_count = vocab_size if params.prompt_logprobs == -1 else params.prompt_logprobs
        return params.n * LOGPROB_BYTES * (1 + top_count)

    def option_bytes(self) -> int:
        """Estimates the memory for the options that may be long lists."""
        return 0

    def tokenization(self) -> Tokenization:
        return Tokenization(self.add_special_tokens, self.truncate_prompt_tokens, self.truncation_side)


def describe_validation_error(error: ValidationError) -> ApiError:
    """Says which field is wrong and why, and quotes nothing that the client sent."""
    problems = error.errors(include_input=False)[:_MAX_PROBLEMS]
    # These are about the members of `Tensor` that only the server makes.
    problems = [problem for problem in problems if problem["type"] != "is_instance_of"]
    field = problems[0]["loc"][0]
    problems = [problem for problem in problems if problem["loc"][:1] == (field,)]

    # A union reports a problem for each of its members. The one that got deepest is likely the one that was meant.
    deepest = max((problem["loc"] for problem in problems), key=len)
    reasons = [problem["msg"] for problem in problems if len(problem["loc"]) == len(deepest)]
    distinct_reasons = dict.fromkeys(reasons)
    return malformed_body(f"{_field_path(deepest)}: {'; or '.join(distinct_reasons)}.", str(field))


def _field_path(location: tuple[int | str, ...]) -> str:
    """Writes pydantic's location as in `messages[0].content`."""
    path = str(location[0])
    for step in location[1:]:
        if isinstance(step, int):
            path += f"[{step}]"
        elif step in _NESTED_FIELDS:
            path += f".{step}"
    return path
