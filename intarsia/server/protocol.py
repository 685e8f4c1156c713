"""The bodies of requests, and the prompts and sampling parameters that they ask for."""

import logging
from abc import abstractmethod
from dataclasses import fields
from typing import Annotated, Any, Literal, NotRequired, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    InstanceOf,
    StrictInt,
    ValidationError,
    field_validator,
    model_validator,
    with_config,
)
from pydantic.json_schema import SkipJsonSchema
from typing_extensions import TypedDict

from intarsia.server.errors import ApiError
from intarsia.server.settings import Settings
from intarsia.serving.chat import Conversation
from intarsia.serving.errors import InputError
from intarsia.serving.inputs import Tokenization
from intarsia.serving.sampling_params import RequestOutputKind, SamplingParams
from intarsia.serving.tensors import Base64

logger = logging.getLogger(__name__)

MAX_PROMPTS = 1024
MAX_CHOICES = 16384

# Fields that would change the result, with the values that ask for nothing.
_LACKING: dict[str, tuple[Any, ...]] = {
    "suffix": ("",),
    "structured_outputs": (),
    "response_format": ({"type": "text"},),
    "logits_processors": ([],),
    "priority": (0,),
}
_reported_fields: set[str] = set()

Ids = Annotated[list[StrictInt], Field(fail_fast=True)]
Tensor = str | SkipJsonSchema[InstanceOf[Base64]]
Texts = Annotated[list[str], Field(fail_fast=True)]


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


@with_config(extra="allow")
class Part(TypedDict, total=False):
    """Has the field that its type names; `prompt_embeds` has `data`. Tensors are the base64 of a tensor file."""

    type: Literal["text", "refusal", "token_ids", "prompt_embeds", "image_url", "image_embeds"]
    text: str | None
    token_ids: Ids | None
    data: Tensor | None
    image_url: str | dict[str, str | None] | None
    image_embeds: Tensor | dict[str, Any] | None
    uuid: str | None


@with_config(extra="allow")
class Message(TypedDict):
    role: str
    content: NotRequired[str | Annotated[list[str | Part], Field(fail_fast=True)] | None]


class GenerationRequest(BaseModel):
    """What completions and chat share. A null means the same as leaving the field out."""

    model_config = ConfigDict(extra="allow")

    model: str | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    cache_salt: str | None = None
    add_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None

    stream: bool = False
    stream_options: StreamOptions | None = None
    echo: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    request_id: str | None = Field(None, max_length=256)
    user: str | None = None
    use_beam_search: bool = False

    n: int = Field(1, le=MAX_CHOICES)
    best_of: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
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
    logit_bias: dict[str, float] | None = None
    allowed_token_ids: Ids | None = None
    bad_words: Texts | None = None

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, body: Any) -> Any:
        return {name: value for name, value in body.items() if value is not None} if isinstance(body, dict) else body

    @classmethod
    def parse(cls, content: Any) -> Self:
        try:
            body = cls.model_validate(content)
        except ValidationError as error:
            problems = error.errors(include_input=False)
            name = str(problems[0]["loc"][0]) if problems[0]["loc"] else None
            # A union reports each of its members, and names them in the path.
            reasons = dict.fromkeys(
                p["msg"]
                for p in problems[:8]
                if p["loc"][:1] == problems[0]["loc"][:1] and p["type"] != "is_instance_of"
            )
            raise ApiError(400, f"{name or 'The body'}: {'; or '.join(reasons)}.", name, "Bad Request") from None
        body._refuse_what_is_lacking()
        return body

    @abstractmethod
    def take_prompts(self, settings: Settings) -> list[Any]:
        """The payloads are handed over, so that they are freed once decoded."""

    @abstractmethod
    def own_sampling(self) -> dict[str, Any]:
        """The sampling parameters that this route spells in its own way."""

    def extras(self, settings: Settings) -> dict[str, Any]:
        if self.mm_processor_kwargs and not settings.trust_request_mm_kwargs:
            raise InputError("mm_processor_kwargs needs --trust-request-mm-kwargs.", "mm_processor_kwargs")
        return {"cache_salt": self.cache_salt, "mm_processor_kwargs": self.mm_processor_kwargs}

    def sampling_params(self, defaults: dict[str, Any]) -> SamplingParams:
        names = {field.name for field in fields(SamplingParams)}
        sent = vars(self) | self.own_sampling()
        given = {name: value for name, value in sent.items() if name in names and value is not None}
        given["output_kind"] = RequestOutputKind.DELTA if self.stream else RequestOutputKind.FINAL_ONLY
        given.setdefault("max_tokens", defaults.get("max_tokens"))
        return SamplingParams(**defaults | given)

    def tokenization(self) -> Tokenization:
        return Tokenization(self.add_special_tokens, self.truncate_prompt_tokens, self.truncation_side)

    def _refuse_what_is_lacking(self) -> None:
        if self.use_beam_search:
            raise ApiError(501, "use_beam_search is not supported.", "use_beam_search")
        if self.best_of not in (None, 1, self.n):
            raise InputError("best_of is not supported, unless it equals n.", "best_of")
        if self.stream_options and not self.stream:
            raise InputError("stream_options needs stream to be true.", "stream_options")
        for name, value in (self.model_extra or {}).items():
            if name in _LACKING and value not in _LACKING[name]:
                raise InputError(f"{name} is not supported.", name)
            if name not in _LACKING and name[:64] not in _reported_fields and len(_reported_fields) < 256:
                _reported_fields.add(name[:64])
                logger.warning("The request field %r is unknown, and is ignored.", name[:64])


class CompletionRequest(GenerationRequest):
    prompt: str | Ids | Texts | Annotated[list[Ids], Field(fail_fast=True)] | None = None
    prompt_embeds: Tensor | Annotated[list[Tensor], Field(fail_fast=True)] | None = None
    prompt_token_ids: Ids | None = None
    prompt_is_token_ids: Annotated[list[bool], Field(fail_fast=True)] | None = None
    prompt_parts: Annotated[list[Part], Field(fail_fast=True)] | None = None
    max_tokens: int = 16
    logprobs: int | None = None

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_off(cls, value: Any) -> Any:
        return None if value is False else value

    @property
    def echoes_only(self) -> bool:
        return self.echo and self.max_tokens == 0

    def take_prompts(self, settings: Settings) -> list[Any]:
        """Rows come first, as in vLLM."""
        embeds = [self.prompt_embeds] if isinstance(self.prompt_embeds, str | Base64) else self.prompt_embeds or []
        prompts: list[dict[str, Any]] = [{"prompt_embeds": payload} for payload in embeds]
        if self.prompt_token_ids is not None or self.prompt_is_token_ids is not None:
            if len(prompts) != 1:
                raise InputError(
                    "prompt_token_ids and prompt_is_token_ids go with one prompt_embeds; ids alone go in prompt.",
                    "prompt_token_ids",
                )
            prompts[0] |= {
                "prompt_token_ids": self.prompt_token_ids,
                "prompt_is_token_ids": self.prompt_is_token_ids,
            }
        if self.prompt in ("", [""]) and (prompts or self.prompt_parts is not None):
            self.prompt = None
        if self.prompt_parts is not None:
            if prompts or self.prompt:
                raise InputError("prompt_parts cannot be sent with prompt or prompt_embeds.", "prompt_parts")
            prompts = [{"prompt_parts": self.prompt_parts}]
        if self.prompt or self.prompt == "":
            is_single = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
            for one in [self.prompt] if is_single else self.prompt:
                prompts.append({"prompt" if isinstance(one, str) else "prompt_token_ids": one})
        self.prompt_embeds = self.prompt_parts = None

        if not prompts:
            raise InputError("One of prompt, prompt_embeds and prompt_parts must be given.", "prompt")
        if len(prompts) > MAX_PROMPTS:
            field = "prompt_embeds" if embeds else "prompt"
            raise InputError(f"{field} holds {len(prompts)} prompts; expected at most {MAX_PROMPTS}.", field)
        if len(prompts) * self.n > MAX_CHOICES:
            raise InputError(f"n asks for {len(prompts) * self.n} choices; expected at most {MAX_CHOICES}.", "n")
        return [prompt | self.extras(settings) for prompt in prompts]

    def own_sampling(self) -> dict[str, Any]:
        scores_prompt = self.echo and self.prompt_logprobs is None
        return {
            "prompt_logprobs": self.logprobs if scores_prompt else self.prompt_logprobs,
            "max_tokens": 1 if self.echoes_only else self.max_tokens,  # that one is left out of the response
        }


class ChatRequest(GenerationRequest):
    messages: Annotated[list[Message], Field(fail_fast=True)]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    add_special_tokens: bool = False
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def take_prompts(self, settings: Settings) -> list[Any]:
        if self.chat_template and not settings.trust_request_chat_template:
            raise InputError("chat_template needs --trust-request-chat-template.", "chat_template")
        chat = Conversation(
            self.messages,
            self.chat_template,
            settings.chat_template_content_format,
            self.add_generation_prompt,
            self.continue_final_message,
            None,
            self.chat_template_kwargs,
            self.extras(settings),
        )
        # All that `echo` repeats.
        self.messages = [last for last in self.messages[-1:] if isinstance(last.get("content"), str)]
        return [chat]

    def own_sampling(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise InputError("top_logprobs needs logprobs to be true.", "top_logprobs")
        most = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        return {"logprobs": self.top_logprobs if self.logprobs else None, "max_tokens": most}
