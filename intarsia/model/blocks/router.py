"""Routers choose each token's experts and their weights. They work in float32, since a near tie would flip in less."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from intarsia.model.block import Block
from intarsia.model.blocks.linear import Linear
from intarsia.model.context import LayerContext
from intarsia.model.params import Param, Role, Tree
from intarsia.ops.experts.contract import Routing
from intarsia.ops.experts.ranking import Sorting

ByExpert = Float[Array, "tokens experts"]


@dataclass(frozen=True)
class Router(Block):
    """Takes a softmax over the experts, and chooses the likeliest `top_k`."""

    hidden_size: int
    experts: int
    top_k: int
    gate: Linear = Linear.of("mlp.gate")
    renormalises: bool = True

    def __post_init__(self) -> None:
        if not 0 < self.top_k <= self.experts:
            raise ValueError(f"The config gives each token {self.top_k} of {self.experts} experts.")

    def params(self) -> Tree:
        return super().params() | {"gate": self.gate.exact(self.experts, self.hidden_size)}

    def logits(self, weights: Tree, x: Array, context: LayerContext) -> Float[Array, "tokens experts"]:
        return context.linear(weights["gate"], x.astype(jnp.float32))

    def __call__(self, weights: Tree, x: Float[Array, "tokens hidden"], context: LayerContext) -> Routing:
        odds = _odds(self.logits(weights, x, context))
        experts = context.expert_kernel.ranking.best_indices(odds, self.top_k)
        chosen = jnp.take_along_axis(odds, experts, axis=1)
        return Routing(experts, chosen / context.tokenwise.total(chosen if self.renormalises else odds))


@dataclass(frozen=True, kw_only=True)
class ScoringRouter(Router):
    """Gives each expert a score, by default a sigmoid. The chosen experts' scores become their weights."""

    is_softmax: bool = False
    # This tensor is added to the scores to balance the choice. It has no part in the weights.
    correction: str | None = None
    scale: float = 1.0  # This multiplies the weights.

    def params(self) -> Tree:
        correction = self.correction and Param.of(self.correction, (self.experts,), Role.VECTOR)
        return super().params() | ({"correction": correction} if correction else {})

    def __call__(self, weights: Tree, x: Float[Array, "tokens hidden"], context: LayerContext) -> Routing:
        logits = self.logits(weights, x, context)
        if self.is_softmax:
            odds = _odds(logits)
            scores = odds / context.tokenwise.total(odds)
        else:
            scores = jax.nn.sigmoid(logits)
        ranking = context.expert_kernel.ranking
        experts = ranking.best_indices(self.merits(weights, logits, scores, ranking), self.top_k)
        chosen = jnp.take_along_axis(scores, experts, axis=1)
        if self.renormalises:
            chosen /= context.tokenwise.total(chosen) + 1e-20
        return Routing(experts, chosen * self.scale)

    def merits(self, weights: Tree, logits: ByExpert, scores: ByExpert, ranking: Sorting) -> ByExpert:
        """Returns what the experts are chosen by."""
        return scores + weights["correction"] if self.correction else scores


@dataclass(frozen=True, kw_only=True)
class GroupedRouter(ScoringRouter):
    """Routes as DeepSeek does, with a choice among the best groups of experts."""

    groups: int
    top_groups: int
    counted: int = 2  # A group counts by this many of its best experts.

    @classmethod
    def of(cls, hf: Any, module: str) -> "GroupedRouter":
        return cls(
            hidden_size=hf.hidden_size,
            experts=getattr(hf, "n_routed_experts", None) or hf.num_experts,
            top_k=hf.num_experts_per_tok,
            gate=Linear.of(module),
            renormalises=hf.norm_topk_prob,
            correction=f"{module}.e_score_correction_bias",
            groups=hf.n_group or 1,
            top_groups=hf.topk_group if hf.n_group else 1,
            scale=hf.routed_scaling_factor,
        )

    def merits(self, weights: Tree, logits: ByExpert, scores: ByExpert, ranking: Sorting) -> ByExpert:
        """Rules out the experts outside the best groups."""
        merits = super().merits(weights, logits, scores, ranking)
        if self.top_groups == self.groups:
            return merits
        by_group = merits.reshape(len(merits), self.groups, -1)
        leading = jnp.take_along_axis(by_group, ranking.best_indices(by_group, self.counted), axis=2)
        best = ranking.best_indices(leading.sum(2), self.top_groups)
        is_kept = (best[:, :, None] == jnp.arange(self.groups)).any(1)
        return jnp.where(is_kept[:, :, None], by_group, -jnp.inf).reshape(merits.shape)


@dataclass(frozen=True, kw_only=True)
class LogitBalancedRouter(ScoringRouter):
    """Adds its correction to the logits, and not to the scores."""

    def merits(self, weights: Tree, logits: ByExpert, scores: ByExpert, ranking: Sorting) -> ByExpert:
        return logits + weights["correction"]


@dataclass(frozen=True, kw_only=True)
class CappedRouter(ScoringRouter):
    soft_cap: float

    def logits(self, weights: Tree, x: Array, context: LayerContext) -> ByExpert:
        return self.soft_cap * jnp.tanh(super().logits(weights, x, context) / self.soft_cap)


@dataclass(frozen=True, kw_only=True)
class SparseMixer(Router):
    """Chooses two experts in turn. Each is weighed by a softmax over the experts left that are nearly as good."""

    margin: float

    def __call__(self, weights: Tree, x: Float[Array, "tokens hidden"], context: LayerContext) -> Routing:
        logits = self.logits(weights, x, context)
        experts = context.expert_kernel.ranking.best_indices(logits, 2)

        def weight_of(expert: Array, is_left: Array | bool) -> Float[Array, "tokens 1"]:
            best = jnp.take_along_axis(logits, expert, axis=1)
            is_far = (best - logits) / jnp.maximum(jnp.abs(logits), best) > self.margin
            return 1 / context.tokenwise.total(jnp.exp(jnp.where(is_left & ~is_far, logits - best, -jnp.inf)))

        first, second = jnp.split(experts, 2, axis=1)
        chosen = weight_of(first, True), weight_of(second, jnp.arange(self.experts) != first)
        return Routing(experts, jnp.concatenate(chosen, axis=1))


def _odds(logits: ByExpert) -> ByExpert:
    return jnp.exp(logits - lax.stop_gradient(logits.max(1, keepdims=True)))
