"""Hooks for the tiny models. Their functions use only operators, so `PlainLoop` can run them on NumPy's arrays."""

from dataclasses import replace

import jax
import numpy as np

from intarsia import Hook
from tests.support.tiny import HIDDEN, VOCAB

_random = np.random.default_rng(5)


def _normal(*shape):
    return _random.normal(0, shape[0] ** -0.5, shape).astype(np.float32)


def _bend(weights, x, at):
    features = (x @ weights["down"]).clip(0)
    amount = at.args["scale"] * (at.position >= at.args["start"]) * (1 + (at.id % 2 == 0))
    return x + amount * (features @ weights["up"]), {"features": features, "id": at.id, "position": at.position}


def _think(weights, x, at):
    return at.args * (x @ weights), x[0]


def _tilt(weights, x, at):
    return at.args * x + weights * (at.position % 3 + at.id % 2), x.max()


def _shake(weights, x, at):
    noise = jax.random.normal(at.key, x.shape)
    return x + noise, noise


BEND = Hook(
    name="bend",
    at=1,
    function=_bend,
    weights={"down": _normal(HIDDEN, 5), "up": _normal(5, HIDDEN)},
    args={"scale": np.float32(1), "start": 0},
)
CLAMP = Hook(name="clamp", at=-1, function=lambda weights, x, at: x.clip(-at.args, at.args), args=np.float32(1))
THINK = Hook(name="think", at="latent", function=_think, weights=_normal(HIDDEN, HIDDEN), args=np.float32(0.5))
TILT = Hook(name="tilt", at="logits", function=_tilt, weights=20 * _normal(VOCAB), args=np.float32(1))
SHAKE = Hook(name="shake", at=0, function=_shake)
HOOKS = [BEND, CLAMP, THINK, TILT, SHAKE]


def with_arguments(given, hooks=HOOKS):
    """The hooks that a request's option `hooks` switches on, each with the request's arguments as its own."""
    used = []
    for hook in hooks:
        if hook.name in (given or {}):
            args = given[hook.name]
            args = hook.args | args if isinstance(args, dict) else args
            used.append(hook if args is None else replace(hook, args=args))
    return used


def assert_same_records(found, expected, tolerance):
    assert jax.tree.structure(found or {}) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, 0, tolerance)
