"""A model's own vision encoder as a `Tower`."""

from dataclasses import dataclass, field

import numpy as np
from jax import Array
from jax import ShapeDtypeStruct as Spec
from jax.sharding import Mesh
from jaxtyping import Float

from intarsia.model.loading import loader
from intarsia.model.loading.tensor_reader import ReadTensor
from intarsia.model.params import Tree, activation_width
from intarsia.model.sharding import REPLICATED
from intarsia.model.towers.bucket import VISION_TOWER, Bucket
from intarsia.model.towers.vision import Vision
from intarsia.ops.attention.kernel import AttentionKernel

# By channel: what a byte is multiplied by, and what is then added.
_NORMALIZATION = Spec((2, 3), np.float32)


@dataclass(frozen=True)
class VisionTower:
    vision: Vision
    attention: AttentionKernel
    formats: loader.Formats
    activation_dtype: np.dtype
    # Not in the repr, since one bucket's program does not depend on which others there are.
    row_counts: tuple[int, ...] = field(repr=False)

    name = VISION_TOWER

    @property
    def buckets(self) -> dict[Bucket, tuple[Spec, ...]]:
        return {Bucket.of_vision(rows): (_NORMALIZATION, *self.vision.input_specs(rows)) for rows in self.row_counts}

    def weight_specs(self) -> Tree:
        return loader.weight_specs(self.vision.params(), self.formats)

    def load_weights(self, read: ReadTensor, mesh: Mesh, progress: bool) -> Tree:
        return loader.load_weights(self.vision.params(), read, self.formats, mesh, REPLICATED, progress)

    def activation_elements(self) -> int:
        patches = self.vision.input_specs(max(self.row_counts))[0].shape[0]
        return patches * activation_width(self.vision.layers.params())

    def __call__(self, weights: Tree, *inputs: Array) -> Float[Array, "1 rows hidden"]:
        (factor, offset), pixels, *more = (batch[0] for batch in inputs)
        patches = (pixels * factor[:, None] + offset[:, None]).reshape(len(pixels), -1)
        return self.vision.encode(weights, self.attention, patches.astype(self.activation_dtype), *more)[None]
