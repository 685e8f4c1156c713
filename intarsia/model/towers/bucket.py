"""The sizes that a tower is compiled for. The engine schedules by them, so this imports no JAX."""

from typing import NamedTuple

VISION_TOWER = "image"
AUDIO_TOWER = "model.audio"  # a user's encoder may be called "audio", and none has a dot in its name
BUILT_IN_TOWERS = (VISION_TOWER, AUDIO_TOWER)


class Bucket(NamedTuple):
    """A shape of input. There is one program for each batch size."""

    tower: str
    number: int  # tells the tower's buckets apart
    rows: int  # that one input gives
    batch_sizes: tuple[int, ...]

    @classmethod
    def built_in(cls, tower: str, rows: int) -> "Bucket":
        """One tile, picture or stretch of sound has tokens enough to fill a device, so there is no batching."""
        return cls(tower, rows, rows, (1,))

    def program_name(self, batch_size: int) -> str:
        return f"encoder_{self.tower}_{self.number}x{batch_size}"
