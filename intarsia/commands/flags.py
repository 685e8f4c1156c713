"""Defines the flags of each command. A config file may set the same options."""

import argparse
from collections.abc import Callable, Mapping, Sequence
from dataclasses import Field, fields
from typing import Any

from intarsia.commands.config_file import Unquoted, as_data, is_null
from intarsia.commands.flag_values import (
    read_bytes,
    read_count,
    read_hf_token,
    read_hosts,
    read_json,
    read_mappings,
    read_named_paths,
    read_switch,
    read_texts,
    scalar_text,
)
from intarsia.server.settings import Settings
from intarsia.serving.config.engine import EngineConfig
from intarsia.serving.config.vllm_options import IGNORED, LACKING

# A flag is the keyword arguments of argparse's `add_argument`.
Flag = dict[str, Any]

SWITCH = argparse.BooleanOptionalAction
# These options take NAME=PATH items.
NAMED_PATHS = ("soft_prompts", "lora_modules")
_HOST_LISTS = ("allowed_media_domains", "allowed_origins")
TLS_FLAGS: dict[str, Flag] = {
    "ssl_certfile": {"help": "A certificate in PEM, with which the server speaks only HTTPS."},
    "ssl_keyfile": {"help": "Its key, if that is not in the same file."},
    "ssl_keyfile_password": {"help": "The key's password."},
    "ssl_ca_certs": {"help": "The authorities that clients' certificates are checked against."},
    "ssl_cert_reqs": {"type": int, "help": "2 demands a certificate of each client, and 1 checks one that is offered."},
    "ssl_ciphers": {"help": "In OpenSSL's syntax."},
}
SOCKET_FLAGS: dict[str, Flag] = {
    "host": {"help": "The address to listen on. Default: 127.0.0.1."},
    "port": {"type": int, "help": "0 picks a free one. Default: 8000."},
    "shutdown_timeout": {"type": int, "help": "Seconds to let requests finish after SIGTERM. Default: no limit."},
    "log_format": {"choices": ("text", "json"), "help": "json writes one object a line. Default: text."},
    "uvicorn_log_level": {
        "choices": ("critical", "error", "warning", "info", "debug", "trace"),
        "help": "How much uvicorn logs. Default: info.",
    },
    "disable_uvicorn_access_log": {"action": SWITCH, "help": "Log no line per request."},
    "disable_access_log_for_endpoints": {"help": "Log no line for these paths, as in /health,/metrics."},
    **TLS_FLAGS,
}
_COMMAND_FLAGS: dict[str, dict[str, Flag]] = {
    "serve": {
        "data_parallel_size": {"type": int, "help": "How many replicas to run behind the one port. Default: 1."},
    },
    "compile": {
        "target": {"help": "Such as v5e-4, v6e-8, tpu7x-8, T4, L4, RTX4090, A100, H100-2 or B200."},
        "dry_run": {"action": SWITCH, "help": "Only print the plan, and exit with 1 if the model does not fit."},
    },
    "run-batch": {
        "input_file": {"help": "One request per line."},
        "output_file": {"help": "One result per line, in the order of finishing."},
    },
    "bench": {
        "url": {"help": "A server of this model to measure, such as http://127.0.0.1:8000."},
        "num_prompts": {"type": int, "help": "How many to send. Default: 16."},
        "max_concurrency": {"type": int, "help": "How many may run at once. Default: all."},
        "input_len": {"type": int, "help": "Positions per prompt. Default: 128."},
        "output_len": {"type": int, "help": "Tokens to generate for each. Default: 64."},
        "rows": {"action": SWITCH, "help": "Send rows in place of tokens."},
        "peer": {"action": SWITCH, "help": "Also time transformers. Default: if torch has a GPU."},
    },
}
_VLLM_SWITCH_PREFIXES = ("enable_", "disable_", "enforce_", "trust_", "skip_", "headless")
# The key is the type of the option's dataclass field. Any other type is read as text.
_READERS: dict[Any, Callable[[str], Any]] = {
    int: read_count,
    int | None: read_count,
    float: float,
    str | bool | None: read_hf_token,
}


def flags_of(command: str) -> dict[str, Flag]:
    """Returns a command's flags, by the names of their options."""
    flags = dict(_COMMAND_FLAGS[command])
    # Every command takes the socket's flags, but only `serve` lists them all in its help.
    for name, flag in SOCKET_FLAGS.items():
        flags[name] = flag if command == "serve" or name == "log_format" else flag | {"help": argparse.SUPPRESS}
    for option in (*fields(Settings), *fields(EngineConfig)):
        flags[option.name] = _flag_for(option)
    # A bare --convert has always parsed, and is then refused with the values that it takes.
    flags["convert"] |= {"nargs": "?", "const": True}
    for name in (*IGNORED, *LACKING):
        flags.setdefault(name, _hidden_vllm_flag(name))
    return flags


def is_switch(name: str, flags: Mapping[str, Flag]) -> bool:
    """Returns True for an on/off option, and for its negation, `no_NAME`."""
    flag = flags.get(name.removeprefix("no_"))
    return flag is not None and flag.get("action") is SWITCH


def read_config_options(config: Mapping[str, Any], flags: Mapping[str, Flag]) -> dict[str, Any]:
    """Returns the options that a config file gives. Each scalar is read as the same text after its flag would be."""
    options: dict[str, Any] = {}
    keys_by_name: dict[str, str] = {}
    for key, value in config.items():
        name = str(key).lstrip("-").replace("-", "_")
        is_negated = name.startswith("no_") and is_switch(name, flags)
        if is_negated:
            name = name.removeprefix("no_")
        if name not in flags:
            raise ValueError(f"this setting is unknown: {key}")
        if name in keys_by_name:
            raise ValueError(f"{keys_by_name[name]} and {key} are the same setting; give it once.")
        keys_by_name[name] = key
        if is_null(value):
            # A null means the default, but the default for the key would leave the server open.
            # So it becomes a blank key, which `Settings` refuses.
            if name == "api_key":
                options[name] = [""]
            continue
        try:
            options[name] = _read_config_value(value, flags[name])
        except ValueError as error:
            raise ValueError(f"{key}: {error}") from None
        if is_negated:
            options[name] = not options[name]
    return options


class _JoiningAction(argparse.Action):
    """Gives `read` the values of all uses of a flag, where argparse would keep only those of the last."""

    def __init__(self, read: Callable[[Sequence[Any]], Any], **arguments: Any) -> None:
        super().__init__(**arguments)
        self._read = read
        self._given: list[str] = []

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        self._given += values
        try:
            setattr(namespace, self.dest, self._read(self._given))
        except ValueError as error:
            raise ValueError(f"{option_string}: {error}") from None


def _flag_for(option: Field[Any]) -> Flag:
    help_text = option.metadata["help"]
    if isinstance(option.default, int | float | str):
        help_text += f" Default: {option.default}."
    joining = {"help": help_text, "action": _JoiningAction, "nargs": "+"}
    if option.name in NAMED_PATHS:
        return joining | {"read": read_named_paths, "metavar": "NAME=PATH"}
    if option.name in _HOST_LISTS:
        return joining | {"read": read_hosts}
    if str(option.type).startswith("list"):
        return joining | {"read": read_texts}
    if str(option.type).startswith("dict"):
        return joining | {"read": read_mappings, "nargs": 1}
    if option.type in (bool, bool | None):
        return {"help": help_text, "action": SWITCH}
    if option.name.endswith("_bytes"):
        return {"help": help_text, "type": read_bytes}
    choices = option.metadata.get("choices")
    metavar = "|".join(choices) if choices else None
    return {"help": help_text, "type": _READERS.get(option.type, str), "metavar": metavar}


def _hidden_vllm_flag(name: str) -> Flag:
    """Declares a flag of vLLM's that we ignore or refuse by name. Either way, it has to parse."""
    if name.startswith(_VLLM_SWITCH_PREFIXES):
        return {"help": argparse.SUPPRESS, "action": SWITCH}
    return {"help": argparse.SUPPRESS, "type": read_json, "nargs": "?", "const": True}


def _read_config_value(value: Any, flag: Flag) -> Any:
    items = value if isinstance(value, list) else [value]
    if flag.get("nargs") == "+" and isinstance(value, Unquoted):
        items = value.words
    if flag.get("action") is _JoiningAction:
        return flag["read"](items)
    if flag.get("type") is read_json:
        data = as_data(value)
        return read_json(data) if isinstance(data, str) else data

    if len(items) != 1:
        raise ValueError(f"expected one value, got a list of {len(items)}")
    text = scalar_text(items[0])
    if flag.get("action") is SWITCH:
        return read_switch(text)
    if "choices" in flag and text not in flag["choices"]:
        raise ValueError(f"expected one of {', '.join(flag['choices'])}, got {text!r}")
    read = flag.get("type", str)
    return read(text)
