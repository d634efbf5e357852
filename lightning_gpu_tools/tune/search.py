"""Runs trials within a budget: one change at a time on top of those that were kept, and then all against none."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from lightning_gpu_tools.core.errors import GPUToolsError
from lightning_gpu_tools.core.units import format_duration
from lightning_gpu_tools.tune.messages import Request, Result
from lightning_gpu_tools.tune.rules import candidates, checks, trials
from lightning_gpu_tools.tune.rules.checks import Losses
from lightning_gpu_tools.tune.rules.trials import MIN_SPEEDUP, Gain, Trial
from lightning_gpu_tools.tune.settings import Changes

STEADY_SEC = 2.0
_FINAL_STEADY_SEC = 4.0
_MAX_REPEATS = 3
# One trial may fall in a slow moment of the machine. So if time is left, what has lost narrowly gets another.
_MIN_REPEATS_OF_A_SECOND_LOOK = 2
_HOPELESS_SPEEDUP = 0.75
_MAX_TRIALS_APART = 3  # between two that are compared, since a machine's speed drifts
_MIN_FINAL_PAIRS = 2
_MAX_FINAL_PAIRS = 3
_MAX_RESERVED_SHARE = 0.5  # of the budget, for those pairs
_HANG_FACTOR = 3
_HANG_MARGIN_SEC = 20.0

RunTrial = Callable[[Request, float, bool], Trial]  # with a time-out, and whether it must keep the memory ceilings


@dataclass
class Row:
    """One candidate. Its gain is over the changes that had been kept before it."""

    NO_TIME = "not tried: no time was left"
    UNFINISHED = "not finished"

    changes: Changes
    remark: str = ""
    samples_per_sec: float | None = None
    gain: Gain | None = None
    losses: Losses | None = None
    has_other_batches: bool = False
    has_timed_out: bool = False
    is_kept: bool = False


class Outcome(NamedTuple):
    """The baseline against all the kept changes. The times are for the rest of the fit's training batches."""

    baseline_samples_per_sec: float
    best_samples_per_sec: float
    gain: Gain | None = None
    baseline_sec: float | None = None
    best_sec: float | None = None


class Search:
    """All that is known so far can be read at any time, as after Ctrl-C. Making one runs the profiled trial."""

    def __init__(
        self,
        run_trial: RunTrial,
        budget_sec: float,
        cores: float,
        on_trial: Callable[[Trial], object] = lambda trial: None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._run_trial = run_trial
        self._budget_sec = budget_sec
        self._on_trial = on_trial
        self._clock = clock
        self._began_sec = clock()
        self._profiled = run_trial(Request({}, STEADY_SEC, profiles=True), budget_sec, False)
        if self._profiled.failure or self._profiled.result is None:
            raise GPUToolsError(_refusal(self._profiled))
        on_trial(self._profiled)
        self.first: Result = self._profiled.result
        self.script = self.first.script
        self.cores = max(1, int(cores / self.script.ranks))
        self.kept: Changes = {}
        self.rows: list[Row] = []
        self.trials = [self._profiled]
        self._timed: list[Trial] = []
        self._final: list[Trial] = []

    @property
    def elapsed_sec(self) -> float:
        return self._clock() - self._began_sec

    @property
    def best(self) -> Trial:
        return self._trials_of(self.kept)[-1]

    @property
    def later_epochs_may_differ(self) -> bool:
        return self.first.loads_faster_again and self.script.has_more_epochs

    def run(self) -> None:
        if self._sec_left() > 2 * self._profiled.seconds:
            again = self._measure({}, STEADY_SEC, 0.0)
            if again.failure and not again.has_timed_out:
                raise GPUToolsError(f"The script has run once, and fails when it is run again. {_output_of(again)}")
        for min_repeats in (1, _MIN_REPEATS_OF_A_SECOND_LOOK):
            for changes in candidates.candidates(self):
                if self._try(changes, self._reserve_sec, min_repeats).is_kept:
                    self.kept = self._on_top(changes)
        self._measure_together()
        for changes in candidates.larger_batches(self):
            gain = self._try(changes, lambda: 0.0).gain
            if gain is None or not gain.is_sure:
                break

    def pass_over(self, changes: Changes, reason: str) -> None:
        if all(row.changes != changes for row in self.rows):
            self.rows.append(Row(changes, f"not tried: {reason}"))

    def outcome(self) -> Outcome:
        """Fresh trials decide if there are enough, since those that chose the changes may have been lucky."""
        fresh = self._final if len(self._final) >= 2 * _MIN_FINAL_PAIRS else None
        before = self._trials_of({}, fresh)
        after = self._trials_of(self.kept, fresh)
        gain = trials.gain(before, after, self._timed) if self.kept else None
        if gain is None or not gain.is_sure:
            after = before
        rates = trials.samples_per_sec(before), trials.samples_per_sec(after)
        if self.later_epochs_may_differ:
            return Outcome(*rates, gain)
        return Outcome(*rates, gain, self._fit_sec(before), self._fit_sec(after))

    def _try(self, changes: Changes, reserve_sec: Callable[[], float], min_repeats: int = 1) -> Row:
        settings = self._on_top(changes)
        row = next((each for each in self.rows if each.changes == changes and not each.is_kept), None)
        row = row or Row(changes, Row.NO_TIME)
        runs = sum(each.changes == settings for each in self.trials)
        is_hopeless = row.remark != Row.NO_TIME and (row.gain is None or row.gain.speedup < _HOPELESS_SPEEDUP)
        if runs >= min_repeats or (is_hopeless and min_repeats > 1):
            return row
        self.rows = [*(each for each in self.rows if each is not row), row]
        for repeat in range(runs, _MAX_REPEATS):
            is_stale = all(each.changes != self.kept for each in self._timed[-_MAX_TRIALS_APART:])
            order = [self.kept, settings] if repeat or is_stale else [settings]
            if self._sec_left() - reserve_sec() < len(order) * self._usual_sec(self.kept):
                break
            row.remark = Row.UNFINISHED
            trial = [self._measure(each, STEADY_SEC, reserve_sec()) for each in order][-1]
            if not self._judge(row, trial):
                break
        return row

    def _on_top(self, changes: Changes) -> Changes:
        """Return the kept changes with these, less any that put a setting back to the script's own value."""
        own = self.script.values
        return {name: value for name, value in (self.kept | changes).items() if name not in own or own[name] != value}

    def _judge(self, row: Row, trial: Trial) -> bool:
        """Fill in the row, and return whether more trials might settle it."""
        if trial.failure or trial.result is None:
            row.remark = trial.failure or ""
            row.has_timed_out = trial.has_timed_out
            row.gain = None
            return False
        before = self._trials_of(self.kept)
        after = self._trials_of(trial.changes)
        row.samples_per_sec = trials.samples_per_sec(after)
        row.losses = checks.compared_losses(trial, self._timed)
        row.has_other_batches = not checks.have_same_batches(trial.result, before[-1].result or self.first)
        objection = checks.objection(trial.result, self.first, row.losses, is_compiled="torch.compile" in trial.changes)
        if objection:
            row.remark = objection
            return False
        row.gain = trials.gain(before, after, self._timed)
        if not row.gain.is_sure:
            row.remark = "slower" if row.gain.high < 1 else "no gain beyond the noise"
            return row.gain.speedup >= MIN_SPEEDUP
        row.remark = ""
        if "batch_size" not in row.changes:
            row.is_kept = self._repays_its_start(row, before, after)
        return False

    def _repays_its_start(self, row: Row, before: list[Trial], after: list[Trial]) -> bool:
        before_sec = self._fit_sec(before)
        after_sec = self._fit_sec(after)
        if before_sec is None or after_sec is None or before_sec > MIN_SPEEDUP * after_sec:
            if "torch.compile" in row.changes:
                row.remark = f"compiles for {format_duration(max(each.timing.warm_up_sec for each in after))}"
            return True
        warm_up_sec = max(each.timing.warm_up_sec for each in after)
        row.remark = f"a fit of {format_duration(before_sec)} won't repay its start of {format_duration(warm_up_sec)}"
        return False

    def _measure_together(self) -> None:
        for pair in range(_MAX_FINAL_PAIRS if self.kept else 0):
            if self._sec_left() < self._pair_sec():
                return
            order = [{}, self.kept] if pair % 2 else [self.kept, {}]  # so that a drift favours neither
            measured = [self._measure(each, _FINAL_STEADY_SEC, 0.0) for each in order]
            if not any(each.failure for each in measured):
                self._final += measured

    def _measure(self, settings: Changes, steady_sec: float, reserve_sec: float) -> Trial:
        timeout_sec = self._sec_left() - reserve_sec
        if "torch.compile" not in settings:
            timeout_sec = min(timeout_sec, _HANG_FACTOR * self._profiled.seconds + _HANG_MARGIN_SEC)
        samples_read = sum(each.result.samples_read for each in self.trials if each.result)
        request = Request(dict(settings), steady_sec, self.script.loader_sites, samples_read)
        baseline_has_room = bool(self._profiled.spare_ram_bytes and self._profiled.spare_shared_bytes)
        trial = self._run_trial(request, timeout_sec, baseline_has_room and bool(settings))
        self.trials.append(trial)
        if not trial.failure:
            self._timed.append(trial)
        self._on_trial(trial)
        return trial

    def _trials_of(self, settings: Changes, among: list[Trial] | None = None) -> list[Trial]:
        return [each for each in among or self._timed if each.changes == settings] or [self._profiled]

    def _fit_sec(self, measured: list[Trial]) -> float | None:
        batches = self.script.batches
        return None if batches is None else trials.fit_sec(measured, batches, every_trial=self._timed)

    def _usual_sec(self, settings: Changes) -> float:
        own = self._trials_of(settings)
        return min(each.seconds for each in own)

    def _pair_sec(self) -> float:
        return self._usual_sec({}) + self._usual_sec(self.kept) + 2 * (_FINAL_STEADY_SEC - STEADY_SEC)

    def _reserve_sec(self) -> float:
        reserve_sec = _MIN_FINAL_PAIRS * self._pair_sec() + STEADY_SEC
        return reserve_sec if self.kept and reserve_sec < _MAX_RESERVED_SHARE * self._budget_sec else 0.0

    def _sec_left(self) -> float:
        return self._budget_sec - self.elapsed_sec


def _refusal(trial: Trial) -> str:
    if trial.result is not None:
        reason = "Its fit ends after too few steps to time."
    elif trial.has_timed_out:
        reason = f"The script {trial.failure}. If it is only slow to start, raise --budget-sec."
    elif trial.failure == "ended without training":
        reason = "The script ended without training: it never called Trainer.fit, and no optimizer took a step."
    else:
        reason = "The script fails before any change, with only its loggers and files turned off."
    return f"{reason} {_output_of(trial)}"


def _output_of(trial: Trial) -> str:
    return f"Its output ends with:\n\n{trial.output}" if trial.output else "It printed nothing."
