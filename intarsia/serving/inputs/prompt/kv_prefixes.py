"""Reads keys and values that a user gives as a prompt's first positions."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from intarsia.formats.types import is_float
from intarsia.serving.engine.batch.limits import Limits
from intarsia.serving.engine.request.prompt import Placement
from intarsia.serving.engine.request.spans.kv_prefix import KVPrefix
from intarsia.serving.engine.request.spans.latent import LatentRows
from intarsia.serving.inputs.processor_cache import ProcessorCache
from intarsia.serving.inputs.prompt.context import PromptContext
from intarsia.serving.inputs.prompt.parts import DataPart
from intarsia.serving.inputs.prompt.plan import Segment
from intarsia.serving.inputs.tensors.conversion import to_array
from intarsia.serving.inputs.tensors.raw_rows import check_finite
from intarsia.serving.types.errors import InputError

_NAMESPACE = "kv_prefix "  # This goes before each uuid, since rows and encoders share the cache.


@dataclass(frozen=True)
class KVPrefixSource:
    limits: Limits
    is_enabled: bool
    by_uuid: ProcessorCache[Any]

    def plan(self, part: DataPart, context: PromptContext) -> list[Segment]:
        check_model_takes_prefix(self.limits, part.field)
        if not self.is_enabled:
            raise InputError(f"{part.field} is a kv_prefix, which enable_prompt_embeds=False switches off.", part.field)
        if part.content is None:
            return [prefix_segment(context.recall(self.by_uuid, part, _NAMESPACE), part.field)]

        def admit(positions: int, size: int) -> None:
            context.limit.check_so_far(positions, part.field)
            context.hold(size)

        prefix = read_prefix(part.content, part.options.get("values"), self.limits, part.field, admit)
        if part.uuid:
            self.by_uuid.put(context.cache_salt, prefix.key, prefix, prefix.nbytes, _NAMESPACE + part.uuid)
        return [prefix_segment(prefix, part.field)]


def prefix_segment(prefix: KVPrefix, field: str) -> Segment:
    return Segment(field, rows=prefix, placement=Placement(modality="kv_prefix"))


def check_model_takes_prefix(limits: Limits, field: str) -> None:
    if limits.prefix_refusal:
        raise InputError(f"{field} needs a model that takes a kv_prefix, but {limits.prefix_refusal}.", field)


def read_prefix(keys: Any, values: Any, limits: Limits, field: str, admit: Callable[[int, int], None]) -> KVPrefix:
    """Checks and copies keys and values. First `admit` is told the positions and the bytes, and may raise."""
    if values is None:
        raise InputError(f"{field} is of type kv_prefix, and so needs 'values'.", field)
    keys = _read_half(keys, limits, f"{field}.keys")
    values = _read_half(values, limits, f"{field}.values")
    positions = keys.shape[2]
    if values.shape != keys.shape:
        raise InputError(f"{field} has keys for {positions} positions, and values for {values.shape[2]}.", field)
    admit(positions, 2 * keys.size * limits.activation_dtype.itemsize)

    content = np.empty((positions, 2, *limits.prefix_shape), limits.activation_dtype)
    with np.errstate(all="ignore"):
        content[:, 0] = keys.transpose(2, 0, 1, 3)
        content[:, 1] = values.transpose(2, 0, 1, 3)
    check_finite(content.reshape(positions, -1), field)
    return KVPrefix(content, hashlib.sha256(content.reshape(-1).view(np.uint8).data).digest())


def check_place_of_prefix(segments: Sequence[Segment], start: int) -> None:
    """Refuses a prefix that is not first, or that leaves no hidden state to go on from. No segment may be empty."""
    for index, segment in enumerate(segments):
        if not isinstance(segment.rows, KVPrefix):
            continue
        if index or start:
            raise InputError(f"{segment.field} is a kv_prefix, and so must be the prompt's first part.", segment.field)
        if len(segments) == 1 or isinstance(segments[1].rows, LatentRows):
            raise InputError(f"{segment.field} is a kv_prefix, and so needs a token or a row after it.", segment.field)


def _read_half(given: Any, limits: Limits, field: str) -> Float[np.ndarray, "layers kv_heads positions head_dim"]:
    """Takes one array, or a list with each layer's. As in transformers' cache, a layer may have a batch axis of one."""
    if isinstance(given, list | tuple) and given and hasattr(given[0], "shape"):
        given = [to_array(of_layer, field) for of_layer in given]
    array = to_array(given, field)
    if array.ndim == 5 and array.shape[1] == 1:
        array = array[:, 0]
    layers, kv_heads, head_dim = limits.prefix_shape
    fits = array.ndim == 4 and array.size and array.shape == (layers, kv_heads, array.shape[2], head_dim)
    if not (fits and is_float(array.dtype)):
        expected = f"floats of ({layers}, {kv_heads}, T, {head_dim})"
        raise InputError(f"{field} is {array.dtype.name} of {array.shape}; expected {expected}.", field)
    return array
