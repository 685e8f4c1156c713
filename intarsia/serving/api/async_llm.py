"""Generation from an event loop, for those who build their own server."""

import asyncio
import uuid
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, Self

from intarsia.serving.api.follower import Follower
from intarsia.serving.config import EngineConfig
from intarsia.serving.errors import InputError
from intarsia.serving.intake.adapters import LoRARequest
from intarsia.serving.intake.chat import Conversation
from intarsia.serving.intake.forms import Tokenization
from intarsia.serving.outputs import RequestOutput
from intarsia.serving.sampling_params import SamplingParams
from intarsia.serving.service import ModelConfig, Service


class AsyncEngineArgs(SimpleNamespace):
    """`LLM`'s keyword arguments, held as vLLM's `from_engine_args` takes them."""


class AsyncLLM:
    """Takes what `LLM` takes, and its constructor blocks as long. Any number of tasks and loops may share one."""

    def __init__(self, model: Any, **engine_args: Any) -> None:
        self._service = Service(EngineConfig.from_arguments(model=model, **engine_args))
        self._live: dict[str, asyncio.Future[Follower]] = {}

    @classmethod
    def from_engine_args(cls, engine_args: AsyncEngineArgs) -> Self:
        return cls(**vars(engine_args))

    @property
    def model_config(self) -> ModelConfig:
        return self._service.model_config

    async def generate(
        self,
        prompt: Any,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """One prompt's outputs, as its `output_kind` says. Cancelling or closing this aborts the request."""
        params = replace(sampling_params or self._service.default_params())
        how = Tokenization.of(tokenization_kwargs)
        name = request_id or uuid.uuid4().hex  # not a count, since callers count too
        if name in self._live:
            raise InputError(f"The request_id {name!r} is already running.", "request_id")

        async def start() -> Follower:
            [generation] = await asyncio.to_thread(self._service.prepare, [prompt], params, how, lora=lora_request)
            generation.request_id = name
            return Follower(self._service, [generation])

        started = self._live[name] = asyncio.ensure_future(start())
        try:
            async with aclosing((await started).outputs()) as outputs:
                async for _, output in outputs:
                    yield output
        finally:
            del self._live[name]
            _abort(started)

    def chat(
        self,
        messages: Sequence[Any],
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        **template_options: Any,
    ) -> AsyncGenerator[RequestOutput, None]:
        """`template_options` are `LLM.chat`'s: `chat_template` to `chat_template_kwargs`, and `part_separator`."""
        chat = Conversation(messages, **template_options)
        return self.generate(chat, sampling_params, request_id, lora_request=lora_request)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Its last output has the `finish_reason` "abort". An id that is not running is ignored."""
        for name in [request_id] if isinstance(request_id, str) else request_id:
            if started := self._live.get(name):
                started.get_loop().call_soon_threadsafe(started.add_done_callback, _abort)

    def get_tokenizer(self) -> Any:
        return self._service.tokenizer_for_users()

    def shutdown(self) -> None:
        """Frees the device's memory. Running requests raise."""
        self._service.thread.close()


def _abort(started: asyncio.Future[Follower]) -> None:
    if started.done() and not started.cancelled() and not started.exception():
        started.result().abort()
