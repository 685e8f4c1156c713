"""Chooses the slots, the buckets, the pictures' size and the KV cache together, from the options and the memory."""

from intarsia.serving.config.engine import EngineConfig
from intarsia.serving.engine.batch.limits import AdapterRoom, Limits
from intarsia.serving.worker.served_model import ServedModel
from intarsia.serving.worker.sizing.accelerator import fit_to_accelerator
from intarsia.serving.worker.sizing.host import fit_to_host
from intarsia.serving.worker.sizing.memory import MemoryPlan, plan_memory, size_in_bytes, state_bytes, weight_bytes
from intarsia.serving.worker.sizing.sizes import with_picture_buckets

__all__ = [
    "MemoryPlan",
    "choose_limits",
    "plan_memory",
    "size_in_bytes",
    "state_bytes",
    "weight_bytes",
    "with_picture_buckets",
]


def choose_limits(
    options: EngineConfig, model: ServedModel, device_bytes: int | None, adapter_room: AdapterRoom | None = None
) -> Limits:
    """Returns the sizes to serve with, or raises a ValueError that says what does not fit.

    `device_bytes` is what JAX may allocate on an accelerator. It is None on a CPU, or if the device does not say.
    """
    max_positions = model.spec.max_positions
    if (options.max_model_len or 0) > max_positions and model.spec.why_capped:
        raise ValueError(f"max_model_len ({options.max_model_len}) is above {max_positions}: {model.spec.why_capped}.")
    if (options.max_model_len or 0) > max_positions:
        raise ValueError(
            f"max_model_len ({options.max_model_len}) is above the {max_positions} positions that the model "
            "was made for. To go further anyway, raise max_position_embeddings with hf_overrides."
        )
    room = adapter_room or AdapterRoom()
    if device_bytes is None:
        return fit_to_host(options, model, room)
    return fit_to_accelerator(options, model, room, device_bytes)
