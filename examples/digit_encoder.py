"""The encoder of new_sense.ipynb: 8 x 8 pixels to two rows of SmolLM2."""

import jax
from flax import linen

from intarsia import Encoder

ROWS, HIDDEN = 2, 576
EMBEDDING_DEVIATION = 0.13  # so that the rows start at the scale of the model's tokens


class DigitEncoder(linen.Module):
    @linen.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = linen.gelu(linen.Dense(256)(images.reshape(len(images), -1) / 8 - 1))
        rows = linen.Dense(ROWS * HIDDEN)(x).reshape(len(images), ROWS, HIDDEN)
        return linen.LayerNorm()(rows) * EMBEDDING_DEVIATION


# Each restores the Orbax checkpoint of its own name, from where the server is started.
trained, untrained = (
    Encoder(
        name=name,
        prepare=lambda image: image,
        module=DigitEncoder(),
        weights=name,
        buckets=[jax.ShapeDtypeStruct((8, 8), "float32")],
    )
    for name in ("trained", "untrained")
)
