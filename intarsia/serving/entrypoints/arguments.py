"""Turns the arguments of `LLM.generate` and `LLM.stream` into generations.

A caller may give one prompt or many, and one `SamplingParams` or `LoRARequest` for all prompts or one for each.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from operator import length_hint
from typing import Any

import numpy as np

from intarsia.serving.entrypoints.output_stream import check_all_first
from intarsia.serving.entrypoints.preparing import Preparation, prepare_all
from intarsia.serving.entrypoints.snapshot import snapshot
from intarsia.serving.inputs.processor import naming
from intarsia.serving.inputs.prompt.tokenization import Tokenization
from intarsia.serving.inputs.tensors.conversion import is_array_of_numbers, is_array_of_rows, to_array
from intarsia.serving.output_processor.generation import Generation
from intarsia.serving.service import Service
from intarsia.serving.types.errors import InputError
from intarsia.serving.types.lora_request import LoRARequest
from intarsia.serving.types.sampling_params import RequestOutputKind, SamplingParams

# A list is checked to its end before any work starts. An iterator is read as the engine needs it.
Prompts = list[Any] | Iterator[Any]
# A prompt's settings are its sampling parameters, its LoRARequest and its priority.
_Settings = tuple[SamplingParams, Any, Any]


def as_prompts(given: Any) -> Prompts:
    """Returns a list for a single prompt, a list, a tuple or an array, and an iterator for any other iterable."""
    if is_array_of_rows(given):
        given = {"prompt_embeds": given}
    if isinstance(given, Mapping):
        return _split_batch(given)
    if isinstance(given, str) or is_array_of_numbers(given) or not isinstance(given, Iterable):
        return [given]

    rest = iter(given)
    head = list(itertools.islice(rest, 1))
    items = itertools.chain(head, rest)
    if head and isinstance(head[0], Integral):
        token_ids = list(items)  # The ids are one prompt, and not many.
        return [token_ids]
    if isinstance(given, list | tuple | np.ndarray):
        prompts = list(items)
        _check_not_parts(prompts)
        return prompts
    return items


def count_of(prompts: Prompts, given: Any) -> int | None:
    """Counts the prompts for a progress bar, or returns None if the caller's iterable does not say."""
    if isinstance(prompts, list):
        return len(prompts)
    if isinstance(given, Iterator) and (left := length_hint(given)):
        return left + 1  # `as_prompts` has taken the first.
    return length_hint(given) or None


def _split_batch(prompt: Mapping[str, Any]) -> list[Any]:
    """Makes a prompt of each (T, hidden) in a batch of rows, unless other keys would have to be split too."""
    rows: Any = prompt.get("prompt_embeds")
    is_batch = is_array_of_rows(rows) and rows.ndim == 3 and len(rows) > 1
    if not is_batch or not prompt.keys() <= {"prompt_embeds", "cache_salt"}:
        return [prompt]
    return [{**prompt, "prompt_embeds": one} for one in to_array(rows, "prompt_embeds")]


def _check_not_parts(prompts: list[Any]) -> None:
    """Refuses bare rows beside other prompts, since the list is more likely meant as the parts of one."""
    if any(map(is_array_of_rows, prompts)) and not all(map(is_array_of_rows, prompts)):
        raise InputError(
            "The list mixes bare rows with other prompts. To join them into one prompt, give {'prompt_parts': [...]}. "
            "To run each by itself, give the rows as {'prompt_embeds': rows}.",
            "prompt",
        )


def generations_of(
    service: Service,
    prompts: Prompts,
    sampling_params: Any,
    lora_request: Any,
    tokenization_kwargs: Any,
    mm_processor_kwargs: Mapping[str, Any] | None,
    final_only: bool,
    priority: Sequence[int] | int | None = None,
) -> Iterator[Generation]:
    """Returns a generation for each prompt, with its `index` set. `final_only` overrides every `output_kind`."""
    if priority is None or (isinstance(priority, list | tuple) and not any(priority)):
        priority = 0
    if isinstance(prompts, list):
        _check_count("sampling_params", sampling_params, len(prompts))
        _check_count("lora_request", lora_request, len(prompts))
        _check_count("priority", priority, len(prompts))
    all_settings = _settings_per_prompt(sampling_params, _reloaded_once(service, lora_request), priority, final_only)
    tokenization = Tokenization.of(tokenization_kwargs)
    is_single = isinstance(prompts, list) and len(prompts) == 1

    def prepare(index: int, prompt: Any, settings: _Settings | None) -> Generation:
        if settings is None:
            message = "sampling_params, lora_request and priority must each be one, or one for each prompt."
            raise InputError(message, "sampling_params")
        params, lora, own_priority = settings
        index_in_errors = None if is_single else index
        with naming(index_in_errors):
            prompt = _with_processor_kwargs(prompt, mm_processor_kwargs)
            [generation] = service.prepare([prompt], params, tokenization, lora=lora, priority=own_priority)
        generation.index = index
        return generation

    def preparations() -> Iterator[Preparation]:
        # For an encoder that batches, several prompts are taken before any is read. An iterator may refill one buffer.
        must_copy = not isinstance(prompts, list) and service.multimodal.largest_host_batch > 1
        for index, prompt in enumerate(prompts):
            if must_copy:
                prompt = snapshot(prompt)
            settings = next(all_settings, None)  # This is None if they have run out before the prompts.
            yield partial(prepare, index, prompt, settings)

    if isinstance(prompts, list):
        return check_all_first(service, list(preparations()))
    return prepare_all(service, preparations())


def params_for_each(sampling_params: Any, count: int) -> list[SamplingParams]:
    """Returns a checked copy of the parameters for each of this many prompts, which get only final outputs."""
    if not isinstance(sampling_params, Iterable):
        return [_checked_copy(sampling_params, final_only=True)] * count
    given = list(sampling_params)
    _check_count("sampling_params", given, count)
    return [_checked_copy(params, final_only=True) for params in given]


def _check_count(name: str, given: Any, prompt_count: int) -> None:
    if isinstance(given, list | tuple) and len(given) != prompt_count:
        raise InputError(f"{name} must be one for all prompts, or a list of {prompt_count}.", name)


def _reloaded_once(service: Service, lora_request: Any) -> Iterator[Any]:
    """Yields each prompt's adapter. One that has `load_inplace` is read again for its first prompt only."""
    reloaded: set[LoRARequest] = set()
    for lora in _for_each_prompt(lora_request):
        if isinstance(lora, LoRARequest) and lora.load_inplace:
            if lora not in reloaded:
                service.adapters.find(lora)
                reloaded.add(lora)
            lora = replace(lora, load_inplace=False)
        yield lora


def _settings_per_prompt(
    sampling_params: Any, loras: Iterator[Any], priority: Any, final_only: bool
) -> Iterator[_Settings]:
    all_params: Iterator[SamplingParams]
    if isinstance(sampling_params, Iterable):
        all_params = (_checked_copy(params, final_only) for params in sampling_params)
    else:
        all_params = itertools.repeat(_checked_copy(sampling_params, final_only))
    return zip(all_params, loras, _for_each_prompt(priority), strict=False)


def _for_each_prompt(given: Any) -> Iterable[Any]:
    """Repeats a single value for all prompts. An iterable has one for each already."""
    if isinstance(given, Iterable):
        return given
    return itertools.repeat(given)


def _checked_copy(params: Any, final_only: bool) -> SamplingParams:
    if not isinstance(params, SamplingParams):
        raise InputError("sampling_params must be one SamplingParams, or one for each prompt.", "sampling_params")
    output_kind = RequestOutputKind.FINAL_ONLY if final_only else params.output_kind
    # Copying runs the checks again, which catches fields that were set after construction.
    return replace(params, output_kind=output_kind, steering=snapshot(params.steering), hooks=snapshot(params.hooks))


def _with_processor_kwargs(prompt: Any, of_call: Mapping[str, Any] | None) -> Any:
    """Adds the call's `mm_processor_kwargs` to a dict prompt. Where both set an option, the prompt's wins."""
    if not of_call or not isinstance(prompt, Mapping):
        return prompt
    of_prompt = prompt.get("mm_processor_kwargs") or {}
    return {**prompt, "mm_processor_kwargs": {**of_call, **of_prompt}}
