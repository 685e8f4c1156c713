"""The sizes that a tower is compiled for. The engine schedules by them, so this imports no JAX."""

from typing import NamedTuple

VISION_TOWER = "image"


class Bucket(NamedTuple):
    """A shape of input. There is one program for each batch size."""

    tower: str
    number: int  # tells the tower's buckets apart
    rows: int  # that one input gives
    batch_sizes: tuple[int, ...]

    @classmethod
    def of_vision(cls, rows: int) -> "Bucket":
        """One tile or picture has patches enough to fill any device, so there is no batching."""
        return cls(VISION_TOWER, rows, rows, (1,))

    def program_name(self, batch_size: int) -> str:
        return f"encoder_{self.tower}_{self.number}x{batch_size}"
