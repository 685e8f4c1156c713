"""Generation from Python."""

import itertools
import logging
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from numbers import Integral
from operator import attrgetter, length_hint
from typing import Any, Self

import numpy as np
from tqdm.auto import tqdm

from intarsia.serving.api.drawing import draw
from intarsia.serving.api.feeding import Feed, checked_first
from intarsia.serving.api.pooling import EmbeddingOutput, EmbeddingRequestOutput, pooled, pooling_params
from intarsia.serving.config import EngineConfig
from intarsia.serving.display import PromptStrip
from intarsia.serving.errors import InputError
from intarsia.serving.generation import Generation
from intarsia.serving.intake.adapters import LoRARequest
from intarsia.serving.intake.chat import Conversation, as_prompt
from intarsia.serving.intake.forms import Tokenization
from intarsia.serving.intake.images.rows import ImageRows
from intarsia.serving.intake.requests import naming
from intarsia.serving.outputs import Outputs, RequestOutput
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

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the device's memory, as dropping the last reference also does. Running calls raise."""
        self._service.thread.close()

    @property
    def model_config(self) -> ModelConfig:
        return self._service.model_config

    def generate(
        self,
        prompts: Any,
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: Any = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        priority: Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """One output per prompt, in order. A list is checked before any work starts; an iterator is read as it goes.

        A prompt is text, a list of ids, or a dict: `{"prompt_embeds": rows}` with rows of shape (T, hidden), or
        `{"prompt_parts": ["text", rows, [1, 2, 3]]}`. docs/prompts.md has the rest.
        """
        if any(priority or ()):
            raise InputError("priority is not supported.", "priority")
        expected, prompts = length_hint(prompts) or None, _as_many(prompts)
        expected = len(prompts) if isinstance(prompts, list) else expected
        feed = self._feed(
            prompts, sampling_params, lora_request, tokenization_kwargs, mm_processor_kwargs, final_only=True
        )
        make_bar, outputs = use_tqdm if callable(use_tqdm) else tqdm, Outputs()
        try:
            with (
                make_bar(total=expected, desc="Generating", unit=" prompts", disable=not use_tqdm) as bar,
                closing(feed.outputs()) as finished,
            ):
                for output in finished:
                    outputs.append(output)
                    bar.update()
                    for choice in output.outputs:
                        if choice.finish_reason == "error":
                            logger.warning("Prompt %d: %s", output.index, choice.stop_reason)
        except InputError as error:
            error.outputs = outputs
            raise
        finally:
            outputs.sort(key=attrgetter("index"))
        return outputs

    def stream(
        self,
        prompts: Any,
        sampling_params: SamplingParams | Iterable[SamplingParams] | None = None,
        *,
        lora_request: LoRARequest | Iterable[LoRARequest | None] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> Generator[RequestOutput, None, None]:
        """Outputs as they come, each with its prompt's `index`. Leaving the loop aborts the rest.

        The `output_kind` says what each holds: all so far, what is new, or only finished outputs.
        """
        feed = self._feed(
            _as_many(prompts), sampling_params, lora_request, tokenization_kwargs, mm_processor_kwargs, final_only=False
        )
        return feed.outputs()

    def draw(self, prompt: Any) -> PromptStrip:
        """A prompt or a list of messages as a strip, with its cached part and its chunks. Nothing is run."""
        given, how = as_prompt(prompt)
        [generation] = self._service.prepare([given], SamplingParams(seed=0), how)
        return draw(self._service, generation.requests[0])

    def chat(
        self,
        messages: Sequence[Any],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: Any = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        priority: Sequence[int] | None = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        *,
        part_separator: str | None = None,
    ) -> list[RequestOutput]:
        """One output per conversation, for a list of messages or a list of such lists. docs/chat.md has the parts.

        `part_separator` goes between a message's parts: "" joins text and rows with nothing between.
        """
        is_batch = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        conversation = partial(
            Conversation,
            chat_template=chat_template,
            chat_template_content_format=chat_template_content_format,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            tools=tools,
            chat_template_kwargs=chat_template_kwargs,
            extras={"mm_processor_kwargs": mm_processor_kwargs},
            part_separator=part_separator,
        )
        return self.generate(
            [conversation(one) for one in (messages if is_batch else [messages])],
            sampling_params,
            use_tqdm=use_tqdm,
            lora_request=lora_request,
            priority=priority,
            tokenization_kwargs=tokenization_kwargs,
        )

    def embed(
        self, prompts: Any, *, pooling: str = "last", normalize: bool = True, **options: Any
    ) -> list[EmbeddingRequestOutput]:
        """Each prompt's final hidden states, pooled: the "last" or their "mean". `options` are those of `generate`."""
        options["tokenization_kwargs"] = replace(Tokenization.of(options.get("tokenization_kwargs")), for_pooling=True)
        return [
            EmbeddingRequestOutput(
                one.request_id,
                EmbeddingOutput(pooled(one, normalize).tolist()),
                one.prompt_token_ids,
                one.num_cached_tokens,
            )
            for one in self.generate(prompts, pooling_params(pooling), **options)
        ]

    def embed_tokens(self, text_or_ids: Any, *, add_special_tokens: bool = True) -> np.ndarray:
        """The (T, hidden) rows that stand for a text or for ids, in float32."""
        return self._service.embed_tokens(text_or_ids, add_special_tokens)

    def encode_images(self, images: Any, *, mm_processor_kwargs: Mapping[str, Any] | None = None) -> list[ImageRows]:
        """For each picture, or for the only one: the rows that it would be in a prompt, with their layout."""
        return self._service.encode_images(images, mm_processor_kwargs or {})

    def get_tokenizer(self) -> Any:
        return self._service.tokenizer_for_users()

    def get_default_sampling_params(self) -> SamplingParams:
        """What `generate` uses when given none: the model's generation config, and any overrides."""
        return self._service.default_params()

    def reset_prefix_cache(self) -> bool:
        self._service.thread.reset_prefix_cache()
        return True

    def _feed(
        self, many: Iterable[Any], params: Any, lora: Any, tokenization: Any, processor_options: Any, final_only: bool
    ) -> Feed:
        def own(given: Any) -> SamplingParams:
            """A copy, which also checks fields that were set after construction."""
            if not isinstance(given, SamplingParams):
                raise InputError(
                    "sampling_params must be one SamplingParams, or one for each prompt.", "sampling_params"
                )
            return replace(given, output_kind=RequestOutputKind.FINAL_ONLY if final_only else given.output_kind)

        params = self.get_default_sampling_params() if params is None else params
        for name, given in (("sampling_params", params), ("lora_request", lora)):
            if isinstance(many, list) and isinstance(given, list | tuple) and len(given) != len(many):
                raise InputError(f"{name} must be one for all prompts, or a list of {len(many)}.", name)
        loras = lora if isinstance(lora, Iterable) else itertools.repeat(lora)
        each = map(own, params) if isinstance(params, Iterable) else itertools.repeat(own(params))
        how, is_single = Tokenization.of(tokenization), isinstance(many, list) and len(many) == 1

        def prepare(index: int, prompt: Any, options: tuple[SamplingParams, Any] | None) -> Generation:
            if options is None:
                message = "sampling_params and lora_request must each be one, or one for each prompt."
                raise InputError(message, "sampling_params")
            with naming(None if is_single else index):
                prompt = _with_processor_options(prompt, processor_options)
                [generation] = self._service.prepare([prompt], options[0], how, lora=options[1])
            generation.index = index
            return generation

        pairs = zip(each, loras, strict=False)
        steps = (partial(prepare, index, prompt, next(pairs, None)) for index, prompt in enumerate(many))
        return Feed(self._service, checked_first(list(steps)) if isinstance(many, list) else (s() for s in steps))


def _as_many(prompts: Any) -> list[Any] | Iterator[Any]:
    if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    first = list(itertools.islice(rest := iter(prompts), 1))
    if first and isinstance(first[0], Integral):
        return [[*first, *rest]]
    return [*first, *rest] if isinstance(prompts, list | tuple | np.ndarray) else itertools.chain(first, rest)


def _with_processor_options(prompt: Any, options: Mapping[str, Any] | None) -> Any:
    """A prompt's own win."""
    if not options or not isinstance(prompt, Mapping):
        return prompt
    return {**prompt, "mm_processor_kwargs": {**options, **(prompt.get("mm_processor_kwargs") or {})}}
