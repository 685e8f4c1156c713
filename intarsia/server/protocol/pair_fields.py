"""The types of the fields that hold queries and documents."""

from typing import Annotated, Any

from pydantic import Field
from typing_extensions import TypedDict

from intarsia.server.protocol.base import MAX_PARTS, MAX_PROMPTS, Ids, Part
from intarsia.serving.entrypoints.pooling.pairs import Side, read_sides
from intarsia.serving.types.errors import InputError


class Content(TypedDict):
    """A query or a document that is more than text has parts, which are joined with nothing between."""

    content: Annotated[list[str | Part], Field(fail_fast=True, max_length=MAX_PARTS)]


OneSide = str | Content | Ids
Sides = OneSide | Annotated[list[OneSide], Field(fail_fast=True)]


def read_limited(given: Any, field: str) -> list[Side]:
    """Reads a field's queries or documents, of which one request may have only so many."""
    is_many = isinstance(given, list) and given and not isinstance(given[0], int)
    if is_many and len(given) > MAX_PROMPTS:
        raise InputError(f"{field} holds {len(given)} prompts; expected at most {MAX_PROMPTS}.", field)
    sides = read_sides(given, field)
    if (count := sum(len(side.parts) for side in sides)) > MAX_PARTS:
        raise InputError(f"{field} has {count} parts; expected at most {MAX_PARTS}.", field)
    return sides
