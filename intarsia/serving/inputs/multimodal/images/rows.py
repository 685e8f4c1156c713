"""Defines `ImageRows`, the form in which users hold an image's rows with their layout."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from intarsia.serving.inputs.multimodal.placed_rows import PlacedRows
from intarsia.serving.inputs.tensors.conversion import to_npy_text


@dataclass(frozen=True, eq=False, repr=False)
class ImageRows(PlacedRows):
    """The embeddings of one image, as `LLM.encode_images` returns them. It can stand wherever an image can.

    To prune rows, use `select`, or index it with a slice, a mask or a list. To merge rows, select those whose places
    should stay, and give the result new `rows` with `dataclasses.replace`. `np.asarray` gives its `rows`.

    Attributes:
        rows: `(N, hidden)` floats, from after the projector. On Qwen3-VL each is followed by its deepstack features.
        positions: `(N, 3)` integers: the tile, y and x of each row.
        grid_thw: The grid of the whole image. It counts patches on the Qwens, Mistral 3 and Gemma 4, and else tiles.
        scores: `(N,)` floats: the attention that each row's patches get in the tower's last layer. None unless
            `encode_images` was asked for them.
    """

    def to_dict(self) -> dict[str, np.ndarray]:
        """Converts to plain arrays, for `np.savez`.

        Returns:
            The arrays `image_embeds`, `image_positions` and `image_grid_thw`, and `image_scores` if there are any.
            This dict, or what `np.load` makes of the saved file, can also stand for the image.
        """
        arrays = {
            "image_embeds": self.rows,
            "image_positions": self.positions,
            "image_grid_thw": np.array(self.grid_thw),
        }
        return arrays if self.scores is None else arrays | {"image_scores": self.scores}

    def to_part(self) -> dict[str, Any]:
        """Converts to a content part of a chat message.

        Returns:
            A part of the type `image_embeds`, ready for JSON. Each array is the base64 of a .npy file.
        """
        encoded = {name: to_npy_text(array) for name, array in replace(self, scores=None).to_dict().items()}
        return {"type": "image_embeds", "image_embeds": encoded}
