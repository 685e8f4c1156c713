"""Describes a model as this process runs it: its blocks, with the chosen kernels, types and sharding."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from intarsia.model.cache_layout import CacheLayout
from intarsia.model.context import PagedKV, State
from intarsia.model.drafters.drafter import Drafter
from intarsia.model.loading import loader
from intarsia.model.loading.weight_formats import Formats
from intarsia.model.params import Tree, params_in
from intarsia.model.spec import ModelSpec
from intarsia.model.towers.built_in import BuiltInTower
from intarsia.model.towers.tower import Tower
from intarsia.ops.attention.contract import HeadShape
from intarsia.ops.attention.kernel import AttentionKernel
from intarsia.ops.experts.contract import ExpertKernel
from intarsia.ops.matmul.kernel import MatmulKernel
from intarsia.ops.quantization import Scheme
from intarsia.ops.recurrent.kernel import RecurrentKernel
from intarsia.ops.registry import choose_tokenwise, with_scaled_kernel
from intarsia.ops.tokenwise.xla import Tokenwise
from intarsia.serving.config.speculative import SpeculativeConfig
from intarsia.serving.worker.feature import DeviceFeature
from intarsia.serving.worker.traced_hook import TracedHook


@dataclass(frozen=True)
class ServedModel:
    spec: ModelSpec
    platform: str  # This is JAX's name for the platform.
    shards: int  # This is the tensor-parallel size.
    attention: AttentionKernel
    matmul: MatmulKernel
    experts: ExpertKernel
    recurrent: RecurrentKernel
    weight_dtype: np.dtype
    may_round: bool = False  # If True, a CPU may round the inputs of the language model's matmuls.
    is_int8: bool = False  # If True, the language model's matrices are held in int8.
    # If True, only the products are in float16. The hidden states of many models outgrow that type.
    has_bfloat16_activations: bool = False
    # The repr keys the programs on disk. It leaves the towers out, since only a tower's own programs depend on it.
    towers: tuple[Tower, ...] = field(default=(), repr=False)
    hooks: tuple[TracedHook, ...] = field(default=(), repr=False)  # Their features have them in the programs' keys.
    speculation: SpeculativeConfig | None = field(default=None, repr=False)
    drafter: Drafter | None = field(default=None, repr=False)  # Its feature has it in the programs' keys.
    # These come beside the built-in features. The programs that trace them have them in their keys.
    added_features: tuple[DeviceFeature, ...] = field(default=(), repr=False)

    @property
    def on_cpu(self) -> bool:
        return self.platform == "cpu"

    @property
    def on_gpu(self) -> bool:
        return self.platform == "gpu"

    @property
    def activation_dtype(self) -> np.dtype:
        if self.on_cpu:
            return np.dtype(np.float32)
        return np.dtype("bfloat16") if self.has_bfloat16_activations else self.weight_dtype

    @property
    def tokenwise(self) -> Tokenwise:
        return choose_tokenwise(self.attention)

    @property
    def formats(self) -> Formats:
        return Formats(with_scaled_kernel(self.matmul, self.experts), self.weight_dtype, self.may_round, self.is_int8)

    @property
    def schemes(self) -> list[Scheme]:
        """Returns the schemes of the checkpoint's quantized matrices, as one shard holds them."""
        schemes = (param.scheme(self.shards) for param in params_in(self.all_params))
        return list(dict.fromkeys(filter(None, schemes)))

    @property
    def weights_name(self) -> str:
        """Returns the names of the weights' formats, for people to read."""
        names = dict.fromkeys(scheme.name for scheme in self.schemes)
        return " and ".join([*names, "int8" if self.is_int8 else self.weight_dtype.name])

    @property
    def built_in_towers(self) -> list[BuiltInTower[Any]]:
        return [tower for tower in self.towers if isinstance(tower, BuiltInTower)]

    @cached_property
    def cache_layout(self) -> CacheLayout:
        return CacheLayout.of(self.layer_states, self.shards)

    @property
    def layer_states(self) -> list[State | None]:
        """Returns what each layer keeps between steps. A drafter's layers follow the model's."""
        return self.spec.states() + (self.drafter.states() if self.drafter else [])

    @property
    def all_params(self) -> list[Tree]:
        return [self.spec.params(), self.drafter.params() if self.drafter else None]

    def head_shape(self, kv: PagedKV) -> HeadShape:
        """Returns the heads that one shard has of a layer that attends."""
        return HeadShape(
            kv.shard_heads(self.shards),
            kv.shard_kv_heads(self.shards),
            kv.head_dim,
            self.activation_dtype,
            kv.is_latent,
        )

    def weight_specs(self) -> Tree:
        """Returns the shapes and types of the language model's weights, on one shard."""
        return self._weight_specs

    def drafter_specs(self) -> Tree:
        """Returns the same for the drafter's weights, or None."""
        return loader.weight_specs(self.drafter.params(), self.formats, self.shards) if self.drafter else None

    @cached_property
    def _weight_specs(self) -> Tree:
        return loader.weight_specs(self.spec.params(), self.formats, self.shards)
