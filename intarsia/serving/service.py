"""A running model, as both `LLM` and the server use it: start it, prepare prompts, submit them."""

import atexit
import itertools
import logging
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from intarsia.compile_cache import events
from intarsia.model.loading.checkpoint import Checkpoint
from intarsia.model.towers.user_tower import UserTower
from intarsia.serving.config import EngineConfig
from intarsia.serving.device.hosts.relay import Relay
from intarsia.serving.device.startup import load_device, run_worker_unless_first, set_up
from intarsia.serving.engine.encoding import Encoding
from intarsia.serving.engine.loop import Engine
from intarsia.serving.engine.step import LOOK_UP_IDS, Device
from intarsia.serving.engine.thread import EngineThread
from intarsia.serving.errors import InputError
from intarsia.serving.generation import Generation
from intarsia.serving.intake.adapters import Adapters, LoRARequest
from intarsia.serving.intake.chat_template import find_templates
from intarsia.serving.intake.forms import Tokenization
from intarsia.serving.intake.generation_defaults import GenerationDefaults
from intarsia.serving.intake.images import forms
from intarsia.serving.intake.images.reader import ImageReader
from intarsia.serving.intake.images.rows import ImageRows
from intarsia.serving.intake.reader import PromptReader
from intarsia.serving.intake.requests import Intake
from intarsia.serving.intake.soft_prompts import load_soft_prompt
from intarsia.serving.reasoning import Thinking
from intarsia.serving.sampling_params import SamplingParams
from intarsia.serving.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelConfig:
    model: str
    hf_config: Any
    max_model_len: int

    def get_hidden_size(self) -> int:
        return self.hf_config.get_text_config().hidden_size

    def get_vocab_size(self) -> int:
        return self.hf_config.get_text_config().vocab_size


class Service:
    def __init__(self, options: EngineConfig) -> None:
        """Returns once every program is compiled."""
        run_worker_unless_first(options)
        setup = set_up(options, with_weights=True)
        checkpoint, folder, hf_config = setup.checkpoint, setup.folder, setup.hf_config
        model, limits, self._hosts = setup.model, setup.limits, setup.hosts
        self.tokenizer = _load_tokenizer(options, checkpoint, folder)
        eos_of_config = getattr(hf_config, "eos_token_id", None) or hf_config.get_text_config().eos_token_id
        self.defaults = GenerationDefaults.read(
            options, folder, self.tokenizer and self.tokenizer.eos_id, eos_of_config
        )
        self.model, self.limits = model, limits
        self.thinking = Thinking.of(self.tokenizer) if options.reasoning_parser else None
        self._images = ImageReader(model.spec.vision, folder, options, limits) if model.spec.vision else None
        template = self.tokenizer and find_templates(options.chat_template, folder, self.tokenizer, bool(self._images))
        soft = {
            name: load_soft_prompt(name, source, checkpoint, limits)
            for name, source in (options.soft_prompts or {}).items()
        }
        own = {tower.name: tower for tower in model.towers if isinstance(tower, UserTower)}
        reader = PromptReader(limits, self.tokenizer, options.enable_prompt_embeds, self._images, template, soft, own)
        self.adapters = Adapters(options, checkpoint, model.spec, limits)

        self.model_config = ModelConfig(options.model, hf_config, limits.max_model_len)

        device: Device = load_device(options, setup)
        device = device if self._hosts.is_alone else Relay(device, self._hosts)
        self.thread = EngineThread(Engine(limits, device, options.async_scheduling))
        self._hosts.on_end = self.thread.fail
        weakref.finalize(self, self.thread.close)
        if not self._hosts.is_alone:
            atexit.register(self.thread.close)  # runs first, so that no step is left waiting for hosts that have gone
        self._intake = Intake(options, limits, reader, self.tokenizer, self.defaults, self.thinking)
        self._ids = itertools.count()

    def prepare(
        self,
        prompts: Sequence[Any],
        params: SamplingParams,
        how: Tokenization,
        admit: Callable[[int, int], None] = lambda row_bytes, positions: None,
        lora: LoRARequest | None = None,
    ) -> list[Generation]:
        """Does its work on the caller's thread, and starts none on the engine's. Raises InputError."""
        self.thread.check()
        requests = self._intake.requests(prompts, params, how, admit, self.adapters.find(lora))
        return [Generation(self.new_id(), samples, self.tokenizer, self.thread.abort, lora) for samples in requests]

    def default_params(self) -> SamplingParams:
        return SamplingParams(**self.defaults.sampling)

    def new_id(self) -> str:
        return str(next(self._ids))

    def tokenize(self, prompt: Any, add_special_tokens: bool | None) -> list[int]:
        return self._intake.reader.ids(prompt, add_special_tokens)

    def embed_tokens(self, given: Any, add_special_tokens: bool, most: int | None = None) -> np.ndarray:
        ids = np.array(
            self.tokenize(given if isinstance(given, str) else {"prompt_token_ids": given}, add_special_tokens)
        )
        if most and len(ids) > most:
            raise InputError(f"input has {len(ids)} tokens; expected at most {most}.", "input")
        rows = np.empty((len(ids), self.limits.hidden_size), np.float32)
        for start in range(0, len(ids), LOOK_UP_IDS):
            some = ids[start : start + LOOK_UP_IDS]
            rows[start : start + len(some)] = np.asarray(self.thread.call(methodcaller("look_up", some)))[: len(some)]
        return rows

    def tokenizer_for_users(self) -> Any:
        if self.tokenizer is None:
            raise ValueError("No tokenizer is loaded.")
        return self.tokenizer.for_users

    def submit(self, generations: Sequence[Generation], notify: Callable[[int], None]) -> None:
        """`notify` is called on the engine's thread, with the index of a generation that is worth polling."""
        for index, generation in enumerate(generations):
            for request in generation.requests:
                request.notify = partial(notify, index)
        self.thread.submit([request for generation in generations for request in generation.requests])

    def encode_images(self, images: Any, options: Mapping[str, Any]) -> list[ImageRows]:
        if self._images is None:
            raise InputError("This model takes no images.", "images")
        encoded = []
        for index, image in enumerate(forms.split(images, self._images.vision, "images")):
            if not isinstance(image, Image.Image):
                raise InputError(f"images[{index}] must be a PIL image or an array of pixels.", "images")
            encoding, (grid, positions) = self._images.prepare(image, f"images[{index}]", options)
            assert isinstance(encoding, Encoding)
            # One call at a time, so that running requests get their steps between.
            rows = [
                np.asarray(self.thread.call(methodcaller("encode", u)), np.float32)[0, : u.rows]
                for u in encoding.inputs
            ]
            encoded.append(ImageRows(np.concatenate(rows)[encoding.order], positions, grid))
        return encoded

    def statistics(self) -> dict[str, float]:
        scheduler = self.thread.engine.scheduler
        return vars(self.thread.engine.counters) | {
            "running": len(scheduler.running),
            "waiting": len(scheduler.waiting),
            "preemptions": scheduler.preemptions,
            "cache_usage": scheduler.cache.usage,
            "relayed_bytes": self._hosts.sent_bytes,
            "compilations": events.compilations(),
        }


def _load_tokenizer(options: EngineConfig, checkpoint: Checkpoint, folder: Path) -> Tokenizer | None:
    if options.skip_tokenizer_init:
        return None
    if options.tokenizer:
        checkpoint = checkpoint.beside(options.tokenizer)
        folder = checkpoint.small_files()
    if Tokenizer.is_in(folder):
        return Tokenizer(folder, checkpoint.name if checkpoint.is_on_hub else None)
    if options.load_format != "dummy" or options.tokenizer:
        raise ValueError(f"{folder} has no tokenizer. Name one with tokenizer, or set skip_tokenizer_init.")
    logger.info("%s has no tokenizer, so prompts must be ids or rows.", folder)
    return None
