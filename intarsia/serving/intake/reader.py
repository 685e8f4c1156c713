"""The door: each form of prompt is checked here and becomes ids plus spans."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
from jaxtyping import Float

from intarsia.model.towers.user_tower import UserTower
from intarsia.serving.engine.constraints import check_ids
from intarsia.serving.engine.limits import Limits
from intarsia.serving.errors import InputError, context_length_is
from intarsia.serving.intake.chat import ChatRenderer, Conversation
from intarsia.serving.intake.draft import Draft, Piece, cut, read_rows
from intarsia.serving.intake.forms import Tokenization, as_form, read_salt, read_vector
from intarsia.serving.intake.images.placeholders import place_images
from intarsia.serving.intake.images.reader import ImageReader
from intarsia.serving.intake.own_encoder import read_encoder_input
from intarsia.serving.intake.parts import Insert, Segments, read_part
from intarsia.serving.intake.soft_prompts import SoftPrompt
from intarsia.serving.tokenizer import Tokenizer

Loaded = TypeVar("Loaded")
_MOST_TOKENIZED, _MOST_PADDED_BYTES, _MOST_CHARACTERS = 2**20, 2**30, 2**22


class PromptReader:
    def __init__(
        self,
        limits: Limits,
        tokenizer: Tokenizer | None,
        accepts_rows: bool,
        images: ImageReader | None,
        chat_template: Any,
        soft_prompts: Mapping[str, SoftPrompt],
        encoders: Mapping[str, UserTower],
    ) -> None:
        self._soft_prompts, self._encoders = soft_prompts, encoders
        self._limits, self._tokenizer, self._accepts_rows, self._images = limits, tokenizer, accepts_rows, images
        self._most_characters = max(_MOST_CHARACTERS, 16 * limits.max_model_len)  # even of a text that is truncated
        self._context = context_length_is(limits.max_model_len)
        self._placeholder = typed = None
        self._row_token = None
        if images and tokenizer:
            self._row_token = tokenizer.backend.id_to_token(images.vision.token_id)
            self._placeholder = tokenizer.backend.id_to_token(images.vision.placeholder_id)
            typed = tokenizer.backend.decode(images.vision.placeholder_ids, False).replace(" ", "")
        self._chat = ChatRenderer(tokenizer, chat_template, self._placeholder, typed) if tokenizer else None

    def ids(self, given: Any, add_special_tokens: bool | None) -> list[int]:
        """Also of a text that is longer than the context, since that is what a client may want to find out."""
        roomy = copy.copy(self)
        roomy._limits = replace(self._limits, max_model_len=max(self._limits.max_model_len, _MOST_TOKENIZED + 1))
        roomy._context = f"The longest context that is tokenized is {roomy._limits.max_model_len} tokens."
        if given == "" and self._tokenizer:
            return self._tokenizer.encode(given, add_special_tokens is not False)
        return roomy.read(given, Tokenization(add_special_tokens)).ids()[0].tolist()

    def read(self, given: Any, how: Tokenization, latent_steps: int = 0) -> Draft:
        form = dict(given.extras) if isinstance(given, Conversation) else as_form(given)
        form["cache_salt"] = read_salt(form.get("cache_salt"))
        field = next((key for key in ("prompt_parts", "prompt_embeds") if key in form), "prompt")
        text, pinned = form.get("prompt") if field == "prompt" else None, 0
        if how.add_special_tokens is None and not isinstance(given, Conversation):
            how = replace(how, add_special_tokens=True)
        if isinstance(given, Conversation):
            if self._chat is None:
                raise InputError("Chat needs a tokenizer, and none is loaded.", "messages")
            field, (leading, segments) = "messages", self._chat.render(given, self._leads)
            if how.add_special_tokens is None:
                how = replace(how, add_special_tokens=self._processor_adds_special_tokens(segments))
            pieces = self._joined(leading, field, form, how.plain()) + self._joined(segments, field, form, how)
            text = segments[0] if len(segments) == 1 else None
        elif field == "prompt_parts":
            pieces = self._parts(form, how)
        elif field == "prompt_embeds":
            pieces = self._embeds(form, how)
        elif "prompt_token_ids" in form:
            ids = Insert("ids", form["prompt_token_ids"], "prompt_token_ids")
            pieces = self._joined(self._with_images([ids], form)[0], field, form, how.plain())
        else:
            if not isinstance(text, str):
                raise InputError(f"prompt must be text, got {type(text).__name__}.", field)
            pieces = self._joined(self._with_images([text], form)[0], field, form, how)
            # As in a tokenizer's own truncation, a text keeps its BOS.
            pinned = len(self._tokenizer.leading_ids) if self._tokenizer and how.add_special_tokens else 0

        total = sum(map(len, pieces))
        length = self._kept(total, field, how, latent_steps)
        head = length if how.keeps_beginning or length == total else min(pinned, length)
        pieces = [*cut(pieces, 0, head), *cut(pieces, total - length + head, total)]
        draft = Draft(pieces, self._limits.activation_dtype, text if length == total else None, form["cache_salt"])
        return draft.with_latent_steps(latent_steps, self._limits.hidden_size)

    def _processor_adds_special_tokens(self, chat: Segments) -> bool:
        """As in transformers: a text model's tokenizer never does, and a processor unless the template wrote a BOS."""
        if self._images is None or self._tokenizer is None:
            return False
        bos = self._tokenizer.bos_text
        return not (bos and str(chat[0]).startswith(bos))

    def _longest(self, how: Tokenization) -> int:
        """The output needs a position."""
        return self._limits.max_model_len - (not how.for_pooling)

    def _parts(self, form: dict[str, Any], how: Tokenization) -> list[Piece]:
        if not isinstance(given := form["prompt_parts"], list | tuple):
            raise InputError(f"prompt_parts must be a list, got {type(given).__name__}.", "prompt_parts")
        parts = [read_part(part, f"prompt_parts[{index}]") for index, part in enumerate(given)]
        pieces = []
        first = next((at for at, part in enumerate(parts) if isinstance(part, str) or part.kind != "soft_prompt"), None)
        each = self._with_images(parts, form)
        self._count_images([segment for segments in each for segment in segments], "prompt_parts")
        length = 0
        for index, segments in enumerate(each):
            if index == first and isinstance(parts[index], str) and how.add_special_tokens and self._tokenizer:
                pieces.append(self._ids(self._tokenizer.leading_ids, "prompt_parts"))
            pieces += (new := self._joined(segments, f"prompt_parts[{index}]", form, how.plain()))
            self._stop_early(length := length + sum(map(len, new)), "prompt_parts", how, index + 1 < len(each))
        return pieces

    def _with_images(self, parts: Sequence[str | Insert], form: dict[str, Any]) -> list[Segments]:
        vision = self._images.vision if self._images else None
        return place_images(parts, form, vision, self._placeholder, self._row_token)

    def _joined(self, segments: Segments, field: str, form: dict[str, Any], how: Tokenization) -> list[Piece]:
        """Tokenizes all the text at once, with that which images put around their rows."""
        self._count_images(segments, field)
        texts: list[str] = [""]
        between: list[Piece] = []
        length = 0
        for index, segment in enumerate(segments):
            for item in self._expanded(segment, field, form):
                if isinstance(item, str):
                    texts[-1] += item
                else:
                    between.append(item)
                    texts.append("")
                    length += len(item)
            self._stop_early(length, field, how, any(isinstance(s, Insert) for s in segments[index + 1 : index + 3]))
        first, *rest = self._texts(texts, field, how)
        return [first, *(piece for pair in zip(between, rest, strict=True) for piece in pair)]

    def _expanded(self, segment: str | Insert | None, field: str, form: dict[str, Any]) -> Sequence[str | Piece]:
        if not isinstance(segment, Insert):
            return [self._ids([], field) if segment is None else segment]
        if segment.kind == "ids":
            return [self._ids(segment.content, segment.field)]
        if segment.kind == "rows":
            return [Piece(segment.field, rows=self._rows(segment.content, segment.field))]
        if segment.kind == "soft_prompt":
            return [Piece(segment.field, rows=_named(self._soft_prompts, segment).rows)]
        if segment.kind == "encoder":
            encoding = read_encoder_input(_named(self._encoders, segment), segment.content, segment.field)
            # A few bytes of data can be padded to a large bucket.
            form["padded_bytes"] = form.get("padded_bytes", 0) + encoding.nbytes
            if form["padded_bytes"] > _MOST_PADDED_BYTES:
                raise InputError(f"The prompt's encoder inputs take over {_MOST_PADDED_BYTES} bytes.", segment.field)
            return [Piece(segment.field, rows=encoding)]
        assert self._images
        return self._images.read(segment.content, segment.field, form, segment.name)

    def _leads(self, part: str | Insert) -> bool:
        return isinstance(part, Insert) and part.kind == "soft_prompt" and _named(self._soft_prompts, part).leads

    def _count_images(self, segments: Segments, field: str) -> None:
        images = [segment for segment in segments if isinstance(segment, Insert) and segment.kind == "image"]
        if self._images:
            self._images.check_count(len(images), field)
        elif images:
            raise InputError(f"{images[0].field} is an image, but this model takes only text and rows.", field)

    def _stop_early(self, length: int, field: str, how: Tokenization, more_follows: bool) -> None:
        """Spares the fetching and decoding of what follows, in a prompt that is already too long."""
        most = 4 * self._limits.max_model_len - 1 if how.truncate_prompt_tokens else self._longest(how)
        if more_follows and length > most:
            message = f"{field} has {length} positions or more; expected at most {most}. {self._context}"
            raise InputError(message, field)

    def _embeds(self, form: dict[str, Any], how: Tokenization) -> list[Piece]:
        rows = self._rows(form["prompt_embeds"], "prompt_embeds")
        if "prompt_token_ids" not in form:
            return [Piece("prompt_embeds", rows=rows)]
        ids = read_vector(form["prompt_token_ids"], "prompt_token_ids", "iu", len(rows))
        if "prompt_is_token_ids" not in form:
            return [Piece("prompt_embeds", self._ids(ids, "prompt_token_ids").ids, rows)]
        # Under a mask, the other value at each position is filler, and is not looked at.
        is_token = read_vector(form["prompt_is_token_ids"], "prompt_is_token_ids", "biu", len(rows)).astype(bool)
        self._stop_early(len(rows), "prompt_embeds", how, more_follows=True)
        edges = [0, *(np.flatnonzero(np.diff(is_token)) + 1).tolist(), len(rows)]
        return [
            self._ids(ids[start:end], "prompt_token_ids")
            if is_token[start]
            else Piece("prompt_embeds", rows=rows[start:end])
            for start, end in pairwise(edges)
        ]

    def _texts(self, texts: list[str], field: str, how: Tokenization) -> list[Piece]:
        whole = "".join(texts)
        most = self._longest(how)
        if not whole and not how.add_special_tokens:
            return [self._ids([], field)] * len(texts)
        if self._tokenizer is None:
            raise InputError(f"{field} is text, but no tokenizer is loaded; send ids or rows.", field)
        if how.truncate_prompt_tokens is None and self._tokenizer.surely_exceeds(whole, most):
            message = f"{field} has {len(whole)} characters; expected text of at most {most} tokens. {self._context}"
            raise InputError(message, field)
        if len(whole) > self._most_characters:
            raise InputError(f"{field} has {len(whole)} characters; expected at most {self._most_characters}.", field)
        encoded = self._tokenizer.encode_around(texts, bool(how.add_special_tokens), field)
        return [self._ids(ids, field) for ids in encoded]

    def _ids(self, given: Any, field: str) -> Piece:
        ids = read_vector(given, field, "iu")
        check_ids(ids, field, self._limits.vocab_size)
        return Piece(field, ids)

    def _rows(self, given: Any, field: str) -> Float[np.ndarray, "tokens hidden"]:
        if not self._accepts_rows:
            raise InputError(f"{field} holds rows, which enable_prompt_embeds=False has switched off.", field)
        return read_rows(given, self._limits.hidden_size, field)

    def _kept(self, total: int, field: str, how: Tokenization, latent_steps: int) -> int:
        most = self._longest(how)
        keep = how.truncate_prompt_tokens
        length = total if keep is None else min(total, max(most - latent_steps, 1) if keep == -1 else keep)
        if length == 0:
            raise InputError(f"{field} is empty; expected at least one token or row.", field)
        if length > most:
            raise InputError(f"{field} has {length} positions; expected at most {most}. {self._context}", field)
        if latent_steps > (room := most - length):
            message = f"latent_steps is {latent_steps}, but the prompt leaves room for {room}. {self._context}"
            raise InputError(message, "latent_steps")
        return length


def _named(loaded: Mapping[str, Loaded], part: Insert) -> Loaded:
    if part.name is None or part.name not in loaded:
        raise InputError(
            f"{part.field} names no {part.kind} that is loaded; these are: {', '.join(loaded) or 'none'}.", part.field
        )
    return loaded[part.name]
