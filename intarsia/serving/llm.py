"""Generation from Python."""

import logging
import queue
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, replace
from numbers import Integral
from typing import Any

from tqdm.auto import tqdm

from intarsia.serving.config import EngineConfig
from intarsia.serving.errors import InputError
from intarsia.serving.generation import Generation
from intarsia.serving.inputs import Tokenization
from intarsia.serving.outputs import RequestOutput
from intarsia.serving.sampling_params import RequestOutputKind, SamplingParams
from intarsia.serving.service import ModelConfig, Service

logger = logging.getLogger(__name__)


class LLM:
    """A model that generates from text, token ids and embedding rows.

    `model` is a folder or a name on the hub. The keyword arguments are those of vLLM's `LLM`, and are listed in
    docs/options.md. Everything is compiled before the constructor returns.
    """

    def __init__(self, model: Any, **engine_args: Any) -> None:
        self._service = Service(EngineConfig.from_arguments(model=model, **engine_args))

    @property
    def model_config(self) -> ModelConfig:
        return self._service.model_config

    def generate(
        self,
        prompts: Any,
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: Any = True,
        lora_request: None = None,
        priority: Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: None = None,
    ) -> list[RequestOutput]:
        """One output per prompt, in order. Every prompt is checked before any work starts.

        A prompt is text, a list of ids, or a dict: `{"prompt_embeds": rows}` with rows of shape (T, hidden), or
        `{"prompt_parts": ["text", rows, [1, 2, 3]]}`. docs/prompts.md has the rest.
        """
        lacking = {
            "lora_request": lora_request,
            "priority": any(priority or ()),
            "mm_processor_kwargs": mm_processor_kwargs,
        }
        for name, value in lacking.items():
            if value:
                raise InputError(f"{name} is not supported.", name)
        generations = self._prepare(_as_list(prompts), sampling_params, _tokenization(tokenization_kwargs or {}))
        make_bar = use_tqdm if callable(use_tqdm) else tqdm
        with make_bar(total=len(generations), desc="Generating", unit=" prompts", disable=not use_tqdm) as bar:
            return self._run(generations, bar)

    def get_tokenizer(self) -> Any:
        if self._service.tokenizer is None:
            raise ValueError("No tokenizer is loaded.")
        return self._service.tokenizer.for_users

    def get_default_sampling_params(self) -> SamplingParams:
        """What `generate` uses when given none: the model's generation config, and any overrides."""
        return SamplingParams(**self._service.defaults.sampling)

    def reset_prefix_cache(self) -> bool:
        self._service.thread.reset_prefix_cache()
        return True

    def _prepare(self, prompts: list[Any], given: Any, how: Tokenization) -> list[Generation]:
        given = self.get_default_sampling_params() if given is None else given
        each = list(given) if isinstance(given, list | tuple) else [given] * len(prompts)
        if len(each) != len(prompts) or not all(isinstance(params, SamplingParams) for params in each):
            raise InputError(
                f"sampling_params must be one SamplingParams, or a list of {len(prompts)}.", "sampling_params"
            )
        # Copied once each, which also checks fields that were set after construction.
        distinct = {id(params): params for params in each}
        copies = {key: replace(params, output_kind=RequestOutputKind.FINAL_ONLY) for key, params in distinct.items()}
        return self._service.prepare(prompts, [copies[id(params)] for params in each], how)

    def _run(self, generations: list[Generation], bar: Any) -> list[RequestOutput]:
        ready: queue.SimpleQueue[int] = queue.SimpleQueue()
        outputs: dict[int, RequestOutput] = {}
        try:
            self._service.submit(generations, ready.put)
            while len(outputs) < len(generations):
                index = ready.get()
                self._service.thread.check()
                if output := generations[index].poll():
                    outputs[index] = output
                    bar.update()
                    for choice in output.outputs:
                        if choice.finish_reason == "error":
                            logger.warning("Prompt %d: %s", index, choice.stop_reason)
        finally:
            for generation in generations:
                generation.abort()
        return [outputs[index] for index in range(len(generations))]


def _as_list(prompts: Any) -> list[Any]:
    if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    many = list(prompts)
    return [many] if many and isinstance(many[0], Integral) else many


def _tokenization(given: Mapping[str, Any]) -> Tokenization:
    if unknown := given.keys() - {field.name for field in fields(Tokenization)}:
        raise InputError(f"The tokenization_kwargs {sorted(unknown)} are not supported.", "tokenization_kwargs")
    return Tokenization(**given)
