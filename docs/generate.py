"""Writes api.md, flags.md and the table in models.md from the code: `make docs`. A test checks that all are current."""

import argparse
import dataclasses
import enum
import importlib
import inspect
import re
import sys
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock, patch

import intarsia
import intarsia.client
from docs.flag_notes import NOTES
from docs.model_types import models_page
from intarsia.commands.flags import SOCKET_FLAGS, SWITCH, Flag, flags_of
from intarsia.server.settings import Settings
from intarsia.serving.config.engine import EngineConfig
from intarsia.serving.inputs.multimodal.placed_rows import PlacedRows
from intarsia.serving.service import ModelConfig
from intarsia.serving.types.display import PromptStrip, Stretch
from intarsia.serving.types.outputs import RequestMetrics
from intarsia.serving.types.pooling_outputs import ClassificationOutput, EmbeddingOutput, PoolingOutput, ScoringOutput

# Users get these from public methods, and do not import them.
RETURNED = [EmbeddingOutput, ModelConfig, PromptStrip, RequestMetrics, Stretch]
RETURNED += [ClassificationOutput, PoolingOutput, ScoringOutput]
# Users import these for annotations, but get them from a method.
NEVER_CALLED = [intarsia.Session]
_SECTION = re.compile(r"^(Args|Attributes|Returns|Yields|Raises):\n", re.MULTILINE)


def public_objects() -> dict[str, list[Any]]:
    """Returns the public classes and functions, by the heading that they stand under."""
    with patch.dict(sys.modules, dict.fromkeys(["ray", "ray.data", "ray.exceptions", "ray.serve"], MagicMock())):
        ray = importlib.import_module("intarsia.ray")
    by_heading = {
        f"`{module.__name__}`": [getattr(module, name) for name in module.__all__]
        for module in (intarsia, intarsia.client, ray)
    }
    by_heading["`intarsia`"].sort(key=lambda subject: subject is not intarsia.LLM)  # Most readers look for `LLM`.
    by_heading["`intarsia`"].append(intarsia.TableStage)
    return by_heading | {"Types that are only returned": RETURNED}


def methods_of(cls: type) -> Iterator[Callable[..., Any]]:
    own_classes = [base for base in reversed(cls.__mro__) if base is cls or base is PlacedRows]
    for name, member in (item for base in own_classes for item in vars(base).items()):
        if name.startswith("_") and name != "__call__":
            continue
        if isinstance(member, property):
            yield member.fget
        elif isinstance(member, classmethod | staticmethod):
            yield member.__func__
        elif inspect.isfunction(member):
            yield member


def api_page() -> str:
    blocks = ["# Python reference", "<!-- `make docs` writes this page from the docstrings. -->"]
    groups = public_objects()
    for heading, subjects in groups.items():
        links = (f"[{subject.__name__}](#{subject.__name__.lower()})" for subject in subjects)
        blocks.append(f"{heading}: {', '.join(links)}.")
    for heading, subjects in groups.items():
        blocks.append(f"## {heading}")
        for subject in subjects:
            blocks += f"### {subject.__name__}", *_entry(subject, subject.__name__)
            for method in methods_of(subject) if inspect.isclass(subject) else ():
                is_property = isinstance(inspect.getattr_static(subject, method.__name__), property)
                blocks.append(f"#### `{subject.__name__}.{method.__name__}`")
                blocks += _entry(method, None if is_property else method.__name__)
    return re.sub(r"\bdocs/([\w-]+\.md)", r"[\g<0>](\1)", "\n\n".join(blocks) + "\n")


def _entry(subject: Any, called_as: str | None) -> Iterator[str]:
    is_callable = inspect.isfunction(subject.__init__ if inspect.isclass(subject) else subject)
    is_callable &= subject not in NEVER_CALLED
    if called_as and is_callable and not isinstance(subject, enum.EnumType):
        yield textwrap.fill(_call(subject, called_as), 120, initial_indent=" " * 4, subsequent_indent=" " * 8)
    summary, *sections = _SECTION.split(inspect.cleandoc(subject.__doc__))
    yield summary.strip()
    for title, indented in zip(sections[::2], sections[1::2], strict=True):
        text = textwrap.dedent(indented).strip()
        if title in ("Returns", "Yields"):
            yield f"**{title}:** {text}"
        else:
            lead = "- **Raises** " if title == "Raises" else "- "
            yield re.sub(r"^([\w*]+): ", rf"{lead}`\1`: ", text, flags=re.MULTILINE).replace("\n    ", "\n  ")


def _call(subject: Any, name: str) -> str:
    """Writes a signature without its annotations, since their text depends on the version of Python."""
    signature = inspect.signature(subject.__init__ if inspect.isclass(subject) else subject)
    parameters = [one.replace(annotation=one.empty) for one in signature.parameters.values()]
    parameters = [one for one in parameters if one.name not in ("self", "cls")]
    call = f"{name}{inspect.Signature(parameters)}".replace("<factory>", "...")
    call = re.sub(r"<([\w.]+): \w+>", r"\1", call)  # This unwraps a member of an enum.
    return f"await {call}" if inspect.iscoroutinefunction(subject) else call


def flags_page() -> str:
    serve = flags_of("serve")
    groups = {
        "The engine": {one.name: serve[one.name] for one in dataclasses.fields(EngineConfig)},
        "The server": SOCKET_FLAGS | {one.name: serve[one.name] for one in dataclasses.fields(Settings)},
    }
    for command in ("run-batch", "bench", "compile"):
        groups[f"`{command}`"] = {name: flag for name, flag in flags_of(command).items() if name not in serve}
    blocks = [
        "# Flags",
        "<!-- `make docs` writes this page from the flags, and from flag_notes.py beside it. -->",
        "The engine's flags are also keywords of `LLM`, with underscores. [Configuration](options.md) explains how to\n"
        "write values and config files.",
    ]
    assert NOTES.keys() <= serve.keys(), "A note is for a flag that does not exist."
    for heading, flags in groups.items():
        rows = [_row(name, flag) for name, flag in flags.items() if flag["help"] != argparse.SUPPRESS]
        blocks += f"## {heading}", "\n".join(["| Flag | Meaning |", "|---|---|", *rows])
    return "\n\n".join(blocks) + "\n"


def _row(name: str, flag: Flag) -> str:
    meaning = flag["help"]
    choices = flag.get("choices") or (flag.get("metavar") or "").split("|")
    if len(choices) > 1:
        meaning += f" One of {', '.join(f'`{choice}`' for choice in choices)}."
    if name in NOTES:
        meaning += f" {NOTES[name]}"
    prefix = "--[no-]" if flag.get("action") is SWITCH else "--"
    return f"| `{prefix}{name.replace('_', '-')}` | {meaning} |"


PAGES = {"api.md": api_page, "flags.md": flags_page, "models.md": models_page}

if __name__ == "__main__":
    for page, make in PAGES.items():
        (Path(__file__).parent / page).write_text(make())
