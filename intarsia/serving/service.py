"""A running model, as both `LLM` and the server use it: start it, prepare prompts, submit them."""

import logging
import random
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from intarsia.compile_cache import events
from intarsia.compile_cache.programs import load_or_compile
from intarsia.model.checkpoint import Checkpoint, read_config
from intarsia.model.loader import load_weights, read_dummy
from intarsia.serving import sizing
from intarsia.serving.config import EngineConfig
from intarsia.serving.device import JaxDevice
from intarsia.serving.engine import Engine
from intarsia.serving.engine_thread import EngineThread
from intarsia.serving.errors import InputError
from intarsia.serving.generation import Generation
from intarsia.serving.generation_defaults import GenerationDefaults
from intarsia.serving.inputs import PromptReader, Tokenization, check_ids
from intarsia.serving.programs import describe
from intarsia.serving.prompt import PageKeys
from intarsia.serving.request import Request
from intarsia.serving.sampling_params import SamplingParams
from intarsia.serving.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelConfig:
    model: str
    hf_config: Any
    max_model_len: int

    def get_hidden_size(self) -> int:
        return self.hf_config.hidden_size

    def get_vocab_size(self) -> int:
        return self.hf_config.vocab_size


class Service:
    def __init__(self, options: EngineConfig) -> None:
        """Returns once every program is compiled."""
        checkpoint = Checkpoint(options.model, options.revision, options.download_dir, options.hf_token)
        folder = checkpoint.small_files()
        hf_config, config = read_config(folder, options.hf_overrides or {})
        self.tokenizer = _load_tokenizer(options, checkpoint, folder)
        self.defaults = GenerationDefaults.read(
            options, folder, [self.tokenizer and self.tokenizer.eos_id, hf_config.eos_token_id]
        )

        device = sizing.open_device(options)
        model = sizing.choose_model(options, config, hf_config.dtype, device.platform)
        self.limits = limits = sizing.choose_limits(options, model, sizing.memory_of(device, options))
        logger.info(
            "%s on %s with the %s back end: %s weights, and a %s KV cache for %d positions",
            *(
                options.model,
                device.device_kind,
                model.backend.name,
                model.weight_dtype,
                model.backend.cache_dtype,
            ),
            limits.pages * limits.page_size,
        )
        read = read_dummy if options.load_format == "dummy" else checkpoint.tensor_reader(folder)
        weights = load_weights(config, read, model.backend, model.weight_dtype, device, options.use_tqdm_on_load)
        programs = load_or_compile(describe(model, limits), device, options.use_tqdm_on_load)

        self.model_config = ModelConfig(options.model, hf_config, limits.max_model_len)
        self.thread = EngineThread(Engine(limits, JaxDevice(weights, programs), options.async_scheduling))
        self.close = weakref.finalize(self, self.thread.close)
        self._reader = PromptReader(limits, self.tokenizer, options.enable_prompt_embeds)
        self._caches_prefixes = options.enable_prefix_caching
        self._seeds = random.Random(options.seed)

    def prepare(self, request_id: str, given: Any, params: SamplingParams, how: Tokenization) -> Generation:
        """Checks, tokenizes, decodes and hashes, on the caller's thread. Raises InputError."""
        prompt = self._reader.read(given, how)
        self._check(params)
        caps = params.max_tokens, self.defaults.max_tokens_cap, self.limits.max_model_len - len(prompt)
        eos_ids = () if params.ignore_eos else self.defaults.eos_ids
        stop_ids = frozenset(t for t in (*eos_ids, *(params.stop_token_ids or ())) if t < self.limits.vocab_size)
        keys = PageKeys.of(prompt, self.limits.page_size) if self._caches_prefixes else None
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        make = partial(
            Request,
            prompt,
            params,
            min(filter(None, caps)),
            stop_ids=stop_ids,
            bad_words=self._bad_words(params),
        )
        requests = [make(seed=seed + index, page_keys=keys and keys.copy()) for index in range(params.n)]
        return Generation(request_id, requests, self.tokenizer, self.thread.abort)

    def submit(self, generations: Sequence[Generation], notify: Callable[[int], None]) -> None:
        """`notify` is called on the engine's thread, with the index of a generation that is worth polling."""
        for index, generation in enumerate(generations):
            for request in generation.requests:
                request.notify = partial(notify, index)
        self.thread.submit([request for generation in generations for request in generation.requests])

    def statistics(self) -> dict[str, float]:
        scheduler = self.thread.engine.scheduler
        return vars(self.thread.engine.counters) | {
            "running": len(scheduler.running),
            "waiting": len(scheduler.waiting),
            "preemptions": scheduler.preemptions,
            "cache_usage": 1 - scheduler.pool.available / scheduler.pool.size,
            "cache_queries": self.thread.engine.counters.prompt_tokens if self._caches_prefixes else 0,
            "compilations": events.compilations(),
        }

    def _check(self, params: SamplingParams) -> None:
        """What `SamplingParams` cannot check without knowing the model."""
        limits = self.limits
        for name in ("stop_token_ids", "allowed_token_ids", "logprob_token_ids", "logit_bias"):
            check_ids(list(getattr(params, name) or ()), name, limits.vocab_size)
        for name in ("logprobs", "prompt_logprobs"):
            count = getattr(params, name) or 0
            listed = name == "logprobs" and params.logprob_token_ids is not None
            if not listed and (limits.vocab_size if count == -1 else count) > limits.max_logprobs:
                raise InputError(f"{name} is {count}, which is beyond max_logprobs ({limits.max_logprobs}).", name)
        for name in ("stop", "bad_words"):
            if getattr(params, name) and self.tokenizer is None:
                raise InputError(f"{name} needs a tokenizer, and none is loaded.", name)

    def _bad_words(self, params: SamplingParams) -> tuple[list[int], ...]:
        """Each word as it is spelled at the start of a text and after a space."""
        if self.tokenizer is None:
            return ()
        spellings = [space + word.lstrip() for word in params.bad_words or () for space in ("", " ") if word.strip()]
        spellings += [word for word in params.bad_words or () if not word.strip()]
        words = tuple(filter(None, (self.tokenizer.encode(spelling, False, "bad_words") for spelling in spellings)))
        check_ids([token for word in words for token in word], "bad_words", self.limits.vocab_size)
        return words


def _load_tokenizer(options: EngineConfig, checkpoint: Checkpoint, folder: Path) -> Tokenizer | None:
    if options.skip_tokenizer_init:
        return None
    if options.tokenizer:
        folder = replace(checkpoint, name=options.tokenizer, revision=None).small_files()
    if Tokenizer.is_in(folder):
        return Tokenizer(folder)
    if options.load_format != "dummy" or options.tokenizer:
        raise ValueError(f"{folder} has no tokenizer. Name one with tokenizer, or set skip_tokenizer_init.")
    logger.info("%s has no tokenizer, so prompts must be ids or rows.", folder)
    return None
