"""Reads one request's tokens as they come, and makes its text and its logprobs."""

from bisect import bisect_left
from functools import cached_property, partial
from typing import Any

from intarsia.serving.engine.features.attention import WantedAttention
from intarsia.serving.engine.features.masks import Grammar
from intarsia.serving.engine.request.hidden_states import HiddenStateCollector
from intarsia.serving.engine.request.hooks import HookRecords
from intarsia.serving.engine.request.logprobs import PackedLogprobs, own_logprob, unpack
from intarsia.serving.engine.request.request import Request
from intarsia.serving.tokenizer.detokenizer import NONE_SHOWN, TextStream, start_within
from intarsia.serving.tokenizer.tokenizer import Tokenizer
from intarsia.serving.types.lazy_list import LazyList
from intarsia.serving.types.outputs import CompletionOutput, Logprob
from intarsia.serving.types.sampling_params import RequestOutputKind

_PROMPT_TAIL = slice(-32, None)  # Detokenizing does not look back this far.


class Sample:
    """Holds one request's text so far, and knows how much of it has been sent to the reader."""

    def __init__(self, index: int, request: Request, tokenizer: Tokenizer | None) -> None:
        self.index = index
        self.request = request
        self.finish_reason: str | None = None
        self.text_offsets: list[int] = []
        self.shown_tokens = NONE_SHOWN
        self.has_lazy_logprobs = False
        self._params = request.params
        self._tokenizer = tokenizer
        self._stop_strings = sorted(request.params.stop or ())
        self._stop_reason: int | str | None = None
        self._text = ""
        self._cumulative_logprob = 0.0
        self._logprobs: list[dict[int, Logprob]] = []  # Earlier cumulative outputs have decoded these already.
        self._tokens_read = 0
        self._tokens_sent = 0
        self._characters_sent = 0

    @property
    def unread_tokens(self) -> int:
        if self.finish_reason:
            return 0
        return len(self.request.output_ids) - self._tokens_read

    def advance(self) -> bool:
        """Reads the request's new tokens. Returns True if there were any, or if the request has just ended."""
        if self.finish_reason:
            return False
        self.request.has_unread_tokens = False  # This comes first, so that no token goes untold.
        # The engine may be writing, so read the reason first: a request seen to have ended has all its tokens.
        engine_finish_reason = self.request.finish_reason
        # The engine ends a request only by drawing a token, even one that has asked for none.
        new_tokens = self.request.output_ids[self._tokens_read : self._params.max_tokens]
        for token in new_tokens:
            self._add_token(token)
            if self.finish_reason:
                return True
        if engine_finish_reason:
            self._finish(engine_finish_reason)
            return True
        return bool(new_tokens)

    def output(self, is_delta: bool) -> CompletionOutput:
        text_start = self._characters_sent if is_delta else 0
        text_end = len(self._text)
        if not self.finish_reason:
            text_end -= self._characters_to_hold_back()
        token_start = self._tokens_sent if is_delta else 0
        token_end = self._tokens_read
        self._characters_sent = text_end
        self._tokens_sent = token_end

        output = CompletionOutput(
            index=self.index,
            text=self._text[text_start:text_end],
            token_ids=self.request.output_ids[token_start:token_end],
            cumulative_logprob=None,
            logprobs=None,
            finish_reason=self.finish_reason,
            stop_reason=self._stop_reason,
        )
        if self.request.wants_logprobs:
            output.cumulative_logprob = self._cumulative_logprob
            output.logprobs = self._logprobs_between(token_start, token_end)
        collector = self.request.get(HiddenStateCollector)
        if collector and self.finish_reason:
            output.hidden_states = collector.result(token_end or min(len(self.request.output_ids), 1))
        records = self.request.get(HookRecords)
        if records and self.finish_reason:
            output.hooks = records.result(len(self.request.prompt) + max(token_end - 1, 0))
        attention = self.request.get(WantedAttention)
        if attention and self.finish_reason:
            output.attention = attention.weights
        return output

    def _logprobs_between(self, start: int, end: int) -> Any:
        decode = partial(decode_logprobs, self._tokenizer)
        if self.has_lazy_logprobs:
            return LazyList(decode, self.request.logprobs[start:end])
        if self._params.output_kind is RequestOutputKind.DELTA:
            return list(map(decode, self.request.logprobs[start:end]))
        self._logprobs += map(decode, self.request.logprobs[len(self._logprobs) : end])
        return self._logprobs.copy()

    @cached_property
    def _text_stream(self) -> TextStream | None:
        if self._tokenizer is None:
            return None
        # The prompt's ids decide how the first token is spaced, unless a row stands between them and it.
        prompt = self.request.prompt
        context = []
        if prompt.has_id[-1]:
            context = prompt.ids[_PROMPT_TAIL][prompt.has_id[_PROMPT_TAIL]].tolist()
        params = self._params
        return TextStream(
            self._tokenizer,
            context,
            params.skip_special_tokens,
            params.spaces_between_special_tokens,
            self.shown_tokens,
        )

    def _add_token(self, token: int) -> None:
        if self.request.wants_logprobs:
            self._cumulative_logprob += own_logprob(self.request.logprobs[self._tokens_read])
        self._tokens_read += 1

        is_stop_token = token in self.request.constraints.stop_ids
        if is_stop_token and token in (self._params.stop_token_ids or ()):
            self._stop_reason = token  # As in vLLM, the model's own end of text gives no stop_reason.

        new_text = ""
        is_shown = self._params.include_stop_str_in_output or not is_stop_token
        if self._text_stream and is_shown:
            new_text = self._text_stream.add(token)
        if self.request.wants_logprobs:
            self.text_offsets.append(len(self._text) + start_within(new_text, token, self._tokenizer))
        self._add_text(new_text)

    def _finish(self, engine_finish_reason: str) -> None:
        if self._text_stream:
            self._add_text(self._text_stream.flush())
        if self.finish_reason:
            return  # The flushed text completed a stop string.
        self.finish_reason = engine_finish_reason
        if engine_finish_reason == "stop" and self._params.max_tokens == 0:
            self.finish_reason = "length"  # The token that was dropped is no reason.
        error = self._error_message()
        if error:
            self._stop_reason = error

    def _error_message(self) -> str | None:
        # When a grammar gives up, the engine sees only that no token is allowed. The grammar knows why.
        grammar = self.request.get(Grammar)
        if self.request.error and grammar:
            return grammar.failure or self.request.error
        return self.request.error

    def _add_text(self, new_text: str) -> None:
        """Appends the text, and ends the sample if that completes a stop string."""
        old_length = len(self._text)
        self._text += new_text
        if not new_text or self._tokens_read <= self._params.min_tokens:
            return

        matches = []
        for stop in self._stop_strings:
            # A match may begin in the old text, but must end in the new.
            earliest_start = max(old_length - len(stop) + 1, 0)
            start = self._text.find(stop, earliest_start)
            if start >= 0:
                matches.append((start + len(stop), start, stop))
        if not matches:
            return

        end, start, stop = min(matches)  # The match that is complete first wins, and of those the longest.
        cut = end if self._params.include_stop_str_in_output else start
        self._text = self._text[:cut]
        self._stop_reason = stop
        self.finish_reason = "stop"

    def _characters_to_hold_back(self) -> int:
        """Returns the length of the longest unsent ending of the text that could begin a stop string."""
        if not self._stop_strings or self._params.include_stop_str_in_output:
            return 0
        unsent = self._text[self._characters_sent :]
        for start in range(len(unsent)):
            ending = unsent[start:]
            # The stop strings are sorted. If any begins with the ending, the first that is not below it does.
            index = bisect_left(self._stop_strings, ending)
            if index < len(self._stop_strings) and self._stop_strings[index].startswith(ending):
                return len(ending)
        return 0


def decode_logprobs(tokenizer: Tokenizer | None, kept: PackedLogprobs) -> dict[int, Logprob]:
    logprobs = unpack(kept).as_dict()
    if tokenizer:
        for token, logprob in logprobs.items():
            logprob.decoded_token = tokenizer.token_text(token)
    return logprobs
