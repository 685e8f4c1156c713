"""The body and the response of POST /inference/v1/generate, which takes and gives token ids."""

import dataclasses
from typing import Any, Self

from pydantic import BaseModel, Field

from intarsia.server.http.errors import malformed_body
from intarsia.server.protocol.base import Ids
from intarsia.server.protocol.completion_request import PromptFields
from intarsia.server.protocol.generation_request import GenerationRequest
from intarsia.server.protocol.schemas import Choice, Usage
from intarsia.server.routes.reply import Reply
from intarsia.server.routes.writers import ChoiceWriter, clamp_logprob
from intarsia.server.settings import Settings
from intarsia.serving.inputs.params.generation_defaults import GenerationDefaults
from intarsia.serving.service import Service
from intarsia.serving.types.errors import InputError
from intarsia.serving.types.lazy_list import LazyList
from intarsia.serving.types.outputs import CompletionOutput, Logprob, RequestOutput
from intarsia.serving.types.sampling_params import SamplingParams

# These say how vLLM's engine is to deliver a result, which `stream` and the route decide here.
_OF_DELIVERY = ("output_kind", "detokenize", "skip_clone", "flat_logprobs")
_SAMPLING_FIELDS = {field.name for field in dataclasses.fields(SamplingParams)}


class GenerateRequest(PromptFields, GenerationRequest):
    """The prompt is `token_ids`, or else one prompt of rows or parts, as in a completion."""

    token_ids: Ids | None = None
    nested_params: dict[str, Any] | None = Field(
        None, alias="sampling_params", description="The fields of SamplingParams. They may also stand at the top."
    )
    logprobs: int | None = None

    @classmethod
    def parse(cls, content: Any, service: Service, settings: Settings) -> Self:
        return super().parse(_flattened(content) if isinstance(content, dict) else content, service, settings)

    def take_prompts(self, settings: Settings) -> list[Any]:
        if self.echo:
            raise InputError("echo is not supported on this route; use return_token_ids or prompt_logprobs.", "echo")
        if self.token_ids:
            if self.prompt or self.prompt_embeds or self.prompt_parts:
                raise InputError("token_ids is the whole prompt. To mix ids and rows, send prompt_parts.", "token_ids")
            self.prompt = self.token_ids
        prompts = self.take_plain_prompts(settings, "token_ids")
        if len(prompts) > 1:
            raise InputError(f"This route takes one prompt, got {len(prompts)}.", "token_ids")
        return prompts

    def sampling_defaults(self, service: Service) -> GenerationDefaults:
        """Drops those of the generation config, since a top_k that a trainer does not know makes it off-policy."""
        return dataclasses.replace(service.defaults, sampling={}, is_greedy=False)

    def sampling_overrides(self, service: Service, settings: Settings) -> dict[str, Any]:
        return {} if self.stop else {"detokenize": False}


def _flattened(content: dict[str, Any]) -> dict[str, Any]:
    """Moves the fields of `sampling_params` to the top, where every other route has them."""
    for name in ("features", "content_parts"):
        if content.get(name):
            raise InputError(f"{name} is not supported. Send media and rows between the ids, in prompt_parts.", name)
    flat = {name: value for name, value in content.items() if name not in ("features", "content_parts")}
    params = flat.pop("sampling_params", None)
    if not isinstance(params, dict | None):
        raise malformed_body("sampling_params must be a JSON object.", "sampling_params")
    for name, value in (params or {}).items():
        if value is None or name in _OF_DELIVERY:
            continue
        if name not in _SAMPLING_FIELDS and name in GenerateRequest.declared_fields():
            raise InputError(f"{name} belongs beside sampling_params, and not in it.", "sampling_params")
        if flat.get(name) not in (None, value):
            raise InputError(
                "A field stands both in sampling_params and beside it, with two values.", "sampling_params"
            )
        flat[name] = value
    return flat


class GenerateResponse(BaseModel):
    """With `stream`, server-sent events of this shape come, and then `[DONE]`."""

    request_id: str
    model: str
    created: int
    choices: list[Choice]
    prompt_logprobs: list[dict[str, Any] | None] | None
    prompt_token_ids: list[int] | None = Field(description="With `return_token_ids`. A row has the id 0.")
    usage: Usage


class GenerateWriter(ChoiceWriter[GenerateRequest]):
    body_type = GenerateRequest
    id_prefix = "generate-tokens"
    response_object = chunk_object = "generate"
    _echo_text = ""

    def write(self, output: RequestOutput, completion: CompletionOutput) -> dict[str, Any]:
        is_first = completion.index not in self.started
        choice = self._choice_fields(completion) | {"token_ids": completion.token_ids, "logprobs": None}
        if completion.logprobs is not None:
            choice["logprobs"] = {"content": LazyList(self._token_entry, completion.token_ids, completion.logprobs)}
        self._mark_written(completion)
        return {"choices": [choice]} | self._prompt_fields(output, is_first)

    def _token_entry(self, token: int, logprobs: dict[int, Logprob]) -> dict[str, Any]:
        ranked = sorted(logprobs.items(), key=lambda item: -item[1].logprob)
        if self._body.logprobs != -1 and not self._body.logprob_token_ids:
            ranked = ranked[: self._body.logprobs]
        return _entry(token, logprobs[token]) | {"top_logprobs": [_entry(*item) for item in ranked]}


def _entry(token: int, logprob: Logprob) -> dict[str, Any]:
    """Names the token in both of vLLM's ways, since some trainers demand the one and some the other."""
    return {"token": f"token_id:{token}", "token_id": token, "logprob": clamp_logprob(logprob), "rank": logprob.rank}


class GenerateReply(Reply):
    def __init__(self, content: Any, *rest: Any) -> None:
        super().__init__(content, GenerateWriter, *rest)
        self._envelope["request_id"] = self.body.request_id or self._request_id
