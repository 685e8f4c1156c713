"""Keeps the hooks' current weights, and reads the option `hooks`, by which a request switches some on."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import ShapeDtypeStruct as Spec

from intarsia.formats.types import is_float
from intarsia.model.loading.weight_files import index_file
from intarsia.model.user_code import cause_of, checked_copy, restore_orbax
from intarsia.serving.engine.request.hooks import Arrays, HookUse, UsedHooks
from intarsia.serving.engine.request.prompt import Prompt
from intarsia.serving.engine.request.spans.latent import LatentRows
from intarsia.serving.inputs.tensors.conversion import to_array
from intarsia.serving.thread_pools.cancellable import committing
from intarsia.serving.types.errors import InputError
from intarsia.serving.types.hook import AT_LATENT, AT_LOGITS
from intarsia.serving.types.sampling_params import SamplingParams
from intarsia.serving.worker.traced_hook import TracedHook

_PARAM = "hooks"


class LoadedHooks:
    def __init__(self, hooks: Sequence[TracedHook]) -> None:
        self._traced = {hook.name: hook for hook in hooks}
        # Each is replaced whole by an update, so any thread may read it.
        self.by_name = {hook.name: _with_defaults(hook) for hook in hooks}

    def update_weights(self, name: str, source: Any) -> None:
        """Gives later requests new weights. Those that have been read keep the ones that they have."""
        use = self._find(name, "hook")
        try:
            weights = _read_weights(self._traced[name], source)
        except Exception as error:  # Orbax and safetensors raise many classes.
            raise InputError(f"The update is refused, and the old weights stay. {cause_of(error)}", "source") from None
        with committing():
            self.by_name[name] = replace(use, weights=weights)

    def read_arguments(self, params: SamplingParams) -> dict[str, Arrays]:
        """Checks a request's `hooks`, and returns each one's arguments by its name."""
        arguments = {}
        for name, given in (params.hooks or {}).items():
            use = self._find(name, _PARAM)
            example = self._traced[name].hook.args
            leaves = _read_arguments(example, given, iter(use.args.leaves), f"{_PARAM}[{name!r}]")
            arguments[name] = Arrays.of(list(leaves))
        return arguments

    def for_prompt(self, prompt: Prompt, arguments: Mapping[str, Arrays], start: int = 0) -> UsedHooks | None:
        """Returns the prompt's hooks: those that it has so far or else these, and those that its parts name."""
        contents = [span.rows for span, _, _ in prompt.overlaps(start, len(prompt))]
        named = self.named_by(contents)
        hooks = prompt.hooks
        if start:
            _check_same(hooks, arguments)
        elif arguments:
            uses = {name: replace(self.by_name[name], args=args) for name, args in arguments.items()}
            unnamed = [name for name, use in uses.items() if use.at == AT_LATENT and name not in named]
            hooks = UsedHooks(uses, tuple(unnamed))
        if hooks:
            _check_steps(hooks, [rows for rows in contents if isinstance(rows, LatentRows)])
        if not named:
            return hooks
        hooks = hooks or UsedHooks({})
        return replace(hooks, by_name={name: self.by_name[name] for name in named} | hooks.by_name)

    def named_by(self, contents: Iterable[Any]) -> list[str]:
        """Lists the hooks that the latent steps among these spans' contents name."""
        names = [rows.hook for rows in contents if isinstance(rows, LatentRows) and rows.hook]
        for name in names:
            if self._find(name, "A latent part's hook").at != AT_LATENT:
                raise InputError(f"A latent part names the hook {name!r}, which is not at {AT_LATENT!r}.", _PARAM)
        return names

    def bytes_for(self, names: Iterable[str], positions: int) -> int:
        """Counts the most memory that one sample's records and arguments for these hooks may take."""
        total = 0
        for name in set(names):
            record_bytes = sum(spec.size * spec.dtype.itemsize for spec in self._traced[name].record_specs)
            total += positions * record_bytes + self.by_name[name].args.nbytes
        return total

    def _find(self, name: str, field: str) -> HookUse:
        if name not in self.by_name:
            names = ", ".join(self.by_name) or "none"
            raise InputError(
                f"{field} names {name!r:.80}, which is no hook of this engine; these are: {names}.", _PARAM
            )
        return self.by_name[name]


def _with_defaults(hook: TracedHook) -> HookUse:
    try:
        weights = _read_weights(hook, hook.hook.weights)
    except ValueError as error:
        raise ValueError(f"The hook {hook.name!r} cannot be loaded: {error}") from None
    examples = zip(jax.tree.leaves(hook.hook.args), hook.arg_specs, strict=True)
    return HookUse(
        hook.name,
        hook.at,
        weights,
        args=Arrays.of([np.array(to_array(leaf, "args"), spec.dtype, order="C") for leaf, spec in examples]),
        is_random=hook.is_random,
        no_records=[np.zeros((0, *spec.shape), spec.dtype) for spec in hook.record_specs],
        as_tree=partial(jax.tree.unflatten, hook.record_tree),
    )


def _read_weights(hook: TracedHook, source: Any) -> Arrays:
    """Reads a tree, a tensor file or an Orbax folder. Arrays are matched by their paths, as in `encoder.weight`."""
    specs: dict[str, Spec] = dict(zip(_by_path(hook.hook.weights), hook.weight_specs, strict=True))
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if not path.is_file():
            source = restore_orbax(os.fspath(source))
        elif list(specs) == [""]:
            source = path.read_bytes()
        else:
            source = {name: open_tensor().read(()) for name, open_tensor in index_file(path).items()}
    given = _by_path(source)
    if given.keys() != specs.keys():
        raise ValueError(f"The weights have {_listed(given)}; expected {_listed(specs)}.")
    names = {path: path or "The array" for path in specs}
    # A mask for the logits may well hold minus infinity.
    check = partial(checked_copy, may_be_infinite=hook.at == AT_LOGITS)
    return Arrays.of([check(name, to_array(given[path], name), specs[path]) for path, name in names.items()])


def _by_path(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def _listed(paths: Iterable[str]) -> str:
    return ", ".join(path or "a bare array" for path in paths) or "no array"


def _read_arguments(example: Any, given: Any, defaults: Iterator[np.ndarray], field: str) -> Iterator[np.ndarray]:
    """Yields the arrays of `given`, in the order of the example's. Whatever is None or left out has its default."""
    if jax.tree_util.all_leaves([example]):
        default = next(defaults)
        yield default if given is None else _as_argument(given, default, field)
        return
    children = _children_of(example)
    if given is None or (given is True and not children):
        given = {}
    elif isinstance(given, list | tuple) and len(given) == len(children) and not isinstance(example, Mapping):
        given = dict(zip(children, given, strict=True))
    elif isinstance(given, Mapping):
        given = {str(key): value for key, value in given.items()}
    elif type(given) is type(example) and not isinstance(given, list | tuple):
        given = _children_of(given)
    if not isinstance(given, Mapping) or not given.keys() <= children.keys():
        raise InputError(f"{field} must be {_form_of(example, children)}.", _PARAM)
    for key, child in children.items():
        yield from _read_arguments(child, given.get(key), defaults, f"{field}.{key}")


def _children_of(node: Any) -> dict[str, Any]:
    children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    return {jax.tree_util.keystr(path, simple=True): child for path, child in children}


def _form_of(example: Any, children: Mapping[str, Any]) -> str:
    if not children:
        return "None, since the hook takes no arguments"
    if type(example) in (list, tuple):
        return f"a list of {len(children)}"
    return f"a dict with any of these keys: {', '.join(children)}"


def _as_argument(given: Any, default: np.ndarray, field: str) -> np.ndarray:
    if isinstance(given, bool) and default.dtype != bool:
        message = f"{field} is {given}; expected numbers, or None for the default. Leave a hook out to switch it off."
        raise InputError(message, _PARAM)
    array = to_array(given, field)
    fits_type = array.dtype.kind in "biu" or is_float(array.dtype)
    if not fits_type or array.shape != default.shape:
        message = f"{field} is {array.dtype.name} of {array.shape}; expected {default.dtype.name} of {default.shape}."
        raise InputError(message, _PARAM)
    with np.errstate(all="ignore"):
        converted = np.array(array, default.dtype, order="C")
    is_kept = np.isfinite(converted) | np.isinf(array) if is_float(default.dtype) else converted == array
    if not is_kept.all():
        raise InputError(f"{field} has NaN, or a value that {default.dtype.name} cannot hold.", _PARAM)
    return converted


def _check_steps(hooks: UsedHooks, all_steps: Sequence[LatentRows]) -> None:
    for steps in all_steps:
        if steps.top_k and hooks.on_logits:
            name = hooks.on_logits[0].name
            raise InputError(f"soft_steps cannot be used with {name!r}, which is a hook on the logits.", _PARAM)
        if not (steps.top_k or steps.hook) and len(hooks.for_bare_steps) > 1:
            names = " and ".join(hooks.for_bare_steps)
            raise InputError(f"{names} are all hooks for latent steps, so each part must name its own.", _PARAM)


def _check_same(hooks: UsedHooks | None, arguments: Mapping[str, Arrays]) -> None:
    earlier = hooks.by_name if hooks else {}
    if any(name not in earlier or earlier[name].args.key != args.key for name, args in arguments.items()):
        raise InputError("A stream has one set of hooks, which its first piece sets.", _PARAM)
