"""The callbacks. Importing this makes their short names known to LightningCLI."""

from lightning_gpu_tools.callbacks.batch_size_finder import MemoryAwareBatchSizeFinder
from lightning_gpu_tools.callbacks.doctor import GPUDoctor
from lightning_gpu_tools.callbacks.nan_guard import NaNGuard
from lightning_gpu_tools.callbacks.oom_guard import OOMGuard
from lightning_gpu_tools.callbacks.participation_checker import GPUParticipationChecker
from lightning_gpu_tools.callbacks.throughput_meter import ThroughputMeter
from lightning_gpu_tools.callbacks.utilization_monitor import GPUUtilizationMonitor

__all__ = [
    "GPUDoctor",
    "GPUParticipationChecker",
    "GPUUtilizationMonitor",
    "MemoryAwareBatchSizeFinder",
    "NaNGuard",
    "OOMGuard",
    "ThroughputMeter",
]
