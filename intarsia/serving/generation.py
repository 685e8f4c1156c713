"""Turns the tokens of a prompt's requests into outputs: text, stop strings and logprobs.

This runs on the thread of whoever reads the results, never in the step loop.
"""

import random
from bisect import bisect_left
from collections.abc import Callable
from functools import cached_property

from intarsia.serving.engine.request import Request
from intarsia.serving.outputs import CompletionOutput, Logprob, RequestOutput
from intarsia.serving.sampling_params import RequestOutputKind
from intarsia.serving.tokenizer import TextStream, Tokenizer


class Generation:
    """One prompt and its `n` samples."""

    def __init__(
        self,
        request_id: str,
        requests: list[Request],
        tokenizer: Tokenizer | None,
        abort: Callable[[Request], None],
        lora_request: object = None,
    ) -> None:
        self.request_id, self.requests, self.params = request_id, requests, requests[0].params
        given = len(requests[0].prompt) - self.params.latent_steps
        self.prompt_ids: list[int] = requests[0].prompt.ids[:given].tolist()
        self.has_id, self.row_bytes, self.index = requests[0].prompt.has_id[:given], requests[0].prompt.row_bytes, 0
        self._tokenizer = tokenizer if self.params.detokenize else None
        self._abort, self.lora_request = abort, lora_request
        self._scored: list[dict[int, Logprob] | None] | None = None
        self._choices = [_Choice(index, request, self._tokenizer) for index, request in enumerate(requests)]
        for request in requests:
            request.streams = bool(self.params.stop) or self.params.output_kind is not RequestOutputKind.FINAL_ONLY

    @property
    def finished(self) -> bool:
        return all(choice.finish_reason for choice in self._choices)

    @property
    def awaits_scores(self) -> bool:
        """Whether the next output brings the prompt's logprobs, which take a while to write out."""
        return self.params.prompt_logprobs is not None and self._scored is None

    @property
    def is_slow_to_poll(self) -> bool:
        return self.awaits_scores or self.params.return_hidden_states == "all"

    @property
    def finish_reasons(self) -> list[str | None]:
        return [choice.finish_reason for choice in self._choices]

    @property
    def cached_tokens(self) -> int:
        return self.requests[0].cached_tokens or 0

    def text_offsets(self, sample: int) -> list[int]:
        """Where each token so far starts in the sample's text. Kept only if logprobs were asked for."""
        return self._choices[sample].offsets

    def draw_seeds(self, seeds: random.Random) -> None:
        """Before submission: replaces the seeds that the engine gave by order of arrival."""
        if self.params.seed is None:
            first = seeds.getrandbits(64)
            for index, request in enumerate(self.requests):
                request.seed = first + index

    def abort(self) -> None:
        for request in self.requests:
            if request.finish_reason is None:
                self._abort(request)

    def poll(self) -> RequestOutput | None:
        """Takes in the engine's progress. None if, for this `output_kind`, there is nothing new to say."""
        kind, leader = self.params.output_kind, self.requests[0]
        if self.awaits_scores and not (leader.output_ids or leader.finish_reason):
            return None
        changed = [choice for choice in self._choices if choice.advance()]
        for choice in changed:
            if choice.finish_reason and choice.request.finish_reason is None:
                self._abort(choice.request)  # a stop string, of which the engine knows nothing
        if not changed or (kind is RequestOutputKind.FINAL_ONLY and not self.finished):
            return None
        is_delta = kind is RequestOutputKind.DELTA
        if self.awaits_scores:
            self._scored = [leader.prompt_logprobs.get(at) for at in range(len(self.prompt_ids))]
            _name_tokens(self._scored, self._tokenizer)
        return RequestOutput(
            request_id=self.request_id,
            prompt=leader.prompt.text,
            prompt_token_ids=self.prompt_ids,
            prompt_logprobs=self._scored,
            outputs=[choice.output(is_delta) for choice in (changed if is_delta else self._choices)],
            finished=self.finished,
            metrics=leader.times,
            num_cached_tokens=self.cached_tokens,
            lora_request=self.lora_request,
            index=self.index,
        )


class _Choice:
    def __init__(self, index: int, request: Request, tokenizer: Tokenizer | None) -> None:
        self.index, self.request, self._params, self._tokenizer = index, request, request.params, tokenizer
        self.finish_reason: str | None = None
        self._stop_reason: int | str | None = None
        self._stops = sorted(request.params.stop or ())
        self._text, self._tokens, self._logprob = "", 0, 0.0
        self._sent_text = self._sent_tokens = 0
        self.offsets: list[int] = []

    def advance(self) -> bool:
        """Whether anything has happened since the last call."""
        if self.finish_reason:
            return False
        # In this order, since the engine may be writing: a request seen to have ended has all its tokens.
        ended = self.request.finish_reason
        new = self.request.output_ids[self._tokens :]
        for token in new:
            self._add(token)
            if self.finish_reason:
                return True
        if ended:
            self._extend_text(self._stream.flush() if self._stream else "")
        if ended and not self.finish_reason:
            self.finish_reason, self._stop_reason = ended, self._error() or self._stop_reason
        return bool(new or ended)

    def _error(self) -> str | None:
        """The engine saw only that no token was left; a grammar that gave up knows why."""
        if self.request.error and self.request.grammar:
            return self.request.grammar.failure or self.request.error
        return self.request.error

    def output(self, is_delta: bool) -> CompletionOutput:
        text_end = len(self._text) - (0 if self.finish_reason else self._possible_stop())
        text_start, token_start = (self._sent_text, self._sent_tokens) if is_delta else (0, 0)
        self._sent_text, self._sent_tokens = text_end, self._tokens
        scored, states = self.request.wants_logprobs, self.request.hidden_states
        return CompletionOutput(
            index=self.index,
            text=self._text[text_start:text_end],
            token_ids=self.request.output_ids[token_start : self._tokens],
            cumulative_logprob=self._logprob if scored else None,
            logprobs=self.request.logprobs[token_start : self._tokens] if scored else None,
            finish_reason=self.finish_reason,
            stop_reason=self._stop_reason,
            hidden_states=states.result(self._tokens) if states and self.finish_reason else None,
        )

    @cached_property
    def _stream(self) -> TextStream | None:
        if self._tokenizer is None:
            return None
        prompt, params = self.request.prompt, self._params
        before = prompt.ids[prompt.has_id].tolist() if prompt.has_id[-1] else []
        return TextStream(self._tokenizer, before, params.skip_special_tokens, params.spaces_between_special_tokens)

    def _add(self, token: int) -> None:
        if self.request.wants_logprobs:
            found = self.request.logprobs[self._tokens]
            self._logprob += found[token].logprob
            _name_tokens([found], self._tokenizer)
        self._tokens += 1
        is_stop = token in self.request.constraints.stop_ids
        if is_stop and token in (self._params.stop_token_ids or ()):
            self._stop_reason = token
        new = ""
        if self._stream and (self._params.include_stop_str_in_output or not is_stop):
            new = self._stream.add(token)
        if self.request.wants_logprobs:
            self.offsets.append(len(self._text) + start_within(new, token, self._tokenizer))
        self._extend_text(new)

    def _extend_text(self, new: str) -> None:
        searched = len(self._text)
        self._text += new
        if not (new and self._stops) or self._tokens <= self._params.min_tokens:
            return
        places = ((self._text.find(stop, max(searched - len(stop) + 1, 0)), stop) for stop in self._stops)
        if found := [(at + len(stop), at, stop) for at, stop in places if at >= 0]:
            end, start, self._stop_reason = min(found)
            self._text = self._text[: end if self._params.include_stop_str_in_output else start]
            self.finish_reason = "stop"

    def _possible_stop(self) -> int:
        """How many of the last characters could be the beginning of a stop string, and so must wait."""
        if not self._stops or self._params.include_stop_str_in_output:
            return 0
        unsent = self._text[self._sent_text :]
        for at in range(len(unsent)):
            nearest = self._stops[min(bisect_left(self._stops, unsent[at:]), len(self._stops) - 1)]
            if nearest.startswith(unsent[at:]):
                return len(unsent) - at
        return 0


def start_within(new: str, token: int, tokenizer: Tokenizer | None) -> int:
    """Where a token starts in the text that it released, which may begin with stray bytes that were held back."""
    own = tokenizer.token_text(token) if tokenizer else ""
    if "\ufffd" in own:  # part of a character, which starts where the character does
        return 0
    return len(new.removesuffix(own)) if new.endswith(own) else 0


def _name_tokens(positions: list[dict[int, Logprob] | None], tokenizer: Tokenizer | None) -> None:
    if tokenizer:
        for found in filter(None, positions):
            for token, logprob in found.items():
                logprob.decoded_token = tokenizer.token_text(token)
