"""Classifies a request's fields by the tables: each is supported, refused by name, harmless or unknown."""

from collections.abc import Iterable, Iterator, Set
from typing import Any
from urllib.parse import quote

from intarsia.server.protocol import field_tables as tables
from intarsia.server.protocol.field_tables import FieldRules
from intarsia.serving.types.errors import InputError

IGNORED_HEADER = "X-Ignored-Fields"
_MAX_REPORTED_FIELDS = 16
_MAX_NAME_LENGTH = 64


def rules_for_route(declared: Set[str], generates_tokens: bool) -> FieldRules:
    """Returns the rules for a route whose request class has the fields in `declared`."""
    accepted = {*declared, *tables.HARMLESS}
    if not generates_tokens:
        accepted |= tables.GENERATION_ONLY
    refusable = {**tables.UNSUPPORTED, **tables.ROUTE_SPECIFIC}
    refused = {name: neutral_values for name, neutral_values in refusable.items() if name not in accepted}
    nested = {name: rules for name, rules in tables.NESTED.items() if name in declared}
    return FieldRules(accepted, refused, nested | tables.EXTENSIONS)


def normalize(body: dict[str, Any], declared: Set[str]) -> dict[str, Any]:
    """Returns a copy without nulls, and with our names in place of those of transformers and vLLM."""
    body = {name: value for name, value in body.items() if value is not None}
    for alias, name in tables.RENAMED.items():
        if alias in body and name in declared:
            value = body.pop(alias)
            if body.setdefault(name, value) != value:
                raise InputError(f"{alias} is another name for {name}, and the two differ.", alias)
    return body


def check(body: dict[str, Any], rules: FieldRules) -> list[str]:
    """Raises InputError at a refused field. Returns the first few unknown fields, escaped for a header or a log."""
    return reported(_unknown_fields(body, rules, path="", generic_path=""))


def reported(names: Iterable[str]) -> list[str]:
    """Returns the first few distinct names, escaped for a header or a log. A name that is escaped stays as it is."""
    escaped_names: set[str] = set()
    # The loop runs to the end even when the set is full, since a refused field may still come.
    for name in names:
        if len(escaped_names) < _MAX_REPORTED_FIELDS:
            escaped = quote(name[:_MAX_NAME_LENGTH], safe="%")
            escaped_names.add(escaped[:_MAX_NAME_LENGTH])
    return sorted(escaped_names)


def _unknown_fields(fields: dict[str, Any], rules: FieldRules, path: str, generic_path: str) -> Iterator[str]:
    """Yields the unknown fields at any depth, and raises InputError at a refused one.

    An error names its field by `path`, as in "messages[0].". An unknown field goes by `generic_path`, as in
    "messages.", so that it is reported once however many messages have it.
    """
    for name, value in fields.items():
        if value is None:
            continue
        if name in rules.nested:
            for item_path, item in _objects_in(value, path + name):
                yield from _unknown_fields(item, rules.nested[name], f"{item_path}.", f"{generic_path}{name}.")
        elif name in rules.refused:
            is_neutral = value in rules.refused[name] or _is_attention_mask_of_ones(name, value)
            if not is_neutral:
                raise _refusal(path + name)
        elif name not in rules.accepted:
            yield generic_path + name


def _objects_in(value: Any, path: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the value if it is an object, or the objects in it if it is a list, each with its path."""
    if isinstance(value, dict):
        yield path, value
    elif isinstance(value, list):
        for index, item in enumerate(value):
            if isinstance(item, dict):
                yield f"{path}[{index}]", item


def _is_attention_mask_of_ones(name: str, value: Any) -> bool:
    """Returns True for an attention mask that hides nothing. It may be for one prompt or for several."""
    if name != "attention_mask" or not isinstance(value, list):
        return False
    masks = [item if isinstance(item, list) else [item] for item in value]
    return all(mask.count(1) == len(mask) for mask in masks)


def _refusal(field: str) -> InputError:
    if field in tables.ROUTE_SPECIFIC:
        return InputError(f"{field} is not supported on this route.", field)
    if field in tables.ALTERNATIVES:
        return InputError(f"{field} is not supported; use {tables.ALTERNATIVES[field]}.", field)
    return InputError(f"{field} is not supported.", field)
