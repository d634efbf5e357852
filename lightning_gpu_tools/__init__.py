"""Lightning callbacks that tell you what your GPU training run is really doing, and keep it alive."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lightning_gpu_tools.errors import (
    BatchDoesNotFitError,
    GPUToolsError,
    NoFreeGPUError,
    NonFiniteError,
    ParticipationError,
)
from lightning_gpu_tools.finding import Finding
from lightning_gpu_tools.notices import GPUToolsWarning

if TYPE_CHECKING:
    from lightning_gpu_tools.callbacks import (
        GPUParticipationChecker,
        GPUUtilizationMonitor,
        MemoryAwareBatchSizeFinder,
        NaNGuard,
        ThroughputMeter,
    )
    from lightning_gpu_tools.guarding.saved_replay import replay_batch

__all__ = [
    "BatchDoesNotFitError",
    "Finding",
    "GPUParticipationChecker",
    "GPUToolsError",
    "GPUToolsWarning",
    "GPUUtilizationMonitor",
    "MemoryAwareBatchSizeFinder",
    "NaNGuard",
    "NoFreeGPUError",
    "NonFiniteError",
    "ParticipationError",
    "ThroughputMeter",
    "replay_batch",
]


def __getattr__(name: str) -> Any:
    # The callbacks load on first use, so that findings and errors can be read without importing torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        home = "guarding.saved_replay" if name == "replay_batch" else "callbacks"
        return getattr(import_module(f"{__name__}.{home}"), name)
    except AttributeError as error:  # `from ... import` would report a missing name, and hide the cause
        raise ImportError(f"{name} could not be loaded: {error}") from error


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
