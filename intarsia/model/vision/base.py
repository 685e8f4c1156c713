"""What a family says about its images: how pixels become rows, and what stands around those rows in a prompt."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from jax import Array
from jaxtyping import Float, Int, UInt8

from intarsia.model.vision.vit import Tree, Vit
from intarsia.ops.backend import Backend

Grid = tuple[int, int, int]
# Text, a token id, or which of the image's rows come here.
Segment = str | int | Int[np.ndarray, " rows"]
UNSPLIT: Grid = (1, 0, 0)


class Layout(NamedTuple):
    """Where an image's rows belong. The meaning of `grid` is the family's."""

    grid: Grid
    positions: Int[np.ndarray, "rows 3"]  # tile, y, x


class Cut(NamedTuple):
    """A picture as calls of the tower's program for `bucket`, each of which gives `rows` rows."""

    bucket: int
    calls: list[tuple[np.ndarray, ...]]
    rows: int
    patches: int  # of one call: what it costs
    # The image's rows, as indices into all that the calls give.
    order: Int[np.ndarray, " rows"]
    layout: Layout


@dataclass(frozen=True)
class Vision(ABC):
    """The defaults suit a tower of square tiles, whose rows stand in the prompt as they are."""

    vit: Vit
    hidden_size: int
    token_id: int
    tile_rows: int

    attends_both_ways: ClassVar[bool] = False

    @abstractmethod
    def sources(self) -> Tree: ...

    @abstractmethod
    def encode(
        self, backend: Backend, weights: Tree, patches: Float[Array, "patches pixels"], *more: Array
    ) -> Float[Array, "rows hidden"]: ...

    def buckets(self, most_rows: int) -> tuple[int, ...]:
        """The row counts that the tower is compiled for."""
        return (self.tile_rows,)

    def input_specs(self, bucket: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        """First the patches, as bytes by channel."""
        return (jax.ShapeDtypeStruct((self.vit.side**2, 3, self.vit.patch**2), np.uint8),)

    def processor_options(self, processor: Any, given: Mapping[str, Any], buckets: tuple[int, ...]) -> dict[str, Any]:
        return dict(given)

    def cut(self, processed: Mapping[str, Any], buckets: tuple[int, ...]) -> Cut:
        """From what transformers' image processor gives for one picture."""
        return self.cut_tiles(processed["pixel_values"], UNSPLIT)

    def rows_in(self, grid: Grid) -> int:
        """Of an image of which no row has been dropped."""
        return (grid[1] * grid[2] + 1) * self.tile_rows

    def whole_layout(self, grid: Grid | None, rows: int) -> Layout:
        """Of embeddings that came without positions. Raises ValueError if they need some."""
        return Layout(grid or UNSPLIT, np.zeros((rows, 3), np.int32))

    def surround(self, layout: Layout) -> list[Segment]:
        """What takes the placeholder's place. Raises ValueError for a layout that makes no sense."""
        return [np.arange(len(layout.positions))]

    def rotary(self, layout: Layout) -> tuple[Int[np.ndarray, "rows 3"], int] | None:
        """The rows' positions on three axes and the room that they take, if they are not counted as text is."""
        return None

    @property
    def placeholder_id(self) -> int:
        return self.token_id

    @property
    def placeholder_ids(self) -> tuple[int, ...]:
        """All that a user types for one image."""
        return (self.placeholder_id,)

    def check_whole(self, grid: Grid, rows: int) -> None:
        if rows != self.rows_in(grid):
            raise ValueError(
                f"has {rows} rows where its grid has {self.rows_in(grid)}; a selection needs image_positions"
            )

    def cut_tiles(self, pixels: UInt8[np.ndarray, "*tiles 3 height width"], grid: Grid) -> Cut:
        side, patch, pixels = self.vit.side, self.vit.patch, np.asarray(pixels, np.uint8)
        if not all(0 <= size - side * patch < patch for size in pixels.shape[-2:]):
            raise ValueError(f"was processed to {pixels.shape[-2:]} pixels, but the tower takes {side * patch} square")
        tiles = pixels[..., : side * patch, : side * patch].reshape(-1, 3, side, patch, side, patch)
        calls = [(tile.transpose(1, 3, 0, 2, 4).reshape(side**2, 3, -1),) for tile in tiles]
        layout = Layout(grid, self.tile_positions(len(tiles)))
        return Cut(self.tile_rows, list(calls), self.tile_rows, side**2, np.arange(len(layout.positions)), layout)

    def tile_positions(self, tiles: int) -> Int[np.ndarray, "rows 3"]:
        tile, place = np.divmod(np.arange(tiles * self.tile_rows, dtype=np.int32), self.tile_rows)
        return np.stack([tile, *np.divmod(place, int(self.tile_rows**0.5))], 1)


@dataclass(frozen=True)
class TiledVision(Vision):
    """A family whose prompts name each tile: the grid's, and one of the whole picture."""

    def whole_layout(self, grid: Grid | None, rows: int) -> Layout:
        if grid is None or grid[1] * grid[2] == 0:
            return super().whole_layout(grid, rows)
        self.check_whole(grid, rows)
        return Layout(grid, self.tile_positions(_tile_count(grid)))

    def rows_by_tile(self, layout: Layout) -> list[Int[np.ndarray, " rows"]]:
        tiles, count = layout.positions[:, 0], _tile_count(layout.grid)
        if not 0 <= tiles.min() <= tiles.max() < count:
            raise ValueError(f"has image_positions that name a tile outside 0 to {count - 1}")
        return [np.flatnonzero(tiles == tile) for tile in range(count)]


def _tile_count(grid: Grid) -> int:
    if max(grid) > 64:
        raise ValueError(f"has the grid {grid}; expected at most 64 tiles a side")
    return grid[1] * grid[2] + 1
