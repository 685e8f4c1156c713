"""What the two routes share in writing a generation's outputs as choices, whole or piece by piece."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Generic, TypeVar

from intarsia.server.protocol import EngineRequest, GenerationRequest
from intarsia.server.settings import Settings
from intarsia.serving.generation import Generation
from intarsia.serving.intake.tensors import to_npy_text
from intarsia.serving.outputs import CompletionOutput, Logprob, RequestOutput
from intarsia.serving.service import Service

Body = TypeVar("Body", bound=EngineRequest)
Generating = TypeVar("Generating", bound=GenerationRequest)
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity


class Writer(ABC, Generic[Body]):
    body_type: type[Body]
    id_prefix: ClassVar[str]
    # The response's `object`, whole and streamed.
    objects: ClassVar[tuple[str, str]]
    items: ClassVar[str] = "choices"

    def __init__(self, body: Body, generation: Generation, position: int, service: Service, settings: Settings) -> None:
        self._body, self._generation, self._settings = body, generation, settings
        self._tokenizer, self._thinking = service.tokenizer, service.thinking
        self._position = position
        self.begun: set[int] = set()
        self.generated = [0] * generation.params.n

    def opening(self, output: RequestOutput, piece: CompletionOutput) -> dict[str, Any] | None:
        """The fields of an event that goes before the choice's first piece."""
        return None

    @abstractmethod
    def write(self, output: RequestOutput, piece: CompletionOutput) -> dict[str, Any]:
        """The fields of a response that has this one choice."""


class ChoiceWriter(Writer[Generating]):
    def _shared_fields(self, piece: CompletionOutput) -> dict[str, Any]:
        self.begun.add(piece.index)
        self.generated[piece.index] += len(piece.token_ids)
        states: dict[str, Any] = (
            {} if piece.hidden_states is None else {"hidden_states": to_npy_text(piece.hidden_states)}
        )
        return states | {
            "index": self._position * self._body.n + piece.index,
            "finish_reason": piece.finish_reason,
            "stop_reason": piece.stop_reason,
            "token_ids": piece.token_ids if self._body.return_token_ids else None,
        }

    def _prompt_fields(self, output: RequestOutput, is_first: bool) -> dict[str, Any]:
        def entry(logprob: Logprob) -> dict[str, Any]:
            return {"logprob": finite(logprob), "rank": logprob.rank, "decoded_token": logprob.decoded_token}

        scores = output.prompt_logprobs if is_first else None
        return {
            "prompt_token_ids": output.prompt_token_ids if self._body.return_token_ids and is_first else None,
            "prompt_logprobs": scores
            and [found and {str(token): entry(logprob) for token, logprob in found.items()} for found in scores],
        }

    def _name(self, token: int) -> str:
        if self._tokenizer is None or self._body.return_tokens_as_token_ids:
            return f"token_id:{token}"
        return self._tokenizer.token_text(token)


def finite(logprob: Logprob) -> float:
    return max(logprob.logprob, _LOWEST_LOGPROB)
