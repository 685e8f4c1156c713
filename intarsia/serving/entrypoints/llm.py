"""Defines `LLM`, which generates from Python with calls that block."""

import os
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from jaxtyping import Float

from intarsia.serving.config.engine import EngineConfig
from intarsia.serving.entrypoints.arguments import as_prompts
from intarsia.serving.entrypoints.calls.beam_search import BeamSearchOutput, search
from intarsia.serving.entrypoints.calls.encoding import embed_tokens, encode_audio, encode_images, encode_videos
from intarsia.serving.entrypoints.calls.generating import generate, open_stream
from intarsia.serving.entrypoints.calls.kv_prefixes import encode_prefix
from intarsia.serving.entrypoints.calls.pooling import classify, embed, encode, score
from intarsia.serving.entrypoints.calls.prompt_view import draw
from intarsia.serving.entrypoints.collecting import Keeper
from intarsia.serving.entrypoints.conversations import conversations_of
from intarsia.serving.entrypoints.pooling.embedder import Embedder
from intarsia.serving.entrypoints.session import Session
from intarsia.serving.inputs.multimodal.images.rows import ImageRows
from intarsia.serving.inputs.multimodal.video.rows import VideoRows
from intarsia.serving.service import ModelConfig, Service
from intarsia.serving.types.beam_params import BeamSearchParams
from intarsia.serving.types.display import PromptStrip, as_call
from intarsia.serving.types.errors import InputError
from intarsia.serving.types.lora_request import LoRARequest
from intarsia.serving.types.outputs import RequestOutput
from intarsia.serving.types.pooling_outputs import (
    ClassificationRequestOutput,
    EmbeddingRequestOutput,
    PoolingRequestOutput,
    ScoringRequestOutput,
)
from intarsia.serving.types.pooling_params import PoolingParams
from intarsia.serving.types.reaching_in import HiddenStatesLayer
from intarsia.serving.types.sampling_params import SamplingParams


class LLM:
    """Runs a model that generates from text, token ids and embedding rows.

    The constructor returns once the model is loaded and everything is compiled. The engine is a thread of this
    process, and any number of threads may call it. Used as a context manager, it closes at the end of the block.

    Args:
        model: A folder, or a name on the Hugging Face hub.
        **engine_args: The keyword arguments of vLLM's `LLM`, such as `dtype` and `max_model_len`. docs/flags.md
            lists them.

    Raises:
        ValueError: If an option is unknown, out of range or not supported, or if the model cannot be loaded.
    """

    def __init__(self, model: Any, **engine_args: Any) -> None:
        self._service = Service(EngineConfig.from_arguments(model=model, **engine_args))
        self._keeper = Keeper()

    def __repr__(self) -> str:
        return as_call(self, self._service.summary())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stops the engine and frees the device's memory.

        Dropping the last reference does the same, but the traceback of a call is one, and a notebook keeps its last.
        Calls that are running, and later calls that need the engine, raise `EngineStoppedError`.
        """
        self._service.close()

    @property
    def partial_outputs(self) -> list[Any]:
        """Returns the outputs that had finished in the latest call that was interrupted or raised, in order.

        That is a call of `generate`, `chat`, `embed`, `classify`, `encode` or `beam_search`, where each output's
        `index` says which prompt it is for; or of a call that encodes media, which works in order. The error has them
        too, as `outputs`.
        A call that returns, or whose input is refused before any output, leaves them as they are.
        """
        return self._keeper.outputs

    @property
    def model_config(self) -> ModelConfig:
        """Returns the model's name, transformers config, context length, hidden size and vocabulary size."""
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
        """Generates from each prompt, and returns when all have finished.

        If the call is interrupted or raises, the rest are aborted, and `partial_outputs` has those that had finished.

        Args:
            prompts: One prompt, or an iterable of them. A prompt is text, ids, rows of shape (T, hidden), or a dict
                such as `{"prompt_embeds": rows}` or `{"prompt_parts": ["text", rows, [1, 2]]}`. docs/prompts.md has
                the rest. A list is checked to its end before any work starts. An iterator is read as the engine needs
                it.
            sampling_params: One for all prompts, or one for each. Default: `get_default_sampling_params()`.
            use_tqdm: Whether to show a progress bar, or a callable like `tqdm` that makes one.
            lora_request: One adapter for all prompts, or an adapter or None for each. Needs `enable_lora`.
            priority: One for each prompt, where lower comes first. It orders one tenant's own requests, and all calls
                from Python are one tenant. Needs the `scheduling_policy` "priority".
            tokenization_kwargs: Any of `add_special_tokens`, `truncate_prompt_tokens` and `truncation_side`.
            mm_processor_kwargs: Options for the image processor. A prompt's own take precedence.

        Returns:
            One output per prompt, in the prompts' order. A sample that fails while it runs does not raise: it is
            logged, and has the `finish_reason` "error".

        Raises:
            InputError: If a prompt or an argument is bad. With an iterator, the prompts before the bad one finish
                first, as they do if the iterator itself raises.
            EngineStoppedError: If the engine has failed or has been closed.
        """
        return generate(
            self._service,
            self._keeper,
            prompts,
            use_tqdm,
            sampling_params=sampling_params,
            lora_request=lora_request,
            priority=priority,
            tokenization_kwargs=tokenization_kwargs,
            mm_processor_kwargs=mm_processor_kwargs,
        )

    def stream(
        self,
        prompts: Any,
        sampling_params: SamplingParams | Iterable[SamplingParams] | None = None,
        *,
        lora_request: LoRARequest | Iterable[LoRARequest | None] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> Generator[RequestOutput, None, None]:
        """Generates from each prompt, and yields outputs as they come. Leaving the loop aborts the rest.

        Args:
            prompts: One prompt, or an iterable of them, as for `generate`. The iterable may be endless.
            sampling_params: One for all prompts, or one for each. Its `output_kind` says what an output holds: all so
                far, what is new, or only the finished result. Default: `get_default_sampling_params()`.
            lora_request: One adapter for all prompts, or an adapter or None for each. Needs `enable_lora`.
            tokenization_kwargs: Any of `add_special_tokens`, `truncate_prompt_tokens` and `truncation_side`.
            mm_processor_kwargs: Options for the image processor. A prompt's own take precedence.

        Returns:
            A generator of outputs. Work starts when it is first read. The outputs of different prompts are
            interleaved, and each has its prompt's `index`.

        Raises:
            InputError: If a prompt or an argument is bad. A later prompt of an iterator raises from the generator,
                once the prompts before it have finished.
            EngineStoppedError: If the engine has failed or has been closed.
        """
        prompts = as_prompts(prompts)
        stream = open_stream(
            self._service, prompts, sampling_params, lora_request, tokenization_kwargs, mm_processor_kwargs
        )
        return stream.outputs()

    def beam_search(
        self,
        prompts: Any,
        params: BeamSearchParams,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        use_tqdm: Any = False,
        concurrency_limit: int | None = None,
    ) -> list[BeamSearchOutput]:
        """Searches for each prompt's likeliest continuations. The beams share the prompt's pages.

        Args:
            prompts: One prompt, or an iterable of them, as for `generate`.
            params: The width and the length of the search.
            lora_request: One adapter for all prompts, or an adapter or None for each. Needs `enable_lora`.
            use_tqdm: Whether to show a progress bar, or a callable like `tqdm` that makes one.
            concurrency_limit: Accepted for vLLM's sake. The engine runs as many searches as it has room for.

        Returns:
            One output per prompt, in the prompts' order.

        Raises:
            InputError: If a prompt or an argument is bad, or if a prompt fails while it runs.
            EngineStoppedError: If the engine has failed or has been closed.
        """
        return search(self._service, self._keeper, prompts, params, lora_request, use_tqdm)

    def session(
        self,
        prompts: Any,
        *,
        lora_request: LoRARequest | None = None,
        steering: list[dict[str, Any]] | None = None,
        hooks: dict[str, Any] | None = None,
        hidden_states_layer: HiddenStatesLayer | None = None,
        seed: int | None = None,
    ) -> Session:
        """Prefills the prompts, and returns them as the sequences of a session, for a loop of your own to feed.

        Args:
            prompts: One prompt, or an iterable of them, as for `generate`.
            lora_request: An adapter for all the sequences. Needs `enable_lora`.
            steering: As in `SamplingParams`. A negative position and the start "generated" count from the end of each
                of these prompts.
            hooks: As in `SamplingParams`.
            hidden_states_layer: Which states `Session.hidden` gives, as in `SamplingParams`.
            seed: The hooks of sequence i get their random keys from `seed + i`. By default the engine assigns seeds.

        Returns:
            The session. Used as a context manager, it closes at the end of the block.

        Raises:
            InputError: If a prompt or an argument is bad, or if a prompt fails while it runs.
            EngineStoppedError: If the engine has failed or has been closed.
        """
        if not isinstance(lora_request, LoRARequest | None):
            raise InputError("lora_request must be one LoRARequest for all of a session's sequences.", "lora_request")
        params = SamplingParams(
            max_tokens=None,
            ignore_eos=True,
            seed=seed,
            steering=steering,
            hooks=hooks,
            return_hidden_states=None if hidden_states_layer is None else "last",
            hidden_states_layer=hidden_states_layer,
        )
        return Session(self._service, self._keeper, prompts, params, lora_request)

    def draw(self, prompt: Any) -> PromptStrip:
        """Shows how the engine would take a prompt now, if it ran alone. The model is not run.

        Args:
            prompt: One prompt as for `generate`, or one list of messages as for `chat`.

        Returns:
            A strip of the prompt's text, rows and images, which marks the cached prefix and the prefill chunks. It
            prints as text, and shows in colour in a notebook.

        Raises:
            InputError: If the prompt is bad.
            EngineStoppedError: If the engine has failed or has been closed.
        """
        return draw(self._service, prompt)

    def chat(
        self,
        messages: Iterable[Any],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: Any = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        priority: Sequence[int] | None = None,
        chat_template: str | os.PathLike[str] | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        *,
        part_separator: str | None = None,
        media_io_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Renders each conversation with the chat template, and generates from it.

        Args:
            messages: One conversation, which is a list of OpenAI-style messages, or an iterable of them. A
                message's content is text, or a list of parts: text, rows, images, audio and more. See docs/chat.md.
            sampling_params: One for all conversations, or one for each. Default: `get_default_sampling_params()`.
            use_tqdm: Whether to show a progress bar, or a callable like `tqdm` that makes one.
            lora_request: One adapter for all conversations, or an adapter or None for each. Needs `enable_lora`.
            priority: One for each prompt, where lower comes first. It orders one tenant's own requests, and all calls
                from Python are one tenant. Needs the `scheduling_policy` "priority".
            chat_template: A Jinja template or its file, in place of the engine's.
            chat_template_content_format: How the template gets a message's content: "string", "openai" for a list of
                parts, or "auto" to go by what the template can show.
            add_generation_prompt: Whether to end with the opening of an assistant's message.
            continue_final_message: Whether to leave the last message open, so that the model continues it. Set
                `add_generation_prompt=False` with it.
            tools: Descriptions of tools, for the template. Calls in the output are not parsed.
            chat_template_kwargs: More variables for the template.
            tokenization_kwargs: Any of `add_special_tokens`, `truncate_prompt_tokens` and `truncation_side`.
            mm_processor_kwargs: Options for the image processor.
            part_separator: What goes between a message's parts, in place of a newline or the template's own choice.
                With "", text and rows follow each other with nothing between.
            media_io_kwargs: Which frames of a video file to take, as in `{"video": {"num_frames": 16}}`.

        Returns:
            One output per conversation, in order.

        Raises:
            InputError: If a message or an argument is bad, or if there is no template or it fails on the messages.
            EngineStoppedError: If the engine has failed or has been closed.
        """
        conversations = conversations_of(
            self._service,
            messages,
            chat_template=chat_template,
            chat_template_content_format=chat_template_content_format,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            tools=tools,
            chat_template_kwargs=chat_template_kwargs,
            extras={"mm_processor_kwargs": mm_processor_kwargs, "media_io_kwargs": media_io_kwargs},
            part_separator=part_separator,
        )
        return self.generate(
            conversations,
            sampling_params,
            use_tqdm=use_tqdm,
            lora_request=lora_request,
            priority=priority,
            tokenization_kwargs=tokenization_kwargs,
        )

    def embed(
        self,
        prompts: Any,
        *,
        pooling: str | None = None,
        normalize: bool | None = None,
        prompt_name: str | None = None,
        **options: Any,
    ) -> list[EmbeddingRequestOutput]:
        """Pools each prompt's final hidden states into one vector.

        A sentence-transformers folder gives the vector that `SentenceTransformer.encode` does, and cuts a long text
        where that does.

        Args:
            prompts: One prompt, or an iterable of them, as for `generate`. A prompt may fill the whole context.
            pooling: "last" for the last position's hidden state, or "mean" for the mean over all positions.
                Default: as the folder's modules say, or "last".
            normalize: Whether to scale each vector to length 1. Default: as the folder's modules say, or True.
            prompt_name: Which of the folder's prompts goes before each text, such as "query".
            **options: `pooling_params`, and the keyword-only arguments of `generate`. Here, truncation keeps a prompt's
                beginning unless `truncation_side` says otherwise.

        Returns:
            One output per prompt, in order, with its vector in `outputs.embedding`.

        Raises:
            InputError: If a prompt or an argument is bad, or if a prompt fails while it runs.
            EngineStoppedError: If the engine has failed or has been closed.
        """
        embedder = Embedder(self._service, pooling, normalize, prompt_name)
        return embed(self._service, self._keeper, embedder, prompts, **options)

    def classify(self, prompts: Any, **options: Any) -> list[ClassificationRequestOutput]:
        """Gives each prompt the probabilities of the head's labels, or a reward. See docs/scoring.md.

        Args:
            prompts: One prompt, or an iterable of them, as for `generate`. A list of messages is a prompt too.
            **options: As for `embed`.

        Returns:
            One output per prompt, in order, with its labels' values in `outputs.probs`.

        Raises:
            InputError: If the model has no such head, if a prompt or an argument is bad, or if a prompt fails.
            EngineStoppedError: If the engine has failed or has been closed.
        """
        return classify(self._service, self._keeper, prompts, **options)

    def score(self, data_1: Any, data_2: Any, /, **options: Any) -> list[ScoringRequestOutput]:
        """Scores documents against queries, by a head with one label or by the cosine of their embeddings.

        Args:
            data_1: One query for all documents, or a list with one for each. A query is text, ids, rows, a picture or
                `{"content": parts}`.
            data_2: One document or a list of them, in the same forms.
            **options: As for `embed`. `chat_template`, `instruction` and `chat_template_kwargs` are for the score
                template, which docs/scoring.md describes.

        Returns:
            One output per document, in order, with its score in `outputs.score`.

        Raises:
            InputError: If the model gives no scores, if a pair or an argument is bad, or if a pair fails.
            EngineStoppedError: If the engine has failed or has been closed.
        """
        return score(self._service, data_1, data_2, **options)

    def encode(
        self,
        prompts: Any,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        *,
        pooling_task: str | None = None,
        **options: Any,
    ) -> list[PoolingRequestOutput]:
        """Runs any pooling task, such as a reward for each position or each step.

        Args:
            prompts: One prompt, or an iterable of them, as for `classify`.
            pooling_params: One for all prompts, or one for each.
            pooling_task: "embed", "classify", "token_embed" or "token_classify". Default: the model's own.
            **options: The keyword-only arguments of `generate`.

        Returns:
            One output per prompt, in order, with an array in `outputs.data`.

        Raises:
            InputError: If the model cannot do the task, if a prompt or an argument is bad, or if a prompt fails.
            EngineStoppedError: If the engine has failed or has been closed.
        """
        return encode(self._service, self._keeper, prompts, pooling_params, pooling_task, **options)

    def embed_tokens(
        self, text_or_ids: Any, *, add_special_tokens: bool = True, lora_request: LoRARequest | None = None
    ) -> Any:
        """Looks tokens up in the model's embedding table. As `prompt_embeds`, the rows act as the tokens would.

        Args:
            text_or_ids: A text, a list of token ids, or a list of texts.
            add_special_tokens: Whether a text gets the tokenizer's special tokens, such as BOS. Ids are used as given.
            lora_request: An adapter whose changes to the table apply, for rows that are to be used with it.

        Returns:
            One row per token: a float32 array of shape (T, hidden). A list of texts gives a list of those.

        Raises:
            InputError: If an id is outside the vocabulary, or if a text is given and no tokenizer is loaded.
            EngineStoppedError: If the engine has failed or has been closed.
        """
        return embed_tokens(self._service, text_or_ids, add_special_tokens, lora_request)

    def encode_images(
        self,
        images: Any,
        *,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        lora_request: LoRARequest | None = None,
        return_scores: bool = False,
    ) -> list[ImageRows]:
        """Runs the vision tower alone, so that an image's rows can be stored or pruned before they go into a prompt.

        Args:
            images: One picture or a list of them. Each is a PIL image, an array of pixels or a file's bytes.
            mm_processor_kwargs: Options for the image processor.
            lora_request: An adapter whose changes to the tower and its projector apply.
            return_scores: Whether to fill in `ImageRows.scores`, by which rows can be ranked for pruning.

        Returns:
            For each picture, the rows that it would have in a prompt, with their layout. A single picture gives a
            list of one.

        Raises:
            InputError: If the model takes no images, or if a picture or an option is bad.
            EngineStoppedError: If the engine has failed or has been closed.
        """
        options = mm_processor_kwargs or {}
        return encode_images(self._service, self._keeper, images, options, lora_request, return_scores)

    def encode_videos(
        self,
        videos: Any,
        *,
        media_io_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        lora_request: LoRARequest | None = None,
        return_scores: bool = False,
    ) -> list[VideoRows]:
        """Runs the vision tower alone, so that a video's rows can be stored or pruned before they go into a prompt.

        Args:
            videos: One video or a list of them. Each is a file's `pathlib.Path` or bytes, `(frames, seconds)`, or
                `(frames, metadata)`. See docs/video.md.
            media_io_kwargs: Which frames of a file to take, as in `{"video": {"num_frames": 16}}`.
            mm_processor_kwargs: Options for the video processor.
            lora_request: An adapter whose changes to the tower and its projector apply.
            return_scores: Whether to fill in `VideoRows.scores`, by which rows can be ranked for pruning.

        Returns:
            For each video, all its rows with their places and times, whatever `video_pruning_rate` is. A single video
            gives a list of one.

        Raises:
            InputError: If the model takes no videos, or if a video or an option is bad.
            EngineStoppedError: If the engine has failed or has been closed.
        """
        options = media_io_kwargs, mm_processor_kwargs
        return encode_videos(self._service, self._keeper, videos, *options, lora_request, return_scores)

    def encode_audio(
        self, audio: Any, *, lora_request: LoRARequest | None = None
    ) -> list[Float[np.ndarray, "rows hidden"]]:
        """Runs the audio encoder alone, so that a clip's rows can be stored or changed before they go into a prompt.

        Args:
            audio: One clip or a list of them. Each is `(samples, rate)`, samples at the model's rate, or the bytes
                of a file.
            lora_request: An adapter whose changes to the tower and its projector apply.

        Returns:
            For each clip, the rows that it would have in a prompt: a float32 array of shape (N, hidden), which can
            stand for the clip. A single clip gives a list of one.

        Raises:
            InputError: If the model takes no audio, or if a clip is bad.
            EngineStoppedError: If the engine has failed or has been closed.
        """
        return encode_audio(self._service, self._keeper, audio, lora_request)

    def encode_prefix(
        self,
        prompts: Any,
        *,
        use_tqdm: Any = False,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[dict[str, Any]]:
        """Computes each prompt's keys and values, which can be stored, cut or trained, and then open other prompts.

        Args:
            prompts: One prompt, or an iterable of them, as for `generate`.
            use_tqdm: Whether to show a progress bar, or a callable like `tqdm` that makes one.
            lora_request: One adapter for all prompts, or an adapter or None for each. Needs `enable_lora`.
            tokenization_kwargs: Any of `add_special_tokens`, `truncate_prompt_tokens` and `truncation_side`.

        Returns:
            For each prompt, the part `{"type": "kv_prefix", "keys": keys, "values": values}`. Both arrays are float32
            of shape (layers, kv_heads, T, head_dim), as in transformers' cache. A single prompt gives a list of one.

        Raises:
            InputError: If the model takes no KV prefix, if a prompt is bad, or if one fails while it runs.
            EngineStoppedError: If the engine has failed or has been closed.
        """
        return encode_prefix(self._service, self._keeper, prompts, use_tqdm, lora_request, tokenization_kwargs)

    def get_tokenizer(self) -> Any:
        """Returns the model's transformers tokenizer. It is a copy, so changing it does not affect the engine.

        Raises:
            ValueError: If no tokenizer is loaded.
        """
        return self._service.tokenizer_for_users()

    def get_default_sampling_params(self) -> SamplingParams:
        """Returns what `generate` uses when it is given none: the model's generation config, with any overrides."""
        return self._service.default_params()

    def reset_prefix_cache(self) -> bool:
        """Makes sure that no later prompt reuses the pages or encoded rows of an earlier one. Running requests go on.

        Returns:
            Always True. vLLM returns False where the reset fails.

        Raises:
            EngineStoppedError: If the engine has failed or has been closed.
        """
        self._service.control.reset_caches()
        return True

    def update_weights(self, source: Any, *, encoder: str | None = None, hook: str | None = None) -> None:
        """Replaces weights of the running model, an encoder or a hook, and returns once they serve.

        Requests that have been submitted finish on the old weights first, and later ones wait. Nothing that was cached
        is used afterwards. The weights are replaced a block at a time, so the model is never held twice.

        Args:
            source: A folder with the whole model; a torch model; a mapping or iterable of (name, array) for any of
                its tensors, such as `named_parameters()`; or the tree of `load_differentiable`. Leave it unchanged
                until the call returns. docs/training.md has the forms for an encoder.
            encoder: The name of one of the engine's `encoders`, to update that and not the model.
            hook: The name of one of the engine's `hooks`, to give it a tree like its `weights`. The call then waits for
                no request and empties no cache.

        Raises:
            InputError: If anything is wrong with the source. Nothing has changed then.
            EngineStoppedError: If the engine has failed or has been closed.
        """
        self._service.update_weights(source, encoder, hook)

    def sleep(self, level: int = 1, mode: str = "abort") -> None:
        """Frees the KV cache and moves the weights to the host, so that a trainer can use the device.

        Until `wake_up`, whatever needs the device raises `AsleepError`. Adapters, soft prompts and sessions are kept.

        Args:
            level: 1 or 2. Both keep a copy of the weights on the host, where vLLM's level 2 discards them.
            mode: What becomes of the requests that have been submitted. "abort" ends them, "wait" lets them finish,
                and with "keep" they go on after `wake_up`.

        Raises:
            InputError: If the level or the mode is none of those.
        """
        self._service.sleep.sleep(level, mode)

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Takes back the memory that `sleep` gave up. Nothing is compiled.

        Args:
            tags: "weights", "kv_cache", or by default both. With the weights alone, `update_weights` works.

        Raises:
            AsleepError: If the device has too little free memory. The call may be repeated.
        """
        self._service.sleep.wake_up(tags)

    def is_sleeping(self) -> bool:
        """Returns True from `sleep` until both the weights and the cache are awake."""
        return self._service.sleep.is_sleeping

    def load_lora_adapter(self, lora_name: str, source: Any, *, config: Any = None, load_inplace: bool = False) -> None:
        """Loads an adapter, which requests then name with `LoRARequest(lora_name)`. Needs `enable_lora`.

        Args:
            lora_name: Any name.
            source: A PEFT folder or its name on the hub, a `PeftModel`, or a mapping of its adapter's tensors.
            config: For such a mapping: a `LoraConfig`, or the dict of its adapter_config.json.
            load_inplace: Whether it may replace an adapter of that name. Running requests keep the old one.

        Raises:
            InputError: If the adapter cannot be used, or if the name is taken.
        """
        self._service.adapters.load(lora_name, source, config, load_inplace)

    def unload_lora_adapter(self, lora_name: str) -> None:
        """Removes an adapter that has a name. Running requests keep it until they end.

        Args:
            lora_name: As given to `load_lora_adapter`, or in `lora_modules`.

        Raises:
            InputError: If there is none of that name.
        """
        self._service.adapters.unload(lora_name)

    def load_soft_prompt(self, name: str, source: Any, *, load_inplace: bool = False) -> None:
        """Loads rows that prompts then name with the part `{"type": "soft_prompt", "name": name}`.

        Args:
            name: Any name.
            source: An array of (rows, hidden), a `kv_prefix` part, a file of either, or a PEFT folder of prompt tuning
                or prefix tuning.
            load_inplace: Whether it may replace a soft prompt of that name. Running requests keep the old one.

        Raises:
            InputError: If the rows are bad, or if the name is taken.
        """
        self._service.soft_prompts.load(name, source, load_inplace)

    def unload_soft_prompt(self, name: str) -> None:
        """Removes a soft prompt. Running requests keep it until they end.

        Args:
            name: As given to `load_soft_prompt`, or in `soft_prompts`.

        Raises:
            InputError: If there is none of that name.
        """
        self._service.soft_prompts.unload(name)
