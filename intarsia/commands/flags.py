"""The flags of each command, and how an option's text becomes its value: on the command line or in a config file."""

import argparse
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import Field, fields
from decimal import Decimal
from typing import Any

from intarsia.commands.config_file import BOOLEANS, as_data, is_null
from intarsia.server.settings import Settings
from intarsia.serving.config import EngineConfig
from intarsia.serving.vllm_options import IGNORED, LACKING

# The keyword arguments of argparse's `add_argument`.
Flag = dict[str, Any]

SWITCH = argparse.BooleanOptionalAction
NAMED_PATHS = ("soft_prompts", "lora_modules")
SOCKET_FLAGS: dict[str, Flag] = {
    "host": {"help": "Default: 127.0.0.1."},
    "port": {"type": int, "help": "Default: 8000."},
    "shutdown_timeout": {"type": int, "help": "Seconds to let requests finish after SIGTERM. Default: no limit."},
    "uvicorn_log_level": {"choices": ("critical", "error", "warning", "info", "debug", "trace")},
    "disable_uvicorn_access_log": {"action": SWITCH, "help": "Log no line per request."},
}
_OWN_FLAGS: dict[str, dict[str, Flag]] = {
    "serve": {},
    "compile": {"target": {"help": "Such as v5e-4, v6e-8, tpu7x-8, A100, H100-2 or B200."}},
    "run-batch": {
        "input_file": {"help": "One request per line."},
        "output_file": {"help": "One result per line, in the order of finishing."},
    },
    "bench": {
        "url": {"help": "A server of this model to measure, such as http://127.0.0.1:8000."},
        "num_prompts": {"type": int, "help": "Default: 16."},
        "max_concurrency": {"type": int, "help": "Default: all at once."},
        "input_len": {"type": int, "help": "Default: 128."},
        "output_len": {"type": int, "help": "Default: 64."},
        "rows": {"action": SWITCH, "help": "Send rows in place of tokens."},
        "peer": {"action": SWITCH, "help": "Also time transformers. Default: if torch has a GPU."},
    },
}
_VLLM_SWITCH_PREFIXES = ("enable_", "disable_", "enforce_", "trust_", "skip_", "headless")


def flags_of(command: str) -> dict[str, Flag]:
    """By the option's name."""
    flags = dict(_OWN_FLAGS[command])
    for name, flag in SOCKET_FLAGS.items():
        flags[name] = flag if command == "serve" else flag | {"help": argparse.SUPPRESS}
    for option in (*fields(Settings), *fields(EngineConfig)):
        flags[option.name] = _flag_for(option)
    for name in (*IGNORED, *LACKING):
        flags.setdefault(name, _vllm_flag(name))
    return flags


def read_settings(settings: Mapping[str, Any], flags: Mapping[str, Flag]) -> dict[str, Any]:
    """The options that a config file gives. Each scalar is read as the same text after its flag would be."""
    options: dict[str, Any] = {}
    for key, value in settings.items():
        name = str(key).lstrip("-").replace("-", "_")
        is_negated = flags.get(name.removeprefix("no_"), {}).get("action") is SWITCH and name.startswith("no_")
        if is_negated:
            name = name.removeprefix("no_")
        if is_null(value):
            if name == "api_key":  # not the default, which would leave the server open
                options[name] = [""]
            continue
        if name not in flags:
            raise ValueError(f"this setting is unknown: {key}")
        try:
            options[name] = _read_setting(value, flags[name])
        except ValueError as error:
            raise ValueError(f"{key}: {error}") from None
        if is_negated:
            options[name] = not options[name]
    return options


def read_switch(text: str) -> bool:
    if text.lower() not in BOOLEANS:
        raise ValueError(f"expected true or false, got {text!r}")
    return BOOLEANS[text.lower()]


def read_json(text: str) -> Any:
    """What is not JSON stays text, for the option's own check to judge."""
    if re.fullmatch(r"\w+=\d+(,\w+=\d+)*", text):  # as in the older --limit-mm-per-prompt image=4
        return {name: int(count) for name, count in re.findall(r"(\w+)=(\d+)", text)}
    if text in ("True", "False"):  # as text, "False" would count as true
        return text == "True"
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        return text


class _NamedPaths(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, words: Any, flag: Any = None) -> None:
        try:
            vars(namespace).setdefault(self.dest, {}).update(_read_named_paths(words))
        except ValueError as error:
            parser.error(f"{flag}: {error}")


def _flag_for(option: Field[Any]) -> Flag:
    about = option.metadata["help"]
    if isinstance(option.default, int | float | str):
        about += f" Default: {option.default}."
    if option.name in NAMED_PATHS:
        return {"help": about, "nargs": "+", "action": _NamedPaths, "metavar": "NAME=PATH"}
    if option.type is bool:
        return {"help": about, "action": SWITCH}
    if str(option.type).startswith("list"):
        return {"help": about, "nargs": "+"}
    readers: dict[Any, Any] = {
        int: _read_count,
        int | None: _read_count,
        float: float,
        dict[str, Any] | None: read_json,
        str | bool | None: _read_token,
    }
    metavar = "|".join(option.metadata.get("choices") or ()) or None
    return {"help": about, "type": readers.get(option.type, str), "metavar": metavar}


def _vllm_flag(name: str) -> Flag:
    if name.startswith(_VLLM_SWITCH_PREFIXES):
        return {"help": argparse.SUPPRESS, "action": SWITCH}
    return {"help": argparse.SUPPRESS, "type": read_json, "nargs": "?", "const": True}


def _read_setting(value: Any, flag: Flag) -> Any:
    items = value if isinstance(value, list) else [value]
    if flag.get("action") is _NamedPaths:
        return _read_named_paths(items)
    if flag.get("nargs") == "+":
        return [_text(item) for item in items]
    if flag.get("type") is read_json:
        data = as_data(value)
        return read_json(data) if isinstance(data, str) else data
    if len(items) != 1:
        raise ValueError(f"expected one value, got a list of {len(items)}")
    text = _text(items[0])
    if flag.get("action") is SWITCH:
        return read_switch(text)
    if "choices" in flag and text not in flag["choices"]:
        raise ValueError(f"expected one of {', '.join(flag['choices'])}, got {text!r}")
    return flag.get("type", str)(text)


def _text(value: Any) -> str:
    if isinstance(value, dict | list):
        raise ValueError(f"expected text, got a {type(value).__name__}; put it in quotes")
    return "" if is_null(value) else str(value)


def _read_named_paths(items: Sequence[Any]) -> dict[str, Any]:
    """Each item is NAME=PATH, vLLM's {"name": ..., "path": ...}, or a mapping of names to paths."""
    paths = {}
    for item in items:
        given = read_json(item) if isinstance(item, str) and item.lstrip().startswith("{") else item
        if not isinstance(given, dict):
            name, _, path = str(given).partition("=")
            if not name or not path:
                raise ValueError(f"expected NAME=PATH, got {item!r}")
            given = {name: path}
        elif given.keys() >= {"name", "path"}:
            given = {str(given["name"]): given["path"]}
        for name, path in given.items():
            paths[str(name)] = str(path) if isinstance(path, str) else as_data(path)
    return paths


def _read_count(text: str) -> int | str:
    """As in vLLM, 8k is 8000 and 8K is 8192. What is no count stays text, for the option's own check to judge."""
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmg])", text, re.IGNORECASE):
        base = 1024 if match[2].isupper() else 1000
        power = "kmg".index(match[2].lower()) + 1
        return int(Decimal(match[1]) * base**power)
    try:
        return int(text, 16 if text.startswith("0x") else 10)
    except ValueError:
        return text


def _read_token(text: str) -> str | bool:
    """The hub's client takes True for the token that is saved on this machine, and False for none."""
    return {"true": True, "false": False}.get(text.lower(), text)
