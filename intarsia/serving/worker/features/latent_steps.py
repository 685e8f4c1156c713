"""Feeds a latent step its slot's last hidden state. For a soft step, that is first replaced by a mix of embeddings."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int, Shaped

from intarsia.compile_cache.programs import Program
from intarsia.model.blocks.vocabulary import Embedding, Head
from intarsia.model.sharding import REPLICATED, SHARDED
from intarsia.ops import sampling
from intarsia.ops.matmul.linear import Matrix
from intarsia.serving.engine.batch.limits import Limits
from intarsia.serving.engine.batch.step import BASE_WEIGHTS, Call, as_words
from intarsia.serving.engine.features.latent_steps import LATENT, SOFT_ENTRIES, SOFT_ENTRY
from intarsia.serving.types.sampling_params import MAX_SOFT_TOP_K
from intarsia.serving.worker.feature import BackboneStep, DeviceFeature, Handler, Rows
from intarsia.serving.worker.programs.records import unpack, words_of
from intarsia.serving.worker.programs.sampler import head_size_spec, logits_of
from intarsia.serving.worker.served_model import ServedModel
from intarsia.serving.worker.state import BackboneState, Resident


@dataclass(frozen=True)
class LatentSteps(DeviceFeature):
    name = "latent_steps"
    model: ServedModel = field(repr=False)

    def programs(self, limits: Limits, state: BackboneState) -> Iterator[Program]:
        spec = self.model.spec
        weights = self.model.weight_specs()
        tables = spec.head_matrix(weights), weights["embedding"]
        yield Program(
            "mix_embeddings",
            mix_embeddings,
            static=(spec.head.without_weights(), spec.embedding, self.model.shards),
            arguments=(*tables, state.last_hidden, words_of(SOFT_ENTRIES, SOFT_ENTRY), head_size_spec(limits)),
            donated=(2,),
            inputs=(SHARDED, SHARDED, REPLICATED, REPLICATED, REPLICATED),
        )

    def handlers(self) -> dict[str, Handler]:
        return {"mix_embeddings": _mix}

    def warm_up_calls(self, limits: Limits) -> Iterator[Call]:
        yield Call("mix_embeddings", (np.zeros(SOFT_ENTRIES, SOFT_ENTRY), BASE_WEIGHTS))

    def embed(self, step: BackboneStep, carry: None, x: Rows) -> tuple[None, Rows]:
        return carry, jnp.where(step.tokens["source"][:, None] == LATENT, step.last_hidden[step.tokens["slot"]], x)


def _mix(resident: Resident, entries: Shaped[np.ndarray, " entries"], weight_set: int) -> None:
    weights = resident.weight_sets[weight_set]
    mixed = resident.programs["mix_embeddings"](
        weights.head, weights.embedding, resident.backbone.last_hidden, as_words(entries), weights.head_size
    )
    resident.backbone = replace(resident.backbone, last_hidden=mixed)


def mix_embeddings(
    head: Head,
    embedding: Embedding,
    shards: int,
    head_matrix: Matrix,
    embedding_matrix: Matrix,
    last_hidden: Float[Array, "slots hidden"],
    entry_words: Int[Array, "entries fields"],
    head_size: Int[Array, ""] | None,
) -> Float[Array, "slots hidden"]:
    entries = unpack(entry_words, SOFT_ENTRY)
    is_live = entries["top_k"] > 0
    vocab_size = embedding.split.count
    logits = logits_of(head, head_matrix, last_hidden[entries["slot"]], shards, is_live.sum(), vocab_size, head_size)
    ids = sampling.best_ids(logits, min(MAX_SOFT_TOP_K, vocab_size))
    scores = jnp.take_along_axis(logits, ids, axis=1) / entries["temperature"][:, None]
    weights = jax.nn.softmax(scores, where=jnp.arange(ids.shape[1]) < entries["top_k"][:, None])

    rows = embedding(embedding_matrix, ids.ravel(), shards).astype(jnp.float32).reshape(*ids.shape, -1)
    mixed = (weights[:, :, None] * rows).sum(1).astype(last_hidden.dtype)
    return last_hidden.at[jnp.where(is_live, entries["slot"], len(last_hidden))].set(mixed, mode="drop")
