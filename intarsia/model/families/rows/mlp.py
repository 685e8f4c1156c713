"""Builds the MLP or the experts of a row of the tables."""

from collections.abc import Callable
from typing import Any

from intarsia.model.block import Block
from intarsia.model.blocks.experts import Experts, WithSharedExpert
from intarsia.model.blocks.linear import Linear
from intarsia.model.blocks.mlp import MLP, GatedMLP
from intarsia.model.blocks.router import GroupedRouter, Router, ScoringRouter
from intarsia.model.families.rows.settings import BuildBlock, Setting, value_of

BuildRouter = Callable[[Any, int], Router]
CORRECTION = "mlp.gate.e_score_correction_bias"  # The reader gives all of its spellings this name.


def gated_mlp(
    module: str = "mlp",
    size: Setting = "intermediate_size",
    bias: Setting = False,
    activation: Setting = "hidden_act",
    gate_up: tuple[str, ...] = ("gate_proj", "up_proj"),
    down: str = "down_proj",
) -> BuildBlock:
    def build(hf: Any, index: int) -> Block:
        has_bias = value_of(bias, hf)
        first = Linear.of(*(f"{module}.{name}" for name in gate_up), bias=has_bias)
        second = Linear.of(f"{module}.{down}", bias=has_bias)
        return GatedMLP(hf.hidden_size, value_of(size, hf), value_of(activation, hf), first, second)

    return build


def plain_mlp(
    up: str = "mlp.up_proj",
    down: str = "mlp.down_proj",
    size: Setting = "intermediate_size",
    bias: Setting = "mlp_bias",
    activation: Setting = "hidden_act",
    kind: type[MLP] = MLP,
) -> BuildBlock:
    """Builds an MLP without a gate."""

    def build(hf: Any, index: int) -> Block:
        first, second = (Linear.of(module, bias=value_of(bias, hf)) for module in (up, down))
        return kind(hf.hidden_size, value_of(size, hf), value_of(activation, hf), first, second)

    return build


def router(
    kind: type[Router] = Router,
    module: str = "mlp.gate",
    count: Setting = "num_experts",
    top_k: Setting = "num_experts_per_tok",
    renormalises: Setting = "norm_topk_prob",
    **fields: Setting,
) -> BuildRouter:
    def build(hf: Any, index: int) -> Router:
        def number(setting: Setting) -> int:
            """Reads a number that the config may give for each layer."""
            value = value_of(setting, hf)
            return value[index] if isinstance(value, list) else value

        more = {name: value_of(setting, hf) for name, setting in fields.items()}
        return kind(hf.hidden_size, number(count), number(top_k), Linear.of(module), value_of(renormalises, hf), **more)

    return build


def balanced_router(
    kind: type[ScoringRouter] = ScoringRouter, renormalises: Setting = True, **options: Any
) -> BuildRouter:
    """Builds a router that has a correction for its choice."""
    return router(kind, renormalises=renormalises, correction=lambda hf: CORRECTION, **options)


def grouped_router(hf: Any, index: int) -> Router:
    return GroupedRouter.of(hf, "mlp.gate")


def experts(
    route: BuildRouter,
    size: Setting = "moe_intermediate_size",
    shared: BuildBlock | None = None,
    module: str = "mlp.experts",
    activation: Setting = "hidden_act",
) -> BuildBlock:
    """Builds routed experts. A shared expert of no width is left out."""

    def build(hf: Any, index: int) -> Block:
        up = Linear.of(module + ".{}.gate_proj", module + ".{}.up_proj")
        down = Linear.of(module + ".{}.down_proj")
        routed = Experts(route(hf, index), hf.hidden_size, value_of(size, hf), value_of(activation, hf), up, down)
        always = shared(hf, index) if shared else None
        if always is None or (isinstance(always, GatedMLP) and not always.intermediate_size):
            return routed
        return WithSharedExpert(routed, always)

    return build


def shared_experts(
    count: str = "n_shared_experts", size: str = "moe_intermediate_size", bias: Setting = False
) -> BuildBlock:
    return gated_mlp("mlp.shared_experts", lambda hf: getattr(hf, size) * (getattr(hf, count) or 0), bias)


def by_layer(is_sparse: Callable[[Any, int], bool], sparse: BuildBlock, dense: BuildBlock | None = None) -> BuildBlock:
    otherwise = dense or gated_mlp()
    return lambda hf, index: (sparse if is_sparse(hf, index) else otherwise)(hf, index)


def listed_as_sparse(hf: Any, index: int) -> bool:
    return hf.mlp_layer_types[index] == "sparse"


def after_the_first(key: str = "first_k_dense_replace") -> Callable[[Any, int], bool]:
    return lambda hf, index: index >= getattr(hf, key)


DEEPSEEK_EXPERTS = experts(grouped_router, shared=shared_experts())
