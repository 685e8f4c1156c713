"""Defines `AsyncLLM`, which generates on an event loop, for those who build their own server."""

import asyncio
import uuid
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any, Self

from intarsia.serving.config.engine import EngineConfig
from intarsia.serving.entrypoints.async_output_stream import AsyncOutputStream
from intarsia.serving.entrypoints.calls.pooling import as_pooling_output
from intarsia.serving.entrypoints.conversations import conversation_of
from intarsia.serving.entrypoints.input_stream import InputStream
from intarsia.serving.entrypoints.pooling.pooler import as_pooling_prompt, checked_options
from intarsia.serving.entrypoints.pooling.tasks import pooler_for
from intarsia.serving.entrypoints.snapshot import snapshot
from intarsia.serving.inputs.caller import ANONYMOUS
from intarsia.serving.inputs.prompt.tokenization import Tokenization
from intarsia.serving.output_processor.generation import Generation
from intarsia.serving.service import ModelConfig, Service
from intarsia.serving.thread_pools.off_loop import control_off_loop, load_off_loop, prepare_off_loop
from intarsia.serving.types.display import as_call
from intarsia.serving.types.errors import InputError
from intarsia.serving.types.lora_request import LoRARequest
from intarsia.serving.types.outputs import RequestOutput, output_of_unread_prompt
from intarsia.serving.types.pooling_outputs import PoolingRequestOutput
from intarsia.serving.types.pooling_params import PoolingParams
from intarsia.serving.types.sampling_params import SamplingParams
from intarsia.serving.updates.control import check_pause_options

_Stream = AsyncOutputStream | InputStream


class AsyncEngineArgs(SimpleNamespace):
    """Holds `model` and the other keyword arguments of `LLM` as attributes, for `AsyncLLM.from_engine_args`.

    It exists so that code written for vLLM runs unchanged. The arguments are checked when the engine starts.
    """


class AsyncLLM:
    """Runs a model, and streams its outputs to coroutines. Any number of tasks and event loops may share one.

    The constructor blocks until the model is loaded and everything is compiled.

    Args:
        model: A folder, or a name on the Hugging Face hub.
        **engine_args: The same keyword arguments as for `LLM`. docs/flags.md lists them. As in a server, an engine
            without a `seed` draws one at random.

    Raises:
        ValueError: If an option is unknown, out of range or not supported, or if the model cannot be loaded.
    """

    def __init__(self, model: Any, **engine_args: Any) -> None:
        self._service = Service(EngineConfig.of_server(model=model, **engine_args))
        # Each request's id maps to a future, so that it can be aborted while its prompt is still being prepared.
        self._streams: dict[str, asyncio.Future[_Stream]] = {}

    def __repr__(self) -> str:
        return as_call(self, self._service.summary())

    @classmethod
    def from_engine_args(cls, engine_args: AsyncEngineArgs) -> Self:
        """Starts an engine in vLLM's way. It blocks and raises as the constructor does.

        Args:
            engine_args: The constructor's arguments, with `model` among them.

        Returns:
            The running engine.
        """
        return cls(**vars(engine_args))

    @property
    def model_config(self) -> ModelConfig:
        """Returns the model's name, transformers config, context length, hidden size and vocabulary size."""
        return self._service.model_config

    def generate(
        self,
        prompt: Any,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Generates from one prompt. Cancelling the task or closing the generator aborts the request.

        The prompt's arrays are copied by this call, so they may be changed as soon as it has returned.

        Args:
            prompt: Text, a list of ids, or a dict, as for `LLM.generate`. Or an async iterator of `StreamingInput`:
                each piece then gets an output with a `finish_reason`, and only the very last has `finished`.
            sampling_params: Its `output_kind` says what each output holds. Default: the model's generation config,
                with any overrides.
            request_id: The name by which `abort` finds the request. Default: a random one.
            lora_request: The adapter to use. Needs `enable_lora`.
            tokenization_kwargs: Any of `add_special_tokens`, `truncate_prompt_tokens` and `truncation_side`.
            priority: Lower comes first. It orders one tenant's own requests, and all calls from Python are one tenant.
                Needs the `scheduling_policy` "priority".

        Returns:
            An async generator of outputs, until one has `finished`. A slow reader gets fewer outputs, with more new
            tokens each. The errors below are raised as it is read.

        Raises:
            InputError: If the prompt or an argument is bad, or if a request with this id is still running.
            EngineStoppedError: If the engine has failed or has been shut down.
        """
        params = sampling_params or self._service.default_params()
        return self._generate(
            snapshot(prompt), snapshot(params), request_id, lora_request, tokenization_kwargs, priority
        )

    async def _generate(
        self,
        prompt: Any,
        params: SamplingParams,
        request_id: str | None,
        lora_request: LoRARequest | None,
        tokenization_kwargs: Mapping[str, Any] | Tokenization | None,
        priority: int,
        watch: Callable[[Generation], None] | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        params = replace(params)  # Copying runs the checks again, for fields that were set after construction.
        tokenization = Tokenization.of(tokenization_kwargs)
        if not request_id:
            request_id = uuid.uuid4().hex  # A counter could collide with the ids of a caller who also counts.
        if request_id in self._streams:
            raise InputError(f"The request_id {request_id!r} is already running.", "request_id")

        pending_stream = asyncio.ensure_future(
            self._open_stream(request_id, prompt, params, tokenization, lora_request, priority, watch)
        )
        self._streams[request_id] = pending_stream
        del prompt  # The engine has its own copy of the rows, once it has read them.
        try:
            await asyncio.wait([pending_stream])
            if pending_stream.cancelled():
                yield output_of_unread_prompt(request_id, params.n)
                return
            async with aclosing(pending_stream.result().outputs()) as outputs:
                async for _, output in outputs:
                    yield output
        finally:
            del self._streams[request_id]
            _abort(pending_stream)

    def chat(
        self,
        messages: Sequence[Any],
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        **template_options: Any,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Renders one conversation with the chat template, and generates from it.

        Args:
            messages: A list of OpenAI-style messages, as for `LLM.chat`.
            sampling_params: As for `generate`.
            request_id: The name by which `abort` finds the request. Default: a random one.
            lora_request: The adapter to use. Needs `enable_lora`.
            **template_options: Any of `chat_template`, `chat_template_content_format`, `add_generation_prompt`,
                `continue_final_message`, `tools`, `chat_template_kwargs` and `part_separator`, as for `LLM.chat`.

        Returns:
            An async generator of outputs, which yields and raises as that of `generate` does.

        Raises:
            TypeError: If a template option is unknown.
            InputError: If `chat_template` is a path, and its file holds no template.
        """
        conversation = conversation_of(self._service, messages, **template_options)
        return self.generate(conversation, sampling_params, request_id, lora_request=lora_request)

    def encode(
        self,
        prompt: Any,
        pooling_params: PoolingParams | None = None,
        request_id: str | None = None,
        lora_request: LoRARequest | None = None,
        *,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        priority: int = 0,
    ) -> AsyncGenerator[PoolingRequestOutput, None]:
        """Runs a pooling task on one prompt, as `LLM.encode` does. Cancelling the task aborts the request.

        Args:
            prompt: Text, a list of ids, a dict or a list of messages. Its arrays are copied by this call.
            pooling_params: Its `task` says what to compute. Default: the model's own task.
            request_id: The name by which `abort` finds the request. Default: a random one.
            lora_request: The adapter to use. Needs `enable_lora`.
            tokenization_kwargs: Any of `add_special_tokens`, `truncate_prompt_tokens` and `truncation_side`.
            priority: As for `generate`.

        Returns:
            An async generator of one output. The errors below are raised as it is read.

        Raises:
            InputError: If the model cannot do the task, if an argument is bad, or if the request fails or is aborted.
            EngineStoppedError: If the engine has failed or has been shut down.
        """
        return self._encode(
            snapshot(prompt), snapshot(pooling_params), request_id, lora_request, tokenization_kwargs, priority
        )

    async def _encode(
        self,
        prompt: Any,
        pooling_params: PoolingParams | None,
        request_id: str | None,
        lora_request: LoRARequest | None,
        tokenization_kwargs: Mapping[str, Any] | None,
        priority: int,
    ) -> AsyncGenerator[PoolingRequestOutput, None]:
        if isinstance(prompt, AsyncIterable):
            raise InputError("encode takes a whole prompt, and no stream of inputs.", "prompt")
        pooler = pooler_for(self._service, getattr(pooling_params, "task", None))
        options = checked_options(pooler, pooling_params)
        prompt = pooler.prepare(as_pooling_prompt(prompt, {}), index=0)
        tokenization = pooler.tokenization(Tokenization.of(tokenization_kwargs))
        watch = partial(pooler.watch, index=0, options=options)
        outputs = self._generate(prompt, pooler.params, request_id, lora_request, tokenization, priority, watch)
        async with aclosing(outputs):
            async for output in outputs:
                # A head on every position of a long prompt would block the event loop.
                yield as_pooling_output(output, await asyncio.to_thread(pooler.result, output, 0, options))

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Ends requests early, without waiting for them. Their last outputs have the `finish_reason` "abort".

        Args:
            request_id: One id, or several. An id that is not running is ignored.
        """
        request_ids = [request_id] if isinstance(request_id, str) else request_id
        for one_id in request_ids:
            pending_stream = self._streams.get(one_id)
            if pending_stream is None:
                continue
            # The request may belong to another event loop, and may not have been submitted yet.
            pending_stream.get_loop().call_soon_threadsafe(_abort, pending_stream)

    async def pause_generation(self, *, mode: str = "abort", clear_cache: bool = True, **unknown: Any) -> None:
        """Holds new requests back until `resume_generation`, and returns once the engine stands still.

        Args:
            mode: What becomes of the requests that have been submitted. "abort" ends them, "wait" lets them finish, and
                "keep" freezes them.
            clear_cache: Whether to empty the prefix cache and the encoder cache. Frozen requests then compute their
                positions again when they go on.
            **unknown: Is refused by name.

        Raises:
            InputError: If the mode is none of those.
        """
        check_pause_options(unknown)
        await control_off_loop(partial(self._service.control.pause, mode, clear_cache))

    async def resume_generation(self) -> None:
        """Ends a pause, if there is one."""
        await control_off_loop(self._service.control.resume)

    async def is_paused(self) -> bool:
        """Returns True between `pause_generation` and `resume_generation`."""
        return self._service.control.is_paused

    async def sleep(self, level: int = 1, mode: str = "abort") -> None:
        """Frees the device's memory, as `LLM.sleep` does.

        Args:
            level: 1 or 2, which are the same here.
            mode: What becomes of the requests that have been submitted, as in `pause_generation`.
        """
        await load_off_loop(partial(self._service.sleep.sleep, level, mode))

    async def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Takes that memory back, as `LLM.wake_up` does.

        Args:
            tags: "weights", "kv_cache", or by default both.
        """
        await load_off_loop(partial(self._service.sleep.wake_up, tags))

    async def is_sleeping(self) -> bool:
        """Returns True from `sleep` until both the weights and the cache are awake."""
        return self._service.sleep.is_sleeping

    async def reset_prefix_cache(self) -> bool:
        """Makes sure that no later prompt reuses pages or rows, as `LLM.reset_prefix_cache` does. Returns True."""
        await control_off_loop(self._service.control.reset_caches)
        return True

    async def update_weights(self, source: Any, *, encoder: str | None = None, hook: str | None = None) -> None:
        """Replaces weights of the running model, an encoder or a hook, as `LLM.update_weights` does.

        If the call is cancelled, nothing changes, unless the writing has begun. In that case the cancellation is raised
        once the new weights serve.

        Args:
            source: A folder with the whole model; a torch model; a mapping or iterable of (name, array) for any of
                its tensors, such as `named_parameters()`; or the tree of `load_differentiable`. Leave it unchanged
                until the call returns. docs/training.md has the forms for an encoder.
            encoder: The name of one of the engine's `encoders`, to update that and not the model.
            hook: The name of one of the engine's `hooks`, likewise.

        Raises:
            InputError: If anything is wrong with the source. Nothing has changed then.
            EngineStoppedError: If the engine has failed or has been closed.
        """
        await load_off_loop(partial(self._service.update_weights, source, encoder, hook))

    async def load_lora_adapter(
        self, lora_name: str, source: Any, *, config: Any = None, load_inplace: bool = False
    ) -> None:
        """Loads an adapter that requests can then name, as `LLM.load_lora_adapter` does.

        Args:
            lora_name: Any name.
            source: A PEFT folder or its name on the hub, a `PeftModel`, or a mapping of its adapter's tensors.
            config: For such a mapping: a `LoraConfig`, or the dict of its adapter_config.json.
            load_inplace: Whether it may replace an adapter of that name. Running requests keep the old one.

        Raises:
            InputError: If the adapter cannot be used, or if the name is taken.
        """
        await load_off_loop(partial(self._service.adapters.load, lora_name, snapshot(source), config, load_inplace))

    async def unload_lora_adapter(self, lora_name: str) -> None:
        """Removes an adapter that has a name, as `LLM.unload_lora_adapter` does.

        Args:
            lora_name: As given to `load_lora_adapter`, or in `lora_modules`.

        Raises:
            InputError: If there is none of that name.
        """
        self._service.adapters.unload(lora_name)

    async def load_soft_prompt(self, name: str, source: Any, *, load_inplace: bool = False) -> None:
        """Loads rows that prompts can then name, as `LLM.load_soft_prompt` does.

        Args:
            name: Any name.
            source: An array of (rows, hidden), a tensor file, or a PEFT folder of prompt tuning.
            load_inplace: Whether it may replace a soft prompt of that name. Running requests keep the old one.

        Raises:
            InputError: If the rows are bad, or if the name is taken.
        """
        await load_off_loop(partial(self._service.soft_prompts.load, name, snapshot(source), load_inplace))

    async def unload_soft_prompt(self, name: str) -> None:
        """Removes a soft prompt, as `LLM.unload_soft_prompt` does.

        Args:
            name: As given to `load_soft_prompt`, or in `soft_prompts`.

        Raises:
            InputError: If there is none of that name.
        """
        self._service.soft_prompts.unload(name)

    def get_tokenizer(self) -> Any:
        """Returns the model's transformers tokenizer. It is a copy, so changing it does not affect the engine.

        Raises:
            ValueError: If no tokenizer is loaded.
        """
        return self._service.tokenizer_for_users()

    def shutdown(self) -> None:
        """Stops the engine and frees the device's memory. Running and later requests raise `EngineStoppedError`."""
        self._service.close()

    async def _open_stream(
        self,
        request_id: str,
        prompt: Any,
        params: SamplingParams,
        tokenization: Tokenization,
        lora: LoRARequest | None,
        priority: int,
        watch: Callable[[Generation], None] | None,
    ) -> _Stream:
        if isinstance(prompt, AsyncIterable):
            return InputStream(self._service, prompt, request_id, params, tokenization, lora, priority)
        # Tokenizing and decoding images would block the event loop.
        prepare = partial(self._service.prepare, [prompt], params, tokenization, ANONYMOUS, lora, priority)
        [generation] = await prepare_off_loop(prepare)
        generation.request_id = request_id
        if watch:
            watch(generation)
        return AsyncOutputStream(self._service, [generation])


def _abort(pending_stream: asyncio.Future[_Stream]) -> None:
    """Aborts a request, or the reading of its prompt, which may be waiting for an encoder."""
    if not pending_stream.done():
        pending_stream.cancel()
    elif not pending_stream.cancelled() and not pending_stream.exception():
        pending_stream.result().abort()
