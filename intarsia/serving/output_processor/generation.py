"""Gathers the samples of one prompt into the outputs that its caller gets."""

import random
from collections.abc import Callable
from typing import Any, cast

from intarsia.serving.engine.features.beams import NO_SEQUENCE
from intarsia.serving.engine.request.request import Request
from intarsia.serving.output_processor.sample import Sample, decode_logprobs
from intarsia.serving.tokenizer.detokenizer import ShownTokens
from intarsia.serving.tokenizer.tokenizer import Tokenizer
from intarsia.serving.types.beam_params import BeamSampling
from intarsia.serving.types.lazy_list import LazyList
from intarsia.serving.types.outputs import Logprob, RequestOutput
from intarsia.serving.types.sampling_params import RequestOutputKind, SamplingParams

_WHOLE_VOCABULARY = 2**17  # This is about the size of a vocabulary.


class Generation:
    """Follows one prompt and its `n` samples. Each sample is a request of its own to the engine."""

    def __init__(
        self,
        request_id: str,
        requests: list[Request],
        tokenizer: Tokenizer | None,
        abort: Callable[[Request], None],
        lora_request: object = None,
    ) -> None:
        self.request_id = request_id
        self.requests = requests
        self.params = requests[0].params
        self.lora_request = lora_request
        self.index = 0  # The caller sets this to the prompt's place in its call.

        # The engine's prompt ends with a position for each latent or soft step. Outputs leave those out.
        prompt = requests[0].prompt
        prompt_len = requests[0].sent_length
        self.prompt_ids: list[int] = prompt.ids[:prompt_len].tolist()
        self.has_id = prompt.has_id[:prompt_len]
        self.row_bytes = prompt.row_bytes

        self._tokenizer = tokenizer if self.params.detokenize else None
        self._abort = abort
        self._prompt_logprobs: list[dict[int, Logprob] | None] | None = None
        self._samples = [Sample(index, request, self._tokenizer) for index, request in enumerate(requests)]

        self.logprobs_per_token = _logprob_count(self.params)
        self._work_per_token = 1 + len(self.params.stop or ()) // 8 + self.logprobs_per_token
        self._has_lazy_logprobs = False

        self.report_each_token(self.params.output_kind is not RequestOutputKind.FINAL_ONLY)

    def report_each_token(self, is_wanted: bool) -> None:
        """Sets whether the reader is woken for each token. Stop strings need that in any case, to be matched here."""
        for request in self.requests:
            request.wants_each_token = is_wanted or bool(self.params.stop)

    @property
    def finished(self) -> bool:
        return all(sample.finish_reason for sample in self._samples)

    @property
    def awaits_scores(self) -> bool:
        """Returns True if the next output is the first with the prompt's logprobs, which take a while to write out."""
        return self.params.prompt_logprobs is not None and self._prompt_logprobs is None

    @property
    def backlog(self) -> int:
        """Returns how much the next `poll` has to do, in tokens and logprobs."""
        backlog = 0
        for sample in self._samples:
            backlog += 1 + sample.unread_tokens * self._work_per_token
        if self.awaits_scores or self.params.return_hidden_states == "all":
            backlog += len(self.prompt_ids) * (2 + abs(self.params.prompt_logprobs or 0))
        return backlog

    @property
    def generated_tokens(self) -> int:
        return sum(len(request.output_ids) for request in self.requests)

    @property
    def finish_reasons(self) -> list[str | None]:
        return [sample.finish_reason for sample in self._samples]

    @property
    def cached_tokens(self) -> int:
        return self.requests[0].cached_tokens or 0

    def text_offsets(self, sample: int) -> list[int]:
        """Returns where each token so far starts in the sample's text, or nothing unless logprobs were asked for."""
        return self._samples[sample].text_offsets

    def show_special_tokens(
        self, ids: frozenset[int], call_start: int | None = None, call_end: int | None = None
    ) -> None:
        """Shows these tokens, and all in a tool call, in spite of `skip_special_tokens`. Call it before any `poll`."""
        for sample in self._samples:
            sample.shown_tokens = ShownTokens(ids, call_start, call_end)

    def make_logprobs_lazy(self) -> None:
        """Makes the outputs hold their logprobs in `LazyList`s, for a reader who goes through them once."""
        self._has_lazy_logprobs = True
        self._work_per_token -= self.logprobs_per_token
        for sample in self._samples:
            sample.has_lazy_logprobs = True

    def draw_seeds(self, seeds: random.Random) -> None:
        """Replaces the seeds that were assigned by order of arrival. Call it before the requests are submitted."""
        if self.params.seed is not None:
            return
        first_seed = seeds.getrandbits(64)
        for index, request in enumerate(self.requests):
            request.seed = first_seed + index

    def abort(self) -> None:
        for request in self.requests:
            if request.finish_reason is None:
                self._abort(request)

    def poll(self) -> RequestOutput | None:
        """Reads the engine's progress. Returns None if this `output_kind` has nothing new to report."""
        first = self.requests[0]
        prefill_is_over = bool(first.output_ids or first.finish_reason)
        if self.awaits_scores and not prefill_is_over:
            return None  # The first request scores the prompt, and every output must have those scores.

        if isinstance(self.params, BeamSampling) and not self._drop_empty_beams():
            return None

        changed = self._advance_samples()
        if not changed:
            return None
        if self.params.output_kind is RequestOutputKind.FINAL_ONLY and not self.finished:
            return None

        if self.awaits_scores:
            self._collect_prompt_logprobs()
        is_delta = self.params.output_kind is RequestOutputKind.DELTA
        reported = changed if is_delta else self._samples
        return RequestOutput(
            request_id=self.request_id,
            prompt=first.prompt.text,
            prompt_token_ids=self.prompt_ids,
            prompt_logprobs=self._prompt_logprobs,
            outputs=[sample.output(is_delta) for sample in reported],
            finished=self.finished,
            metrics=first.times,
            num_cached_tokens=self.cached_tokens,
            lora_request=self.lora_request,
            index=self.index,
        )

    def read_again(self) -> RequestOutput | None:
        """Returns the last output if no sample was cut short, even where an interrupt has left a `poll` half done."""
        # The engine knows nothing of stop strings, so a sample with any may have ended though its request has not.
        if not self.params.stop and not all(request.finish_reason for request in self.requests):
            return None
        self._samples = [Sample(index, request, self._tokenizer) for index, request in enumerate(self.requests)]
        output = self.poll()
        return output if self.finished and "abort" not in self.finish_reasons else None

    def _drop_empty_beams(self) -> bool:
        """Drops the beams for which a search has found no sequence. Returns False until the search has ended."""
        if not all(request.finish_reason for request in self.requests):
            return False
        self.requests = [request for request in self.requests if request.finish_reason != NO_SEQUENCE]
        self._samples = self._samples[: len(self.requests)]
        return True

    def _advance_samples(self) -> list[Sample]:
        """Reads each sample's new tokens, and returns the samples that have changed."""
        changed = [sample for sample in self._samples if sample.advance()]
        for sample in changed:
            # The engine knows nothing of stop strings, so it must be told to stop.
            if sample.finish_reason and sample.request.finish_reason is None:
                self._abort(sample.request)
        return changed

    def _collect_prompt_logprobs(self) -> None:
        by_position = self.requests[0].prompt_logprobs
        tokenizer = self._tokenizer

        def at(position: int) -> dict[int, Logprob] | None:
            if position not in by_position:
                return None
            return decode_logprobs(tokenizer, by_position[position])

        logprobs = LazyList(at, range(len(self.prompt_ids)))
        self._prompt_logprobs = cast(Any, logprobs) if self._has_lazy_logprobs else list(logprobs)


def _logprob_count(params: SamplingParams) -> int:
    if params.logprob_token_ids is not None:
        return 1 + len(params.logprob_token_ids)
    if params.logprobs is None:
        return 0
    if params.logprobs == -1:
        return _WHOLE_VOCABULARY
    return 1 + params.logprobs
