"""Turns one function's schema into grammar rules for its arguments.

llguidance does this for whatever is written as JSON. The rules here are for the rest.
"""

import json
import re
from typing import Any

from intarsia.server.tool_parsers.grammars.lark import LarkWriter
from intarsia.server.tool_parsers.schemas import ANNOTATIONS, FunctionSchema, Schema
from intarsia.server.tool_parsers.tool_format import ArgumentSyntax
from intarsia.serving.structured_output.grammar import literal

_JSON_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY_KEY = "/[A-Za-z_][A-Za-z0-9_]*/"
_EMPTY = '""'
_ALL_TYPES = ("string", "number", "boolean", "null", "array", "object")
_PYTHON_CONSTANTS = {"boolean": (True, False), "null": (None,)}
# For each type, the rules enforce these keywords.
_ENFORCED = {
    "string": {"type", "enum", "minLength", "maxLength"},
    "array": {"type", "items", "minItems", "maxItems"},
    "object": {"type", "properties", "required", "additionalProperties"},
}


class ArgumentGrammar:
    """Writes the rules for one function's arguments. Each method returns a Lark expression."""

    def __init__(self, syntax: ArgumentSyntax, function: FunctionSchema, lark: LarkWriter) -> None:
        self._syntax = syntax
        self._function = function
        self._lark = lark
        before_value, _, self._after_value = syntax.argument.partition("$value")
        # The text from $is_string on depends on the value, so it belongs to the value's rule.
        self._before_value, is_string, after_type = before_value.partition("$is_string")
        self._type_mark = is_string + after_type
        # Each schema has one rule, so that a recursive schema gives recursive rules.
        self._value_rules: dict[str, str] = {}

    def arguments(self) -> str:
        parameters = self._function.parameters or {"additionalProperties": False}
        return _any_of([self._members(choice) for choice in self._function.alternatives(parameters)])

    def _members(self, schema: Schema) -> str:
        """Matches an object's members, without braces. If the schema lists any, no others are allowed."""
        self._check_keywords(schema, "object")
        required = set(schema.get("required", ()))
        additional = schema.get("additionalProperties", True)
        properties = dict(schema.get("properties", {}))
        for key in sorted(required - properties.keys()):
            properties[key] = additional
        keys = [key for key, value in properties.items() if value is not False]
        if self._syntax.values == "gemma":
            keys.sort(key=str.lower)  # Gemma's chat template writes them in this order.

        if not keys and additional is not False:
            return self._any_members(additional)
        separator = self._lark.text(self._syntax.separator)
        # This goes from the last key back. `first` matches the members from this key on if none came before them,
        # and `later` matches them after an earlier one.
        first = _EMPTY
        later = ""
        for key in reversed(keys):
            member = self._lark.rule(f"{self._lark.text(self._before_value, key=key)} {self._value(properties[key])}")
            if key in required:
                first = self._lark.rule(f"{member} {later}")
                later = self._lark.rule(f"{separator} {member} {later}")
            else:
                first = self._lark.rule(f"{member} {later} | {first}")
                later = self._lark.rule(f"({separator} {member})? {later}")
        return first

    def _any_members(self, value_schema: Any) -> str:
        before_key, after_key = map(self._lark.text, self._before_value.split("$key"))
        member = self._lark.rule(f"{before_key} {_ANY_KEY} {after_key} {self._value(value_schema)}")
        return f"({member} ({self._lark.text(self._syntax.separator)} {member})*)?"

    def _value(self, schema: Any) -> str:
        """Matches a value, and the text that closes its argument."""
        key = json.dumps(schema)
        if key not in self._value_rules:
            name = self._lark.new_name()
            self._value_rules[key] = name
            self._lark.rule(_any_of([self._flat_value(choice) for choice in self._function.alternatives(schema)]), name)
        return self._value_rules[key]

    def _flat_value(self, schema: Schema) -> str:
        if self._syntax.values == "gemma":
            return self._gemma_value(schema)
        if self._syntax.values == "python":
            return self._python_value(schema)
        if self._syntax.values == "json":
            return self._json(schema)
        return self._text_value(schema)

    def _text_value(self, schema: Schema) -> str:
        """Matches a string as it is, and any other value as JSON."""
        is_string = schema.get("type", "string") == "string"
        type_mark = self._lark.text(self._type_mark, is_string=json.dumps(is_string))
        if not is_string:
            return f"{type_mark} {self._json(schema)} {self._lark.text(self._after_value)}"
        if string := self._string(schema, closing=self._after_value):
            return f"{type_mark} {string}"
        return ""

    def _python_value(self, schema: Schema) -> str:
        """Matches a value as JSON, but with `True` and `None`, as the model expects. The parser takes both."""
        constants = _PYTHON_CONSTANTS.get(schema.get("type", ""))
        if constants is None:
            return self._json(schema)
        return " | ".join(literal(repr(value)) for value in constants if value in schema.get("enum", constants))

    def _gemma_value(self, schema: Schema) -> str:
        match schema.get("type"):
            case None:
                return _any_of([self._value(schema | {"type": name}) for name in _ALL_TYPES])
            case "string":
                quote = self._syntax.quote
                return f"{self._lark.text(quote)} {self._string(schema, closing=quote)}"
            case "array":
                return f'"[" {self._items(schema)} "]"'
            case "object":
                return f'"{{" {self._members(schema)} "}}"'
        return self._json(schema)

    def _items(self, schema: Schema) -> str:
        self._check_keywords(schema, "array")
        least = int(schema.get("minItems", 0))
        most = schema.get("maxItems")
        if most == 0:
            return _EMPTY
        item = self._value(schema.get("items", True))
        items = item
        if most != 1:
            most_others = "" if most is None else int(most) - 1
            items += f' ("," {item}){{{max(least - 1, 0)},{most_others}}}'
        return items if least else f"({items})?"

    def _string(self, schema: Schema, closing: str) -> str:
        """Matches a string without escapes, and the text that ends it."""
        self._check_keywords(schema, "string")
        if "enum" in schema:
            choices = [value for value in schema["enum"] if isinstance(value, str)]
            text = " | ".join(map(literal, choices))
        else:
            reserved = "|".join(re.escape(tag).replace("/", r"\/") for tag in self._syntax.reserved)
            lengths = f"{int(schema.get('minLength', 0))},"
            if "maxLength" in schema:
                lengths += str(int(schema["maxLength"]))
            text = f"/(?s:.){{{lengths}}}/ & ~/(?s:.*)({reserved})(?s:.*)/"
        if not text:
            return ""
        return self._lark.terminal_then(text, closing)

    def _json(self, schema: Schema) -> str:
        if '"$ref"' in json.dumps(schema):
            # References start from the function's parameters, so those come along, as a definition.
            with_root = json.dumps(schema | {"$defs": {"root": self._function.parameters}})
            schema = json.loads(with_root.replace('"$ref": "#', '"$ref": "#/$defs/root'))
        return _json_rule(schema, self._function.is_strict, self._lark)

    def _check_keywords(self, schema: Schema, type_name: str) -> None:
        others = sorted(schema.keys() - _ENFORCED[type_name] - ANNOTATIONS)
        if others and self._function.is_strict:
            raise ValueError(f"{others[0]} cannot be enforced in this tool format")


def arguments_rule(syntax: ArgumentSyntax | None, function: FunctionSchema, lark: LarkWriter) -> str:
    if syntax is not None:
        return ArgumentGrammar(syntax, function, lark).arguments()
    parameters = function.parameters or {"additionalProperties": False}
    return _json_rule({"type": "object"} | parameters, function.is_strict, lark)


def _json_rule(schema: Schema, is_strict: bool, lark: LarkWriter) -> str:
    options = _JSON_SPACING | {"lenient": not is_strict}
    return lark.rule(f"%json {json.dumps({'x-guidance': options} | schema)}")


def _any_of(expressions: list[str]) -> str:
    """Joins expressions as alternatives. An empty one stands for a schema that no value fits, and is left out."""
    possible = [expression for expression in expressions if expression]
    if not possible:
        raise ValueError("no value fits one of them")
    return f"({' | '.join(possible)})"
