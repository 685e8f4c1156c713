"""Runs a device's programs before any request does, so that a fault ends the start and not the first request.

On an accelerator this also sets up CUDA graphs and collectives, and shows that each program finds its memory.
"""

import itertools

import jax
import numpy as np

from intarsia.serving.engine.batch import step
from intarsia.serving.engine.batch.limits import Limits
from intarsia.serving.types.sampling_params import MAX_LISTED_IDS
from intarsia.serving.worker.jax_device import JaxDevice
from intarsia.serving.worker.served_model import ServedModel

_SLOT = 0
_TRIAL_TOKENS = 4


def warm_up(device: JaxDevice, model: ServedModel, limits: Limits) -> None:
    """Raises a ValueError unless a step of a few tokens gives finite hidden states and logits.

    A CPU has nothing to set up and would be slow at the large buckets, so it runs the smallest alone.
    """
    token_buckets = limits.token_buckets.sizes
    sampler_buckets = limits.sampler_buckets.sizes
    if model.on_cpu:
        token_buckets = token_buckets[:1]
        sampler_buckets = sampler_buckets[:1]
    else:
        _run_small_programs(device, limits)

    for bucket in reversed(token_buckets):
        computed = device.forward(_forward(limits, bucket))
        _require_finite(computed.finite()[0], f"hidden states, in a step of {bucket} positions", model)
    for bucket in reversed(sampler_buckets):
        sampled = device.sample(_sample(bucket))
        _require_finite(sampled.tokens()[0] >= 0, f"logits, in a step of {bucket} requests", model)

    device.wait()


def _require_finite(is_finite: bool, what: str, model: ServedModel) -> None:
    if is_finite:
        return
    causes = ["The checkpoint may hold such values."]
    if model.activation_dtype == np.float16:
        causes.append("The model may outgrow float16, which dtype bfloat16 avoids.")
    if not model.on_cpu and model.attention.name != "xla":
        causes.append("If it starts with attention_backend xla, a kernel is at fault: please report that.")
    raise ValueError(f"On trial tokens, the model gave NaN or infinity among its {what}. {' '.join(causes)}")


def _forward(limits: Limits, bucket: int) -> step.Forward:
    """Returns the first step of a short prompt, padded to the bucket. It keeps no recurrent state."""
    count = min(_TRIAL_TOKENS, bucket, limits.page_size, limits.max_model_len)
    positions = np.arange(count)
    tokens = np.zeros(bucket, step.token_record(limits.kv_groups))
    tokens["source"] = step.LOOKED_UP
    tokens["state_write"] = step.NO_STATE
    tokens["slot"] = limits.slots

    prompt = tokens[:count]
    # Special and untrained tokens lie at a vocabulary's two ends.
    prompt["id"] = (limits.base_vocab_size // 3 + positions) % limits.base_vocab_size
    prompt["slot"] = _SLOT
    prompt["position"] = positions[:, None]
    prompt["last_visible"] = positions
    prompt["pages"] = np.arange(limits.kv_groups)

    sequences = np.zeros(limits.sequences_in(bucket), step.SEQUENCE)
    own = sequences[:1]
    own["slot"] = _SLOT
    own["kv_len"] = own["tokens"] = count
    own["state_read"] = step.NO_STATE
    return step.Forward(tokens, sequences)


def _sample(bucket: int) -> step.Sample:
    """Returns a step that scores a token at the first position. It draws none, so the slot stays as it was."""
    entries = np.zeros(bucket, step.SAMPLER_ENTRY)
    entries["repetition_penalty"] = entries["top_p"] = 1
    own = entries[:1]
    own["is_live"] = own["wants_logprobs"] = 1
    own["slot"] = _SLOT
    return step.Sample(entries)


def _run_small_programs(device: JaxDevice, limits: Limits) -> None:
    """Calls the programs that prepare a step, and each feature's own, with values that change nothing."""
    slot = np.int32(_SLOT)
    pair = np.zeros(2, np.int32)
    history = np.zeros(limits.vocab_size, np.int32)
    bias = np.zeros(limits.vocab_size, np.float32)
    own_calls = [
        step.Call("set_pages", (slot, np.zeros((limits.kv_groups, limits.page_table_width), np.int32))),
        step.Call("set_options", (slot, history, bias, np.zeros(MAX_LISTED_IDS, np.int32))),
        step.Call("fork", (pair, np.zeros((2, limits.kv_groups), np.int32), pair)),
        step.Call("look_up", (np.zeros(step.LOOK_UP_IDS, np.int32),)),
    ]
    for size in limits.sampler_buckets.sizes:
        hidden = np.zeros((size, limits.hidden_size), limits.activation_dtype)
        own_calls.append(step.Call("logits", (_sample(size), hidden)))
    for call in itertools.chain(own_calls, *(feature.warm_up_calls(limits) for feature in device.features)):
        jax.block_until_ready(device.call(call))
