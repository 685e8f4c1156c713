"""vLLM's names for the dict forms of a prompt. Calling one makes a plain dict."""

from typing import Any, NotRequired, TypedDict


class _Options(TypedDict, total=False):
    multi_modal_data: dict[str, Any]
    multi_modal_uuids: dict[str, Any]
    mm_processor_kwargs: dict[str, Any]
    cache_salt: str


class TextPrompt(_Options):
    prompt: str


class TokensPrompt(_Options):
    prompt_token_ids: list[int]


class EmbedsPrompt(TypedDict):
    prompt_embeds: Any
    prompt_token_ids: NotRequired[list[int]]
    prompt_is_token_ids: NotRequired[list[bool]]
    cache_salt: NotRequired[str]
