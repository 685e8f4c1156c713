"""How an option's text becomes its value. The command line and a config file share these readers."""

import json
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from intarsia.commands.config_file import BOOLEANS, as_data

_SUFFIX_POWERS = {"k": 1, "m": 2, "g": 3}


def read_switch(text: str) -> bool:
    if text.lower() not in BOOLEANS:
        raise ValueError(f"expected true or false, got {text!r}")
    return BOOLEANS[text.lower()]


def read_json(text: str) -> Any:
    """Text that is not JSON is returned as it is, for the option's own check to judge."""
    if re.fullmatch(r"\w+=\d+(,\w+=\d+)*", text):  # as in vLLM's older --limit-mm-per-prompt image=4
        return {name: int(count) for name, count in re.findall(r"(\w+)=(\d+)", text)}
    if text in ("True", "False"):  # left as text, "False" would count as true
        return text == "True"
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        return text


def read_count(text: str) -> int | str:
    """As in vLLM, 8k is 8000 and 8K is 8192. Other text is returned as it is, for the option's own check to judge."""
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmg])", text, re.IGNORECASE):
        number, suffix = match.groups()
        base = 1024 if suffix.isupper() else 1000
        return int(Decimal(number) * base ** _SUFFIX_POWERS[suffix.lower()])
    radix = 16 if text.startswith("0x") else 10
    try:
        return int(text, radix)
    except ValueError:
        return text


def read_hf_token(text: str) -> str | bool:
    """The hub's client takes True for the token that is saved on this machine, and False for no token."""
    return {"true": True, "false": False}.get(text.lower(), text)


def read_named_paths(items: Sequence[Any]) -> dict[str, Any]:
    """Each item is NAME=PATH, vLLM's {"name": ..., "path": ...}, or a mapping of names to paths."""
    paths = {}
    for item in items:
        for name, path in _named_paths_in(item).items():
            # A path is text even if it looks like a number.
            paths[str(name)] = str(path) if isinstance(path, str) else as_data(path)
    return paths


def _named_paths_in(item: Any) -> dict[Any, Any]:
    is_json = isinstance(item, str) and item.lstrip().startswith("{")
    value = read_json(item) if is_json else item
    if not isinstance(value, dict):
        name, _, path = str(value).partition("=")
        if not name or not path:
            raise ValueError(f"expected NAME=PATH, got {item!r}")
        return {name: path}
    if "name" in value and "path" in value:
        return {str(value["name"]): value["path"]}
    return value
