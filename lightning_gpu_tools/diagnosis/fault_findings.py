"""The words for a bad update: what was seen, what became of it, and where it came from."""

from typing import Any, Literal, NamedTuple

from lightning_gpu_tools.diagnosis.numerics import Fault, Origin, Sighting
from lightning_gpu_tools.finding import Finding, Severity

Consequence = Literal["raised", "skipped", "skipped too often", "applied", "replayed"]

_MOST_LISTED = 8
_SINGULARITIES = "sqrt, log, a norm or a division at 0, also in a branch that torch.where discards"


class Location(NamedTuple):
    """All that an inquiry into a fault has found."""

    sighting: Sighting | None = None
    not_replayed_because: str | None = None
    ruined_weight: str | None = None  # one that was not finite before this update
    last_bad_gradient: str | None = None  # the module that holds it, as the real step left it
    saved_to: str | None = None


def update_finding(
    fault: Fault, ranks: int, consequence: Consequence, location: Location | None = None, earlier_skips: int = 0
) -> Finding:
    """``fault`` is that of `first_fault`. Without a ``location``, nobody has looked."""
    sighting = location.sighting if location else None
    if sighting:
        fault = fault._replace(rank=sighting.rank, batch_idx=sighting.batch_idx)
    on_rank = f", rank {fault.rank}" if ranks > 1 and fault.rank is not None else ""
    where = f"at step {fault.step} (batch {fault.batch_idx}{on_rank})"
    if fault.kind == "loss":
        code, seen = "non-finite-loss", f"The loss was {fault.loss} {where}."
    elif fault.kind == "gradient":
        code, seen = "non-finite-gradient", f"The gradients were not finite {where}, although the loss was."
    else:
        code, seen = "non-finite-buffer", f"A normalization layer's running statistics were not finite {where}."
    evidence: dict[str, Any] = {"step": fault.step, "batch_idx": fault.batch_idx, "rank": fault.rank}
    if fault.collapsed_scale is not None:
        seen += f" The loss scale has collapsed to {fault.collapsed_scale:.2g}, so this is no routine overflow."
        evidence["loss_scale"] = fault.collapsed_scale
    if fault.loss_rise is not None:
        seen += " The loss had risen from {:.3g} to {:.3g} in the steps before.".format(*fault.loss_rise)
    if has_diverged := _has_diverged(fault, location or Location()):
        evidence["cause"] = "diverged"
    message, advice = [seen], [_advice(fault, location or Location(), has_diverged)]
    if location:
        message += _account(location)
        evidence |= _evidence(location)
    if consequence == "raised":
        message.append("The update was not applied.")
        if not has_diverged:  # or the next update would be as bad
            advice.append('To drop such updates and go on, use NaNGuard(action="skip").')
    elif consequence == "skipped too often":
        before = f", and neither were the {earlier_skips} before it" if earlier_skips else ""
        message.append(f"The update was not applied{before} (max_consecutive_skips).")
    elif consequence == "skipped":
        message.append("The update was skipped. Further skips count in nan_guard/skipped_steps.")
    elif consequence == "applied":
        advice.append('The guard only warns. NaNGuard(action="raise") would locate this, and keep it from the weights.')
    if location and location.saved_to:
        advice.append(f"The batch is saved in {location.saved_to}, for lightning_gpu_tools.replay_batch.")
    severity: Severity = "error" if consequence in ("raised", "skipped too often") else "warning"
    return Finding(code, severity, " ".join(message), " ".join(advice), evidence)


def _has_diverged(fault: Fault, location: Location) -> bool:
    sighting = location.sighting
    return bool(fault.loss_rise or location.ruined_weight or (sighting and sighting.huge_output))


def _evidence(location: Location) -> dict[str, Any]:
    sighting = location.sighting
    evidence: dict[str, Any] = {"weights_were_finite": location.ruined_weight is None}
    if location.not_replayed_because is None:
        evidence["reproduced"] = bool(sighting and sighting.reproduced)
    if sighting and sighting.bad_inputs is not None:
        evidence |= {"input_was_bad": bool(sighting.bad_inputs), "bad_inputs": sighting.bad_inputs}
    if origin := sighting and sighting.origin:
        evidence |= {"module": origin.module, "phase": origin.phase, "operator": origin.operator}
    elif location.last_bad_gradient is not None:
        evidence |= {"module": location.last_bad_gradient, "phase": "backward"}
    evidence |= {"samples": sighting and sighting.samples, "saved_to": location.saved_to}
    return {key: value for key, value in evidence.items() if value is not None}


def _account(location: Location) -> list[str]:
    sighting, sentences = location.sighting, []
    if location.ruined_weight is not None:
        sentences.append(f"The weights were ruined already: {location.ruined_weight!r} is not finite.")
    if sighting and sighting.bad_inputs:
        sentences.append(f"The input was already bad: {_listed(sighting.bad_inputs)} held NaN or infinity.")
    elif sighting and sighting.bad_inputs is None:
        sentences.append("The step wrote over its batch, so whether the input was bad is unknown.")
    elif sighting:
        sentences.append("The input was finite.")
    if sighting and sighting.huge_output:
        module, magnitude = sighting.huge_output
        sentences.append(f"The output of {_named(module)} had grown to {magnitude:.1e}.")
    if sighting and sighting.origin:
        sentences.append(_origin(sighting.origin, bool(sighting.bad_inputs)))
    else:
        if location.not_replayed_because is not None:
            sentences.append(f"The batch was not replayed, because {location.not_replayed_because}.")
        elif sighting and sighting.reproduced:
            sentences.append("In a replay, every module's output and gradient was finite, so it arose in the loss.")
        else:
            sentences.append("A replay with the same random state stayed finite.")
        if location.last_bad_gradient is not None:
            sentences.append(f"The last module with a bad gradient is {_named(location.last_bad_gradient)}.")
    if sighting and (samples := sighting.samples):
        if len(samples) == sighting.batch_samples and len(samples) > 1:
            sentences.append(f"All {len(samples)} rows of the batch are affected.")
        else:
            sentences.append(f"To blame: row{'s' * (len(samples) > 1)} {_listed(samples)} of the batch.")
    return sentences


def _origin(origin: Origin, input_was_bad: bool) -> str:
    module = _named(origin.module)
    if origin.phase == "forward":
        first = f"The first module with a non-finite output was {module}"
        if origin.made_there:
            return f"{first}, whose own input was finite."
        return f"{first}." if input_was_bad else f"{first}, which was given one by the code just before it."
    operator = f" in {origin.operator}" if origin.operator else ""
    if origin.made_there:
        return f"Every module's output was finite. The first non-finite gradient arose{operator}, within {module}."
    return (
        f"Every module's output was finite. The first non-finite gradient arose{operator} outside the modules, "
        f"and reached {module} first."
    )


def _advice(fault: Fault, location: Location, has_diverged: bool) -> str:
    sighting = location.sighting
    origin = sighting.origin if sighting else None
    if location.ruined_weight is not None:
        return "Go back to an earlier checkpoint. In 16-bit weights, an optimizer's eps can round to 0 and cause this."
    if has_diverged:
        return "The model has diverged. Lower the learning rate, or add warm-up or gradient clipping."
    if origin and origin.phase == "forward" and origin.made_there:
        return f"Look in {_named(origin.module)} for an overflow, or for a log, sqrt or division outside its domain."
    if sighting and sighting.bad_inputs:
        return "Fix or leave out those samples, and check their preprocessing for a log of 0 or a division by 0."
    if sighting and not sighting.reproduced and location.not_replayed_because is None:
        return "Look at hooks that change gradients, at state that the step changes, and at nondeterministic kernels."
    if fault.kind == "gradient":
        return f"Look for {_SINGULARITIES}."
    if fault.kind == "buffer":
        return "A forward pass met bad or huge values that the loss did not show. Check that batch."
    if sighting and sighting.reproduced:
        return "Look in training_step for an overflow, a log of 0, or a mean over nothing, as when all is masked."
    return "Check that batch for bad values."


def _named(module: str) -> str:
    return repr(module) if module else "the LightningModule itself"


def _listed(items: list[Any]) -> str:
    more = f" and {len(items) - _MOST_LISTED} more" if len(items) > _MOST_LISTED else ""
    return ", ".join(map(str, items[:_MOST_LISTED])) + more
