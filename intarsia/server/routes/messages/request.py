"""The bodies of POST /v1/messages and of its count of tokens, and the chat that they stand for."""

from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from intarsia.server.http.errors import ThreadNotFoundError
from intarsia.server.protocol.base import Texts
from intarsia.server.routes.messages.blocks import chat_messages, system_messages
from intarsia.server.routes.messages.tools import OfferedTools
from intarsia.server.routes.tokenize import TokenizeRequest, TokenRequest
from intarsia.server.routes.translated.request import ONLY_IN_CHATS, Object, Objects, Tools, TranslatedRequest
from intarsia.server.settings import Settings
from intarsia.serving.inputs.caller import Caller
from intarsia.serving.service import Service
from intarsia.serving.types.errors import InputError

_KEEP_ALL_THINKING = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}  # Claude Code sends this.


class ToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def for_chat(self) -> str | Object:
        if self.type != "tool":
            return {"any": "required"}.get(self.type, self.type)
        if self.name is None:
            raise InputError("tool_choice is of the type tool, and so needs a name.", "tool_choice")
        return {"type": "function", "function": {"name": self.name}}


class Thinking(BaseModel):
    type: Literal["enabled", "disabled", "adaptive"]
    budget_tokens: int | None = None


class OutputFormat(BaseModel):
    type: Literal["json_schema"]
    schema_: Object = Field(alias="schema")


class OutputConfig(BaseModel):
    model_config = ConfigDict(extra="allow")

    effort: str | None = None
    format: OutputFormat | None = None


class MessageFields(TranslatedRequest):
    """The fields that make the prompt. A chat's options for the template work too."""

    messages: Objects = Field(min_length=1, description="Their blocks may also be the parts of a chat, such as rows.")
    system: str | Objects = ""
    tools: Tools = Field([])
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking = Thinking(type="adaptive")
    output_config: OutputConfig = OutputConfig()
    chat_template_kwargs: Object = Field({})
    cache_control: Object | None = Field(None, description="It has no effect, since every prefix is cached.")

    refused: ClassVar = {
        **ONLY_IN_CHATS,
        "max_completion_tokens": (),  # In a chat, it would override max_tokens.
        "logprobs": (False,),
        "logprob_token_ids": (),
        "compaction": (),
        "container": (),
        "thread": ({"type": "create"},),  # The first message of a thread is a whole conversation.
        "mcp_servers": ([],),
        "output_format": (),
        "context_management": ({}, {"edits": []}, _KEEP_ALL_THINKING),
    }
    own_names: ClassVar = {
        "messages": "messages",
        "stop": "stop_sequences",
        "response_format": "output_config.format",
        "reasoning_effort": "output_config.effort",
        "thinking_token_budget": "thinking.budget_tokens",
    }

    @classmethod
    def read(cls, content: Any) -> Self:
        match content:
            case {"thread": {"type": "continue"}}:
                raise ThreadNotFoundError
        return super().read(content)

    def _take_prompt_fields(self) -> Object:
        """Moves the messages out of the body, so that their encoded tensors are freed once they are decoded."""
        if any(message.get("output_config") for message in self.messages):
            self.note_ignored("messages.output_config")
        if any(tool.get("input_examples") for tool in self.tools):
            self.note_ignored("tools.input_examples")
        tools = OfferedTools(self.tools)
        messages = [*system_messages(self.system), *chat_messages(self.messages, tools)]
        if self.tool_choice.name:
            tools.show(self.tool_choice.name)
        self.system, self.messages = "", []
        fields: Object = {
            "messages": messages,
            "tools": tools.for_chat(),
            "reasoning_effort": self.output_config.effort,
            "chat_template_kwargs": self.chat_template_kwargs,
        }
        if self.thinking.type == "disabled":
            fields["reasoning_effort"] = "none"
        if self.thinking.type == "enabled":
            fields["chat_template_kwargs"] = {"enable_thinking": True} | self.chat_template_kwargs
        # As at Anthropic, the model goes on with an answer that the client has begun.
        if messages and messages[-1]["role"] == "assistant" and not messages[-1]["tool_calls"]:
            fields |= {"continue_final_message": True, "add_generation_prompt": False}
        return fields


class MessageRequest(MessageFields):
    """A request for a message may also have a chat's sampling fields."""

    max_tokens: int = Field(ge=1, description="It is cut to the context's length.")
    stream: bool = False
    stop_sequences: Texts | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None

    generates_tokens: ClassVar[bool] = True

    def as_chat(self, service: Service) -> Object:
        """Returns a body for /v1/chat/completions, which checks whatever is passed on. It always streams."""
        fields = self._take_prompt_fields() | {
            "stream": True,
            "max_tokens": min(self.max_tokens, service.limits.max_model_len),
            "stop": self.stop_sequences,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "top_k": self.top_k,
            "tool_choice": self.tool_choice.for_chat(),
        }
        if self.tool_choice.disable_parallel_tool_use:
            fields["parallel_tool_calls"] = False
        if output_format := self.output_config.format:
            fields["response_format"] = {"type": "json_schema", "json_schema": {"schema": output_format.schema_}}
        # Agents ask every model to think, so one that cannot is no reason to refuse them.
        if self.thinking.type == "enabled" and service.thinking is None:
            self.note_ignored("thinking.budget_tokens")
        elif self.thinking.type == "enabled":
            fields["thinking_token_budget"] = self.thinking.budget_tokens
        self.note_ignored(*(f"output_config.{name}" for name in self.output_config.model_extra or ()))
        return self._chat_with(fields)


class CountRequest(MessageFields, TokenRequest):
    """A request to count a prompt's tokens and rows, which may be more than the context holds."""

    @classmethod
    def parse(cls, content: Any, service: Service, settings: Settings) -> Self:
        return cls.read(content)

    def respond(self, service: Service, settings: Settings, caller: Caller) -> Object:
        chat = self._chat_with(self._take_prompt_fields())
        chat.pop("stop_sequences", None)  # A client may send the body of a message as it is.
        with self.in_own_names():
            body = TokenizeRequest.parse(chat, service, settings)
            self.note_ignored(*body.ignored_fields)
            return {"input_tokens": body.respond(service, settings, caller)["count"]}
