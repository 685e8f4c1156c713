"""Defines the head of a classifier, a reranker or a reward model, which turns final hidden states into labels' logits.

A head is small, so it runs on the host in float32. A model then has the same programs with a head as without one.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
from jaxtyping import Float

from intarsia.model.params import Param, Role

Activation = Literal["identity", "sigmoid", "softmax", "tanh"]
# Each key is a tensor's name in the checkpoint.
HeadWeights = Mapping[str, Float[np.ndarray, "..."]]
States = Float[np.ndarray, "*positions hidden"]
Logits = Float[np.ndarray, "*positions labels"]


@dataclass(frozen=True)
class ScoreHead:
    """Linear layers with a ReLU between each two. Most heads have only one."""

    labels: tuple[str, ...]
    hidden_size: int
    activation: Activation
    modules: tuple[str, ...] = ("score",)
    has_bias: bool = False
    task: str = "classify"  # This is the pooling task of a request that names none.
    scores_prompts: bool = True  # This is False if no position speaks for the whole prompt.
    pad_id: int | None = None  # A prompt is scored at its last position that does not have this id.
    step_tag_id: int | None = None  # If this is set, only the positions that have this id are scored.

    def params(self) -> list[Param]:
        params = []
        for module in self.modules:
            outputs = len(self.labels) if module == self.modules[-1] else self.hidden_size
            params.append(Param.of(f"{module}.weight", (outputs, self.hidden_size), Role.ROUTER))
            if self.has_bias:
                params.append(Param.of(f"{module}.bias", (outputs,), Role.VECTOR))
        return params

    def __call__(self, weights: HeadWeights, x: States) -> Logits:
        *inner, last = self.modules
        for module in inner:
            x = np.maximum(apply_linear(weights, module, x), 0)
        return apply_linear(weights, last, x)


@dataclass(frozen=True)
class TokenHead:
    """Takes the logits of a few tokens as those of the labels, so that a model which generates is a classifier."""

    tokens: tuple[str | int, ...]
    subtracts: bool  # If True, there is one label, whose logit is the second token's less the first's.
    activation: Activation

    task = "classify"
    scores_prompts = True
    pad_id = None
    step_tag_id = None

    @property
    def labels(self) -> tuple[str, ...]:
        names = tuple(map(str, self.tokens))
        return names[1:] if self.subtracts else names

    def params(self) -> list[Param]:
        """Declares nothing, since its weights are a part of the language model's head."""
        return []

    def __call__(self, logits: Float[np.ndarray, "*positions tokens"]) -> Logits:
        if self.subtracts:
            return logits[..., 1:] - logits[..., :1]
        return logits


def apply_linear(weights: HeadWeights, module: str, x: States) -> Float[np.ndarray, "*positions outputs"]:
    return x @ weights[f"{module}.weight"].T + weights.get(f"{module}.bias", 0)


def activate(activation: Activation, logits: Logits) -> Logits:
    match activation:
        case "sigmoid":
            return np.exp(-np.logaddexp(0, -logits))
        case "softmax":
            return np.exp(logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True))
        case "tanh":
            return np.tanh(logits)
    return logits
