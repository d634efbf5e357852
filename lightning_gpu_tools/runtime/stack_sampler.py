"""Samples one thread's stack from another, to tell in which of the user's lines its time goes."""

import dis
import gc
import linecache
import os
import re
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Collection
from itertools import count, islice
from types import CodeType, FrameType
from typing import NamedTuple

from torch.utils.data.dataloader import _BaseDataLoaderIter

from lightning_gpu_tools.core.code_line import CodeLine, location, quotable
from lightning_gpu_tools.runtime.user_code import is_users

_INTERVAL_SEC = 0.004
_SAMPLES_AT_THAT_INTERVAL = 1000  # later ones are further and further apart
_POLL_SEC = 0.02
_GOLDEN_RATIO = 0.618034  # varies the interval, so that it can't keep step with a loop
# At Python's 5 ms, most samples would fall where the thread gives up the GIL, and not where it spends its time.
_SWITCH_INTERVAL_SEC = 0.0001
_JOIN_TIMEOUT_SEC = 1.0
_MIN_PART_SEC = 0.05
_LOADER_CALL = _BaseDataLoaderIter.__next__.__code__
_METHODS_THAT_WAIT = r"\.(item|cpu|tolist|nonzero|\w*synchronize\w*)"
_CALL_THAT_WAITS = re.compile(
    rf"{_METHODS_THAT_WAIT}\([^()]*\)$|^(float|int|bool|torch\.(masked_select|equal|_unique2))\("
    r"|^torch\.tensor\(.*device=|\.(to\((?=[^()]*(device|cuda))|cuda\()(?!.*non_blocking=True)[^()]*\)$"
)
# As in `if loss > limit`. A jump backwards is where any loop gives up the GIL.
_TRUTH_TEST = re.compile("JUMP(_FORWARD)?_IF_(TRUE|FALSE)|TO_BOOL" if sys.version_info >= (3, 11) else "$^")

_usual_switch_intervals_sec: list[float] = []  # one for each sampler that has changed it


class _Place(NamedTuple):
    part: str
    code: CodeType | None  # the innermost of the user's
    line: int
    innermost: CodeType
    instruction: int


def current_frames() -> dict[int, FrameType]:
    """Return each thread's innermost frame. Before Python 3.12, a collection of garbage in there can deadlock."""
    pauses = sys.version_info < (3, 12) and gc.isenabled()
    if pauses:
        gc.disable()
    try:
        return sys._current_frames()
    finally:
        if pauses:
            gc.enable()


class StackSampler:
    """Samples the thread that makes it, from the first moment at which ``is_due`` until ``is_done``, or `stop`.

    ``part`` names what that thread is doing. All three are called in the sampler's thread, and may not call torch.
    The lines that are running as it is made enclose the loop, and so are never blamed.
    """

    def __init__(
        self,
        part: Callable[[], str],
        is_done: Callable[[float], bool] = lambda sampled_sec: False,
        is_due: Callable[[], bool] = lambda: True,
    ) -> None:
        self._part = part
        self._is_done = is_done
        self._is_due = is_due
        self._target = threading.get_ident()
        self._enclosing = {(frame.f_code, frame.f_lasti) for frame, _ in traceback.walk_stack(sys._getframe())}
        self._seconds: defaultdict[_Place, float] = defaultdict(float)
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="lightning-gpu-tools-stacks", daemon=True)
        self._thread.start()

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    @property
    def sampled_sec(self) -> float:
        return sum(list(self._seconds.values()))

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join(_JOIN_TIMEOUT_SEC)

    def lines(
        self, parts: Collection[str], *, waiting: bool | None = None, in_libraries: bool = False
    ) -> list[CodeLine]:
        """Return the user's lines in those parts, the costliest first.

        Args:
            waiting: Keep only the time in a call that waits for a device, or only the rest.
            in_libraries: Where none of the user's code runs, name the innermost function.
        """
        seconds = dict(self._seconds)
        all_sec = sum(seconds.values())
        seconds = {place: each for place, each in seconds.items() if place.part in parts}
        if waiting is not None:
            seconds = {place: each for place, each in seconds.items() if _waits_for_device(place) == waiting}
        parts_sec = sum(seconds.values())
        by_line: defaultdict[tuple[str, str, str], float] = defaultdict(float)
        for place, place_sec in seconds.items():
            if place.code is not None:
                path = place.code.co_filename
                source = quotable(linecache.getline(path, place.line))
                by_line[location(path, place.line), source, place.part] += place_sec
            elif in_libraries:
                code = place.innermost
                by_line[location(code.co_filename, code.co_firstlineno), code.co_name, place.part] += place_sec
        lines = [CodeLine(*key, line_sec / parts_sec, line_sec / all_sec) for key, line_sec in by_line.items()]
        return sorted(lines, key=lambda each: -each.share) if parts_sec >= _MIN_PART_SEC else []

    def _run(self) -> None:
        while not self._is_due():
            if self._stopping.wait(_POLL_SEC):
                return
        _usual_switch_intervals_sec.append(sys.getswitchinterval())
        sys.setswitchinterval(_SWITCH_INTERVAL_SEC)
        try:
            self._sample_until_done()
        finally:
            usual_sec = _usual_switch_intervals_sec.pop()
            if sys.getswitchinterval() < 2 * _SWITCH_INTERVAL_SEC:  # or the script has set its own
                sys.setswitchinterval(usual_sec)

    def _sample_until_done(self) -> None:
        began_sec = sampled_at_sec = time.perf_counter()
        for number in count():
            interval_sec = max(_INTERVAL_SEC, (sampled_at_sec - began_sec) / _SAMPLES_AT_THAT_INTERVAL)
            if self._stopping.wait(interval_sec * (0.5 + number * _GOLDEN_RATIO % 1)):
                return
            place = self._place()
            now_sec = time.perf_counter()
            if place is None:
                return
            self._seconds[place] += now_sec - sampled_at_sec  # a call that holds the GIL delays its own sample
            sampled_at_sec = now_sec
            if self._is_done(now_sec - began_sec):
                return

    def _place(self) -> _Place | None:
        part = self._part()
        innermost = frame = current_frames().get(self._target)
        if innermost is None:
            return None
        running = (innermost.f_code, innermost.f_lasti)
        while frame is not None and frame.f_code is not _LOADER_CALL:
            if is_users(frame.f_code):
                if (frame.f_code, frame.f_lasti) in self._enclosing:
                    break
                return _Place(part, frame.f_code, frame.f_lineno or 0, *running)
            frame = frame.f_back
        return _Place(part, None, 0, *running)


def _waits_for_device(place: _Place) -> bool:
    """Go by the expression that was running. Unless these wait, they are too short for samples to fall in them."""
    code = place.innermost
    if _TRUTH_TEST.search(dis.opname[code.co_code[max(place.instruction, 0)]]):
        return True
    if sys.version_info < (3, 11):  # which knows only the line
        line = next((line for start, end, line in code.co_lines() if start <= place.instruction < end), None)
        return bool(re.search(rf"{_METHODS_THAT_WAIT}\(", linecache.getline(code.co_filename, line or 0)))
    first, last, start, end = next(islice(code.co_positions(), max(place.instruction, 0) // 2, None))
    if first is None or last is None:
        return False
    lines = [linecache.getline(code.co_filename, number).encode() for number in range(first, last + 1)]
    lines[-1] = lines[-1][:end]
    lines[0] = lines[0][start:]
    return bool(_CALL_THAT_WAITS.search(" ".join(each.decode(errors="replace").strip() for each in lines)))


def _restore_in_child() -> None:
    if _usual_switch_intervals_sec:
        sys.setswitchinterval(_usual_switch_intervals_sec[0])
        _usual_switch_intervals_sec.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restore_in_child)
