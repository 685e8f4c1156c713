"""Reads a prompt in any of the ways that users write one, and makes a `PromptPlan` of its parts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from intarsia.serving.engine.batch.limits import Limits
from intarsia.serving.engine.features.lora import Adapter
from intarsia.serving.engine.request.prompt import Prompt
from intarsia.serving.engine.request.spans.latent import LatentRows
from intarsia.serving.inputs.caller import Caller
from intarsia.serving.inputs.chat.conversation import Conversation
from intarsia.serving.inputs.chat.renderer import ChatRenderer
from intarsia.serving.inputs.chat.templates.files import Templates
from intarsia.serving.inputs.multimodal.encoder_source import EncoderSource
from intarsia.serving.inputs.multimodal.kinds import MEDIA, not_taken
from intarsia.serving.inputs.multimodal.multi_modal_data import fill_placeholders
from intarsia.serving.inputs.multimodal.reader import MediaReader
from intarsia.serving.inputs.multimodal.video.options import read_io_kwargs
from intarsia.serving.inputs.part_types import read_part
from intarsia.serving.inputs.planner import Planner
from intarsia.serving.inputs.prompt.context import PromptContext
from intarsia.serving.inputs.prompt.fields import read_fields, read_salt
from intarsia.serving.inputs.prompt.kv_prefixes import KVPrefixSource, check_place_of_prefix
from intarsia.serving.inputs.prompt.parts import DataPart, Part, kind_of
from intarsia.serving.inputs.prompt.plan import PromptPlan, Segment
from intarsia.serving.inputs.prompt.soft_prompts import SoftPrompt
from intarsia.serving.inputs.prompt.sources import (
    EmbedsPromptSource,
    IdSource,
    LatentSource,
    RowSource,
    SoftPromptSource,
    SpanSource,
)
from intarsia.serving.inputs.prompt.tokenization import LengthLimit, Tokenization
from intarsia.serving.thread_pools.sized import with_pauses
from intarsia.serving.tokenizer.tokenizer import Tokenizer
from intarsia.serving.types.errors import InputError, context_length_is
from intarsia.serving.types.sampling_params import SamplingParams

_MAX_TOKENIZED = 2**20  # A prompt that is only tokenized may have this many positions.


class PromptReader:
    def __init__(
        self,
        limits: Limits,
        tokenizer: Tokenizer | None,
        rows: RowSource,
        media: Mapping[str, MediaReader[Any]],
        chat_template: Templates | None,
        soft_prompts: Mapping[str, SoftPrompt],
        encoders: EncoderSource,
        adds_special_tokens: bool,
    ) -> None:
        """Sets up the sources of spans. `adds_special_tokens` applies to a text whose request does not say."""
        self._limits = limits
        self._tokenizer = tokenizer
        self._media = media
        self._adds_special_tokens = adds_special_tokens
        self._chat = None
        if tokenizer:
            placeholders = {kind: reader.placeholder for kind, reader in media.items()}
            self._chat = ChatRenderer(tokenizer, chat_template, placeholders)

        self._ids = IdSource(limits.vocab_size)
        self.rows = rows
        self._soft_prompts = SoftPromptSource(soft_prompts)
        # A part's `kind` picks its source.
        sources: dict[str, SpanSource] = {
            "ids": self._ids,
            "rows": rows,
            "embeds_prompt": EmbedsPromptSource(self._ids, rows),
            "soft_prompt": self._soft_prompts,
            "encoder": encoders,
            "latent": LatentSource(limits.max_model_len),
            "kv_prefix": KVPrefixSource(limits, rows.is_enabled, rows.by_uuid),
            **media,
        }
        self._planner = Planner(limits, tokenizer, sources)

    def read(
        self,
        given: Any,
        tokenization: Tokenization,
        params: SamplingParams,
        caller: Caller,
        adapter: Adapter | None,
        before: Prompt | None,
    ) -> PromptPlan:
        """Plans a prompt that must fit the context. In a stream, it follows `before`, which is all that came so far."""
        room = self._limits.max_model_len
        explanation = context_length_is(room)
        if before:
            room -= len(before)
            explanation += f" The stream or session holds {len(before)} so far."
            tokenization = replace(tokenization, add_special_tokens=False)
        return self._read(given, LengthLimit(room, explanation, tokenization), params, caller, adapter, before)

    def ids(self, given: Any, add_special_tokens: bool | None, caller: Caller) -> list[int]:
        """Tokenizes even a prompt that is longer than the context, since a client may want to find that out."""
        if given == "" and self._tokenizer:
            return self._tokenizer.encode(given, add_special_tokens is not False)
        context_length = max(self._limits.max_model_len, _MAX_TOKENIZED + 1)
        explanation = f"The longest context that is tokenized is {context_length} tokens."
        limit = LengthLimit(context_length, explanation, Tokenization(add_special_tokens))
        plan = self._read(given, limit, SamplingParams(), caller, adapter=None, before=None)
        plan.check_encoders()
        return plan.ids().tolist()

    def _read(
        self,
        given: Any,
        limit: LengthLimit,
        params: SamplingParams,
        caller: Caller,
        adapter: Adapter | None,
        before: Prompt | None,
    ) -> PromptPlan:
        fields = given.extras if isinstance(given, Conversation) else read_fields(given)
        salt = caller.salt_for(read_salt(fields.get("cache_salt")))
        if before:
            if salt not in (None, before.cache_salt):
                raise InputError("A stream has one cache_salt, which its first piece sets.", "cache_salt")
            salt = before.cache_salt
        io_options = read_io_kwargs(fields.get("media_io_kwargs"))
        context = PromptContext(limit, caller, salt, fields.get("mm_processor_kwargs"), io_options, adapter)
        requested = limit.tokenization.add_special_tokens
        add_special_tokens = self._adds_special_tokens if requested is None else bool(requested)

        text = None
        leading = trailing = 0  # This many positions at either end survive truncation.
        if isinstance(given, Conversation):
            field = "messages"
            segments, text = self._plan_chat(given, context)
            trailing = limit.tokenization.chat_ending
        elif "prompt_parts" in fields:
            field = "prompt_parts"
            segments = self._plan_prompt_parts(fields, context, add_special_tokens)
            trailing = limit.tokenization.parts_ending
        elif "prompt_embeds" in fields:
            field = "prompt_embeds"
            segments = self._plan([DataPart("embeds_prompt", fields, field)], field, context)
        elif "prompt_token_ids" in fields:
            field = "prompt"
            text = fields.get("prompt")
            ids = DataPart("ids", fields["prompt_token_ids"], "prompt_token_ids")
            [parts] = fill_placeholders([ids], fields, self._media)
            segments = self._plan(parts, field, context)
        else:
            field = "prompt"
            text = fields["prompt"]
            if not isinstance(text, str):
                raise InputError(f"prompt must be text, got {type(text).__name__}.", field)
            [parts] = fill_placeholders([text], fields, self._media)
            segments = self._plan(parts, field, context, add_special_tokens)
            if self._tokenizer and add_special_tokens:
                leading = len(self._tokenizer.leading_ids)
                trailing = len(self._tokenizer.trailing_ids)

        plan = PromptPlan(segments, self._limits.activation_dtype, text, context.cache_salt)
        length = limit.kept_length(len(plan), params, field)
        head, tail = length, 0
        if length < len(plan):
            head, tail = limit.tokenization.kept_ends(length, leading, trailing)
        plan = plan.keep_ends(head, tail)
        check_place_of_prefix(plan.segments, start=len(before or ()))
        if before:
            plan = replace(plan, before=before, text=None)
        elif isinstance((first := plan.segments[0]).rows, LatentRows):
            raise InputError(f"{first.field} is latent, and so needs a token or a row before it.", first.field)
        return plan.with_steps_after(params)

    def _plan_chat(self, chat: Conversation, context: PromptContext) -> tuple[list[Segment], str | None]:
        """Returns a chat's segments, and also its rendered text if it is nothing but text."""
        if self._chat is None:
            raise InputError("Chat needs a tokenizer, and none is loaded.", "messages")
        leading, parts = self._chat.render(chat, self._goes_before_template)
        add_special_tokens = context.limit.tokenization.add_special_tokens
        if add_special_tokens is None:
            add_special_tokens = self._processor_adds_special_tokens(parts)
        segments = self._plan(leading, "messages", context)
        segments += self._plan(parts, "messages", context, bool(add_special_tokens))
        text = str(parts[0]) if len(parts) == 1 else None
        return segments, text

    def _goes_before_template(self, part: Part) -> bool:
        if isinstance(part, DataPart) and part.kind == "soft_prompt":
            return self._soft_prompts.find(part).leads
        return kind_of(part) == "kv_prefix"

    def _processor_adds_special_tokens(self, rendered: list[Part]) -> bool:
        """Returns True if the model takes images and the template wrote no BOS, which is transformers' rule."""
        if "image" not in self._media or self._tokenizer is None:
            return False
        bos = self._tokenizer.bos_text
        return not (bos and str(rendered[0]).startswith(bos))

    def _plan_prompt_parts(
        self, fields: Mapping[str, Any], context: PromptContext, add_special_tokens: bool
    ) -> list[Segment]:
        """Returns the segments of `prompt_parts`. Unlike in a chat, each part is tokenized on its own."""
        given = fields["prompt_parts"]
        if not isinstance(given, list | tuple):
            raise InputError(f"prompt_parts must be a list, got {type(given).__name__}.", "prompt_parts")
        parts = [read_part(part, f"prompt_parts[{index}]") for index, part in enumerate(given)]
        groups = fill_placeholders(parts, fields, self._media)
        self._check_media([part for group in groups for part in group], "prompt_parts")
        bos_index = self._opening_text_index(parts) if add_special_tokens else None

        segments = []
        length = 0
        for index, group in enumerate(with_pauses(groups)):
            if index == bos_index and self._tokenizer:
                segments.append(self._ids.segment(self._tokenizer.leading_ids, "prompt_parts"))
            planned = self._plan(group, f"prompt_parts[{index}]", context)
            segments += planned
            length += sum(map(len, planned))
            if index + 1 < len(groups):
                context.limit.check_so_far(length, "prompt_parts")
        return segments

    def _opening_text_index(self, parts: Sequence[Part]) -> int | None:
        """Finds the text that opens the prompt after any soft prompts, or returns None if something else opens it."""
        for index, part in enumerate(parts):
            if kind_of(part) == "text":
                return index
            if not (isinstance(part, DataPart) and part.kind == "soft_prompt"):
                break
            if not self._soft_prompts.find(part).precedes_bos:
                break
        return None

    def _plan(
        self, parts: Sequence[Part], field: str, context: PromptContext, add_special_tokens: bool = False
    ) -> list[Segment]:
        self._check_media(parts, field)
        return self._planner.plan(parts, field, context, add_special_tokens)

    def _check_media(self, parts: Sequence[Part], field: str) -> None:
        for kind in MEDIA:
            own = [part for part in parts if isinstance(part, DataPart) and part.kind == kind]
            if kind in self._media:
                self._media[kind].check_count(len(own), field)
            elif own:
                raise not_taken(kind, self._media, own[0].field, field)
