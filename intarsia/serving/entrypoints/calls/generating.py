"""Runs `LLM.generate` and `LLM.stream`."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from intarsia.serving.entrypoints.arguments import Prompts, as_prompts, count_of, generations_of
from intarsia.serving.entrypoints.collecting import Keeper, collect, in_order, progress_bar
from intarsia.serving.entrypoints.output_stream import OutputStream
from intarsia.serving.output_processor.generation import Generation
from intarsia.serving.service import Service
from intarsia.serving.types.outputs import RequestOutput

logger = logging.getLogger(__name__)


def generate(service: Service, keeper: Keeper, given: Any, use_tqdm: Any, **options: Any) -> list[RequestOutput]:
    """Returns each prompt's last output. The options are those of `open_stream`."""
    with keeper.keeping() as finished:
        prompts = as_prompts(given)
        total = count_of(prompts, given)
        stream = open_stream(service, prompts, final_only=True, **options)
        collect(stream, _with_failures_logged, finished, progress_bar(use_tqdm, "Generating", total))
        return in_order(finished)


def outputs_of(service: Service, keeper: Keeper, generations: list[Generation], use_tqdm: Any) -> list[RequestOutput]:
    """Runs generations that have been prepared, and returns each one's last output."""
    with keeper.keeping() as finished:
        bar = progress_bar(use_tqdm, "Generating", len(generations))
        collect(OutputStream(service, iter(generations)), _with_failures_logged, finished, bar)
        return in_order(finished)


def open_stream(
    service: Service,
    prompts: Prompts,
    sampling_params: Any,
    lora_request: Any,
    tokenization_kwargs: Mapping[str, Any] | None,
    mm_processor_kwargs: Mapping[str, Any] | None,
    final_only: bool = False,
    priority: Sequence[int] | None = None,
) -> OutputStream:
    if sampling_params is None:
        sampling_params = service.default_params()
    generations = generations_of(
        service, prompts, sampling_params, lora_request, tokenization_kwargs, mm_processor_kwargs, final_only, priority
    )
    return OutputStream(service, generations)


def _with_failures_logged(output: RequestOutput) -> RequestOutput:
    for sample in output.outputs:
        if sample.finish_reason == "error":
            logger.warning("Prompt %d: %s", output.index, sample.stop_reason)
    return output
