"""Defines `VideoRows`, the form in which users hold a video's rows with their places and times."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from intarsia.serving.inputs.multimodal.placed_rows import PlacedRows
from intarsia.serving.inputs.multimodal.video.pruning import cosine_distance
from intarsia.serving.inputs.tensors.conversion import to_npy_text


@dataclass(frozen=True, eq=False, repr=False)
class VideoRows(PlacedRows):
    """The embeddings of one video, as `LLM.encode_videos` returns them. It can stand wherever a video can.

    It is pruned and merged as `ImageRows` is. A frame that keeps no row is left out of the prompt, with its time. On
    the Qwens, whose towers take frames in pairs, each pair counts as one frame.

    Attributes:
        rows: `(N, hidden)` floats, from after the projector. On Qwen3-VL each is followed by its deepstack features.
        positions: `(N, 3)` integers: the frame, y and x of each row.
        grid_thw: The count of frames in the whole video, and of a frame's patches down and across.
        scores: `(N,)` floats: the attention that each row's patches get within their frame, in the tower's last
            layer. None unless `encode_videos` was asked for them.
        timestamps: `(frames,)` floats: the second at which each frame is shown.
        duration: The length of the video in seconds.
        second_per_grid: The seconds from one frame to the next, by which Qwen2.5-VL counts. None if the frames came
            with times of their own.
    """

    timestamps: Float[np.ndarray, " frames"] | None = None
    duration: float | None = None
    second_per_grid: float | None = None

    @property
    def frames(self) -> Int[np.ndarray, " rows"]:
        """Returns the frame of each row, which is an index into `timestamps`."""
        return self.positions[:, 0]

    def change(self) -> Float[np.ndarray, " rows"]:
        """Measures how much each row differs from the last earlier one in the same place.

        Returns:
            `(N,)` floats: one minus the cosine of the two rows, and infinity for the first row in each place.
            `video_pruning_rate` keeps the rows for which this is highest.
        """
        frame, y, x = self.positions.T
        by_place = np.lexsort((frame, x, y))
        earlier, later = by_place[:-1], by_place[1:]
        is_same_place = (y[earlier] == y[later]) & (x[earlier] == x[later])
        earlier, later = earlier[is_same_place], later[is_same_place]
        change = np.full(len(self), np.inf, np.float32)
        change[later] = cosine_distance(self.rows[later], self.rows[earlier])
        return change

    def to_dict(self) -> dict[str, np.ndarray]:
        """Converts to plain arrays, for `np.savez`.

        Returns:
            The arrays `video_embeds`, `video_positions` and `video_grid_thw`, and any of `timestamps`,
            `video_duration`, `second_per_grid_ts` and `video_scores` that it has. This dict, or what `np.load` makes
            of the saved file, can also stand for the video.
        """
        values: dict[str, Any] = {
            "video_embeds": self.rows,
            "video_positions": self.positions,
            "video_grid_thw": self.grid_thw,
            "timestamps": self.timestamps,
            "video_duration": self.duration,
            "second_per_grid_ts": self.second_per_grid,
            "video_scores": self.scores,
        }
        return {name: np.atleast_1d(value) for name, value in values.items() if value is not None}

    def to_part(self) -> dict[str, Any]:
        """Converts to a content part of a chat message.

        Returns:
            A part of the type `video_embeds`, ready for JSON. Each array is the base64 of a .npy file.
        """
        encoded = {name: to_npy_text(array) for name, array in replace(self, scores=None).to_dict().items()}
        return {"type": "video_embeds", "video_embeds": encoded}
