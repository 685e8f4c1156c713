"""Defines what a family says about its videos: which frames it sees, at what size, and what stands around them."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from jax import Array
from jaxtyping import Float, Int, UInt8

from intarsia.model.context import LayerContext
from intarsia.model.modalities.modality import Modality
from intarsia.model.modalities.vision import Grid, ImageItem, ProcessedImage, Vision
from intarsia.model.params import Tree

Size = tuple[int, int]  # These are a frame's height and width.
Options = Mapping[str, Any]  # These have the names that transformers' video processor has for them.
Indices = Int[np.ndarray, " n"]


class Timeline(NamedTuple):
    """Describes a whole video, at a constant frame rate, before any frames are picked."""

    frames: int
    fps: float
    duration: float


class VideoLayout(NamedTuple):
    """Says where and when a video's rows belong. Frames that the tower takes together count as one here."""

    grid: Grid  # This counts the frames, and a frame's patches down and across.
    positions: Int[np.ndarray, "rows 3"]  # Each row has a frame, a y and an x.
    timestamps: Float[np.ndarray, " frames"] | None = None  # They are in seconds.
    duration: float | None = None
    second_per_grid: float | None = None  # If the frames were picked at even steps, this is the time of one step.

    def rows_by_frame(self) -> dict[int, Indices]:
        """Returns the rows of each frame that has any, in the order of time."""
        by_time = np.argsort(self.positions[:, 0], kind="stable")
        frames, starts = np.unique(self.positions[by_time, 0], return_index=True)
        return dict(zip(frames.tolist(), np.split(by_time, starts[1:]), strict=True))

    def seconds_at(self, frame: int) -> float:
        if self.timestamps is None:
            raise ValueError("has no timestamps, which this model reads; send one for each frame of its grid")
        return float(self.timestamps[frame])


@dataclass(frozen=True)
class Video(Modality):
    """A family's videos. Their frames pass through the tower of its pictures, so as a block it is that tower."""

    vision: Vision
    patch: int  # A patch has this many pixels along its edge.
    merge: int  # A row is `merge` x `merge` patches.
    frames_at_once: int = 1  # One call of the tower takes this many neighbouring frames.

    defaults: ClassVar[Options]  # The processor has these options unless its config says otherwise.
    placeholder_text: ClassVar[str | None] = None  # By default this is the text of `placeholder_ids`.
    # If frames come without their times, they are taken to have this rate. None refuses them.
    assumed_fps: ClassVar[float | None] = None

    @property
    def row_width(self) -> int:
        return self.vision.row_width

    @property
    def row_edge(self) -> int:
        """Counts the pixels along a row's edge."""
        return self.patch * self.merge

    @property
    def placeholder_ids(self) -> tuple[int, ...]:
        """Returns the tokens that grow into a video."""
        return (self.token_id,)

    @property
    def ids_around_placeholder(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Returns the tokens that a user types before and after the placeholder, and that stay in the prompt."""
        return (), ()

    def params(self) -> Tree:
        return self.vision.params()

    def __call__(self, weights: Tree, x: Array, context: LayerContext) -> Array:
        return self.vision(weights, x, context)

    def input_specs(self, bucket: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        return self.vision.input_specs(bucket)

    def with_config(self, config: Options) -> dict[str, Any]:
        """Returns the processor's options, as a checkpoint's config of it leaves them."""
        return self.with_options(self.defaults, config)

    def with_options(self, options: Options, given: Options) -> dict[str, Any]:
        """Puts the given options over the others. A rate of frames takes the place of an earlier count."""
        if given.get("fps"):
            options = {name: value for name, value in options.items() if name != "num_frames"}
        return {**options, **given}

    @abstractmethod
    def sample(self, timeline: Timeline, options: Options) -> Indices:
        """Picks frames as the family's processor does."""

    @abstractmethod
    def resizes(self, size: Size, frames: int, options: Options, max_rows: int) -> list[Size]:
        """Returns the sizes through which each frame is resized, up to one that makes at most `max_rows` rows."""

    @abstractmethod
    def to_call(self, frames: UInt8[np.ndarray, "at_once height width 3"], buckets: tuple[int, ...]) -> ProcessedImage:
        """Makes one call of the tower from resized frames."""

    @abstractmethod
    def expand(self, layout: VideoLayout) -> list[ImageItem]:
        """Returns what takes the placeholder's place. Each array has the rows of one frame."""

    def rotary(self, layout: VideoLayout, rows: Indices) -> tuple[Int[np.ndarray, "rows 3"], int] | None:
        """Returns the positions of one frame's rows and the room that they take, or None if they count as text does."""
        return None

    def rows_shape(self, grid: Grid) -> Grid:
        """Counts the frames, and a frame's rows down and across."""
        return grid[0], grid[1] // self.merge, grid[2] // self.merge

    def whole_positions(self, grid: Grid) -> Int[np.ndarray, "rows 3"]:
        return np.indices(self.rows_shape(grid), np.int32).reshape(3, -1).T.copy()

    def grid_of_embeddings(self, frames: int, rows_per_frame: int) -> Grid:
        """Returns a grid for embeddings that came without one. Raises ValueError if their places matter."""
        return frames, self.merge, rows_per_frame * self.merge

    def pixels_by_row(self, frames: UInt8[np.ndarray, "at_once height width 3"]) -> UInt8[np.ndarray, "rows pixels"]:
        """Cuts frames into rows. Within a row the order is by patch, by channel, by frame and then by pixel."""
        count, height, width, _ = frames.shape
        down, across = height // self.row_edge, width // self.row_edge
        cut = frames.reshape(count, down, self.merge, self.patch, across, self.merge, self.patch, 3)
        return cut.transpose(1, 4, 2, 5, 7, 0, 3, 6).reshape(down * across, -1)


def at_even_steps(total: int, count: int) -> Indices:
    """Picks the first frame of each of `count` equal parts of a video."""
    return np.arange(count) * total // count


def as_clock(seconds: float) -> str:
    minutes, seconds = divmod(int(seconds), 60)
    return f"{minutes:02d}:{seconds:02d}"
