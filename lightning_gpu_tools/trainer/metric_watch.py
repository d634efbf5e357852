"""Looks through what ``self.log`` was given for values that are not finite."""

import math
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_gpu_tools.diagnosis.numerics import BadMetric
from lightning_gpu_tools.hardware.accelerator import Accelerator, Readback
from lightning_gpu_tools.hardware.finiteness import FinitenessCheck
from lightning_gpu_tools.trainer import internals

_MOST_UNSENT_BATCHES = 256

_Logged = tuple[int, list[tuple[Any, Any]]]  # a step, and the handles and values logged in it


class MetricWatch:
    """A step only keeps references to its values. They go to the host together, in one copy."""

    def __init__(self, trainer: Trainer, accelerator: Accelerator, overflowed: Callable[[int], bool]) -> None:
        self._trainer, self._accelerator, self._overflowed = trainer, accelerator, overflowed
        self._logged = internals.LoggedValues(trainer)
        self._of_open_update: list[_Logged] = []
        self._unsent: list[_Logged] = []
        self._sent: deque[tuple[list[tuple[int, Any]], Readback]] = deque()
        self._bad: list[BadMetric] = []
        self._named: set[str] = set()

    def note_batch(self, step: int) -> None:
        self._of_open_update.append((step, self._logged.of_batch()))
        if len(self._of_open_update) > _MOST_UNSENT_BATCHES:  # a module may never step an optimizer
            self.close_update(skipped=False)

    def close_update(self, *, skipped: bool) -> None:
        """What a skipped update's batches logged is not held against the metrics."""
        if not skipped:
            self._unsent += self._of_open_update
        self._of_open_update = []
        if len(self._unsent) > _MOST_UNSENT_BATCHES:
            self._send()
            self._receive(wait=not self._accelerator.times_own_work)

    def note_epoch(self, step: int) -> None:
        self._unsent.append((step, self._logged.of_epoch()))

    def take_bad(self, *, wait: bool, look_at_weights: bool) -> list[BadMetric]:
        """The first non-finite value of each metric, among those that have reached the host. Each comes once."""
        self._send()
        self._receive(wait=wait)
        bad, self._bad = self._bad, []
        if not (bad and look_at_weights):
            return bad
        weights = [each.data for each in self._trainer.lightning_module.parameters() if each.is_floating_point()]
        finite = not FinitenessCheck(self._accelerator.device).any_non_finite(weights).item()
        return [metric._replace(weights_are_finite=finite) for metric in bad]

    def _send(self) -> None:
        by_device: defaultdict[torch.device, tuple[list[tuple[int, Any]], list[Tensor]]] = defaultdict(lambda: ([], []))
        for step, logged in self._unsent:
            for handle, value in logged:
                if isinstance(value, Tensor) and value.is_floating_point() and value.numel() == 1:
                    sources, values = by_device[value.device]
                    sources.append((step, handle))
                    values.append(value.reshape(()) if value.ndim else value)
        self._unsent = []
        for sources, values in by_device.values():
            stacked = torch.stack(values).detach()
            stacked = stacked if stacked.is_cpu else stacked.to(self._accelerator.device)
            self._sent.append((sources, self._accelerator.read_later(stacked)))

    def _receive(self, *, wait: bool) -> None:
        while self._sent and (wait or self._sent[0][1].arrived()):
            sources, readback = self._sent.popleft()
            for (step, handle), value in zip(sources, readback.value(), strict=True):
                # A logged gradient norm is infinite whenever a scaler overflows.
                if math.isfinite(value) or self._overflowed(step):
                    continue
                if (name := self._logged.name(handle)) not in self._named:
                    self._named.add(name)
                    self._bad.append(BadMetric(step, self._trainer.global_rank, name, str(value)))
