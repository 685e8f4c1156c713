"""What the programs are compiled for, besides their sizes."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from intarsia.model.config import DecoderConfig
from intarsia.model.loader import weight_specs
from intarsia.model.weights import Source, Weights, sources
from intarsia.ops.backend import Backend
from intarsia.serving.engine.limits import Limits
from intarsia.serving.intake.own_encoder import LoadedEncoder


@dataclass(frozen=True)
class Model:
    """A model as this process runs it."""

    config: DecoderConfig
    backend: Backend
    weight_dtype: np.dtype
    may_round: bool = False  # in the decoder's products, on a CPU; a tower's always may
    is_int8: bool = False  # of the decoder's matrices
    # Not in the repr, since only their own programs depend on them.
    encoders: tuple[LoadedEncoder, ...] = field(default=(), repr=False)

    @property
    def activation_dtype(self) -> np.dtype:
        return np.dtype(np.float32) if self.backend.on_cpu else self.weight_dtype

    def sources(self, with_tower: bool) -> tuple[Weights[Source], Any]:
        """Of the decoder, and of the vision tower, of which every shard holds all."""

        def marked(source: Source) -> Source:
            return replace(source, may_round=self.may_round, is_int8=self.is_int8 and len(source.shape) == 2)

        tower = self.config.vision.sources() if self.config.vision and with_tower else None
        return jax.tree.map(marked, sources(self.config)), jax.tree.map(lambda s: replace(s, may_round=True), tower)

    def weight_specs(self, limits: Limits) -> tuple[Weights[Any], Any]:
        return weight_specs(self.sources(bool(limits.encoder_buckets)), self.backend, self.weight_dtype)
