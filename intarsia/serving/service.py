"""A running model, shared by `LLM` and the server. It starts the engine, and prepares and submits prompts."""

import atexit
import gc
import itertools
import logging
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from intarsia.compile_cache import events
from intarsia.model.loading import linked
from intarsia.model.loading.checkpoint import Checkpoint
from intarsia.serving.config.engine import EngineConfig
from intarsia.serving.engine.batch.limits import Limits
from intarsia.serving.engine.batch.step import LOOK_UP_IDS, Device
from intarsia.serving.engine.client import EngineClient, run_when_possible
from intarsia.serving.engine.commands import LookUp
from intarsia.serving.engine.core import EngineCore, MakeFeature
from intarsia.serving.engine.features.lora import Adapter
from intarsia.serving.engine.features.masks import Grammar
from intarsia.serving.engine.request.request import Request
from intarsia.serving.engine.thread_client import ThreadClient
from intarsia.serving.inputs.caller import OWNER, Caller
from intarsia.serving.inputs.chat.templates.files import Templates, find_templates
from intarsia.serving.inputs.lora import Adapters
from intarsia.serving.inputs.multimodal.encoder_source import EncoderSource
from intarsia.serving.inputs.multimodal.registry import make_registry
from intarsia.serving.inputs.params.generation_defaults import GenerationDefaults, ends_of_turn
from intarsia.serving.inputs.params.hooks import LoadedHooks
from intarsia.serving.inputs.processor import InputProcessor
from intarsia.serving.inputs.processor_cache import ProcessorCache
from intarsia.serving.inputs.prompt.soft_prompts import SoftPrompts
from intarsia.serving.inputs.prompt.sources import RowSource
from intarsia.serving.inputs.prompt.token_rows import TokenRows
from intarsia.serving.inputs.prompt.tokenization import Tokenization
from intarsia.serving.inputs.reader import PromptReader
from intarsia.serving.inputs.sessions import FedSequence, SessionInputs
from intarsia.serving.inputs.streams import StreamContext
from intarsia.serving.output_processor.generation import Generation
from intarsia.serving.pooling.abilities import Abilities
from intarsia.serving.pooling.sentence_model import SentenceModel
from intarsia.serving.reasoning.parsers import load_thinking
from intarsia.serving.structured_output.thinking_budget import ThinkingBudget, check_thinking_budget
from intarsia.serving.thread_pools.sized import with_pauses
from intarsia.serving.tokenizer.tokenizer import Tokenizer
from intarsia.serving.types.errors import InputError
from intarsia.serving.types.lora_request import LoRARequest
from intarsia.serving.types.sampling_params import SamplingParams, StructuredOutputsParams
from intarsia.serving.updates.adapter_reader import AdapterReader
from intarsia.serving.updates.control import Control
from intarsia.serving.updates.sleep import Sleep
from intarsia.serving.worker.feature import DeviceFeature
from intarsia.serving.worker.hosts.relay import Relay
from intarsia.serving.worker.startup.bootstrap import Setup, load_device, run_worker_unless_first, set_up

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelConfig:
    """Facts about the loaded model, under the names of vLLM's `ModelConfig`.

    Attributes:
        model: The folder or hub name, as it was given.
        hf_config: The model's transformers config, with `hf_overrides` applied.
        max_model_len: The most positions that a request may have, prompt and output together.
    """

    model: str
    hf_config: Any
    max_model_len: int

    def get_hidden_size(self) -> int:
        """Returns the width of an embedding row."""
        return self.hf_config.get_text_config().hidden_size

    def get_vocab_size(self) -> int:
        """Returns the number of token ids that the model has, which may be more than its tokenizer has."""
        return self.hf_config.get_text_config().vocab_size


class Service:
    def __init__(
        self,
        options: EngineConfig,
        host_features: Sequence[MakeFeature] = (),
        device_features: Sequence[DeviceFeature] = (),
    ) -> None:
        """Loads the model and starts the engine, with any features that are not built in.

        It returns once every program is compiled.
        """
        run_worker_unless_first(options, device_features)
        setup = set_up(options, with_weights=True, added_features=device_features)
        self.options = options
        self.model = setup.model
        self.limits = setup.limits
        self.encoders = setup.encoders
        self._hosts = setup.hosts
        self.model_name = options.model
        self._make_hf_config = setup.make_hf_config

        # These come before the device, so that a bad option fails before the weights are loaded.
        self.tokenizer = _load_tokenizer(options, setup.checkpoint, setup.folder)
        self.thinking = load_thinking(options.reasoning_parser, setup.facts.model_type, self.tokenizer)
        stopped: Future[str] = Future()
        started: Future[EngineClient] = Future()
        self.multimodal = make_registry(options, setup, self.tokenizer, started, stopped)
        turn_ends = ends_of_turn(self.tokenizer, self.thinking)
        self.defaults = GenerationDefaults.read(options, setup.folder, turn_ends, setup.facts.eos_token_id)
        self.sentence_model = SentenceModel.read(
            setup.folder, self.limits.hidden_size, self.model.spec.max_positions, setup.checkpoint.is_offline
        )
        self.abilities = Abilities.read(options, setup, self.tokenizer, self.sentence_model)
        self.soft_prompts = SoftPrompts(options.soft_prompts or {}, setup.checkpoint, self.limits)
        self.hooks = LoadedHooks(setup.model.hooks)
        self.chat_template = self._find_chat_template(options, setup)
        reader = self._make_prompt_reader(options, setup)
        adapter_reader = AdapterReader(setup, self.abilities.head)
        self.adapters = Adapters(options, adapter_reader)

        self.engine = self._start_engine(setup, host_features, on_stop=stopped.set_result)
        started.set_result(self.engine)
        self.control = Control(
            self.engine, setup, self.multimodal, adapter_reader, self.sentence_model, self.abilities.head
        )
        self.sleep = Sleep(self.engine, self.control.one_update)
        token_rows = _token_rows(self.engine, self.limits)
        self._processor = InputProcessor(
            options, self.limits, reader, self.tokenizer, self.defaults, self.thinking, token_rows, self.hooks
        )
        self.sessions = SessionInputs(self._processor, self.limits, reader.rows)
        self._request_ids = itertools.count()

    @cached_property
    def model_config(self) -> ModelConfig:
        """Makes the config when a user asks for it, since transformers imports torch for that."""
        return ModelConfig(self.model_name, self._make_hf_config(), self.limits.max_model_len)

    def _find_chat_template(self, options: EngineConfig, setup: Setup) -> Templates | None:
        if self.tokenizer is None:
            return None
        has_processor = bool(self.model.spec.modalities)
        return find_templates(options.chat_template, setup.folder, self.tokenizer, has_processor)

    def _make_prompt_reader(self, options: EngineConfig, setup: Setup) -> PromptReader:
        by_uuid: ProcessorCache[Any] = ProcessorCache(options.uuid_cache_bytes)
        audio = self.model.spec.audio
        return PromptReader(
            self.limits,
            self.tokenizer,
            RowSource(self.limits, options.enable_prompt_embeds, by_uuid),
            self.multimodal.media,
            self.chat_template,
            self.soft_prompts.by_name,
            EncoderSource(self.multimodal.encoders, options.max_audio_seconds, by_uuid),
            adds_special_tokens=audio is None or audio.adds_special_tokens,
        )

    def _start_engine(
        self, setup: Setup, features: Sequence[MakeFeature], on_stop: Callable[[str], None]
    ) -> EngineClient:
        device: Device = load_device(self.options, setup)
        if not self._hosts.is_alone:
            device = Relay(device, self._hosts)
        engine = ThreadClient(EngineCore(self.limits, device, self.options.async_scheduling, features), on_stop)
        self._hosts.on_end = engine.fail
        weakref.finalize(self, _close, engine)
        if not self._hosts.is_alone:
            # Exit handlers run newest first. So the engine stops before the hosts part, and no step waits for them.
            atexit.register(engine.close)
        return engine

    def close(self) -> None:
        _close(self.engine)

    def summary(self) -> dict[str, Any]:
        """Returns what the repr of an `LLM` or an `AsyncLLM` shows."""
        return {
            "model": self.model_name,
            "dtype": self.limits.activation_dtype.name,
            "max_model_len": self.limits.max_model_len,
            "closed": bool(self.engine.stopped),
        }

    def prepare(
        self,
        prompts: Sequence[Any],
        params: SamplingParams,
        tokenization: Tokenization,
        caller: Caller = OWNER,
        lora: LoRARequest | None = None,
        priority: int = 0,
    ) -> list[Generation]:
        """Checks and tokenizes the prompts on the caller's thread. The engine sees nothing of them until `submit`.

        A bad prompt raises InputError.
        """
        self.engine.check()
        self.multimodal.expect_training()
        if not tokenization.for_pooling:
            self.check_generates()
        adapter = self.adapters.find(lora)
        check_thinking_budget(params, self.thinking)
        self._check_priority(priority)
        by_prompt = self._processor.requests(prompts, params, tokenization, caller, adapter)
        return [self._generation_of(requests, lora, priority) for requests in with_pauses(by_prompt)]

    def prepare_piece(
        self,
        stream: StreamContext,
        prompt: Any,
        params: SamplingParams,
        tokenization: Tokenization,
        lora: LoRARequest | None,
        priority: int,
    ) -> Generation:
        """Prepares a prompt that goes on from what a stream holds, as `prepare` does any other."""
        self.engine.check()
        self.multimodal.expect_training()
        if not tokenization.for_pooling:
            self.check_generates()
        # One stream has one adapter, even if another has since been loaded in its place.
        adapter = stream.request.get(Adapter) if stream.request else self.adapters.find(lora)
        check_thinking_budget(params, self.thinking)
        self._check_priority(priority)
        request = self._processor.next_piece(stream, prompt, params, tokenization, adapter)
        return self._generation_of([request], lora, priority)

    def prepare_after(self, sequence: FedSequence, params: SamplingParams, lora: LoRARequest | None) -> Generation:
        """Prepares to sample from where a session's sequence stands."""
        self.engine.check()
        self.check_generates()
        check_thinking_budget(params, self.thinking)
        return self._generation_of(self.sessions.samples_after(sequence, params), lora, priority=0)

    def update_weights(self, source: Any, encoder: str | None, hook: str | None) -> None:
        """Replaces the weights of the model, or else of the encoder or the hook that is named."""
        if hook is None:
            self.control.update_weights(source, encoder)
        elif encoder is None:
            self.engine.check()
            self.hooks.update_weights(hook, source)
        else:
            raise InputError("An update is for an encoder or for a hook, and not for both.", "hook")

    def check_generates(self) -> None:
        """Raises InputError if the model has no logits for tokens."""
        if self.abilities.why_no_tokens:
            raise InputError(self.abilities.why_no_tokens, "model")

    def _check_priority(self, priority: Any) -> None:
        if not isinstance(priority, Integral):
            raise InputError(f"priority must be an integer, got {type(priority).__name__}.", "priority")
        if priority and self.options.scheduling_policy != "priority":
            raise InputError("A priority other than 0 needs the scheduling_policy priority.", "priority")

    def _generation_of(self, requests: list[Request], lora: LoRARequest | None, priority: int) -> Generation:
        for request in requests:
            request.priority = int(priority)
        if requests[0].params.thinking_token_budget is not None and self.thinking and self.tokenizer:
            for request in requests:
                request.features[Grammar] = ThinkingBudget(
                    request, self.thinking, self.limits.mask_words, self.tokenizer
                )
        return Generation(self.new_id(), requests, self.tokenizer, self.engine.abort, lora)

    def submit(self, generations: Sequence[Generation], notify: Callable[[int], Callable[[], None] | None]) -> None:
        """Starts the generations. When one is worth polling, the engine's thread calls `notify` with its place here."""
        requests = []
        for place, generation in enumerate(generations):
            for request in generation.requests:
                request.notify = partial(notify, place)
                requests.append(request)
        self.engine.add_requests(requests)

    def prepare_for_grammars(self) -> None:
        """Builds llguidance's vocabulary now, since that holds the GIL for up to a second."""
        if self._processor.grammars:
            with suppress(InputError):  # Each request that needs it is told.
                self._processor.grammars.compile(StructuredOutputsParams(regex="a"))

    def number_in_order(self, generation: Generation) -> None:
        """Redraws the id and the seeds of one that was prepared beside others, so that a run can be repeated."""
        generation.request_id = self.new_id()
        generation.draw_seeds(self._processor.seeds)

    def default_params(self) -> SamplingParams:
        return self.defaults.params({})

    def new_id(self) -> str:
        return str(next(self._request_ids))

    def tokenize(self, prompt: Any, add_special_tokens: bool | None, caller: Caller = OWNER) -> list[int]:
        self.multimodal.expect_training()
        return self._processor.reader.ids(prompt, add_special_tokens, caller)

    def tokenizer_for_users(self) -> Any:
        if self.tokenizer is None:
            raise ValueError("No tokenizer is loaded.")
        return self.tokenizer.for_users

    def embed_tokens(
        self,
        text_or_ids: Any,
        add_special_tokens: bool,
        lora: LoRARequest | None = None,
        most: int | None = None,
        caller: Caller = OWNER,
    ) -> Float[np.ndarray, "tokens hidden"]:
        """Looks tokens up in the embedding table of the model or an adapter. More than `most` tokens are refused."""
        adapter = self.adapters.find(lora)
        prompt = text_or_ids if isinstance(text_or_ids, str) else {"prompt_token_ids": text_or_ids}
        ids = np.array(self.tokenize(prompt, add_special_tokens))
        if most and len(ids) > most:
            raise InputError(f"input has {len(ids)} tokens; expected at most {most}.", "input")
        if ids.max(initial=0) >= (adapter.vocab_size if adapter else self.limits.base_vocab_size):
            owner = "another adapter" if adapter else "an adapter"
            raise InputError(f"input has the token id {ids.max()}, which only {owner} has.", "input")
        caller.admit_reading(len(ids) * self.limits.hidden_size * np.float32().itemsize)
        return _look_up(self.engine, self.limits, ids, adapter)

    def bytes_from_clients(self) -> int:
        """Counts the rows of unfinished requests, and the adapters and soft prompts loaded since the start."""
        _, row_bytes = self.engine.load()
        return row_bytes + self.adapters.added_bytes + self.soft_prompts.added_bytes

    def statistics(self) -> dict[str, Any]:
        of_process = {"relayed_bytes": self._hosts.sent_bytes, "compilations": events.compilations()}
        return {**self.engine.stats().figures, **of_process}


def _close(engine: EngineClient) -> None:
    engine.close()
    gc.collect(0)  # JAX lets go of the host's arrays that its buffers wrapped only when a collection runs.


def _look_up(
    engine: EngineClient, limits: Limits, ids: Int[np.ndarray, " tokens"], adapter: Adapter | None = None
) -> Float[np.ndarray, "tokens hidden"]:
    rows = np.empty((len(ids), limits.hidden_size), np.float32)
    for start in range(0, len(ids), LOOK_UP_IDS):
        batch = ids[start : start + LOOK_UP_IDS]
        padded_rows = np.asarray(run_when_possible(engine, LookUp(batch, adapter)))
        rows[start : start + len(batch)] = padded_rows[: len(batch)]
    return rows


def _token_rows(engine: EngineClient, limits: Limits) -> TokenRows | None:
    if limits.pad_id is None:
        return None
    return TokenRows(limits, partial(_look_up, engine, limits), lambda: engine.weight_updates)


def _load_tokenizer(options: EngineConfig, checkpoint: Checkpoint, folder: Path) -> Tokenizer | None:
    if options.skip_tokenizer_init:
        return None
    if options.tokenizer:
        checkpoint = checkpoint.beside(options.tokenizer)
        folder = checkpoint.tokenizer_files()
    elif linked.TEXT in checkpoint.links and not Tokenizer.is_in(folder):
        checkpoint = checkpoint.links[linked.TEXT]
        folder = checkpoint.tokenizer_files()
    if Tokenizer.is_in(folder):
        hub_name = checkpoint.name if checkpoint.is_on_hub else None
        return Tokenizer(folder, hub_name)

    # A model with dummy weights may be nothing but a config.json.
    if options.load_format == "dummy" and not options.tokenizer:
        logger.info("%s has no tokenizer, so prompts must be ids or rows.", folder)
        return None
    raise ValueError(f"{folder} has no tokenizer. Name one with tokenizer, or set skip_tokenizer_init.")
