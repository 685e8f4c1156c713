"""Lets users describe an encoder of their own."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from intarsia.model.towers.bucket import VISION_TOWER
from intarsia.model.user_code import import_named

_TAKES = ("array", "bytes", "audio")


class _DefaultSizes(tuple[int, ...]):
    """Tells the default from equal sizes that a user gave, since only those ask a module on the host for stacks."""


@dataclass(frozen=True, kw_only=True)
class Encoder:
    """Makes rows of a request's data inside the engine, batched and cached as images are. See docs/encoders.md.

    Attributes:
        name: What a request's `{"type": "encoder", "name": ...}` part calls it.
        module: A Flax module, or `f(weights, *inputs)`, which takes a batch of inputs and gives (batch, rows, hidden).
            With `on_host`, any callable from one input to its (rows, hidden), such as a `torch.nn.Module`.
        on_host: Whether to call `module` as it is, on a thread of its own, and not compile it for the device.
        prepare: From a request's data to an array, or a tuple of them, which on the device must be padded to one of the
            buckets. By default the data is the input. A ValueError that it raises reaches the client.
        buckets: On the device: for each, the shape and type of one example's inputs, as a `jax.ShapeDtypeStruct` or a
            tuple of them.
        weights: On the device: a tree of arrays, or the folder of its Orbax checkpoint. An NNX module may have its own.
        takes: Whether a request's data is a NumPy "array", "bytes", or "audio" as mono float32 samples. The first
            encoder that takes audio also gets every audio part.
        sampling_rate: Of the audio that it takes, in Hz.
        count_rows: From one example's inputs to how many of its rows count. By default, all do.
        batch_sizes: Each bucket is compiled once for each of these. If they are given with `on_host`, `module` takes a
            stack of that many inputs of one shape, and gives the rows of each.
    """

    name: str
    module: Any
    on_host: bool = False
    prepare: Callable[[Any], Any] | None = None
    buckets: Sequence[Any] = ()
    weights: Any = None
    takes: Literal["array", "bytes", "audio"] = "array"
    sampling_rate: int = 16000
    count_rows: Callable[..., int] | None = None
    batch_sizes: Sequence[int] = _DefaultSizes((1, 8))


def takes_stacks(encoder: Encoder) -> bool:
    """Returns True if an encoder on the host takes stacks of inputs."""
    return not isinstance(encoder.batch_sizes, _DefaultSizes)


def load_encoders(given: Iterable[Encoder | str]) -> tuple[Encoder, ...]:
    """Checks the encoders, and imports any that is given as the text FILE.py:NAME or MODULE:NAME."""
    encoders = tuple(import_named(one, "encoder") if isinstance(one, str) else one for one in given)
    for encoder in encoders:
        _check(encoder)
    if len({encoder.name for encoder in encoders}) < len(encoders):
        raise ValueError("Two of the encoders have the same name.")
    return encoders


def audio_encoder_among(encoders: Iterable[Encoder]) -> Encoder | None:
    """Returns the encoder that gets the audio parts, in place of any tower of the model's."""
    return next((encoder for encoder in encoders if encoder.takes == "audio"), None)


def as_tuple(inputs: Any) -> tuple[Any, ...]:
    return inputs if isinstance(inputs, tuple) else (inputs,)


def _check(encoder: Any) -> None:
    if not isinstance(encoder, Encoder):
        raise ValueError(f"encoders must hold intarsia.Encoder objects, got {type(encoder).__name__}.")
    subject = f"The encoder {encoder.name!r}"
    is_plain_name = encoder.name != VISION_TOWER and re.fullmatch(r"[\w-]+", encoder.name)
    if not is_plain_name or min(encoder.batch_sizes, default=0) < 1:
        raise ValueError(f"{subject} needs batch_sizes, and a plain name other than {VISION_TOWER!r}.")
    if encoder.takes not in _TAKES or encoder.sampling_rate < 1:
        raise ValueError(f"{subject} needs takes to be one of {_TAKES}, and a sampling_rate above 0.")
    if not encoder.on_host:
        if not encoder.buckets:
            raise ValueError(f"{subject} cannot be loaded: it has no buckets. Outside JAX, set on_host=True.")
        return
    if not callable(encoder.module) or encoder.weights is not None or encoder.buckets:
        raise ValueError(f"{subject} runs on the host, and so needs a callable module, and no weights or buckets.")
    if encoder.takes == "bytes" and takes_stacks(encoder) and encoder.prepare is None:
        raise ValueError(f"{subject} has batch_sizes, and so needs a prepare that makes arrays of its bytes.")
