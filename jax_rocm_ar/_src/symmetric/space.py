"""Places buffers in a pool. Every process makes the same calls, and so finds the same places."""

from collections.abc import Iterator

ALIGNMENT = 256


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class Space:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._sizes: dict[int, int] = {}  # by start

    def _gaps(self) -> Iterator[tuple[int, int]]:
        """Each free range's size and start."""
        end = 0
        for start, size in (*sorted(self._sizes.items()), (self.capacity, 0)):
            yield start - end, end
            end = start + size

    @property
    def used(self) -> int:
        return sum(self._sizes.values())

    @property
    def largest_gap(self) -> int:
        return max(self._gaps())[0]

    def take(self, size: int) -> int:
        """The start of the smallest gap that is large enough. There must be one."""
        _, start = min(gap for gap in self._gaps() if gap[0] >= size)
        self._sizes[start] = size
        return start

    def give_back(self, start: int) -> None:
        del self._sizes[start]
