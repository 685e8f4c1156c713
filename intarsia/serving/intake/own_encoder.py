"""A user's own encoder, run inside the engine as the vision towers are."""

import hashlib
import importlib
import logging
import os
import re
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np
from jax import Array

from intarsia.serving.engine.encoding import TOWER, Bucket, Encoding, Unit
from intarsia.serving.errors import InputError
from intarsia.serving.intake.tensors import Base64, decode_base64, to_array

logger = logging.getLogger(__name__)

_MOST_BYTES = 2**28


@dataclass(frozen=True, kw_only=True)
class Encoder:
    """Makes rows of a request's data. See docs/encoders.md."""

    name: str
    # On the host: a request's data to an array, or a tuple of them, padded to one of the buckets.
    prepare: Callable[[Any], Any]
    # On the device: a Flax module, or `f(weights, *inputs)`. Takes a batch, and gives (batch, rows, hidden).
    module: Any
    # For each bucket, the shape and type of one example's inputs: a `jax.ShapeDtypeStruct`, or a tuple of them.
    buckets: Sequence[Any]
    weights: Any = None  # a tree of arrays, or the folder of its Orbax checkpoint
    takes: Literal["array", "bytes"] = "array"
    # From one example's padded inputs to how many of its rows count. By default, all do.
    count_rows: Callable[..., int] | None = None
    batch_sizes: Sequence[int] = (1, 8)


class LoadedEncoder:
    """Its repr is a hash of what it computes, and so keys its programs on disk."""

    def __init__(self, given: Encoder | str, hidden_size: int) -> None:
        self._given = own = _imported(given) if isinstance(given, str) else given
        if not isinstance(own, Encoder):
            raise ValueError(f"encoders must hold intarsia.Encoder objects, got {type(own).__name__}.")
        if own.name == TOWER or not re.fullmatch(r"[\w-]+", own.name) or min(own.batch_sizes, default=0) < 1:
            raise ValueError(f"The encoder {own.name!r} needs batch_sizes, and a plain name other than {TOWER!r}.")
        self.name, self.buckets, digest = own.name, {}, hashlib.sha256()
        try:
            self._apply, self.weights = _function_and_weights(own)
            for number, examples in enumerate(own.buckets):
                specs = tuple(
                    jax.ShapeDtypeStruct(one.shape, jax.dtypes.canonicalize_dtype(one.dtype))
                    for one in _as_tuple(examples)
                )
                for batch in own.batch_sizes:
                    lowered = jax.jit(self.__call__).lower(self.weights, *batched(specs, batch))
                    digest.update(lowered.as_text().encode())
                    if len(shape := lowered.out_info.shape) != 3 or shape[::2] != (batch, hidden_size) or not shape[1]:
                        raise ValueError(f"it gives the shape {shape}; expected ({batch}, rows, {hidden_size})")
                self.buckets[specs] = Bucket(own.name, number, shape[1], tuple(sorted(own.batch_sizes)))
            if not self.buckets:
                raise ValueError("it has no buckets")
        except Exception as error:  # the user's code may raise anything
            raise ValueError(f"The encoder {own.name!r} cannot be loaded: {_described(error)}") from error
        self._digest = digest.hexdigest()

    def __repr__(self) -> str:
        return f"LoadedEncoder({self._digest})"

    def __call__(self, weights: Any, *inputs: Array) -> Array:
        return self._apply(weights, *inputs)

    def read(self, data: Any, field: str) -> Encoding:
        if self._given.takes == "bytes":
            data = decode_base64(data, field, "the encoder's input") if isinstance(data, str | Base64) else data
        else:
            data = to_array(data, field)
        if (
            not isinstance(data, bytes | np.ndarray)
            or (len(data) if isinstance(data, bytes) else data.nbytes) > _MOST_BYTES
        ):
            raise InputError(f"{field} must be {self._given.takes} data of at most {_MOST_BYTES} bytes.", field)
        with self._users_code(field):
            inputs = tuple(map(np.asarray, _as_tuple(self._given.prepare(data))))
        specs = self._specs_for(inputs, field)
        bucket = self.buckets[specs]
        with self._users_code(field):
            # Copies, since the caller's array may change.
            inputs = tuple(np.array(array, spec.dtype) for array, spec in zip(inputs, specs, strict=True))
            rows = int(self._given.count_rows(*inputs)) if self._given.count_rows else bucket.rows
        if not 0 < rows <= bucket.rows:
            raise self._refusal(field, f"it counts {rows} rows; expected 1 to {bucket.rows}")
        return Encoding((Unit.of(bucket, inputs, rows, bucket.rows),), np.arange(rows))

    def _specs_for(self, inputs: tuple[np.ndarray, ...], field: str) -> tuple[Any, ...]:
        shapes = [array.shape for array in inputs]
        for specs in self.buckets:
            if shapes == [spec.shape for spec in specs]:
                return specs
        raise self._refusal(field, f"its input has the shapes {shapes}, which are those of no bucket")

    @contextmanager
    def _users_code(self, field: str) -> Iterator[None]:
        """Whatever it raises refuses the request. Only a ValueError's message is meant for the client."""
        try:
            yield
        except ValueError as error:
            raise self._refusal(field, str(error)[:500]) from error
        except Exception as error:
            # Without the message, which may quote the request's data.
            frames = "".join(traceback.format_tb(error.__traceback__))
            logger.warning("The encoder %r raised %s:\n%s", self.name, type(error).__name__, frames)
            raise self._refusal(field, type(error).__name__) from error

    def _refusal(self, field: str, cause: str) -> InputError:
        return InputError(f"{field} was refused by the encoder {self.name!r}: {cause}", field)


def batched(specs: Sequence[jax.ShapeDtypeStruct], size: int) -> tuple[jax.ShapeDtypeStruct, ...]:
    return tuple(jax.ShapeDtypeStruct((size, *spec.shape), spec.dtype) for spec in specs)


def _described(error: Exception) -> str:
    return str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"


def _as_tuple(inputs: Any) -> tuple[Any, ...]:
    return inputs if isinstance(inputs, tuple) else (inputs,)


def _imported(reference: str) -> Any:
    place, _, attribute = reference.rpartition(":")
    try:
        if place.endswith(".py"):
            sys.path.append(str(Path(place).resolve().parent))  # for the modules beside it
            return runpy.run_path(place, run_name=Path(place).stem)[attribute]
        return getattr(importlib.import_module(place), attribute)
    except Exception as error:  # the user's code may raise anything
        raise ValueError(
            f"The encoder {reference!r} is no FILE.py:NAME or MODULE:NAME that loads: {error!r}"
        ) from error


def _function_and_weights(encoder: Encoder) -> tuple[Any, Any]:
    from flax import linen, nnx, traverse_util

    module, weights = encoder.module, encoder.weights
    if isinstance(weights, str | os.PathLike):
        weights = _restored(os.fspath(weights))
    if not isinstance(module, nnx.Module):
        return module.apply if isinstance(module, linen.Module) else module, jax.tree.map(np.asarray, weights)
    module = nnx.clone(module)
    module.eval()
    graph, state = nnx.split(module)
    if weights is not None:
        given = {tuple(map(str, path)) for path in traverse_util.flatten_dict(weights)}
        for path, variable in nnx.to_flat_state(state):
            if tuple(map(str, path)) not in given and not isinstance(variable, nnx.RngState):
                raise ValueError(f"its weights lack {'.'.join(map(str, path))}")
        nnx.replace_by_pure_dict(state, weights)
    leaves, structure = jax.tree.flatten(state)
    return lambda leaves, *inputs: nnx.merge(graph, jax.tree.unflatten(structure, leaves), copy=True)(*inputs), leaves


def _restored(path: str) -> Any:
    """As NumPy arrays, so that the devices that it was saved from do not matter."""
    import orbax.checkpoint as orbax

    path = path if "://" in path else str(Path(path).expanduser().resolve())
    reader = orbax.PyTreeCheckpointer()
    stored: Any = reader.metadata(path).item_metadata
    return reader.restore(path, restore_args=jax.tree.map(lambda _: orbax.RestoreArgs(np.ndarray), stored.tree))
