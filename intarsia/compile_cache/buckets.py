"""Chooses the sizes that programs are compiled for. A step is padded to the smallest one that holds it."""

from bisect import bisect_left
from dataclasses import dataclass

# A GPU has a bucket for one stream, which then launches no prefill kernel and moves no padding.
_SMALL_TOKEN_BUCKETS = {"cpu": (1, 4, 16), "gpu": (1, 16)}
_DEFAULT_SMALL_TOKEN_BUCKETS = (16,)
# A smaller step waits for its weights and not for its arithmetic, so its padding costs little.
_FIRST_HALFWAY_BUCKET = 192


@dataclass(frozen=True)
class Ladder:
    """Bucket sizes, in ascending order."""

    sizes: tuple[int, ...]

    @classmethod
    def up_to(cls, limit: int, small: tuple[int, ...], growth: int = 2) -> "Ladder":
        """Returns a ladder of the `small` sizes, then each `growth` times the last, and then the limit itself."""
        sizes = list(small)
        while sizes[-1] < limit:
            sizes.append(growth * sizes[-1])
        below_limit = [size for size in sizes if size < limit]
        return cls((*below_limit, limit))

    @classmethod
    def for_tokens(cls, budget: int, platform: str) -> "Ladder":
        """Returns the ladder for a step's tokens.

        The CPU kernels skip padding. An accelerator computes it, so it also gets sizes between the doublings.
        """
        doublings = cls.up_to(budget, _SMALL_TOKEN_BUCKETS.get(platform, _DEFAULT_SMALL_TOKEN_BUCKETS))
        if platform == "cpu":
            return doublings
        sizes = set(doublings.sizes)
        for size in doublings.sizes:
            halfway = size * 3 // 2
            if _FIRST_HALFWAY_BUCKET <= halfway < budget:
                sizes.add(halfway)
        return cls(tuple(sorted(sizes)))

    @classmethod
    def for_entries(cls, limit: int, platform: str) -> "Ladder":
        """Returns the ladder for the sampler's entries.

        A CPU's sampler skips padding, and so needs few sizes. An accelerator takes as long over 16 entries as over one.
        """
        return cls.up_to(limit, (1, 16), growth=4) if platform == "cpu" else cls.up_to(limit, (16,))

    @property
    def top(self) -> int:
        return self.sizes[-1]

    def fit(self, count: int) -> int:
        """Returns the smallest bucket that holds `count`."""
        return self.sizes[bisect_left(self.sizes, count)]
