"""The server's own options. Each is a flag of `intarsia serve` and `run-batch`."""

import os
import re
from dataclasses import dataclass, field, fields
from typing import Any

from intarsia.serving.config.option_fields import check_options, option
from intarsia.serving.config.parser_names import TOOL_CALL_PARSERS

_URL_PREFIX = re.compile(r"(/[\w.~-]+)*/?", re.ASCII)
_VARIABLE_NAME = re.compile(r"\$\{.+\}|\$\(\w+\)|\$[A-Z_][A-Z0-9_]*|%\w+%")


@dataclass(frozen=True)
class Settings:
    served_model_name: list[str] = field(metadata={"help": "What clients call the model. Default: as it was named."})
    api_key: list[str] | None = field(
        default=None, repr=False, metadata={"help": "Required on all routes but /health."}
    )
    enable_prompt_tokens_details: bool = option(False, "Report cached tokens in usage.")
    chat_template_content_format: str = option("auto", "How a template gets parts.", ("auto", "string", "openai"))
    default_chat_template_kwargs: dict[str, Any] | None = option(
        None, 'Variables for the chat template, as in {"enable_thinking": false}. Those of a request win.'
    )
    # These two are off by default, since a template is a program and processor options can ask for any amount of work.
    trust_request_chat_template: bool = option(False, "Let a request bring its own chat template.")
    trust_request_mm_kwargs: bool = option(False, "Let a request set mm_processor_kwargs.")
    enable_auto_tool_choice: bool = option(False, "Let the model decide whether to call a tool.")
    tool_call_parser: str | None = option(None, "The format of the model's tool calls.", TOOL_CALL_PARSERS)
    # These two are off by default, since each lets a client work out some of the model's weights.
    enable_embed_tokens: bool = option(False, "Offer POST /v1/embed_tokens.")
    enable_hidden_states_layer: bool = option(False, "Let a request set hidden_states_layer or return_attention.")
    # These two are off by default, since each lets one client change the server for all.
    allow_runtime_lora_updating: bool = option(
        False, "Offer the routes that load and unload adapters and soft prompts."
    )
    server_dev_mode: bool = option(False, "Offer the routes that pause the engine, reset its cache and update weights.")
    return_tokens_as_token_ids: bool = option(
        False, "In logprobs, name tokens token_id:N unless a request says not to."
    )
    client_timeout: int = option(30, "Seconds to wait for a client that has stopped sending or reading.", least=1)
    max_stored_response_bytes: int = option(2**28, "For the conversations that /v1/responses remembers.", least=0)
    allowed_origins: list[str] | None = option(None, "The origins of web pages that may call the server, or *.")
    max_waiting_requests: int = option(2**16, "Samples that may be waiting or running; then 429.", least=1)
    max_waiting_bytes: int = option(2**32, "Bytes of bodies, rows and outputs that may be held; then 429.", least=1)
    public_metrics: bool = option(False, "Let /metrics and /load answer without an API key.")
    root_path: str | None = option(None, "The prefix under which a proxy offers the routes, such as /llm.")
    otlp_traces_endpoint: str | None = option(None, "The OpenTelemetry collector that gets a span for each request.")

    def __post_init__(self) -> None:
        check_options(self)
        if self.enable_auto_tool_choice and not self.tool_call_parser:
            raise ValueError("--enable-auto-tool-choice needs --tool-call-parser.")
        if not self.served_model_name or not all(self.served_model_name):
            raise ValueError("--served-model-name is empty.")
        if self.root_path and not _URL_PREFIX.fullmatch(self.root_path):
            raise ValueError(f"--root-path must be a plain path such as /llm, got {self.root_path!r}.")
        if self.api_key is not None:
            _check_keys(self.api_key, "--api-key")

    @classmethod
    def take_from(cls, arguments: dict[str, Any]) -> "Settings":
        """Removes the server's options from `arguments`, which leaves the engine's."""
        given = {}
        for setting in fields(cls):
            value = arguments.pop(setting.name, None)
            if value is not None:
                given[setting.name] = value
        given.setdefault("served_model_name", [arguments["model"]])
        if "api_key" not in given:
            given["api_key"] = _keys_in_environment() or None
        for name in ("allow_runtime_lora_updating", "server_dev_mode"):  # vLLM reads these from the environment.
            if name not in given:
                given[name] = _switch_in_environment(f"VLLM_{name.upper()}")
        return cls(**given)


def _switch_in_environment(variable: str) -> bool:
    text = os.environ.get(variable, "").strip().lower()
    if text in ("1", "true", "yes", "on"):
        return True
    if text in ("", "0", "false", "no", "off"):
        return False
    raise ValueError(f"{variable} must be 1 or 0, got {text!r}.")


def _keys_in_environment() -> list[str]:
    keys = []
    for variable in ("INTARSIA_API_KEY", "VLLM_API_KEY"):
        if variable in os.environ:
            _check_keys([os.environ[variable]], variable)
            keys.append(os.environ[variable])
    return keys


def _check_keys(keys: list[str], source: str) -> None:
    """Refuses a key that is blank, is a variable's name, or cannot be sent.

    A blank key is most often a secret that failed to arrive, and that must not leave the server open.
    """
    if not keys or not all(key.strip() for key in keys):
        raise ValueError(f"{source} is empty. Give a key, or leave it out altogether to serve without one.")
    if any(map(_VARIABLE_NAME.fullmatch, keys)):
        raise ValueError(f"{source} is the name of a variable that nothing has expanded, and anyone could guess it.")
    if any(key != key.strip() for key in keys):
        raise ValueError(f"{source} begins or ends with whitespace, which HTTP strips, so no client could send it.")
