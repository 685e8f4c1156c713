"""Holds a chat as a prompt that has not been rendered yet."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from intarsia.serving.inputs.chat.calls import CallWriter
from intarsia.serving.inputs.prompt.tokenization import Tokenization


@dataclass(frozen=True)
class Conversation:
    """Holds a prompt that is still messages. All fields but the last three are vLLM's."""

    messages: Sequence[Any]
    chat_template: str | dict[str, str] | None = None  # A file may hold several, by name.
    chat_template_content_format: str = "auto"
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tools: Sequence[Any] | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    # These are what a dict prompt could have beside its content, such as cache_salt.
    extras: Mapping[str, Any] = field(default_factory=dict)
    # This goes between a message's parts, in place of a newline or of whatever the template puts there.
    part_separator: str | None = None
    # This writes tool calls in the tool parser's format, for a template that does not know them.
    write_calls: CallWriter | None = None


def as_prompt(given: Any) -> tuple[Any, Tokenization]:
    """Makes a `Conversation` of a list of messages, and leaves any other prompt as it is."""
    if isinstance(given, list) and given and isinstance(given[0], Mapping):
        given = Conversation(given)
    return given, Tokenization()
