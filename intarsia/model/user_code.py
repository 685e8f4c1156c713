"""Holds what the users' encoders and hooks share: importing them, reading their weights, and sizing their code."""

import importlib
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import ShapeDtypeStruct as Spec
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from intarsia.model.params import Tree

# A function is taken to hold this many of its largest arrays at once, as a softmax over attention scores does.
_LIVE_ARRAYS = 3


def import_named(reference: str, kind: str) -> Any:
    """Returns the object that the text FILE.py:NAME or MODULE:NAME stands for."""
    place, _, attribute = reference.rpartition(":")
    try:
        if place.endswith(".py"):
            sys.path.append(str(Path(place).resolve().parent))  # The file may import the modules beside it.
            return runpy.run_path(place, run_name=Path(place).stem)[attribute]
        return getattr(importlib.import_module(place), attribute)
    except Exception as error:  # The user's code may raise anything.
        raise ValueError(f"The {kind} {reference!r} is no FILE.py:NAME or MODULE:NAME that loads: {error!r}") from error


def cause_of(error: Exception) -> str:
    """Describes an error from a user's code, or from our check of it."""
    return str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"


def temporary_bytes_of(jaxpr: Jaxpr) -> int:
    results = (result.aval for equation in equations_of(jaxpr) for result in equation.outvars)
    sizes = (result.size * result.dtype.itemsize for result in results if isinstance(result, jax.core.ShapedArray))
    return _LIVE_ARRAYS * max(sizes, default=0)


def equations_of(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Yields each operation of a traced function, also inside its loops and calls."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations_of(inner)


def restore_orbax(path: str) -> Tree:
    """Restores an Orbax checkpoint as NumPy arrays, so that the devices that it was saved from do not matter."""
    import orbax.checkpoint as orbax

    if "://" not in path:
        path = str(Path(path).expanduser().resolve())
    reader = orbax.PyTreeCheckpointer()
    stored: Any = reader.metadata(path).item_metadata
    if stored is None:
        raise ValueError(f"There is no Orbax checkpoint at {path}.")
    return reader.restore(path, restore_args=jax.tree.map(lambda _: orbax.RestoreArgs(np.ndarray), stored.tree))


def checked_copy(name: str, array: Any, spec: Spec, may_be_infinite: bool = False) -> np.ndarray:
    """Returns a copy of new weights in the type that is served. Raises ValueError if they do not fit."""
    if np.shape(array) != spec.shape:
        raise ValueError(f"{name} has the shape {np.shape(array)}; expected {spec.shape}.")
    with np.errstate(all="ignore"):
        copy = np.array(array, spec.dtype, order="C")
    if not (np.isfinite(copy) | (may_be_infinite and np.isinf(array))).all():
        raise ValueError(f"{name} has NaN, infinity or a value too large for {copy.dtype.name}.")
    return copy
