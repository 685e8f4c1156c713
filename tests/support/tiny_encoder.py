"""An encoder of one's own, whose rows are its frames times a kernel."""

import jax
import numpy as np

from intarsia import Encoder
from tests.support.tiny import HIDDEN

KERNEL = np.random.default_rng(0).normal(0, 0.1, (3, HIDDEN)).astype(np.float32)


def padded(signal):
    if signal.ndim != 2 or len(signal) > 20:
        raise ValueError("expected up to 20 frames of 3")
    return np.pad(signal, [(0, (4 if len(signal) <= 4 else 20) - len(signal)), (0, 0)]), len(signal)


SIGNAL = Encoder(
    name="signal",
    prepare=padded,
    module=lambda kernel, frames, length: frames @ kernel,
    weights=KERNEL,
    buckets=[(jax.ShapeDtypeStruct((size, 3), "f4"), jax.ShapeDtypeStruct((), "i4")) for size in (4, 20)],
    count_rows=lambda frames, length: length,
    batch_sizes=(1, 3),
)


def signal_part(data, name="signal"):
    return {"type": "encoder", "name": name, "data": data}
