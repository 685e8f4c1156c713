"""The types of the fields that hold queries and documents."""

from typing import Annotated, Any

from pydantic import Field
from typing_extensions import TypedDict

from intarsia.server.protocol.base import MAX_PARTS, MAX_PROMPTS, Ids, Part
from intarsia.serving.entrypoints.pooling.pairs import Side, read_sides
from intarsia.serving.types.errors import InputError

_MAX_REPEATED_CHARACTERS = 2**26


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


def check_repeats(query: Side, documents: int) -> None:
    """Refuses a query whose copies, one for each document, would be far larger than the body that asks for them."""
    characters = sum(len(part) for part in query.parts if isinstance(part, str))
    if characters * documents > _MAX_REPEATED_CHARACTERS or len(query.parts) * documents > MAX_PARTS:
        raise InputError(
            f"{query.field} is too long to go with each of {documents} documents; send those in several requests.",
            query.field,
        )
