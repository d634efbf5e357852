"""How long the rest of a fit will take."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from lightning_gpu_tools.core.fit_plan import FitPlan, batches_left, with_epoch_length
from lightning_gpu_tools.core.phases import BETWEEN_EPOCHS, Phase, total_sec
from lightning_gpu_tools.core.units import counted, format_duration, rounded
from lightning_gpu_tools.throughput.rates import FitTimes

# Until a validation has been timed: a forward pass is about a third of a training batch.
_FORWARD_SHARE = 1 / 3
# The forecast is printed once it rests on this much training, or on this share of the fit.
_ENOUGH_SEC = 10.0
_ENOUGH_SHARE = 0.02


class FitPace(NamedTuple):
    """What each part of the fit has taken so far, on average."""

    batch_sec: float
    validation_sec: float | None = None
    between_epochs_sec: float = 0.0
    validation_batch_sec: float | None = None  # by the sanity check
    checkpoint_sec_per_batch: float = 0.0
    checkpoint_sec_per_validation: float = 0.0
    checkpoint_sec_per_epoch: float = 0.0


class FitForecast(NamedTuple):
    """The rest of a fit. If ``max_time`` ends it first, the counts are what it would need."""

    seconds: float
    batches: float = math.inf
    validations: float = 0
    validation_sec: float = 0.0
    is_cut_short: bool = False


@dataclass
class Forecaster:
    """Forecasts from one rank's times. Ranks keep step, so rank 0's forecast is the job's."""

    times: FitTimes
    plan: Callable[[], FitPlan]
    say_once: Callable[[str], None]
    announces: bool  # it has yet to print a forecast, which it does once
    end_setting: str = "max_steps, or a loader that has run out once"
    whole_fit_sec: float | None = None  # by the latest forecast

    def seconds_left(self, unfinished_steps: int) -> float | None:
        """``unfinished_steps`` are those that the host has queued, and the device has not finished."""
        timed = self.times.timed
        if not timed.batches:
            return None
        pace = pace_of(self.times)
        # The device is somewhere in the first of those steps.
        queued_sec = max(0.0, unfinished_steps - 0.5) * timed.training_sec / timed.steps
        rest = forecast(self.plan(), pace, queued_sec)
        if rest is None:
            self.whole_fit_sec = None
            self.say_once(f"this fit has no known end. The time left needs {self.end_setting}.")
            return None
        self.whole_fit_sec = sum(self.times.seconds) + rest.seconds
        if self.announces and timed.steps > 1 and timed.training_sec >= min(_ENOUGH_SEC, _ENOUGH_SHARE * rest.seconds):
            self.announces = False
            self.say_once(_describe(rest, pace))
        return rest.seconds


def pace_of(times: FitTimes) -> FitPace:
    epochs = max(times.ended_epochs, 1)
    return FitPace(
        batch_sec=times.batch_sec,
        validation_sec=times.validation_sec,
        between_epochs_sec=total_sec(times.seconds, BETWEEN_EPOCHS) / epochs,
        validation_batch_sec=times.sanity_batch_sec,
        checkpoint_sec_per_batch=times.seconds[Phase.BATCH_CHECKPOINT] / times.batches,
        checkpoint_sec_per_validation=times.seconds[Phase.VALIDATION_CHECKPOINT] / max(times.validations, 1),
        checkpoint_sec_per_epoch=times.seconds[Phase.EPOCH_CHECKPOINT] / epochs,
    )


def _describe(rest: FitForecast, pace: FitPace) -> str:
    text = f"about {format_duration(rest.seconds)} to go"
    batch_time = f"{rounded(1000 * pace.batch_sec)} ms"
    if rest.is_cut_short:
        return f"{text}, until max_time ends the fit. A batch takes {batch_time}."
    text += f": {counted(round(rest.batches), 'more batch', 'more batches')} of {batch_time}"
    if not rest.validations:
        return f"{text}."
    if not rest.validation_sec:
        return f"{text}, without the validations, whose length is not known yet."
    text += f", and {counted(round(rest.validations), 'validation')} of {format_duration(rest.validation_sec)}"
    if pace.validation_sec is None:
        text += " (by the sanity check)" if pace.validation_batch_sec else " (a guess, until one has run)"
    return f"{text}."


def forecast(plan: FitPlan, pace: FitPace, queued_sec: float = 0.0) -> FitForecast | None:
    """Return ``None`` if the fit has no known end. ``queued_sec`` is work that only the device has yet to do."""
    plan = with_epoch_length(plan)
    allowed_sec = _seconds_until_stopped(plan, pace)
    batches = batches_left(plan)
    if math.isinf(batches):
        return None if math.isinf(allowed_sec) else FitForecast(allowed_sec, is_cut_short=True)
    training_sec = batches * (pace.batch_sec + pace.checkpoint_sec_per_batch)
    validation_sec = _validation_sec(plan, pace)
    if plan.validate_every_sec:
        validations = training_sec // plan.validate_every_sec
    else:
        validations = _validations_left(plan, batches)
    epoch_ends = math.ceil((plan.batches_in_epoch + batches) / plan.batches_per_epoch)
    needed_sec = queued_sec + training_sec + validations * (validation_sec + pace.checkpoint_sec_per_validation)
    # An epoch's checkpoint comes after all its other hooks.
    needed_sec += max(0, epoch_ends - plan.epoch_finished) * pace.between_epochs_sec
    needed_sec += epoch_ends * pace.checkpoint_sec_per_epoch
    return FitForecast(min(needed_sec, allowed_sec), batches, validations, validation_sec, allowed_sec < needed_sec)


def _validation_sec(plan: FitPlan, pace: FitPace) -> float:
    if pace.validation_sec is not None:
        return pace.validation_sec
    if math.isinf(plan.validation_batches):
        return 0.0
    if pace.validation_batch_sec is not None:
        return plan.validation_batches * pace.validation_batch_sec
    return plan.validation_batches * pace.batch_sec * _FORWARD_SHARE


def _seconds_until_stopped(plan: FitPlan, pace: FitPace) -> float:
    if plan.time_allowed_sec is None:
        return math.inf

    def seconds_to(**limit: Any) -> float:
        rest = forecast(replace(plan, time_allowed_sec=None, **limit), pace)
        return 0.0 if rest is None else rest.seconds

    allowed_sec = max(0.0, plan.time_allowed_sec)
    if plan.stops_at_epoch_end:
        this_epoch_sec = seconds_to(max_epochs=plan.epoch + 1)
        epoch_sec = seconds_to(max_epochs=plan.epoch + 2) - this_epoch_sec
        if epoch_sec > 0:
            allowed_sec = this_epoch_sec + max(0, math.ceil((allowed_sec - this_epoch_sec) / epoch_sec)) * epoch_sec
    if plan.min_epochs > plan.epoch:
        allowed_sec = max(allowed_sec, seconds_to(max_epochs=plan.min_epochs))
    if plan.min_steps > plan.global_step:
        allowed_sec = max(allowed_sec, seconds_to(max_steps=plan.min_steps))
    return allowed_sec


def _validations_left(plan: FitPlan, more_batches: float) -> float:
    if plan.validate_every_batches is None:
        return 0
    per_epoch = plan.batches_per_epoch
    every = min(plan.validate_every_batches, per_epoch)
    # A validation that is due at this very batch has not run yet, unless the epoch is over.
    pending = 0 if plan.epoch_finished else 1
    if plan.validate_every_epochs is None:
        if math.isfinite(plan.validate_every_batches):  # it may span several epochs
            every = plan.validate_every_batches
        return (plan.batches_in_all + more_batches) // every - (plan.batches_in_all - pending) // every
    if math.isinf(per_epoch):
        return (plan.batches_in_epoch + more_batches) // every - (plan.batches_in_epoch - pending) // every
    every_epochs = plan.validate_every_epochs

    def validations_until(batches_from_epoch_start: float) -> float:
        more_epochs, batches = divmod(batches_from_epoch_start, per_epoch)
        epoch = plan.epoch + more_epochs
        in_epoch = batches // every if (epoch + 1) % every_epochs == 0 else 0
        return epoch // every_epochs * (per_epoch // every) + in_epoch

    return validations_until(plan.batches_in_epoch + more_batches) - validations_until(plan.batches_in_epoch - pending)
