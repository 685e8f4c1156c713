"""Drafts with Gemma 4's assistant, whose layers attend over the target's own cache."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from intarsia.model.block import Block
from intarsia.model.blocks.linear import Linear
from intarsia.model.config.hf_config import load_auto_config
from intarsia.model.context import LayerContext, PagedKV
from intarsia.model.drafters.drafter import Drafter, Rows, Summaries
from intarsia.model.drafters.vocabulary import OWN_HEAD, DraftVocabulary
from intarsia.model.families.gemma4 import carried_name, gemma4
from intarsia.model.params import Param, Role, Tree
from intarsia.model.spec import ModelSpec

TOKEN_ORDERING = "masked_embedding.token_ordering"  # This lists the vocabulary's ids, cluster by cluster.


class Clusters(NamedTuple):
    """The head scores equal clusters of tokens first, and then only the tokens of the best."""

    total: int
    best: int


@dataclass(frozen=True, kw_only=True)
class Gemma4Assistant(Drafter):
    hidden_size: int
    norm: Block
    clusters: Clusters | None

    reads_target_cache = True

    @classmethod
    def of(cls, config: Mapping[str, Any], target: ModelSpec) -> "Gemma4Assistant":
        hf = load_auto_config(config)
        own = gemma4(hf.get_text_config())
        caches = {(kv.window, kv.kv_heads, kv.head_dim) for kv in target.states() if isinstance(kv, PagedKV)}
        wanted = {(kv.window, kv.kv_heads, kv.head_dim) for kv in own.states() if isinstance(kv, PagedKV)}
        if hf.backbone_hidden_size != target.hidden_size or not wanted <= caches:
            raise ValueError("it was made for a model of another width, or with other keys and values")
        head = replace(own.embedding, scale=1.0, tensor=own.embedding.tensor if hf.tie_word_embeddings else OWN_HEAD)
        finish = replace(own.head.without_weights(), soft_cap=None)
        return cls(
            layers=own.layers,
            vocabulary=DraftVocabulary.of(target, head=head, finish=finish),
            summary_width=target.hidden_size,
            hidden_size=own.hidden_size,
            norm=own.head.norm,
            clusters=Clusters(hf.num_centroids, hf.centroid_intermediate_top_k) if hf.use_ordered_embeddings else None,
        )

    def params(self) -> Tree:
        params = super().params() | {
            "narrow": Linear.of("pre_projection").replicated(self.hidden_size, 2 * self.summary_width),
            "widen": Linear.of("post_projection").replicated(self.summary_width, self.hidden_size),
            "norm": self.norm.params(),
        }
        if self.clusters and self.vocabulary.head:
            params["centroids"] = Linear.of("masked_embedding.centroids").exact(self.clusters.total, self.hidden_size)
            params["ordering"] = Param.of(TOKEN_ORDERING, (self.vocabulary.head.vocab_size,), Role.VECTOR)
        return params

    def follow(self, weights: Tree, rows: Rows, summaries: Summaries, context: LayerContext) -> None:
        """Does nothing, since it has no cache."""

    def advance(self, weights: Tree, rows: Rows, summaries: Summaries, context: LayerContext) -> tuple[Rows, Summaries]:
        # A layer that shares a cache writes to it all the same, so it is given what is there already.
        layer_of_window = {kv.window: index for index, kv in enumerate(self.states()) if isinstance(kv, PagedKV)}
        for window, layer in layer_of_window.items():
            context.carried[carried_name(window)] = context.cached_keys_and_values(layer)
        x = context.linear(weights["narrow"], jnp.concatenate([rows, summaries], axis=1))
        hidden = self.norm(weights["norm"], self.layers(weights["layers"], x, context), context)
        return hidden, context.linear(weights["widen"], hidden)

    def logits(self, weights: Tree, hidden: Rows, context: LayerContext) -> Float[Array, "tokens vocab"]:
        vocabulary = self.vocabulary
        if not (self.clusters and vocabulary.head):
            return super().logits(weights, hidden, context)
        hidden = hidden.astype(jnp.float32)
        _, best = lax.top_k(context.linear(weights["centroids"], hidden), self.clusters.best)
        ids = weights["ordering"].astype(jnp.int32).reshape(self.clusters.total, -1)[best].reshape(len(hidden), -1)
        rows = vocabulary.head(vocabulary.head_matrix(weights["vocabulary"]), ids.ravel(), context.shards)
        return vocabulary.spread((rows.reshape(*ids.shape, -1) * hidden[:, None]).sum(2), ids)
