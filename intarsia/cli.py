"""The `intarsia` command."""

import argparse
import functools
import importlib
import json
import logging
import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import Field, fields
from pathlib import Path
from typing import Any

import yaml

from intarsia import __version__
from intarsia.server.settings import Settings
from intarsia.serving.config import IGNORED, LACKING, EngineConfig

_SWITCH = argparse.BooleanOptionalAction
_NAMED = ("soft_prompts", "lora_modules")
_SERVER_FLAGS: dict[str, dict[str, Any]] = {
    "host": {"help": "Default: 127.0.0.1."},
    "port": {"type": int, "help": "Default: 8000."},
    "shutdown_timeout": {"type": int, "help": "Seconds to let requests finish after SIGTERM. Default: no limit."},
    "uvicorn_log_level": {"choices": ("critical", "error", "warning", "info", "debug", "trace")},
    "disable_uvicorn_access_log": {"action": _SWITCH, "help": "Log no line per request."},
}
_BENCH_FLAGS: dict[str, dict[str, Any]] = {
    "url": {"help": "A server of this model to measure, such as http://127.0.0.1:8000."},
    "num_prompts": {"type": int, "help": "Default: 16."},
    "max_concurrency": {"type": int, "help": "Default: all at once."},
    "input_len": {"type": int, "help": "Default: 128."},
    "output_len": {"type": int, "help": "Default: 64."},
    "rows": {"action": _SWITCH, "help": "Send rows in place of tokens."},
    "peer": {"action": _SWITCH, "help": "Also time transformers. Default: if torch has a GPU."},
}


class _Named(argparse.Action):
    """Words that are NAME=PATH, vLLM's {"name": ..., "path": ...}, or a mapping of names to paths."""

    def __call__(self, parser: Any, namespace: Any, words: Any, flag: Any = None) -> None:
        named = vars(namespace).setdefault(self.dest, {})
        for word in words:
            if isinstance(given := _json(word), dict):
                named |= {given["name"]: given["path"]} if given.keys() >= {"name", "path"} else given
            elif all(pair := word.partition("=")):
                named[pair[0]] = pair[2]
            else:
                parser.error(f"{flag} takes NAME=PATH, got {word!r}")


def main(argv: Sequence[str] | None = None) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("intarsia").setLevel(logging.INFO)
    try:
        command, options = parse_arguments(sys.argv[1:] if argv is None else argv)
        if argv is None and command not in ("bench", "doctor") and not options.get("encoders"):
            _keep_torch_out()
        # Each imports only what it needs, so that `doctor` and `compile` run where FastAPI is missing.
        importlib.import_module(f"intarsia.commands.{command.replace('-', '_')}").run(**options)
    except (ValueError, OSError) as error:
        sys.exit(f"intarsia: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def parse_arguments(argv: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """The command, and the options that were given, by name. The command line wins over `--config`."""
    parser = _parser()
    given = vars(parser.parse_args(_plain_words(argv)))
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
    # Each takes the server's flags and drops what it has no use for, so that one config file serves all.
    settings = {"compile": Settings.__annotations__, "bench": Settings.__annotations__.keys() - {"api_key"}}
    unused = [*_SERVER_FLAGS, *settings.get(command, ())] if command != "serve" else []
    given = {name: value for name, value in given.items() if name not in unused}
    return command, given


def serving_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `serve` but for the socket's. A text is read as the flag's value would be."""
    given = {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in given.items()}
    switches = {"true": True, "false": False}
    texts = {name: switches.get(value.lower(), value) for name, value in given.items() if isinstance(value, str)}
    try:
        options = parse_arguments(["serve", *_as_flags(texts)])[1]
    except SystemExit:
        raise ValueError("The options are not those of `intarsia serve`; the line above names the fault.") from None
    options |= {name: value for name, value in given.items() if name not in texts}
    return {name: value for name, value in options.items() if name not in _SERVER_FLAGS}


def _keep_torch_out() -> None:
    """Wherever torch is installed, transformers imports it to read a config, which takes seconds and 200 MB.

    It looks once and remembers. So this is only for a process that is ours, and that runs none of the user's code.
    """
    if "torch" not in sys.modules:
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # or it says that models are unavailable
        sys.modules["torch"] = None  # type: ignore[assignment]
        try:
            importlib.import_module("transformers.utils").is_torch_available()
        finally:
            del sys.modules["torch"]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("intarsia", description="LLM serving on JAX, for tokens and embedding rows.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, about in (
        ("serve", "Serve a model over an OpenAI-compatible API."),
        ("run-batch", "Run a file of requests in OpenAI's batch format, resuming where an earlier run stopped."),
        ("bench", "Measure throughput and latency, in this process or against a server."),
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
        for option, how in _BENCH_FLAGS.items() if name == "bench" else ():
            command.add_argument(_flag(option), **how)
        if name == "run-batch":
            command.add_argument("-i", "--input-file", help="One request per line.")
            command.add_argument("-o", "--output-file", help="One result per line, in the order of finishing.")
        for option, how in _SERVER_FLAGS.items():
            hidden: dict[str, Any] = {} if name == "serve" else {"help": argparse.SUPPRESS}
            command.add_argument(_flag(option), **how | hidden)
        _add_flags(command, [*fields(Settings), *fields(EngineConfig)])
        _add_vllm_flags(command)
    convert = commands.add_parser("convert", help="Write a model as a self-contained Orbax checkpoint.")
    convert.add_argument("model", metavar="MODEL", help="A folder, or a name on the hub.")
    convert.add_argument("folder", metavar="DIR", help="A new or empty folder, or a gs:// path.")
    convert.add_argument(*_flags("quantization"), choices=["int8"], help="Store the weights in 8 bits.")
    _add_flags(convert, [one for one in fields(EngineConfig) if one.name in ("revision", "download_dir", "hf_token")])
    commands.add_parser("doctor", help="Report on this machine, and check and time the kernels on it.")
    return parser


def _plain_words(argv: Sequence[str]) -> list[str]:
    """Spells flags with dashes, and turns vLLM's `--flag.key value` into the JSON that it stands for."""
    words: list[str] = []
    nested: dict[str, Any] = {}
    for word in (rest := iter(argv)):
        word = re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), word)
        if not (dotted := re.fullmatch(r"(--[\w-]+(?:\.\w+)+)(?:=(.*))?", word)):
            words.append(word)
            continue
        *path, key = dotted[1].split(".")
        inner = functools.reduce(lambda outer, step: outer.setdefault(step, {}), path, nested)
        inner[key] = _json(next(rest, "") if dotted[2] is None else dotted[2])
    if both := [flag for flag in nested if any(word.partition("=")[0] == flag for word in words)]:
        raise ValueError(f"Give {both[0]} as a whole or key by key, not both.")
    return words + [f"{flag}={json.dumps(value)}" for flag, value in nested.items()]


def _add_flags(command: argparse.ArgumentParser, options: Sequence[Field[Any]]) -> None:
    readers: dict[Any, Any] = {int: _count, int | None: _count, float: float, dict[str, Any] | None: _json}
    for option in options:
        how: dict[str, Any] = {
            "type": readers.get(option.type, str),
            "metavar": "|".join(option.metadata.get("choices") or ()) or None,
        }
        shown = f" Default: {option.default}." if isinstance(option.default, int | float | str) else ""
        how = {"action": _SWITCH} if option.type is bool else {"nargs": "+"} if "list" in str(option.type) else how
        how = {"nargs": "+", "action": _Named, "metavar": "NAME=PATH"} if option.name in _NAMED else how
        command.add_argument(*_flags(option.name), help=option.metadata["help"] + shown, **how)


def _add_vllm_flags(command: argparse.ArgumentParser) -> None:
    for name in (*IGNORED, *LACKING):
        how = (
            {"action": _SWITCH}
            if name.startswith(("enable_", "disable_", "enforce_", "trust_", "head"))
            else {"type": _json}
        )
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
    if re.fullmatch(r"\w+=\d+(,\w+=\d+)*", text):  # as in the older --limit-mm-per-prompt image=4
        return {name: int(count) for name, count in re.findall(r"(\w+)=(\d+)", text)}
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
    return _as_flags(settings)


def _as_flags(settings: Mapping[Any, Any]) -> list[str]:
    words = []
    for name, value in settings.items():
        flag = _flag(str(name).lstrip("-"))
        if isinstance(value, bool):
            words.append(flag if value else "--" + f"no-{flag[2:]}".removeprefix("no-no-"))
        elif isinstance(value, list):
            words += [flag, *(json.dumps(item) if isinstance(item, dict) else str(item) for item in value)]
        elif value is not None:
            words.append(f"{flag}={json.dumps(value) if isinstance(value, dict) else value}")
    return words
