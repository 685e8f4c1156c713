"""Runs a model's score head on a whole prompt, or on each of its positions."""

import numpy as np
from jaxtyping import Bool, Float

from intarsia.model.blocks.score_head import States, activate
from intarsia.serving.engine.features.lora import Adapter
from intarsia.serving.engine.request.hidden_states import HiddenStateCollector
from intarsia.serving.engine.request.prompt import Prompt
from intarsia.serving.engine.request.request import Request
from intarsia.serving.entrypoints.pooling.pooler import Pooled, Pooler, first_given, params_for_states, states_of
from intarsia.serving.output_processor.generation import Generation
from intarsia.serving.pooling.head_inputs import HeadInputs
from intarsia.serving.service import Service
from intarsia.serving.types.errors import InputError
from intarsia.serving.types.outputs import RequestOutput
from intarsia.serving.types.pooling_params import PoolingParams


class _HeadPooler(Pooler):
    activity = "Scoring"

    def __init__(self, service: Service) -> None:
        abilities = service.abilities
        if abilities.head is None:
            raise InputError(abilities.why_no_scores, "model")
        self._head = abilities.head
        self._defaults = abilities.defaults
        self._inputs: dict[int, HeadInputs] = {}  # Each key is the index of a prompt that has no result yet.

    def _collect(self, request: Request, index: int, end: int) -> None:
        """Has the request collect its hidden states up to this position, and no further."""
        adapter = request.get(Adapter)
        of_adapter = adapter.score_head if adapter else {}
        if missing := self._head.missing_from(of_adapter):
            raise InputError(f"The model lacks the tensor {missing[0]}; name an adapter that has it.", "model")
        positions = range(request.prompt.prefix_length, end)
        inputs = HeadInputs(request.params, positions, self._head, of_adapter)
        request.features[HiddenStateCollector] = self._inputs[index] = inputs

    def _scores(self, states: States, index: int, options: PoolingParams) -> Float[np.ndarray, "*positions labels"]:
        logits = self._head.logits(self._inputs.pop(index).weights, states)
        logits = (logits - (self._defaults.logit_mean or 0)) / (self._defaults.logit_sigma or 1)
        if first_given(options.use_activation, self._defaults.use_activation, True):
            logits = activate(self._head.block.activation, logits)
        return logits.astype(np.float32)


class Classifier(_HeadPooler):
    task = "classify"

    def __init__(self, service: Service) -> None:
        super().__init__(service)
        if not self._head.block.scores_prompts:
            raise InputError(
                f"{service.model_name} scores positions, and not whole prompts. Use the pooling task 'token_classify'.",
                "model",
            )
        self.labels = self._head.block.labels
        self._pooling_type = self._defaults.seq_pooling_type or "LAST"
        self.params = params_for_states("mean" if self._pooling_type == "MEAN" else "last")

    def watch(self, generation: Generation, index: int, options: PoolingParams) -> None:
        [request] = generation.requests
        prompt = request.prompt
        end = len(prompt)
        if self._pooling_type == "CLS":
            end = prompt.prefix_length + 1
        elif self._pooling_type == "LAST":
            end = _last_before_padding(prompt, self._head.block.pad_id) + 1
        self._collect(request, index, end)

    def result(self, output: RequestOutput, index: int, options: PoolingParams) -> Pooled:
        return self._scores(states_of(output, index), index, options)

    def label_of(self, probs: Float[np.ndarray, " labels"]) -> str:
        return self.labels[int(probs.argmax())]


class TokenClassifier(_HeadPooler):
    task = "token_classify"

    def __init__(self, service: Service) -> None:
        super().__init__(service)
        self.params = params_for_states("all")
        self._is_step: dict[int, Bool[np.ndarray, " positions"]] = {}
        self._step_tag_id = first_given(self._defaults.step_tag_id, self._head.block.step_tag_id)
        if self._defaults.tok_pooling_type == "ALL":
            self._step_tag_id = None

    def watch(self, generation: Generation, index: int, options: PoolingParams) -> None:
        [request] = generation.requests
        step_tag_id = first_given(options.step_tag_id, self._step_tag_id)
        if step_tag_id is not None:
            self._is_step[index] = _find_steps(request.prompt, step_tag_id)
        elif self._defaults.tok_pooling_type == "STEP":
            raise InputError("The pooling type STEP needs a step_tag_id.", "step_tag_id")
        self._collect(request, index, len(request.prompt))

    def result(self, output: RequestOutput, index: int, options: PoolingParams) -> Pooled:
        states = states_of(output, index)
        if index in self._is_step:
            states = states[self._is_step.pop(index)]
        return self._scores(states, index, options)


def _last_before_padding(prompt: Prompt, pad_id: int | None) -> int:
    """Finds the last position that is no pad token, or else the first, as transformers does. A row is never padding."""
    last = len(prompt) - 1
    if pad_id is None:
        return last
    counts = prompt.ids != pad_id
    for span in prompt.spans:
        counts[span.start : span.end] = True
    return max(int(np.flatnonzero(counts).max(initial=0)), prompt.prefix_length)


def _find_steps(prompt: Prompt, step_tag_id: int) -> Bool[np.ndarray, " positions"]:
    is_step = (prompt.ids == step_tag_id) & prompt.has_id
    if not is_step.any():
        raise InputError(
            f"The prompt has no step to score: none of its ids is the step_tag_id {step_tag_id}.", "prompt"
        )
    return is_step[prompt.prefix_length :]
