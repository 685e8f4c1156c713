"""Runs `LLM.encode_prefix`, which reads prompts' keys and values out of the cache."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from intarsia.serving.engine.features.kv_prefixes import WantedPrefix
from intarsia.serving.engine.request.request import Request
from intarsia.serving.entrypoints.arguments import as_prompts, count_of, generations_of
from intarsia.serving.entrypoints.collecting import Keeper, collect, in_order, progress_bar
from intarsia.serving.entrypoints.output_stream import OutputStream
from intarsia.serving.inputs.prompt.kv_prefixes import check_model_takes_prefix
from intarsia.serving.output_processor.generation import Generation
from intarsia.serving.service import Service
from intarsia.serving.types.errors import InputError
from intarsia.serving.types.outputs import RequestOutput
from intarsia.serving.types.sampling_params import SamplingParams


def encode_prefix(
    service: Service, keeper: Keeper, given: Any, use_tqdm: Any, lora_request: Any, tokenization_kwargs: Any
) -> list[dict[str, Any]]:
    check_model_takes_prefix(service.limits, "encode_prefix")
    wanted: dict[int, WantedPrefix] = {}

    def with_readout(generations: Iterator[Generation]) -> Iterator[Generation]:
        for generation in generations:
            wanted[generation.index] = _start_collecting(generation.requests[0], generation.index)
            yield generation

    def as_part(output: RequestOutput) -> dict[str, Any]:
        [sample] = output.outputs
        if sample.finish_reason not in ("stop", "length"):
            raise InputError(f"Prompt {output.index}: {sample.stop_reason or 'It was aborted.'}", "prompt")
        content = np.concatenate(wanted[output.index].pieces)
        wanted[output.index].pieces.clear()
        # safetensors would save a strided view's memory as it lies, and so scramble it.
        keys, values = np.ascontiguousarray(content.transpose(1, 2, 3, 0, 4), np.float32)
        return {"type": "kv_prefix", "keys": keys, "values": values}

    with keeper.keeping() as finished:
        prompts = as_prompts(given)
        params = SamplingParams(max_tokens=1, temperature=0, seed=0, detokenize=False)
        generations = generations_of(service, prompts, params, lora_request, tokenization_kwargs, None, final_only=True)
        bar = progress_bar(use_tqdm, "Encoding", count_of(prompts, given))
        collect(OutputStream(service, with_readout(generations)), as_part, finished, bar)
        return in_order(finished)


def _start_collecting(request: Request, index: int) -> WantedPrefix:
    prompt = request.prompt
    if prompt.rotary_offset_at(len(prompt)):
        raise InputError(
            f"Prompt {index} has images or position_ids that move its last position, but what follows a kv_prefix "
            "of T positions always starts at T.",
            "prompt",
        )
    wanted = request.features[WantedPrefix] = WantedPrefix()
    if prompt.kv_prefix:
        wanted.add(0, prompt.kv_prefix.content)
    return wanted
