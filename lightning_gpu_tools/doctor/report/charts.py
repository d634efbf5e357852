"""Decides which charts a run gets, and what is in each."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

from lightning_gpu_tools.core.codes import Cost, row_of
from lightning_gpu_tools.core.run_record import MAX_GPUS_LOGGED_APART, Run
from lightning_gpu_tools.doctor import triage
from lightning_gpu_tools.doctor.record.series import MAX_ROWS
from lightning_gpu_tools.doctor.report import drawing, wording
from lightning_gpu_tools.doctor.report.drawing import Axis, Drawing, Points

_T = TypeVar("_T")

_MAX_MARKS = 60
_MAX_RANKS = 16
_MAX_POINTS = 2 * MAX_ROWS
_SECONDS_IN = {"days": 86_400, "hours": 3600, "minutes": 60, "seconds": 1}
_WAITING_TITLE = "waiting for other ranks"
# In these orders, a part has the same colour in every chart.
_STEP_PARTS = ("forward", "data_wait", "backward", "optimizer", "other", "transfer", "passes")
_RANK_PARTS = ("forward", "loader", "backward", "optimizer", "hooks", "transfer", _WAITING_TITLE)
_FIT_PARTS = (*_STEP_PARTS, "validation", "checkpoints", "warm_up", "out_of_memory", "training")


class Chart(NamedTuple):
    name: str  # for a link
    title: str
    caption: str
    drawing: Drawing


def charts_of(run: Run, earlier: Sequence[Run]) -> list[Chart]:
    timeline = _ChartTimeline([*earlier, run])
    over_time = [*_throughput(timeline), *_time(run, timeline), *_utilization(run, timeline), *_memory(run, timeline)]
    return [*over_time, *_finder(run), *_ranks(run)]


class _ChartTimeline:
    """Lays a fit and those that it resumes end to end, on one axis of time."""

    def __init__(self, fits: Sequence[Run]) -> None:
        self.keys = list(dict.fromkeys(key for fit in fits for key in fit.series))
        self._fits: list[tuple[float, Run]] = []  # each with its start
        whole_sec = 0.0
        for fit in fits:
            self._fits.append((whole_sec, fit))
            whole_sec += fit.elapsed_sec
        unit = next((name for name, seconds in _SECONDS_IN.items() if whole_sec >= 3 * seconds), "seconds")
        self._unit_sec = _SECONDS_IN[unit]
        self._axis = Axis(unit, whole_sec / self._unit_sec)
        self._marks = {
            title: [at_sec / self._unit_sec for at_sec in _thin_out(times_sec, _MAX_MARKS)]
            for title, times_sec in self._events_sec().items()
        }

    def points(self, key: str, scale: float = 1.0) -> Points:
        values = _thin_out(list(self._values(key)), _MAX_POINTS)
        return [(at_sec / self._unit_sec, value * scale) for at_sec, value in values]

    def draw(
        self, series: dict[str, Points], y: Axis, limits: dict[str, float] | None = None, height_px: int = 220
    ) -> Drawing:
        return drawing.lines(series, self._axis, y, limits=limits or {}, marks=self._marks, height_px=height_px)

    def _values(self, key: str) -> Iterator[tuple[float, float]]:
        for start_sec, fit in self._fits:
            for at_sec, value in zip(fit.series.get("elapsed_sec", ()), fit.series.get(key, ()), strict=False):
                if at_sec is not None and value is not None:
                    yield start_sec + at_sec, value

    def _events_sec(self) -> dict[str, list[float]]:
        """Return the times of skips and splits, of findings that tell of an event, and of resumes."""
        events: defaultdict[str, list[float]] = defaultdict(list)
        for key, title in wording.COUNT_TITLES.items():
            count_before = 0.0
            for at_sec, count in self._values(key):
                if count > count_before:
                    events[title].append(at_sec)
                count_before = count
        for start_sec, fit in self._fits:
            findings = [(each.elapsed_sec, each.finding) for each in fit.findings]
            if fit.failure is not None:
                findings += [(fit.elapsed_sec, each) for each in fit.failure.findings]
            for at_sec, finding in findings:
                began_at_sec = finding.evidence.get("began_at_sec")
                if isinstance(began_at_sec, int | float) and 0 <= began_at_sec < at_sec:
                    at_sec = began_at_sec
                if row_of(finding).is_marked or triage.cost_of(finding, fit) <= Cost.INVALID_RESULT:
                    events[finding.code].append(start_sec + at_sec)
        for start_sec, _ in self._fits[1:]:
            events["resumed"].append(start_sec)
        return events


def _thin_out(values: list[_T], max_count: int) -> list[_T]:
    return values[:: max(1, math.ceil(len(values) / max_count))]


def _throughput(timeline: _ChartTimeline) -> Iterator[Chart]:
    caption = "Over all ranks, for each second of training. Validation and checkpoints are left out."
    for key, unit in (("samples_per_sec", "samples/s"), ("tokens_per_sec", "tokens/s"), ("step_time_ms", "ms a step")):
        points = timeline.points(f"throughput/{key}")
        if points:
            yield Chart("throughput", "Throughput", caption, timeline.draw({unit: points}, Axis(unit)))
            return


def _time(run: Run, timeline: _ChartTimeline) -> Iterator[Chart]:
    whole_sec = sum(run.time_sec.values())
    if whole_sec:
        shares = {wording.part_title(name): 100 * seconds / whole_sec for name, seconds in run.time_sec.items()}
        drawn = drawing.bars({"the fit": shares}, "% of the time", list(map(wording.part_title, _FIT_PARTS)))
        yield Chart("time", "Where the time went", "From the first training batch on, as rank 0 spent it.", drawn)
    parts = {wording.part_title(name): timeline.points(f"time/{name}_ms") for name in _STEP_PARTS}
    parts = {title: points for title, points in parts.items() if points}  # a CPU has no transfer
    if parts and all(len(each) > 1 for each in parts.values()):
        yield Chart("step", "The parts of a step", "The mean over ranks.", timeline.draw(parts, Axis("ms")))


def _gpu_keys(timeline: _ChartTimeline, figure: str) -> dict[str, str]:
    """Return the metric keys of this figure, by the label of their GPU."""
    keys = [key for key in timeline.keys if key.startswith("gpu/") and key.endswith(f"/{figure}")]
    labels = sorted((key.split("/")[1] for key in keys), key=lambda label: (len(label), label))
    return {label: f"gpu/{label}/{figure}" for label in labels[:MAX_GPUS_LOGGED_APART] if label != "worst"}


def _gpu_title(label: str) -> str:
    return f"{label} of all GPUs" if label in ("min", "mean", "max") else f"GPU {label}"


def _utilization(run: Run, timeline: _ChartTimeline) -> Iterator[Chart]:
    captions = {each.label: wording.gpu_use(each) + "." for each in run.gpus}
    for label, key in _gpu_keys(timeline, "utilization_pct").items():
        drawn = timeline.draw({_gpu_title(label): timeline.points(key)}, Axis("% busy", 100), height_px=170)
        yield Chart(f"utilization-{label}", f"Utilization: {_gpu_title(label)}", captions.get(label, ""), drawn)


def _memory(run: Run, timeline: _ChartTimeline) -> Iterator[Chart]:
    caption = "The highest in each interval."
    gpu_keys = {_gpu_title(label): key for label, key in _gpu_keys(timeline, "memory_used_mib").items()}
    if gpu_keys:
        card_mib = min((each.memory_total_mib for each in run.gpus if each.in_job and each.memory_total_mib), default=0)
        limits_mib = {"the card": card_mib, "the finder's ceiling": _ceiling_mib(run, card_mib)}
        drawn = _draw_memory(timeline, gpu_keys, limits_mib)
        yield Chart("gpu-memory", "GPU memory", f"{caption} Other processes are included.", drawn)
    host_keys = {"this job": "host/memory_used_mib", "on its fullest node": "host/max/memory_used_mib"}
    host_keys = {title: key for title, key in host_keys.items() if key in timeline.keys}
    if host_keys:
        limit_mib = min((each.memory_limit_mib for each in run.hosts), default=0)
        limits_mib = {"the limit": limit_mib}
        if run.on_cpu:
            limits_mib["the finder's ceiling"] = _ceiling_mib(run, limit_mib)
        drawn = _draw_memory(timeline, host_keys, limits_mib)
        yield Chart("ram", "RAM", f"{caption} Loader workers are included.", drawn)


def _ceiling_mib(run: Run, whole_mib: float) -> float:
    """Return the finder's ceiling, or 0 if there is none."""
    if run.sizing is None:
        return 0
    return run.sizing.ceiling_mib or (run.sizing.ceiling_share or 0) * whole_mib


def _draw_memory(timeline: _ChartTimeline, keys: dict[str, str], limits_mib: dict[str, float]) -> Drawing:
    unit, scale = ("GiB", 1 / 1024) if max(limits_mib.values()) >= 2048 else ("MiB", 1.0)
    series = {title: timeline.points(key, scale) for title, key in keys.items()}
    return timeline.draw(series, Axis(unit), {title: mib * scale for title, mib in limits_mib.items() if mib})


def _finder(run: Run) -> Iterator[Chart]:
    if run.sizing is None:
        return
    trials = sorted(run.sizing.trials, key=lambda each: each.batch_size)
    curves: defaultdict[str, list[tuple[float, float]]] = defaultdict(list)
    for trial in trials:
        if trial.samples_per_sec:
            curves[trial.bucket or "trials"].append((trial.batch_size, trial.samples_per_sec))
    if not curves:
        return
    marks = {}
    if any(each.bucket for each in trials):
        caption = "A search for each bucket."
    else:
        caption = f"The finder chose {run.sizing.batch_size:,}, limited by {run.sizing.limited_by}."
        marks["chosen"] = [run.sizing.batch_size]
        if not all(each.fits for each in trials):
            marks["too large"] = [each.batch_size for each in trials if not each.fits]
    drawn = drawing.lines(curves, Axis("batch size"), Axis("samples/s"), limits={}, marks=marks)
    yield Chart("finder", "Speed by batch size", caption, drawn)


def _ranks(run: Run) -> Iterator[Chart]:
    ranks = run.ranks
    if len(ranks) < 2:
        return
    caption = "One batch, in the checker's latest window. The others wait for the rank that waits least."
    if len(ranks) > _MAX_RANKS:
        by_wait = sorted(ranks, key=lambda each: each.parts_ms.get("waiting", 0))
        ranks = by_wait[: _MAX_RANKS // 2] + by_wait[-_MAX_RANKS // 2 :]
        caption += f" Of {len(run.ranks):,} ranks, these are the slowest and the fastest."
    rows = {f"rank {each.rank}": dict(each.parts_ms) for each in ranks}
    for parts_ms in rows.values():
        parts_ms[_WAITING_TITLE] = parts_ms.pop("waiting", 0.0)
    yield Chart("ranks", "Ranks side by side", caption, drawing.bars(rows, "ms", _RANK_PARTS))
