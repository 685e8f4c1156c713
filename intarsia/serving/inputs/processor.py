"""Makes requests of what a user sent. All checking, decoding and hashing happens here, off the engine's thread."""

import copy
import random
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from intarsia.serving.config.engine import EngineConfig
from intarsia.serving.engine.batch.limits import Limits
from intarsia.serving.engine.features.attention import WantedAttention
from intarsia.serving.engine.features.beams import BeamSearch
from intarsia.serving.engine.features.lora import Adapter
from intarsia.serving.engine.features.masks import Grammar
from intarsia.serving.engine.request.constraints import LogitConstraints
from intarsia.serving.engine.request.hidden_states import HiddenStateCollector
from intarsia.serving.engine.request.hooks import Arrays, HookRecords
from intarsia.serving.engine.request.page_keys import PageKeys
from intarsia.serving.engine.request.prompt import Prompt
from intarsia.serving.engine.request.request import Request
from intarsia.serving.engine.request.steering import Steering
from intarsia.serving.inputs.caller import ANONYMOUS, Caller
from intarsia.serving.inputs.params import layers
from intarsia.serving.inputs.params.generation_defaults import GenerationDefaults
from intarsia.serving.inputs.params.hooks import LoadedHooks
from intarsia.serving.inputs.params.steering import SteeringOption
from intarsia.serving.inputs.prompt.plan import PromptPlan
from intarsia.serving.inputs.prompt.positions import positions_left
from intarsia.serving.inputs.prompt.token_rows import TokenRows
from intarsia.serving.inputs.prompt.tokenization import Tokenization
from intarsia.serving.inputs.reader import PromptReader
from intarsia.serving.inputs.streams import StreamContext
from intarsia.serving.reasoning.thinking import Thinking
from intarsia.serving.structured_output.grammar_matcher import GrammarCompiler
from intarsia.serving.thread_pools.sized import with_pauses
from intarsia.serving.tokenizer.tokenizer import Tokenizer
from intarsia.serving.types.beam_params import BeamSampling
from intarsia.serving.types.errors import InputError
from intarsia.serving.types.sampling_params import SamplingParams

_FLOAT32_BYTES = 4


class _CompiledParams(NamedTuple):
    """Holds what all requests with the same `SamplingParams` share."""

    params: SamplingParams
    constraints: LogitConstraints
    matchers: list[Any]  # The list is empty without structured outputs.
    steering: SteeringOption | None
    hook_args: dict[str, Arrays]
    taps: tuple[int | None, ...]
    attention_layer: int | None


class InputProcessor:
    def __init__(
        self,
        options: EngineConfig,
        limits: Limits,
        reader: PromptReader,
        tokenizer: Tokenizer | None,
        defaults: GenerationDefaults,
        thinking: Thinking | None,
        token_rows: TokenRows | None,
        hooks: LoadedHooks,
    ) -> None:
        self._hooks = hooks
        self._token_rows = token_rows  # Only a model that reads an id beside each row has these.
        self.reader = reader
        self._limits = limits
        self._tokenizer = tokenizer
        self._defaults = defaults
        self.grammars = None
        if tokenizer:
            self.grammars = GrammarCompiler(tokenizer, limits.vocab_size, list(defaults.eos_ids), thinking)
        self._accepts_rows = options.enable_prompt_embeds
        self._caches_prefixes = options.enable_prefix_caching
        self.seeds = random.Random(options.seed)
        self._last_compiled: _CompiledParams | None = None

    def requests(
        self,
        prompts: Sequence[Any],
        params: SamplingParams,
        tokenization: Tokenization,
        caller: Caller,
        adapter: Adapter | None,
    ) -> list[list[Request]]:
        """Makes the `n` requests of each prompt.

        After each prompt is planned, the caller's `admit` is told the bytes of rows and the positions of all prompts so
        far, and may raise. No rows are copied until it has seen them all.
        """
        compiled = self._compile(params)
        plans = self._plan_prompts(prompts, compiled, tokenization, caller, adapter)
        requests = []
        for index in with_pauses(range(len(prompts))):
            with _naming_among(prompts, index):
                # Dropping the plan frees its payload once the rows are copied.
                prompt = self._build(plans.popleft(), compiled)
                requests.append(self._make_samples(prompt, compiled, adapter, caller.tenant or ""))
        return requests

    def next_piece(
        self,
        stream: StreamContext,
        given: Any,
        params: SamplingParams,
        tokenization: Tokenization,
        adapter: Adapter | None,
    ) -> Request:
        """Makes the request that goes on from a stream's last one, which must have ended."""
        stream.check(params)
        compiled = self._compile(params)
        before = stream.so_far()
        prompt = self._build(self.reader.read(given, tokenization, params, ANONYMOUS, adapter, before), compiled)
        prompt = replace(prompt, steering=self._steering_of_stream(stream, before, prompt, compiled))
        page_keys = self._page_keys(prompt, adapter, stream.known_keys())
        request = self._make_request(prompt, compiled, adapter, page_keys, start=len(before or ()))
        stream.go_on_with(request)
        return request

    def next_feed(
        self,
        plan: PromptPlan,
        start: int,
        params: SamplingParams,
        adapter: Adapter | None,
        keys_before: PageKeys | None,
    ) -> Request:
        """Makes the request that computes a session's sequence from `start` on. Its earlier pages have those keys."""
        compiled = self._compile(params)
        prompt = self._build(plan, compiled).with_last_rows_joined()
        page_keys = keys_before
        if keys_before and len(prompt) // self._limits.page_size > len(keys_before.keys):
            page_keys = self._page_keys(prompt, adapter, keys_before.keys)
        return self._make_request(prompt, compiled, adapter, page_keys, start)

    def samples_of(self, plan: PromptPlan, params: SamplingParams, adapter: Adapter | None) -> list[Request]:
        compiled = self._compile(params)
        return self._make_samples(self._build(plan, compiled), compiled, adapter, tenant="")

    def _build(self, plan: PromptPlan, compiled: _CompiledParams) -> Prompt:
        start = len(plan.before or ())
        prompt = plan.build()
        if (hooks := self._hooks.for_prompt(prompt, compiled.hook_args, start)) is not prompt.hooks:
            prompt = replace(prompt, hooks=hooks)
        if self._token_rows is None:
            return prompt
        return self._token_rows.with_ids(prompt, start)

    def _steering_of_stream(
        self, stream: StreamContext, before: Prompt | None, prompt: Prompt, compiled: _CompiledParams
    ) -> Steering | None:
        if compiled.steering is None:
            return before.steering if before else None
        length = stream.first_length or len(prompt) - compiled.params.steps_after_prompt
        steering = compiled.steering.for_prompt(length, reach=self._limits.max_model_len)
        if before and (before.steering is None or before.steering.key != steering.key):
            raise InputError("A stream has one steering, which its first piece sets.", "steering")
        return steering

    def _plan_prompts(
        self,
        prompts: Sequence[Any],
        compiled: _CompiledParams,
        tokenization: Tokenization,
        caller: Caller,
        adapter: Adapter | None,
    ) -> deque[PromptPlan]:
        plans: deque[PromptPlan] = deque()
        total_bytes = 0
        total_positions = 0
        for index, prompt in enumerate(with_pauses(prompts)):
            with _naming_among(prompts, index):
                plan = self.reader.read(prompt, tokenization, compiled.params, caller, adapter, before=None)
            total_bytes += plan.row_bytes + self._bytes_beside_rows(compiled, plan)
            total_positions += len(plan)
            caller.admit(total_bytes, total_positions)
            plans.append(plan)
        return plans

    def _bytes_beside_rows(self, compiled: _CompiledParams, plan: PromptPlan) -> int:
        """Counts the bytes of one prompt's steering, hidden states, attention and hooks."""
        params = compiled.params
        prompt_length = len(plan)
        max_tokens = self._max_tokens(params, prompt_length)
        positions = HiddenStateCollector.max_positions(params, prompt_length, max_tokens)
        numbers = positions * len(compiled.taps) * self._limits.hidden_size
        if compiled.attention_layer is not None:
            numbers += self._limits.heads_by_layer[compiled.attention_layer] * prompt_length
        total = params.n * numbers * _FLOAT32_BYTES
        hooks = [*compiled.hook_args, *self._hooks.named_by(segment.rows for segment in plan.segments)]
        total += params.n * self._hooks.bytes_for(hooks, prompt_length + max_tokens)
        if compiled.steering:
            total += compiled.steering.nbytes
        return total

    def _max_tokens(self, params: SamplingParams, prompt_length: int) -> int:
        room = self._limits.max_model_len - prompt_length
        caps = (params.max_tokens, self._defaults.max_tokens_cap, room)
        return max(min(cap for cap in caps if cap is not None), 1)  # With max_tokens=0, the output drops this token.

    def _make_samples(
        self, prompt: Prompt, compiled: _CompiledParams, adapter: Adapter | None, tenant: str
    ) -> list[Request]:
        params = compiled.params
        if compiled.steering:
            reach = len(prompt) + self._max_tokens(params, len(prompt))
            prompt = replace(
                prompt, steering=compiled.steering.for_prompt(len(prompt) - params.steps_after_prompt, reach)
            )
        first = self._make_request(prompt, compiled, adapter, self._page_keys(prompt, adapter))
        first.tenant = tenant
        if params.n > 1 and params.prompt_logprobs is not None:
            # The first sample scores the prompt for all.
            compiled = compiled._replace(params=replace(params, prompt_logprobs=None))
        samples = [first, *(self._another_sample(first, index, compiled) for index in range(1, params.n))]

        if isinstance(params, BeamSampling):
            if prompt.hooks and prompt.hooks.recording:
                name = prompt.hooks.recording[0].name
                raise InputError(f"The hook {name!r} makes records, which a beam search cannot return.", "hooks")
            search = BeamSearch(samples, params.length_penalty)
            for sample in samples:
                sample.features[BeamSearch] = search
        return samples

    def _make_request(
        self,
        prompt: Prompt,
        compiled: _CompiledParams,
        adapter: Adapter | None,
        page_keys: PageKeys | None,
        start: int = 0,
    ) -> Request:
        params = compiled.params
        self._check_vocabulary(prompt, adapter)
        max_tokens = self._max_tokens(params, len(prompt))
        if left := positions_left(prompt, self._limits):
            max_tokens = min(max_tokens, left)
        seed = params.seed
        if seed is None:
            seed = self.seeds.getrandbits(64)
        return Request(
            prompt=prompt,
            params=params,
            constraints=compiled.constraints,
            max_tokens=max_tokens,
            seed=seed,
            page_keys=page_keys,
            features=self._features(prompt, compiled, adapter, start),
            start=start,
        )

    def _features(
        self, prompt: Prompt, compiled: _CompiledParams, adapter: Adapter | None, start: int = 0
    ) -> dict[type, Any]:
        """Makes one request's entry for each feature that its options ask for."""
        features: dict[type, Any] = {}
        start = max(start, prompt.prefix_length)
        if prompt.hooks and prompt.hooks.recording:
            features[HookRecords] = HookRecords(start).expecting(prompt.hooks)
        if adapter:
            features[Adapter] = adapter
        if self.grammars and compiled.matchers:
            features[Grammar] = self.grammars.start(compiled.matchers, compiled.constraints, prompt.ids)
        if compiled.params.return_hidden_states:
            features[HiddenStateCollector] = HiddenStateCollector(compiled.params, len(prompt), start, compiled.taps)
        if compiled.attention_layer is not None:
            features[WantedAttention] = WantedAttention(compiled.attention_layer)
        return features

    def _another_sample(self, first: Request, index: int, compiled: _CompiledParams) -> Request:
        return replace(
            first,
            params=compiled.params,
            seed=first.seed + index,
            page_keys=first.page_keys.copy() if first.page_keys else None,
            features=self._features(first.prompt, compiled, first.get(Adapter)),
            output_ids=[],
            logprobs=[],
            prompt_logprobs={},
            times=copy.copy(first.times),
        )

    def _check_vocabulary(self, prompt: Prompt, adapter: Adapter | None) -> None:
        """Refuses an id that the request's own adapter, or else the base model, does not have.

        Until now, ids have been checked only against the engine's vocabulary, which is the largest of any adapter's.
        """
        vocab_size = adapter.vocab_size if adapter else self._limits.base_vocab_size
        if vocab_size < self._limits.vocab_size and (largest := prompt.ids[prompt.has_id].max(initial=0)) >= vocab_size:
            owner = "this adapter" if adapter else "the base model"
            raise InputError(f"The prompt has the token id {largest}, and {owner} has {vocab_size} tokens.", "prompt")

    def _page_keys(self, prompt: Prompt, adapter: Adapter | None, known: Sequence[bytes] = ()) -> PageKeys | None:
        if not self._caches_prefixes or (prompt.hooks and not prompt.hooks.allows_caching):
            return None
        reads_ids = self._limits.pad_id is not None
        return PageKeys.of(prompt, self._limits.page_size, adapter.key if adapter else b"", reads_ids, known)

    def _compile(self, params: SamplingParams) -> _CompiledParams:
        # Callers pass a copy of their own, often the same one for prompt after prompt, so identity is a safe key.
        last = self._last_compiled  # It is read once, since another thread may replace it.
        if last is not None and last.params is params:
            return last

        self._check_against_model(params)
        bad_words = self._tokenize_bad_words(params)
        defaults = self._defaults
        constraints = LogitConstraints(params, self._limits.vocab_size, defaults.eos_ids, bad_words, defaults.bans)
        matchers = []
        if self.grammars and params.structured_outputs:
            matchers = self.grammars.compile(params.structured_outputs)
        steering = None
        if params.steering:
            steering = SteeringOption(params.steering, self._limits)
        compiled = _CompiledParams(
            params,
            constraints,
            matchers,
            steering,
            self._hooks.read_arguments(params),
            layers.taps_of(params.hidden_states_layer, self._limits),
            layers.attention_layer_of(params.return_attention, self._limits),
        )
        self._last_compiled = compiled
        return compiled

    def _check_against_model(self, params: SamplingParams) -> None:
        """Makes the checks that `SamplingParams` cannot make without knowing the model."""
        if params.steering and not self._accepts_rows:
            raise InputError("steering holds rows, which enable_prompt_embeds=False has switched off.", "steering")
        if isinstance(params, BeamSampling) and min(2 * params.n, self._limits.vocab_size) > self._limits.max_logprobs:
            most = self._limits.max_logprobs
            raise InputError(f"{params.n} beams need twice as many logprobs, and max_logprobs is {most}.", "n")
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


def _naming_among(prompts: Sequence[Any], index: int) -> AbstractContextManager[None]:
    """Names a prompt by its index in errors, unless it is the only one."""
    return naming(index if len(prompts) > 1 else None)


@contextmanager
def naming(index: int | None) -> Iterator[None]:
    """Puts the prompt's index, if one is given, in front of the message of an InputError."""
    try:
        yield
    except InputError as error:
        message = str(error) if index is None else f"Prompt {index}: {error}"
        raise InputError(message, error.param) from None
