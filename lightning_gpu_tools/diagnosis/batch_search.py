"""Chooses which batch size to try next, so as to reach the ceiling from below in few trials."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from lightning_gpu_tools.diagnosis.memory_budget import Gauge, MemoryKind, fullest
from lightning_gpu_tools.sizes import format_bytes

Limit = Literal["device-memory", "host-memory", "dataset", "max_batch_size"]

_LARGEST_JUMP = 16
_SMALLEST_GAIN = 0.02  # not worth another trial
_AIM = 0.995  # of the room, so that a good prediction lands under the ceiling and not on it
_MOST_TRIALS = 24


@dataclass(frozen=True)
class Trial:
    """One batch size that was run. The figures are ``None`` if it ran out of memory.

    Attributes:
        peak_bytes: The device memory of one process at its highest; the fullest rank's.
        samples_per_sec: Over all ranks, of one step, without loading data or exchanging gradients.
        fits: Whether it stayed under every ceiling, with the margin.
    """

    batch_size: int
    peak_bytes: int | None
    samples_per_sec: float | None
    fits: bool


@dataclass(frozen=True)
class BatchSizeResult:
    """The batch size for one device, what kept it from being larger, and the trials in the order they ran."""

    batch_size: int
    limited_by: Limit
    trials: tuple[Trial, ...]

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "BatchSizeResult":
        return cls(fields["batch_size"], fields["limited_by"], tuple(Trial(**each) for each in fields["trials"]))

    def table(self) -> str:
        rows = [f"{'batch size':>12}{'peak memory':>14}{'samples/s':>12}"]
        for trial in sorted(self.trials, key=lambda each: each.batch_size):
            memory = "-" if trial.peak_bytes is None else format_bytes(trial.peak_bytes)
            rate = trial.samples_per_sec
            speed = "-" if rate is None else f"{rate:,.{0 if rate >= 100 else 1}f}"
            note = "chosen" if trial.batch_size == self.batch_size else "" if trial.fits else "over the ceiling"
            rows.append(f"{trial.batch_size:>12,}{memory:>14}{speed:>12}  {note}".rstrip())
        return "\n".join(rows)


@dataclass(frozen=True)
class Measurement:
    """The gauges of all ranks in one trial; the same gauges, in the same order, in each trial."""

    batch_size: int
    gauges: Sequence[Gauge]
    ran_out: bool = False  # so the gauges show less than it needs

    @property
    def fits(self) -> bool:
        return not self.ran_out and all(gauge.used_bytes <= gauge.ceiling_bytes for gauge in self.gauges)

    @property
    def tightest(self) -> Gauge:
        return fullest(gauge for gauge in self.gauges if not self.ran_out or gauge.kind == "device-memory")


class Search:
    """Feed it each measurement, and ask for the next size until there is none."""

    def __init__(self, smallest: int, largest: int | None) -> None:
        self.smallest = smallest
        self._largest = math.inf if largest is None else largest
        self._bound: Limit = "max_batch_size"
        self.measurements: list[Measurement] = []

    def bound_by_dataset(self, samples: int) -> None:
        if samples < self._largest:
            self._largest, self._bound = samples, "dataset"

    @property
    def best(self) -> Measurement | None:
        return next(reversed(self._fitting()), None)

    def next_size(self) -> int | None:
        best, too_large = self.best, self._smallest_too_large()
        if best is None:
            if too_large is None:  # BatchNorm refuses a batch of one
                return int(min(max(self.smallest, 2), self._largest))
            return self.smallest if too_large.batch_size > self.smallest else None
        if len(self.measurements) >= _MOST_TRIALS:
            return None
        size = int(min(self._prediction()[0], self._largest))
        if too_large is not None and (too_large.ran_out or size >= too_large.batch_size):
            size = min(size, (best.batch_size + too_large.batch_size) // 2)
        worthwhile = size > best.batch_size * (1 + _SMALLEST_GAIN) or best.batch_size < size == self._largest
        return size if worthwhile else None

    def limited_by(self) -> Limit:
        best, too_large = self.best, self._smallest_too_large()
        if best is not None and best.batch_size >= self._largest:
            return self._bound
        return self._prediction()[1] if too_large is None else too_large.tightest.kind

    def _fitting(self) -> list[Measurement]:
        fitting = (each for each in self.measurements if each.fits and each.batch_size <= self._largest)
        return sorted(fitting, key=lambda each: each.batch_size)

    def _smallest_too_large(self) -> Measurement | None:
        return min(
            (each for each in self.measurements if not each.fits), key=lambda each: each.batch_size, default=None
        )

    def _prediction(self) -> tuple[float, MemoryKind]:
        *smaller, best = self._fitting()
        other = self._smallest_too_large()
        if other is None or other.ran_out:
            other = smaller[-1] if smaller else None
        return min((_size_at_ceiling(best, other, position), gauge.kind) for position, gauge in enumerate(best.gauges))


def _size_at_ceiling(best: Measurement, other: Measurement | None, position: int) -> float:
    """Where one gauge will reach its ceiling, from the largest size that fits and perhaps one other."""
    size, gauge = best.batch_size, best.gauges[position]
    growth_bytes = _growth_bytes(gauge)
    exponent, by_slope, bracketed = 1.0, size + 1.0, False  # with no slope yet, the least step that gives one
    if other is not None:
        other_size, other_gauge = other.batch_size, other.gauges[position]
        slope = (gauge.used_bytes - other_gauge.used_bytes) / (size - other_size)
        by_slope = size + _AIM * (gauge.ceiling_bytes - gauge.used_bytes) / slope if slope > 0 else math.inf
        exponent = max(1.0, math.log(growth_bytes / _growth_bytes(other_gauge)) / math.log(size / other_size))
        bracketed = other_gauge.used_bytes > other_gauge.ceiling_bytes

    def by_proportion(limit_bytes: float) -> float:
        # As if all above the floor grew with the batch. A fixed part in it makes this err low.
        return float(size * max(1.0, _AIM * (limit_bytes - gauge.floor_bytes) / growth_bytes) ** (1 / exponent))

    estimate = by_proportion(gauge.ceiling_bytes)
    if exponent == 1.0:
        # The slope sees through a fixed part, but not a second peak that overtakes the first: at most double on it.
        estimate = max(estimate, by_slope if bracketed else min(by_slope, 2.0 * size))
    if gauge.fatal_bytes is not None:
        estimate = min(estimate, max(by_proportion(gauge.fatal_bytes), size + 1.0))
    return min(estimate, _LARGEST_JUMP * size)


def _growth_bytes(gauge: Gauge) -> int:
    return max(1, gauge.used_bytes - gauge.floor_bytes)
