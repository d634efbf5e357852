"""Splits a fit's time into phases, on the device's own timeline and without waiting for it."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

from lightning_gpu_tools.diagnosis.throughput import Phase, StepTimes
from lightning_gpu_tools.hardware.accelerator import Timeline

Receiver = Callable[[StepTimes], None]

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
        self._marks: deque[tuple[Any, Phase, Receiver | None]] = deque([(timeline.mark(), self.phase, None)])
        self._times = StepTimes()

    def enter(self, phase: Phase) -> None:
        if phase is not self.phase and _ONLY_AFTER.get(phase, self.phase) is self.phase:
            self.phase = phase
            self._marks.append((self._timeline.mark(), phase, None))

    def end_step(self, receiver: Receiver) -> None:
        """Close an optimizer step. ``receiver`` gets the times since the last one, once the marks are read."""
        self._marks.append((self._timeline.mark(), self.phase, receiver))
        if len(self._marks) > _MOST_UNREAD_MARKS:  # many at once cost less than a few at each step
            self.read_marks()

    def read_marks(self) -> None:
        marks, timeline = self._marks, self._timeline
        while len(marks) > 1 and timeline.reached(marks[1][0]):
            start, phase, _ = marks.popleft()
            end, _, receiver = marks[0]
            self._times.add(phase, timeline.seconds_between(start, end))
            timeline.recycle(start)
            if receiver is not None:
                times, self._times = self._times, StepTimes()
                receiver(times)

    def read_last_marks(self, timeout_sec: float = 10.0) -> None:
        """After the last step, let the device catch up. Polled, so that a stuck device can't hold the run."""
        deadline_sec = time.monotonic() + timeout_sec
        self.read_marks()
        while len(self._marks) > 1 and time.monotonic() < deadline_sec:
            time.sleep(0.002)
            self.read_marks()
