"""Runs a list of layers. What repeats becomes a loop, so a program grows with the pattern and not with the depth.

Gemma 3's 26 layers become 4 x (5 x sliding, full), then 2 x sliding: three traced bodies. Each body has its own
weights, stacked over the layers that it runs. Loops index the weights and carry the state, since passing either as a
scanned input would copy it.

An unrolled stack has no loops, and each layer has arrays of its own.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from intarsia.model.block import Block
from intarsia.model.context import CurrentLayer, LayerContext
from intarsia.model.params import Tree
from intarsia.ops.matmul.linear import at_layer

_Carry = tuple[Array, Any, dict[str, Any]]  # This is the residual, and the context's `state` and `carried`.


class Body(NamedTuple):
    """One place in the program, and the equal layers that run there, in order."""

    block: Block
    indices: tuple[int, ...]


class Loop(NamedTuple):
    steps: "list[Body | Loop]"
    repeats: int


@dataclass(frozen=True)
class Stack(Block):
    layers: tuple[Block, ...]
    prefix: str = "model.layers.{}."  # This begins the names of a layer's tensors, and has a place for its index.
    is_unrolled: bool = False
    parts: int = 1  # Each of the checkpoint's layers is this many of ours, which share its prefix.

    def prefix_of(self, index: int) -> str:
        return self.prefix.format(index // self.parts)

    @cached_property
    def plan(self) -> list[Body | Loop]:
        if self.is_unrolled:
            return [Body(block, (index,)) for index, block in enumerate(self.layers)]
        return _plan(self.layers, starts=[0])

    @property
    def bodies(self) -> list[Body]:
        return list(_bodies_in(self.plan))

    def sub_blocks(self) -> Iterator[tuple[str, Block]]:
        return ((str(body.indices[0]), body.block) for body in self.bodies)

    def with_each(self, kind: type[Block], **changes: Any) -> "Stack":
        return replace(self, layers=tuple(layer.with_each(kind, **changes) for layer in self.layers))

    def params(self) -> Tree:
        """Declares each body's weights, under the index of its first layer."""
        params = {}
        for block, indices in self.bodies:
            prefixes = tuple(map(self.prefix_of, indices))
            params[indices[0]] = jax.tree.map(partial(replace, layer_prefixes=prefixes), block.params())
        return params

    def __call__(self, weights: Tree, x: Array, context: LayerContext) -> Array:
        run = self._run_unrolled if self.is_unrolled else self._run_plan
        x, context.state, _ = run(weights, context, (x, context.state, context.carried))
        return x

    def _run_plan(self, weights: Tree, context: LayerContext, carry: _Carry) -> _Carry:
        def run(steps: list[Body | Loop], turn: Array, carry: _Carry) -> _Carry:
            """Runs the steps once. `turn` counts how often they have run before."""
            for step in steps:
                if isinstance(step, Loop):
                    carry = run_loop(step, turn, carry)
                else:
                    carry = _run_layer(step, context, at_layer(weights[step.indices[0]], turn), turn, carry)
            return carry

        def run_loop(loop: Loop, turn: Array, carry: _Carry) -> _Carry:
            turns = jnp.arange(loop.repeats, dtype=jnp.int32) + turn * loop.repeats
            return lax.scan(lambda carry, turn: (run(loop.steps, turn, carry), None), carry, turns)[0]

        return run(self.plan, jnp.int32(0), carry)

    def _run_unrolled(self, weights: Tree, context: LayerContext, carry: _Carry) -> _Carry:
        kinds = [(block, index if index in context.singled_out else None) for index, block in enumerate(self.layers)]
        indices_of: dict[tuple[Block, int | None], tuple[int, ...]] = {}
        for index, kind in enumerate(kinds):
            indices_of[kind] = (*indices_of.get(kind, ()), index)
        # Equal layers share a jitted function, so that they are traced and lowered once. XLA inlines the calls.
        runs = {
            kind: jax.jit(partial(_run_layer, Body(kind[0], own), context, is_unrolled=True))
            for kind, own in indices_of.items()
        }
        for index, kind in enumerate(kinds):
            turn = jnp.int32(indices_of[kind].index(index))
            carry = runs[kind](at_layer(weights[index], jnp.int32(0)), turn, carry)
            # Without this, XLA puts off each layer's writes to the state until the end, and so keeps their inputs.
            carry = lax.optimization_barrier(carry)
        return carry


def _run_layer(
    body: Body, context: LayerContext, weights: Tree, turn: Array, carry: _Carry, is_unrolled: bool = False
) -> _Carry:
    x, state, carried = carry
    layer = CurrentLayer(body.indices, turn, body.block.state(), is_unrolled)
    own = replace(context, state=state, carried=carried, layer=layer)
    x = own.enter_layer(x)
    x = body.block(weights, x, own)
    return x, own.state, own.carried


def _plan(layers: Sequence[Block], starts: list[int]) -> list[Body | Loop]:
    """Folds the layers that repeat into loops.

    `starts` has the index of `layers[0]` in the whole model, for each time that these layers run.
    """
    numbers: dict[Block, int] = {}
    kinds = [numbers.setdefault(layer, len(numbers)) for layer in layers]
    steps: list[Body | Loop] = []
    offset = 0
    while offset < len(layers):
        period, repeats = _longest_repetition(kinds[offset:])
        indices = [start + offset + repeat * period for start in starts for repeat in range(repeats)]
        if repeats == 1:
            steps.append(Body(layers[offset], tuple(indices)))
        else:
            steps.append(Loop(_plan(layers[offset : offset + period], indices), repeats))
        offset += period * repeats
    return steps


def _longest_repetition(kinds: list[int]) -> tuple[int, int]:
    """Returns the period and the count of the repetition that covers most of the list's beginning, or else (1, 1)."""
    best_period, best_repeats = 1, 1
    for period in range(1, len(kinds) // 2 + 1):
        repeats = 1
        while kinds[repeats * period : (repeats + 1) * period] == kinds[:period]:
            repeats += 1
        if repeats > 1 and period * repeats > best_period * best_repeats:
            best_period, best_repeats = period, repeats
    return best_period, best_repeats


def _bodies_in(steps: list[Body | Loop]) -> Iterator[Body]:
    for step in steps:
        if isinstance(step, Loop):
            yield from _bodies_in(step.steps)
        else:
            yield step
