"""The body of POST /v1/chat/completions."""

from functools import cached_property, partial
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, field_validator

from intarsia.server.protocol.base import MAX_PARTS, MAX_TOOLS, Message, RequestBody
from intarsia.server.protocol.generation_request import GenerationRequest
from intarsia.server.settings import Settings
from intarsia.server.tool_parsers.chat_calls import calls_as_text
from intarsia.server.tool_parsers.formats import TOOL_FORMATS
from intarsia.server.tool_parsers.grammars.calls import calls_only_grammar, text_and_calls_grammar
from intarsia.server.tool_parsers.schemas import FunctionSchema, FunctionSchemas
from intarsia.server.tool_parsers.tool_format import ToolFormat
from intarsia.serving.inputs.chat.conversation import Conversation
from intarsia.serving.reasoning.harmony import Harmony
from intarsia.serving.service import Service
from intarsia.serving.tokenizer.tokenizer import Tokenizer
from intarsia.serving.types.errors import InputError
from intarsia.serving.types.sampling_params import AnswerOrCalls, StructuredOutputsParams, as_structure


class Function(BaseModel):
    name: str = Field(pattern=r"^[A-Za-z0-9_.\-]+$", max_length=256)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(BaseModel):
    type: Literal["function"] = "function"
    function: Function


class ChatFields(RequestBody):
    """The fields of every route that takes messages."""

    messages: Annotated[list[Message], Field(fail_fast=True, max_length=MAX_PARTS)] = Field([])
    tools: Annotated[list[Tool], Field(fail_fast=True, max_length=MAX_TOOLS)] = Field([])
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    part_separator: str | None = Field(None, max_length=256, description='Between a message\'s parts; "" for nothing.')
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None

    def take_conversation(self, settings: Settings) -> Conversation:
        """Moves the messages out of the body, so that their encoded tensors are freed once they are decoded."""
        if self.chat_template and not settings.trust_request_chat_template:
            raise InputError("chat_template needs --trust-request-chat-template.", "chat_template")
        self._check_part_count()
        write_calls = None
        if settings.tool_call_parser:
            write_calls = partial(calls_as_text, TOOL_FORMATS[settings.tool_call_parser].syntax)
        self.chat_template_kwargs = (settings.default_chat_template_kwargs or {}) | self._template_kwargs()
        conversation = Conversation(
            messages=self.messages,
            chat_template=self.chat_template,
            chat_template_content_format=settings.chat_template_content_format,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            tools=[tool.model_dump(exclude_none=True) for tool in self.tools],
            chat_template_kwargs=self.chat_template_kwargs,
            extras=self.prompt_extras(settings),
            part_separator=self.part_separator,
            write_calls=write_calls,
        )
        # Keep only what `echo` may repeat: the last message's text.
        self.messages = [{"role": last["role"], "content": self._text_of(last)} for last in self.messages[-1:]]
        return conversation

    def refuse_chat_fields(self) -> None:
        """Refuses the template's fields, which would have no effect in a request without messages."""
        for name in ("tools", "chat_template", "chat_template_kwargs", "reasoning_effort", "continue_final_message"):
            if getattr(self, name):
                raise InputError(f"{name} needs messages.", name)

    def _text_of(self, message: Message) -> str:
        content = message.get("content") or ""
        if isinstance(content, str):
            return content
        texts = [part if isinstance(part, str) else part.get("text") for part in content]
        separator = "\n" if self.part_separator is None else self.part_separator
        return separator.join(filter(None, texts))

    def _check_part_count(self) -> None:
        count = 0
        for message in self.messages:
            for listed in (message.get("content"), message.get("tool_calls")):
                if isinstance(listed, list):
                    count += len(listed)
        if count > MAX_PARTS:
            raise InputError(f"messages has {count} parts and calls; expected at most {MAX_PARTS}.", "messages")

    def _template_kwargs(self) -> dict[str, Any]:
        kwargs = self.chat_template_kwargs or {}
        if self.reasoning_effort is None:
            return kwargs
        # Many templates know only whether to think, and not how much.
        defaults = {"enable_thinking": self.reasoning_effort != "none"}
        return defaults | kwargs | {"reasoning_effort": self.reasoning_effort}


class ChatRequest(ChatFields, GenerationRequest):
    messages: Annotated[list[Message], Field(fail_fast=True, max_length=MAX_PARTS)]
    logprobs: bool = False
    top_logprobs: int = 0
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _refuse_allowed_tools(cls, value: Any) -> Any:
        if isinstance(value, dict) and value.get("type") == "allowed_tools":
            raise ValueError("allowed_tools is not supported; send only those tools")
        return value

    @property
    def may_call_tools(self) -> bool:
        return bool(self.tools) and self.tool_choice != "none"

    @cached_property
    def function_schemas(self) -> FunctionSchemas:
        functions = [tool.function for tool in self.tools]
        return {function.name: FunctionSchema(function.parameters, bool(function.strict)) for function in functions}

    @property
    def demands_content(self) -> bool:
        """Returns True if the variables for Nemotron's template ask for an answer, even after nothing but reasoning."""
        kwargs = self._template_kwargs()
        return kwargs.get("force_nonempty_content") is True or kwargs.get("enable_thinking") is False

    def take_prompts(self, settings: Settings) -> list[Any]:
        return [self.take_conversation(settings)]

    def sampling_overrides(self, service: Service, settings: Settings) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise InputError("top_logprobs needs logprobs to be true.", "top_logprobs")
        if not self.tools and self.tool_choice not in ("none", "auto"):
            raise InputError("tool_choice needs tools.", "tool_choice")
        overrides: dict[str, Any] = {"logprobs": self.top_logprobs if self.logprobs else None}
        if self.may_call_tools:
            overrides |= self._tool_overrides(service, settings)
        return overrides

    def _tool_overrides(self, service: Service, settings: Settings) -> dict[str, Any]:
        if not (settings.tool_call_parser and service.tokenizer):
            raise InputError("Calling tools needs --tool-call-parser.", "tool_choice")
        if self.tool_choice == "auto" and not settings.enable_auto_tool_choice:
            raise InputError('The tool_choice "auto" needs --enable-auto-tool-choice.', "tool_choice")
        if settings.tool_call_parser == "openai" and not isinstance(service.thinking, Harmony):
            raise InputError("--tool-call-parser openai needs --reasoning-parser openai_gptoss.", "tool_choice")
        tool_format = TOOL_FORMATS[settings.tool_call_parser]
        schemas = self._callable_functions()

        overrides: dict[str, Any] = {}
        if tool_format.start_tag and tool_format.streams_arguments:
            overrides["skip_special_tokens"] = False  # The tags may be special tokens, and the parser needs them.
        if self.tool_choice == "auto":
            overrides["structured_outputs"] = self._auto_structured_outputs(tool_format, schemas, service.tokenizer)
        else:
            allow_parallel = self.tool_choice == "required" and self.parallel_tool_calls
            grammar = calls_only_grammar(tool_format, schemas, allow_parallel, service.tokenizer)
            overrides["structured_outputs"] = {"grammar": grammar}
        return overrides

    def _callable_functions(self) -> FunctionSchemas:
        """Returns all the tools, or only the one that `tool_choice` names."""
        schemas = self.function_schemas
        if not isinstance(self.tool_choice, Tool):
            return schemas
        name = self.tool_choice.function.name
        if name not in schemas:
            raise InputError("tool_choice names a function that is not among the tools.", "tool_choice")
        return {name: schemas[name]}

    def _auto_structured_outputs(
        self, tool_format: ToolFormat, schemas: FunctionSchemas, tokenizer: Tokenizer
    ) -> StructuredOutputsParams | None:
        """Returns the constraint on the output when the model decides whether to call a tool."""
        if requested := self.merged_structured_outputs():
            answer = as_structure(requested)
            if answer.grammar:  # The client's own grammar can allow calls itself.
                return answer
            calls = calls_only_grammar(tool_format, schemas, self.parallel_tool_calls, tokenizer)
            return AnswerOrCalls(**vars(answer), calls=calls)
        if not any(tool.function.strict for tool in self.tools):
            return None
        if grammar := text_and_calls_grammar(tool_format, schemas, tokenizer):
            return StructuredOutputsParams(grammar=grammar)
        self.note_ignored("tools.function.strict")
        return None
