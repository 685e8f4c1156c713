"""Tells apart files, URLs, frames and embeddings, and splits a list of videos into single ones."""

import os
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from intarsia.model.modalities.video import Video
from intarsia.serving.inputs.multimodal.urls import Url
from intarsia.serving.inputs.multimodal.video.embeddings import Embeddings, read_embeddings
from intarsia.serving.inputs.multimodal.video.frames import Frames, check_count
from intarsia.serving.inputs.multimodal.video.options import METADATA_RULES, checked
from intarsia.serving.inputs.multimodal.video.rows import VideoRows
from intarsia.serving.inputs.tensors.conversion import is_array_of_rows, to_array
from intarsia.serving.types.errors import InputError

# transformers' and vLLM's metadata have these too, which say nothing that the frames do not.
_UNUSED_METADATA = ("width", "height", "video_backend")

# None stands for a video that was sent earlier under a uuid.
SingleVideo = Path | bytes | Url | Frames | Embeddings | None


def split_videos(given: Any, video: Video, field: str) -> list[SingleVideo]:
    """Returns the single videos in one video, or in a list of them."""
    is_several = type(given) in (list, tuple) and not _is_list_of_frames(given) and not _has_times(given)
    if not is_several:
        return _split_item(given, video, field)
    return [one for index, item in enumerate(given) for one in _split_item(item, video, f"{field}[{index}]")]


def _split_item(given: Any, video: Video, field: str) -> list[SingleVideo]:
    if given is None or isinstance(given, bytes | Url | Frames | Embeddings):
        return [given]
    if isinstance(given, os.PathLike):
        return [Path(given)]
    if isinstance(given, bytearray):
        return [bytes(given)]
    if isinstance(given, str):  # Text may come from a client or a table, and so must not open a file.
        raise InputError(f"{field} is text; give a file as a pathlib.Path, or a URL as a video_url part.", field)
    if isinstance(given, VideoRows):
        given = given.to_dict()
    if isinstance(given, Mapping):
        return list(read_embeddings(given, video, field))
    if _has_times(given):
        return [Frames(_read_frames(given[0], field), _read_metadata(given[1], field))]
    return [Frames(_read_frames(given, field), {})]


def _is_list_of_frames(given: Any) -> bool:
    if not isinstance(given, list | tuple) or not given:
        return False
    return isinstance(given[0], Image.Image) or getattr(given[0], "ndim", 0) == 3


def _has_times(given: Any) -> bool:
    """Returns True for a pair of frames and their metadata, or of frames and their seconds."""
    if not isinstance(given, list | tuple) or len(given) != 2:
        return False
    second = given[1]
    if isinstance(second, Mapping):
        return "video_embeds" not in second
    if isinstance(second, list | tuple | range):
        return len(second) > 0 and isinstance(second[0], Real)
    return getattr(second, "ndim", 0) == 1


def _read_frames(given: Any, field: str) -> Any:
    if isinstance(given, Image.Image):
        raise InputError(f"{field} is one picture; give a list of frames, or the file that it came from.", field)
    if not _is_list_of_frames(given):
        given = to_array(given, field)
        if given.ndim != 4:
            raise InputError(
                f"{field} is {given.dtype.name} of the shape {given.shape}; expected frames of the shape (frames, "
                "height, width, 3). Embeddings go into a dict, under video_embeds.",
                field,
            )
    check_count(given, field)
    return _on_one_scale(given, field)


def _on_one_scale(frames: Any, field: str) -> Any:
    """Makes bytes of floats that go up to 255. By itself, a dark frame among them would pass for one from 0 to 1."""
    if not is_array_of_rows(frames[0]):
        return frames
    arrays = [to_array(frame, field) for frame in frames]
    is_in_range = all(array.size and 0 <= array.min() <= array.max() <= 255 for array in arrays)
    if is_in_range and max(array.max() for array in arrays) > 1:
        return [np.round(array).astype(np.uint8) for array in arrays]
    return arrays


def _read_metadata(given: Any, field: str) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        given = {"timestamps": given}
    used = {name: given[name] for name in given if name not in _UNUSED_METADATA}
    return checked(used, METADATA_RULES, f"the metadata of {field}", field)
