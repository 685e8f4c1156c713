"""Lets users describe a function of their own that runs inside the model."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

AT_LATENT = "latent"
AT_LOGITS = "logits"


@dataclass(frozen=True, kw_only=True)
class Hook:
    """Holds a JAX function that is compiled into the engine, and that each request may switch on. See docs/hooks.md.

    Attributes:
        name: What a request's `hooks` calls it.
        at: A layer's index, where `x` is what enters that layer; "latent", where `x` is the final hidden state and the
            result is the next row; or "logits", where `x` is `(vocabulary,)` before any other processing.
        function: `(weights, x, at) -> x` for one position, with `x` in float32. It may return `(x, record)`, and the
            records come back in the output's `hooks[name]`. `at` has the request's `args`, the `position`, the `id` of
            the token there or -1 at a row, and a random `key` from the request's seed and the position.
        weights: Any tree of arrays, or None. `LLM.update_weights` can replace it while serving.
        args: An example, which fixes the shapes and types of a request's arguments, and is their default.
    """

    name: str
    at: int | Literal["latent", "logits"]
    function: Callable[..., Any]
    weights: Any = field(default=None, repr=False)
    args: Any = None
