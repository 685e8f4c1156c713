"""Reads a YAML file of options, and leaves it to each option to say what its text means.

YAML's own rules would read `01234567` as the octal number 342391, `no` as False, and `12:30` as 750.
"""

import os
import re
import unicodedata
from pathlib import Path
from typing import Any

import yaml

BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NULLS = ("", "~", "null", "Null", "NULL")
_INTEGER = re.compile(r"[-+]?\d+(_\d+)*")
_FLOAT = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?")
_VARIABLE = re.compile(
    r"""(?<!\\)(?:                                  # a backslash makes it text, as in a regex
        \$\{(\w[^}]*)\}                             # ${name} anywhere
        | \$(_*[A-Z](?![a-z])\w*)                   # $NAME anywhere, but not the keys a$b and a$Bc
        | (?<![^\s=/])\$([A-Za-z_]\w*)(?![^\s/])    # $name as a whole word, or a whole part of a path
    )""",
    re.VERBOSE,
)
_JINJA = re.compile(r"\{\{.*\}\}|\{%.*%\}", re.DOTALL)
# A web page or a word processor puts these in place of a space or an opening quote. To YAML, they are letters.
_LOOKALIKE = re.compile(r"[^\S \t\r\n]|[\u200b\u2060\ufeff]|^[\u2018\u201c\u201e]")
_SYNTAX_CHARACTERS = "*&!%@:{"  # A value that trips YAML over one of these needs quotes.


class Unquoted(str):
    """A scalar as it was typed. Having no quotes, it may stand for a number, a boolean, null or several words."""

    words: list[str]  # The text is split where the file has spaces, and not where a variable's value has.


class _Loader(yaml.SafeLoader):
    """Loads every scalar without quotes as `Unquoted`. Of YAML's implicit types it keeps only the merge key, `<<`."""

    def scan_plain(self) -> Any:
        """Scans an unquoted scalar, and refuses a character that only looks like a space or a quote."""
        token: Any = super().scan_plain()  # A token that is scanned from a string has both marks and their buffer.
        start = token.start_mark
        typed = start.buffer[start.pointer : token.end_mark.pointer]
        if found := _LOOKALIKE.search(typed):
            line = start.line + 1 + typed.count("\n", 0, found.start())
            name = unicodedata.name(found[0], "control character").lower()
            raise ValueError(f"line {line} has a {name} (U+{ord(found[0]):04X}); type a plain space or quote for it.")
        return token

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Reads a mapping, and refuses the keys that YAML would drop or misread."""
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, value in node.value:
            line = key.start_mark.line + 1
            name = str(key.value)
            if name in seen:
                raise ValueError(f"line {line} gives {name} a second time; give it once, with all its values.")
            if value.value == "" and re.search("[:=]", name):
                raise ValueError(f"line {line} needs a colon and a space between the key and the value in {name}.")
            seen.add(name)
        return node

    def construct_scalar(self, node: Any) -> str:
        return _expanded(super().construct_scalar(node), node)

    def construct_unquoted(self, node: Any) -> Unquoted:
        value = Unquoted(self.construct_scalar(node))
        value.words = [_expanded(word, node) for word in node.value.split()]
        return value


def _expanded(text: str, node: yaml.ScalarNode) -> str:
    """Puts environment variables into a scalar's text, unless it is in single quotes, a block or a Jinja template."""
    if node.style not in (None, '"') or _JINJA.search(node.value):
        return text

    def value_of(variable: re.Match[str]) -> str:
        name = variable[1] or variable[2] or variable[3]
        value = os.environ.get(name, "")
        if value.strip() in _NULLS:  # The option would fall back to its default, such as serving without TLS.
            raise ValueError(
                f"line {node.start_mark.line + 1} names the environment variable {name}, which is not set, or is "
                "empty or null. Set it, or put the value in single quotes to mean that very text."
            )
        return value

    return _VARIABLE.sub(value_of, text)


_Loader.yaml_implicit_resolvers = {}
_Loader.add_implicit_resolver("tag:yaml.org,2002:merge", re.compile("<<$"), ["<"])
_Loader.add_implicit_resolver("!unquoted", re.compile(""), None)
_Loader.add_constructor("!unquoted", _Loader.construct_unquoted)


def read_config_file(path: Path) -> dict[str, Any]:
    try:
        config = yaml.load(path.read_bytes(), _Loader) or {}
    except yaml.reader.ReaderError as error:
        raise ValueError(f"this is not text in UTF-8: {error}") from None
    except yaml.MarkedYAMLError as error:
        raise ValueError(f"this is not valid YAML: {error}{_quoting_advice(error)}") from None
    if not isinstance(config, dict):
        raise ValueError("the lines must map option names to values, as in `max-model-len: 4096`.")
    return config


def _quoting_advice(error: Any) -> str:
    for mark in (error.problem_mark, error.context_mark):
        if mark and mark.buffer[mark.pointer] in _SYNTAX_CHARACTERS:
            return f"\nIf the {mark.buffer[mark.pointer]} is part of a value, put that value in quotes."
    return ""


def is_null(value: Any) -> bool:
    return value is None or (isinstance(value, Unquoted) and value in _NULLS)


def as_data(value: Any) -> Any:
    """Gives unquoted values their types, for an option with no fixed shape such as `hf_overrides`. Keys stay text."""
    if isinstance(value, dict):
        return {str(key): as_data(item) for key, item in value.items()}
    if isinstance(value, list):
        return [as_data(item) for item in value]
    if not isinstance(value, Unquoted):
        return value
    if is_null(value):
        return None
    if _INTEGER.fullmatch(value):
        return int(value)
    if _FLOAT.fullmatch(value):
        return float(value)
    return BOOLEANS.get(value.lower(), str(value))
