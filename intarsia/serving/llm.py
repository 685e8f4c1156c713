"""Generation from Python."""

import logging
import queue
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, replace
from numbers import Integral
from typing import Any

from tqdm.auto import tqdm

from intarsia.serving.chat import Conversation
from intarsia.serving.config import EngineConfig
from intarsia.serving.errors import InputError
from intarsia.serving.generation import Generation
from intarsia.serving.images.rows import ImageRows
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
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """One output per prompt, in order. Every prompt is checked before any work starts.

        A prompt is text, a list of ids, or a dict: `{"prompt_embeds": rows}` with rows of shape (T, hidden), or
        `{"prompt_parts": ["text", rows, [1, 2, 3]]}`. docs/prompts.md has the rest.
        """
        for name, value in (("lora_request", lora_request), ("priority", any(priority or ()))):
            if value:
                raise InputError(f"{name} is not supported.", name)
        many = [_with_processor_options(prompt, mm_processor_kwargs) for prompt in _as_list(prompts)]
        generations = self._prepare(many, sampling_params, _tokenization(tokenization_kwargs or {}))
        make_bar = use_tqdm if callable(use_tqdm) else tqdm
        with make_bar(total=len(generations), desc="Generating", unit=" prompts", disable=not use_tqdm) as bar:
            return self._run(generations, bar)

    def chat(
        self,
        messages: Sequence[Any],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: Any = True,
        lora_request: None = None,
        priority: Sequence[int] | None = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """One output per conversation, for a list of messages or a list of such lists. docs/chat.md has the parts."""
        is_batch = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        how = chat_template, chat_template_content_format, add_generation_prompt, continue_final_message, tools
        extras = {"mm_processor_kwargs": mm_processor_kwargs}
        return self.generate(
            [Conversation(one, *how, chat_template_kwargs, extras) for one in (messages if is_batch else [messages])],
            sampling_params,
            use_tqdm=use_tqdm,
            lora_request=lora_request,
            priority=priority,
            tokenization_kwargs={"add_special_tokens": False, **(tokenization_kwargs or {})},
        )

    def encode_images(self, images: Any, *, mm_processor_kwargs: Mapping[str, Any] | None = None) -> list[ImageRows]:
        """For each picture, or for the only one: the rows that it would be in a prompt, with their layout."""
        return self._service.encode_images(images, mm_processor_kwargs or {})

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


def _with_processor_options(prompt: Any, options: Mapping[str, Any] | None) -> Any:
    """A prompt's own win."""
    if not options or not isinstance(prompt, Mapping):
        return prompt
    return {**prompt, "mm_processor_kwargs": {**options, **(prompt.get("mm_processor_kwargs") or {})}}


def _tokenization(given: Mapping[str, Any]) -> Tokenization:
    if unknown := given.keys() - {field.name for field in fields(Tokenization)}:
        raise InputError(f"The tokenization_kwargs {sorted(unknown)} are not supported.", "tokenization_kwargs")
    return Tokenization(**given)
