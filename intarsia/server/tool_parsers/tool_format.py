"""The types with which the table in `formats.py` describes a format."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from intarsia.server.tool_parsers.literals import Value
from intarsia.server.tool_parsers.schemas import FunctionSchemas

NAME = r"[\w.\-]++"  # This matches a function's name.
# Reading a malformed call can raise these. Decimal raises an ArithmeticError at an exponent beyond its range.
READ_ERRORS = (ArithmeticError, RecursionError, ValueError)

# This is an entry of `delta.tool_calls` in OpenAI's stream.
ToolCallDelta = dict[str, Any]


def openai_call_id() -> str:
    return f"call_{uuid.uuid4().hex}"


@dataclass(frozen=True)
class ArgumentSyntax:
    """Says how arguments are written, in a format where they are not one JSON object."""

    # This is a template with $key and $value. Between them may stand $is_string, which is true or false.
    argument: str
    # With "text", a string is bare and all else is JSON. With "json" and "python", values are such literals.
    # With "gemma", they are JSON with bare keys and with `quote` around strings.
    values: Literal["text", "json", "python", "gemma"]
    separator: str = ""
    quote: str = ""  # This stands on both sides of a string.
    reserved: tuple[str, ...] = ()  # A string cannot hold these, since the format has no escapes.


@dataclass(frozen=True)
class CallSyntax:
    """Says how a grammar makes the model write its calls."""

    call: str  # This is a template with $name and $arguments. Before the latter may stand the call's $number.
    separator: str | None = ""  # This stands between two calls. It is None if an output can have only one.
    arguments: ArgumentSyntax | None = None  # This is None if the arguments are a JSON object.
    before: str = ""  # This comes before the first call.
    after: str = ""  # This comes after the last call.


class Call(NamedTuple):
    name: str
    arguments: dict[str, Value]
    id: str | None = None  # This is set if the model writes an id, and expects to get it back with the result.


class CallReader(Protocol):
    """Reads the text that follows a start tag."""

    # This matches a string argument, as far as it has been written. A tag inside one is only text.
    string_pattern: str

    def read(self, text: str, schemas: FunctionSchemas) -> tuple[list[Call], int]:
        """Returns the calls that the text begins with, and their length with the end tag. Raises if it has none."""


@dataclass(frozen=True)
class ToolFormat:
    """Says how one family of models writes its calls, and how they are read."""

    start_tag: str  # If this is empty, the calls must be the whole answer.
    end_tag: str
    syntax: CallSyntax
    reader: CallReader | None = None  # This is None if a call is one JSON object, whose arguments can be streamed.
    inner_markers: tuple[str, ...] = ()  # A tokenizer may have these as single tokens too.
    head: str = ""  # A call begins with this if the model leaves out its start tag.
    optional_tag: str = ""  # This may stand before the calls of a format without a start tag.
    # This is used with a tokenizer that lacks the first inner marker.
    older_syntax: CallSyntax | None = None
    new_call_id: Callable[[], str] = openai_call_id

    @property
    def streams_arguments(self) -> bool:
        """Tells whether a call is one JSON object, whose arguments are passed on as they come."""
        return self.reader is None

    @property
    def openings(self) -> list[str]:
        """Lists the texts with which a call may begin."""
        return [opening for opening in (self.start_tag, self.head) if opening]

    @property
    def markers(self) -> list[str]:
        return [marker for marker in (self.start_tag, self.end_tag, *self.inner_markers) if marker]
