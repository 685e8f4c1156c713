"""The body of POST /v1/responses, and the chat that it stands for."""

from typing import Annotated, ClassVar, Literal

from pydantic import BaseModel, Field

from intarsia.server.routes.responses.tools import HOSTED_TOOLS, ToolSet
from intarsia.server.routes.translated.request import ONLY_IN_CHATS, Object, Objects, Tools, TranslatedRequest

_LOGPROBS = "message.output_text.logprobs"


class ReasoningOptions(BaseModel):
    effort: str | None = None
    summary: str | None = Field(None, description="No summary is made: the reasoning itself is returned.")


class TextOptions(BaseModel):
    format: Object | None = None
    verbosity: str | None = Field(default=None, description="It has no effect.")


class ResponseRequest(TranslatedRequest):
    """A request for a response may also have a chat's sampling fields, and its options for the template."""

    input: str | Objects = Field(description="Text, or items: messages, calls of tools and their outputs, reasoning.")
    instructions: str | None = Field(None, description="A system message, which later responses do not inherit.")
    previous_response_id: str | None = Field(None, max_length=256)
    store: bool = True
    stream: bool = False
    max_output_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_logprobs: int | None = None
    include: Annotated[list[str], Field(fail_fast=True, max_length=64)] = Field([])
    reasoning: ReasoningOptions | None = None
    text: TextOptions | None = None
    tools: Tools = Field([])
    tool_choice: Literal["none", "auto", "required"] | Object = "auto"
    parallel_tool_calls: bool = True
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]] = Field(
        {}, max_length=16
    )
    max_tool_calls: int | None = Field(None, description="Only of built-in tools, of which there are none.")
    stream_options: Object | None = None
    # These are labels, which do not change the result.
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None
    client_metadata: Object | None = None

    generates_tokens: ClassVar[bool] = True
    refused: ClassVar = {
        **ONLY_IN_CHATS,
        "background": (False,),
        "conversation": (),
        "prompt": (),
        "context_management": ([],),
        "messages": (),
    }
    own_names: ClassVar = {
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "max_completion_tokens": "max_output_tokens",
        "response_format": "text.format",
        "reasoning_effort": "reasoning.effort",
    }

    def take_items(self) -> list[Object]:
        """Moves the input out of the body, so that its encoded tensors are freed once they are decoded."""
        items, self.input = self.input, ""
        return [{"role": "user", "content": items}] if isinstance(items, str) else items

    def as_chat(self, messages: list[Object], tools: ToolSet, max_model_len: int) -> Object:
        """Returns a body for /v1/chat/completions, which checks whatever is passed on. It always streams."""
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        text = self.text or TextOptions()
        fields = tools.for_chat(self.tool_choice) | {
            "messages": system + messages,
            "stream": True,
            "max_completion_tokens": self.max_output_tokens,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "top_logprobs": self.top_logprobs,
            "reasoning_effort": self.reasoning.effort if self.reasoning else None,
            "response_format": _response_format(text.format),
            "parallel_tool_calls": self.parallel_tool_calls,
        }
        if _LOGPROBS in self.include or self.top_logprobs:
            fields["logprobs"] = True
        if self.truncation == "auto":  # This keeps the end, and leaves room for the output.
            room = min(self.max_output_tokens or max_model_len // 8, max_model_len // 2)
            fields["truncate_prompt_tokens"] = max_model_len - max(room, 1)
        if text.verbosity not in (None, "medium"):
            self.note_ignored("text.verbosity")
        self.note_ignored(*(f"tools.{tool['type']}" for tool in self.tools if tool.get("type") in HOSTED_TOOLS))
        return self._chat_with(fields)


def _response_format(given: Object | None) -> Object | None:
    if given is None or given.get("type") != "json_schema":
        return given
    return {"type": "json_schema", "json_schema": {name: value for name, value in given.items() if name != "type"}}
