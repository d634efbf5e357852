"""The findings for a bad update: what was seen, where it came from, what became of it, and what to do."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from lightning_gpu_tools.core.codes import new_finding
from lightning_gpu_tools.core.finding import Finding, Fix, TrainerFix
from lightning_gpu_tools.nan_guard.rules.faults import BatchInspection, Fault, FaultOrigin

Consequence = Literal["raised", "skipped", "skipped too often", "applied", "replayed"]

_MAX_LISTED = 8
_MAX_KEPT_INDICES = 256
_NOT_THE_RATE = Fix("none", "A lower learning rate won't help.")
_LEAVE_OUT_UNLABELLED = Fix(
    "change-data",
    "Leave out samples that have no label, as after truncation, or divide a summed loss by max(count, 1).",
)
_CHECK_LABELS = Fix(
    "inspect",
    "Check whether every label of that batch is ignored, which leaves a mean over nothing. Otherwise look for a term "
    "that has no gradient, such as 0 * log(0) of a target.",
)
_GO_BACK = Fix("change-launch", "Go back to an earlier checkpoint.")
_CHECK_EPS = Fix("inspect", "In 16-bit weights, an optimizer's eps can round to 0 and cause this.")
_HALF_RANGE = Fix("change-code", "float16 ends at 65504: scale the values down, or use bf16.")
_ALL_IGNORED = "A mean over no labels is NaN: check whether every label in the batch is the ignore_index."
# By a part of the name of a module's class, or of its last operator. A user can't look into these.
_KNOWN_CAUSES = {
    "ctc": "CTC is infinite where an input is too short for its target. Leave those out, or pass zero_infinity=True.",
    "crossentropy": _ALL_IGNORED,
    "nllloss": _ALL_IGNORED,
    "attention": "Attention is NaN where a mask hides every position, as in a sequence that is all padding.",
}


class FaultLocation(NamedTuple):
    """All that the search for a fault's origin has found."""

    inspection: BatchInspection | None = None
    not_replayed_because: str | None = None
    bad_weight: str | None = None  # one that was not finite before this update
    last_bad_gradient: str | None = None  # the module that holds it, as the real step left it
    bad_buffer: str | None = None
    saved_to: str | None = None
    has_checked_weights: bool = True


def update_finding(
    fault: Fault, ranks: int, consequence: Consequence, location: FaultLocation | None = None, earlier_skips: int = 0
) -> Finding:
    """Describe the `first_fault` of a step. There is no ``location`` if the guard has not searched."""
    known = location or FaultLocation()
    inspection = known.inspection
    if inspection:
        fault = fault._replace(rank=inspection.rank, batch_idx=inspection.batch_idx)
    sentences = [_what_was_seen(fault, ranks, known.bad_buffer)]
    evidence: dict[str, Any] = {"step": fault.step, "batch_idx": fault.batch_idx, "rank": fault.rank}
    if fault.collapsed_scale is not None:
        sentences.append(
            f"The loss scale has collapsed to {fault.collapsed_scale:.2g}, so this is no routine overflow."
        )
        evidence["loss_scale"] = fault.collapsed_scale
    if fault.optimizer is not None:
        evidence["optimizer"] = fault.optimizer
    if fault.has_finite_gradients:
        evidence["gradients_were_finite"] = True

    cause = _cause(fault, known)
    has_diverged = cause == "diverged"
    if cause is not None:
        evidence["cause"] = cause
    if has_diverged:
        rise = f": its loss had risen {_from_to(fault.loss_rise)}" if fault.loss_rise else ""
        sentences.append(f"The model has diverged{rise}.")
    samples = inspection.samples(has_diverged=has_diverged) if inspection else None
    if location:
        evidence |= _evidence(location, samples)
    is_harmless = fault.has_finite_gradients and cause in (None, "empty-mean")
    if is_harmless:
        sentences += _why_it_is_harmless(inspection)
    if location and cause != "empty-mean":
        sentences += _where_it_came_from(location)
    if not has_diverged:
        sentence, dataset_indices = _which_samples(fault, inspection, samples)
        sentences += filter(None, [sentence])
        if dataset_indices is not None:
            evidence["dataset_indices"] = dataset_indices[:_MAX_KEPT_INDICES]

    fixes = _fixes(fault, known, has_diverged)
    if is_harmless:
        fixes = [_NOT_THE_RATE, _LEAVE_OUT_UNLABELLED] if cause else [_NOT_THE_RATE, _CHECK_LABELS]
    sentences += filter(None, [what_became_of_it(consequence, earlier_skips)])
    if consequence == "raised" and not has_diverged:  # or the next update would be as bad
        text = 'To drop such updates and go on, use NaNGuard(action="skip").'
        fixes.append(Fix("set-argument", text, {"action": "skip"}))
    elif consequence == "applied" and not known.bad_weight and not is_harmless:
        if fault.corrupts_model:
            text = "The model is no longer finite: go back to a checkpoint from before this step."
            fixes.append(Fix("change-launch", text))
        text = 'The guard only warns. NaNGuard(action="raise") would locate this, and keep it from the weights.'
        fixes.append(
            TrainerFix(
                "set-argument",
                text,
                {"action": "raise"},
                otherwise="To find the operator, run that step under torch.autograd.detect_anomaly().",
            )
        )
    if known.saved_to:
        fixes.append(Fix("inspect", f"The batch is saved in {known.saved_to}, for lightning_gpu_tools.replay_batch."))
    ends_run = consequence in ("raised", "skipped too often")
    message = " ".join(sentences)
    return new_finding(f"non-finite-{fault.kind}", message, fixes, evidence, severity="error" if ends_run else None)


def what_became_of_it(consequence: Consequence, earlier_skips: int) -> str:
    """Return a sentence if the guard has stopped the update."""
    if consequence == "skipped too often":
        before = f", and neither were the {earlier_skips} before it" if earlier_skips else ""
        return f"The update was not applied{before} (max_consecutive_skips)."
    if consequence == "skipped":
        return "The update was skipped. Further skips count in nan_guard/skipped_steps."
    return "The update was not applied." if consequence == "raised" else ""


def state_finding(name: str, step: int, *, is_buffer: bool) -> Finding:
    """Describe a weight or a buffer that is found to be non-finite outside an update."""
    if is_buffer:
        kind = "buffer"
        fixes = [Fix("inspect", "Look at the hooks that write to it, and at the batches they read."), _GO_BACK]
    else:
        kind = "weight"
        text = (
            "The gradients were finite when they were checked, so look at the optimizer, and at hooks that write to "
            "weights or gradients."
        )
        fixes = [Fix("inspect", text), _CHECK_EPS, _GO_BACK]
    message = f"The {kind} {name!r} is not finite at step {step}, so the model is not saved."
    return new_finding(f"non-finite-{kind}", message, fixes, {"step": step, "tensor": name}, severity="error")


def note_on_error(bad_inputs: list[str], samples: list[int] | None, loss_rise: Sequence[float] | None) -> str | None:
    """Say what points to NaN in a step that has raised by itself, as ``torch.distributions`` does."""
    if loss_rise:
        return f"the step that failed followed a rise of the loss {_from_to(loss_rise)}."
    if not bad_inputs:
        return None
    rows = f", in {_rows(samples)}" if samples else ""
    return f"the step that failed had NaN or infinity in {listed(bad_inputs)}{rows}."


def _cause(fault: Fault, location: FaultLocation) -> str | None:
    """Return ``"diverged"``, ``"bad-data"`` or ``"empty-mean"``, if the evidence shows one."""
    inspection = location.inspection
    has_bad_data = inspection is not None and bool(inspection.bad_inputs or inspection.has_huge_input)
    if location.bad_weight:
        return "diverged"
    if fault.has_finite_gradients and not has_bad_data:
        return "empty-mean" if inspection and inspection.constant_labels else None
    if fault.follows_rise:  # a batch may hold NaN on purpose, so this comes first
        return "diverged"
    if inspection and inspection.has_huge_input:
        return "bad-data"
    if inspection and inspection.huge_output and not inspection.outliers:
        return "diverged"
    is_made_later = inspection and inspection.origin and inspection.origin.is_made_in_forward
    return "bad-data" if has_bad_data and not is_made_later else None


def _why_it_is_harmless(inspection: BatchInspection | None) -> list[str]:
    sentences = ["Its gradients were finite, so the weights are unharmed."]
    if inspection and inspection.constant_labels:
        path, value = inspection.constant_labels
        sentences.append(f"All of {path} is {value}: every label is ignored, so the loss is a mean over nothing.")
    return sentences


def _what_was_seen(fault: Fault, ranks: int, bad_buffer: str | None) -> str:
    details = [f"batch {fault.batch_idx}"]
    if ranks > 1 and fault.rank is not None:
        details.append(f"rank {fault.rank}")
    if fault.optimizer is not None:
        details.append(f"optimizer {fault.optimizer}")
    when = f"at step {fault.step} ({', '.join(details)})"
    if fault.kind == "loss":
        return f"The loss was {fault.loss} {when}."
    if fault.kind == "gradient":
        return f"The gradients were not finite {when}, although the loss was."
    if bad_buffer:
        return f"The buffer {bad_buffer!r} was not finite {when}."
    return f"A normalization layer's running statistics were not finite {when}."


def _evidence(location: FaultLocation, samples: list[int] | None) -> dict[str, Any]:
    inspection = location.inspection
    evidence: dict[str, Any] = {}
    if location.has_checked_weights:
        evidence["weights_were_finite"] = location.bad_weight is None
    if location.not_replayed_because is None:
        evidence["reproduced"] = bool(inspection and inspection.reproduced)
    if inspection and inspection.bad_inputs is not None:
        evidence |= {"input_was_bad": bool(inspection.bad_inputs), "bad_inputs": inspection.bad_inputs}
    if inspection and inspection.origin:
        evidence |= {"module": inspection.origin.module, "phase": inspection.origin.phase}
        if inspection.origin.phase == "backward":
            evidence["operator"] = inspection.origin.operator
    elif location.last_bad_gradient is not None:
        evidence |= {"module": location.last_bad_gradient, "phase": "backward"}
    evidence |= {"samples": samples, "saved_to": location.saved_to}
    return {key: value for key, value in evidence.items() if value is not None}


def _where_it_came_from(location: FaultLocation) -> list[str]:
    inspection = location.inspection
    sentences = []
    if location.bad_weight is not None:
        sentences.append(f"The weights were bad already: {location.bad_weight!r} is not finite.")
    if inspection:
        if inspection.bad_inputs:
            sentences.append(f"The input was already bad: {listed(inspection.bad_inputs)} held NaN or infinity.")
        elif inspection.bad_inputs is None:
            sentences.append("The step wrote over its batch, so whether the input was bad is unknown.")
        elif inspection.has_huge_input:
            sentences.append("The input was finite, but huge.")
        else:
            sentences.append("The input was finite.")
        if inspection.huge_output:
            module, magnitude, _ = inspection.huge_output
            sentences.append(f"The output of {_named(module)} reached {magnitude:.1e}.")
        if inspection.origin:
            return [*sentences, _describe_origin(inspection.origin, bool(inspection.bad_inputs))]
    if not location.has_checked_weights:  # a watcher's advice says how to learn more
        return sentences
    if location.not_replayed_because is not None:
        sentences.append(f"The batch was not replayed, because {location.not_replayed_because}.")
    elif inspection and inspection.reproduced:
        sentences.append("In a replay, every module's output and gradient was finite, so it arose in the loss.")
    else:
        sentences.append("A replay with the same random state stayed finite.")
    if location.last_bad_gradient is not None:
        sentences.append(f"The last module with a bad gradient is {_named(location.last_bad_gradient)}.")
    return sentences


def _describe_origin(origin: FaultOrigin, input_was_bad: bool) -> str:
    module = _named(origin.module)
    if origin.phase == "backward":
        operator = f" in {origin.operator}" if origin.operator else ""
        arose = f"Every module's output was finite. The first non-finite gradient arose{operator}"
        if origin.made_there:
            return f"{arose}, within {module}."
        return f"{arose} outside the modules, and reached {module} first."
    first = f"The first module with a non-finite output was {module}"
    if origin.module_type and origin.module:
        first += f" ({origin.module_type})"
    if origin.made_there:
        return f"{first}, whose own input was finite."
    if input_was_bad:
        return f"{first}."
    return f"{first}, whose own input was so already."


def _which_samples(
    fault: Fault, inspection: BatchInspection | None, rows: list[int] | None
) -> tuple[str, list[int] | None]:
    """Return a sentence, and the dataset indices of the rows at fault or else of their whole batch."""
    indices = inspection.dataset_indices if inspection else fault.dataset_indices
    sentence = ""
    if inspection and rows and len(rows) == inspection.batch_samples and len(rows) > 1:
        sentence = f"All {len(rows)} rows of the batch are affected. "
    elif inspection and rows:
        sentence = f"It came from {_rows(rows)} of the batch"
        if indices and len(indices) == inspection.batch_samples and max(rows) < len(indices):
            own = [indices[each] for each in rows]
            if inspection.rows_follow_indices:
                return f"{sentence} ({_dataset_indices(own)}).", own
            sentence += f" ({_dataset_indices(own)}, if collate_fn keeps the order)"
        sentence += ". "
    if indices:
        sentence += f"The batch had {_dataset_indices(indices)}."
    return sentence.rstrip(), indices


def _dataset_indices(indices: list[int]) -> str:
    return f"dataset index {indices[0]}" if len(indices) == 1 else f"dataset indices {listed(indices)}"


def _fixes(fault: Fault, location: FaultLocation, has_diverged: bool) -> list[Fix]:
    if location.bad_weight is not None:
        return [_GO_BACK, _CHECK_EPS]
    if has_diverged:
        return [Fix("set-argument", "Lower the learning rate, or add warm-up or gradient clipping.")]
    if location.bad_buffer and not location.bad_buffer.endswith("running_var"):
        return [
            Fix("inspect", "Look at what writes to that buffer, and at the batch."),
            Fix("change-code", "If its infinity is meant, register it with that value, or with persistent=False."),
        ]
    inspection = location.inspection
    if inspection is None:
        return [_where_to_look(fault, "Check that batch for bad values.")]
    if inspection.has_huge_input and not inspection.outliers:
        return [Fix("change-data", "Normalize the input, and look in it for a code that stands for a missing value.")]
    if inspection.outliers:
        text = "The other rows were normal. Look at these for an outlier, such as a value that was not normalized."
        return [Fix("change-data", text)]
    origin = inspection.origin
    if origin and origin.is_made_in_forward:
        look = f"Look in {_named(origin.module)} for an overflow, a 0/0, or a log or sqrt outside its domain."
        fixes = [Fix("inspect", _known_cause(origin, look))]
        if origin.dtype == "float16":
            fixes.append(_HALF_RANGE)
        return fixes
    if inspection.bad_inputs:
        return _fixes_for_bad_input(fault, inspection.has_half_input)
    if location.not_replayed_because is None and not inspection.reproduced:
        text = "Look at hooks that change gradients, at state that the step changes, and at nondeterministic kernels."
        return [Fix("inspect", text)]
    place = f"the forward of {origin.within!r}" if origin and origin.within else "training_step"
    look = f"Look in {place} for an overflow, a log of 0, or a mean over nothing, as when all is masked."
    if origin and origin.phase == "backward":
        look = _known_cause(origin, look)
    return [_where_to_look(fault, look)]


def _fixes_for_bad_input(fault: Fault, has_half_input: bool) -> list[Fix]:
    if fault.kind == "gradient":
        text = (
            "A NaN that torch.where or a product discards still reaches the gradient. Replace it before the "
            "computation, as with nan_to_num, or leave those samples out."
        )
        return [Fix("change-code", text)]
    leave_out = Fix("change-data", "Fix or leave out those samples.")
    if has_half_input:
        return [leave_out, _HALF_RANGE]
    return [leave_out, Fix("inspect", "Check their preprocessing for a log of 0 or a 0/0.")]


def _where_to_look(fault: Fault, for_a_loss: str) -> Fix:
    by_kind = {
        "loss": for_a_loss,
        "gradient": "Look for sqrt, log, a norm or a division at 0, also in a branch that torch.where discards.",
        "buffer": "A forward pass met bad or huge values that the loss did not show. Check that batch.",
    }
    return Fix("inspect", by_kind[fault.kind])


def _known_cause(origin: FaultOrigin, default: str) -> str:
    names = f"{origin.module_type} {origin.operator}".lower()
    return next((text for word, text in _KNOWN_CAUSES.items() if word in names), default)


def _named(module: str) -> str:
    return repr(module) if module else "the LightningModule itself"


def _from_to(loss_rise: Sequence[float]) -> str:
    return f"from {loss_rise[0]:.3g} to {loss_rise[1]:.3g}"


def _rows(samples: list[int]) -> str:
    return f"row {samples[0]}" if len(samples) == 1 else f"rows {listed(samples)}"


def listed(items: list[Any]) -> str:
    text = ", ".join(map(str, items[:_MAX_LISTED]))
    if len(items) > _MAX_LISTED:
        text += f" and {len(items) - _MAX_LISTED} more"
    return text
