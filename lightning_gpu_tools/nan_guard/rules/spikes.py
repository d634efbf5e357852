"""What counts as a spike of the loss or of the gradient norm, and the findings for one."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import Any, NamedTuple

from lightning_gpu_tools.core.codes import new_finding
from lightning_gpu_tools.core.finding import Finding, Fix, TrainerFix
from lightning_gpu_tools.core.units import counted
from lightning_gpu_tools.nan_guard.rules.fault_findings import Consequence, listed, what_became_of_it

QUANTITIES = ("loss", "gradient-norm")

# For spike_sigma. Spikes join the history too, so after this many at one level, that level is normal.
MAX_SPIKES_AT_A_LEVEL = 6
SIGMA_HISTORY = 64
MIN_SIGMA_HISTORY = 32
MIN_SIGMA = 3.0  # below this, a new level would never become normal
_MIN_RELATIVE_SPREAD = 0.001

# Without spike_sigma, a spike must be beyond doubt, however heavy the tails of the series are.
_UPPER_QUANTILE = 0.9
_LOG_SIGMAS = 5.0
_LINEAR_SIGMAS = 12.0
_ALWAYS_A_SPIKE = 20.0  # times the highest of the history
_OVER_RECORD = 3.0
_MAX_RECORD_SPREADS = 100.0
_MIN_JUMP = 9.0  # in typical values
_MIN_LOSS_JUMP = 0.2  # the same, once the history is long enough to have shown each kind of batch
_LONG_HISTORY = 96
_CONVERGED_SHARE = 0.05
_MIN_SHARE_OF_PROGRESS = 0.05  # of how far the typical value has fallen
_MAX_KEPT_INDICES = 256


class Spike(NamedTuple):
    """One update whose loss or gradient norm has jumped, as one rank saw it."""

    quantity: str
    value: float
    typical: float
    step: int
    batch_idx: int  # the one with the highest loss
    rank: int | None
    own_loss: float
    dataset_indices: list[int] | None = None
    at_sec: float | None = None  # since the run began
    # For an update that was applied.
    outcome: str | None = None  # "recovered", "stayed-high", "non-finite" or "ended"
    later_updates: int = 0  # until then
    earlier_loss: float = 0.0
    later_loss: float = 0.0


class Level(NamedTuple):
    """Where a series has lain lately, and the extremes of the whole fit.

    Attributes:
        record_spreads: The most by which a value has been above the typical one, in distances to the high one.
        record_share: The same, in typical values.
    """

    typical: float = 0.0
    high: float = 0.0
    highest_typical: float = -math.inf
    record_spreads: float = 0.0
    record_share: float = 0.0

    def after(self, ordered: Sequence[float]) -> "Level":
        typical = ordered[len(ordered) // 2]
        high = ordered[int(_UPPER_QUANTILE * len(ordered))]
        jump = ordered[-1] - typical
        return Level(
            typical,
            high,
            max(self.highest_typical, typical),
            max(self.record_spreads, jump / (high - typical) if high > typical else 0.0),
            max(self.record_share, jump / abs(typical) if typical else 0.0),
        )

    def is_hard_batch(self, value: float) -> bool:
        """Return whether the model has converged so far that one hard sample may take a batch back to this value."""
        return self.typical < _CONVERGED_SHARE * self.highest_typical and value < _OVER_RECORD * self.highest_typical


def sigma_limit(ordered: Any, sigma: float, max_spikes: int = MAX_SPIKES_AT_A_LEVEL) -> tuple[Any, Any]:
    """Return the median of sorted values, and the limit at ``sigma`` robust standard deviations above it.

    They may be numbers, or the rows of a tensor. The deviation is the one that a normal distribution would need to
    give their ``max_spikes``-th highest.
    """
    count = len(ordered)
    typical = ordered[count // 2]
    deviations = NormalDist().inv_cdf((count - max_spikes + 0.5) / count)
    spread = (ordered[count - max_spikes] - typical) / deviations + _MIN_RELATIVE_SPREAD * abs(typical)
    return typical, typical + sigma * spread


def certain_limit(quantity: str, ordered: Sequence[float], level: Level) -> float:
    """Return the limit for a watcher, from the sorted history and the level after it."""
    typical, high, highest_typical, record_spreads, record_share = level
    if typical == high == 0:  # as a hinge loss, it is 0 for most batches
        return math.inf
    deviations = NormalDist().inv_cdf(_UPPER_QUANTILE)
    if ordered[0] >= 0 and typical > 0:  # such values scatter by factors
        log_limit = math.log(typical) + _LOG_SIGMAS / deviations * (math.log(high) - math.log(typical))
        by_spread = math.exp(min(log_limit, math.log(_ALWAYS_A_SPIKE * ordered[-1]), 700))
    else:
        by_spread = typical + _LINEAR_SIGMAS / deviations * (high - typical)
    # One that is higher still was a spike that came too early to be told.
    record_jump = min(min(record_spreads, _MAX_RECORD_SPREADS) * (high - typical), record_share * abs(typical))
    min_share = _MIN_LOSS_JUMP if quantity == "loss" and len(ordered) >= _LONG_HISTORY else _MIN_JUMP
    min_jump = max(
        _OVER_RECORD * max(record_jump, ordered[-1] - typical),
        min_share * abs(typical),
        _MIN_SHARE_OF_PROGRESS * (highest_typical - typical),
    )
    return max(by_spread, typical + min_jump)


def first_spike(spikes: Sequence[Spike], ranks: int) -> Spike:
    """Return the most informative of those that the ranks have seen."""
    spike = min(spikes, key=lambda each: (each.step, QUANTITIES.index(each.quantity), -each.own_loss))
    if spike.quantity != "loss" and ranks > 1:  # ranks have shared their gradients by the time of the check
        return spike._replace(rank=None, dataset_indices=None)
    return spike


def applied_spike(spike: Spike, ranks: int) -> Finding:
    """Describe a spike whose update was applied, and what followed."""
    later = counted(spike.later_updates, "update")
    losses = f"{spike.later_loss:.3g}, against {spike.earlier_loss:.3g} before"
    sequel = {
        "recovered": f"The run recovered: the loss was back to normal within {later}.",
        "stayed-high": f"The run has not recovered: {later} later, the loss is {losses}.",
        "non-finite": f"The run did not recover: {later} later, an update was not finite.",
        "ended": f"The fit ended {later} later, before it was seen to recover.",
    }[spike.outcome or "ended"]
    fixes = [_look_at_batch(spike)]
    if spike.outcome in ("stayed-high", "non-finite"):
        text = (
            "Unless the task changes there, go back to an earlier checkpoint, with clipping or a lower learning rate."
        )
        fixes.append(Fix("change-launch", text))
    arguments = {"action": "skip", "spike_sigma": 10}
    fixes.append(
        TrainerFix("set-argument", 'NaNGuard("skip", spike_sigma=10) drops such updates.', arguments, otherwise="")
    )
    recovered = None if spike.outcome == "ended" else spike.outcome == "recovered"
    evidence = _evidence(spike) | {"recovered": recovered, "later_updates": spike.later_updates}
    return new_finding("loss-spike", f"{_what_was_seen(spike, ranks)} {sequel}", fixes, evidence)


def blocked_spike(spike: Spike, ranks: int, consequence: Consequence, earlier_skips: int) -> Finding:
    """Describe a spike whose update a guard has stopped."""
    fixes = [_look_at_batch(spike), Fix("set-argument", "If such jumps are normal here, raise spike_sigma.")]
    message = f"{_what_was_seen(spike, ranks)} {what_became_of_it(consequence, earlier_skips)}"
    evidence = _evidence(spike) | {"was_skipped": consequence == "skipped"}
    return new_finding("loss-spike", message, fixes, evidence, severity=None if consequence == "skipped" else "error")


def _what_was_seen(spike: Spike, ranks: int) -> str:
    place = f"batch {spike.batch_idx}"
    if ranks > 1 and spike.rank is not None:
        place += f", rank {spike.rank}"
    text = (
        f"The {spike.quantity.replace('-', ' ')} jumped to {spike.value:.3g} at step {spike.step} ({place}), from a "
        f"typical {spike.typical:.3g}."
    )
    if spike.dataset_indices:
        text += f" The batch had dataset indices {listed(spike.dataset_indices)}."
    return text


def _look_at_batch(spike: Spike) -> Fix:
    if spike.quantity == "loss":
        return Fix("inspect", "Look in that batch for an outlier or a wrong label.")
    return Fix("inspect", "Look in that batch for an outlier, and in the model for a division or a root near 0.")


def _evidence(spike: Spike) -> dict[str, Any]:
    evidence = {name: getattr(spike, name) for name in ("step", "value", "typical", "quantity", "batch_idx", "rank")}
    if spike.dataset_indices:
        evidence["dataset_indices"] = spike.dataset_indices[:_MAX_KEPT_INDICES]
    return evidence | {"began_at_sec": spike.at_sec}
