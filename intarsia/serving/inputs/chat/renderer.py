"""Renders a chat with the model's template, so that all of it is in the prompt, or refuses it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from intarsia.serving.inputs.chat.calls import default_call_writer
from intarsia.serving.inputs.chat.conversation import Conversation
from intarsia.serving.inputs.chat.marks import Marks, marked_chat
from intarsia.serving.inputs.chat.messages import Chat, Message, read_messages
from intarsia.serving.inputs.chat.rewriting.fitting import Fitter
from intarsia.serving.inputs.chat.rewriting.tools import read_tools, with_tools_shown
from intarsia.serving.inputs.chat.templates.files import Templates, has_jinja
from intarsia.serving.inputs.chat.templates.harmony.renderer import HarmonyTemplate, writes_harmony
from intarsia.serving.inputs.chat.templates.printer import ChatPrinter, data_parts
from intarsia.serving.inputs.chat.templates.template import ChatTemplate, TemplateError
from intarsia.serving.inputs.multimodal.kinds import MEDIA, not_taken
from intarsia.serving.inputs.multimodal.placeholders import Placeholder
from intarsia.serving.inputs.prompt.parts import Part
from intarsia.serving.tokenizer.tokenizer import Tokenizer
from intarsia.serving.types.errors import InputError

_FORMATS = ("auto", "string", "openai")


class _Loaded(NamedTuple):
    """Holds a template, with the helpers that remember what it can show."""

    template: ChatTemplate
    printer: ChatPrinter
    fitter: Fitter


class ChatRenderer:
    def __init__(
        self, tokenizer: Tokenizer, templates: Templates | None, placeholders: Mapping[str, Placeholder]
    ) -> None:
        """Takes a placeholder for each kind of media that the model accepts."""
        self._tokenizer = tokenizer
        self._templates = templates
        self._placeholders = placeholders
        self._tokens = {kind: placeholder.token for kind, placeholder in placeholders.items() if placeholder.token}
        self._loaded = lru_cache(16)(self._load)

    def render(self, conversation: Conversation, leads: Callable[[Part], bool]) -> tuple[list[Part], list[Part]]:
        """Returns the parts that `leads` picks to go before the template, and then the rendered chat."""
        try:
            return self._render(conversation, leads)
        except RecursionError:
            raise InputError("A tool's schema or a call's arguments are nested too deeply.", "messages") from None

    def _render(self, conversation: Conversation, leads: Callable[[Part], bool]) -> tuple[list[Part], list[Part]]:
        """Keeps the template's own prompt if that shows all of the chat, or else rewrites it and tries once more.

        Each try renders the messages twice: with marks, and then without.
        """
        template, printer, fitter = self._loaded(self._choose_source(conversation))
        chat = self._read(conversation, template)
        leading, messages = _take_parts(chat, leads)
        chat = fitter.prepared(replace(chat, messages=messages))
        if chat.tools:
            chat = with_tools_shown(chat, printer)
        try:
            return leading, _render_in_full(chat, printer)
        except InputError:
            chat = fitter.fitted(chat)
        return leading, _render_in_full(chat, printer)

    def _choose_source(self, conversation: Conversation) -> str:
        named = self._templates if isinstance(self._templates, dict) else {"default": self._templates}
        given = conversation.chat_template
        if isinstance(given, dict):
            named = dict(given)
        if given and isinstance(given, str):
            if given not in named and not has_jinja(given):
                raise InputError("chat_template has no Jinja in it, and names no template of the model.", "messages")
            source = named.get(given, given)
        elif conversation.tools and "tool_use" in named:
            source = named["tool_use"]
        else:
            source = named.get("default")
        if not source:
            raise InputError("The model has no chat template; give one with chat_template.", "messages")
        return source

    def _load(self, source: str) -> _Loaded:
        """Loads a template. Only the model's own gives way to our Harmony, and one that a user wrote is obeyed."""
        if source == self._tokenizer.chat_template and writes_harmony(source):
            template: ChatTemplate = HarmonyTemplate(source, self._tokenizer)
        else:
            template = ChatTemplate(source, self._tokenizer)
        printer = ChatPrinter(template, self._placeholders)
        return _Loaded(template, printer, Fitter(template, printer))

    def _read(self, conversation: Conversation, template: ChatTemplate) -> Chat:
        _check_options(conversation)
        variables: dict[str, Any] = dict(conversation.chat_template_kwargs or {})
        variables["add_generation_prompt"] = conversation.add_generation_prompt
        variables["continue_final_message"] = conversation.continue_final_message
        if "reasoning_effort" in variables:
            variables["reasoning_effort"] = template.nearest_effort(variables["reasoning_effort"])
        tools = read_tools(conversation.tools or ()) + read_tools(variables.pop("tools", None) or ())
        chat = Chat(
            read_messages(conversation.messages),
            tools,
            variables,
            conversation.chat_template_content_format,
            conversation.part_separator,
            conversation.write_calls or default_call_writer(self._tokenizer),
        )
        for part in data_parts(chat):
            if part.kind in MEDIA and part.kind not in self._tokens:
                raise not_taken(part.kind, self._tokens, part.field, part.field)
        return chat


def _render_in_full(chat: Chat, printer: ChatPrinter) -> list[Part]:
    marks = Marks[str]()
    try:
        lost = marks.missing_from(printer.text(marked_chat(chat, marks)))
        if lost:
            raise InputError(f"The chat template leaves out {lost[0]}.", "messages")
        return printer.parts(chat)
    except TemplateError as error:
        raise InputError(f"The chat template refused the messages: {error}", "messages") from None


def _check_options(chat: Conversation) -> None:
    if chat.chat_template_content_format not in _FORMATS:
        raise InputError(f"chat_template_content_format must be one of {_FORMATS}.", "chat_template_content_format")
    if chat.continue_final_message and chat.add_generation_prompt:
        raise InputError("continue_final_message needs add_generation_prompt to be false.", "continue_final_message")
    if not isinstance(chat.part_separator, str | None):
        raise InputError("part_separator must be text.", "part_separator")
    if not isinstance(chat.chat_template_kwargs, Mapping | None):
        raise InputError("chat_template_kwargs must be a dict.", "chat_template_kwargs")


def _take_parts(chat: Chat, is_taken: Callable[[Part], bool]) -> tuple[list[Part], list[Message]]:
    """Returns the matching parts in order, and the messages without them."""
    taken = []
    messages = []
    for message in chat.messages:
        taken += [part for part in message.parts if is_taken(part)]
        messages.append(replace(message, parts=[part for part in message.parts if not is_taken(part)]))
    return taken, messages
