"""Puts the images of `multi_modal_data` where a prompt has their placeholders."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from intarsia.model.towers.vision import Vision
from intarsia.serving.errors import InputError
from intarsia.serving.intake.images.inputs import split_images
from intarsia.serving.intake.parts import DataPart, Part
from intarsia.serving.intake.prompt_fields import read_vector
from intarsia.serving.tokenizer import Tokenizer

_FIELD = "multi_modal_data"


class ImagePlaceholders:
    def __init__(self, vision: Vision | None, tokenizer: Tokenizer | None) -> None:
        self._vision = vision
        self.text: str | None = None  # all that a user types for one image
        self.token: str | None = None  # the token in that text that grows into the image
        self._row_token: str | None = None  # what the model's processor writes for each row; usually the same token
        if vision and tokenizer:
            self.text = tokenizer.backend.decode(vision.placeholder_ids, False).replace(" ", "")
            self.token = tokenizer.backend.id_to_token(vision.placeholder_id)
            self._row_token = tokenizer.backend.id_to_token(vision.token_id)

    def fill(self, parts: Sequence[Part], fields: Mapping[str, Any]) -> list[list[Part]]:
        """Splits each part at its placeholders, and puts the images there. Returns one list for each part."""
        vision = self._vision
        images = _read_image_parts(fields, vision)
        if vision is None or (not images and _FIELD not in fields):
            return [[part] for part in parts]

        split_parts = [self._split(part, vision) for part in parts]
        name = self.token or vision.placeholder_id
        if images and any(self._is_expanded(part, vision) for part in parts):
            raise InputError(
                "The prompt's images have already been expanded by a processor; "
                f"send one placeholder ({name}) for each.",
                _FIELD,
            )
        places = sum(len(split_part) - 1 for split_part in split_parts)
        if places != len(images):
            raise InputError(
                f"multi_modal_data has {len(images)} images, but the prompt has {places} placeholders ({name}); "
                "each image needs exactly one, which no processor has expanded.",
                _FIELD,
            )

        unplaced = iter(images)
        groups = []
        for first, *rest in split_parts:
            group = [first]
            for after_image in rest:
                group += [next(unplaced), after_image]
            groups.append(group)
        return groups

    def _split(self, part: Part, vision: Vision) -> Sequence[Part]:
        if isinstance(part, str):
            return part.split(self.token) if self.token else [part]
        if part.kind != "ids":
            return [part]
        ids = read_vector(part.content, part.field, "iu")
        edges = [-1, *np.flatnonzero(ids == vision.placeholder_id), len(ids)]
        return [replace(part, content=ids[start + 1 : end]) for start, end in pairwise(edges)]

    def _is_expanded(self, part: Part, vision: Vision) -> bool:
        """True if a processor has written row tokens. It shows only where they differ from the placeholder."""
        if isinstance(part, str):
            return self._row_token is not None and self._row_token != self.token and self._row_token in part
        if part.kind != "ids" or vision.token_id == vision.placeholder_id:
            return False
        return vision.token_id in read_vector(part.content, part.field, "iu")


def _read_image_parts(fields: Mapping[str, Any], vision: Vision | None) -> list[DataPart]:
    data = fields.get(_FIELD, {})
    uuids = fields.get("multi_modal_uuids", {})
    for given in (data, uuids):
        if not isinstance(given, Mapping) or not set(given) <= {"image"}:
            raise InputError(f"{_FIELD} and multi_modal_uuids must be dicts whose only key is 'image'.", _FIELD)
    if data.get("image") is None and not uuids:
        return []
    if vision is None:
        raise InputError(f"{_FIELD} has an image, but this model takes only text and rows.", _FIELD)

    images = split_images(data.get("image"), vision, f"{_FIELD}['image']")
    image_uuids = uuids.get("image") or [None] * len(images)
    if not isinstance(image_uuids, list | tuple):
        image_uuids = [image_uuids]
    if data.get("image") is None:  # every image is given by its uuid alone
        images = [None] * len(image_uuids)
    if len(image_uuids) != len(images) or not all(isinstance(uuid, str | None) for uuid in image_uuids):
        raise InputError(f"multi_modal_uuids must have a text or None for each of {len(images)} images.", _FIELD)
    return [
        DataPart("image", image, f"{_FIELD}['image'][{index}]", uuid=image_uuids[index])
        for index, image in enumerate(images)
    ]
