"""How long the rest of a fit will take."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

# Until a validation has been timed: a forward pass is about a third of a training batch.
_FORWARD_SHARE = 1 / 3


@dataclass(frozen=True)
class Plan:
    """Where a fit stands, and how far it is to go. What has no limit, or no known length, is ``math.inf``."""

    epoch: int
    batches_in_epoch: int
    batches_in_all: int
    global_step: int
    epoch_finished: bool
    batches_per_epoch: float
    accumulation: int | None = 1  # None under manual optimization
    max_epochs: float = math.inf
    max_steps: float = math.inf
    time_allowed_sec: float | None = None
    validation_batches: float = 0
    validate_every_batches: float | None = None
    validate_every_epochs: int | None = 1  # None: the batches are counted across epochs
    validate_every_sec: float | None = None


class Pace(NamedTuple):
    """What each part of the fit has taken so far, on average."""

    batch_sec: float
    validation_sec: float | None = None
    between_epochs_sec: float = 0.0


def seconds_left(plan: Plan, pace: Pace) -> float | None:
    """To the end of the whole fit. ``None`` if it has no known end."""
    if math.isinf(plan.batches_per_epoch) and plan.epoch > 0:
        # A loader without a length shows it once it has run out.
        earlier_batches = plan.batches_in_all - plan.batches_in_epoch
        plan = replace(plan, batches_per_epoch=max(round(earlier_batches / plan.epoch), plan.batches_in_epoch, 1))
    allowed_sec = None if plan.time_allowed_sec is None else max(0.0, plan.time_allowed_sec)
    batches = _batches_left(plan)
    if math.isinf(batches):
        return allowed_sec
    validation_sec = pace.validation_sec
    if validation_sec is None:
        known_batches = plan.validation_batches if math.isfinite(plan.validation_batches) else 0
        validation_sec = known_batches * pace.batch_sec * _FORWARD_SHARE
    training_sec = batches * pace.batch_sec
    if plan.validate_every_sec:
        validations = training_sec // plan.validate_every_sec
    else:
        validations = _validations_left(plan, batches)
    epoch_ends = math.ceil((plan.batches_in_epoch + batches) / plan.batches_per_epoch) - plan.epoch_finished
    needed_sec = training_sec + validations * validation_sec + max(0, epoch_ends) * pace.between_epochs_sec
    return needed_sec if allowed_sec is None else min(needed_sec, allowed_sec)


def _batches_left(plan: Plan) -> float:
    by_epochs = (plan.max_epochs - plan.epoch) * plan.batches_per_epoch - plan.batches_in_epoch
    return max(0.0, min(by_epochs, _batches_for_steps(plan, max(0.0, plan.max_steps - plan.global_step))))


def _batches_for_steps(plan: Plan, steps: float) -> float:
    if not 0 < steps < math.inf:
        return steps
    if plan.accumulation is None:
        return round(steps * plan.batches_in_all / plan.global_step) if plan.global_step else math.inf
    if math.isinf(plan.batches_per_epoch):
        return steps * plan.accumulation
    # An epoch's last step may be short.
    steps_per_epoch = math.ceil(plan.batches_per_epoch / plan.accumulation)
    epochs, more_steps = divmod(math.ceil(plan.batches_in_epoch / plan.accumulation) + steps, steps_per_epoch)
    return epochs * plan.batches_per_epoch + more_steps * plan.accumulation - plan.batches_in_epoch


def _validations_left(plan: Plan, batches_left: float) -> float:
    if plan.validate_every_batches is None:
        return 0
    every, per_epoch = min(plan.validate_every_batches, plan.batches_per_epoch), plan.batches_per_epoch
    # A validation that is due at this very batch has not run yet, unless the epoch is over.
    pending = 0 if plan.epoch_finished else 1
    if plan.validate_every_epochs is None:
        every = plan.validate_every_batches if math.isfinite(plan.validate_every_batches) else per_epoch
        return (plan.batches_in_all + batches_left) // every - (plan.batches_in_all - pending) // every
    if math.isinf(per_epoch):
        return (plan.batches_in_epoch + batches_left) // every - (plan.batches_in_epoch - pending) // every
    every_epochs = plan.validate_every_epochs

    def validations_until(batches_from_epoch_start: float) -> float:
        more_epochs, batches = divmod(batches_from_epoch_start, per_epoch)
        epoch = plan.epoch + more_epochs
        in_epoch = batches // every if (epoch + 1) % every_epochs == 0 else 0
        return epoch // every_epochs * (per_epoch // every) + in_epoch

    return validations_until(plan.batches_in_epoch + batches_left) - validations_until(plan.batches_in_epoch - pending)
