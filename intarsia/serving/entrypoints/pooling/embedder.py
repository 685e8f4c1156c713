"""Makes a prompt's embedding by pooling its final hidden states, as the model's folder says."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from intarsia.serving.entrypoints.pooling.pooler import (
    Pooled,
    Pooler,
    common_ending,
    first_given,
    params_for_states,
    states_of,
)
from intarsia.serving.inputs.chat.conversation import Conversation
from intarsia.serving.inputs.prompt.tokenization import Tokenization
from intarsia.serving.pooling.sentence_modules import normalized
from intarsia.serving.service import Service
from intarsia.serving.types.errors import InputError
from intarsia.serving.types.outputs import RequestOutput
from intarsia.serving.types.pooling_params import PoolingParams

# Each value of `pooling` maps to sentence-transformers' name for it. The engine pools these two itself.
_MODES = {"last": ("lasttoken",), "mean": ("mean",)}
_MODES_OF_TYPE = {"LAST": ("lasttoken",), "MEAN": ("mean",), "CLS": ("cls",)}


class Embedder(Pooler):
    task = "embed"
    activity = "Embedding"

    def __init__(
        self,
        service: Service,
        pooling: str | None = None,
        normalize: bool | None = None,
        prompt_name: str | None = None,
    ) -> None:
        """Takes the options of `LLM.embed`. None leaves one to the engine's `pooler_config`, and then to the model."""
        self._service = service
        self._defaults = service.abilities.defaults
        self._model = service.sentence_model
        self._rules = self._model.text
        self._normalize = normalize
        self._is_prefix_named = prompt_name is not None
        self._prefix = self._find_prefix(prompt_name or self._rules.default_prompt_name)
        self._pooling = self._model.pooling
        if pooling is not None or self._defaults.seq_pooling_type:
            self._pooling = replace(self._pooling, modes=self._modes_of(pooling))
        self._prefix_length = self._unpooled_prefix_length()
        self._pooled_from: dict[int, int] = {}  # For each prompt's index, this has the first position that counts.
        self.params = params_for_states(self._states_needed())

    def check(self, options: PoolingParams) -> None:
        super().check(options)
        if None not in (self._normalize, options.use_activation) and self._normalize != options.use_activation:
            raise InputError("use_activation is another name for normalize, and the two differ.", "use_activation")
        dimensions = first_given(options.dimensions, self._defaults.dimensions)
        if dimensions in (None, self._size):
            return
        allowed = self._service.abilities.matryoshka_dimensions
        if allowed is None and not self._model.is_from_modules:
            raise InputError(
                f"dimensions other than the model's {self._size} need a sentence-transformers folder, or is_matryoshka "
                "in hf_overrides.",
                "dimensions",
            )
        if dimensions > self._size:
            raise InputError(f"dimensions is {dimensions}, and the model gives {self._size} numbers.", "dimensions")
        if allowed and dimensions not in allowed:
            raise InputError(f"dimensions must be one of the model's matryoshka_dimensions, {allowed}.", "dimensions")

    def tokenization(self, requested: Tokenization) -> Tokenization:
        """Fills in how the model truncates, where the caller has not said."""
        return replace(
            requested,
            truncate_prompt_tokens=requested.truncate_prompt_tokens or self._rules.max_length,
            truncation_side=requested.truncation_side or self._rules.truncation_side,
            for_pooling=True,
            chat_ending=self._chat_ending(),
        )

    def prepare(self, prompt: Any, index: int) -> Any:
        """Writes a text as the model expects it, and leaves ids and rows alone."""
        fields = {"prompt": prompt} if isinstance(prompt, str) else prompt
        is_text = _is_text(fields)
        if is_text and self._prefix_length:
            self._pooled_from[index] = self._prefix_length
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

    def result(self, output: RequestOutput, index: int, options: PoolingParams) -> Pooled:
        vector = states_of(output, index)
        start = self._pooled_from.pop(index, 0)
        if self.params.return_hidden_states == "all":
            if start >= len(vector):
                raise InputError(f"Prompt {index} has nothing to pool after the model's own prompt.", "prompt")
            vector = self._pooling(vector, start)
        for module in self._model.modules:
            vector = module(vector)

        normalize = first_given(self._normalize, options.use_activation, self._defaults.use_activation)
        if normalize is None and self._model.normalizes:
            # sentence-transformers cuts after its own Normalize. vLLM scales a Matryoshka model's vector anew.
            vector = normalized(vector)
            normalize = self._service.abilities.matryoshka_dimensions is not None
        vector = vector[: self._kept_size(options)]
        if normalize:
            vector = normalized(vector)
        return vector.astype(np.float32)

    @property
    def _size(self) -> int:
        return self._model.size

    def _kept_size(self, options: PoolingParams) -> int:
        return first_given(options.dimensions, self._defaults.dimensions, self._size)

    def _find_prefix(self, name: str | None) -> str:
        if name is None:
            return ""
        if name not in self._rules.prompts:
            names = ", ".join(self._rules.prompts) or "none"
            raise InputError(f"prompt_name names none of the model's prompts; these are: {names}.", "prompt_name")
        return self._rules.prompts[name]

    def _modes_of(self, pooling: str | None) -> tuple[str, ...]:
        if pooling not in (None, *_MODES):
            raise InputError("pooling must be 'last' or 'mean'.", "pooling")
        if len(self._model.pooling.modes) > 1:
            raise InputError("pooling cannot be set for this model, which joins several kinds.", "pooling")
        if pooling is None:
            return _MODES_OF_TYPE[str(self._defaults.seq_pooling_type)]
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
        return common_ending(*(self._service.tokenize(chat, None) for chat in chats))


class TokenEmbedder(Embedder):
    """Gives each position's final hidden state. A text is written as for its embedding, but no module applies."""

    task = "token_embed"

    def result(self, output: RequestOutput, index: int, options: PoolingParams) -> Pooled:
        self._pooled_from.pop(index, None)
        states = states_of(output, index)[:, : self._kept_size(options)]
        if first_given(options.use_activation, self._defaults.use_activation, True):
            return np.stack([normalized(state) for state in states])
        return np.ascontiguousarray(states)

    @property
    def _size(self) -> int:
        return self._service.limits.hidden_size

    def _states_needed(self) -> str:
        return "all"


def _is_text(fields: Any) -> bool:
    if not isinstance(fields, Mapping) or not isinstance(fields.get("prompt"), str):
        return False
    return all(fields.get(name) is None for name in ("prompt_token_ids", "prompt_embeds", "prompt_parts"))
