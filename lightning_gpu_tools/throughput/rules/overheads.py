"""What takes much of a fit and trains nothing: validation, checkpoints and hooks."""

from collections.abc import Sequence

from lightning_gpu_tools.core.codes import new_finding
from lightning_gpu_tools.core.finding import Finding, Fix, TrainerFix
from lightning_gpu_tools.core.phases import BETWEEN_EPOCHS, CHECKPOINTS, total_sec
from lightning_gpu_tools.core.units import counted, format_duration, rounded
from lightning_gpu_tools.throughput.rates import FitTimes, Tally

_MIN_FRACTION = 0.25
_MIN_HOOKS_FRACTION = 1 / 3
# Less than this is noise, and costs nobody anything. A wait for a core doesn't count towards it.
_MIN_SEC = 1.0
_MIN_VALIDATION_SEC = 0.25
_MIN_CHECKPOINTS = 3  # any short run ends with its best and its last
_MIN_HOOKS_SEC_PER_BATCH = 0.01  # Lightning's own loop and progress bar take a few milliseconds


def validation_heavy(times: FitTimes, batches_sec: float | None) -> Finding | None:
    """``batches_sec`` is the part of one validation that its batches explain."""
    runs = times.validations
    each_sec = times.validation_sec
    if each_sec is None or not times.timed.training_sec:
        return None
    training_sec = times.batch_sec * times.batches
    all_sec = each_sec * runs
    share = all_sec / (all_sec + training_sec)
    if share < _MIN_FRACTION or all_sec * times.cpu_share < _MIN_VALIDATION_SEC:
        return None
    every_batches = round(times.batches / runs)
    message = (
        f"Validation takes {share:.0%} of the time that it and training take: {format_duration(each_sec)} after every "
        f"{counted(every_batches, 'training batch', 'training batches')} ({format_duration(training_sec / runs)})."
    )
    if batches_sec is not None and batches_sec < each_sec / 2:
        speedup = (all_sec + training_sec) / (batches_sec * runs + training_sec)
        message += (
            f" Its batches take only {format_duration(batches_sec)} of that. Without the rest, the fit would be up to "
            f"{speedup:.1f}x faster."
        )
        start_once = "If the rest is the start of loader workers, pass persistent_workers=True."
        fixes = [
            Fix("add-workers", start_once, {"persistent_workers": True}),
            Fix("inspect", "Look at the hooks and metrics at the end of a validation."),
        ]
    else:
        factor, speedup = _cut_to_a_tenth(all_sec, training_sec)
        change = f"Validate on {factor} times less data (limit_val_batches)"
        if runs > 1:
            change += ", or that much less often (val_check_interval, check_val_every_n_epoch)"
        gain = f"and the fit would be up to {speedup:.1f}x faster."
        plainly = f"Validate on {factor} times less data, or that much less often, {gain}"
        fixes = [TrainerFix("set-argument", f"{change}, {gain}", otherwise=plainly)]
    evidence = {
        "validation_fraction": share,
        "validation_sec": each_sec,
        "every_batches": every_batches,
        "speedup": speedup,
    }
    return new_finding("validation-heavy", message, fixes, evidence)


def checkpoint_heavy(times: FitTimes) -> Finding | None:
    checkpoints = times.checkpoints
    all_sec = total_sec(times.seconds, CHECKPOINTS)
    fit_sec = _without_warm_up_sec(times)
    if checkpoints < _MIN_CHECKPOINTS or all_sec < max(_MIN_SEC / times.cpu_share, _MIN_FRACTION * fit_sec):
        return None
    share = all_sec / fit_sec
    each_sec = all_sec / checkpoints
    factor, speedup = _cut_to_a_tenth(all_sec, max(fit_sec - all_sec, 1e-3))
    message = (
        f"Saving checkpoints takes {share:.0%} of the fit: {checkpoints:,} so far, of {format_duration(each_sec)} each."
    )
    fixes = [
        Fix(
            "set-argument",
            f"Save {factor} times less often (every_n_train_steps, every_n_epochs or train_time_interval), "
            f"and the fit would be up to {speedup:.1f}x faster.",
        ),
        Fix("change-launch", "Or write to a faster disk, or through AsyncCheckpointIO."),
    ]
    evidence = {"checkpoint_fraction": share, "checkpoint_sec": each_sec, "speedup": speedup}
    return new_finding("checkpoint-heavy", message, fixes, evidence)


def _cut_to_a_tenth(overhead_sec: float, rest_sec: float) -> tuple[int, float]:
    """Return the factor that brings an overhead down to a tenth of the fit, and the speedup from that."""
    factor = round(9 * overhead_sec / rest_sec)
    return factor, (overhead_sec + rest_sec) / (overhead_sec / factor + rest_sec)


def _without_warm_up_sec(times: FitTimes) -> float:
    return sum(times.seconds) - times.parts_sec()["warm_up"]


def _usual_hooks_sec(rank: Tally) -> float:
    """Return the time for a batch. The step with the longest is taken to be like the others."""
    if rank.split_steps < 2 or not rank.other_sec:
        return 0.0
    usual_share = (1 - rank.longest_other_sec / rank.other_sec) * rank.split_steps / (rank.split_steps - 1)
    return usual_share * rank.shares()["other"] * rank.training_sec / rank.batches


def hooks_heavy(times: FitTimes, ranks: Sequence[Tally]) -> Finding | None:
    """``ranks`` has the timed steps of each rank, over the whole fit."""
    # The least of all ranks, since Lightning's loop also holds the wait for a slower one.
    batch_sec = min(map(_usual_hooks_sec, ranks))
    in_steps_sec = batch_sec * times.batches
    recurs = times.ended_epochs > 1
    between_epochs_sec = total_sec(times.seconds, BETWEEN_EPOCHS) if recurs else 0.0
    fit_sec = _without_warm_up_sec(times)
    hooks_sec = in_steps_sec + between_epochs_sec
    noise_sec = max(_MIN_SEC, _MIN_HOOKS_SEC_PER_BATCH * times.batches) / times.cpu_share
    if hooks_sec < max(noise_sec, _MIN_HOOKS_FRACTION * fit_sec):
        return None
    share = min(hooks_sec / fit_sec, 0.99)
    speedup = 1 / (1 - share)
    if in_steps_sec >= between_epochs_sec:
        where = f"with {rounded(1000 * batch_sec)} ms for each batch outside forward, backward and the optimizer"
        look = "Look at on_train_batch_end, on_after_batch_transfer and the logger (log_every_n_steps)."
    else:
        where = "most of it between epochs"
        look = "Look at on_train_epoch_end, at metrics that are computed there, and at loaders that are rebuilt."
    message = (
        f"Hooks, callbacks and logging take {share:.0%} of the fit, {where}. "
        f"Without them, the fit would be up to {speedup:.1f}x faster."
    )
    fixes = [
        TrainerFix(
            "inspect", look, otherwise="Look at what the loop does after the optimizer's step, and between epochs."
        ),
        TrainerFix("inspect", 'Trainer(profiler="simple") times each hook.', otherwise=""),
    ]
    return new_finding("hooks-heavy", message, fixes, {"hooks_fraction": share, "speedup": speedup})
