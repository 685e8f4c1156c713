"""Defines `ImageRows`, the form in which users hold an image's rows with their layout."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from intarsia.serving.inputs.tensors.conversion import to_npy_text
from intarsia.serving.types.display import brief_repr


@dataclass(frozen=True, eq=False)
class ImageRows:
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

    rows: Float[np.ndarray, "rows hidden"]
    positions: Int[np.ndarray, "rows 3"]
    grid_thw: tuple[int, int, int]
    scores: Float[np.ndarray, " rows"] | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return brief_repr(self, positions=None)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Float[np.ndarray, "rows hidden"]:
        return np.array(self.rows, dtype, copy=copy)

    def __getitem__(self, which: Any) -> Any:
        """Selects rows. An integer, or an index for each axis, gives plain numbers, which have no layout."""
        is_one_row = not isinstance(which, slice | tuple) and np.ndim(which) == 0
        if is_one_row or isinstance(which, tuple):
            return self.rows[which]
        return self.select(which)

    def select(self, which: Any) -> "ImageRows":
        """Keeps some of the rows, each with its position and score.

        Args:
            which: A slice, a boolean mask or a list of indices.

        Returns:
            The picked rows, each once and in the image's own order, with the same `grid_thw`.

        Raises:
            IndexError: If an index is out of range, or the mask has another length than the rows.
        """
        if not isinstance(which, slice):
            which = np.asarray(which)
            if not which.size:
                which = which.astype(np.intp)  # NumPy takes an empty list for floats.
        picked = np.unique(np.arange(len(self))[which])
        scores = None if self.scores is None else self.scores[picked]
        return ImageRows(self.rows[picked], self.positions[picked], self.grid_thw, scores)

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
