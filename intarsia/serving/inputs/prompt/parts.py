"""Defines the parts of a prompt once they are sorted by kind, and before they are decoded."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias


@dataclass(frozen=True)
class DataPart:
    """Holds any part that is not text."""

    kind: str  # The kind picks the `SpanSource` that reads the part.
    content: Any
    field: str  # Errors call the part by this.
    name: str | None = None  # A soft prompt or an encoder is picked by its name.
    uuid: str | None = None  # A later request may name the content by this.
    position_ids: Any = None  # Only rows have these.
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # Its type has these keys beside the content.


Part: TypeAlias = str | DataPart

# This part takes no position, and keeps the texts on its two sides from forming one token.
TOKEN_BREAK = DataPart("ids", (), "")


def kind_of(part: Part) -> str:
    return "text" if isinstance(part, str) else part.kind
