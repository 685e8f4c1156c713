"""The choices of POST /v1/completions."""

from functools import cached_property
from typing import Any

from intarsia.server import offsets
from intarsia.server.completion_request import CompletionRequest
from intarsia.server.writers import ChoiceWriter, finite
from intarsia.serving.outputs import CompletionOutput, Logprob, RequestOutput


class CompletionWriter(ChoiceWriter[CompletionRequest]):
    body_type, id_prefix, objects = CompletionRequest, "cmpl", ("text_completion", "text_completion")

    def write(self, output: RequestOutput, piece: CompletionOutput) -> dict[str, Any]:
        is_first = piece.index not in self.begun
        echoes = self._body.echo and is_first
        if self._body.echoes_only:
            piece = CompletionOutput(piece.index, "", [], None, [], "length")
        text = self._echo + piece.text if echoes else piece.text
        logprobs = self._logprobs(output, piece, echoes) if self._generation.requests[0].wants_logprobs else None
        choice = {"text": text, "logprobs": logprobs} | self._shared_fields(piece)
        return {"choices": [choice | self._prompt_fields(output, is_first)]}

    @cached_property
    def _prompt_ids(self) -> list[int | None]:
        """None at a row that came without an id."""
        known = zip(self._generation.prompt_ids, self._generation.has_id, strict=True)
        return [token if has_id else None for token, has_id in known]

    @property
    def _given_text(self) -> str | None:
        """None unless the prompt came as text and was not truncated."""
        return self._generation.requests[0].prompt.text

    @cached_property
    def _echo(self) -> str:
        if self._given_text is not None:
            return self._given_text
        known = [token for token in self._prompt_ids if token is not None]
        return self._tokenizer.backend.decode(known, skip_special_tokens=False) if self._tokenizer else ""

    @cached_property
    def _echo_offsets(self) -> list[int]:
        if self._tokenizer is None:
            return [0] * len(self._prompt_ids)
        if self._given_text is None:
            return offsets.in_decoded_text(self._tokenizer, self._echo, self._prompt_ids)
        return offsets.in_given_text(self._tokenizer, self._echo, self._body.add_special_tokens is not False)

    def _logprobs(self, output: RequestOutput, piece: CompletionOutput, echoes: bool) -> dict[str, Any]:
        ids: list[int | None] = list(piece.token_ids)
        scores: list[dict[int, Logprob] | None] = list(piece.logprobs or ())
        sent = self.generated[piece.index]
        shift = len(self._echo) if self._body.echo else 0
        starts = [shift + start for start in self._generation.text_offsets(piece.index)[sent : sent + len(ids)]]
        if echoes:
            ids = self._prompt_ids + ids
            scores = (output.prompt_logprobs or [None] * len(self._prompt_ids)) + scores
            starts = self._echo_offsets + starts
        return {
            "tokens": ["" if token is None else self._name(token) for token in ids],
            "token_logprobs": [
                finite(found[token]) if found and token is not None else None
                for token, found in zip(ids, scores, strict=True)
            ],
            "top_logprobs": [found and self._by_name(found) for found in scores],
            "text_offset": starts,
        }

    def _by_name(self, found: dict[int, Logprob]) -> dict[str, float]:
        named: dict[str, float] = {}
        # Parts of characters all read U+FFFD; the chosen token's value wins.
        for token, logprob in found.items():
            named.setdefault(self._name(token), finite(logprob))
        return named
