"""The base class of a body that stands for a chat, and the readers of the objects in such a body."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, ClassVar, Self

from pydantic import ConfigDict, Field, ValidationError

from intarsia.server.http.errors import ApiError, malformed_body
from intarsia.server.protocol.base import MAX_PARTS, MAX_TOOLS, RequestBody, describe_validation_error
from intarsia.server.protocol.field_tables import Refused
from intarsia.serving.types.errors import InputError

Object = dict[str, Any]
Objects = Annotated[list[Object], Field(fail_fast=True, max_length=MAX_PARTS)]
Tools = Annotated[list[Object], Field(fail_fast=True, max_length=MAX_TOOLS)]

# These fields of a chat ask for results that only a chat's response has a place for.
ONLY_IN_CHATS: Refused = {
    "n": (1,),
    "num_return_sequences": (1,),
    "echo": (False,),
    "return_token_ids": (False,),
    "prompt_logprobs": (),
    "return_hidden_states": (),
    "return_attention": (),
}


class TranslatedRequest(RequestBody):
    """A field that a subclass neither declares nor refuses is passed on to the chat, which checks it."""

    model_config = ConfigDict(extra="allow")

    refused: ClassVar[Refused]
    # This maps the names of a chat's fields to those that this route's clients know.
    own_names: ClassVar[Mapping[str, str]]

    @classmethod
    def read(cls, content: Any) -> Self:
        if not isinstance(content, dict):
            raise malformed_body("The body must be a JSON object.")
        content = without_nulls(content)
        for name, neutral_values in cls.refused.items():
            if name in content and content.pop(name) not in neutral_values:
                raise InputError(f"{name} is not supported on this route.", name)
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            raise describe_validation_error(error) from None

    @classmethod
    @contextmanager
    def in_own_names(cls) -> Iterator[None]:
        """Renames the chat's field in an error to this route's.

        An index would count the chat's messages, parts or tools and not the client's, so it is left out.
        """
        try:
            yield
        except (ApiError, InputError) as error:
            name = re.match(r"\w*", error.param or "")
            if name and name[0] in cls.own_names:
                error.param = cls.own_names[name[0]]
                error.args = (_renamed(str(error), name[0], error.param),)
            raise

    def _chat_with(self, translated: Object) -> Object:
        """Returns a chat's body. The fields that are passed on are moved into it, since they may hold tensors."""
        common = {name: getattr(self, name) for name in RequestBody.model_fields}
        passed_on = self.model_extra or {}
        own = without_nulls(common | translated)
        for name in own:
            if name in passed_on and passed_on[name] != own[name]:
                raise InputError(f"{name} contradicts this route's own field for the same option.", name)
        chat = passed_on | own
        passed_on.clear()
        return chat


def _renamed(message: str, name: str, own_name: str) -> str:
    message, found = re.subn(rf"^{name}\[\d+\]\.content\[\d+\](?= )", f"A part of {own_name}", message)
    return message if found else re.sub(rf"\b{name}\b(\[\d+\])?", own_name, message, count=1)


def without_nulls(fields: Object) -> Object:
    return {name: value for name, value in fields.items() if value is not None}


def objects_in(given: Any, field: str, expected: str = "text or a list of parts") -> Iterator[tuple[Object, str]]:
    """Yields each object of a list, with the name by which errors call it."""
    if not isinstance(given, list) or not all(isinstance(item, dict) for item in given):
        raise InputError(f"{field} must be {expected}.", field)
    if len(given) > MAX_PARTS:
        raise InputError(f"{field} has {len(given)} entries; expected at most {MAX_PARTS}.", field)
    for index, item in enumerate(given):
        yield item, f"{field}[{index}]"


def text_at(item: Object, key: str, field: str, default: str | None = None) -> str:
    value = item.get(key)
    if value is None:
        value = default
    if not isinstance(value, str):
        raise InputError(f"{field} needs {key}, as text.", field)
    return value


def object_at(item: Object, key: str, field: str) -> Object:
    if not isinstance(item.get(key), dict):
        raise InputError(f"{field} needs {key}, as an object.", field)
    return item[key]
