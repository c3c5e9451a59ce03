"""Finds workers whose own memory keeps growing."""

from typing import NamedTuple

_LEAST_BYTES = 2**27  # smaller growth is not reported
_LEAST_S = 4.0  # nor is growth over a shorter time
_LEAST_READINGS = 4  # or over fewer readings
_MOST_READINGS = 64  # beyond this, every other reading is dropped


class Growth(NamedTuple):
    """How much all of a loader's workers on this node have grown, and how fast."""

    grown_bytes: int
    bytes_per_s: float


class MemoryGrowth:
    """Follows the memory of a loader's workers, to find a leak.

    Growth counts only while it lasts: a cache that has filled up is no leak.
    """

    def __init__(self) -> None:
        self._pids: set[int] = set()
        self._readings: list[tuple[float, int]] = []
        self._earlier: Growth | None = None  # of workers that have ended

    def add(self, at: float, private_bytes: dict[int, int]) -> None:
        """Takes each worker's unshared memory, by pid, at the time `at`."""
        if private_bytes.keys() != self._pids:
            self._earlier = self.found
            self._pids = set(private_bytes)
            self._readings = []
        if len(self._readings) >= _MOST_READINGS:
            del self._readings[1::2]
        self._readings.append((at, sum(private_bytes.values())))

    @property
    def found(self) -> Growth | None:
        """The lasting growth of the present workers, or else of earlier ones.

        None if there is none.
        """
        if len(self._readings) < _LEAST_READINGS:
            return self._earlier
        began, first = self._readings[0]
        ended, last = self._readings[-1]
        halfway = (began + ended) / 2
        middle_at, middle = min(self._readings[1:-1], key=lambda each: abs(each[0] - halfway))
        early = (middle - first) / (middle_at - began)
        late = (last - middle) / (ended - middle_at)
        # A leak grows at a similar rate in both halves. A cache levels off, and a jump is no rate.
        is_steady = early / 3 < late < early * 6
        if last - first < _LEAST_BYTES or ended - began < _LEAST_S or not is_steady:
            return self._earlier
        return Growth(last - first, late)
