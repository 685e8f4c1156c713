"""The OpenAPI document. Routes read their own bodies, so FastAPI cannot work these schemas out."""

from typing import Any, Literal

from fastapi import FastAPI
from pydantic import BaseModel, Field
from pydantic.json_schema import models_json_schema

_ERRORS = {
    400: "The request is at fault; `param` names the field.",
    404: "No such model.",
    413: "The request is too large ever to be served.",
    429: "Too much is waiting. Try again later.",
    503: "The engine has stopped.",
}


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: int


class Error(BaseModel):
    error: ErrorDetail


class Usage(BaseModel):
    prompt_tokens: int = Field(description="Tokens and rows.")
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[Literal["cached_tokens"], int] | None


class Choice(BaseModel):
    index: int
    finish_reason: Literal["stop", "length", "tool_calls", "abort"]
    stop_reason: int | str | None = Field(description="The stop string or stop token id that ended it.")
    logprobs: dict[str, Any] | None
    token_ids: list[int] | None = Field(description="With `return_token_ids`.")
    hidden_states: str | None = Field(None, description="With `return_hidden_states`: the base64 of a .npy file.")


class TextChoice(Choice):
    text: str


class AssistantMessage(BaseModel):
    role: Literal["assistant"]
    content: str | None
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] = []


class ChatChoice(Choice):
    message: AssistantMessage


class Completion(BaseModel):
    """With `stream`, server-sent events of this shape, and then `[DONE]`."""

    id: str
    created: int
    model: str
    choices: list[TextChoice]
    usage: Usage


class ChatCompletion(Completion):
    """With `stream`, server-sent events with `delta` in place of `message`, and then `[DONE]`."""

    choices: list[ChatChoice]  # type: ignore[assignment]


class Tokens(BaseModel):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Text(BaseModel):
    prompt: str


class Embeds(BaseModel):
    embeds: str = Field(description="The base64 of a .npy file of shape (T, hidden).")


class Embedding(BaseModel):
    index: int
    embedding: list[float] | str


class Embeddings(BaseModel):
    model: str
    data: list[Embedding]
    usage: Usage


class Document:
    def __init__(self, app: FastAPI) -> None:
        self._bodies: list[type[BaseModel]] = []
        usual = app.openapi

        def with_bodies() -> dict[str, Any]:
            wanted: Any = [(body, "validation") for body in self._bodies]
            document, (_, schemas) = usual(), models_json_schema(wanted, ref_template="#/components/schemas/{model}")
            document["components"]["schemas"] |= schemas["$defs"]
            return document

        app.openapi = with_bodies  # type: ignore[method-assign]

    def route(self, body: type[BaseModel], answer: type[BaseModel], example: dict[str, Any]) -> dict[str, Any]:
        """Keyword arguments for `app.post`."""
        self._bodies.append(body)
        content = {"schema": {"$ref": f"#/components/schemas/{body.__name__}"}, "example": example}
        responses: dict[int, Any] = {
            status: {"model": Error, "description": about} for status, about in _ERRORS.items()
        }
        responses[200] = {
            "model": answer,
            "content": {"text/event-stream": {}} if "stream" in body.model_fields else {},
        }
        return {
            "responses": responses,
            "openapi_extra": {"requestBody": {"required": True, "content": {"application/json": content}}},
        }
