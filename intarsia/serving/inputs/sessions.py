"""Makes the requests of a session, each of which goes on from what one of its sequences has been fed."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image

from intarsia.serving.engine.batch.limits import Limits
from intarsia.serving.engine.features.lora import Adapter
from intarsia.serving.engine.features.sessions import OnlyFed
from intarsia.serving.engine.request.hooks import HookRecords
from intarsia.serving.engine.request.prompt import Prompt
from intarsia.serving.engine.request.request import Request, Retained
from intarsia.serving.inputs.caller import OWNER
from intarsia.serving.inputs.multimodal.placed_rows import PlacedRows
from intarsia.serving.inputs.processor import InputProcessor
from intarsia.serving.inputs.prompt.plan import PromptPlan, Segment
from intarsia.serving.inputs.prompt.sources import IdSource, RowSource
from intarsia.serving.inputs.prompt.tokenization import Tokenization
from intarsia.serving.inputs.tensors.conversion import to_array
from intarsia.serving.types.errors import InputError, context_length_is
from intarsia.serving.types.sampling_params import SamplingParams


@dataclass(frozen=True, eq=False)
class FedSequence:
    """Holds the host's copy of a sequence, from which the engine starts again if it has had to give the slot away."""

    request: Request  # This feeds, or has fed, its last positions.
    prompt: Prompt  # It keeps the rows, which an ended request lets go of.
    seed: int  # Hooks draw from this at the positions to come.

    @classmethod
    def of(cls, request: Request) -> "FedSequence":
        """Makes a request that has not been submitted end with its prompt, and retain its state."""
        request.features[OnlyFed] = OnlyFed()
        request.max_tokens = 1
        request.retained = Retained()
        prompt = request.prompt
        if prompt.hooks and prompt.hooks.is_random:
            prompt = replace(prompt, hooks=prompt.hooks.with_seed_until(len(prompt), request.seed))
        return cls(request, prompt, request.seed)

    @property
    def retained(self) -> Retained:
        assert self.request.retained
        return self.request.retained

    @property
    def adapter(self) -> Adapter | None:
        return self.request.get(Adapter)


class SessionInputs:
    def __init__(self, processor: InputProcessor, limits: Limits, rows: RowSource) -> None:
        self._processor = processor
        self._limits = limits
        self._ids = IdSource(limits.vocab_size)
        self._rows = rows

    def fed(self, sequence: FedSequence, item: Any, params: SamplingParams, field: str) -> FedSequence:
        """Returns the sequence with an item after it, or the sequence itself if the item is empty."""
        if isinstance(item, str) and not item:
            return sequence
        if isinstance(item, str | Mapping | Image.Image | PlacedRows):
            parts = {"prompt_parts": [item]}
            plan = self._processor.reader.read(parts, Tokenization(), params, OWNER, sequence.adapter, sequence.prompt)
        else:
            plan = self._plan_after(sequence, self._segments_of(item, field))
        if len(plan) == len(sequence.prompt):
            return sequence
        if len(plan) >= (most := self._limits.max_model_len):  # As after any prompt, a token must fit.
            raise InputError(f"{field} would make its sequence {len(plan)} long. {context_length_is(most)}", field)
        longer = self._going_on(sequence, plan, len(sequence.prompt), params)
        _keep_records(sequence, longer.request)
        longer.request.parent = sequence.retained
        return longer

    def recomputed(self, sequence: FedSequence, params: SamplingParams) -> FedSequence:
        return self._going_on(sequence, self._plan_after(sequence, []), 0, params)

    def samples_after(self, sequence: FedSequence, params: SamplingParams) -> list[Request]:
        """Makes the `n` requests that sample from where the sequence stands."""
        for name in ("steering", "hooks"):
            if getattr(params, name):
                raise InputError(f"A session keeps the {name} that it was opened with, so leave {name} out.", name)
        plan = self._plan_after(sequence, []).with_steps_after(params)
        if len(plan) >= (most := self._limits.max_model_len):
            raise InputError(f"{len(plan)} positions leave no room to generate. {context_length_is(most)}", "prompt")
        # These options are about positions that have been computed, and so need them computed again.
        looks_back = (
            params.return_hidden_states or params.prompt_logprobs is not None or params.return_attention is not None
        )
        requests = self._processor.samples_of(plan, params, sequence.adapter)
        for request in requests:
            _keep_records(sequence, request)
            if not looks_back:
                request.parent = sequence.retained
                request.start = len(sequence.prompt)
        return requests

    def _segments_of(self, item: Any, field: str) -> list[Segment]:
        if item is None:
            return []
        array = to_array(item, field)
        if not array.size:
            return []
        if array.dtype.kind in "iu":
            return [self._ids.segment(np.atleast_1d(array), field)]
        return [Segment(field, rows=self._rows.read(array, field))]

    def _plan_after(self, sequence: FedSequence, segments: list[Segment]) -> PromptPlan:
        before = sequence.prompt
        return PromptPlan(segments, self._limits.activation_dtype, cache_salt=before.cache_salt, before=before)

    def _going_on(self, sequence: FedSequence, plan: PromptPlan, start: int, params: SamplingParams) -> FedSequence:
        request = self._processor.next_feed(plan, start, params, sequence.adapter, sequence.request.page_keys)
        request.seed = sequence.seed
        return FedSequence.of(request)


def _keep_records(sequence: FedSequence, request: Request) -> None:
    earlier = sequence.request.get(HookRecords)
    if earlier and request.prompt.hooks:
        request.features[HookRecords] = earlier.following().expecting(request.prompt.hooks)
