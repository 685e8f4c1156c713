"""The schemas of the responses. They are only for the OpenAPI document: the writers build plain dicts."""

from typing import Any, Literal

from pydantic import BaseModel, Field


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
    attention: str | None = Field(None, description="With `return_attention`: the base64 of a .npy file.")
    hooks: dict[str, Any] | None = Field(None, description="Each hook's records, as the base64 of .npy files.")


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
    """A completion. With `stream`, server-sent events of this shape come, and then `[DONE]`."""

    id: str
    created: int
    model: str
    choices: list[TextChoice]
    usage: Usage


class ChatCompletion(Completion):
    """A chat's answer. With `stream`, server-sent events come with `delta` in place of `message`, and then `[DONE]`."""

    choices: list[ChatChoice]  # type: ignore[assignment]


class Status(BaseModel):
    status: Literal["ok"]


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


class Classification(BaseModel):
    index: int
    label: str
    probs: list[float]
    num_classes: int


class Classifications(BaseModel):
    model: str
    data: list[Classification]
    usage: Usage


class Score(BaseModel):
    index: int
    score: float


class Scores(BaseModel):
    model: str
    data: list[Score]
    usage: Usage


class RankedDocument(BaseModel):
    index: int
    relevance_score: float
    document: dict[Literal["text", "multi_modal"], Any] | None = None


class Ranking(BaseModel):
    model: str
    results: list[RankedDocument] = Field(description="The best comes first.")
    usage: Usage


class PooledArray(BaseModel):
    index: int
    data: list[float] | list[list[float]] | str


class PooledArrays(BaseModel):
    model: str
    data: list[PooledArray]
    usage: Usage


class Transcription(BaseModel):
    """A transcript. The response_format text gives the text alone, and only verbose_json has the last two fields."""

    text: str
    usage: dict[str, str | int]
    finish_reason: Literal["length"] | None = None  # This is set if max_completion_tokens has cut a stretch.
    duration: float | None = None
    language: str | None = None


class Updated(BaseModel):
    success: bool
    message: str


class ModelResponse(BaseModel):
    """A response. With `stream`, OpenAI's typed events come, of which the first and the last hold one of these."""

    id: str
    model: str
    status: Literal["in_progress", "completed", "incomplete", "cancelled", "failed"]
    output: list[dict[str, Any]] = Field(description="Items: reasoning, messages, and calls of the client's tools.")
    usage: dict[str, Any] | None
