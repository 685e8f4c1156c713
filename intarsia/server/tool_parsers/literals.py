"""Reads the values in a tool call: JSON, Python literals, and Gemma's own notation.

Python's `json` and `ast` would round a number to a float. Here it stays text until `arguments.py` writes it out.
Text that is not well formed raises a ValueError.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Bare:
    """A value without quotes, in a notation whose strings have them: a number, a constant or a word."""

    text: str


@dataclass(frozen=True)
class Untyped:
    """The text between an argument's tags, which looks the same for a string and for any other type."""

    text: str


Value = str | Bare | Untyped | list["Value"] | dict[str, "Value"]

# `NUMBER` matches a number as JSON or Python writes it, or with leading zeros.
_DIGITS = r"[0-9]+(?:_[0-9]+)*"
NUMBER = re.compile(rf"[-+]?(?:{_DIGITS}(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
# This maps a constant's spelling in JSON or in Python to its spelling in JSON.
CONSTANTS = {"true": "true", "True": "true", "false": "false", "False": "false", "null": "null", "None": "null"}

GEMMA_QUOTE = '<|"|>'

_SPACE = re.compile(r"\s*")
_SCALAR = "|".join([NUMBER.pattern, *CONSTANTS])
_QUOTED = r"(?P<raw>r)?(?P<quote>'''|\"\"\"|'|\")(?P<body>(?:[^\\]|\\.)*?)(?P=quote)"
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|U0010[0-9a-fA-F]{4}|.)", re.DOTALL)
_SHORT_ESCAPES = {"\\": "\\", "'": "'", '"': '"', "b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t"}


class LiteralReader:
    """Moves through a text that holds JSON or Python literals, in any mix."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.position = 0

    def take(self, pattern: str) -> re.Match[str] | None:
        """Moves past the pattern and any white space before it, if it comes next."""
        space = _SPACE.match(self.text, self.position)
        assert space is not None
        match = re.compile(pattern, re.DOTALL).match(self.text, space.end())
        if match:
            self.position = match.end()
        return match

    def expect(self, pattern: str) -> re.Match[str]:
        match = self.take(pattern)
        if match is None:
            raise ValueError(f"Expected {pattern} at {self.position}.")
        return match

    def items_until(self, closing: str) -> Iterator[None]:
        """Yields before each item of a list with commas, for the caller to read it."""
        while not self.take(closing):
            yield
            self.expect(f",|(?={closing})")

    def value(self) -> Value:
        if self.take(r"\{"):
            return self.members()
        if self.take(r"\["):
            return [self.value() for _ in self.items_until(r"\]")]
        return self._single_value()

    def members(self) -> dict[str, Value]:
        """Reads an object, from after its opening brace."""
        return dict(self._member() for _ in self.items_until(r"\}"))

    def _member(self) -> tuple[str, Value]:
        key = self._single_value()
        self.expect(":")
        if isinstance(key, Bare):
            key = key.text
        if not isinstance(key, str):
            raise ValueError("A key must be a string or a number.")
        return key, self.value()

    def _single_value(self) -> Value:
        """Reads a value that is in neither braces nor brackets."""
        if string := self.take(_QUOTED):
            return string_of(string)
        if self.take(r"\("):
            return [self.value() for _ in self.items_until(r"\)")]
        return Bare(self.expect(_SCALAR)[0])


def string_of(match: re.Match[str]) -> str:
    """Returns the text of a string literal. As in Python, an unknown escape keeps its backslash."""

    def unescape(escape: re.Match[str]) -> str:
        code = escape[1]
        if len(code) > 1:
            return chr(int(code[1:], 16))
        if code == "/" and match["quote"] == '"':  # Only JSON has this escape.
            return code
        return _SHORT_ESCAPES.get(code, escape[0])

    if match["raw"]:
        return match["body"]
    text = _ESCAPE.sub(unescape, match["body"])
    # This joins JSON's pairs of surrogates, and raises at a lone one, which no response can hold.
    return text.encode("utf-16", "surrogatepass").decode("utf-16")


def read_literal(text: str) -> Value:
    """Reads a text that is one literal and nothing else."""
    reader = LiteralReader(text)
    value = reader.value()
    reader.expect(r"\Z")
    return value


def literal_or_none(text: str) -> Value | None:
    try:
        return read_literal(text)
    except (RecursionError, ValueError):
        return None


_GEMMA_QUOTE = re.escape(GEMMA_QUOTE)
# Gemma has no escapes. A quote counts as text where it can neither begin nor end a string.
_GEMMA_INNER_QUOTE = rf"(?<![:,\[{{]){_GEMMA_QUOTE}(?!\s*(?:[:,\]}}]|<tool_call\|>|\Z))"
# This matches a string without its closing quote.
GEMMA_OPEN_STRING = rf"{_GEMMA_QUOTE}(?P<body>(?:(?!{_GEMMA_QUOTE}).|{_GEMMA_INNER_QUOTE})*+)"
_GEMMA_STRING = GEMMA_OPEN_STRING + _GEMMA_QUOTE
# A key may hold a colon only where a quote shows that the value begins later.
_GEMMA_KEY = rf"(?P<key>[^,{{}}\s<]+(?=:{_GEMMA_QUOTE})|[^,{{}}:<]+):"
# In an object, a bare word goes on past a comma that no key follows.
_GEMMA_MEMBER_WORD = rf"(?:(?!{_GEMMA_QUOTE})[^,{{}}]|,(?!\s*\}}|[^,{{}}:]+:))*+"
_GEMMA_ITEM_WORD = rf"(?:(?!{_GEMMA_QUOTE})[^,{{}}\[\]])++"


class GemmaReader(LiteralReader):
    """Moves through Gemma 4's notation, in which keys are bare and strings have a quote of their own, or none."""

    def _member(self) -> tuple[str, Value]:
        key = self._string()
        if key is None:
            key = self.expect(_GEMMA_KEY)["key"].strip()
        else:
            self.expect(":")
        if self.take(r"(?=[{\[])"):
            return key, self.value()
        return key, self._string_or_word(_GEMMA_MEMBER_WORD)

    def _single_value(self) -> Value:
        return self._string_or_word(_GEMMA_ITEM_WORD)

    def _string_or_word(self, word: str) -> Value:
        string = self._string()
        if string is None:
            return Bare(self.expect(word)[0].strip())
        return string

    def _string(self) -> str | None:
        if string := self.take(_GEMMA_STRING):
            return string["body"]
        if string := self.take(rf"(?>{_QUOTED})(?=\s*[:,\]}}])"):
            return string_of(string)
        return None
