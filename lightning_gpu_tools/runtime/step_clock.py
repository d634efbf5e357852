"""Splits a run's time into phases, on the device's own timeline and without waiting for it."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

from lightning_gpu_tools.core.phases import Phase, following
from lightning_gpu_tools.devices.accelerator import Timeline

_MAX_UNREAD_MARKS = 256
_CATCH_UP_TIMEOUT_SEC = 10.0
_FOLLOWING = [[following(current, signalled) for signalled in Phase] for current in Phase]
_BUSY = len(Phase)  # a step's seconds have one more entry, for the time that the device was surely busy
_NO_SECONDS = [0.0] * (_BUSY + 1)


class TimedSteps(NamedTuple):
    """The sum of finished steps that were ended with equal notes. Each begins at the end of the one before."""

    note: Any
    steps: int
    seconds: list[float]  # by phase
    least_busy_sec: float
    longest_sec: list[float]  # by phase, in any one of the steps


class StepClock:
    """Puts a mark into the device's queue at each change of phase, and reads the marks once they are reached.

    While the device is still busy with earlier work, the marks around a slow fetch are reached back to back. So
    `Phase.DATA` comes out as the time that the device stood idle, not the time that the host spent in the loader.

    A step only appends to a list. The arithmetic is done for many steps at once, while its code is in the cache.
    """

    def __init__(
        self,
        timeline: Timeline,
        host_clock: Callable[[], float],
        receiver: Callable[[list[TimedSteps]], None],
        phase: Phase = Phase.SETUP,
    ) -> None:
        self.phase = phase
        self.seconds = [0.0] * len(Phase)  # in each phase so far, up to the last mark that was read
        self.unread_steps = 0  # that the host had ended at the last reading, and the device had not
        self._timeline = timeline
        self._host_clock = host_clock
        self._receiver = receiver
        # Each mark with the phase that it ends, the most that the device idled in that, and a note if it ends a step.
        # The first has been read.
        self._marks: list[tuple[Any, Phase, float, Hashable]] = [(timeline.mark(), phase, math.inf, None)]
        self._end_of_batch: object = None
        self._seconds_in_steps = _NO_SECONDS
        self._seconds_since_step = _NO_SECONDS.copy()

    def signal(self, signalled: Phase) -> None:
        """Note that the loop has come to a place that usually begins this phase."""
        phase = _FOLLOWING[self.phase][signalled]
        if phase is self.phase:
            return
        if self._marks[-1] is not self._end_of_batch or phase is not Phase.VALIDATION:
            self._marks.append((self._timeline.mark(), self.phase, math.inf, None))
        self.phase = phase

    def enter(self, phase: Phase, max_idle_sec: float = math.inf) -> None:
        """Begin a phase. The device can't have stood idle for more than ``max_idle_sec`` of the one that ends."""
        self._marks.append((self._timeline.mark(), self.phase, max_idle_sec, None))
        self.phase = phase

    def end_batch_within_step(self) -> None:
        """Let a validation that follows begin here, since it will have started its loader before any of its hooks."""
        self.enter(self.phase)
        self._end_of_batch = self._marks[-1]

    def end_step(self, note: Hashable) -> None:
        """Close a step. ``note`` is anything but ``None``."""
        self._marks.append((self._timeline.mark(), self.phase, math.inf, note))
        if len(self._marks) > _MAX_UNREAD_MARKS:
            self.read_marks()

    def device_is_behind(self) -> bool:
        """Return whether the device has yet to begin the phase that the host is in."""
        return not self._timeline.reached(self._marks[-1][0])

    def read_marks(self) -> None:
        """Hand the steps that the device has finished to the receiver."""
        marks = self._marks
        timeline = self._timeline
        last = len(marks) - 1
        while last and not timeline.reached(marks[last][0]):
            last -= 1
        self._marks = marks[last:]
        self.unread_steps = sum(note is not None for *_, note in marks[last + 1 :])

        steps_by_note = defaultdict(list)
        seconds = self._seconds_since_step
        start = marks[0][0]
        for end, phase, max_idle_sec, note in marks[1 : last + 1]:
            span_sec = timeline.seconds_between(start, end)
            timeline.recycle(start)
            start = end
            seconds[phase] += span_sec
            if span_sec > max_idle_sec:
                seconds[_BUSY] += span_sec - max_idle_sec
            if note is not None:
                steps_by_note[note].append(seconds)
                seconds = _NO_SECONDS.copy()
        self._seconds_since_step = seconds

        sums = {note: summed(steps) for note, steps in steps_by_note.items()}
        self._seconds_in_steps = summed([self._seconds_in_steps, *sums.values()])
        self.seconds[:] = summed([self._seconds_in_steps, seconds])[:_BUSY]
        groups = []
        for note, steps in steps_by_note.items():
            longest_sec = list(map(max, zip(*steps, strict=True)))
            groups.append(TimedSteps(note, len(steps), sums[note][:_BUSY], sums[note][_BUSY], longest_sec))
        self._receiver(groups)

    def catch_up(self, *, to_present: bool = True) -> None:
        """Let the device reach the present or else the last mark, outside a step. A stuck device can't hold the run."""
        if to_present:
            self.enter(self.phase)
        deadline_sec = self._host_clock() + _CATCH_UP_TIMEOUT_SEC
        while self.device_is_behind() and self._host_clock() < deadline_sec:
            time.sleep(0.0005)
        self.read_marks()


def summed(lists_of_seconds: Iterable[list[float]]) -> list[float]:
    """Add up the seconds of each phase."""
    return list(map(sum, zip(*lists_of_seconds, strict=True)))
