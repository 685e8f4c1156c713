"""Lists every program that serving calls, with its input shapes and what is sharded.

Backbones and samplers compile separately, which makes N + M programs and not N x M.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from jax import ShapeDtypeStruct as Spec

from intarsia.compile_cache.programs import Program
from intarsia.model.sharding import REPLICATED, SHARDED
from intarsia.ops import host_limits
from intarsia.serving.engine.batch.limits import Limits
from intarsia.serving.engine.batch.step import LOOK_UP_IDS, SAMPLER_ENTRY, SEQUENCE, token_record
from intarsia.serving.types.sampling_params import MAX_LISTED_IDS
from intarsia.serving.worker.buffers import Buffers, allocate, buffer_specs
from intarsia.serving.worker.features import device_features
from intarsia.serving.worker.features.drafts import DRAFTER_WEIGHTS
from intarsia.serving.worker.programs.backbone import backbone, look_up
from intarsia.serving.worker.programs.pages import fork, set_pages
from intarsia.serving.worker.programs.records import ints, words_of
from intarsia.serving.worker.programs.sampler import SamplerSpec, head_size_spec, model_logits, sampler, set_options
from intarsia.serving.worker.served_model import ServedModel
from intarsia.serving.worker.state import BackboneState

_FEW_CORES = 4
# Up to this many tokens, a matmul of XLA's own may beat cuBLAS's by enough to be worth tuning.
_MOST_TUNED_TOKENS = 64
# These are typed loosely, since they stand in the place of arrays.
_SAME: Any = REPLICATED
_SPLIT: Any = SHARDED


def describe(model: ServedModel, limits: Limits) -> list[Program]:
    catalog = _Catalog(model, limits)
    programs = [*catalog.small_programs(), *catalog.backbones(), *catalog.samplers(), *catalog.of_features()]
    # XLA's threads spin after each loop, and take that core from the native kernels. With few cores, that costs more
    # than the loop gains.
    is_serial = model.attention.name == "cpu" and host_limits.thread_count() <= _FEW_CORES
    return [replace(program, is_serial=is_serial) for program in programs]


class _Catalog:
    def __init__(self, model: ServedModel, limits: Limits) -> None:
        self._model = model
        self._limits = limits
        self._features = device_features(model, limits)
        self._specs = buffer_specs(model, limits)
        self._partitions = BackboneState(
            caches=_SPLIT,
            recurrent=_SPLIT,
            page_table=_SAME,
            hidden=_SAME,
            ids=_SAME,
            last_hidden=_SAME,
            features={feature.name: feature.partition for feature in self._features},
        )

    def small_programs(self) -> Iterator[Program]:
        model = self._model
        limits = self._limits
        unwritten = tuple(feature.name for feature in self._features if not feature.starts_as_zeros)
        outputs = Buffers(self._partitions, _SAME, _SAME)
        yield Program("allocate", allocate, (model.attention, self._specs, unwritten), (), outputs=outputs)
        yield self._updater("set_pages", set_pages, ints(), ints(limits.kv_groups, limits.page_table_width))
        yield self._updater("fork", fork, ints(2), ints(2, limits.kv_groups), ints(2))
        options = ints(limits.vocab_size), Spec((limits.vocab_size,), np.float32), ints(MAX_LISTED_IDS)
        yield Program("set_options", set_options, (), (self._specs.sampler, ints(), *options), donated=(0,))
        embedding = {"embedding": model.weight_specs()["embedding"]}
        yield Program("look_up", look_up, (model,), (embedding, ints(LOOK_UP_IDS)), inputs=(_SPLIT, _SAME))

    def backbones(self) -> Iterator[Program]:
        model = self._model
        limits = self._limits
        specs = self._specs
        weights = model.weight_specs()
        if model.drafter:
            weights = weights | {DRAFTER_WEIGHTS: model.drafter_specs()}
        for feature in self._features:
            weights = feature.backbone_weights(limits, weights)
        # XLA's own matmuls can read int8, or one layer of a stack, where cuBLAS would need a copy.
        may_use_cublas = model.spec.layers.is_unrolled and not model.is_int8
        for size in limits.token_buckets.sizes:
            records = words_of(size, token_record(limits.kv_groups)), words_of(limits.sequences_in(size), SEQUENCE)
            uploads = specs.zeros.embeds[size], specs.zeros.inputs[size]
            yield Program(
                f"backbone_{size}",
                backbone,
                static=(model, self._features),
                arguments=(weights, specs.backbone, specs.sampler.last_token, *records, *uploads),
                donated=(1,),
                inputs=(_SPLIT, self._partitions, *[_SAME] * 5),
                outputs=(self._partitions, _SAME),
                uses_cublas=may_use_cublas and size > _MOST_TUNED_TOKENS,
            )

    def samplers(self) -> Iterator[Program]:
        model = self._model
        limits = self._limits
        state = self._specs.backbone
        head_matrix = model.spec.head_matrix(model.weight_specs())
        for size, inputs in self._specs.zeros.sampler_inputs.items():
            features = tuple(feature for feature in self._features if feature.name in inputs)
            spec = SamplerSpec(
                model.spec.head.without_weights(),
                model.spec.vocab_size,
                model.shards,
                model.on_cpu,
                limits.max_logprobs,
                model.tokenwise,
                limits.processes_logprobs,
                features,
                limits.most_drafts,
            )
            states = {name: state.features[name] for name in inputs}
            per_call = words_of(size, SAMPLER_ENTRY), head_size_spec(limits), states, inputs
            partitions = _SAME, _SAME, {feature.name: feature.partition for feature in features}, _SAME
            yield Program(
                f"sampler_{size}",
                sampler,
                static=(spec,),
                arguments=(head_matrix, self._specs.sampler, state.hidden, state.ids, state.last_hidden, *per_call),
                donated=(1,),
                inputs=(_SPLIT, _SAME, _SAME, _SAME, _SAME, *partitions),
            )
            yield Program(
                f"logits_{size}",
                model_logits,
                static=(spec,),
                arguments=(head_matrix, Spec((size, limits.hidden_size), limits.activation_dtype), *per_call),
                inputs=(_SPLIT, _SAME, *partitions),
                uses_cublas=not model.is_int8,
            )

    def of_features(self) -> Iterator[Program]:
        for feature in self._features:
            yield from feature.programs(self._limits, self._specs.backbone)

    def _updater(self, name: str, function: Any, *arguments: Any) -> Program:
        """Describes a program that takes the backbone's state and some arguments, and returns the new state."""
        return Program(
            name,
            function,
            static=(),
            arguments=(self._specs.backbone, *arguments),
            donated=(0,),
            inputs=(self._partitions, *[_SAME] * len(arguments)),
            outputs=self._partitions,
        )
