"""Sorts the fields of a request by the tables: each is obeyed, refused by name, harmless or unknown."""

from collections.abc import Iterator, Set
from typing import Any
from urllib.parse import quote

from intarsia.server import field_tables as tables
from intarsia.server.field_tables import Keys
from intarsia.serving.errors import InputError

IGNORED_HEADER = "X-Ignored-Fields"
_MOST_NAMED, _MOST_CHARACTERS = 16, 64


def keys_of_route(declared: Set[str], generates: bool) -> Keys:
    """`declared` has the fields of the route's class."""
    accepted = {*declared, *tables.HARMLESS}
    if not generates:
        accepted |= tables.OF_GENERATION
    refused = {**tables.LACKING, **tables.OF_SOME_ROUTES}
    return Keys(
        accepted,
        {name: nothing for name, nothing in refused.items() if name not in accepted},
        {name: keys for name, keys in tables.INNER.items() if name in declared} | tables.EXTENSIONS,
    )


def respelled(body: dict[str, Any], declared: Set[str]) -> dict[str, Any]:
    """A copy without nulls, and with our names in place of those of transformers and of an older vLLM."""
    body = {name: value for name, value in body.items() if value is not None}
    for theirs, ours in tables.RENAMED.items():
        if theirs in body and ours in declared:
            _put(body, ours, body.pop(theirs), theirs)
    if "structured_outputs" in declared:
        guided = {name: body.pop(name) for name in tables.GUIDED if name in body}
        guided = {name: value for name, value in guided.items() if value not in ("", [])}
        if guided and isinstance(structure := body.get("structured_outputs", {}), dict):
            body["structured_outputs"] = structure = dict(structure)
            for name, value in guided.items():
                _put(structure, tables.GUIDED[name], value, name)
    return body


def _put(fields: dict[str, Any], ours: str, value: Any, theirs: str) -> None:
    if fields.get(ours) not in (None, value):
        raise InputError(f"{theirs} is another name for {ours}, and the two differ.", theirs)
    fields[ours] = value


def check(body: dict[str, Any], keys: Keys) -> list[str]:
    """Raises InputError at a refused field. Gives the first unknown ones, in a form fit for a header or a log."""
    unknown: set[str] = set()
    for kind in _unknown(body, keys, "", ""):
        if len(unknown) < _MOST_NAMED:
            unknown.add(quote(kind[:_MOST_CHARACTERS], safe="")[:_MOST_CHARACTERS])
    return sorted(unknown)


def _unknown(given: dict[str, Any], keys: Keys, path: str, kind: str) -> Iterator[str]:
    """`path` is like "messages[0].", and `kind` is the same without indices."""
    for name, value in given.items():
        if value is None:
            continue
        if name in keys.inner:
            if isinstance(value, dict):
                yield from _unknown(value, keys.inner[name], f"{path}{name}.", f"{kind}{name}.")
            for index, item in enumerate(value if isinstance(value, list) else ()):
                if isinstance(item, dict):
                    yield from _unknown(item, keys.inner[name], f"{path}{name}[{index}].", f"{kind}{name}.")
        elif name in keys.refused:
            if value not in keys.refused[name] and not _masks_nothing(name, value):
                raise _refusal(path + name)
        elif name not in keys.accepted:
            yield kind + name


def _masks_nothing(name: str, value: Any) -> bool:
    """Whether this is an attention mask of ones, for one prompt or for several."""
    if name != "attention_mask" or not isinstance(value, list):
        return False
    masks = [mask if isinstance(mask, list) else [mask] for mask in value]
    return all(mask.count(1) == len(mask) for mask in masks)


def _refusal(field: str) -> InputError:
    if field in tables.OF_SOME_ROUTES:
        return InputError(f"{field} is not supported on this route.", field)
    if field in tables.INSTEAD:
        return InputError(f"{field} is not supported; use {tables.INSTEAD[field]}.", field)
    return InputError(f"{field} is not supported.", field)
