"""Says what was chosen for an engine: at its start, and in the report of `intarsia compile`."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from intarsia.compile_cache.targets import GIB
from intarsia.ops.gpu_chip import GpuChip
from intarsia.serving.config.engine import EngineConfig
from intarsia.serving.engine.batch.limits import Limits
from intarsia.serving.worker import sizing
from intarsia.serving.worker.buffers import buffer_specs
from intarsia.serving.worker.served_model import ServedModel
from intarsia.serving.worker.sizing.sizes import default_sizes, limits_for_one_page
from intarsia.serving.worker.startup.stand_ins import find_stand_ins


class Banner(NamedTuple):
    choices: str
    caveats: list[str]  # These name the defaults that were reduced, and the slow paths.


def make_banner(options: EngineConfig, model: ServedModel, limits: Limits, device: Any, usable: int | None) -> Banner:
    """Describes the choices for an engine. `usable` is the memory that it may take on each accelerator."""
    cache = f"a {model.attention.cache_dtype} KV cache" if model.cache_layout.has_kv_cache else "no KV cache"
    lines = [
        f"{options.model} on {model.shards} x {device.device_kind} with the {model.attention.name} back end: "
        f"{model.weights_name} weights, and {cache}",
        *_describe_old_gpu(model, device),
        _describe_sizes(limits),
        describe_cache(model, limits),
    ]
    if model.spec.has_whole_experts:
        lines.append("Each device holds whole experts, as with enable_expert_parallel.")
    if usable:
        lines += ["Memory on each device:", sizing.plan_memory(model, limits).table(usable)]

    caveats = [f"SLOW: {sentence}" for sentence in find_stand_ins(model, limits, device)]
    if reduced := list(_reduced_defaults(options, model, limits)):
        caveats.insert(0, f"To fit the memory, {'; '.join(reduced)}.")
    return Banner("\n".join(lines), caveats)


def describe_cache(model: ServedModel, limits: Limits) -> str:
    if not model.cache_layout.has_kv_cache:
        return _describe_state(model, limits)
    longest = limits.max_model_len
    tokens = limits.pages * limits.page_size // limits.kv_groups
    pages_per_request = limits.pages_to_hold(longest, chunk=1)
    lines = [f"The KV cache holds {tokens:,} tokens: {limits.pages / pages_per_request:.1f} requests of {longest:,}."]
    if limits.has_state:
        lines.append(_describe_state(model, limits))
    if any(limits.kv_windows):
        lines.append(_describe_windows(model, limits, pages_per_request))
    return "\n".join(lines)


def _describe_state(model: ServedModel, limits: Limits) -> str:
    return (
        f"Recurrent state takes {sizing.state_bytes(model) / 2**20:.1f} MiB a request on each device. There is "
        f"room for {limits.slots} running requests, and for {limits.state_snapshots} snapshots in the prefix cache."
    )


def _describe_windows(model: ServedModel, limits: Limits, pages_per_request: int) -> str:
    caches = buffer_specs(model, limits).backbone.caches
    needed = pages_per_request * sizing.size_in_bytes(caches) / limits.pages
    # A KV group may have unused places, which a cache without groups would not.
    layer_bytes = {shape: sizing.size_in_bytes(cache) / len(cache) / limits.pages for shape, cache in caches.items()}
    layout = model.cache_layout
    places = {(shape, layout.group_of[index], layout.place_of[index]) for index, shape in layout.shape_of.items()}
    unfreed = limits.pages_for(limits.max_model_len) * sum(layer_bytes[shape] for shape, _, _ in places)
    return (
        f"Sliding windows free their old pages: such a request holds {needed / GIB:.2f} GiB on each device, "
        f"where keeping all would take {unfreed / GIB:.2f} GiB ({unfreed / needed:.1f} times as much)."
    )


def _describe_old_gpu(model: ServedModel, device: Any) -> Iterator[str]:
    if model.on_gpu and GpuChip.of(device).is_before_ampere:
        yield (
            f"A GPU of compute capability {device.compute_capability} has no Pallas kernels and no bfloat16 matmul. "
            f"Products are in {model.weight_dtype}, and hidden states in {model.activation_dtype}."
        )


def _describe_sizes(limits: Limits) -> str:
    sizes = [
        f"max_model_len {limits.max_model_len}",
        f"max_num_seqs {limits.slots}",
        f"max_num_batched_tokens {limits.token_budget} in {len(limits.token_buckets.sizes)} buckets",
    ]
    if limits.vision_buckets:
        sizes.append(f"up to {limits.vision_buckets[-1]} rows for a picture or a tile")
    return f"Sizes: {', '.join(sizes)}."


def _reduced_defaults(options: EngineConfig, model: ServedModel, limits: Limits) -> Iterator[str]:
    ample = limits_for_one_page(options, model, limits.adapter_room, default_sizes(options, model))
    chosen_and_ample = {
        "max_model_len": (limits.max_model_len, ample.max_model_len),
        "max_num_seqs": (limits.slots, ample.slots),
        "max_num_batched_tokens": (limits.token_budget, ample.token_budget),
        "max_hidden_states_layers": (limits.tapped_layers, ample.tapped_layers),
        "a picture's limit in rows": (max(limits.vision_buckets, default=0), max(ample.vision_buckets, default=0)),
        "the encoder cache's size in rows": (limits.encoder_rows, ample.encoder_rows),
    }
    for name, (chosen, default) in chosen_and_ample.items():
        if chosen < default:
            yield f"{name} is {chosen}, not {default}"
