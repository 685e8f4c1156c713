"""The schemas of the Messages API's responses. They are only for the OpenAPI document."""

from typing import Any, Literal

from pydantic import BaseModel, Field


class MessageErrorDetail(BaseModel):
    type: str
    message: str


class MessageError(BaseModel):
    type: Literal["error"]
    error: MessageErrorDetail


class MessageUsage(BaseModel):
    input_tokens: int = Field(description="Tokens and rows, without those that were read from the cache.")
    cache_read_input_tokens: int
    output_tokens: int


class ModelMessage(BaseModel):
    """A message. With `stream`, Anthropic's named events come, from `message_start` to `message_stop`."""

    id: str
    model: str
    content: list[dict[str, Any]] = Field(description="Blocks of the types thinking, text and tool_use.")
    stop_reason: Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"]
    stop_sequence: str | None
    usage: MessageUsage


class TokenCount(BaseModel):
    input_tokens: int
