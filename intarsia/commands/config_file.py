"""Reads a YAML file of options, and leaves it to each option to say what its text means.

YAML's own rules would read `01234567` as the octal number 342391, `no` as False, and `12:30` as 750.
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
    """Loads every scalar without quotes as `Unquoted`. Of YAML's implicit types it keeps only the merge key, `<<`."""


_Loader.yaml_implicit_resolvers = {}
_Loader.add_implicit_resolver("tag:yaml.org,2002:merge", re.compile("<<$"), ["<"])
_Loader.add_implicit_resolver("!unquoted", re.compile(""), None)
_Loader.add_constructor("!unquoted", lambda _, node: Unquoted(node.value))


def read_config_file(path: Path) -> dict[str, Any]:
    try:
        config = yaml.load(path.read_bytes(), _Loader) or {}
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(config, dict):
        raise ValueError(f"{path} must map option names to values, as in `max-model-len: 4096`.")
    return config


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
