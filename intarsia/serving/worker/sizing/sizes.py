"""Gives the sizes that depend on memory their defaults and their least values, and turns them into `Limits`."""

from dataclasses import dataclass, replace

from intarsia.compile_cache.buckets import Ladder
from intarsia.model.blocks.rope import Rope
from intarsia.model.context import PagedKV
from intarsia.model.kv_prefix import prefix_shape
from intarsia.model.modalities.vision import most_picture_rows
from intarsia.model.params import params_in
from intarsia.model.stack import Stack
from intarsia.model.towers.bucket import VISION_TOWER
from intarsia.model.towers.built_in import VisionTower
from intarsia.serving.config.engine import EngineConfig
from intarsia.serving.engine.batch.limits import AdapterRoom, Limits
from intarsia.serving.worker.served_model import ServedModel

# These are the shares of the spare memory that running requests' recurrent state, and its snapshots, take by default.
STATE_SHARE = 0.3
SNAPSHOT_SHARE = 0.2
SNAPSHOTS_PER_SLOT = 8  # More are of little use, however small they are.

_ENCODER_ROWS = 16384
_STEERING_TURNS = 8
_GPU_STEERING_TURNS = 2  # On a GPU, every request pays for each turn.
_TAP_BYTES = 2**28  # A CPU has no such bound, since it pays only for the layers that are used.
# These still hold a Gemma image in one step, a picture of a million pixels, and all tiles of a LLaVA-NeXT picture.
_LEAST_TOKEN_BUDGET = 512
_LEAST_PICTURE_ROWS = 1024
_LEAST_ENCODER_ROWS = 4096
_LEAST_SLOTS = 16
_EMPTY_PAGES = 2**17  # Without a KV cache, the prefix cache remembers the keys of this many pages.


@dataclass(frozen=True)
class Sizes:
    token_budget: int
    slots: int
    tapped_layers: int
    picture_rows: int  # No picture is resized to more rows than this.
    snapshots: int = 0


def default_sizes(options: EngineConfig, model: ServedModel) -> Sizes:
    """Returns the options that were given, and for the others what a device with ample memory gets."""
    slots = options.max_num_seqs or (64 if model.on_cpu else 256)
    token_budget = options.max_num_batched_tokens or max(512 if model.on_cpu else 2048, slots)

    layers = len(model.spec.layers.layers) + 1  # The final norm's input can be tapped too.
    layer_bytes = token_budget * model.spec.hidden_size * model.activation_dtype.itemsize
    tapped_layers = layers
    if not model.on_cpu:
        tapped_layers = max(_TAP_BYTES // layer_bytes - 1, 1)
    tapped_layers = min(options.max_hidden_states_layers or tapped_layers, layers)
    return Sizes(token_budget, min(slots, token_budget), tapped_layers, encoder_cache_rows(options, model))


def least_sizes(options: EngineConfig, model: ServedModel) -> Sizes:
    """Returns how far each size may shrink. One that an option sets may not shrink at all."""
    default = default_sizes(options, model)
    return Sizes(
        token_budget=options.max_num_batched_tokens or max(_LEAST_TOKEN_BUDGET, options.max_num_seqs or 0),
        slots=default.slots if options.max_num_seqs else _LEAST_SLOTS,
        tapped_layers=default.tapped_layers if options.max_hidden_states_layers else 1,
        picture_rows=max(_LEAST_PICTURE_ROWS, picture_rows_asked_for(options, model)),
    )


def picture_rows_asked_for(options: EngineConfig, model: ServedModel) -> int:
    """Returns the rows to which `mm_processor_kwargs` lets a picture grow, or 0 if it does not say."""
    given = options.mm_processor_kwargs or {}
    nested = given.get("images_kwargs")
    flat = given | nested if isinstance(nested, dict) else given
    try:
        return max((tower.modality.rows_allowed_by(flat) for tower in _vision_towers(model)), default=0)
    except (TypeError, ValueError) as error:
        raise ValueError(f"mm_processor_kwargs has a size that cannot be read: {error}.") from None


def encoder_cache_rows(options: EngineConfig, model: ServedModel) -> int:
    return options.encoder_cache_bytes // _row_bytes(model) if options.encoder_cache_bytes else _ENCODER_ROWS


def limits_for_one_page(options: EngineConfig, model: ServedModel, room: AdapterRoom, sizes: Sizes) -> Limits:
    """Returns the limits of an engine with these sizes and a KV cache of one page."""
    spec = model.spec
    # With fewer than 16 entries, prompt logprobs would read the head once for every few positions.
    most_entries = min(max(sizes.slots, 16), sizes.token_budget)
    limits = Limits(
        vocab_size=spec.vocab_size,
        hidden_size=spec.hidden_size,
        activation_dtype=model.activation_dtype,
        max_model_len=options.max_model_len or spec.max_positions,
        max_logprobs=spec.vocab_size if options.max_logprobs == -1 else min(options.max_logprobs, spec.vocab_size),
        slots=sizes.slots,
        page_size=model.attention.page_size,
        pages=1,
        token_buckets=Ladder.for_tokens(sizes.token_budget, model.platform),
        sampler_buckets=Ladder.for_entries(most_entries, model.platform),
        kv_windows=model.cache_layout.windows,
        has_state=bool(model.cache_layout.recurrent_depths),
        state_snapshots=sizes.snapshots,
        pad_id=spec.pad_id,
        added_width=spec.added_layers * spec.hidden_size,
        adapter_slots=options.max_loras if options.enable_lora else 0,
        adapter_rank=options.max_lora_rank,
        adapter_room=room,
        layers=len(spec.layers.layers),
        speculation=model.speculation,
        draft_block=model.drafter.block_size if model.drafter else 1,
        skippable_share=_skippable_share(model),
        processes_logprobs=options.logprobs_mode == "processed_logprobs",
        steering_rows=options.max_steering_rows,
        steering_turns=options.max_steering_turns or (_GPU_STEERING_TURNS if model.on_gpu else _STEERING_TURNS),
        tapped_layers=sizes.tapped_layers,
        heads_by_layer=tuple(kv.heads if isinstance(kv, PagedKV) else 0 for kv in spec.states()),
        max_positions=spec.max_positions,
        has_position_axes=any(rope.mrope_section for rope in spec.layers.find(Rope)),
    )
    try:
        limits = replace(limits, prefix_shape=prefix_shape(spec.states()))
    except ValueError as error:
        limits = replace(limits, prefix_refusal=str(error))
    if not model.towers:
        return limits
    return _with_encoders(options, model, limits, sizes.picture_rows)


def pages_asked_for(options: EngineConfig, limits: Limits, page_bytes: int) -> int | None:
    """Returns the size of the KV cache, if an option sets it, or if its pages take no memory."""
    if options.num_gpu_blocks_override:
        return options.num_gpu_blocks_override * limits.kv_groups  # The option counts pages of all layers.
    if not page_bytes:
        return max(_EMPTY_PAGES, limits.slots * limits.pages_to_hold(limits.max_model_len))
    if options.kv_cache_memory_bytes:
        return options.kv_cache_memory_bytes // page_bytes
    return None


def cache_option(options: EngineConfig) -> str:
    """Returns the name of the option that decides how large the KV cache must be."""
    if options.num_gpu_blocks_override:
        return "num_gpu_blocks_override"
    return "kv_cache_memory_bytes" if options.kv_cache_memory_bytes else "max_model_len"


def snapshots_asked_for(options: EngineConfig, state_bytes: int) -> int | None:
    """Returns the number of snapshots of recurrent state, if the options or the model decide it."""
    if not (state_bytes and options.enable_prefix_caching):
        return 0
    if not options.state_cache_bytes:
        return None
    if options.state_cache_bytes < state_bytes:
        raise ValueError(f"state_cache_bytes must be at least {state_bytes}, to hold one snapshot of recurrent state.")
    return options.state_cache_bytes // state_bytes


def with_pages(options: EngineConfig, model: ServedModel, limits: Limits, pages: int) -> Limits:
    """Sets the size of the KV cache, and cuts the default context and the largest picture to what it holds."""
    longest = limits.longest_that_fits(pages)
    if longest < (options.max_model_len or 2):
        raise ValueError(
            f"The KV cache holds {longest} positions, too few for one request of max_model_len {limits.max_model_len}. "
            "Lower max_model_len, or give the cache more memory with kv_cache_memory_bytes, "
            "num_gpu_blocks_override or gpu_memory_utilization."
        )
    buckets = _vision_buckets(model, longest, max(limits.vision_buckets, default=0))
    return replace(limits, pages=pages, max_model_len=longest, vision_buckets=buckets)


def with_picture_buckets(model: ServedModel, limits: Limits) -> ServedModel:
    """Returns the model with its vision tower cut to the pictures that the limits allow."""
    towers = [
        replace(tower, row_counts=limits.vision_buckets) if isinstance(tower, VisionTower) else tower
        for tower in model.towers
    ]
    return replace(model, towers=tuple(towers))


def _skippable_share(model: ServedModel) -> float:
    """Returns a draft model's share of the weights that a token passes. A GPU would wait for the host to skip it."""
    if model.drafter is None or not model.drafter.is_whole_model or model.on_gpu:
        return 0

    def weights_passed(stack: Stack) -> float:
        return sum(param.size() * param.top_k / param.experts for param in params_in(stack.params()))

    of_drafter = weights_passed(model.drafter.layers)
    return of_drafter / (of_drafter + weights_passed(model.spec.layers))


def _with_encoders(options: EngineConfig, model: ServedModel, limits: Limits, picture_rows: int) -> Limits:
    vision_buckets = _vision_buckets(model, limits.max_model_len, picture_rows)
    of_others = [bucket.rows for tower in model.towers if tower.name != VISION_TOWER for bucket in tower.buckets]
    largest = max([*vision_buckets, *of_others])
    rows = encoder_cache_rows(options, model)
    if rows < largest:
        needed = largest * _row_bytes(model)
        raise ValueError(f"encoder_cache_bytes must be at least {needed}, to hold one tile or input.")
    if not options.encoder_cache_bytes:
        rows = max(picture_rows, largest, _LEAST_ENCODER_ROWS)
    return replace(
        limits,
        vision_buckets=vision_buckets,
        encoder_rows=rows,
        encoder_budget=options.max_num_encoder_patches or (1024 if model.on_cpu else 16384),
    )


def _vision_buckets(model: ServedModel, context: int, picture_rows: int) -> tuple[int, ...]:
    for tower in _vision_towers(model):
        return tower.modality.buckets(most_picture_rows(context, picture_rows))
    return ()


def _vision_towers(model: ServedModel) -> list[VisionTower]:
    return [tower for tower in model.towers if isinstance(tower, VisionTower)]


def _row_bytes(model: ServedModel) -> int:
    return (1 + model.spec.added_layers) * model.spec.hidden_size * model.activation_dtype.itemsize
