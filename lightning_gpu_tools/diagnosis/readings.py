"""Plain readings of the hardware. A reading that could not be had is ``None``, never 0."""

from dataclasses import dataclass
from typing import NamedTuple


class Holding(NamedTuple):
    """What one process keeps on one GPU, by torch's allocator."""

    uuid: str
    torch_index: int
    tensor_bytes: int
    allocations: int | None


class Tenant(NamedTuple):
    """A compute process on a GPU, by the driver. In a container, ``pid`` may be the host's."""

    pid: int
    used_bytes: int | None


@dataclass(frozen=True)
class GPUReading:
    """One GPU by NVML, at an instant or summed up over a window. ``index`` is nvidia-smi's."""

    index: int
    uuid: str
    name: str
    utilization_pct: float | None = None
    memory_used_mib: float | None = None
    power_w: float | None = None
    temperature_c: float | None = None
    tenants: tuple[Tenant, ...] | None = None
    fault: str | None = None


# The fields of GPUReading that are logged, under these names.
GPU_FIGURES = ("utilization_pct", "memory_used_mib", "power_w", "temperature_c")


def gpu_label(node: int, index: int) -> str:
    """How a GPU is called in metric keys and messages: ``1`` on the first node, ``node2.1`` on further ones."""
    return f"node{node}.{index}" if node else str(index)
