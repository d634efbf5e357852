"""Updates that a ``GradScaler`` drops without a word, beyond the few that are routine."""

from typing import NamedTuple

from lightning_gpu_tools.core.codes import new_finding
from lightning_gpu_tools.core.finding import Finding, Fix, TrainerFix

# A scaler drops a few updates to find its scale, and by default one in 2,000 to try a higher one.
_ROUTINE_DROPS = 4
_ROUTINE_SHARE = 0.05
# In a short fit, even the search for a scale can take most of the training.
_MIN_DROPS = 3
_MAX_SHARE_OF_A_FIT = 2 / 3
_MIN_UPDATES_WITHIN_A_FIT = 200


class Overflows(NamedTuple):
    """The updates that a scaler has dropped so far."""

    dropped: int = 0
    at_start: int = 0  # of them, those before the first that it applied
    loss_scale: float = 0.0  # at the latest


def updates_dropped(overflows: Overflows, updates: int, *, final: bool) -> Finding | None:
    dropped, at_start, loss_scale = overflows
    keeps_overflowing = dropped - at_start > _ROUTINE_DROPS + _ROUTINE_SHARE * updates
    took_much = dropped >= _MIN_DROPS and dropped > _MAX_SHARE_OF_A_FIT * updates
    if not (keeps_overflowing or took_much) or not (final or updates >= _MIN_UPDATES_WITHIN_A_FIT):
        return None
    message = (
        f"The GradScaler dropped {dropped:,} of {updates:,} updates, since their gradients overflowed. The model has "
        "learnt nothing from those batches, and the learning-rate schedule has moved on."
    )
    fixes: list[Fix] = [
        TrainerFix(
            "set-argument",
            'precision="bf16-mixed" needs no scaler.',
            {"precision": "bf16-mixed"},
            otherwise="Under autocast with bfloat16, no scaler is needed.",
        )
    ]
    if 2 * at_start > dropped:
        message += f" The first {at_start:,} went into lowering its scale."
        init_scale = loss_scale / 2
        text = f"Give the MixedPrecision plugin a GradScaler with init_scale={init_scale:g}."
        fixes.insert(
            0,
            TrainerFix(
                "set-argument",
                text,
                {"init_scale": init_scale},
                otherwise=f"Give the GradScaler init_scale={init_scale:g}.",
            ),
        )
    else:
        text = "Or look for what makes gradients so large: outliers in the data, or too high a learning rate."
        fixes.append(Fix("inspect", text))
    evidence = {"dropped": dropped, "updates": updates, "loss_scale": loss_scale}
    return new_finding("updates-dropped", message, fixes, evidence)
