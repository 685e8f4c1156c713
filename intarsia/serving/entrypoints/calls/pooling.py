"""Makes a prompt's embedding by pooling its final hidden states into one vector, as the model's folder says."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from jaxtyping import Float

from intarsia.serving.entrypoints.arguments import as_prompts, count_of, generations_of
from intarsia.serving.entrypoints.collecting import Keeper, collect, in_order, progress_bar
from intarsia.serving.entrypoints.output_stream import OutputStream
from intarsia.serving.inputs.chat.conversation import Conversation
from intarsia.serving.inputs.prompt.tokenization import Tokenization
from intarsia.serving.pooling.sentence_modules import normalized
from intarsia.serving.service import Service
from intarsia.serving.types.display import Count, Tabular, brief, brief_repr
from intarsia.serving.types.errors import InputError
from intarsia.serving.types.outputs import RequestOutput
from intarsia.serving.types.sampling_params import RequestOutputKind, SamplingParams

# Each value of `pooling` maps to sentence-transformers' name for it. The engine pools these two itself.
_MODES = {"last": ("lasttoken",), "mean": ("mean",)}


@dataclass
class EmbeddingOutput:
    """Holds a prompt's pooled hidden states.

    Attributes:
        embedding: The vector. It has as many numbers as the model's hidden size, unless the folder's
            sentence-transformers modules change that.
    """

    embedding: list[float]

    def __repr__(self) -> str:
        return brief_repr(self, embedding=Count.of(self.embedding, "numbers"))


@dataclass
class EmbeddingRequestOutput(Tabular):
    """Holds what `LLM.embed` returns for one prompt.

    Attributes:
        request_id: An id that the engine made up.
        outputs: Holds the vector, as `outputs.embedding`.
        prompt_token_ids: One id for each position of the prompt. It is 0 where a row came without an id.
        num_cached_tokens: How many positions of the prompt came from the prefix cache.
        index: The prompt's place among the prompts of its call, from 0.
    """

    request_id: str
    outputs: EmbeddingOutput
    prompt_token_ids: list[int]
    num_cached_tokens: int
    index: int = 0

    _COLUMNS = ("", "Positions", "Embedding")

    def __repr__(self) -> str:
        return brief_repr(self, prompt_token_ids=Count.of(self.prompt_token_ids, "positions"))

    def _records(self) -> list[tuple[str, ...]]:
        rounded = [round(number, 3) for number in self.outputs.embedding]
        return [(str(self.index), str(len(self.prompt_token_ids)), brief(rounded))]


class Embedder:
    """Turns the prompts of one call into requests, and their outputs into vectors. None leaves an option to the model.

    An embedding is computed as a one-token generation that returns its hidden states. The token is dropped.
    """

    def __init__(self, service: Service, pooling: str | None, normalize: bool | None, prompt_name: str | None) -> None:
        self._service = service
        self._model = service.sentence_model
        self._rules = self._model.text
        self._normalize = normalize
        self._is_prefix_named = prompt_name is not None
        self._prefix = self._find_prefix(prompt_name or self._rules.default_prompt_name)
        self._pooling = self._model.pooling
        if pooling is not None:
            self._pooling = replace(self._pooling, modes=self._modes_of(pooling))
        self._prefix_length = self._unpooled_prefix_length()
        self._pooled_from: list[int] = []  # For each prompt so far, this has the first position that counts.

        self.params = SamplingParams(
            temperature=0,
            max_tokens=1,
            detokenize=False,
            return_hidden_states=self._states_needed(),
            output_kind=RequestOutputKind.FINAL_ONLY,
        )

    def tokenization(self, requested: Tokenization) -> Tokenization:
        """Fills in how the model truncates, where the caller has not said."""
        return replace(
            requested,
            truncate_prompt_tokens=requested.truncate_prompt_tokens or self._rules.max_length,
            truncation_side=requested.truncation_side or self._rules.truncation_side,
            for_pooling=True,
            chat_ending=self._chat_ending(),
        )

    def prepare(self, prompt: Any) -> Any:
        """Writes a text as the model expects it, and leaves ids and rows alone. Call it on each prompt, in order."""
        fields = {"prompt": prompt} if isinstance(prompt, str) else prompt
        is_text = _is_text(fields)
        self._pooled_from.append(self._prefix_length if is_text else 0)
        if isinstance(prompt, Conversation):
            return self._with_system_prefix(prompt)
        if not is_text:
            if self._is_prefix_named:
                raise InputError("prompt_name goes with texts or messages, and not with ids or rows.", "prompt_name")
            return prompt
        if self._rules.chat_options is None:
            return {**fields, "prompt": self._in_case(self._prefix + fields["prompt"])}
        if fields.get("multi_modal_data"):
            return prompt  # Its placeholders show that the caller has applied the template.
        return self._with_system_prefix(self._as_chat(fields["prompt"], fields))

    def vector(self, output: RequestOutput, index: int) -> Float[np.ndarray, " size"]:
        """Makes the embedding of the prompt with this index from its output."""
        sample = output.outputs[0]
        vector = sample.hidden_states
        if vector is None:
            reason = sample.stop_reason or "It was aborted."
            raise InputError(f"Prompt {index}: {reason}")
        if self.params.return_hidden_states == "all":
            start = self._pooled_from[index]
            if start >= len(vector):
                raise InputError(f"Prompt {index} has nothing to pool after the model's own prompt.", "prompt")
            vector = self._pooling(vector, start)
        for module in self._model.modules:
            vector = module(vector)
        if self._normalize is None and self._model.normalizes:
            vector = normalized(vector)
        vector = vector[: self._model.size]  # A folder's truncate_dim comes after its own Normalize.
        if self._normalize:
            vector = normalized(vector)
        return vector.astype(np.float32)

    def _find_prefix(self, name: str | None) -> str:
        if name is None:
            return ""
        if name not in self._rules.prompts:
            names = ", ".join(self._rules.prompts) or "none"
            raise InputError(f"prompt_name names none of the model's prompts; these are: {names}.", "prompt_name")
        return self._rules.prompts[name]

    def _modes_of(self, pooling: str) -> tuple[str, ...]:
        if not isinstance(pooling, str) or pooling not in _MODES:
            raise InputError("pooling must be 'last' or 'mean'.", "pooling")
        if len(self._model.pooling.modes) > 1:
            raise InputError("pooling cannot be set for this model, which joins several kinds.", "pooling")
        return _MODES[pooling]

    def _states_needed(self) -> str:
        if self._pooling.modes == _MODES["last"]:
            return "last"
        if self._pooling.modes == _MODES["mean"] and not self._prefix_length:
            return "mean"
        return "all"

    def _unpooled_prefix_length(self) -> int:
        """Counts the positions that the prefix takes, with any BOS, if the model leaves them out of the pooling."""
        tokenizer = self._service.tokenizer
        is_pooled = self._pooling.includes_prompt or self._rules.chat_options is not None
        if is_pooled or not self._prefix or tokenizer is None:
            return 0
        ids = tokenizer.encode(self._in_case(self._prefix))
        last = tokenizer.added.get(ids[-1])
        if last and last.special:
            return len(ids) - 1
        return len(ids)

    def _in_case(self, text: str) -> str:
        if not self._rules.lowercases:
            return text
        return text.replace("Σ", "σ").lower()  # A tokenizer, unlike Python, makes no final sigma.

    def _as_chat(self, text: str, fields: Mapping[str, Any]) -> Conversation:
        options = dict(self._rules.chat_options or {})
        return Conversation(
            [{"role": "user", "content": text}],
            chat_template=options.pop("chat_template", None),
            add_generation_prompt=options.pop("add_generation_prompt", False),
            chat_template_kwargs=options,
            extras=fields,
        )

    def _with_system_prefix(self, chat: Conversation) -> Conversation:
        if not self._prefix:
            return chat
        return replace(chat, messages=[{"role": "system", "content": self._prefix}, *chat.messages])

    def _chat_ending(self) -> int:
        """Counts the tokens that the chat template writes after any text."""
        if self._rules.chat_options is None or self._service.tokenizer is None:
            return 0
        chats = (self._with_system_prefix(self._as_chat(text, {})) for text in ("a", "b"))
        first, second = (self._service.tokenize(chat, None)[::-1] for chat in chats)
        return next(count for count, token in enumerate(first) if token != second[count])


def _is_text(fields: Any) -> bool:
    if not isinstance(fields, Mapping) or not isinstance(fields.get("prompt"), str):
        return False
    return all(fields.get(name) is None for name in ("prompt_token_ids", "prompt_embeds", "prompt_parts"))


def embed(
    service: Service,
    keeper: Keeper,
    embedder: Embedder,
    given: Any,
    *,
    use_tqdm: Any = True,
    lora_request: Any = None,
    priority: Sequence[int] | None = None,
    tokenization_kwargs: Mapping[str, Any] | None = None,
    mm_processor_kwargs: Mapping[str, Any] | None = None,
    pooling_params: None = None,
) -> list[EmbeddingRequestOutput]:
    """Runs `LLM.embed`. Each prompt is pooled as it ends, so that the hidden states of all are never held at once."""
    if pooling_params is not None:
        raise InputError("embed takes no pooling_params but None. Give it pooling and normalize.", "pooling_params")
    with keeper.keeping() as finished:
        prompts = as_prompts(given)
        total = count_of(prompts, given)
        prepared: Any = map(embedder.prepare, prompts)
        if isinstance(prompts, list):
            prepared = list(prepared)
        tokenization = embedder.tokenization(Tokenization.of(tokenization_kwargs))
        generations = generations_of(
            service, prepared, embedder.params, lora_request, tokenization, mm_processor_kwargs, True, priority
        )
        stream = OutputStream(service, generations)
        collect(stream, partial(_result_of, embedder), finished, progress_bar(use_tqdm, "Embedding", total))
        return in_order(finished)


def _result_of(embedder: Embedder, output: RequestOutput) -> EmbeddingRequestOutput:
    return EmbeddingRequestOutput(
        request_id=output.request_id,
        outputs=EmbeddingOutput(embedder.vector(output, output.index).tolist()),
        prompt_token_ids=output.prompt_token_ids,
        num_cached_tokens=output.num_cached_tokens,
        index=output.index,
    )
