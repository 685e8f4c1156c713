"""The choices of POST /v1/completions."""

from collections import Counter
from functools import cached_property
from itertools import accumulate
from typing import Any

from intarsia.server.completion_request import CompletionRequest
from intarsia.server.writers import ChoiceWriter, finite
from intarsia.serving.outputs import CompletionOutput, Logprob, RequestOutput


class CompletionWriter(ChoiceWriter[CompletionRequest]):
    body_type, id_prefix, objects = CompletionRequest, "cmpl", ("text_completion", "text_completion")

    @cached_property
    def _text_offsets(self) -> Counter[int]:
        return Counter()

    def write(self, output: RequestOutput, piece: CompletionOutput) -> dict[str, Any]:
        body, is_first = self._body, piece.index not in self.begun
        if body.echoes_only:
            piece = CompletionOutput(piece.index, "", [], None, [], "length")
        text = piece.text
        ids: list[int | None] = list(piece.token_ids)
        scores: list[dict[int, Logprob] | None] = list(piece.logprobs or ())
        if body.echo and is_first:
            known = zip(output.prompt_token_ids, self._generation.has_id, strict=True)
            prompt_ids = [token if has_id else None for token, has_id in known]
            text = (self._decode(prompt_ids) if output.prompt is None else output.prompt) + text
            ids, scores = prompt_ids + ids, (output.prompt_logprobs or [None] * len(prompt_ids)) + scores
        logprobs = self._logprobs(piece.index, ids, scores) if self._generation.requests[0].wants_logprobs else None
        choice = {"text": text, "logprobs": logprobs} | self._shared_fields(piece)
        return {"choices": [choice | self._prompt_fields(output, is_first)]}

    def _logprobs(self, sample: int, ids: list[int | None], scores: list[dict[int, Logprob] | None]) -> dict[str, Any]:
        tokens = ["" if token is None else self._name(token) for token in ids]
        *offsets, self._text_offsets[sample] = accumulate(map(len, tokens), initial=self._text_offsets[sample])
        return {
            "tokens": tokens,
            "token_logprobs": [
                finite(found[token]) if found and token is not None else None
                for token, found in zip(ids, scores, strict=True)
            ],
            "top_logprobs": [found and self._by_name(found) for found in scores],
            "text_offset": offsets,
        }

    def _by_name(self, found: dict[int, Logprob]) -> dict[str, float]:
        named: dict[str, float] = {}
        # Parts of characters all read U+FFFD; the chosen token's value wins.
        for token, logprob in found.items():
            named.setdefault(self._name(token), finite(logprob))
        return named

    def _decode(self, ids: list[int | None]) -> str:
        known = [token for token in ids if token is not None]
        return self._tokenizer.backend.decode(known, skip_special_tokens=False) if self._tokenizer else ""
