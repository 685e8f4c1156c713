"""Reads the two sets of options that decide a video's frames: `media_io_kwargs` and `mm_processor_kwargs`."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from intarsia.formats.json_file import read_json
from intarsia.serving.inputs.multimodal.video.resizing import FILTERS
from intarsia.serving.types.errors import InputError

IO_FIELD = "media_io_kwargs"
PROCESSOR_FIELD = "mm_processor_kwargs"
_LARGEST = 2**40


class _Rule(NamedTuple):
    expected: str
    accepts: Callable[[Any], bool]


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and -_LARGEST < value < _LARGEST


def _is_whole(value: Any) -> bool:
    return is_number(value) and isinstance(value, int)


def _is_list_of(accepts: Callable[[Any], bool], value: Any) -> bool:
    return isinstance(value, list | tuple) and all(map(accepts, value))


def _has_edges(value: Any) -> bool:
    if not isinstance(value, Mapping) or not 0 < len(value) == len(value.keys() & {"shortest_edge", "longest_edge"}):
        return False
    return all(_is_whole(edge) and edge > 0 for edge in value.values())


_FLAG = _Rule("true or false", lambda value: isinstance(value, bool))
_COUNT = _Rule("an integer from 1 up", lambda value: _is_whole(value) and value > 0)
_POSITIVE = _Rule("a number above 0", lambda value: is_number(value) and value > 0)
_BY_CHANNEL = _Rule(
    "a number, or three", lambda value: is_number(value) or (_is_list_of(is_number, value) and len(value) == 3)
)
_DECODER = _Rule("'opencv' or 'pyav', which both mean PyAV here", lambda value: value in ("opencv", "pyav"))

# These describe frames that the sender has picked already.
METADATA_RULES = {
    "fps": _POSITIVE,
    "duration": _Rule("a number from 0 up", lambda value: is_number(value) and value >= 0),
    "total_num_frames": _COUNT,
    "frames_indices": _Rule("a list of integers", lambda value: _is_list_of(_is_whole, value)),
    "timestamps": _Rule("a list of seconds", lambda value: _is_list_of(is_number, value)),
    "do_sample_frames": _FLAG,
}
_IO_RULES = METADATA_RULES | {
    "fps": _Rule("a number above 0, or -1 for no limit", lambda value: value == -1 or _POSITIVE.accepts(value)),
    "num_frames": _Rule("an integer from 1 up, or -1 for no limit", lambda value: value == -1 or _COUNT.accepts(value)),
    "backend": _DECODER,
    "video_backend": _DECODER,
}
PROCESSOR_RULES = {
    "do_sample_frames": _FLAG,
    "fps": _POSITIVE,
    "num_frames": _COUNT,
    "min_frames": _COUNT,
    "max_frames": _COUNT,
    "do_resize": _FLAG,
    "size": _Rule("a dict of shortest_edge and longest_edge", _has_edges),
    "min_pixels": _COUNT,
    "max_pixels": _COUNT,
    "cap_pixels_per_frame": _FLAG,
    "max_video_tokens": _COUNT,
    "max_soft_tokens": _COUNT,
    "resample": _Rule(
        "1 for Lanczos, 2 for bilinear or 3 for bicubic", lambda value: _is_whole(value) and value in FILTERS
    ),
    "do_rescale": _FLAG,
    "rescale_factor": _POSITIVE,
    "do_normalize": _FLAG,
    "image_mean": _BY_CHANNEL,
    "image_std": _BY_CHANNEL,
}


def checked(given: Any, rules: Mapping[str, _Rule], subject: str, param: str) -> dict[str, Any]:
    """Returns the options that are not None, as plain values. Raises InputError for a bad or an unknown one."""
    if not isinstance(given, Mapping):
        raise InputError(f"{subject} must be a dict.", param)
    options = {name: _plain(value) for name, value in given.items() if value is not None}
    for name, value in options.items():
        if name not in rules:
            raise InputError(f"{subject} has the unknown key {name!r:.64}; these are known: {', '.join(rules)}.", param)
        if not rules[name].accepts(value):
            raise InputError(f"{name} in {subject} must be {rules[name].expected}, got {value!r:.64}.", param)
    return options


def read_io_kwargs(given: Any) -> dict[str, Any]:
    """Returns the options for videos in `media_io_kwargs`. Other media have none."""
    if given is None:
        return {}
    if not isinstance(given, Mapping) or any(options for kind, options in given.items() if kind != "video"):
        raise InputError(f"{IO_FIELD} has options only for videos, as in {{'video': {{'num_frames': 16}}}}.", IO_FIELD)
    return checked(given.get("video") or {}, _IO_RULES, f"{IO_FIELD}['video']", IO_FIELD)


def io_over_defaults(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Puts a request's options over the engine's. As in vLLM, the engine's count of frames is also a limit."""
    options = {**defaults, **given}
    if "num_frames" in given and "fps" not in given:
        options.pop("fps", None)
    most = defaults.get("num_frames", -1)
    if most > 0 and not 0 < options["num_frames"] <= most:
        options["num_frames"] = most
    return options


def read_processor_kwargs(given: Any, of_pictures: set[str]) -> dict[str, Any]:
    """Returns the options in `mm_processor_kwargs` that concern videos. They may stand under videos_kwargs."""
    nested = given.get("videos_kwargs") or {} if isinstance(given, Mapping) else None
    if not isinstance(nested, Mapping):
        raise InputError(f"{PROCESSOR_FIELD}, and any videos_kwargs in it, must be a dict.", PROCESSOR_FIELD)
    for_others = (of_pictures - PROCESSOR_RULES.keys()) | {"images_kwargs", "videos_kwargs", "return_metadata"}
    flat = {name: value for name, value in {**given, **nested}.items() if name not in for_others}
    rates: Any = flat.get("fps")
    if _is_list_of(is_number, rates) and all(math.isclose(rate, rates[0]) for rate in rates):
        flat["fps"] = rates[0] if rates else None  # qwen-vl-utils gives one for each video.
    return checked(flat, PROCESSOR_RULES, PROCESSOR_FIELD, PROCESSOR_FIELD)


def read_processor_config(folder: Path) -> dict[str, Any]:
    """Returns a checkpoint's config of its video processor, from the first place in which transformers looks."""
    names = "processor_config.json", "video_preprocessor_config.json", "preprocessor_config.json"
    of_all, of_videos, of_pictures = (read_json(folder / name) if (folder / name).exists() else {} for name in names)
    config = of_all.get("video_processor") or of_videos or of_pictures
    return {name: value for name, value in config.items() if value is not None}


def _plain(value: Any) -> Any:
    """Makes Python's own numbers and lists of NumPy's and torch's."""
    if isinstance(value, list | tuple | range):
        return [item.item() if isinstance(item, np.generic) else item for item in value]
    return value.tolist() if hasattr(value, "tolist") else value
