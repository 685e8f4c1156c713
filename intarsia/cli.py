"""Parses the arguments of the `intarsia` command, and runs it."""

import argparse
import importlib
import json
import logging
import os
import re
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from intarsia import __version__
from intarsia.commands.config_file import read_config_file
from intarsia.commands.flag_values import read_json, read_switch
from intarsia.commands.flags import NAMED_PATHS, SOCKET_FLAGS, flags_of, is_switch, read_config_options
from intarsia.commands.logs import capture_other_output, start_logging
from intarsia.ops import host
from intarsia.server.settings import Settings

logger = logging.getLogger(__name__)

_SHORT_FLAGS = {
    "tensor_parallel_size": "-tp",
    "data_parallel_size": "-dp",
    "pipeline_parallel_size": "-pp",
    "decode_context_parallel_size": "-dcp",
    "enable_expert_parallel": "-ep",
    "attention_config": "-ac",
    "compilation_config": "-cc",
    "speculative_config": "-sc",
    "optimization_level": "-O",
    "quantization": "-q",
    "input_file": "-i",
    "output_file": "-o",
}
_DOTTED_FLAG = re.compile(r"(--[\w-]+(?:\.\w+)+)(?:=(.*))?")  # This matches --flag.key and --flag.key=value.
# A blank value for these is most often a variable that failed to arrive. As a host, it would listen on every interface.
_ADDRESSES = ("host", "url", "target")
# These commands take the engine's options. Each has its help here.
_ENGINE_COMMANDS = {
    "serve": "Serve a model over an OpenAI-compatible API.",
    "run-batch": "Run a file of requests in OpenAI's batch format, resuming where an earlier run stopped.",
    "bench": "Measure throughput and latency, in this process or against a server.",
    "compile": "Fill the compile cache, or with --target, compile for hardware that is not attached.",
}


def main(argv: Sequence[str] | None = None) -> None:
    try:
        command, options = parse_arguments(sys.argv[1:] if argv is None else argv)
    except (ValueError, OSError) as error:
        sys.exit(f"intarsia: {error}")
    run_command(command, options, is_own_process=argv is None)  # With arguments, another program is calling us.


def run_command(command: str, options: dict[str, Any], is_own_process: bool) -> None:
    log_format = options.get("log_format", "text")
    start_logging(log_format, _replica_rank(options))
    if is_own_process:
        capture_other_output()
    try:
        if command in ("serve", "run-batch", "doctor"):
            host.check_system()  # This comes before they import modules that only POSIX has.
        if command == "serve" and (replicas := options.pop("data_parallel_size", 1)) != 1:
            launch = importlib.import_module("intarsia.commands.replicas.launch")
            return launch.serve_replicas(replicas, options, partial(run_command, command, is_own_process=True))
        options.pop("log_format", None)
        may_need_torch = command in ("bench", "doctor") or options.get("encoders") or options.get("hooks")
        if is_own_process and not may_need_torch:
            hide_torch_from_transformers()
        # Import only this command's module, so that `doctor` and `compile` run where FastAPI is missing.
        module = importlib.import_module(f"intarsia.commands.{command.replace('-', '_')}")
        if is_own_process:
            capture_other_output()
        module.run(**options)
    except (ValueError, OSError) as error:
        if log_format == "text" and "unix_socket" not in options:
            sys.exit(f"intarsia: {error}")
        logger.error("%s", error)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)


def _replica_rank(options: Mapping[str, Any]) -> int | None:
    """Returns which replica this process is, if it is one. A replica's socket is named for its rank."""
    return int(Path(options["unix_socket"]).name) if "unix_socket" in options else None


def parse_arguments(argv: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """Returns the command, and the options that were given, by name. The command line wins over `--config`."""
    parser = _build_parser()
    options = vars(parser.parse_args(_normalize_arguments(argv)))
    command = options.pop("command")
    if "model_name" in options:
        model = options.pop("model_name")
        if options.setdefault("model", model) != model:
            raise ValueError(f"Two models are named: {model} and {options['model']}.")
    for config_path in reversed(options.pop("config", [])):
        options = _options_in_config_file(config_path, command) | options
    for name in _ADDRESSES:
        if name in options and not options[name].strip():
            raise ValueError(f"{_flag(name)} is empty. Give a value, or leave it out for the default.")
    if command != "doctor" and "model" not in options:
        parser.error(f"name a model: intarsia {command} MODEL")
    unused = _unused_options(command)
    return command, {name: value for name, value in options.items() if name not in unused}


def serving_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Reads options that were given in Python as `intarsia serve` would, and drops those of the socket.

    A text or a path is parsed as its flag's value. Any other value is passed on as it is.
    """
    flags = flags_of("serve")
    arguments = []
    typed_options = {}
    for name, value in given.items():
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if name == "api_key" and value is None:
            value = ""  # It was left blank in Ray Serve's YAML, which must not leave the server open.
        if not isinstance(value, str):
            typed_options[name] = value
        elif is_switch(name, flags):
            arguments.append(_switch_argument(name, value))
        else:
            arguments.append(f"{_flag(name)}={value}")
    try:
        _, options = parse_arguments(["serve", *arguments])
    except SystemExit:
        raise ValueError("The options are not those of `intarsia serve`; the line above names the fault.") from None
    options |= typed_options
    return {name: value for name, value in options.items() if name not in SOCKET_FLAGS}


def _options_in_config_file(path: str, command: str) -> dict[str, Any]:
    try:
        return read_config_options(read_config_file(Path(path).expanduser()), flags_of(command))
    except ValueError as error:
        raise ValueError(f"In {path}, {error}") from None


def _unused_options(command: str) -> set[str]:
    """Returns the server's options that a command has no use for.

    Each command takes them and drops them, so that one config file serves all.
    """
    if command == "serve":
        return set()
    unused = set(SOCKET_FLAGS) - {"log_format"}
    server_settings = set(Settings.__annotations__)
    if command == "compile":
        unused |= server_settings
    elif command == "bench":
        unused |= server_settings - {"api_key"}
    return unused


def _switch_argument(name: str, text: str) -> str:
    """Turns a switch and its value, such as "false", into `--name` or `--no-name`."""
    try:
        is_on = read_switch(text)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    if is_on:
        return _flag(name)
    if name.startswith("no_"):
        return _flag(name.removeprefix("no_"))
    return _flag(f"no_{name}")


def hide_torch_from_transformers() -> None:
    """Keeps transformers from importing torch to read a config, which takes seconds and 200 MB.

    transformers looks for torch once and remembers the answer. So do this only in a process that is ours, and that
    runs none of the user's code.
    """
    if "torch" in sys.modules:
        return
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # Otherwise it warns that models are unavailable.
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        importlib.import_module("transformers.utils").is_torch_available()
    finally:
        del sys.modules["torch"]


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("intarsia", description="LLM serving on JAX, for tokens and embedding rows.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for command, help_text in _ENGINE_COMMANDS.items():
        subparser = commands.add_parser(
            command,
            help=help_text,
            usage=f"intarsia {command} MODEL [options]",
            argument_default=argparse.SUPPRESS,  # A default here would override the config file.
            allow_abbrev=False,
        )
        _add_engine_arguments(subparser, command)
    convert = commands.add_parser("convert", help="Write a model as a self-contained Orbax checkpoint.")
    _add_convert_arguments(convert)
    commands.add_parser("doctor", help="Report on this machine, and check and time the kernels on it.")
    return parser


def _add_engine_arguments(parser: argparse.ArgumentParser, command: str) -> None:
    parser.add_argument("model_name", nargs="?", metavar="MODEL", help="A folder, or a name on the hub.")
    parser.add_argument(
        "--config", action="append", metavar="FILE", help="A YAML file of these options. Later files and flags win."
    )
    for name, flag in flags_of(command).items():
        parser.add_argument(*_long_and_short_flags(name), **flag)


def _add_convert_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="A folder, or a name on the hub.")
    parser.add_argument("folder", metavar="DIR", help="A new or empty folder, or a gs:// path.")
    parser.add_argument(*_long_and_short_flags("quantization"), choices=["int8"], help="Store the weights in 8 bits.")
    serve_flags = flags_of("serve")
    for name in ("revision", "download_dir", "hf_token"):
        parser.add_argument(_flag(name), **serve_flags[name])


def _normalize_arguments(argv: Sequence[str]) -> list[str]:
    """Writes every flag with dashes, and turns vLLM's `--flag.key value` into `--flag={"key": value}`."""
    arguments: list[str] = []
    json_flags: dict[str, Any] = {}
    remaining = iter(argv)
    for argument in remaining:
        argument = re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), argument)
        dotted = _DOTTED_FLAG.fullmatch(_with_long_flag(argument))
        if not dotted:
            arguments.append(argument)
            continue
        dotted_flag, text = dotted.groups()
        if text is None:
            text = next(remaining, "")
        _set_dotted_flag(json_flags, dotted_flag, text)

    whole_flags = {argument.partition("=")[0] for argument in arguments}
    for flag, value in json_flags.items():
        if flag in whole_flags:
            raise ValueError(f"Give {flag} as a whole or key by key, not both.")
        arguments.append(f"{flag}={json.dumps(value)}")
    return arguments


def _with_long_flag(argument: str) -> str:
    """Turns `-cc.key` into `--compilation-config.key`. vLLM takes `--cc.key` too."""
    flag, dot, rest = argument.partition(".")
    for name, short_flag in _SHORT_FLAGS.items():
        if flag in (short_flag, f"-{short_flag}"):
            return _flag(name) + dot + rest
    return argument


def _set_dotted_flag(json_flags: dict[str, Any], dotted_flag: str, text: str) -> None:
    """Sets `json_flags["--flag"]["a"]["b"]` for the flag `--flag.a.b`."""
    flag, *parent_keys, last_key = dotted_flag.split(".")
    target = json_flags.setdefault(flag, {})
    for key in parent_keys:
        target = target.setdefault(key, {})
        if not isinstance(target, dict):
            raise ValueError(f"{dotted_flag} sets a key of {key}, which has been given a value.")
    is_path = flag in map(_flag, NAMED_PATHS)  # A path is text even if it looks like JSON.
    target[last_key] = text if is_path else read_json(text)


def _long_and_short_flags(name: str) -> list[str]:
    flags = [_flag(name)]
    if name in _SHORT_FLAGS:
        flags.append(_SHORT_FLAGS[name])
    return flags


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
