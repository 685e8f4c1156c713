"""Bounds the memory that a program takes while it runs.

The bound comes from shapes and not from compiled programs, because those depend on the size of the KV cache.
"""

import math

from intarsia.model.params import Param, Role, activation_width, params_in
from intarsia.serving.engine.batch.limits import Limits
from intarsia.serving.types.hook import AT_LOGITS
from intarsia.serving.worker.served_model import ServedModel
from intarsia.serving.worker.sizing.sizes import with_picture_buckets

# This is for a step's uploads and results, and for the gaps that the allocator leaves.
MARGIN_BYTES = 2**28
_BYTES_PER_LOGIT = 16
_FLOAT32_BYTES = 4


def reserve_for_temporaries(model: ServedModel, limits: Limits) -> int:
    """Returns the need of the most demanding program. Programs run one after another, so their needs do not add up."""
    return max(needs_by_program(model, limits).values()) + MARGIN_BYTES


def needs_by_program(model: ServedModel, limits: Limits) -> dict[str, int]:
    """Returns the bytes that the largest backbone, the largest sampler and the largest call of a tower take."""
    towers = with_picture_buckets(model, limits).towers
    entries = limits.sampler_buckets.top
    in_backbone = [hook.temporary_bytes(limits.token_budget) for hook in model.hooks if hook.at != AT_LOGITS]
    in_sampler = [hook.temporary_bytes(entries) for hook in model.hooks if hook.at == AT_LOGITS]
    return {
        "backbone": _backbone_bytes(model, limits) + max(in_backbone, default=0) + _following_bytes(model, limits),
        "drafter": _drafting_bytes(model, limits),
        "sampler": _BYTES_PER_LOGIT * entries * limits.vocab_size + max(in_sampler, default=0),
        "encoder": max((tower.temporary_bytes() for tower in towers), default=0),
    }


def _following_bytes(model: ServedModel, limits: Limits) -> int:
    """Bounds what a drafter adds to the backbone: the rows and taps that it waits for, each also joined and widened."""
    if model.drafter is None:
        return 0
    kept = 3 * (1 + len(model.drafter.tapped_layers)) * limits.hidden_size
    return _FLOAT32_BYTES * limits.token_budget * kept


def _drafting_bytes(model: ServedModel, limits: Limits) -> int:
    if model.drafter is None:
        return 0
    per_token = _FLOAT32_BYTES * activation_width(model.drafter.layers.params(), model.shards)
    per_token += _BYTES_PER_LOGIT * limits.vocab_size
    return limits.draft_buckets.top * limits.draft_block * per_token


def _backbone_bytes(model: ServedModel, limits: Limits) -> int:
    stack = model.spec.layers
    by_kind_of_layer = [params_in(layer.params()) for layer in dict.fromkeys(stack.layers)]
    activations = _FLOAT32_BYTES * limits.token_budget * activation_width(by_kind_of_layer, model.shards)

    # In a loop, the compiler may copy one layer's weights out of their stack, though never all its experts.
    copied = 0
    if not stack.is_unrolled:
        copied = max(sum(math.prod(param.shape(model.shards)) for param in own) for own in by_kind_of_layer)

    # A prefill may widen a quantized matrix, or one expert, before it multiplies.
    matrices = [param for own in by_kind_of_layer for param in own if param.role is Role.MATRIX]
    quantized = [param for param in matrices if param.scheme() or model.is_int8]
    widened = max((math.prod(param.shape(model.shards)) for param in quantized), default=0)
    adapting = max((_expert_lora_bytes(param, model, limits) for param in matrices if param.experts > 1), default=0)
    return activations + adapting + (copied + widened) * model.weight_dtype.itemsize


def _expert_lora_bytes(weight: Param, model: ServedModel, limits: Limits) -> int:
    """Bounds the tiles of pairs and their factors, which come to twice the pairs and twice one layer's factors."""
    inner = limits.adapter_slots * limits.adapter_room.expert_rank * len(weight.tensors)
    if not inner:
        return 0
    lines = limits.token_budget * weight.top_k + weight.shard_experts(model.shards) * inner
    return 2 * _FLOAT32_BYTES * lines * sum(weight.shape(model.shards))
