"""Makes requests of what a user sent. All the checking, decoding and hashing is here, off the engine's thread."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from intarsia.serving.config import EngineConfig
from intarsia.serving.engine.adapter_slots import Adapter
from intarsia.serving.engine.constraints import LogitConstraints
from intarsia.serving.engine.hidden_states import HiddenStateCollector
from intarsia.serving.engine.limits import Limits
from intarsia.serving.engine.page_keys import PageKeys
from intarsia.serving.engine.prompt import Prompt
from intarsia.serving.engine.request import Request
from intarsia.serving.engine.speculation.ngram import make_proposer
from intarsia.serving.errors import InputError
from intarsia.serving.intake.forms import Tokenization
from intarsia.serving.intake.generation_defaults import GenerationDefaults
from intarsia.serving.intake.grammar import GrammarCompiler
from intarsia.serving.intake.reader import PromptReader
from intarsia.serving.reasoning import Thinking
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
        thinking: Thinking | None,
    ) -> None:
        self._limits, self.reader, self._tokenizer, self._defaults = limits, reader, tokenizer, defaults
        self._grammars = (
            GrammarCompiler(tokenizer, limits.vocab_size, list(defaults.eos_ids), thinking) if tokenizer else None
        )
        self._caches_prefixes = options.enable_prefix_caching
        self._seeds = random.Random(options.seed)
        self._last: tuple[SamplingParams, LogitConstraints, list[Any]] | None = None

    def requests(
        self,
        prompts: Sequence[Any],
        params: SamplingParams,
        how: Tokenization,
        admit: Callable[[int, int], None],
        adapter: Adapter | None,
    ) -> list[list[Request]]:
        """The `n` requests of each prompt. `admit` sees all rows' bytes, and all positions, before any is copied."""
        # Callers pass a copy of their own, often the same one for prompt after prompt.
        if not (last := self._last) or last[0] is not params:
            last = self._last = params, self._rules(params), self._matchers(params)
        drafts, size, positions = [], 0, 0
        for index, prompt in enumerate(prompts):
            with naming(index if len(prompts) > 1 else None):
                drafts.append(draft := self.reader.read(prompt, how, params.latent_steps))
            states = params.n * HiddenStateCollector.max_positions(
                params, len(draft), self._max_tokens(params, len(draft))
            )
            admit(
                size := size + draft.row_bytes + 4 * states * self._limits.hidden_size,
                positions := positions + len(draft),
            )
            del draft
        drafts.reverse()  # popped, so that a payload goes as soon as its rows are copied
        requests = []
        for index in range(len(prompts)):
            with naming(index if len(prompts) > 1 else None):
                requests.append(self._samples(drafts.pop().build(), *last, adapter))
        return requests

    def _max_tokens(self, params: SamplingParams, prompt_length: int) -> int:
        caps = params.max_tokens, self._defaults.max_tokens_cap, self._limits.max_model_len - prompt_length
        return min(filter(None, caps))

    def _tap(self, layer: int | None) -> int | None:
        """As an index into transformers' `hidden_states`, whose last is the final one."""
        if layer is not None and not -self._limits.layers - 1 <= layer <= self._limits.layers:
            raise InputError(
                f"hidden_states_layer is {layer}; expected 0 to {self._limits.layers}.", "hidden_states_layer"
            )
        return None if layer in (None, -1, self._limits.layers) else (layer or 0) % (self._limits.layers + 1)

    def _matchers(self, params: SamplingParams) -> list[Any]:
        if self._grammars and params.structured_outputs:
            return self._grammars.compile(params.structured_outputs)
        return []

    def _samples(
        self,
        prompt: Prompt,
        params: SamplingParams,
        rules: LogitConstraints,
        matchers: list[Any],
        adapter: Adapter | None,
    ) -> list[Request]:
        keys = (
            PageKeys.of(prompt, self._limits.page_size, adapter.key if adapter else b"")
            if self._caches_prefixes
            else None
        )
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        # The first sample scores the prompt for all of them.
        unscored = params if params.prompt_logprobs is None or params.n == 1 else replace(params, prompt_logprobs=None)
        return [
            Request(
                prompt,
                unscored if index else params,
                rules,
                self._max_tokens(params, len(prompt)),
                seed + index,
                keys and keys.copy(),
                self._grammars.start(matchers, rules, prompt.ids) if self._grammars and matchers else None,
                adapter,
                self._tap(params.hidden_states_layer),
                proposer=make_proposer(self._limits.speculation, prompt, params, rules),
            )
            for index in range(params.n)
        ]

    def _rules(self, params: SamplingParams) -> LogitConstraints:
        """Checks what `SamplingParams` cannot without knowing the model."""
        limits, tokenizer = self._limits, self._tokenizer
        for name in ("logprobs", "prompt_logprobs"):
            count = getattr(params, name) or 0
            listed = name == "logprobs" and params.logprob_token_ids is not None
            if not listed and (limits.vocab_size if count == -1 else count) > limits.max_logprobs:
                raise InputError(f"{name} is {count}, which is beyond max_logprobs ({limits.max_logprobs}).", name)
        for name in ("stop", "bad_words", "structured_outputs"):
            if getattr(params, name) and tokenizer is None:
                raise InputError(f"{name} needs a tokenizer, and none is loaded.", name)
        # Each word as it is spelled at the start of a text and after a space.
        spellings = {space + (word.lstrip() or word) for word in params.bad_words or () for space in ("", " ")}
        words = [tokenizer.encode(spelling, False, "bad_words") for spelling in spellings if tokenizer]
        return LogitConstraints(params, limits.vocab_size, self._defaults.eos_ids, list(filter(None, words)))


@contextmanager
def naming(index: int | None) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(str(error) if index is None else f"Prompt {index}: {error}", error.param) from None
