"""The sizes that programs are compiled for. A step is padded to the smallest one that holds it."""

from bisect import bisect_left
from dataclasses import dataclass


@dataclass(frozen=True)
class Ladder:
    sizes: tuple[int, ...]

    @classmethod
    def up_to(cls, limit: int, small: tuple[int, ...]) -> "Ladder":
        """The `small` sizes, then doublings, and last the limit itself."""
        sizes = list(small)
        while sizes[-1] < limit:
            sizes.append(2 * sizes[-1])
        return cls((*(size for size in sizes if size < limit), limit))

    @classmethod
    def for_tokens(cls, budget: int, on_cpu: bool) -> "Ladder":
        """The CPU kernels skip padding. An accelerator does not, so it gets halfway sizes too, and none below 16."""
        if on_cpu:
            return cls.up_to(budget, (1, 4, 16))
        sizes = cls.up_to(budget, (16,)).sizes
        return cls(tuple(sorted({*sizes, *(size * 3 // 2 for size in sizes if 32 <= size < budget * 2 / 3)})))

    @property
    def top(self) -> int:
        return self.sizes[-1]

    def fit(self, count: int) -> int:
        return self.sizes[bisect_left(self.sizes, count)]
