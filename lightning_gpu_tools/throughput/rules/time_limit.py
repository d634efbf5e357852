"""A fit that its allocation will cut off: where, what is saved by then, and the ``max_time`` that ends it in time."""

import math
from bisect import bisect
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from lightning_gpu_tools.core.codes import new_finding
from lightning_gpu_tools.core.finding import Finding, Fix, TrainerFix
from lightning_gpu_tools.core.fit_plan import CheckpointSchedule, FitPlan, with_epoch_length
from lightning_gpu_tools.core.units import format_duration
from lightning_gpu_tools.throughput.time_left import FitPace, forecast

_MIN_TIMED_SEC = 3.0
_MIN_TIMED_STEPS = 10
# The forecast may be off by the root of this over the time that it rests on: 41% after 3 s, and 9% after a minute.
_UNCERTAINTY_SEC = 0.5
_MIN_UNCERTAINTY = 0.03
_MAX_STEPS = 2**40
_MIN_RESERVE_SEC = 60.0
_MIN_RESERVE_SHARE = 0.02
_MAX_RESERVE_SHARE = 0.25


class Allocation(NamedTuple):
    """The time of this job, as the fit stands."""

    left_sec: float
    fit_sec: float  # since training began
    timed_sec: float  # on which the pace rests
    timed_steps: int


def shortfall_sec(plan: FitPlan, pace: FitPace, allocation: Allocation) -> float | None:
    """Return how much more time the fit needs, once that is sure. That is infinite for a fit that is to have no end."""
    if allocation.timed_sec < _MIN_TIMED_SEC or allocation.timed_steps < _MIN_TIMED_STEPS:
        return None
    rest = forecast(plan, pace)
    if rest is None:
        return math.inf if plan.max_epochs == plan.max_steps == math.inf else None
    margin = max(_MIN_UNCERTAINTY, math.sqrt(_UNCERTAINTY_SEC / allocation.timed_sec))
    is_by_clock = rest.is_cut_short and not (plan.stops_at_epoch_end or plan.min_epochs or plan.min_steps)
    if rest.seconds <= allocation.left_sec * (1 if is_by_clock else 1 + margin):
        return None
    return rest.seconds - allocation.left_sec


def time_limit(
    plan: FitPlan,
    pace: FitPace,
    allocation: Allocation,
    checkpoints: Sequence[CheckpointSchedule] | None,
    *,
    stops_early: bool = False,
) -> Finding | None:
    short_sec = shortfall_sec(plan, pace, allocation)
    if short_sec is None:
        return None
    plan = with_epoch_length(plan)
    left_sec = allocation.left_sec
    needed_sec = left_sec + short_sec if math.isfinite(short_sec) else None
    last_step = _step_after(plan, pace, left_sec)
    need = "has no end of its own" if needed_sec is None else f"needs another {format_duration(needed_sec)}"
    unless = ", unless it stops early" if stops_early else ""
    message = (
        f"At step {plan.global_step:,}, the fit {need}, and SLURM ends the job in {format_duration(left_sec)}. It will "
        f"be cut off at about step {last_step:,}{unless}."
    )
    saves = [
        (_last_save(each, plan, pace, allocation, last_step), not each.needs_improvement) for each in checkpoints or ()
    ]
    checkpoint_step, is_certain = max(saves, default=(0, True))
    fixes = []
    if checkpoint_step > 0:
        message += f" The last checkpoint before that is at about step {checkpoint_step:,}"
        message += "." if is_certain else ", if its metric improves there."
    elif checkpoints is not None:  # which is None where they can't be seen
        may_end = math.isinf(plan.batches_per_epoch) and any(each.every_epochs for each in checkpoints)
        message += " Unless an epoch ends by then, no" if may_end else " No"
        message += " ModelCheckpoint saves it before that, so all of this job's training may be lost."
        fixes.append(Fix("set-argument", "Add a ModelCheckpoint with every_n_train_steps or train_time_interval."))
    max_time = _max_time(plan, pace, allocation)
    text = f'With max_time="{max_time}", this job would stop in time. A later resume needs a larger one.'
    fixes.insert(
        0,
        TrainerFix(
            "set-argument", text, {"max_time": max_time}, otherwise="See to it that the script saves before that step."
        ),
    )
    if needed_sec is not None:
        fixes.append(Fix("change-launch", f"To finish in one job, ask for {format_duration(1.1 * short_sec)} more."))
    evidence = {
        "limit_sec": left_sec,
        "needed_sec": needed_sec,
        "last_step": last_step,
        "checkpoint_step": checkpoint_step or None,
        "max_time": max_time,
    }
    return new_finding("time-limit", message, fixes, evidence)


def _step_after(plan: FitPlan, pace: FitPace, seconds: float) -> int:
    def seconds_to(step: int) -> float:
        rest = forecast(replace(plan, max_steps=step, max_epochs=math.inf, time_allowed_sec=None), pace)
        return math.inf if rest is None else rest.seconds

    return plan.global_step + bisect(range(plan.global_step + 1, _MAX_STEPS), seconds, key=seconds_to)


def _last_save(
    schedule: CheckpointSchedule, plan: FitPlan, pace: FitPace, allocation: Allocation, last_step: int
) -> int:
    """Return the step of its last checkpoint up to ``last_step``, or 0."""
    if schedule.every_steps:
        return last_step - last_step % schedule.every_steps
    if schedule.every_sec:
        whole_sec = allocation.fit_sec + allocation.left_sec
        at_sec = whole_sec - whole_sec % schedule.every_sec
        if at_sec < allocation.fit_sec:
            return round(plan.global_step * at_sec / allocation.fit_sec)
        return _step_after(plan, pace, at_sec - allocation.fit_sec)
    batches_per_step = plan.accumulation or plan.batches_in_all / max(plan.global_step, 1)
    every_batches = schedule.every_batches or schedule.every_epochs * plan.batches_per_epoch
    if not 0 < every_batches < math.inf:
        return 0
    batches = plan.batches_in_all + (last_step - plan.global_step) * batches_per_step
    since_batches = batches % every_batches
    if schedule.every_batches and plan.validate_every_epochs is not None and math.isfinite(plan.batches_per_epoch):
        # Each epoch counts anew, and its last batches may come after its last validation.
        in_epoch = batches % plan.batches_per_epoch
        since_batches = in_epoch % every_batches + (
            plan.batches_per_epoch % every_batches if in_epoch < every_batches else 0
        )
    return max(0, round(last_step - since_batches / batches_per_step))


def _max_time(plan: FitPlan, pace: FitPace, allocation: Allocation) -> str:
    """Leave time for the validation and the checkpoint with which Lightning stops."""
    whole_sec = allocation.fit_sec + allocation.left_sec
    ending_sec = (pace.validation_sec or 0.0) + pace.checkpoint_sec_per_epoch + pace.checkpoint_sec_per_validation
    reserve_sec = max(_MIN_RESERVE_SEC, _MIN_RESERVE_SHARE * whole_sec, 2 * ending_sec)
    before_resume_sec = max(0.0, (plan.time_used_sec or 0.0) - allocation.fit_sec)
    minutes, seconds = divmod(int(before_resume_sec + whole_sec - min(reserve_sec, _MAX_RESERVE_SHARE * whole_sec)), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours // 24:02}:{hours % 24:02}:{minutes:02}:{seconds:02}"
