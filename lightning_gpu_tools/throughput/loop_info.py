"""What the meter asks of a training loop, beyond its events."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from lightning_gpu_tools.core.fit_plan import CheckpointSchedule, FitPlan
from lightning_gpu_tools.devices.readings import LoaderSettings


@dataclass(frozen=True)
class LoopInfo:
    """The defaults suit a plain torch loop. What may change after the set-up is a function."""

    plan: Callable[[], FitPlan] = FitPlan  # without an end there is no forecast
    checkpoints: Callable[[], Sequence[CheckpointSchedule] | None] = tuple  # None if they can't be seen
    requeues_itself: bool = False  # as SLURM's time limit comes near
    stops_early: bool = False  # perhaps, by a metric
    loader_settings: Callable[[Any], LoaderSettings | None] = lambda batch: None
    precision: str | None = None  # "bf16", "fp16" or "fp64" if the loop sets one. Otherwise the FLOP count tells
    has_operator_profiler: bool = False  # which will start to record in the middle of an early batch
    has_costly_profiler: bool = False  # that one, or one of Python's calls
    is_manual: Callable[[], bool] = lambda: False  # a batch may step any optimizers, whatever global_step says
    # If the step of "training", "validation", "test" or "predict" does, the events don't hold its batches.
    fetches_own_batches: Callable[[str], bool] = lambda stage: False
    trains_this_epoch: Callable[[], bool] = lambda: True  # and doesn't only update statistics, such as BatchNorm's
    is_sanity_check: Callable[[], bool] = lambda: False  # the evaluation in progress is a trial, and is not logged
    has_buckets: Callable[[], bool] = lambda: False
    bucket_name: Callable[[int], str | None] = lambda batch_idx: None
