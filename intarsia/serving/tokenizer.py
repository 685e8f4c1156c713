"""Text to ids and back, safely from any thread."""

import copy
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from tokenizers.decoders import DecodeStream

from intarsia.serving.errors import InputError

# Enough ids to settle how the next one is spaced.
_CONTEXT_IDS = 5


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        import transformers

        try:
            self._original = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self.backend = self._original.backend_tokenizer
        except Exception as error:  # transformers and tokenizers raise bare Exception, among others
            raise ValueError(f"The tokenizer in {folder} cannot be loaded: {error}") from error
        self.backend.no_truncation()
        self.backend.no_padding()
        self.eos_id: int | None = self._original.eos_token_id
        self.added = {token: added.content for token, added in self.backend.get_added_tokens_decoder().items()}
        probe = self.backend.encode("a")
        self.leading_ids: list[int] = probe.ids[: probe.special_tokens_mask.index(0)]
        # Stands for unknown earlier text: SentencePiece drops the leading space of a first token.
        self.anchor = self.encode("a", add_special_tokens=False)
        self.token_text = lru_cache(2**16)(self._token_text)

    @staticmethod
    def is_in(folder: Path) -> bool:
        return any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json"))

    @cached_property
    def for_users(self) -> Any:
        """A copy, since calling a transformers tokenizer changes how its back end truncates and pads."""
        return copy.deepcopy(self._original)

    def encode(self, text: str, add_special_tokens: bool = True, field: str = "prompt") -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"{field} holds a lone surrogate at character {error.start}.", field) from None
        # The batch form releases the interpreter lock.
        return self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def _token_text(self, token: int) -> str:
        before, both = (self.backend.decode(ids, False) for ids in (self.anchor, [*self.anchor, token]))
        return both[len(before) :] if both.startswith(before) else self.backend.decode([token], False)


class TextStream:
    """Decodes ids one at a time, holding back the bytes of a character until it is whole."""

    def __init__(self, tokenizer: Tokenizer, before: list[int], skip_special: bool, space_special: bool = True) -> None:
        self._tokenizer, self._skip_special = tokenizer, skip_special
        self._join_special = not (skip_special or space_special)
        self._after_special = False
        self._held: list[int] = []
        self._context = before[-_CONTEXT_IDS:]
        # Context that is cut inside a character would come out again with the first new text.
        if not before or "\ufffd" in self._decode(self._context):
            self._context = tokenizer.anchor
        self._stream = DecodeStream(ids=self._context, skip_special_tokens=skip_special)

    def add(self, token: int) -> str:
        self._held.append(token)
        try:
            text = self._stream.step(self._tokenizer.backend, token)
        except Exception:  # tokenizers' error when new bytes spoil text that it has already given out
            text = self._decode(self._held)
            self._stream = DecodeStream(skip_special_tokens=self._skip_special)
        if text is not None:
            self._context, self._held = (self._context + self._held)[-_CONTEXT_IDS:], []
        if self._join_special:
            is_special = token in self._tokenizer.added
            text = self._tokenizer.added[token] if is_special and self._after_special else text
            self._after_special = is_special
        return text or ""

    def flush(self) -> str:
        """What is held back, with U+FFFD for an unfinished character."""
        if not self._held:
            return ""
        known, whole = self._decode(self._context), self._decode(self._context + self._held)
        return whole[len(known) :] if whole.startswith(known) else self._decode(self._held)

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.backend.decode(ids, self._skip_special)
