"""Gives vLLM's names to the prompts that are dicts. Calling one makes a plain dict."""

from typing import Any, NotRequired, TypedDict


class _Options(TypedDict, total=False):
    multi_modal_data: dict[str, Any]
    multi_modal_uuids: dict[str, Any]
    mm_processor_kwargs: dict[str, Any]
    media_io_kwargs: dict[str, Any]
    cache_salt: str


class TextPrompt(_Options):
    """Describes a prompt of text, which may have images and audio.

    Attributes:
        prompt: The text, with one placeholder for each image or clip.
        multi_modal_data: Optional. `{"image": ...}`, with one image or a list: pictures, embeddings or `ImageRows`.
            Likewise `{"audio": ...}`, whose clips are `(samples, rate)`, a file's bytes, or embeddings, and
            `{"video": ...}`, whose videos are a file's path or bytes, frames with their times, or `VideoRows`.
        multi_modal_uuids: Optional. Under the same keys, a name or None for each image or clip. While the engine holds
            one under its name, a later prompt may give None in its place.
        mm_processor_kwargs: Optional. Options for the model's image and video processors, over the engine's.
        media_io_kwargs: Optional. `{"video": {"num_frames": 16}}` or `{"video": {"fps": 1}}` picks a file's frames.
        cache_salt: Optional. Only prompts with the same salt share cached prefixes and images.
    """

    prompt: str


class TokensPrompt(_Options):
    """Describes a prompt of token ids, which may have images and audio.

    Attributes:
        prompt_token_ids: The ids, with one placeholder for each image or clip. No special tokens are added.
        multi_modal_data: Optional, as in `TextPrompt`.
        multi_modal_uuids: Optional, as in `TextPrompt`.
        mm_processor_kwargs: Optional, as in `TextPrompt`.
        media_io_kwargs: Optional, as in `TextPrompt`.
        cache_salt: Optional, as in `TextPrompt`.
    """

    prompt_token_ids: list[int]


class EmbedsPrompt(TypedDict):
    """Describes a prompt of embedding rows, which take the place of the model's lookup of token ids.

    Attributes:
        prompt_embeds: Floats of the shape `(T, hidden)` or `(1, T, hidden)`. Either an array of NumPy, JAX or torch,
            or the bytes or base64 of a torch.save, .npy or safetensors file.
        prompt_token_ids: Optional. One id for each row, which penalties and prompt logprobs then use.
        prompt_is_token_ids: Optional, and needs `prompt_token_ids`. Per position: True to use the id, and False to use
            the row. The other of the two is ignored.
        position_ids: Optional. The rows' rotary positions, of shape `(T,)` or `(3, T)`. What follows goes on from the
            largest plus one.
        cache_salt: Optional. Only prompts with the same salt share cached prefixes.
    """

    prompt_embeds: Any
    prompt_token_ids: NotRequired[list[int]]
    prompt_is_token_ids: NotRequired[list[bool]]
    position_ids: NotRequired[Any]
    cache_salt: NotRequired[str]
