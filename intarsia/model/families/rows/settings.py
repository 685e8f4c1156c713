"""Defines how a row of the tables gives a value."""

from collections.abc import Callable
from typing import Any

from intarsia.model.block import Block

# A string is a key of the config, and a function takes the config. Anything else is the value itself.
Setting = str | Callable[[Any], Any] | float | bool | None
BuildBlock = Callable[[Any, int], Block]  # This takes the config and a layer's index.


def value_of(setting: Setting, hf: Any) -> Any:
    if isinstance(setting, str):
        return getattr(hf, setting)
    return setting(hf) if callable(setting) else setting


def root_of_width(hf: Any) -> float:
    return hf.hidden_size**0.5
