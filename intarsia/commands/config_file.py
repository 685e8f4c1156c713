"""Reads a YAML file of options, and leaves it to each option to say what its text means.

YAML's own rules would make the octal number 342391 of `01234567`, False of `no`, and 750 of `12:30`.
"""

import re
from pathlib import Path
from typing import Any

import yaml

BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NULLS = ("", "~", "null", "Null", "NULL")
_INTEGER = re.compile(r"[-+]?\d+(_\d+)*")
_FLOAT = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?")


class Unquoted(str):
    """A scalar as it was typed. Having no quotes, it may stand for a number, a boolean or null."""


class _Loader(yaml.SafeLoader):
    pass


_Loader.yaml_implicit_resolvers = {}
_Loader.add_implicit_resolver("tag:yaml.org,2002:merge", re.compile("<<$"), ["<"])
_Loader.add_implicit_resolver("!unquoted", re.compile(""), None)
_Loader.add_constructor("!unquoted", lambda _, node: Unquoted(node.value))


def read_config_file(path: Path) -> dict[str, Any]:
    try:
        settings = yaml.load(path.read_bytes(), _Loader) or {}
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(settings, dict):
        raise ValueError(f"{path} must map option names to values, as in `max-model-len: 4096`.")
    return settings


def is_null(value: Any) -> bool:
    return value is None or (isinstance(value, Unquoted) and value in _NULLS)


def as_data(value: Any) -> Any:
    """For a free-form value such as `hf_overrides`. Keys stay text, and unquoted values get their types."""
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
