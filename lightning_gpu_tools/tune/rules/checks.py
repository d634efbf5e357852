"""Whether a faster trial still trains on the same data, to the same loss."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from lightning_gpu_tools.tune.messages import Result
from lightning_gpu_tools.tune.rules.trials import Trial
from lightning_gpu_tools.tune.settings import Effect, effect_of

_MAX_LOSS_CHANGE = 0.05


class Losses(NamedTuple):
    """Means over the same first batches, without the changes to rounding and with them."""

    before: float
    after: float
    batches: int


def reads_whole_stream_in_each_worker(result: Result) -> bool:
    loader = result.script.loader
    return bool(loader and loader.iterable and loader.workers > 1 and not result.asks_which_worker)


def objection(result: Result, baseline: Result, losses: Losses | None, *, is_compiled: bool) -> str | None:
    """Return why its speed is no gain, if it is not."""
    workers = [each.script.loader.workers if each.script.loader else 0 for each in (result, baseline)]
    if workers[0] > workers[1] and reads_whole_stream_in_each_worker(result):
        return "repeats data: the IterableDataset doesn't shard by get_worker_info()"
    if _repeats_batches(result) and not _repeats_batches(baseline):
        return "repeats batches"
    if all(map(math.isfinite, baseline.losses)) and not all(map(math.isfinite, result.losses)):
        return "makes the loss non-finite"
    # Compiled code draws other random numbers.
    if losses and not is_compiled and abs(losses.after - losses.before) > _MAX_LOSS_CHANGE * abs(losses.before):
        return f"changes the loss from {losses.before:.4g} to {losses.after:.4g}"
    return None


def have_same_batches(one: Result, other: Result) -> bool:
    return all(a == b for a, b in zip(one.batch_hashes, other.batch_hashes, strict=False))


def compared_losses(trial: Trial, others: Sequence[Trial]) -> Losses | None:
    """Set a trial that changes rounding beside one that doesn't, and that had the same batches."""
    result = trial.result
    if result is None or effect_of(trial.changes) is not Effect.ROUNDING:
        return None
    for other in reversed(others):
        if other.result and effect_of(other.changes) is Effect.SAME and have_same_batches(result, other.result):
            pairs = list(zip(other.result.losses, result.losses, strict=False))
            if pairs:
                return Losses(fmean(each for each, _ in pairs), fmean(each for _, each in pairs), len(pairs))
    return None


def _repeats_batches(result: Result) -> bool:
    return len(set(result.batch_hashes)) < len(result.batch_hashes)
