"""Splits a fit's time into phases, on the device's own timeline and without waiting for it."""

import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any

from lightning_gpu_tools.diagnosis.throughput import Phase, StepTimes
from lightning_gpu_tools.hardware.accelerator import Timeline

Receiver = Callable[[StepTimes, list[Any]], None]

# The first steps compile, tune kernels, allocate optimizer state and rebuild DDP's buckets.
WARM_UP_STEPS = 3
_MOST_UNREAD_MARKS = 256
# Any other batch is a validation's, and any other checkpoint is part of what a validation or an epoch's end costs.
_ONLY_AFTER = {Phase.WORK: Phase.DATA, Phase.CHECKPOINT: Phase.WORK}


class StepClock:
    """Puts a mark into the device's queue at each change of phase, and reads the marks once they are reached.

    While the device is still busy with earlier work, the marks around a slow fetch are reached back to back. So
    `Phase.DATA` comes out as the time that the device stood idle, not the time that the host spent in the loader.
    """

    def __init__(self, timeline: Timeline) -> None:
        self.phase = Phase.EPOCH_START
        self._timeline = timeline
        # Each mark with the phase that it begins, and a note if it ends a step.
        self._marks: list[tuple[Any, Phase, Any]] = [(timeline.mark(), self.phase, None)]
        self._receivers: list[Receiver] = []
        self._steps_read = 0

    def subscribe(self, receiver: Receiver) -> None:
        """``receiver`` gets the times of some finished steps together, with their notes. Warm-up steps come apart."""
        self._receivers.append(receiver)

    def enter(self, phase: Phase) -> None:
        if phase is not self.phase and _ONLY_AFTER.get(phase, self.phase) is self.phase:
            self.phase = phase
            self._marks.append((self._timeline.mark(), phase, None))

    def end_step(self, note: Any) -> None:
        """Close an optimizer step. ``note`` is anything but ``None``."""
        self._marks.append((self._timeline.mark(), self.phase, note))
        if len(self._marks) > _MOST_UNREAD_MARKS:  # many at once cost less than a few at each step
            self.read_marks()

    def read_marks(self) -> None:
        marks, timeline = self._marks, self._timeline
        last = len(marks) - 1  # the end of the last step that the device has finished
        while last and (marks[last][2] is None or not timeline.reached(marks[last][0])):
            last -= 1
        finished, self._marks = marks[: last + 1], marks[last:]
        times, notes = StepTimes(), []
        for (start, phase, _), (end, _, note) in pairwise(finished):
            times.seconds[phase] += timeline.seconds_between(start, end)
            times.visits[phase] += 1
            timeline.recycle(start)
            if note is not None:
                notes.append(note)
                self._steps_read += 1
                if self._steps_read == WARM_UP_STEPS:
                    self._deliver(times, notes)
                    times, notes = StepTimes(), []
        if notes:
            self._deliver(times, notes)

    def _deliver(self, times: StepTimes, notes: list[Any]) -> None:
        times.warming_up = self._steps_read <= WARM_UP_STEPS
        for receiver in self._receivers:
            receiver(times, notes)

    def read_last_marks(self, timeout_sec: float = 10.0) -> None:
        """After the last step, let the device catch up. Polled, so that a stuck device can't hold the run."""
        deadline_sec = time.monotonic() + timeout_sec
        self.read_marks()
        while any(note is not None for _, _, note in self._marks[1:]) and time.monotonic() < deadline_sec:
            time.sleep(0.002)
            self.read_marks()
