"""Finished trials, and the gain that they show beyond their noise."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from lightning_gpu_tools.tune.messages import Result, Timing
from lightning_gpu_tools.tune.settings import Changes

MIN_SPEEDUP = 1.03  # less is not worth an edit
# Two trials may agree by chance. So the spread is pooled with this one, as if it had been seen twice.
_ASSUMED_SPREAD = 0.03
_ASSUMED_DEGREES = 2
# Student's t for 95%, by the least degrees of freedom for which it is used.
_T = {20: 2.09, 12: 2.18, 9: 2.26, 7: 2.36, 6: 2.45, 5: 2.57, 4: 2.78, 3: 3.18, 2: 4.30}


@dataclass(frozen=True)
class Trial:
    """It has a ``timing`` or a ``failure``. The spare bytes are the least that were seen while it ran."""

    changes: Changes
    result: Result | None = None
    failure: str | None = None
    has_timed_out: bool = False
    seconds: float = 0.0
    output: str = ""
    spare_ram_bytes: float = math.inf
    spare_shared_bytes: float = math.inf

    @property
    def timing(self) -> Timing:
        assert self.result is not None
        assert self.result.timing is not None
        return self.result.timing


class Gain(NamedTuple):
    """A ratio of speeds, with its 95% interval."""

    speedup: float
    low: float
    high: float

    @property
    def is_sure(self) -> bool:
        return self.low > 1 and self.speedup >= MIN_SPEEDUP


def samples_per_sec(trials: Sequence[Trial]) -> float:
    return math.exp(fmean(map(_log_rate, trials)))


def gain(before: Sequence[Trial], after: Sequence[Trial], every_trial: Sequence[Trial]) -> Gain:
    """The noise is the spread between fresh processes with the same settings, pooled over ``every_trial``."""
    by_settings = defaultdict(list)
    for each in every_trial:
        by_settings[frozenset(each.changes.items())].append(_log_rate(each))
    squares = sum((rate - fmean(rates)) ** 2 for rates in by_settings.values() for rate in rates)
    degrees = len(every_trial) - len(by_settings) + _ASSUMED_DEGREES
    variance = (squares + _ASSUMED_DEGREES * _ASSUMED_SPREAD**2) / degrees
    t = next(value for least, value in _T.items() if degrees >= least)
    margin = math.exp(t * math.sqrt(variance * (1 / len(before) + 1 / len(after))))
    speedup = samples_per_sec(after) / samples_per_sec(before)
    return Gain(speedup, speedup / margin, speedup * margin)


def fit_sec(trials: Sequence[Trial], batches: float, *, every_trial: Sequence[Trial] = ()) -> float:
    """Return the time for so many batches. A compiled model gets its longest warm-up, since later ones had a cache."""
    warm_up_sec = fmean(each.timing.warm_up_sec for each in trials)
    if "torch.compile" in trials[0].changes:
        compiled = (each for each in (*trials, *every_trial) if "torch.compile" in each.changes)
        warm_up_sec = max(each.timing.warm_up_sec for each in compiled)
    return warm_up_sec + batches * fmean(each.timing.batch_sec for each in trials)


def _log_rate(trial: Trial) -> float:
    return math.log(trial.timing.samples_per_sec)
