"""The body of POST /v1/responses, and the chat that it stands for."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from intarsia.server.http.errors import malformed_body
from intarsia.server.protocol.base import MAX_PARTS, MAX_TOOLS, RequestBody, describe_validation_error
from intarsia.serving.types.errors import InputError

Object = dict[str, Any]
Objects = Annotated[list[Object], Field(fail_fast=True, max_length=MAX_PARTS)]

_LOGPROBS = "message.output_text.logprobs"
# These would change the result. Each maps to the values that ask for nothing.
_REFUSED: dict[str, tuple[Any, ...]] = {
    "background": (False,),
    "conversation": (),
    "prompt": (),
    "context_management": ([],),
    "messages": (),
    "n": (1,),
    "num_return_sequences": (1,),
    "echo": (False,),
    "return_token_ids": (False,),
    "prompt_logprobs": (),
    "return_hidden_states": (),
    "return_attention": (),
}


class ReasoningOptions(BaseModel):
    effort: str | None = None
    summary: str | None = Field(None, description="No summary is made: the reasoning itself is returned.")


class TextOptions(BaseModel):
    format: Object | None = None
    verbosity: str | None = None


class ResponseRequest(RequestBody):
    """A request for a response may also have a chat's sampling fields, and its options for the template."""

    model_config = ConfigDict(extra="allow")

    input: str | Objects = Field(description="Text, or items: messages, function calls and their outputs, reasoning.")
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
    tools: Annotated[list[Object], Field(fail_fast=True, max_length=MAX_TOOLS)] = Field([])
    tool_choice: Literal["none", "auto", "required"] | Object = "auto"
    parallel_tool_calls: bool = True
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]] = Field(
        {}, max_length=16
    )
    max_tool_calls: int | None = Field(None, description="Only of built-in tools, of which there are none.")
    stream_options: Object | None = None

    generates_tokens: ClassVar[bool] = True

    @classmethod
    def read(cls, content: Any) -> "ResponseRequest":
        if not isinstance(content, dict):
            raise malformed_body("The body must be a JSON object.")
        content = {name: value for name, value in content.items() if value is not None}
        for name, neutral_values in _REFUSED.items():
            if name in content and content.pop(name) not in neutral_values:
                raise InputError(f"{name} is not supported on this route.", name)
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            raise describe_validation_error(error) from None

    def take_messages(self) -> list[Object]:
        """Moves the input out of the body, so that its encoded tensors are freed once they are decoded."""
        items, self.input = self.input, ""
        return [{"role": "user", "content": items}] if isinstance(items, str) else messages_of(items)

    def as_chat(self, messages: list[Object], max_model_len: int) -> Object:
        """Returns a body for /v1/chat/completions, which checks whatever is passed on. It always streams."""
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        text = self.text or TextOptions()
        tools = [_function(tool, f"tools[{index}]") for index, tool in enumerate(self.tools)]
        tool_choice: str | Object = self.tool_choice
        if not isinstance(tool_choice, str):
            tool_choice = _function(tool_choice, "tool_choice")
        own = {
            "model": self.model,
            "cache_salt": self.cache_salt,
            "mm_processor_kwargs": self.mm_processor_kwargs,
            "media_io_kwargs": self.media_io_kwargs,
            "messages": system + messages,
            "stream": True,
            "max_completion_tokens": self.max_output_tokens,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "logprobs": _LOGPROBS in self.include or bool(self.top_logprobs),
            "top_logprobs": self.top_logprobs,
            "reasoning_effort": self.reasoning.effort if self.reasoning else None,
            "response_format": _response_format(text.format),
            "verbosity": text.verbosity,
            "tools": tools,
            "tool_choice": tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
        }
        if self.truncation == "auto":  # This keeps the end, and leaves room for the output.
            room = min(self.max_output_tokens or max_model_len // 8, max_model_len // 2)
            own["truncate_prompt_tokens"] = max_model_len - max(room, 1)
        passed_on = self.model_extra or {}
        chat = passed_on | {name: value for name, value in own.items() if value is not None}
        passed_on.clear()
        return chat


def messages_of(items: list[Object]) -> list[Object]:
    """Turns items into a chat's messages. The reasoning, text and calls of one turn make one message."""
    messages: list[Object] = []

    def assistant(lacking: str) -> Object:
        if not messages or messages[-1]["role"] != "assistant" or messages[-1].get(lacking):
            messages.append({"role": "assistant"})
        return messages[-1]

    for index, item in enumerate(items):
        field = f"input[{index}]"
        match item.get("type") or "message":
            case "message" if item.get("role") == "assistant":
                assistant(lacking="content")["content"] = _content(item.get("content"), f"{field}.content")
            case "message":
                role = _text(item, "role", field)
                messages.append({"role": role, "content": _content(item.get("content"), f"{field}.content")})
            case "reasoning":
                texts = _objects(item.get("content") or item.get("summary") or [], f"{field}.content")
                turn = assistant(lacking="content")
                pieces = [turn.get("reasoning"), "".join(_text(one, "text", field) for one in texts)]
                turn["reasoning"] = "\n".join(filter(None, pieces))
            case "function_call":
                function = {"name": _text(item, "name", field), "arguments": _text(item, "arguments", field)}
                call = {"id": _text(item, "call_id", field), "type": "function", "function": function}
                assistant(lacking="").setdefault("tool_calls", []).append(call)
            case "function_call_output":
                content = _content(item.get("output"), f"{field}.output")
                messages.append({"role": "tool", "tool_call_id": _text(item, "call_id", field), "content": content})
            case _:
                kinds = "message, reasoning, function_call or function_call_output"
                raise InputError(f"{field} must be of the type {kinds}.", field)
    return messages


def _content(given: Any, field: str) -> str | list[Object]:
    if isinstance(given, str):
        return given
    return [_part(part, f"{field}[{index}]") for index, part in enumerate(_objects(given, field))]


def _part(part: Object, field: str) -> Object:
    """Returns the part in a chat's form. Audio and our own parts have that form already."""
    match part.get("type"):
        case "input_text" | "output_text":
            return {"type": "text", "text": _text(part, "text", field)}
        case "input_image" if not part.get("file_id"):
            return {"type": "image_url", "image_url": part.get("image_url"), "uuid": part.get("uuid")}
        case "input_image" | "input_file":
            raise InputError(f"{field} is a file, which is not supported; send an image_url or its text.", field)
    return part


def _function(tool: Object, field: str) -> Object:
    if tool.get("type") != "function":
        raise InputError(f"{field} must be of the type function. There are no built-in or custom tools.", field)
    return {"type": "function", "function": {name: value for name, value in tool.items() if name != "type"}}


def _response_format(given: Object | None) -> Object | None:
    if given is None or given.get("type") != "json_schema":
        return given
    return {"type": "json_schema", "json_schema": {name: value for name, value in given.items() if name != "type"}}


def _objects(given: Any, field: str) -> list[Object]:
    if not isinstance(given, list) or not all(isinstance(item, dict) for item in given):
        raise InputError(f"{field} must be text or a list of parts.", field)
    return given


def _text(item: Object, key: str, field: str) -> str:
    if not isinstance(item.get(key), str):
        raise InputError(f"{field} needs {key}, as text.", field)
    return item[key]
