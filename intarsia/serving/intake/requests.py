"""Makes requests of what a user sent. All checking, decoding and hashing happens here, off the engine's thread."""

import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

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
from intarsia.serving.intake.generation_defaults import GenerationDefaults
from intarsia.serving.intake.grammar_matcher import Grammar, GrammarCompiler
from intarsia.serving.intake.plan import PromptPlan
from intarsia.serving.intake.reader import PromptReader
from intarsia.serving.intake.tokenization import Tokenization
from intarsia.serving.reasoning import Thinking
from intarsia.serving.sampling_params import SamplingParams
from intarsia.serving.tokenizer import Tokenizer

_FLOAT32_BYTES = 4


class _CompiledParams(NamedTuple):
    """What all requests with the same `SamplingParams` share."""

    params: SamplingParams
    constraints: LogitConstraints
    matchers: list[Any]  # empty without structured outputs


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
        self.reader = reader
        self._limits = limits
        self._tokenizer = tokenizer
        self._defaults = defaults
        self._grammars = None
        if tokenizer:
            self._grammars = GrammarCompiler(tokenizer, limits.vocab_size, list(defaults.eos_ids), thinking)
        self._caches_prefixes = options.enable_prefix_caching
        self.seeds = random.Random(options.seed)
        self._last_compiled: _CompiledParams | None = None

    def requests(
        self,
        prompts: Sequence[Any],
        params: SamplingParams,
        tokenization: Tokenization,
        admit: Callable[[int, int], None],
        adapter: Adapter | None,
    ) -> list[list[Request]]:
        """Makes the `n` requests of each prompt.

        After each prompt is planned, `admit` is called with the bytes of rows and the positions of all prompts so far,
        and may raise. No rows are copied until it has seen them all.
        """
        compiled = self._compile(params)
        plans = self._plan_prompts(prompts, params, tokenization, admit)
        requests = []
        for index in range(len(prompts)):
            with naming(index if len(prompts) > 1 else None):
                prompt = plans.popleft().build()  # dropping the plan frees its payload as soon as the rows are copied
                requests.append(self._make_samples(prompt, compiled, adapter))
        return requests

    def _plan_prompts(
        self,
        prompts: Sequence[Any],
        params: SamplingParams,
        tokenization: Tokenization,
        admit: Callable[[int, int], None],
    ) -> deque[PromptPlan]:
        plans: deque[PromptPlan] = deque()
        total_bytes = 0
        total_positions = 0
        for index, prompt in enumerate(prompts):
            with naming(index if len(prompts) > 1 else None):
                plan = self.reader.read(prompt, tokenization, params.latent_steps)
            total_bytes += plan.row_bytes + self._hidden_state_bytes(params, len(plan))
            total_positions += len(plan)
            admit(total_bytes, total_positions)
            plans.append(plan)
        return plans

    def _hidden_state_bytes(self, params: SamplingParams, prompt_length: int) -> int:
        max_tokens = self._max_tokens(params, prompt_length)
        positions = HiddenStateCollector.max_positions(params, prompt_length, max_tokens)
        return params.n * positions * self._limits.hidden_size * _FLOAT32_BYTES

    def _max_tokens(self, params: SamplingParams, prompt_length: int) -> int:
        room = self._limits.max_model_len - prompt_length
        caps = (params.max_tokens, self._defaults.max_tokens_cap, room)
        return min(cap for cap in caps if cap)

    def _make_samples(self, prompt: Prompt, compiled: _CompiledParams, adapter: Adapter | None) -> list[Request]:
        params = compiled.params
        self._check_vocabulary(prompt, adapter)
        page_keys = self._page_keys(prompt, adapter)
        seed = self.seeds.getrandbits(64) if params.seed is None else params.seed
        max_tokens = self._max_tokens(params, len(prompt))
        tap = self._tapped_layer(params.hidden_states_layer)
        params_of_others = params
        if params.n > 1 and params.prompt_logprobs is not None:
            params_of_others = replace(params, prompt_logprobs=None)  # the first sample scores the prompt for all
        return [
            Request(
                prompt=prompt,
                params=params if index == 0 else params_of_others,
                constraints=compiled.constraints,
                max_tokens=max_tokens,
                seed=seed + index,
                page_keys=page_keys.copy() if page_keys else None,
                grammar=self._start_grammar(prompt, compiled),
                adapter=adapter,
                tap=tap,
                proposer=make_proposer(self._limits.speculation, prompt, params, compiled.constraints),
            )
            for index in range(params.n)
        ]

    def _check_vocabulary(self, prompt: Prompt, adapter: Adapter | None) -> None:
        """The engine's vocabulary is the largest of any adapter's, and ids have been checked only against that."""
        vocab_size = adapter.vocab_size if adapter else self._limits.base_vocab_size
        if vocab_size < self._limits.vocab_size and (largest := prompt.ids[prompt.has_id].max(initial=0)) >= vocab_size:
            owner = "this adapter" if adapter else "the base model"
            raise InputError(f"The prompt has the token id {largest}, and {owner} has {vocab_size} tokens.", "prompt")

    def _page_keys(self, prompt: Prompt, adapter: Adapter | None) -> PageKeys | None:
        if not self._caches_prefixes:
            return None
        reads_ids = self._limits.pad_id is not None
        return PageKeys.of(prompt, self._limits.page_size, adapter.key if adapter else b"", reads_ids)

    def _start_grammar(self, prompt: Prompt, compiled: _CompiledParams) -> Grammar | None:
        if self._grammars is None or not compiled.matchers:
            return None
        return self._grammars.start(compiled.matchers, compiled.constraints, prompt.ids)

    def _tapped_layer(self, index: int | None) -> int | None:
        """Turns an index into transformers' `hidden_states` into the layer whose input it is, or None for the last."""
        if index is None:
            return None
        layers = self._limits.layers
        if not -layers - 1 <= index <= layers:
            raise InputError(f"hidden_states_layer is {index}; expected 0 to {layers}.", "hidden_states_layer")
        layer = index % (layers + 1)
        return None if layer == layers else layer

    def _compile(self, params: SamplingParams) -> _CompiledParams:
        # Callers pass a copy of their own, often the same one for prompt after prompt, so identity is a safe key.
        last = self._last_compiled  # read once, since another thread may replace it
        if last is not None and last.params is params:
            return last

        self._check_against_model(params)
        bad_words = self._tokenize_bad_words(params)
        constraints = LogitConstraints(params, self._limits.vocab_size, self._defaults.eos_ids, bad_words)
        matchers = []
        if self._grammars and params.structured_outputs:
            matchers = self._grammars.compile(params.structured_outputs)
        compiled = _CompiledParams(params, constraints, matchers)
        self._last_compiled = compiled
        return compiled

    def _check_against_model(self, params: SamplingParams) -> None:
        """Makes the checks that `SamplingParams` cannot make without knowing the model."""
        if params.logprob_token_ids is None:
            self._check_logprob_count("logprobs", params.logprobs or 0)
        self._check_logprob_count("prompt_logprobs", params.prompt_logprobs or 0)
        for name in ("stop", "bad_words", "structured_outputs"):
            if getattr(params, name) and self._tokenizer is None:
                raise InputError(f"{name} needs a tokenizer, and none is loaded.", name)

    def _check_logprob_count(self, name: str, count: int) -> None:
        wanted = self._limits.vocab_size if count == -1 else count
        if wanted > self._limits.max_logprobs:
            raise InputError(f"{name} is {count}, which is beyond max_logprobs ({self._limits.max_logprobs}).", name)

    def _tokenize_bad_words(self, params: SamplingParams) -> list[list[int]]:
        if self._tokenizer is None:
            return []
        # A word has other tokens at the start of a text than after a space.
        spellings: set[str] = set()
        for word in params.bad_words or ():
            bare = word.lstrip() or word
            spellings.update((bare, " " + bare))
        encoded = [self._tokenizer.encode(spelling, False, "bad_words") for spelling in spellings]
        return [ids for ids in encoded if ids]


@contextmanager
def naming(index: int | None) -> Iterator[None]:
    """Puts the prompt's index, if one is given, in front of the message of an InputError."""
    try:
        yield
    except InputError as error:
        message = str(error) if index is None else f"Prompt {index}: {error}"
        raise InputError(message, error.param) from None
