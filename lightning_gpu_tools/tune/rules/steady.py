"""Tells a trial's steady batches from its warm-up, and works out their pace."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from lightning_gpu_tools.core.phases import WARM_UP_STEPS
from lightning_gpu_tools.tune.messages import COMPARED_BATCHES, Timing

_MIN_WARM_UP_SEC = 0.3
_MAX_WARM_UP_SEC = 5.0
_MIN_BATCHES = 4


class Batch(NamedTuple):
    """``seconds`` has the others, and no validation or hook between epochs."""

    samples: int
    seconds: float
    wait_sec: float = 0.0
    epoch_start_sec: float = 0.0  # the wait for an epoch's first batch
    optimizer_sec: float = 0.0
    ends_step: bool = True
    is_unusual: bool = False  # it has compiled, or could not be timed


@dataclass
class SteadyWindow:
    """The first steps live on what workers have queued meanwhile, and later ones get their batches in bursts."""

    steady_sec: float
    workers: int = 0
    queued_batches: int = 0
    is_complete: bool = False
    untimed: list[Batch] = field(default_factory=list)
    timed: list[Batch] = field(default_factory=list)
    _is_warm: bool = False
    _warm_up_sec: float = 0.0
    _timed_sec: float = 0.0

    def add(self, batch: Batch) -> None:
        if self.is_complete:
            return
        if batch.is_unusual or not self._is_warm:
            self._warm_up_sec += batch.seconds if self.untimed and not batch.is_unusual else 0.0
            self.untimed.append(batch)
            self._is_warm |= batch.ends_step and self._has_warmed_up()
            return
        self.timed.append(batch)
        self._timed_sec += batch.seconds
        count = len(self.timed)
        is_long = self._timed_sec >= self.steady_sec and count >= max(_MIN_BATCHES, 2 * self.workers)
        has_whole_bursts = count % max(self.workers, 1) == 0 or self._timed_sec > 2 * self.steady_sec
        self.is_complete = batch.ends_step and is_long and has_whole_bursts

    @property
    def has_seen_epoch_start(self) -> bool:
        return any(each.epoch_start_sec for each in self.timed)

    def timing(self, batches_per_epoch: float, restart_sec: float = 0.0) -> Timing | None:
        """Spread an epoch's start over its batches. ``restart_sec`` is that, if it was timed apart."""
        batches = self.timed
        if len(batches) < _MIN_BATCHES:
            return None
        starts = [index for index, each in enumerate(batches) if each.epoch_start_sec]
        if len(starts) > 1:
            batches = batches[starts[0] : starts[-1]]
        sums: list[float] = [sum(each) for each in zip(*batches, strict=True)]
        samples, seconds, wait_sec, seen_sec, optimizer_sec, *_ = sums
        starts_sec: float = seen_sec
        if len(starts) <= 1 and math.isfinite(batches_per_epoch):
            starts_sec = (seen_sec or restart_sec) * len(batches) / batches_per_epoch
        seconds += starts_sec - seen_sec
        batch_sec = seconds / len(batches)
        return Timing(
            samples_per_sec=samples / seconds,
            batch_sec=batch_sec,
            warm_up_sec=max(0.0, sum(each.seconds - batch_sec for each in self.untimed)),
            wait_fraction=(wait_sec + starts_sec - seen_sec) / seconds,
            epoch_start_fraction=starts_sec / seconds,
            optimizer_fraction=optimizer_sec / seconds,
        )

    def _has_warmed_up(self) -> bool:
        count = len(self.untimed)
        has_used_queue = count >= COMPARED_BATCHES + self.queued_batches or self._warm_up_sec >= _MAX_WARM_UP_SEC
        return count >= WARM_UP_STEPS and self._warm_up_sec >= _MIN_WARM_UP_SEC and has_used_queue
