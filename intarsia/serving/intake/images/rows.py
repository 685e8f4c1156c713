"""An image's rows with their layout, as users hold them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from intarsia.serving.intake.tensors import to_npy_text


@dataclass(frozen=True, eq=False)
class ImageRows:
    """What `LLM.encode_images` gives. It can stand wherever an image can.

    `positions` has the tile, y and x of each row. `grid_thw` counts patches on Qwen2.5-VL, and tiles elsewhere.
    To merge rows, select those whose places should stay, and give the result new `rows` with `dataclasses.replace`.
    """

    rows: Float[np.ndarray, "rows hidden"]
    positions: Int[np.ndarray, "rows 3"]
    grid_thw: tuple[int, int, int]

    def __len__(self) -> int:
        return len(self.rows)

    def select(self, which: Any) -> "ImageRows":
        """The rows that a slice, a mask or a list of indices picks, in the image's own order."""
        if not isinstance(which, slice):
            which = np.asarray(which)
            if not which.size:
                which = which.astype(np.intp)  # NumPy takes an empty list for floats
        picked = np.unique(np.arange(len(self))[which])
        return ImageRows(self.rows[picked], self.positions[picked], self.grid_thw)

    def to_dict(self) -> dict[str, np.ndarray]:
        """Plain arrays, for `np.savez`. The dict, or what `np.load` gives, can also stand for the image."""
        return {"image_embeds": self.rows, "image_positions": self.positions, "image_grid_thw": np.array(self.grid_thw)}

    def to_part(self) -> dict[str, Any]:
        """A content part of a chat message, ready for JSON."""
        return {"type": "image_embeds", "image_embeds": {name: to_npy_text(x) for name, x in self.to_dict().items()}}
