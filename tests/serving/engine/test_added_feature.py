"""A feature that the package knows nothing of, added with one class for the host and one for the device.

It scales what enters the second layer, adds a request's own vector to its logits, and counts the positions that the
device has scaled. Only one such request may run at a time.
"""

import re
from dataclasses import dataclass
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax import ShapeDtypeStruct as Spec

from intarsia.compile_cache import events
from intarsia.compile_cache.programs import Program
from intarsia.serving import engine
from intarsia.serving.config.engine import EngineConfig
from intarsia.serving.engine.sched.feature import Feature
from intarsia.serving.inputs.prompt.tokenization import Tokenization
from intarsia.serving.service import Service
from intarsia.serving.worker.feature import DeviceFeature
from tests.conftest import SMALL
from tests.support.buckets import one_bucket
from tests.support.reference import greedy
from tests.support.serving import wait_for

LAYER = 1
COUNT = 6


@dataclass
class Gain:
    factor: float
    bias: np.ndarray
    scaled_positions: int = 0


class HostGain(Feature):
    def __init__(self, manager):
        super().__init__(manager.slots)
        self.manager = manager
        self.reads = {}

    def has_room(self, request):
        return Gain not in request.features or not self.subscribers

    def attach(self, slot, request):
        if Gain in request.features:
            self.manager.call("clear_count")
        return Gain in request.features

    def prepare_forward(self, batch, forward):
        [(slot, request)] = self.subscribers.items()
        is_own = forward.tokens["slot"] == slot
        forward.inputs["gain"] = np.where(is_own, request.get(Gain).factor - 1, 0).astype(np.float32)
        self.reads[batch] = request, forward.add_read("read_count")

    def prepare_sample(self, batch, draws):
        draws.inputs["gain"] = {request: request.get(Gain).bias for request in self.subscribers.values()}

    def process_output(self, batch, output):
        if batch in self.reads:
            request, read = self.reads.pop(batch)
            request.get(Gain).scaled_positions = int(output.computed.read(read))


def cleared(count):
    return count * 0


@dataclass(frozen=True)
class DeviceGain(DeviceFeature):
    name = "gain"
    layers: int

    def state(self, limits):
        return Spec((), np.int32)

    def inputs(self, limits, tokens):
        return Spec((tokens,), np.float32)

    def sampler_inputs(self, limits, entries):
        return Spec((entries, limits.vocab_size), np.float32)

    def programs(self, limits, state):
        yield Program("clear_count", cleared, (), (self.state(limits),), donated=(0,))

    def handlers(self):
        def read_count(resident):
            count = np.array(resident.backbone.features[self.name])
            return lambda: count

        return {"clear_count": self.updater("clear_count"), "read_count": read_count}

    def layers_entered(self, step):
        return jnp.arange(self.layers + 1) == LAYER

    def enter_layer(self, step, carry, x, layer):
        return carry, x * (1 + jnp.where(layer.index == LAYER, step.inputs, 0))[:, None]

    def end_step(self, step, carry):
        return step.state + (step.inputs != 0).sum(dtype=jnp.int32)

    def logits(self, step, logits):
        return logits + step.inputs


def plain_loop(model, ids, gain):
    """Greedy tokens from transformers, with a torch hook in the feature's place."""
    ids = list(ids)
    hook = model.model.layers[LAYER].register_forward_pre_hook(lambda _, given: (given[0] * gain.factor, *given[1:]))
    with hook, torch.no_grad():
        for _ in range(COUNT):
            ids.append(int((model(torch.tensor([ids])).logits[0, -1].numpy() + gain.bias).argmax()))
    return ids[-COUNT:]


def test_a_feature_from_outside_runs_beside_plain_requests(folder_of, reference):
    options = EngineConfig.from_arguments(model=folder_of("llama"), enable_prefix_caching=False, **SMALL)
    with one_bucket():
        service = Service(options, [HostGain], [DeviceGain(reference.model.config.num_hidden_layers)])
    compilations = events.compilations()
    ids = list(range(3, 24))
    no_bias = np.zeros(service.limits.vocab_size, np.float32)
    some_bias = np.random.default_rng(0).normal(0, 3, len(no_bias)).astype(np.float32)
    gains = [Gain(0.1, no_bias), None, Gain(-1, some_bias)]

    generations = service.prepare([{"prompt_token_ids": ids}] * 3, greedy(COUNT), Tokenization())
    for generation, gain in zip(generations, gains, strict=True):
        if gain:
            generation.requests[0].features[Gain] = gain
    service.submit(generations, lambda place: None)
    wait_for(lambda: all(generation.requests[0].finish_reason for generation in generations))
    assert generations[0].requests[0].times.last_token_ts < generations[2].requests[0].times.scheduled_ts
    service.engine.close()

    expected = [plain_loop(reference.model, ids, gain or Gain(1, no_bias)) for gain in gains]
    assert [generation.poll().outputs[0].token_ids for generation in generations] == expected
    assert len(set(map(tuple, expected))) == 3
    assert gains[0].scaled_positions == gains[2].scaled_positions == len(ids) + COUNT - 1
    assert events.compilations() == compilations


@pytest.mark.parametrize("pattern", ["core.py", "sched/*.py", "*_builder.py"])
def test_the_loop_and_the_scheduler_name_no_feature(pattern):
    names = re.compile(
        r"beam|stream|latent|soft|steer|readout|\btap|mask|grammar|adapter|lora|draft|specul|encod", re.I
    )
    files = list(Path(engine.__file__).parent.glob(pattern))
    assert files
    assert {file.name: found for file in files if (found := names.findall(file.read_text()))} == {}
