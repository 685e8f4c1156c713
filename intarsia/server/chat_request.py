"""The body of POST /v1/chat/completions."""

from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    Field,
    field_validator,
)

from intarsia.server.protocol import MAX_PARTS, MAX_TOOLS, GenerationRequest, Message, RequestBody
from intarsia.server.settings import Settings
from intarsia.server.tools import FORMATS, Schemas, ToolFormat
from intarsia.serving.errors import InputError
from intarsia.serving.intake.chat import Conversation
from intarsia.serving.sampling_params import AnswerOrCalls, StructuredOutputsParams, as_structure
from intarsia.serving.service import Service
from intarsia.serving.tokenizer import Tokenizer


class Function(BaseModel):
    name: str = Field(pattern=r"^[A-Za-z0-9_.\-]+$", max_length=256)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(BaseModel):
    type: Literal["function"] = "function"
    function: Function


class ChatFields(RequestBody):
    messages: Annotated[list[Message], Field(fail_fast=True, max_length=MAX_PARTS)] = Field([])
    tools: Annotated[list[Tool], Field(fail_fast=True, max_length=MAX_TOOLS)] = Field([])
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    part_separator: str | None = Field(None, max_length=256, description='Between a message\'s parts; "" for nothing.')
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None

    def take_conversation(self, settings: Settings) -> Conversation:
        if self.chat_template and not settings.trust_request_chat_template:
            raise InputError("chat_template needs --trust-request-chat-template.", "chat_template")
        contents = (message.get("content") for message in self.messages)
        if (parts := sum(len(content) for content in contents if isinstance(content, list))) > MAX_PARTS:
            raise InputError(f"messages has {parts} parts; expected at most {MAX_PARTS}.", "messages")
        for message in self.messages:
            _spell_reasoning_both_ways(message)
        chat = Conversation(
            self.messages,
            self.chat_template,
            settings.chat_template_content_format,
            self.add_generation_prompt,
            self.continue_final_message,
            [tool.model_dump(exclude_none=True) for tool in self.tools],
            self._template_variables(),
            self.extras(settings),
            self.part_separator,
        )
        # All that `echo` repeats.
        self.messages = [last for last in self.messages[-1:] if isinstance(last.get("content"), str)]
        return chat

    def refuse_chat_fields(self) -> None:
        """For a request without messages, to which no template is applied."""
        for name in ("tools", "chat_template", "chat_template_kwargs", "reasoning_effort", "continue_final_message"):
            if getattr(self, name):
                raise InputError(f"{name} needs messages.", name)

    def _template_variables(self) -> dict[str, Any]:
        given = self.chat_template_kwargs or {}
        if self.reasoning_effort is None:
            return given
        # Many templates know only whether to think, and not how much.
        switch = {"enable_thinking": self.reasoning_effort != "none"}
        return switch | given | {"reasoning_effort": self.reasoning_effort}


def _spell_reasoning_both_ways(message: Any) -> None:
    """Templates read one name or the other."""
    if reasoning := message.get("reasoning") or message.get("reasoning_content"):
        message["reasoning"] = message["reasoning_content"] = reasoning


class ChatRequest(ChatFields, GenerationRequest):
    messages: Annotated[list[Message], Field(fail_fast=True, max_length=MAX_PARTS)]
    logprobs: bool = False
    top_logprobs: int = 0
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _no_allowed_tools(cls, value: Any) -> Any:
        if isinstance(value, dict) and value.get("type") == "allowed_tools":
            raise ValueError("allowed_tools is not supported; send only those tools")
        return value

    @property
    def may_call_tools(self) -> bool:
        return bool(self.tools) and self.tool_choice != "none"

    def take_prompts(self, settings: Settings) -> list[Any]:
        return [self.take_conversation(settings)]

    def own_sampling(self, service: Service, settings: Settings) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise InputError("top_logprobs needs logprobs to be true.", "top_logprobs")
        if not self.tools and self.tool_choice not in ("none", "auto"):
            raise InputError("tool_choice needs tools.", "tool_choice")
        own: dict[str, Any] = {"logprobs": self.top_logprobs if self.logprobs else None}
        return own | self._for_tools(service, settings) if self.may_call_tools else own

    def _for_tools(self, service: Service, settings: Settings) -> dict[str, Any]:
        if not (settings.tool_call_parser and service.tokenizer):
            raise InputError("Calling tools needs --tool-call-parser.", "tool_choice")
        form = FORMATS[settings.tool_call_parser]
        keeps_tags = {"skip_special_tokens": False} if form.opening else {}
        schemas = {tool.function.name: (tool.function.parameters, bool(tool.function.strict)) for tool in self.tools}
        if self.tool_choice == "auto":
            if not settings.enable_auto_tool_choice:
                raise InputError('The tool_choice "auto" needs --enable-auto-tool-choice.', "tool_choice")
            return keeps_tags | {"structured_outputs": self._auto_structure(form, schemas, service.tokenizer)}
        if isinstance(self.tool_choice, Tool):
            if (name := self.tool_choice.function.name) not in schemas:
                raise InputError("tool_choice names a function that is not among the tools.", "tool_choice")
            schemas = {name: schemas[name]}
        several = self.tool_choice == "required" and self.parallel_tool_calls
        return keeps_tags | {"structured_outputs": {"grammar": form.grammar(schemas, several, service.tokenizer)}}

    def _auto_structure(
        self, form: ToolFormat, schemas: Schemas, tokenizer: Tokenizer
    ) -> StructuredOutputsParams | None:
        """What binds the output when the model decides whether to call."""
        if asked := self.structure():
            answer = as_structure(asked)
            if answer.grammar:  # which can spell calls itself
                return answer
            return AnswerOrCalls(**vars(answer), calls=form.grammar(schemas, self.parallel_tool_calls, tokenizer))
        if not any(tool.function.strict for tool in self.tools):
            return None
        if grammar := form.grammar_among_text(schemas, tokenizer):
            return StructuredOutputsParams(grammar=grammar)
        self._ignored.append("tools.function.strict")
        return None
