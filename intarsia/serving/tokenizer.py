"""Text to ids and back, safely from any thread."""

import copy
import re
import secrets
import threading
from contextlib import nullcontext
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers.decoders import DecodeStream

from intarsia.serving.errors import InputError

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
# Enough ids to settle how the next one is spaced.
_CONTEXT_IDS = 5
# Bytes that make no character for this long never will, and holding them costs a decode of all at each step.
_MOST_HELD = 32
# Tokenizing takes up to 260 bytes a character.
_LONG_TEXT, _one_long_text = 2**17, threading.Lock()
# Byte-level BPE spells a byte as itself if that is visible, and the others as the characters from 256 on.
_INVISIBLE = [*range(33), *range(127, 161), 173]
_BYTE_OF = {chr(byte): byte for byte in range(256)} | {chr(256 + at): byte for at, byte in enumerate(_INVISIBLE)}


class Tokenizer:
    def __init__(self, folder: Path, hub_name: str | None = None) -> None:
        try:
            self._original = _load(folder, hub_name)
            self.backend = self._original.backend_tokenizer
        except Exception as error:  # transformers and tokenizers raise bare Exception, among others
            raise ValueError(f"The tokenizer in {folder} cannot be loaded: {error}") from error
        self.backend.no_truncation()
        self.backend.no_padding()
        self.eos_id: int | None = self._original.eos_token_id
        self.bos_text: str | None = self._original.bos_token
        self.chat_template = self._original.chat_template
        self.added = self.backend.get_added_tokens_decoder()
        probe = self.backend.encode("a")
        self.leading_ids: list[int] = probe.ids[: probe.special_tokens_mask.index(0)]
        # Stands for unknown earlier text: SentencePiece drops the leading space of a first token.
        self.anchor = self.encode("a", add_special_tokens=False)
        self.token_text = lru_cache(2**16)(self._token_text)

    @staticmethod
    def is_in(folder: Path) -> bool:
        return any((folder / name).exists() for name in _VOCABULARIES)

    @cached_property
    def for_users(self) -> Any:
        """A copy, since calling a transformers tokenizer changes how its back end truncates and pads."""
        return copy.deepcopy(self._original)

    def encode(self, text: str, add_special_tokens: bool = True, field: str = "prompt") -> list[int]:
        return _encode(self.backend, text, add_special_tokens, field)

    def encode_around(self, texts: list[str], add_special_tokens: bool, field: str) -> list[list[int]]:
        """Each text's ids, as they are with a special token between neighbours. Alone, a text may gain a space."""
        if len(texts) == 1:
            return [self.encode(texts[0], add_special_tokens, field)]
        backend, gap = self._with_gap
        stretches: list[list[int]] = [[]]
        for token in _encode(backend, backend.id_to_token(gap).join(texts), add_special_tokens, field):
            stretches.append([]) if token == gap else stretches[-1].append(token)
        return stretches

    def apply_chat_template(self, messages: list[dict[str, Any]], template: str, options: dict[str, Any]) -> str:
        # Not the tokenizer's own method, where an option could be taken for one of its arguments.
        from transformers.utils.chat_template_utils import render_jinja_template

        fixed = {"conversations": [messages], "chat_template": template, "return_assistant_tokens_mask": False}
        return render_jinja_template(**self._original.special_tokens_map | options | fixed)[0][0]

    @cached_property
    def _with_gap(self) -> tuple[Any, Any]:
        """A copy with one more token, which nobody can type and the model cannot produce."""
        backend, name = tokenizers.Tokenizer.from_str(self.backend.to_str()), f"<{secrets.token_hex(8)}>"
        backend.add_special_tokens([tokenizers.AddedToken(name, normalized=False, special=True)])
        return backend, backend.token_to_id(name)

    def token_bytes(self, token: int) -> bytes:
        """Also of a token that is part of a character."""
        if "\ufffd" not in (text := self.token_text(token)):
            return text.encode()
        name = self.backend.id_to_token(token)
        if re.fullmatch(r"<0x[0-9A-F]{2}>", name):
            return bytes.fromhex(name[3:5])
        return bytes(map(_BYTE_OF.__getitem__, name)) if set(name) <= _BYTE_OF.keys() else text.encode()

    def surely_exceeds(self, text: str, tokens: int) -> bool:
        """Tells a text that is far too long without the seconds that tokenizing it would take."""
        return len(text) > 8 * tokens and len(text) > self._longest_token * tokens

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.backend.get_vocab()))

    def _token_text(self, token: int) -> str:
        before, both = (self.backend.decode(ids, False) for ids in (self.anchor, [*self.anchor, token]))
        return both[len(before) :] if both.startswith(before) else self.backend.decode([token], False)


def _load(folder: Path, hub_name: str | None) -> Any:
    import transformers

    # Where mistral_common is installed, transformers would pick a class that has no `tokenizers` back end.
    options: dict[str, Any] = {"trust_remote_code": False, "mistral_format": False}
    if hub_name is None:
        return transformers.AutoTokenizer.from_pretrained(folder, **options)
    # By name, since transformers knows some repositories whose files name the wrong tokenizer class.
    # The folder is CACHE/REPOSITORY/snapshots/COMMIT.
    options |= {"cache_dir": folder.parents[2], "revision": folder.name, "local_files_only": True}
    return transformers.AutoTokenizer.from_pretrained(hub_name, **options)


def _encode(backend: Any, text: str, add_special_tokens: bool, field: str) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{field} holds a lone surrogate at character {error.start}.", field) from None
    # The batch form releases the interpreter lock.
    with _one_long_text if len(text) > _LONG_TEXT else nullcontext():
        return backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids


class TextStream:
    """Decodes ids one at a time, holding back the bytes of a character until it is whole."""

    _stream: DecodeStream
    _context: list[int]
    _held: list[int]

    def __init__(self, tokenizer: Tokenizer, before: list[int], skip_special: bool, space_special: bool = True) -> None:
        self._tokenizer, self._skip_special = tokenizer, skip_special
        self._join_special = not (skip_special or space_special)
        self._after_special = False
        # A prompt of ids may end inside a character: its last ids are then held, as if just generated.
        ends = range(len(before), max(len(before) - 4, -1), -1)
        end = next(
            (end for end in ends if not self._decode(before[max(end - 4, 0) : end]).endswith("\ufffd")), len(before)
        )
        self._restart(before[max(end - _CONTEXT_IDS, 0) : end])
        self._in_prompt = ""
        shown = "".join(map(self.add, before[end:]))
        self._in_prompt = self._decode(before[end:]).removeprefix(shown).rstrip("\ufffd")

    def add(self, token: int) -> str:
        added = self._tokenizer.added.get(token)
        if added and added.special and self._skip_special:
            return ""
        self._held.append(token)
        try:
            text = self._stream.step(self._tokenizer.backend, token)
        except Exception as error:
            if type(error) is not Exception:  # tokenizers raises the bare class
                raise
            # New bytes have spoiled text that the stream has already given out.
            text = self._decode(self._held)
            self._restart([])
        if text is not None:
            self._context, self._held = (self._context + self._held)[-_CONTEXT_IDS:], []
            text, self._in_prompt = text.removeprefix(self._in_prompt), ""
        elif len(self._held) > _MOST_HELD:
            text = self.flush()
        if self._join_special and added and self._after_special:
            text = added.content
        self._after_special = added is not None
        return text or ""

    def flush(self) -> str:
        """What is held back, with U+FFFD for an unfinished character."""
        if not self._held:
            return ""
        known, whole = self._decode(self._context), self._decode(self._context + self._held)
        text = whole[len(known) :] if whole.startswith(known) else self._decode(self._held)
        text, self._in_prompt = text.removeprefix(self._in_prompt), ""
        self._restart([])
        return text

    def _restart(self, context: list[int]) -> None:
        # Context that is cut inside a character would come out again with the first new text.
        self._context = context if context and "\ufffd" not in self._decode(context) else self._tokenizer.anchor
        self._held = []
        self._stream = DecodeStream(ids=self._context, skip_special_tokens=self._skip_special)

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.backend.decode(ids, self._skip_special)
