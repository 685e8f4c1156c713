"""Declares and checks options: dataclass fields that are both keyword arguments and command-line flags.

NumPy and pydantic are imported at the first check, since --help needs only the declarations.
"""

import functools
from dataclasses import Field, field, fields
from fractions import Fraction
from types import NoneType, UnionType
from typing import Annotated, Any, get_args

# These are the types that an option may declare, each with its name in messages.
_TYPE_NAMES: dict[Any, str] = {
    bool: "True or False",
    int: "an integer",
    float: "a number",
    str: "a string",
    dict[str, Any]: "a dict",
    list[Any]: "a list",
    list[str]: "a list of strings",
}
# As in vLLM, an empty path allows no folder. Any other empty text is most often a variable that failed to arrive.
_MAY_BE_EMPTY = ("allowed_local_media_path",)


def option(default: Any, about: str, choices: tuple[str, ...] | None = None, least: int | None = None) -> Any:
    """Declares a dataclass field. `about` is its text in --help, and `least` is the minimum of an integer."""
    return field(default=default, metadata={"help": about, "choices": choices, "least": least})


def check_options(options: Any) -> None:
    """Raises ValueError if a field of the dataclass breaks its declaration. None always passes."""
    for declared in fields(options):
        name = declared.name
        value = getattr(options, name)
        if value is None:
            continue
        choices = declared.metadata.get("choices")
        if choices and value not in choices:
            raise ValueError(f"{name} {value!r} is not supported; choose from {', '.join(choices)}.")
        least = declared.metadata.get("least")
        if least is not None and not is_integer_from(least, value):
            raise ValueError(f"{name} must be an integer from {least} up, got {value!r}.")
        _check_type(declared, value)
        if value == "" and name not in _MAY_BE_EMPTY:
            raise ValueError(f"{name} is empty. Give a value, or leave it out for the default.")


def is_integer_from(least: int, value: Any) -> bool:
    return _has_type(value, int) and value >= least


def _check_type(declared: Field[Any], value: Any) -> None:
    allowed: list[Any] = [declared.type]
    if isinstance(declared.type, UnionType):
        allowed = [member for member in get_args(declared.type) if member is not NoneType]
    if not any(_has_type(value, annotation) for annotation in allowed):
        raise ValueError(f"{declared.name} must be {_TYPE_NAMES[allowed[0]]}, got {type(value).__name__}.")


def _has_type(value: Any, annotation: Any) -> bool:
    try:
        _validator(annotation).validate_python(value)
    except ValueError:
        return False
    return True


@functools.cache
def _validator(annotation: Any) -> Any:
    import numpy as np
    import pydantic

    accepted: dict[Any, Any] = {
        bool: bool | Annotated[int, pydantic.Field(ge=0, le=1)] | np.bool_,
        # Even in strict mode, a plain `float` would take a Decimal or a NumPy bool.
        float: int | pydantic.InstanceOf[float] | Fraction | np.integer | np.floating,
        dict[str, Any]: dict,
        list[Any]: list | tuple,
        list[str]: list[str] | tuple[str, ...],
    }
    # It is strict, since a conversion would turn the string "false" into a switch, and True into a count of 1.
    strict = pydantic.ConfigDict(strict=True, arbitrary_types_allowed=True)
    return pydantic.TypeAdapter(accepted.get(annotation, annotation), config=strict)
