"""Writes a generation's outputs as the choices of an OpenAI completion, whole or piece by piece."""

from itertools import accumulate
from typing import Any

from intarsia.server.protocol import CompletionRequest
from intarsia.serving.generation import Generation
from intarsia.serving.outputs import CompletionOutput, Logprob, RequestOutput
from intarsia.serving.tokenizer import Tokenizer

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity


class ChoiceWriter:
    def __init__(
        self, body: CompletionRequest, generation: Generation, position: int, tokenizer: Tokenizer | None
    ) -> None:
        self._body, self._generation, self._tokenizer = body, generation, tokenizer
        self._first_index = position * body.n
        self._text_offsets: dict[int, int] = {}  # by sample, from its first piece on
        self.generated = [0] * body.n

    def has_begun(self, sample: int) -> bool:
        return sample in self._text_offsets

    def write(self, output: RequestOutput, piece: CompletionOutput) -> dict[str, Any]:
        body, is_first = self._body, not self.has_begun(piece.index)
        self._text_offsets.setdefault(piece.index, 0)
        if body.echoes_only:
            piece = CompletionOutput(piece.index, "", [], None, [], "length")
        self.generated[piece.index] += len(piece.token_ids)

        text = piece.text
        ids: list[int | None] = list(piece.token_ids)
        scores: list[dict[int, Logprob] | None] = list(piece.logprobs or ())
        if body.echo and is_first:
            known = zip(output.prompt_token_ids, self._generation.has_id, strict=True)
            prompt_ids = [token if has_id else None for token, has_id in known]
            text = (self._decode(prompt_ids) if output.prompt is None else output.prompt) + text
            ids, scores = prompt_ids + ids, (output.prompt_logprobs or [None] * len(prompt_ids)) + scores
        return {
            "index": self._first_index + piece.index,
            "text": text,
            "logprobs": self._logprobs(piece.index, ids, scores)
            if self._generation.requests[0].wants_logprobs
            else None,
            "finish_reason": piece.finish_reason,
            "stop_reason": piece.stop_reason,
            "token_ids": piece.token_ids if body.return_token_ids else None,
            "prompt_token_ids": output.prompt_token_ids if body.return_token_ids and is_first else None,
            "prompt_logprobs": _as_json(output.prompt_logprobs) if is_first else None,
        }

    def _logprobs(self, sample: int, ids: list[int | None], scores: list[dict[int, Logprob] | None]) -> dict[str, Any]:
        tokens = ["" if token is None else self._name(token) for token in ids]
        *offsets, self._text_offsets[sample] = accumulate(map(len, tokens), initial=self._text_offsets[sample])
        return {
            "tokens": tokens,
            "token_logprobs": [
                _finite(found[token]) if found and token is not None else None
                for token, found in zip(ids, scores, strict=True)
            ],
            "top_logprobs": [found and self._by_name(found) for found in scores],
            "text_offset": offsets,
        }

    def _by_name(self, found: dict[int, Logprob]) -> dict[str, float]:
        named: dict[str, float] = {}
        for (
            token,
            logprob,
        ) in found.items():  # parts of characters all read U+FFFD; the chosen token's value wins
            named.setdefault(self._name(token), _finite(logprob))
        return named

    def _name(self, token: int) -> str:
        if self._tokenizer is None or self._body.return_tokens_as_token_ids:
            return f"token_id:{token}"
        return self._tokenizer.token_text(token)

    def _decode(self, ids: list[int | None]) -> str:
        known = [token for token in ids if token is not None]
        return self._tokenizer.backend.decode(known, skip_special_tokens=False) if self._tokenizer else ""


def _finite(logprob: Logprob) -> float:
    return max(logprob.logprob, _LOWEST_LOGPROB)


def _as_json(scores: list[dict[int, Logprob] | None] | None) -> list[dict[str, Any] | None] | None:
    def entry(logprob: Logprob) -> dict[str, Any]:
        return {"logprob": _finite(logprob), "rank": logprob.rank, "decoded_token": logprob.decoded_token}

    if scores is None:
        return None
    return [{str(token): entry(logprob) for token, logprob in found.items()} if found else None for found in scores]
