"""Says why a model does not fit an accelerator, and which options would make it."""

from intarsia.compile_cache.targets import GIB
from intarsia.serving.config.engine import EngineConfig
from intarsia.serving.engine.batch.limits import Limits
from intarsia.serving.worker.served_model import ServedModel
from intarsia.serving.worker.sizing.memory import PART_NAMES, MemoryPlan, plan_memory
from intarsia.serving.worker.sizing.sizes import cache_option, picture_rows_asked_for
from intarsia.serving.worker.sizing.temporaries import needs_by_program


def explain_shortage(options: EngineConfig, model: ServedModel, limits: Limits, usable: int) -> str:
    """Returns a message that lists every part. `limits` has each default at its least."""
    memory = plan_memory(model, limits)
    lines = [
        f"The model does not fit: it needs {memory.total / GIB:.2f} GiB of the {usable / GIB:.2f} GiB that JAX may use "
        "on each device, with every default at its least.",
        memory.table(usable),
    ]
    if memory.weights < usable:
        remedies = _remedies(options, model, limits, memory)
        largest = max(remedies, key=lambda part: getattr(memory, part))
        lines.append(f"To shrink the {PART_NAMES[largest]}, {remedies[largest]}.")
    lines.append(f"To shrink the weights, {_remedy_for_weights(model)}.")
    if memory.total * options.gpu_memory_utilization < usable:
        lines.append("A higher gpu_memory_utilization may be enough.")
    lines.append("If another model is open in this process, close it.")
    return "\n".join(lines)


def _remedy_for_weights(model: ServedModel) -> str:
    if model.weight_dtype.itemsize > 2:
        return "use dtype auto, or raise tensor_parallel_size"
    if model.schemes or model.is_int8:
        return "raise tensor_parallel_size"
    return "use quantization int8 or a quantized checkpoint, or raise tensor_parallel_size"


def _remedies(options: EngineConfig, model: ServedModel, limits: Limits, memory: MemoryPlan) -> dict[str, str]:
    """Returns what makes each part smaller, for the parts that the user can still make smaller."""
    remedies = {
        "kv_cache": f"lower {cache_option(options)}",
        "tower_weights": "set their counts to 0 in limit_mm_per_prompt, or name fewer encoders",
        "adapters": "lower max_loras, max_lora_rank, max_lora_expert_rank or max_lora_weight_bytes",
        "snapshots": "lower state_cache_bytes",
    }
    if options.max_num_seqs:
        remedies["state"] = remedies["sampler"] = "lower max_num_seqs"
    if options.encoder_cache_bytes:
        remedies["encoder_cache"] = "lower encoder_cache_bytes"
    if options.max_hidden_states_layers:
        remedies["taps"] = "lower max_hidden_states_layers"
    if memory.other > memory.temporaries:
        remedies["other"] = "lower max_steering_rows or max_num_batched_tokens"

    needs = needs_by_program(model, limits)
    largest_program = max(needs, key=lambda program: needs[program])
    if largest_program == "backbone":
        remedies["temporaries"] = "lower max_num_batched_tokens"
    elif largest_program == "sampler" and options.max_num_seqs:
        remedies["temporaries"] = "lower max_num_seqs"
    elif largest_program == "encoder" and picture_rows_asked_for(options, model):
        remedies["temporaries"] = "ask for smaller pictures in mm_processor_kwargs"
    return remedies
