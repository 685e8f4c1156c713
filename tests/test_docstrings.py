"""Every public class, function and method has a docstring that names each of its parameters."""

import dataclasses
import enum
import inspect
import itertools
import re
import typing

import pytest

from docs.generate import NEVER_CALLED, methods_of, public_objects


def parameters_of(subject):
    if typing.is_typeddict(subject):
        return list(subject.__annotations__)
    if inspect.isclass(subject):
        if issubclass(subject, enum.Enum):
            return list(subject.__members__)
        if issubclass(subject, tuple):
            return list(subject._fields)
        if subject in NEVER_CALLED or not inspect.isfunction(subject.__init__):
            return []
        subject = subject.__init__
    return [name for name in inspect.signature(subject).parameters if name not in ("self", "cls")]


def problems_of(subject):
    docstring = subject.__doc__ or ""
    # A dataclass or named tuple without a docstring is given its signature as one.
    if not docstring or docstring.startswith(f"{subject.__name__}("):
        return [f"{subject.__qualname__} has no docstring"]
    problems = []
    for name in parameters_of(subject):
        if not re.search(rf"^\s*\**{name}: ", docstring, re.MULTILINE):
            problems.append(f"{subject.__qualname__} does not describe {name}")
    return problems


@pytest.mark.parametrize(
    "subject", list(itertools.chain(*public_objects().values())), ids=lambda subject: subject.__name__
)
def test_a_public_name_is_documented(subject):
    problems = problems_of(subject)
    if inspect.isclass(subject):
        for method in methods_of(subject):
            problems += problems_of(method)
    assert problems == []


def test_what_is_missing_is_found():
    @dataclasses.dataclass
    class Bare:
        size: int

    def partly(first, second):
        """Mentions the second only in passing.

        Args:
            first: Described.
        """

    assert problems_of(Bare) == [f"{Bare.__qualname__} has no docstring"]
    assert problems_of(partly) == [f"{partly.__qualname__} does not describe second"]
