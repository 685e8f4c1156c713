"""How outputs and prompts show in a notebook. Whatever a user or a model wrote is escaped."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from intarsia.serving.outputs import RequestOutput

_MOST_OUTPUTS, _MOST_CHARACTERS = 50, 2000
_CELL = "text-align:left;vertical-align:top;white-space:pre-wrap"
# Translucent, so that they suit light and dark themes.
_COLOURS = {"text": "#8882", "rows": "#e8803055", "image": "#3090e055"}


class Stretch(NamedTuple):
    kind: str
    start: int
    end: int
    text: str | None = None

    @property
    def label(self) -> str:
        if self.text is not None:
            return _shortened(self.text)
        return f"[{self.end - self.start} {'ids' if self.kind == 'text' else self.kind.replace('image', 'image rows')}]"


@dataclass(frozen=True, repr=False)
class PromptStrip:
    """A prompt as the engine would take it now, if it ran alone."""

    stretches: list[Stretch]
    cached: int
    chunk_starts: list[int]

    def __repr__(self) -> str:
        body = "".join("|" * (part.start in self.chunk_starts) + part.label for part in self.stretches)
        return f"{self._caption()}\n{body}"

    def _repr_html_(self) -> str:
        def shown(part: Stretch) -> str:
            style = f"background:{_COLOURS[part.kind]};padding:2px"
            style += ";opacity:.55;text-decoration:underline" * (part.end <= self.cached)
            style += ";border-left:3px solid #d33" * (part.start in self.chunk_starts)
            return f'<span title="{part.kind}: {part.start} to {part.end}" style="{style}">{escape(part.label)}</span>'

        strip = "".join(map(shown, self.stretches))
        return (
            f'<div style="font-family:monospace;white-space:pre-wrap;line-height:2">{strip}</div>'
            f"<small>{self._caption()}. What is cached is underlined, and a red bar starts a chunk.</small>"
        )

    def _caption(self) -> str:
        chunks = len(self.chunk_starts)
        return f"{self.stretches[-1].end} positions: {self.cached} cached, then {chunks} chunk{'s' * (chunks != 1)}"


def outputs_table(outputs: Sequence["RequestOutput"]) -> str:
    lines = [
        "<tr>" + "".join(f'<th style="{_CELL}">{name}</th>' for name in ("", "Prompt", "Output", "Ended")) + "</tr>"
    ]
    for output in outputs[:_MOST_OUTPUTS]:
        prompt = output.prompt or f"[{len(output.prompt_token_ids)} positions]"
        for choice in output.outputs[:_MOST_OUTPUTS]:
            ending = ", ".join(str(x) for x in (choice.finish_reason, choice.stop_reason) if x is not None)
            cells = str(output.index), prompt, choice.text or str(choice.token_ids), ending
            lines.append("<tr>" + "".join(f'<td style="{_CELL}">{escape(_shortened(x))}</td>' for x in cells) + "</tr>")
    more = f"<small>and {len(outputs) - _MOST_OUTPUTS} more</small>" if len(outputs) > _MOST_OUTPUTS else ""
    return f"<table>{''.join(lines)}</table>{more}"


def _shortened(text: str) -> str:
    return (
        text if len(text) <= _MOST_CHARACTERS else f"{text[: _MOST_CHARACTERS // 2]} … {text[-_MOST_CHARACTERS // 2 :]}"
    )
