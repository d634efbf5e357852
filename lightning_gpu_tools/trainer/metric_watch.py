"""Looks through what ``self.log`` was given for values that are not finite."""

import math
from collections import defaultdict, deque
from typing import NamedTuple

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_gpu_tools.diagnosis.numerics import BadMetric
from lightning_gpu_tools.hardware.accelerator import Accelerator, Readback
from lightning_gpu_tools.trainer import internals

_MOST_UNSENT_VALUES = 1024


class _Logged(NamedTuple):
    step: int
    name: str
    value: Tensor


class MetricWatch:
    """A step only keeps references to its values. They go to the host together, in one copy."""

    def __init__(self, trainer: Trainer, accelerator: Accelerator) -> None:
        self._trainer, self._accelerator = trainer, accelerator
        self._latest: dict[str, Tensor] = {}
        self._of_open_update: list[_Logged] = []
        self._unsent: list[_Logged] = []
        self._sent: deque[tuple[list[_Logged], Readback]] = deque()
        self._bad: list[BadMetric] = []
        self._named: set[str] = set()

    def note_batch(self, step: int) -> None:
        for name, value in internals.logged_values(self._trainer, on_step=True):
            if self._latest.get(name) is not value:  # else it is left from an earlier batch
                self._latest[name] = value
                self._of_open_update.append(_Logged(step, name, value))

    def close_update(self, *, skipped: bool) -> None:
        """What a skipped update's batches logged is not held against the metrics."""
        if not skipped:
            self._unsent += self._of_open_update
        self._of_open_update = []
        if len(self._unsent) > _MOST_UNSENT_VALUES:
            self._send()
            self._receive(wait=not self._accelerator.times_own_work)

    def note_epoch(self, step: int) -> None:
        self._unsent += [_Logged(step, *each) for each in internals.logged_values(self._trainer, on_step=False)]

    def take_bad(self, *, wait: bool) -> list[BadMetric]:
        """The first non-finite value of each metric, among those that have reached the host. Each comes once."""
        self._send()
        self._receive(wait=wait)
        bad, self._bad = self._bad, []
        return bad

    def _send(self) -> None:
        by_place = defaultdict(list)
        for each in self._unsent:
            by_place[each.value.is_cpu].append(each)
        self._unsent = []
        for on_host, logged in by_place.items():
            values = [each.value.reshape(()) if each.value.ndim else each.value for each in logged]
            if not on_host:
                values = [value.to(self._accelerator.device) for value in values]
            self._sent.append((logged, self._accelerator.read_later(torch.stack(values).detach())))

    def _receive(self, *, wait: bool) -> None:
        while self._sent and (wait or self._sent[0][1].arrived()):
            logged, readback = self._sent.popleft()
            for each, value in zip(logged, readback.value(), strict=True):
                if not math.isfinite(value) and each.name not in self._named:
                    self._named.add(each.name)
                    self._bad.append(BadMetric(each.step, self._trainer.global_rank, each.name, str(value)))
