"""Steps that take longer than earlier steps of the same work did."""

from collections import deque
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lightning_gpu_tools.core.codes import new_finding
from lightning_gpu_tools.core.finding import Finding, Fix
from lightning_gpu_tools.core.phases import PART_TITLES
from lightning_gpu_tools.core.sizes import MiB, format_bytes
from lightning_gpu_tools.core.units import rounded
from lightning_gpu_tools.throughput.rates import Tally

# A slowdown must last for this share of the training before it, within these bounds.
MIN_LASTING_SEC = 3.0
_MAX_LASTING_SEC = 300.0
_LASTING_SHARE = 0.2
_LONG_SEC = 60.0
_SLOW_RATIO = 1.2
_MIN_RATIO = 1.5
_MIN_RATIO_IF_LONG = 1.33
_RECENT_WINDOWS = 5
_MIN_REFERENCE_SEC = 0.75  # of the first one
_MAX_REFERENCE_STEPS = 2000
MAX_KINDS_OF_WORK = 256
_MIN_COMPARED_SHARE = 0.5
# What counts as a change.
_CLOCK_SHARE = 0.85
_WAITING_FRACTION = 0.15
_PROBE_RATIO = 1.25
_MEMORY_RATIO = 1.2
_MIN_MEMORY_BYTES = 64 * MiB
_WAITS_FOR_RANKS = ("backward", "passes", "other")

_FIXES_BY_CAUSE = {
    "graph": Fix("change-code", "Look for a sum or a stack of earlier steps' tensors, and keep those with .detach()."),
    "neighbour": Fix("change-launch", "See who it is with nvidia-smi, and give the job a GPU of its own."),
    "clock": Fix("inspect", "Check the card's cooling and its power limit: nvidia-smi -q -d PERFORMANCE says why."),
    "cpu-contention": Fix("change-launch", "See who takes the cores with top, or give the job cores of its own."),
    "cpu-speed": Fix("change-launch", "Check the CPU's clock and cooling, and who shares its cores or its host."),
}
_GROWING_WORK = "a list or a graph that grows with each step, as with a hidden state that is not detached"
_SUSPECTS = {
    "data_wait": "storage that has become slower, data that has outgrown the page cache, or workers that leak",
    "transfer": "other traffic on the bus, or batches that are no longer pinned",
    "optimizer": "denormal numbers in the optimizer's state, or parameter groups that pile up",
    "other": "a callback, a logger or a metric whose work grows with all that it has seen",
}


class Conditions(NamedTuple):
    """What went on around some steps. A figure that is not known is 0."""

    waiting_fraction: float = 0.0  # for a core
    probe_sec: float = 0.0  # that a fixed piece of Python takes
    sm_clock_mhz: float = 0.0  # the lowest of the node's GPUs
    gpu_processes: int = 0  # on all of them
    ram_bytes: int = 0  # of this process
    device_bytes: int = 0
    operators: int = 0  # that autograd records in a step


class StepWindow(NamedTuple):
    """Some steps in a row, by the work in them."""

    first_step: int
    began_at_sec: float
    by_work: Mapping[Any, Tally]
    conditions: Conditions = Conditions()


class Slowdown(NamedTuple):
    """Recent steps of one rank, against what earlier ones of the same work took. Times are for one step."""

    first_ms: Mapping[str, float]  # by part, and for the "step"
    recent_ms: Mapping[str, float]
    first_conditions: Conditions
    recent_conditions: Conditions
    since_step: int = 0
    began_at_sec: float = 0.0
    is_sure: bool = False

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> "Slowdown":
        first_ms, recent_ms, first, recent, *rest = fields
        return cls(first_ms, recent_ms, Conditions(*first), Conditions(*recent), *rest)

    @property
    def ratio(self) -> float:
        return self.recent_ms["step"] / self.first_ms["step"]

    def growth_ms(self) -> dict[str, float]:
        parts = self.first_ms.keys() & self.recent_ms.keys() - {"step"}
        return {name: self.recent_ms[name] - self.first_ms[name] for name in sorted(parts)}

    @property
    def part(self) -> str | None:
        """The part of a step that has grown most."""
        growth_ms = self.growth_ms()
        return max(growth_ms, key=growth_ms.__getitem__, default=None)


@dataclass
class _Reference:
    """The fastest stretch of one kind of work. Each stretch is longer than the last, so that luck doesn't add up."""

    needed_steps: int
    stretch: Tally = field(default_factory=Tally)
    step_ms: Mapping[str, float] | None = None
    conditions: Conditions = field(default_factory=Conditions)

    def add(self, tally: Tally, conditions: Conditions) -> None:
        self.stretch = self.stretch.plus(tally)
        if self.stretch.steps < self.needed_steps:
            return
        if self.step_ms is None or self.stretch.step_time_ms < self.step_ms["step"]:
            self.step_ms = _parts_ms(self.stretch)
            self.conditions = conditions
        self.needed_steps = max(self.needed_steps, min(2 * self.stretch.steps, _MAX_REFERENCE_STEPS))
        self.stretch = Tally()


class SpeedHistory:
    """One rank's summary of its steps, whose size doesn't grow with their number."""

    def __init__(self, reference_steps: int) -> None:
        self.training_sec = 0.0
        self._reference_steps = reference_steps
        self._references: dict[Hashable, _Reference] = {}
        self._recent: deque[Slowdown] = deque(maxlen=_RECENT_WINDOWS)
        self._slow_since: tuple[StepWindow, float] | None = None  # with the training time before it

    def add(self, window: StepWindow) -> Slowdown | None:
        """Return how the latest steps compare, if they are slower."""
        before_sec = self.training_sec
        self.training_sec += sum(each.training_sec for each in window.by_work.values())
        compared = self._compare(window)
        for work, tally in window.by_work.items():
            reference = self._references.pop(work, None) or _Reference(self._reference_steps)
            self._references[work] = reference  # the latest comes last
            if self.training_sec < _MIN_REFERENCE_SEC:
                reference.stretch = reference.stretch.plus(tally)
            else:
                reference.add(tally, window.conditions)
        for work in list(self._references)[:-MAX_KINDS_OF_WORK]:
            del self._references[work]
        if compared is None:
            return None
        self._recent.append(compared)
        is_slow = [each.ratio >= _SLOW_RATIO for each in self._recent]
        if is_slow[-1] and self._slow_since is None:
            self._slow_since = (window, before_sec)
        elif not any(is_slow[-2:]):
            self._slow_since = None
        if self._slow_since is None:
            return None
        first, earlier_sec = self._slow_since
        middle = sorted(self._recent, key=lambda each: each.ratio)[(len(self._recent) - 1) // 2]
        is_sure = is_slow.count(True) == _RECENT_WINDOWS and is_lasting(
            middle, self.training_sec - earlier_sec, earlier_sec
        )
        return middle._replace(since_step=first.first_step, began_at_sec=first.began_at_sec, is_sure=is_sure)

    def _compare(self, window: StepWindow) -> Slowdown | None:
        known = {
            work: tally
            for work, tally in window.by_work.items()
            if work in self._references and self._references[work].step_ms
        }
        total = Tally()
        for tally in known.values():
            total = total.plus(tally)
        if not total.training_sec or total.steps < _MIN_COMPARED_SHARE * sum(
            each.steps for each in window.by_work.values()
        ):
            return None
        first_ms: dict[str, float] = {}
        for work, tally in known.items():
            for name, part_ms in (self._references[work].step_ms or {}).items():
                first_ms[name] = first_ms.get(name, 0.0) + part_ms * tally.steps / total.steps
        usual = self._references[max(known, key=lambda work: known[work].steps)]
        return Slowdown(first_ms, _parts_ms(total), usual.conditions, window.conditions) if first_ms["step"] else None


def _parts_ms(tally: Tally) -> dict[str, float]:
    shares = tally.shares() if tally.training_sec else {}
    return {name: share * tally.step_time_ms for name, share in ({"step": 1.0} | shares).items()}


def is_lasting(slowdown: Slowdown, lasted_sec: float, earlier_sec: float) -> bool:
    if lasted_sec < max(MIN_LASTING_SEC, min(_LASTING_SHARE * earlier_sec, _MAX_LASTING_SEC)):
        return False
    if lasted_sec >= _LONG_SEC:
        return slowdown.ratio >= _MIN_RATIO_IF_LONG
    # A shared or virtual CPU changes its speed all the time.
    return slowdown.ratio / max(1.0, _probe_ratio(slowdown)) >= _MIN_RATIO


def slowing_down(by_rank: Sequence[Slowdown | None], step: int) -> Finding | None:
    """Ranks slow down together, so the one to name is the one whose own work has grown most."""
    slow = {rank: each for rank, each in enumerate(by_rank) if each is not None}
    if not any(each.is_sure for each in slow.values()):
        return None

    def own_growth_ms(rank: int) -> float:
        return sum(each for name, each in slow[rank].growth_ms().items() if name not in _WAITS_FOR_RANKS)

    rank = max((each for each in slow if slow[each].ratio >= _SLOW_RATIO), key=own_growth_ms)
    slowdown = slow[rank]
    first_ms = slowdown.first_ms["step"]
    recent_ms = slowdown.recent_ms["step"]
    message = (
        f"By step {step:,}, a step took {rounded(recent_ms)} ms, where the same work had taken {rounded(first_ms)} ms. "
        f"That began at about step {slowdown.since_step:,}."
    )
    part = slowdown.part
    if part is not None:
        who = f" on rank {rank}" if len(by_rank) > 1 else ""
        message += (
            f" What grew most{who} is {PART_TITLES.get(part, part)}, from {rounded(slowdown.first_ms[part])} to "
            f"{rounded(slowdown.recent_ms[part])} ms."
        )
    changes: dict[str, str] = {}
    for each in (*slow.values(), slowdown):  # only a node's first rank reads the GPUs
        changes |= _changes(each, part)
    cause = next((each for each in (*_FIXES_BY_CAUSE, "memory") if each in changes), None)
    if changes:
        message += f" Meanwhile, {', and '.join(changes.values())}."
    else:
        message += " No change was seen in the clocks, the memory or the wait for a core."
    suspects = _SUSPECTS.get(part or "", _GROWING_WORK)
    if len(by_rank) > 1 and part in _WAITS_FOR_RANKS:
        suspects += ", or a slower network"
    fix = _FIXES_BY_CAUSE.get(cause or "", Fix("inspect", f"Look for {suspects}."))
    evidence = {
        "first_step_ms": first_ms,
        "recent_step_ms": recent_ms,
        "part": part,
        "first_part_ms": slowdown.first_ms.get(part or ""),
        "recent_part_ms": slowdown.recent_ms.get(part or ""),
        "since_step": slowdown.since_step,
        "began_at_sec": slowdown.began_at_sec,
        "cause": cause,
        "rank": rank,
    }
    return new_finding("slowing-down", message, [fix], evidence)


def _probe_ratio(slowdown: Slowdown) -> float:
    first_sec = slowdown.first_conditions.probe_sec
    return slowdown.recent_conditions.probe_sec / first_sec if first_sec else 1.0


def _changes(slowdown: Slowdown, part: str | None) -> dict[str, str]:
    first = slowdown.first_conditions
    now = slowdown.recent_conditions
    changes = {}
    if now.operators > _MIN_RATIO * first.operators > 0:
        changes["graph"] = f"a step's autograd graph grew from {first.operators:,} to {now.operators:,} operators"
    if part != "data_wait":  # a GPU that waits lowers its clock, and can't be why it waits
        if 0 < first.gpu_processes < now.gpu_processes:
            changes["neighbour"] = "another process has come to the GPU"
        if 0 < now.sm_clock_mhz < _CLOCK_SHARE * first.sm_clock_mhz:
            changes["clock"] = f"the GPU's clock fell from {first.sm_clock_mhz:,.0f} to {now.sm_clock_mhz:,.0f} MHz"
    if now.waiting_fraction > first.waiting_fraction + _WAITING_FRACTION:
        changes["cpu-contention"] = (
            f"the wait for a core rose from {first.waiting_fraction:.0%} to {now.waiting_fraction:.0%} of the time"
        )
    if _probe_ratio(slowdown) >= max(_PROBE_RATIO, slowdown.ratio / _MIN_RATIO_IF_LONG):
        changes["cpu-speed"] = f"the CPU itself has become {_probe_ratio(slowdown):.1f}x slower"
    sizes = {"RAM": (first.ram_bytes, now.ram_bytes), "GPU memory": (first.device_bytes, now.device_bytes)}
    for title, (before, after) in sizes.items():
        if after > max(_MEMORY_RATIO * before, before + _MIN_MEMORY_BYTES):
            changes["memory"] = f"the process's {title} grew from {format_bytes(before)} to {format_bytes(after)}"
    return changes
