"""Lists the kinds of media by their keys in `multi_modal_data`, with what errors call them."""

from collections.abc import Iterable
from typing import NamedTuple

from intarsia.serving.types.errors import InputError


class Nouns(NamedTuple):
    one: str
    several: str


MEDIA = {
    "image": Nouns("an image", "images"),
    "video": Nouns("a video", "videos"),
    "audio": Nouns("an audio clip", "audio clips"),
}


def not_taken(kind: str, taken: Iterable[str], field: str, param: str) -> InputError:
    *most, last = "text", "rows", *(MEDIA[other].several for other in taken)
    return InputError(f"{field} is {MEDIA[kind].one}, but this model takes only {', '.join(most)} and {last}.", param)
