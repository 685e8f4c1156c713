"""The `intarsia` command."""

import argparse
import importlib
import json
import logging
import re
import sys
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml

from intarsia import __version__
from intarsia.serving.config import IGNORED, LACKING, EngineConfig

_SWITCH = argparse.BooleanOptionalAction
_SERVER_FLAGS: dict[str, dict[str, Any]] = {
    "host": {"help": "Default: 127.0.0.1."},
    "port": {"type": int, "help": "Default: 8000."},
    "served_model_name": {"nargs": "+", "metavar": "NAME", "help": "What clients call the model."},
    "api_key": {"nargs": "+", "metavar": "KEY", "help": "Require one of these on all routes but /health."},
    "enable_prompt_tokens_details": {"action": _SWITCH, "help": "Report cached tokens in usage."},
    "chat_template_content_format": {"choices": ("auto", "string", "openai"), "help": "How a template gets parts."},
    "trust_request_chat_template": {"action": _SWITCH, "help": "Let a request bring its own chat template."},
    "trust_request_mm_kwargs": {"action": _SWITCH, "help": "Let a request set mm_processor_kwargs."},
    "uvicorn_log_level": {"choices": ("critical", "error", "warning", "info", "debug", "trace")},
    "disable_uvicorn_access_log": {"action": _SWITCH, "help": "Log no line per request."},
}


def main(argv: Sequence[str] | None = None) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("intarsia").setLevel(logging.INFO)
    try:
        command, options = parse_arguments(sys.argv[1:] if argv is None else argv)
        # Each imports only what it needs, so that `doctor` and `compile` run where FastAPI is missing.
        importlib.import_module(f"intarsia.commands.{command}").run(**options)
    except (ValueError, OSError) as error:
        sys.exit(f"intarsia: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def parse_arguments(argv: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """The command, and the options that were given, by name. The command line wins over `--config`."""
    parser = _parser()
    words = [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), word) for word in argv]
    given = vars(parser.parse_args(words))
    if path := given.pop("config", None):
        from_file, unknown = parser.parse_known_args([given["command"], *_flags_in(Path(path))])
        if unknown:
            raise ValueError(f"{path} has a setting that is unknown or has too many values: {unknown[0].lstrip('-')}")
        given = vars(from_file) | given
    if "model_name" in given:
        given["model"] = given.pop("model_name")
    command = given.pop("command")
    if command != "doctor" and "model" not in given:
        parser.error(f"name a model: intarsia {command} MODEL")
    if command == "compile":  # it takes the server's flags, so that one config file serves both
        given = {name: value for name, value in given.items() if name not in _SERVER_FLAGS}
    return command, given


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("intarsia", description="LLM serving on JAX, for tokens and embedding rows.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, about in (
        ("serve", "Serve a model over an OpenAI-compatible API."),
        ("compile", "Fill the compile cache, or with --target, compile for hardware that is not attached."),
    ):
        usage = f"intarsia {name} MODEL [options]"
        command = commands.add_parser(
            name, help=about, usage=usage, argument_default=argparse.SUPPRESS, allow_abbrev=False
        )
        command.add_argument("model_name", nargs="?", metavar="MODEL", help="A folder, or a name on the hub.")
        command.add_argument("--config", metavar="FILE", help="A YAML file of these options. Flags win over it.")
        if name == "compile":
            command.add_argument("--target", help="Such as v5e-4, v6e-8, tpu7x-8, A100, H100-2 or B200.")
        for option, how in _SERVER_FLAGS.items():
            hidden: dict[str, Any] = {"help": argparse.SUPPRESS} if name == "compile" else {}
            command.add_argument(_flag(option), **how | hidden)
        _add_engine_flags(command)
    commands.add_parser("doctor", help="Report on this machine, and check and time the kernels on it.")
    return parser


def _add_engine_flags(command: argparse.ArgumentParser) -> None:
    readers: dict[Any, Any] = {int: _count, int | None: _count, float: float, dict[str, Any] | None: _json}
    for option in fields(EngineConfig):
        how: dict[str, Any] = {
            "type": readers.get(option.type, str),
            "choices": option.metadata.get("choices"),
        }
        shown = f" Default: {option.default}." if isinstance(option.default, int | float | str) else ""
        how = {"action": _SWITCH} if option.type is bool else {"nargs": "+"} if "list" in str(option.type) else how
        command.add_argument(*_flags(option.name), help=option.metadata["help"] + shown, **how)
    for name in (*IGNORED, *LACKING):
        how = {"action": _SWITCH} if name.startswith(("enable_", "disable_", "enforce_", "trust_")) else {"type": _json}
        command.add_argument(*_flags(name), help=argparse.SUPPRESS, **how)


def _flags(name: str) -> list[str]:
    return [_flag(name), *{"tensor_parallel_size": ["-tp"], "quantization": ["-q"]}.get(name, [])]


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _count(text: str) -> int | str:
    """As in vLLM, 8k is 8000 and 8K is 8192."""
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmg])", text, re.IGNORECASE):
        return int(float(match[1]) * (1024 if match[2].isupper() else 1000) ** ("kmg".index(match[2].lower()) + 1))
    return int(text) if re.fullmatch(r"-?\d+", text) else text


def _json(text: str) -> Any:
    """What is not JSON stays text, for the option's own check to judge."""
    try:
        return json.loads(text)
    except ValueError:
        return text


def _flags_in(path: Path) -> list[str]:
    try:
        settings = yaml.safe_load(path.read_bytes()) or {}
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(settings, dict):
        raise ValueError(f"{path} must map option names to values, as in `max-model-len: 4096`.")
    words = []
    for name, value in settings.items():
        flag = _flag(str(name).lstrip("-"))
        if isinstance(value, bool):
            words.append(flag if value else "--" + f"no-{flag[2:]}".removeprefix("no-no-"))
        elif isinstance(value, list):
            words += [flag, *map(str, value)]
        elif value is not None:
            words.append(f"{flag}={json.dumps(value) if isinstance(value, dict) else value}")
    return words
