"""Writes a call's arguments as JSON, with the types of the tool's schema and the digits that the model wrote."""

import json
import re
from decimal import Decimal

from intarsia.server.tool_parsers.literals import CONSTANTS, NUMBER, Bare, Untyped, Value, literal_or_none
from intarsia.server.tool_parsers.schemas import ValueSchema

_JSON_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?")
_JSON_INTEGER = re.compile(r"0|-?[1-9][0-9]*")
_FLAGS = {"0": "false", "1": "true"}
_MAX_EXPONENT = 308  # No float has a larger exponent.


def to_json(value: Value, schema: ValueSchema) -> str:
    match value:
        case dict():
            members = [f"{_quoted(key)}: {to_json(member, schema.member(key))}" for key, member in value.items()]
            return "{" + ", ".join(members) + "}"
        case list():
            items = [to_json(item, schema.item(index)) for index, item in enumerate(value)]
            return "[" + ", ".join(items) + "]"
        case Untyped(text):
            return _untyped_to_json(text, schema)
        case Bare(text):
            return _bare_to_json(text, schema)
    return _string_to_json(value, schema)


def _untyped_to_json(text: str, schema: ValueSchema) -> str:
    """Reads the text as a literal, unless it may be a string and a chat template would write no other value so."""
    if schema.allows_string(text):
        is_literal = text == text.strip() and (text.startswith(("{", "[")) or _is_plain_scalar(text))
        if is_literal and text not in schema.listed_strings:
            return _string_as_allowed_type(text, schema)
        return _quoted(text)
    literal = literal_or_none(text)
    if literal is None:
        return _bare_to_json(text, schema)
    return to_json(literal, schema)


def _bare_to_json(text: str, schema: ValueSchema) -> str:
    """Writes a word as a constant or a number. It stays text if it is neither, or if only a string fits."""
    if CONSTANTS.get(text) == "null":
        return "null"
    if schema.allows_string(text):
        is_scalar = text in CONSTANTS or _JSON_NUMBER.fullmatch(text)
        if not (is_scalar and _fits(Bare(text), schema)):
            return _quoted(text)

    word = text.strip()
    if word.lower() in CONSTANTS:
        return CONSTANTS[word.lower()]
    if word in _FLAGS and schema.types - {"null"} == {"boolean"}:
        return _FLAGS[word]
    if NUMBER.fullmatch(word):
        return _number_to_json(word, schema)
    return _quoted(text)


def _string_to_json(text: str, schema: ValueSchema) -> str:
    """Writes a string that had quotes. Where no string fits, as for "3" and an integer, it writes what is in them."""
    loses_digits = NUMBER.fullmatch(text) and not _JSON_NUMBER.fullmatch(text)
    if "string" in schema.types or loses_digits:
        return _quoted(text)
    return _string_as_allowed_type(text, schema)


def _string_as_allowed_type(text: str, schema: ValueSchema) -> str:
    literal = literal_or_none(text)
    if literal is not None and _fits(literal, schema):
        return to_json(literal, schema)
    return _quoted(text)


def _number_to_json(text: str, schema: ValueSchema) -> str:
    if "integer" in schema.types and "number" not in schema.types and (integer := _as_integer(text)):
        return integer
    if _JSON_NUMBER.fullmatch(text):
        return text
    return str(Decimal(text))  # This is exact, and avoids the spellings that JSON lacks, such as .5 and +5.


def _as_integer(text: str) -> str | None:
    """Spells a whole number, such as 3.0 or 1e3, as an integer. Returns None for any other number."""
    if _JSON_INTEGER.fullmatch(text):
        return text
    number = Decimal(text)
    if number.adjusted() > _MAX_EXPONENT or number != number.to_integral_value():
        return None
    return str(int(number))


def _fits(literal: Value, schema: ValueSchema) -> bool:
    """Tells whether a literal has one of the schema's types other than string."""
    match literal:
        case dict():
            return "object" in schema.types
        case list():
            return "array" in schema.types
        case Bare(text) if CONSTANTS.get(text) == "null":
            return "null" in schema.types
        case Bare(text) if text in CONSTANTS:
            return "boolean" in schema.types
        case Bare(text):
            return "number" in schema.types or ("integer" in schema.types and bool(_JSON_INTEGER.fullmatch(text)))
    return False


def _is_plain_scalar(text: str) -> bool:
    """Tells whether Python or JSON would write a constant or a number just so. They would not write 01067 or 1.10."""
    if text in CONSTANTS or _JSON_INTEGER.fullmatch(text):
        return True
    return bool(_JSON_NUMBER.fullmatch(text)) and repr(float(text)) == text


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
