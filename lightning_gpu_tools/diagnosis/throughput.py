"""The arithmetic of rates: from timed steps on each rank to figures for the whole job."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple


class Phase(IntEnum):
    """Where a fit's time goes. `WORK` and `DATA` together are training."""

    WORK = 0  # forward, backward, optimizer, and the loop around them
    DATA = 1
    VALIDATION = 2
    CHECKPOINT = 3
    EPOCH_START = 4
    EPOCH_END = 5


@dataclass
class StepTimes:
    """The seconds in each phase, and how often it came, over some whole optimizer steps."""

    seconds: list[float] = field(default_factory=lambda: [0.0] * len(Phase))
    visits: list[int] = field(default_factory=lambda: [0] * len(Phase))
    warming_up: bool = False

    def add(self, phase: Phase, seconds: float, visits: int = 1) -> None:
        self.seconds[phase] += seconds
        self.visits[phase] += visits


class Tally(NamedTuple):
    """What one rank did in some whole optimizer steps. A count that could not be had is ``None``."""

    steps: int = 0
    batches: int = 0
    samples: float | None = 0
    tokens: float | None = 0
    training_sec: float = 0.0
    data_wait_sec: float | None = 0.0

    def plus(self, other: "Tally") -> "Tally":
        return Tally._make([None if a is None or b is None else a + b for a, b in zip(self, other, strict=True)])

    def shared_by(self, ranks: int) -> "Tally":
        """This rank's part, where that many ranks work on each batch together."""
        return self._replace(samples=self.samples and self.samples / ranks, tokens=self.tokens and self.tokens / ranks)


def rates(ranks: Sequence[Tally]) -> dict[str, float]:
    """Figures for the job. Each rank's rate is over its own steps, since each device lags its host differently."""
    if any(rank.training_sec <= 0 for rank in ranks):
        return {}
    figures = {"step_time_ms": max(1000 * rank.training_sec / rank.steps for rank in ranks)}
    for name, count, combine in (
        ("samples_per_sec", "samples", sum),
        ("tokens_per_sec", "tokens", sum),
        ("data_wait_fraction", "data_wait_sec", max),
    ):
        if all(getattr(rank, count) is not None for rank in ranks):
            figures[name] = combine(getattr(rank, count) / rank.training_sec for rank in ranks)
    return figures


def global_batch_size(ranks: Sequence[Tally]) -> float | None:
    """Mean samples in an optimizer step, over all ranks and accumulated batches."""
    if any(rank.samples is None or not rank.steps for rank in ranks):
        return None
    return sum((rank.samples or 0) / rank.steps for rank in ranks)


def describe(ranks: Sequence[Tally]) -> str | None:
    """The rates of a whole fit in one line."""
    figures = rates(ranks)
    if not figures:
        return None
    parts = [
        f"{_rounded(figures[f'{unit}_per_sec'])} {unit}/s"
        for unit in ("samples", "tokens")
        if f"{unit}_per_sec" in figures
    ]
    batch = global_batch_size(ranks)
    of_samples = "" if batch is None else f" of {_rounded(batch)} samples"
    parts.append(f"{_rounded(figures['step_time_ms'])} ms for a step{of_samples}")
    if "data_wait_fraction" in figures:
        parts.append(f"{figures['data_wait_fraction']:.0%} of the time waiting for data")
    return ", ".join(parts) + "."


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
