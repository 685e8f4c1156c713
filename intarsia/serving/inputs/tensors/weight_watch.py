"""Notices when a caller changes, in place, weights that we use and have not copied.

Reading them all for each request would cost as much as running them. So a large array is told by torch's count of its
changes, and by a sample of its values, since changes through `.data` or NumPy are not counted.
"""

import functools
import inspect
import sys
import weakref
from collections.abc import Iterator, Mapping
from contextlib import suppress
from numbers import Number
from types import CodeType
from typing import Any

import numpy as np

from intarsia.serving.inputs.tensors.torch_types import is_torch_module, is_torch_tensor

_READ_WHOLE = 2**16  # An array of up to this many elements is read whole.
_SAMPLED = 2**8
_MAX_DEPTH = 8
_MAX_OBJECTS = 2**14

# This maps the name of each member that leads to weights to the paths from there on. It is empty at the weights.
_Paths = dict[Any, "_Paths"]


class WeightWatch:
    """Watches the arrays that an object holds now: as attributes, in containers, or as a function's variables."""

    def __init__(self, holder: Any) -> None:
        self._holder = holder
        self._paths = _find_paths(holder, _MAX_DEPTH, seen={})
        self._stamps = self._read_stamps()

    def has_changed(self) -> bool:
        """Returns True if any of the weights has changed since the last call."""
        before = self._stamps
        self._stamps = self._read_stamps()
        return self._stamps != before

    def _read_stamps(self) -> list[Any]:
        if self._paths is None:
            return []
        return list(map(_stamp, _follow(self._holder, self._paths)))


def weights_within(holder: Any) -> Iterator[Any]:
    """Yields the arrays that a `WeightWatch` on this object would watch."""
    paths = _find_paths(holder, _MAX_DEPTH, seen={})
    if paths is not None:
        yield from _follow(holder, paths)


def _find_paths(value: Any, depth: int, seen: dict[int, Any]) -> _Paths | None:
    """Returns the paths from a value to the weights within its reach, or None if there are none."""
    if is_torch_module(value):
        return {name: {} for name in _members(value)}
    if _is_array(value):
        return {}
    if depth == 0 or isinstance(value, str | bytes | Number) or id(value) in seen or len(seen) >= _MAX_OBJECTS:
        return None
    seen[id(value)] = value
    paths = {name: _find_paths(member, depth - 1, seen) for name, member in _members(value).items()}
    return {name: onward for name, onward in paths.items() if onward is not None} or None


def _follow(value: Any, paths: _Paths) -> Iterator[Any]:
    if _is_array(value):
        yield value
        return
    if is_torch_module(value):
        yield from value.parameters()
        yield from value.buffers()
    members = _members(value)
    for name, onward in paths.items():
        yield from _follow(members.get(name), onward)


def _members(value: Any) -> Mapping[Any, Any]:
    if is_torch_module(value):
        return _unregistered_weights(value)
    if isinstance(value, dict):
        return value.copy()
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, functools.partial):
        return {"function": value.func, "args": value.args, "keywords": value.keywords}
    if inspect.ismethod(value):
        return {"self": value.__self__, "function": value.__func__}
    if inspect.isfunction(value):
        return _variables_of(value)
    if inspect.ismodule(value) or inspect.isclass(value):
        return {}
    members = dict(getattr(value, "__dict__", {}))
    for name in getattr(type(value), "__slots__", ()):  # Flax's variables have slots.
        members[name] = getattr(value, name, None)
    return members | {"__call__": inspect.getattr_static(type(value), "__call__", None)}


def _unregistered_weights(module: Any) -> dict[tuple[str, str], Any]:
    """Returns the tensors that a module trains as plain attributes, and not as its parameters."""
    return {
        (path, name): value
        for path, part in module.named_modules()
        for name, value in vars(part).items()
        if is_torch_tensor(value) and value.requires_grad and value.is_leaf
    }


def _names_in(code: CodeType) -> Iterator[str]:
    """Yields the names that code uses, also in its comprehensions and inner functions."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _variables_of(function: Any) -> dict[str, Any]:
    variables = {name: function.__globals__.get(name) for name in _names_in(function.__code__)}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable may not be set yet.
            variables[name] = cell.cell_contents
    return variables | {"__defaults__": function.__defaults__, "__wrapped__": getattr(function, "__wrapped__", None)}


def _stamp(array: Any) -> Any:
    """Returns a small value that differs once the array does."""
    if is_torch_tensor(array):
        return _stamp_of_tensor(array)
    if isinstance(array, np.ndarray):
        return hash(array.flat[:: _stride(array.size)].tobytes())
    # A JAX array never changes, but another may take its place, and even its address. A weak reference keeps its own.
    reference = weakref.ref(array)
    return id(reference), reference


def _stamp_of_tensor(tensor: Any) -> Any:
    changes = sample = None
    with suppress(RuntimeError, ValueError):  # A tensor that was made in inference mode has no count.
        changes = tensor._version
    with suppress(RuntimeError, ValueError, TypeError):  # A lazy, sparse or quantized tensor has no plain values.
        values = tensor.detach().reshape(-1)[:: _stride(tensor.numel())].cpu()
        sample = hash((values if values.is_complex() else values.double()).numpy().tobytes())
    return id(tensor), changes, sample


def _stride(size: int) -> int:
    """Returns an odd step, so that the sample of a matrix does not lie in one column."""
    if size <= _READ_WHOLE:
        return 1
    return size // _SAMPLED | 1


def _is_array(value: Any) -> bool:
    jax = sys.modules.get("jax")
    return isinstance(value, np.ndarray) or is_torch_tensor(value) or bool(jax and isinstance(value, jax.Array))
