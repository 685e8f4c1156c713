"""Describes the public interface, as a set of facts about each subject: a name, a parameter, a flag, a field.

It looks only where a user can, so that moving or renaming internals changes no fact.
"""

import argparse
import dataclasses
import enum
import importlib.util
import inspect
import json
import re
import sys
import typing
from collections import defaultdict
from contextlib import suppress
from importlib.metadata import entry_points
from pathlib import Path
from unittest import mock

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

import intarsia
import intarsia.client
from tests.conftest import SMALL
from tests.support.serving import serve_in_process

RECORD = Path(__file__).with_name("interface.json")
# A fact that begins so is a demand on the caller. It may go, and no subject may gain one.
REQUIRES = "requires "
SPECIAL_METHODS = ("__call__", "__enter__", "__exit__", "__len__", "_repr_html_")


def incompatibilities(released, current):
    """What would break a user of the release. Additions do not."""
    found = []
    for subject, facts in released.items():
        if subject not in current:
            found.append(f"{subject} is gone")
            continue
        lost = set(facts) - set(current[subject])
        gained = set(current[subject]) - set(facts)
        found += [f"{subject} no longer {fact}" for fact in sorted(lost) if not fact.startswith(REQUIRES)]
        found += [f"{subject} now {fact}" for fact in sorted(gained) if fact.startswith(REQUIRES)]
    return found


def describe_python(llm):
    """`llm` is any running model. What it returns is named by the way to it, since those classes are internal."""
    facts = defaultdict(set)
    facts["intarsia"] |= {f"has {name}" for name in ("TableStage", "__version__") if hasattr(intarsia, name)}
    _describe_class(facts, "intarsia.TableStage", intarsia.TableStage)
    for module in (intarsia, intarsia.client, _import_without_ray("intarsia.ray")):
        for name in module.__all__:
            facts[module.__name__].add(f"exports {name}")
            value = getattr(module, name)
            describe = _describe_class if inspect.isclass(value) else _describe_function
            describe(facts, f"{module.__name__}.{name}", value)

    outputs = llm.generate("a", intarsia.SamplingParams(max_tokens=1), use_tqdm=False)
    [embedded] = llm.embed("a", use_tqdm=False)
    strip = llm.draw("a")
    returned = {
        "llm.model_config": llm.model_config,
        "llm.generate()": outputs,
        "llm.generate()[0].metrics": outputs[0].metrics,
        "llm.embed()[0].outputs": embedded.outputs,
        "llm.draw()": strip,
        "llm.draw().stretches[0]": strip.stretches[0],
        "InputError()": intarsia.InputError("message"),
    }
    for subject, value in returned.items():
        _describe_members(facts, subject, type(value))
        facts[subject] |= {f"has {name}" for name in getattr(value, "__dict__", ()) if not name.startswith("_")}
    return facts


def _import_without_ray(name):
    spec = importlib.util.find_spec(name)
    module = importlib.util.module_from_spec(spec)
    with pytest.MonkeyPatch.context() as patch:
        for stub in ("ray", "ray.data", "ray.exceptions", "ray.serve"):
            patch.setitem(sys.modules, stub, mock.MagicMock())
        spec.loader.exec_module(module)
    return module


def _describe_class(facts, subject, cls):
    if issubclass(cls, enum.Enum):
        facts[subject] |= {f"has {member.name} = {member.value}" for member in cls}
    elif typing.is_typeddict(cls):
        facts[subject] |= {f"takes {key}" for key in cls.__required_keys__ | cls.__optional_keys__}
        facts[subject] |= {REQUIRES + key for key in cls.__required_keys__}
    else:
        _describe_members(facts, subject, cls)
        if inspect.isfunction(cls.__init__):
            _describe_function(facts, f"{subject}()", cls.__init__)


def _describe_members(facts, subject, cls):
    # What a built-in base brings depends on the version of Python, so only the base is named.
    built_in = [base for base in cls.__mro__ if base.__module__ == "builtins" and base is not object]
    facts[subject] |= {f"derives from {base.__name__}" for base in built_in}
    if dataclasses.is_dataclass(cls):
        facts[subject].add("is a dataclass")
        facts[subject] |= {f"has {field.name}" for field in dataclasses.fields(cls) if not field.name.startswith("_")}
    for name in set(dir(cls)).difference(*map(dir, built_in)):
        if name in SPECIAL_METHODS:
            facts[subject].add(f"has {name}")
        if name.startswith("_") and name != "__call__":
            continue
        facts[subject].add(f"has {name}")
        member = getattr(cls, name)
        if inspect.isfunction(member) or inspect.ismethod(member):
            _describe_function(facts, f"{subject}.{name}", member)


def _describe_function(facts, subject, function):
    own = facts[subject]
    own.add("is awaited" if inspect.iscoroutinefunction(function) else "is called without await")
    parameters = [one for one in inspect.signature(function).parameters.values() if one.name != "self"]
    for position, one in enumerate(parameters):
        if one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD):
            own.add(f"takes any {one.kind.description} arguments")
            continue
        if one.kind != one.KEYWORD_ONLY:
            own.add(f"takes {one.name} at position {position}")
        if one.kind != one.POSITIONAL_ONLY:
            own.add(f"takes {one.name} by keyword")
        own.add(REQUIRES + one.name if one.default is one.empty else f"defaults to {one.name}={one.default!r}")


def describe_commands():
    """Each command's arguments, hidden ones too, and which of `serve`'s flags are also keywords of the engine."""
    facts = defaultdict(set)
    parser = _command_parser()
    _describe_parser(facts, "intarsia", parser)
    [commands] = [action.choices for action in parser._actions if action.nargs == argparse.PARSER]
    for name, command in commands.items():
        _describe_parser(facts, f"intarsia {name}", command)
    for flag in commands["serve"]._option_string_actions:
        keyword = flag.lstrip("-").replace("-", "_")
        # A stage checks its options as `LLM` does, and starts no engine.
        with suppress(ValueError):
            intarsia.TableStage(**{keyword: None} | {"model": "any"})
            facts["engine options"].add(f"takes {keyword}")
    return facts


def _command_parser():
    [script] = entry_points(group="console_scripts", name="intarsia")
    with mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as shown, suppress(SystemExit):
        script.load()(["--help"])
    return shown.call_args.args[0]


def _describe_parser(facts, command, parser):
    positionals = [action for action in parser._actions if not action.option_strings]
    for action in parser._actions:
        names = action.option_strings or [f"argument {positionals.index(action)}"]
        own = {f"takes the value {choice}" for choice in action.choices or ()}
        if "|" in (action.metavar or ""):
            own |= {f"takes the value {choice}" for choice in action.metavar.split("|")}
        if action.nargs in (0, "?", "*"):
            own.add("stands without a value")
        if action.nargs != 0:
            own.add("takes a value")
        if action.nargs in ("+", "*"):
            own.add("takes several values")
        # A default of several words is prose, which may be reworded.
        own |= {f"defaults to {value}" for value in re.findall(r"Default: (\S+)\.$", action.help or "")}
        for name in names:
            facts[f"{command} {name}"] |= own
        facts[command] |= {REQUIRES + names[0]} if action.required else set()


def serve(folder, log):
    flags = [f"--{name}={value}" for name, value in SMALL.items() if name != "use_tqdm_on_load"]
    flags += ["--enable-embed-tokens", "--enable-prompt-tokens-details"]
    return serve_in_process([sys.executable, "-m", "intarsia", "serve", folder, *flags], log)


def describe_openapi(document):
    facts = defaultdict(set)

    def describe_schema(subject, schema, is_request):
        own = facts[subject]
        if "$ref" in schema:
            describe_schema(subject, document["components"]["schemas"][schema["$ref"].split("/")[-1]], is_request)
        for choice in schema.get("anyOf", []) + schema.get("oneOf", []):
            describe_schema(subject, choice, is_request)
        if schema.get("type", "null") != "null":
            own.add(f"may be of type {schema['type']}")
        values = [schema["const"]] if "const" in schema else schema.get("enum", [])
        own |= {f"may be {json.dumps(value)}" for value in values}
        if is_request and schema.get("default") is not None:
            own.add(f"defaults to {json.dumps(schema['default'])}")
        own |= {(REQUIRES if is_request else "always has ") + name for name in schema.get("required", ())}
        if schema.get("items"):
            describe_schema(f"{subject}[]", schema["items"], is_request)
        for name, field in schema.get("properties", {}).items():
            describe_schema(f"{subject}.{name}", field, is_request)

    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            route = f"{method.upper()} {path}"
            facts[route] |= {f"may answer {status}" for status in operation["responses"]}
            for content in operation.get("requestBody", {}).get("content", {}).values():
                describe_schema(f"{route} request", content.get("schema", {}), is_request=True)
            for content in operation["responses"]["200"].get("content", {}).values():
                describe_schema(f"{route} response", content.get("schema", {}), is_request=False)
    return facts


def describe_answers(url):
    """Real answers, which have more fields than the OpenAPI document lists."""
    facts = defaultdict(set)

    def describe_json(subject, value):
        own = facts[subject]
        if value is not None:
            own.add(f"is of type {type(value).__name__}")
        if subject.endswith(".object"):
            own.add(f"is {value}")
        if isinstance(value, list):
            for item in value:
                describe_json(f"{subject}[]", item)
        if isinstance(value, dict):
            for name, item in value.items():
                # Tables of logprobs have the token or its id as their keys.
                describe_json(f"{subject}.{'*' if name == 'a' or name.isdigit() else name}", item)

    # Only the token "a" is ever drawn or scored, whatever the model's weights.
    [token] = httpx.post(f"{url}/tokenize", json={"prompt": "a", "add_special_tokens": False}).json()["tokens"]
    rich = {"max_tokens": 2, "allowed_token_ids": [token], "return_token_ids": True, "return_hidden_states": "last"}
    rich |= {"use_beam_search": False}
    completion = rich | {"prompt": "aa", "logprobs": 0}
    chat = rich | {"messages": [{"role": "user", "content": "a"}], "logprobs": True, "top_logprobs": 1}
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    requests = {
        "POST /v1/completions": completion | {"prompt_logprobs": 0},
        "POST /v1/completions streamed": completion | streamed,
        "POST /v1/completions refused": {"prompt": "a", "temperature": -1},
        "POST /v1/chat/completions": chat | {"prompt_logprobs": 0},
        "POST /v1/chat/completions streamed": chat | streamed,
        "POST /v1/embeddings": {"input": "a"},
        "POST /v1/embed_tokens": {"input": "a"},
        "POST /tokenize": {"prompt": "a", "return_token_strs": True},
        "POST /detokenize": {"tokens": [token]},
    }
    requests |= dict.fromkeys(["GET /v1/models", "GET /version", "GET /health", "GET /ping", "POST /ping", "GET /docs"])
    for subject, body in requests.items():
        method, path = subject.split()[:2]
        response = httpx.request(method, url + path, json=body, timeout=60)
        facts[subject].add(f"answers {response.status_code}")
        facts[subject] |= {f"sends the header {name}" for name in response.headers if name.startswith("x-")}
        for event in re.findall(r"^data: (\{.*)", response.text, re.MULTILINE):
            describe_json(f"{subject} event", json.loads(event))
        if response.headers.get("content-type") == "application/json":
            describe_json(f"{subject} body", response.json())
    for path, body in {"/v1/completions": {"prompt": "a"}, "/v1/embeddings": {"input": "a"}}.items():
        if httpx.post(url + path, json=body, timeout=60).json()["usage"]["prompt_tokens"] == 2:
            facts[f"POST {path}"].add("puts a BOS before a text by default")
    return facts


def describe_metrics(text):
    facts = defaultdict(set)
    for family in text_string_to_metric_families(text):
        facts[family.name].add(f"is a {family.type}")
        for sample in family.samples:
            facts[family.name] |= {f"has the label {label}" for label in sample.labels}
            if "finished_reason" in sample.labels:
                facts[family.name].add(f"counts {sample.labels['finished_reason']}")
    return facts
