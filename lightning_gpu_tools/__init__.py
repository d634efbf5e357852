"""Lightning callbacks that tell you what your GPU training run is really doing, and keep it alive."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_gpu_tools.buckets.sampler import BucketBatchSampler
    from lightning_gpu_tools.callbacks import (
        GPUDoctor,
        GPUParticipationChecker,
        GPUUtilizationMonitor,
        MemoryAwareBatchSizeFinder,
        NaNGuard,
        OOMGuard,
        ThroughputMeter,
    )
    from lightning_gpu_tools.claim.claim import claim_gpus
    from lightning_gpu_tools.core.errors import (
        BatchDoesNotFitError,
        GPUToolsError,
        NoFreeGPUError,
        NonFiniteError,
        ParticipationError,
    )
    from lightning_gpu_tools.core.finding import Finding
    from lightning_gpu_tools.core.notices import GPUToolsWarning
    from lightning_gpu_tools.doctor.watch import watch
    from lightning_gpu_tools.nan_guard.lightning.replay import replay_batch
    from lightning_gpu_tools.oom_guard.oom_log import explain_oom

__all__ = [
    "BatchDoesNotFitError",
    "BucketBatchSampler",
    "Finding",
    "GPUDoctor",
    "GPUParticipationChecker",
    "GPUToolsError",
    "GPUToolsWarning",
    "GPUUtilizationMonitor",
    "MemoryAwareBatchSizeFinder",
    "NaNGuard",
    "NoFreeGPUError",
    "NonFiniteError",
    "OOMGuard",
    "ParticipationError",
    "ThroughputMeter",
    "claim_gpus",
    "explain_oom",
    "replay_batch",
    "watch",
]
_HOMES = {
    **{name: "core.errors" for name in __all__ if name.endswith("Error")},
    "Finding": "core.finding",
    "GPUToolsWarning": "core.notices",
    "explain_oom": "oom_guard.oom_log",
    "BucketBatchSampler": "buckets.sampler",
    "claim_gpus": "claim.claim",
    "watch": "doctor.watch",
    "replay_batch": "nan_guard.lightning.replay",
}


def __getattr__(name: str) -> Any:
    # All loads on first use: Lightning imports this for every Trainer, and findings and errors need no torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        module = import_module(f"{__name__}.{_HOMES.get(name, 'callbacks')}")
        if name not in _HOMES:  # LightningCLI checks the class before it makes one
            import_module(f"{__name__}.integrations.lightning.callback").add_missing_bases()
        return getattr(module, name)
    except AttributeError as error:  # `from ... import` would report a missing name, and hide the cause
        raise ImportError(f"{name} could not be loaded: {error}") from error


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
