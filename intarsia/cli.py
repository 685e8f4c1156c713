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
from pathlib import Path
from typing import Any

from intarsia import __version__
from intarsia.commands.config_file import read_config_file
from intarsia.commands.flags import NAMED_PATHS, SOCKET_FLAGS, SWITCH, flags_of, read_json, read_settings, read_switch
from intarsia.ops import host
from intarsia.server.settings import Settings

_SHORT_FLAGS = {"tensor_parallel_size": "-tp", "quantization": "-q", "input_file": "-i", "output_file": "-o"}


def main(argv: Sequence[str] | None = None) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("intarsia").setLevel(logging.INFO)
    try:
        command, options = parse_arguments(sys.argv[1:] if argv is None else argv)
        if command in ("serve", "run-batch", "doctor"):
            host.check_system()  # before an import that only POSIX has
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
        settings = read_config_file(Path(path))
        try:
            given = read_settings(settings, flags_of(given["command"])) | given
        except ValueError as error:
            raise ValueError(f"In {path}, {error}") from None
    if "model_name" in given:
        given["model"] = given.pop("model_name")
    command = given.pop("command")
    if command != "doctor" and "model" not in given:
        parser.error(f"name a model: intarsia {command} MODEL")
    # Each takes the server's flags and drops what it has no use for, so that one config file serves all.
    dropped = {"compile": Settings.__annotations__, "bench": Settings.__annotations__.keys() - {"api_key"}}
    unused = [*SOCKET_FLAGS, *dropped.get(command, ())] if command != "serve" else []
    given = {name: value for name, value in given.items() if name not in unused}
    return command, given


def serving_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `serve` but for the socket's. A text is read as the flag's value would be."""
    given = {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in given.items()}
    if "api_key" in given and given["api_key"] is None:  # a blank in Serve's own YAML
        given["api_key"] = ""
    texts = {name: value for name, value in given.items() if isinstance(value, str)}
    flags = flags_of("serve")
    words = []
    for name, text in texts.items():
        if flags.get(name.removeprefix("no_"), {}).get("action") is SWITCH:
            words.append(_switch_word(name, text))
        else:
            words.append(f"{_flag(name)}={text}")
    try:
        options = parse_arguments(["serve", *words])[1]
    except SystemExit:
        raise ValueError("The options are not those of `intarsia serve`; the line above names the fault.") from None
    options |= {name: value for name, value in given.items() if name not in texts}
    return {name: value for name, value in options.items() if name not in SOCKET_FLAGS}


def _switch_word(name: str, text: str) -> str:
    try:
        is_on = read_switch(text)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    return _flag(name if is_on else f"no_{name}".removeprefix("no_no_"))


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
        for option, flag in flags_of(name).items():
            command.add_argument(*_spellings(option), **flag)
    convert = commands.add_parser("convert", help="Write a model as a self-contained Orbax checkpoint.")
    convert.add_argument("model", metavar="MODEL", help="A folder, or a name on the hub.")
    convert.add_argument("folder", metavar="DIR", help="A new or empty folder, or a gs:// path.")
    convert.add_argument(*_spellings("quantization"), choices=["int8"], help="Store the weights in 8 bits.")
    for option in ("revision", "download_dir", "hf_token"):
        convert.add_argument(_flag(option), **flags_of("serve")[option])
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
        text = next(rest, "") if dotted[2] is None else dotted[2]
        inner[key] = text if path[0] in map(_flag, NAMED_PATHS) else read_json(text)
    if both := [flag for flag in nested if any(word.partition("=")[0] == flag for word in words)]:
        raise ValueError(f"Give {both[0]} as a whole or key by key, not both.")
    return words + [f"{flag}={json.dumps(value)}" for flag, value in nested.items()]


def _spellings(name: str) -> list[str]:
    return [_flag(name), _SHORT_FLAGS[name]] if name in _SHORT_FLAGS else [_flag(name)]


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
