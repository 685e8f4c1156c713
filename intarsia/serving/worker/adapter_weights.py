"""Reads an adapter into the form that the device takes, and sizes the room for those that are named at the start."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from intarsia.model.adapters import replaced, slots, vocabulary
from intarsia.model.adapters.options import HOW_TO_MERGE
from intarsia.model.adapters.stored import StoredAdapter
from intarsia.model.loading.checkpoint import Checkpoint
from intarsia.model.loading.loader import weight_specs
from intarsia.model.loading.tensor_reader import ReadTensor
from intarsia.model.params import params_in
from intarsia.model.spec import ModelSpec
from intarsia.serving.config.engine import EngineConfig
from intarsia.serving.digests import digest_of
from intarsia.serving.engine.batch.limits import AdapterRoom, Limits
from intarsia.serving.engine.features.lora import Adapter
from intarsia.serving.types.errors import InputError
from intarsia.serving.worker.features.lora import AdapterWeights, adapter_specs
from intarsia.serving.worker.served_model import ServedModel
from intarsia.serving.worker.sizing import size_in_bytes


@contextmanager
def naming_adapter(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise InputError(f"The adapter {name!r} cannot be used. {error}", "lora_request") from None


def room_for_adapters(options: EngineConfig, checkpoint: Checkpoint, model: ServedModel) -> AdapterRoom:
    """Returns the room that the adapters in `lora_modules` need, from the names and shapes of their tensors."""
    adapters = []
    norms: set[str] = set()
    vocab_size = model.spec.vocab_size
    expert_rank = 0
    for name, path in (options.lora_modules or {}).items():
        with naming_adapter(name):
            adapter = StoredAdapter(checkpoint.beside(path))
            vocab_size = max(vocab_size, vocabulary.vocab_size_of(adapter, model.spec))
            expert_rank = max(expert_rank, slots.expert_rank_of(adapter, model.spec))
        norms |= slots.norms_changed_by(adapter, model.spec)
        adapters.append(adapter)
    added_tokens = vocab_size - model.spec.vocab_size
    weight_bytes = options.max_lora_weight_bytes
    if weight_bytes is None and not model.on_cpu:
        widest = replace(model, spec=with_added_tokens(model.spec, added_tokens))
        weight_bytes = max((_most_bytes(adapter, widest) for adapter in adapters), default=0)
    if options.max_lora_expert_rank is not None:
        expert_rank = options.max_lora_expert_rank
    return AdapterRoom(tuple(sorted(norms)), added_tokens, weight_bytes, expert_rank)


def with_added_tokens(spec: ModelSpec, count: int) -> ModelSpec:
    return replace(spec, embedding=replace(spec.embedding, added_tokens=count))


def read_adapter(stored: StoredAdapter, model: ServedModel, limits: Limits, read: ReadTensor) -> Adapter:
    """Reads and checks an adapter, and packs it for the device. `read` gives the base model's tensors."""
    spec = model.spec
    if (vocab_size := vocabulary.vocab_size_of(stored, spec)) > spec.vocab_size:
        raise ValueError(
            f"It has {vocab_size} tokens where the engine has {spec.vocab_size}, and room for added tokens is made "
            "only at the start: name it in lora_modules, and give its tokenizer as tokenizer."
        )
    expert_rank = slots.expert_rank_of(stored, spec)
    most = limits.adapter_room.expert_rank
    if expert_rank > most:
        raise ValueError(
            f"It has LoRA on experts, which needs a max_lora_expert_rank of {expert_rank}; "
            f"the engine's is {most}. "
            "Raise that option, or leave it out and name the adapter in lora_modules."
        )
    slot = slots.read_slot(stored, spec, read, adapter_specs(model, limits), model.shards)
    embedding, head = vocabulary.read_vocabulary(stored, spec, read)
    if head.values is not None and spec.head.scheme:
        raise ValueError(f"It changes {spec.head.tensor}, which this checkpoint holds quantized. {HOW_TO_MERGE}")
    towers = {
        tower.name: leaves
        for tower in model.built_in_towers
        if (leaves := replaced.packed_tower(stored, tower.modality.params(), read, tower.formats))
    }
    weights = AdapterWeights(
        slot,
        replaced.packed_table(embedding.values, spec, model.formats, model.shards),
        replaced.packed_table(head.values, spec, model.formats, model.shards),
        head.vocab_size,
        towers,
    )

    served = [spec.params(), *(tower.modality.params() for tower in model.built_in_towers)]
    served_names = {name for param in params_in(served) for name, _ in param.named_tensors()} | {spec.head.tensor}
    stored.check_all_used(read, served_names)
    _check_fits(weights, model.shards, limits.adapter_room.weight_bytes)

    has_own_head = bool(weights.head) or head.vocab_size != spec.embedding.vocab_size
    tower_key = digest_of(towers) if towers else b""
    key = digest_of([weights._replace(towers={}), tower_key, embedding.vocab_size])
    nbytes = size_in_bytes([slot, weights.embedding, weights.head, towers])
    return Adapter(key, weights, embedding.vocab_size, has_own_head, tower_key, stored.digest(), nbytes)


def _check_fits(weights: AdapterWeights, shards: int, room: int | None) -> None:
    needed = size_in_bytes([weights.embedding, weights.head]) // shards + size_in_bytes(weights.towers)
    if room is not None and needed > room:
        own = {"embedding": weights.embedding, "head": weights.head, "tower": weights.towers}
        parts = " and ".join(part for part, leaves in own.items() if leaves)
        raise ValueError(
            f"Its own {parts} would take {needed} bytes on each device, where a slot has {room}. "
            "Name it in lora_modules, or raise max_lora_weight_bytes."
        )


def _most_bytes(adapter: StoredAdapter, model: ServedModel) -> int:
    spec = model.spec
    tables = [adapter.changes(spec.embedding.tensor), adapter.changes(spec.head.tensor)]
    table_count = sum(tables)
    if spec.head.is_tied and any(tables):
        table_count = 2
    total = table_count * size_in_bytes(weight_specs(spec.embedding.params(), model.formats, model.shards))
    for tower in model.built_in_towers:
        changed = [param for param in params_in(tower.modality.params()) if replaced.is_changed(adapter, param)]
        total += size_in_bytes(weight_specs(changed, tower.formats))
    return total
