"""What the checker needs to know of a training loop beyond its events, and of how the job was started."""

import os
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from lightning_gpu_tools.devices.accelerator import torch_supports_gpus
from lightning_gpu_tools.participation.rules.reports import JobSettings


@dataclass(frozen=True)
class TrainingLoop:
    """The defaults describe a plain torch loop, alone or under DDP or FSDP2."""

    settings: JobSettings | None = None  # by default the job asked for the ranks that it has
    data_rank: int | None = None  # ranks that share it are meant to get the same batches; by default none do
    tensor_parallel_rank: int = 0
    ignored_parameters: Collection[str] = ()  # the names of those that may differ between ranks
    why_weights_differ: str | None = None  # if no two ranks need have equal weights
    why_batches_are_unseen: str | None = None  # if before_batch doesn't get them
    bucket_name: Callable[[int], str | None] = lambda batch_idx: None
    is_last_batch: Callable[[], bool] = lambda: False  # the one that has just finished, of its epoch
    first_compared_batch: int | None = None  # for a loop whose end is not known in time to compare the weights
    before_raising: Callable[[BaseException], object] = lambda error: None  # a stall is about to end this rank

    # The watchdog's thread uses these.
    progress: Callable[[], object] = lambda: None  # changes with each batch that has no events, such as a tuner's
    is_handling_error: Callable[[], bool] = lambda: False  # the loop has caught one, and is running its clean-up
    launched_ranks: Sequence[Any] = ()  # the processes that this one has started as other ranks, each with a kill()


def with_environment(settings: JobSettings) -> JobSettings:
    """Add what this process shows of how it was started."""
    launcher = ""
    launched = ""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        launcher = "torchrun"
        launched = os.environ.get("WORLD_SIZE", "")
    # In a job of either name, the script starts its ranks itself.
    elif "SLURM_NTASKS" in os.environ and os.environ.get("SLURM_JOB_NAME") not in ("bash", "interactive"):
        launcher = "srun"
        launched = os.environ.get("SLURM_STEP_NUM_TASKS", "")
    return settings._replace(
        launcher=launcher,
        launched=int(launched) if launched.isdecimal() else None,
        in_notebook="ipykernel" in sys.modules and hasattr(sys, "ps1"),
        visible_setting=os.environ.get("CUDA_VISIBLE_DEVICES"),
        torch_supports_gpus=torch_supports_gpus(),
    )
