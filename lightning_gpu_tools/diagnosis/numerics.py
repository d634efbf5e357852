"""Findings about NaN and infinity."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from lightning_gpu_tools.finding import Finding, Severity

Consequence = Literal["raised", "skipped", "skipped too often", "applied"]


class Fault(NamedTuple):
    """A non-finite loss or gradient, as one rank saw it."""

    step: int
    rank: int
    batch_idx: int
    loss: str | None  # "nan", "inf" or "-inf"; None if the loss was finite
    reaches_weights: bool  # unless the update is stopped


class BadMetric(NamedTuple):
    step: int
    rank: int
    name: str
    value: str
    weights_are_finite: bool | None = None  # not looked at within a training step


def update_finding(faults: Sequence[Fault], ranks: int, consequence: Consequence, skips: int = 0) -> Finding:
    """The finding for one update, from the faults of all ranks at that step."""
    # Ranks share their gradients, so a bad loss is the only sign of where it began.
    fault = min(faults, key=lambda each: (each.loss is None, each.batch_idx, each.rank))
    rank = fault.rank if fault.loss is not None or len(faults) == 1 else None
    where = (
        f"at step {fault.step} (batch {fault.batch_idx}{f', rank {rank}' if ranks > 1 and rank is not None else ''})"
    )
    if fault.loss is None:
        code, seen = "non-finite-gradient", f"The gradients were not finite {where}, although the loss was."
        advice = "Look for sqrt, log, a norm or a division at 0, also in a branch that torch.where discards."
    else:
        code, seen = "non-finite-loss", f"The loss was {fault.loss} {where}."
        advice = "Check that batch for bad values. If the loss had been rising, lower the learning rate."
    severity: Severity = "error"
    if consequence == "raised":
        seen += " The update was not applied."
        advice += ' To drop such updates and go on, use NaNGuard(action="skip").'
    elif consequence == "skipped too often":
        seen += f" The update was not applied, and neither were the {skips} before it (max_consecutive_skips)."
    elif consequence == "skipped":
        severity, seen = "warning", f"{seen} The update was skipped. Further skips count in nan_guard/skipped_steps."
    else:
        severity = "warning"
        advice += ' The guard only warns; NaNGuard(action="raise") or "skip" would keep this from the weights.'
    return Finding(code, severity, seen, advice, {"step": fault.step, "batch_idx": fault.batch_idx, "rank": rank})


def metric_finding(metric: BadMetric, bad_update_applied: bool, severity: Severity) -> Finding:
    seen = f"The logged metric {metric.name!r} was {metric.value} at step {metric.step}"
    if bad_update_applied or metric.weights_are_finite is False:
        cause = "diverged"
        reason = "after a non-finite loss or gradient" if bad_update_applied else "and the weights are not finite"
        advice = "The model has diverged. Go back to a checkpoint from before that."
    else:
        cause, reason = "undefined", "with no non-finite update before it"
        advice = (
            "Look for a 0/0 in the metric, such as an empty class or a constant target, or for bad values in its data."
        )
    evidence = {"metric": metric.name, "cause": cause, "step": metric.step, "rank": metric.rank}
    return Finding("non-finite-metric", severity, f"{seen}, {reason}.", advice, evidence)
