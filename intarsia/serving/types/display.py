"""Shows prompts and outputs briefly, as text and as HTML, in which whatever a user or a model wrote is escaped."""

import reprlib
from collections.abc import Sequence, Sized
from dataclasses import dataclass, fields
from html import escape
from typing import Any, ClassVar, NamedTuple, TypeVar

Item = TypeVar("Item")

_MAX_IN_TABLE = 50  # A table has at most this many prompts, and this many samples of each.
_MAX_PRINTED = 10  # A list prints at most this many items.
_MAX_PRINTED_CHARACTERS = 400
_MAX_CHARACTERS = 2000
_CELL_STYLE = "text-align:left;vertical-align:top;white-space:pre-wrap"
# The colours are translucent, so that they suit light and dark themes.
_COLOURS = {
    "text": "#8882",
    "rows": "#e8803055",
    "image": "#3090e055",
    "video": "#20b0b055",
    "audio": "#40b06055",
    "kv_prefix": "#a050d055",
}
_UNITS = {
    "text": "ids",
    "rows": "rows",
    "image": "image rows",
    "video": "video rows",
    "audio": "audio rows",
    "kv_prefix": "keys and values",
}


class Stretch(NamedTuple):
    """Spans a prompt's neighbouring positions of one kind, within one prefill chunk or within the cached prefix.

    Attributes:
        kind: "text", "rows", "image", "video", "audio" or "kv_prefix".
        start: The first position.
        end: The position after the last.
        text: The decoded tokens. None for the other kinds, and if no tokenizer is loaded.
    """

    kind: str
    start: int
    end: int
    text: str | None = None

    @property
    def label(self) -> str:
        """Returns the text, shortened if it is long. Without a text, it returns a count such as "[5 rows]"."""
        if self.text is not None:
            return _shortened(self.text)
        return f"[{self.end - self.start} {_UNITS[self.kind]}]"


@dataclass(frozen=True, repr=False)
class PromptStrip:
    """Shows a prompt as the engine would take it now, if it ran alone. In a notebook it is a coloured strip.

    Attributes:
        stretches: The whole prompt, in order.
        cached: How many positions would come from the prefix cache.
        chunk_starts: The first position of each prefill chunk.
    """

    stretches: list[Stretch]
    cached: int
    chunk_starts: list[int]

    def __repr__(self) -> str:
        body = ""
        for stretch in self.stretches:
            if stretch.start in self.chunk_starts:
                body += "|"
            body += stretch.label
        return f"{self._caption()}\n{body}"

    def _repr_html_(self) -> str:
        strip = "".join(self._stretch_html(stretch) for stretch in self.stretches)
        return (
            f'<div style="font-family:monospace;white-space:pre-wrap;line-height:2">{strip}</div>'
            f"<small>{self._caption()}. What is cached is underlined, and a red bar starts a chunk.</small>"
        )

    def _stretch_html(self, stretch: Stretch) -> str:
        style = f"background:{_COLOURS[stretch.kind]};padding:2px"
        if stretch.end <= self.cached:
            style += ";opacity:.55;text-decoration:underline"
        if stretch.start in self.chunk_starts:
            style += ";border-left:3px solid #d33"
        title = f"{stretch.kind}: {stretch.start} to {stretch.end}"
        return f'<span title="{title}" style="{style}">{escape(stretch.label)}</span>'

    def _caption(self) -> str:
        positions = self.stretches[-1].end
        chunks = len(self.chunk_starts)
        noun = "chunk" if chunks == 1 else "chunks"
        return f"{positions} positions: {self.cached} cached, then {chunks} {noun}"


class Tabular:
    """Makes a prompt's result show as a table in a notebook, alone or among `Outputs`."""

    _COLUMNS: ClassVar[tuple[str, ...]]

    def _records(self) -> list[tuple[str, ...]]:
        raise NotImplementedError

    def _repr_html_(self) -> str:
        return _table_of([self])


class Outputs(list[Item]):
    """Lists the results of a call. It prints only its first few, and shows as a table, as do its slices and sums."""

    def __getitem__(self, which: Any) -> Any:
        picked = super().__getitem__(which)
        return Outputs(picked) if isinstance(which, slice) else picked

    def __add__(self, other: list[Any]) -> "Outputs[Any]":
        return Outputs(super().__add__(other))

    def __radd__(self, other: list[Any]) -> "Outputs[Any]":
        return Outputs(list.__add__(other, self))

    def copy(self) -> "Outputs[Item]":
        return Outputs(self)

    def __repr__(self) -> str:
        lines = [brief(item) for item in self[:_MAX_PRINTED]]
        if len(self) > _MAX_PRINTED:
            lines.append(f"... and {len(self) - _MAX_PRINTED} more")
        return "[" + ",\n ".join(lines) + "]"

    def _repr_html_(self) -> str | None:
        """Returns None, for which a notebook prints the list, unless all items have the same table."""
        results: list[Any] = self
        if len(set(map(type, results))) != 1 or not isinstance(results[0], Tabular):
            return None
        return _table_of(results)


class Count(NamedTuple):
    """Prints in place of a list whose items would say little."""

    length: int
    unit: str

    @classmethod
    def of(cls, items: Sized | None, unit: str) -> "Count | None":
        return None if items is None else cls(len(items), unit)

    def __repr__(self) -> str:
        return f"<{self.length} {self.unit}>"


class _Brief(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlist = self.maxtuple = self.maxdict = _MAX_PRINTED
        self.maxstring = _MAX_PRINTED_CHARACTERS

    def repr_list(self, items: list[Any], level: int) -> str:
        shown = super().repr_list(items, level)
        return shown if len(items) <= self.maxlist else f"{shown[:-1]} {len(items)} in all]"

    def repr_instance(self, value: Any, level: int) -> str:
        if getattr(value, "shape", None) and hasattr(value, "dtype"):
            return f"<{value.dtype} array of shape {tuple(value.shape)}>"
        return repr(value)


brief = _Brief().repr


def brief_repr(instance: Any, **shown_instead: Any) -> str:
    """Writes a dataclass with its long values cut short, and without the fields that are None."""
    values = {field.name: getattr(instance, field.name) for field in fields(instance)} | shown_instead
    return as_call(instance, {name: value for name, value in values.items() if value is not None})


def as_call(instance: Any, arguments: dict[str, Any]) -> str:
    """Writes an object as a call of its class, with the long values cut short."""
    written = ", ".join(f"{name}={brief(value)}" for name, value in arguments.items())
    return f"{type(instance).__name__}({written})"


def _table_of(results: Sequence[Tabular]) -> str:
    lines = [_table_line("th", results[0]._COLUMNS)]
    for result in results[:_MAX_IN_TABLE]:
        lines += [_table_line("td", record) for record in result._records()[:_MAX_IN_TABLE]]
    html = f"<table>{''.join(lines)}</table>"
    if len(results) > _MAX_IN_TABLE:
        html += f"<small>and {len(results) - _MAX_IN_TABLE} more</small>"
    return html


def _table_line(tag: str, texts: Sequence[str]) -> str:
    cells = [f'<{tag} style="{_CELL_STYLE}">{escape(_shortened(text))}</{tag}>' for text in texts]
    return f"<tr>{''.join(cells)}</tr>"


def _shortened(text: str) -> str:
    if len(text) <= _MAX_CHARACTERS:
        return text
    half = _MAX_CHARACTERS // 2
    return f"{text[:half]} … {text[-half:]}"
