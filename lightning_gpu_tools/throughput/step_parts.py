"""Follows forward, backward and the optimizer through the batches that are split or counted."""

import math

import torch
from torch import Tensor

from lightning_gpu_tools.core.phases import PARTS, Phase
from lightning_gpu_tools.runtime.run_context import RunContext
from lightning_gpu_tools.runtime.step_clock import StepClock
from lightning_gpu_tools.throughput.flops.count import FlopCount


class StepParts:
    """The parts nest: the optimizer calls the other two, and under manual optimization forward does."""

    def __init__(self, run: RunContext, clock: StepClock) -> None:
        self.is_active = False  # a batch that is not followed costs no marks
        self.count: FlopCount | None = None  # is entered for forward and backward
        self._run = run
        self._clock = clock
        self._enter = clock.enter if run.accelerator.is_cpu else self._enter_on_device
        self._open = [Phase.WORK]
        self._entered_at_sec = 0.0
        self._count_is_entered = False
        self._entered_in_inference_mode = False
        self._unfinished: list[FlopCount] = []

    def begin(self, phase: Phase) -> None:
        if self.is_active:
            self._open.append(phase)
            self._enter(phase)
            if self.count is not None:
                self._update_count(self.count)

    def end(self, phase: Phase) -> None:
        if phase in self._open:
            while self._open.pop() is not phase:  # an error has cut that inner part short
                pass
            if self.count is not None:
                self._update_count(self.count)
            self._enter(self._open[-1])

    def before_backward(self, loss: Tensor) -> None:
        if self.count is not None:
            self.count.before_backward(loss, self._run.model)

    def end_batch(self) -> None:
        self.is_active = False
        del self._open[1:]
        if self.count is not None:
            self._update_count(self.count)
            self.count = None
        self.leave_counts()

    def leave_counts(self) -> None:
        """A count can't be left within a later mode of the script's, which restores torch's flags as it ends."""
        while self._unfinished and torch.is_inference_mode_enabled() <= self._entered_in_inference_mode:
            if self._unfinished[-1].is_under_later_mode():
                return
            self._unfinished.pop().__exit__(None, None, None)

    def _update_count(self, count: FlopCount) -> None:
        count.paused = self._open[-1] is Phase.OPTIMIZER
        is_in_pass = Phase.FORWARD in self._open or Phase.BACKWARD in self._open
        if is_in_pass == self._count_is_entered:
            return
        self._count_is_entered = is_in_pass
        if is_in_pass:
            self.leave_counts()
            self._entered_in_inference_mode = torch.is_inference_mode_enabled()
            count.__enter__()  # type: ignore[no-untyped-call]
        else:
            count.paused = True
            self._unfinished.append(count)
            self.leave_counts()

    def _enter_on_device(self, phase: Phase) -> None:
        if self._run.accelerator.is_capturing():
            return
        # Within a part, the device can stand idle only while the host is queuing it, and not at all if the host has
        # queued it whole before the device begins.
        now_sec = self._run.clock()
        if self._clock.phase not in PARTS:
            max_idle_sec = math.inf
        elif self._clock.device_is_behind():
            max_idle_sec = 0.0
        else:
            max_idle_sec = now_sec - self._entered_at_sec
        self._entered_at_sec = now_sec
        self._clock.enter(phase, max_idle_sec)
