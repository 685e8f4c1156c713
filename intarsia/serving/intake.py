"""Makes requests of what a user sent. All the checking, decoding and hashing is here, off the engine's thread."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from intarsia.serving.config import EngineConfig
from intarsia.serving.errors import InputError
from intarsia.serving.generation_defaults import GenerationDefaults
from intarsia.serving.inputs import PromptReader, Tokenization
from intarsia.serving.limits import Limits
from intarsia.serving.prompt import PageKeys, Prompt
from intarsia.serving.request import Request
from intarsia.serving.rules import TokenRules
from intarsia.serving.sampling_params import SamplingParams
from intarsia.serving.tokenizer import Tokenizer


class Intake:
    def __init__(
        self,
        options: EngineConfig,
        limits: Limits,
        reader: PromptReader,
        tokenizer: Tokenizer | None,
        defaults: GenerationDefaults,
    ) -> None:
        self._limits, self._reader, self._tokenizer, self._defaults = limits, reader, tokenizer, defaults
        self._caches_prefixes = options.enable_prefix_caching
        self._seeds = random.Random(options.seed)

    def requests(
        self, prompts: Sequence[Any], each: Sequence[SamplingParams], how: Tokenization, max_row_bytes: int | None
    ) -> list[list[Request]]:
        """The `n` requests of each prompt. Every size is checked before the first row is copied."""
        drafts, rules = [], {}
        for index, (prompt, params) in enumerate(zip(prompts, each, strict=True)):
            with _naming(index, len(prompts)):
                drafts.append(self._reader.read(prompt, how))
                if id(params) not in rules:
                    rules[id(params)] = self._rules(params)
        if max_row_bytes and (size := sum(draft.row_bytes for draft in drafts)) > max_row_bytes:
            raise InputError(
                f"prompt_embeds decodes to {size} bytes; expected at most {max_row_bytes}. Split the request.",
                "prompt_embeds",
            )
        drafts.reverse()  # popped, so that a payload goes as soon as its rows are copied
        requests = []
        for index, params in enumerate(each):
            with _naming(index, len(prompts)):
                requests.append(self._samples(drafts.pop().build(), params, rules[id(params)]))
        return requests

    def _samples(self, prompt: Prompt, params: SamplingParams, rules: TokenRules) -> list[Request]:
        caps = params.max_tokens, self._defaults.max_tokens_cap, self._limits.max_model_len - len(prompt)
        keys = PageKeys.of(prompt, self._limits.page_size) if self._caches_prefixes else None
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        # The first sample scores the prompt for all of them.
        unscored = params if params.prompt_logprobs is None or params.n == 1 else replace(params, prompt_logprobs=None)
        return [
            Request(
                prompt,
                unscored if index else params,
                rules,
                min(filter(None, caps)),
                seed + index,
                keys and keys.copy(),
            )
            for index in range(params.n)
        ]

    def _rules(self, params: SamplingParams) -> TokenRules:
        """Checks what `SamplingParams` cannot without knowing the model."""
        limits, tokenizer = self._limits, self._tokenizer
        for name in ("logprobs", "prompt_logprobs"):
            count = getattr(params, name) or 0
            listed = name == "logprobs" and params.logprob_token_ids is not None
            if not listed and (limits.vocab_size if count == -1 else count) > limits.max_logprobs:
                raise InputError(f"{name} is {count}, which is beyond max_logprobs ({limits.max_logprobs}).", name)
        for name in ("stop", "bad_words"):
            if getattr(params, name) and tokenizer is None:
                raise InputError(f"{name} needs a tokenizer, and none is loaded.", name)
        # Each word as it is spelled at the start of a text and after a space.
        spellings = {space + (word.lstrip() or word) for word in params.bad_words or () for space in ("", " ")}
        words = [tokenizer.encode(spelling, False, "bad_words") for spelling in spellings if tokenizer]
        return TokenRules(params, limits.vocab_size, self._defaults.eos_ids, list(filter(None, words)))


@contextmanager
def _naming(index: int, count: int) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"Prompt {index}: {error}" if count > 1 else str(error), error.param) from None
