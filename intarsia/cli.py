"""The `intarsia` command."""

import argparse
import json
import logging
import os
import re
import socket
import sys
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml

from intarsia import __version__
from intarsia.serving.config import IGNORED, LACKING, EngineConfig

logger = logging.getLogger(__name__)


def main(argv: Sequence[str] | None = None) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("intarsia").setLevel(logging.INFO)
    try:
        _serve(**parse_arguments(sys.argv[1:] if argv is None else argv))
    except (ValueError, OSError) as error:
        sys.exit(f"intarsia: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def parse_arguments(argv: Sequence[str]) -> dict[str, Any]:
    """The options that were given, by name. The command line wins over `--config`."""
    parser = _parser()
    words = [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), word) for word in argv]
    given = vars(parser.parse_args(words))
    if path := given.pop("config", None):
        from_file, unknown = parser.parse_known_args(["serve", *_flags_in(Path(path))])
        if unknown:
            raise ValueError(f"{path} has a setting that is unknown or has too many values: {unknown[0].lstrip('-')}")
        given = vars(from_file) | given
    if "model_name" in given:
        given["model"] = given.pop("model_name")
    if "model" not in given:
        parser.error("name a model: intarsia serve MODEL")
    del given["command"]
    return given


def _serve(
    host: str = "127.0.0.1",
    port: int = 8000,
    served_model_name: Sequence[str] = (),
    api_key: Sequence[str] = (),
    enable_prompt_tokens_details: bool = False,
    uvicorn_log_level: str = "info",
    disable_uvicorn_access_log: bool = False,
    **engine_args: Any,
) -> None:
    options = EngineConfig.from_arguments(**engine_args)
    keys = list(api_key) or [key for name in ("INTARSIA_API_KEY", "VLLM_API_KEY") if (key := os.environ.get(name))]
    if not all(keys):
        raise ValueError("--api-key is empty.")
    # Bound before the model loads, so that a port in use shows at once; it accepts only when all is compiled.
    with _bind(host, port) as listener:
        import uvicorn

        from intarsia.server.app import create_app
        from intarsia.server.settings import Settings
        from intarsia.serving.service import Service

        settings = Settings(list(served_model_name) or [options.model], keys, enable_prompt_tokens_details)
        app = create_app(Service(options), settings)
        config = uvicorn.Config(app, log_level=uvicorn_log_level, access_log=not disable_uvicorn_access_log)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.listen(config.backlog)
        logger.info("Serving on http://%s:%d", f"[{host}]" if ":" in host else host, listener.getsockname()[1])
        uvicorn.Server(config).run([listener])


def _bind(host: str, port: int) -> socket.socket:
    # With the protocol named, asyncio switches Nagle's algorithm off, which would delay each streamed token.
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    # SO_REUSEADDR gets past the last server's closing connections, but also lets two starting servers share a port.
    for reuse in (0, 1):
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, reuse)
        try:
            listener.bind((host, port))
            return listener
        except (OSError, OverflowError) as error:
            cause = str(error)
    listener.close()
    raise OSError(f"Cannot listen on {host}:{port} ({cause}). Choose another --host or --port.")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("intarsia", description="LLM serving on JAX, for tokens and embedding rows.")
    parser.add_argument("--version", action="version", version=__version__)
    serve = parser.add_subparsers(dest="command", required=True).add_parser(
        "serve",
        help="Serve a model over an OpenAI-compatible API.",
        usage="intarsia serve MODEL [options]",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    switch = argparse.BooleanOptionalAction
    serve.add_argument("model_name", nargs="?", metavar="MODEL", help="A folder, or a name on the Hugging Face hub.")
    serve.add_argument("--config", metavar="FILE", help="A YAML file of these options. Flags win over it.")
    serve.add_argument("--host", help="Default: 127.0.0.1.")
    serve.add_argument("--port", type=int, help="Default: 8000.")
    serve.add_argument("--served-model-name", nargs="+", metavar="NAME", help="What clients call the model.")
    serve.add_argument("--api-key", nargs="+", metavar="KEY", help="Require one of these on all routes but /health.")
    serve.add_argument("--enable-prompt-tokens-details", action=switch, help="Report cached tokens in usage.")
    serve.add_argument("--uvicorn-log-level", choices=("critical", "error", "warning", "info", "debug", "trace"))
    serve.add_argument("--disable-uvicorn-access-log", action=switch, help="Log no line per request.")

    readers: dict[Any, Any] = {int: _count, int | None: _count, float: float, dict[str, Any] | None: _json}
    for option in fields(EngineConfig):
        how: dict[str, Any] = {
            "type": readers.get(option.type, str),
            "choices": option.metadata.get("choices"),
        }
        shown = f" Default: {option.default}." if isinstance(option.default, int | float | str) else ""
        serve.add_argument(
            _flag(option.name),
            help=option.metadata["help"] + shown,
            **({"action": switch} if option.type is bool else how),
        )
    for name in (*IGNORED, *LACKING):
        flags = _flag(name), *{"tensor_parallel_size": ["-tp"], "quantization": ["-q"]}.get(name, [])
        if name.startswith(("enable_", "disable_", "enforce_", "trust_")):
            serve.add_argument(*flags, action=switch, help=argparse.SUPPRESS)
        else:
            serve.add_argument(*flags, type=_json, help=argparse.SUPPRESS)
    return parser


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
