"""Runs `LLM.beam_search`, and defines what it returns, with vLLM's names."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from intarsia.serving.entrypoints.arguments import as_prompts, count_of, generations_of
from intarsia.serving.entrypoints.collecting import Keeper, collect, in_order, progress_bar
from intarsia.serving.entrypoints.output_stream import OutputStream
from intarsia.serving.output_processor.generation import Generation
from intarsia.serving.service import Service
from intarsia.serving.types.beam_params import BeamSampling, BeamSearchParams
from intarsia.serving.types.display import Count, Tabular, brief_repr
from intarsia.serving.types.errors import InputError
from intarsia.serving.types.outputs import CompletionOutput, Logprob, RequestOutput


@dataclass
class BeamSearchSequence:
    """Holds one of the sequences that a search has found.

    Attributes:
        tokens: The prompt's ids, with 0 for a row that has none, and then the generated ones.
        logprobs: For each generated token, its `Logprob` and those of the likeliest tokens there.
        cum_logprob: The sum of the generated tokens' logprobs, with that of the token that ended it.
        text: The text of `tokens`, which includes the prompt's. Empty without a tokenizer.
        finish_reason: "stop", "length" or "abort".
        stop_reason: The id of the end-of-text token that ended it, if any did.
    """

    tokens: list[int]
    logprobs: list[dict[int, Logprob]]
    cum_logprob: float
    text: str
    finish_reason: str | None
    stop_reason: int | None

    def __repr__(self) -> str:
        return brief_repr(self, logprobs=Count.of(self.logprobs, "tokens"))


@dataclass
class BeamSearchOutput(Tabular):
    """Holds what a search has found for one prompt.

    Attributes:
        sequences: The best first. There are `beam_width`, unless fewer are possible.
        index: The prompt's place among the prompts of its call, from 0.
    """

    sequences: list[BeamSearchSequence]
    index: int = 0

    _COLUMNS = ("", "Sequence", "Logprob", "Ended")

    def __repr__(self) -> str:
        return brief_repr(self)

    def _records(self) -> list[tuple[str, ...]]:
        return [
            (str(self.index), one.text or str(one.tokens), f"{one.cum_logprob:.3f}", one.finish_reason or "")
            for one in self.sequences
        ]


def search(
    service: Service, keeper: Keeper, given: Any, params: BeamSearchParams, lora_request: Any, use_tqdm: Any
) -> list[BeamSearchOutput]:
    with keeper.keeping() as finished:
        prompts = as_prompts(given)
        total = count_of(prompts, given)
        sampling = BeamSampling.of(params)
        generations = generations_of(service, prompts, sampling, lora_request, None, None, final_only=True)
        stream = OutputStream(service, generations)
        collect(stream, partial(_result_of, service, stream), finished, progress_bar(use_tqdm, "Searching", total))
        return in_order(finished)


def _result_of(service: Service, stream: OutputStream, output: RequestOutput) -> BeamSearchOutput:
    if output.outputs[0].finish_reason == "error":
        raise InputError(f"Prompt {output.index}: {output.outputs[0].stop_reason}")
    generation = stream.generation_of(output)
    return BeamSearchOutput([_sequence(service, generation, one) for one in output.outputs], output.index)


def _sequence(service: Service, generation: Generation, sample: CompletionOutput) -> BeamSearchSequence:
    params = generation.params
    generated = sample.token_ids
    stop_token = generated[-1] if sample.finish_reason == "stop" else None
    if stop_token is not None and not params.include_stop_str_in_output:
        generated = generated[:-1]
    text = ""
    if service.tokenizer:
        given = [token for token, has_id in zip(generation.prompt_ids, generation.has_id, strict=True) if has_id]
        text = service.tokenizer.backend.decode(given + generated, params.skip_special_tokens)
    tokens = generation.prompt_ids + generated
    logprob = sample.cumulative_logprob or 0.0
    return BeamSearchSequence(tokens, sample.logprobs or [], logprob, text, sample.finish_reason, stop_token)
