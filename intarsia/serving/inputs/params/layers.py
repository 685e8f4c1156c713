"""Checks the layers whose hidden states or attention a request asks for against the model."""

from intarsia.serving.engine.batch.limits import Limits
from intarsia.serving.types.errors import InputError
from intarsia.serving.types.reaching_in import HiddenStatesLayer


def taps_of(given: HiddenStatesLayer | None, limits: Limits) -> tuple[int | None, ...]:
    """Turns indices into transformers' `hidden_states` into the layers whose inputs they are, or None for the last.

    The final norm counts as a layer.
    """
    if given is None:
        return (None,)
    field = "hidden_states_layer"
    indices = given if isinstance(given, list) else [given]
    count = limits.layers + 1
    if len(indices) > count + 1:
        raise InputError(f"{field} lists {len(indices)} layers, and the model has {count} hidden states.", field)
    taps = tuple(_tap_of(index, limits.layers, field) for index in indices)
    if (inner := len(set(taps) - {None})) > limits.tapped_layers:
        raise InputError(
            f"{field} lists {inner} inner layers; max_hidden_states_layers is {limits.tapped_layers}.", field
        )
    return taps


def _tap_of(index: int | str, layers: int, field: str) -> int | None:
    if isinstance(index, str):
        return layers
    count = layers + 1
    if not -count <= index < count:
        raise InputError(f"{field} is {index}; expected 0 to {layers}.", field)
    return None if index % count == layers else index % count


def attention_layer_of(given: int | None, limits: Limits) -> int | None:
    if given is None:
        return None
    field = "return_attention"
    if not any(limits.heads_by_layer):
        raise InputError(f"{field} needs a model with attention, and no layer of this one attends.", field)
    if not -limits.layers <= given < limits.layers:
        raise InputError(f"{field} is {given}; expected 0 to {limits.layers - 1}.", field)
    if not limits.heads_by_layer[given]:
        attending = ", ".join(str(layer) for layer, heads in enumerate(limits.heads_by_layer) if heads)
        raise InputError(f"{field} is {given}, a layer that has no attention; these have: {attending}.", field)
    return given % limits.layers
