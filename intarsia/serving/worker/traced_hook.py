"""Checks a user's hook by tracing it, and maps it over the positions of a step."""

import hashlib
import os
import re
from collections.abc import Iterable
from numbers import Integral
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax import ShapeDtypeStruct as Spec
from jax.interpreters.partial_eval import dce_jaxpr
from jax.stages import Traced
from jaxtyping import Float, Int, UInt32

from intarsia.compile_cache.programs import standard_tracing
from intarsia.model.params import Tree
from intarsia.model.spec import ModelSpec
from intarsia.model.user_code import cause_of, equations_of, import_named, temporary_bytes_of
from intarsia.serving.types.hook import AT_LATENT, AT_LOGITS, Hook

Leaves = list[Any]  # The device keeps each of a hook's trees as a flat list.
_TRIAL_POSITIONS = 2


class At(NamedTuple):
    """What a hook's function is told of its position."""

    args: Any
    position: Int[Array, ""]
    id: Int[Array, ""]
    key: Array


class Positions(NamedTuple):
    """The same for several positions, as the programs have it."""

    args: Leaves
    position: Int[Array, " positions"]
    id: Int[Array, " positions"]
    seed: UInt32[Array, "positions 2"]


class TracedHook:
    """Its repr is a digest of the function's code, which keys the programs that it is compiled into."""

    def __init__(self, hook: Hook, model: ModelSpec) -> None:
        self.hook = hook
        self.name = hook.name
        self._temporary_bytes: dict[int, int] = {}
        try:
            self.at = _place_of(hook, len(model.layers.layers))
            self._width = model.vocab_size if self.at == AT_LOGITS else model.hidden_size
            self.weight_specs, self._weight_tree = jax.tree.flatten(jax.tree.map(_spec_of, hook.weights))
            self.arg_specs, self._arg_tree = jax.tree.flatten(jax.tree.map(_spec_of, hook.args))
            traced = self._trace(_TRIAL_POSITIONS)
            operations = {equation.primitive.name for equation in equations_of(traced.jaxpr.jaxpr)}
            _refuse_callbacks(operations)
            with standard_tracing():
                code = traced.lower().as_text()
        except Exception as error:  # The user's code may raise anything.
            raise ValueError(f"The hook {hook.name!r} cannot be loaded: {cause_of(error)}") from error

        _, records = traced.out_info
        by_position, self.record_tree = jax.tree.flatten(records)
        self.record_specs = [Spec(record.shape[1:], record.dtype) for record in by_position]
        self.has_loop = not operations.isdisjoint({"while", "scan"})
        self.is_random = _uses_last_input(traced)
        self._digest = hashlib.sha256(code.encode())
        for constant in traced.jaxpr.consts:  # The text need not hold the arrays that the function closes over.
            self._digest.update(np.asarray(jax.random.key_data(constant) if _is_key(constant) else constant).tobytes())

    def __repr__(self) -> str:
        return (
            f"TracedHook({self.name!r}, {self.at!r}, {self.weight_specs}, {self.arg_specs}, {self._digest.hexdigest()})"
        )

    def __call__(
        self, weights: Leaves, x: Float[Array, "positions width"], positions: Positions
    ) -> tuple[Float[Array, "positions width"], Tree]:
        """Returns what the function makes of each position, and its records."""
        keys = jax.vmap(_key_of)(positions.seed, positions.position)
        return self._with_keys(weights, x, positions.args, positions.position, positions.id, keys)

    def temporary_bytes(self, positions: int) -> int:
        if positions not in self._temporary_bytes:
            self._temporary_bytes[positions] = temporary_bytes_of(self._trace(positions).jaxpr.jaxpr)
        return self._temporary_bytes[positions]

    def _with_keys(self, weights: Leaves, x: Array, args: Leaves, *places: Array) -> tuple[Array, Tree]:
        weight_tree = jax.tree.unflatten(self._weight_tree, weights)

        def at_one(x: Array, at: At) -> tuple[Array, Tree]:
            return _checked_result(self.hook.function(weight_tree, x.astype(jnp.float32), at), x)

        return jax.vmap(at_one)(x, At(jax.tree.unflatten(self._arg_tree, args), *places))

    def _trace(self, count: int) -> Traced:
        x = Spec((count, self._width), np.float32)
        args = [Spec((count, *spec.shape), spec.dtype) for spec in self.arg_specs]
        numbers = Spec((count,), np.int32)
        with standard_tracing():
            keys = jax.eval_shape(jax.vmap(_key_of), Spec((count, 2), np.uint32), numbers)
            return jax.jit(self._with_keys).trace(self.weight_specs, x, args, numbers, numbers, keys)


def load_hooks(given: Iterable[Hook | str], model: ModelSpec) -> tuple[TracedHook, ...]:
    """Checks the hooks, and imports any that is given as the text FILE.py:NAME or MODULE:NAME."""
    hooks = [import_named(one, "hook") if isinstance(one, str) else one for one in given]
    for hook in hooks:
        if not isinstance(hook, Hook):
            raise ValueError(f"hooks must hold intarsia.Hook objects, got {type(hook).__name__}.")
        if not (isinstance(hook.name, str) and re.fullmatch(r"[\w.-]+", hook.name)):
            raise ValueError(f"The hook {hook.name!r} needs a name of letters, digits, '_', '.' and '-'.")
        if sum(other.name == hook.name for other in hooks if isinstance(other, Hook)) > 1:
            raise ValueError(f"Two of the hooks have the name {hook.name!r}.")
    return tuple(TracedHook(hook, model) for hook in hooks)


def _place_of(hook: Hook, layers: int) -> int | str:
    if hook.at in (AT_LATENT, AT_LOGITS):
        return hook.at
    count = layers + 1  # The final norm counts as a layer.
    if not isinstance(hook.at, Integral) or not -count <= int(hook.at) < count:
        raise ValueError(f"it is at {hook.at!r}; expected a layer from 0 to {layers}, {AT_LATENT!r} or {AT_LOGITS!r}")
    return int(hook.at) % count


def _spec_of(leaf: Any) -> Spec:
    """Describes a number, or an array of any library. As elsewhere in JAX, 64-bit types become 32-bit ones."""
    if isinstance(leaf, str | os.PathLike):
        raise ValueError("its weights and args must be trees of numbers and arrays, but one holds a text or a path")
    if isinstance(leaf, Array) and _is_key(leaf):
        raise ValueError("its weights or args hold a random key, as a dropout layer does; draw from at.key instead")
    if not hasattr(leaf, "dtype"):
        leaf = np.asarray(leaf)
    dtype = np.dtype(str(leaf.dtype).removeprefix("torch."))
    if not (dtype.kind == "b" or jnp.issubdtype(dtype, jnp.number)):
        raise ValueError(f"its weights and args must be trees of numbers and arrays, but one holds {dtype.name}")
    with standard_tracing():
        return Spec(tuple(leaf.shape), jax.dtypes.canonicalize_dtype(dtype))


def _key_of(seed: UInt32[Array, " 2"], position: Int[Array, ""]) -> Array:
    # The sampler folds small numbers into the same seed, so a position counts down from the largest.
    return jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), ~position.astype(jnp.uint32))


def _checked_result(result: Any, x: Array) -> tuple[Array, Tree]:
    changed, record = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    if getattr(changed, "shape", None) != x.shape:
        found = getattr(changed, "shape", type(changed).__name__)
        raise ValueError(f"it returns {found}; expected an array of {x.shape}, or a pair of that and a record")

    def as_recorded(leaf: Any) -> Array:
        leaf = jnp.asarray(leaf)
        return leaf.astype(jnp.float32) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf

    record = jax.tree.map(as_recorded, record)
    if not all(isinstance(node, Array) for node in _leaves_of_plain_nodes(record)):
        raise ValueError("its record must be made of arrays, dicts, lists and tuples")
    return jnp.asarray(changed, x.dtype), record


def _leaves_of_plain_nodes(tree: Tree) -> Leaves:
    return jax.tree.leaves(tree, is_leaf=lambda node: not isinstance(node, dict | list | tuple | None))


def _uses_last_input(traced: Traced) -> bool:
    jaxpr = traced.jaxpr.jaxpr
    _, used_inputs = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return used_inputs[-1]


def _is_key(array: Any) -> bool:
    return jax.dtypes.issubdtype(jax.typeof(array).dtype, jax.dtypes.prng_key)


def _refuse_callbacks(operations: set[str]) -> None:
    """Refuses Python code at run time. Its errors would stop the engine, and no program's key could cover it."""
    if any(name.endswith("callback") or name == "debug_print" for name in operations):
        raise ValueError("it calls back into Python, as jax.debug.print does; return what you want to see as a record")
