"""Holds a score head's weights on the host. They come from a checkpoint, from an update or from an adapter."""

from collections.abc import Callable

import numpy as np

from intarsia.model.adapters.replaced import merged_tensor
from intarsia.model.adapters.stored import StoredAdapter
from intarsia.model.adapters.vocabulary import read_vocabulary
from intarsia.model.blocks.score_head import HeadWeights, Logits, ScoreHead, States, TokenHead, apply_linear
from intarsia.model.loading.tensor_reader import ReadTensor, read_block, read_whole
from intarsia.model.params import CheckpointTensor
from intarsia.model.spec import ModelSpec
from intarsia.serving.tokenizer.tokenizer import Tokenizer

_OF_TOKENS = "tokens"  # A `TokenHead` keeps its part of the language model's head under this module's name.


class ServedHead:
    def __init__(self, block: ScoreHead | TokenHead, spec: ModelSpec, tokenizer: Tokenizer | None) -> None:
        """Starts without weights. `spec` is the model as it is stored."""
        self.block = block
        self._spec = spec
        self.weights: HeadWeights = {}  # An update replaces this mapping, and never changes it.
        self._token_ids: list[int] = []
        self._tensors = {tensor.name: tensor for param in block.params() for tensor in param.tensors}
        if isinstance(block, TokenHead):
            self._token_ids = [_id_of(token, spec, tokenizer) for token in block.tokens]
            self._tensors = _tensors_of_logits(spec)

    def read(self, read: ReadTensor, is_given: Callable[[str], bool]) -> HeadWeights:
        """Reads those of the head's tensors that `is_given` accepts by their names."""
        weights = {}
        for key, tensor in self._tensors.items():
            if not is_given(tensor.name):
                continue
            weights[key] = self._read_tensor(read, tensor)
            if not np.isfinite(weights[key]).all():
                raise ValueError(f"{tensor.name} has NaN or infinity.")
        return weights

    def update(self, weights: HeadWeights) -> None:
        self.weights = {**self.weights, **weights}

    def of_adapter(self, adapter: StoredAdapter, read: ReadTensor) -> HeadWeights:
        """Returns the weights that an adapter changes. `read` gives the base model's tensors."""
        if isinstance(self.block, TokenHead):
            _, table = read_vocabulary(adapter, self._spec, read)
            return {} if table.values is None else {f"{_OF_TOKENS}.weight": table.values[self._token_ids]}
        changed = [tensor for name, tensor in self._tensors.items() if adapter.changes(name)]
        return {tensor.name: merged_tensor(adapter, tensor.name, tensor, read) for tensor in changed}

    def missing_from(self, of_adapter: HeadWeights) -> list[str]:
        """Names the tensors that neither the model nor the adapter has."""
        return [key for key in self._tensors if key not in self.weights and key not in of_adapter]

    def logits(self, weights: HeadWeights, states: States) -> Logits:
        if isinstance(self.block, ScoreHead):
            return self.block(weights, states)
        of_model = self._spec.head
        logits = apply_linear(weights, _OF_TOKENS, states) * of_model.scale
        if of_model.soft_cap:
            logits = of_model.soft_cap * np.tanh(logits / of_model.soft_cap)
        return self.block(logits)

    def _read_tensor(self, read: ReadTensor, tensor: CheckpointTensor) -> np.ndarray:
        if not self._token_ids:
            return read_whole(read, tensor.name, tensor)
        other_axes = (slice(None),) * (len(tensor.shape) - 1)
        blocks = [read_block(read, tensor.name, tensor, (slice(at, at + 1), *other_axes)) for at in self._token_ids]
        return np.concatenate(blocks).astype(np.float32)


def _tensors_of_logits(spec: ModelSpec) -> dict[str, CheckpointTensor]:
    params = spec.head.params(spec.embedding)
    matrix = params["weight"] or spec.embedding.params()
    tensors = {f"{_OF_TOKENS}.weight": matrix.tensors[0]}
    if spec.head.has_bias:
        tensors[f"{_OF_TOKENS}.bias"] = params["bias"].tensors[0]
    return tensors


def _id_of(token: str | int, spec: ModelSpec, tokenizer: Tokenizer | None) -> int:
    found = token
    if isinstance(token, str):
        if tokenizer is None:
            raise ValueError("classifier_from_token names tokens, but no tokenizer is loaded; give their ids.")
        found = tokenizer.backend.token_to_id(token)
    if not isinstance(found, int) or not 0 <= found < (spec.head.size or spec.embedding.vocab_size):
        raise ValueError(f"classifier_from_token has {token!r}, which is no single token of the model's vocabulary.")
    return found
