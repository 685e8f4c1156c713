"""Identifies the weights of users' encoders and hooks by their values, so that another process can compare them."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import jax

from intarsia.model.towers.encoder import Encoder
from intarsia.model.user_code import restore_orbax
from intarsia.serving.inputs.tensors.conversion import to_array
from intarsia.serving.inputs.tensors.weight_watch import weights_within
from intarsia.serving.types.errors import InputError
from intarsia.serving.types.hook import Hook


def digest_of_encoders(encoders: Iterable[Encoder]) -> str:
    return _digest_of({one.name: [one.module, one.prepare, _restored(one.weights)] for one in encoders})


def digest_of_hooks(hooks: Iterable[Hook]) -> str:
    return _digest_of({one.name: [one.function, one.weights, one.args] for one in hooks})


def _restored(weights: Any) -> Any:
    return restore_orbax(os.fspath(weights)) if isinstance(weights, str | os.PathLike) else weights


def _digest_of(tree: Any) -> str:
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        for weight in [leaf] if isinstance(leaf, int | float) else weights_within(leaf):
            with suppress(InputError):  # A random key, or a sparse or quantized tensor, has no plain values.
                digest.update(to_array(weight, "weight").tobytes())
    return digest.hexdigest()
