"""The memory of the device that a process trains on: a card's own, or on a CPU the resident memory."""

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import psutil
import torch

from lightning_gpu_tools.diagnosis.readings import Capacity
from lightning_gpu_tools.hardware import host_memory
from lightning_gpu_tools.hardware.accelerator import Accelerator
from lightning_gpu_tools.hardware.sampler import Sampler
from lightning_gpu_tools.sizes import GiB

# Taken for a context that the driver won't tell apart. An H200's measured 0.5 to 0.7 GiB.
ASSUMED_CONTEXT_BYTES = GiB

_OUT_OF_MEMORY_TEXTS = (
    "out of memory",
    "CUBLAS_STATUS_ALLOC_FAILED",
    "CUDNN_STATUS_ALLOC_FAILED",
    "DefaultCPUAllocator: can't allocate memory",
    "DefaultCPUAllocator: not enough memory",
    "NVML_SUCCESS == r INTERNAL ASSERT FAILED",  # on MIG and Jetson, torch fails while it words the error
)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(text in str(error) for text in _OUT_OF_MEMORY_TEXTS)


@dataclass
class Peak:
    """What a stretch of work took, without `overhead_bytes`. Filled in when the stretch ends."""

    peak_bytes: int = 0
    # The allocator gave back its cache to stay under the cap. Without a cap it would have gone over.
    squeezed: bool = False


class DeviceMemory(Protocol):
    # How far a long run may outgrow a few steps, as a share of what those steps added.
    drift: float

    def capacity(self) -> Capacity:
        """The whole device's, with every process on it."""

    def release(self) -> None:
        """Hand back all that is cached."""

    def held_bytes(self) -> int:
        """What this process has taken from the device, cache included."""

    def live_bytes(self) -> int:
        """What this process could not hand back now."""

    def overhead_bytes(self) -> int | None:
        """What this process holds besides `held_bytes`: its context. ``None`` if unknown."""

    def watch_peak(self, cap_bytes: int | None) -> AbstractContextManager[Peak]:
        """Measure what runs in the block. Where possible, allocations past ``cap_bytes`` fail."""


class CardMemory:
    """An accelerator's memory, as its caching allocator takes it."""

    drift = 0.03

    def __init__(self, accelerator: Accelerator, sampler: Sampler) -> None:
        self._accelerator, self._sampler = accelerator, sampler
        self._module, self._device = accelerator.module, accelerator.device

    def capacity(self) -> Capacity:
        free_bytes, total_bytes = self._module.mem_get_info(self._device)
        return Capacity(total_bytes, free_bytes)

    def release(self) -> None:
        gc.collect()
        self._module.empty_cache()

    def held_bytes(self) -> int:
        return self._statistic("reserved_bytes.all.current")

    def live_bytes(self) -> int:
        return self._statistic("allocated_bytes.all.current")

    def overhead_bytes(self) -> int | None:
        uuid = self._accelerator.uuid() or ""
        subscription = self._sampler.subscribe(interval_sec=60, uuids=[uuid])
        self._sampler.unsubscribe(subscription)
        gpu = subscription.take().gpus.get(uuid)
        tenants = (gpu.tenants or ()) if gpu else ()
        # In a container the driver may know this process by another id. Alone on the card, it is still us.
        own = [tenant for tenant in tenants if tenant.pid == os.getpid() or len(tenants) == 1]
        if not own or not own[0].used_bytes:
            return None
        total_bytes, free_bytes = self.capacity()
        others_bytes = sum(tenant.used_bytes or 0 for tenant in tenants if tenant is not own[0])
        unexplained_bytes = total_bytes - free_bytes - others_bytes - self.held_bytes()
        return max(0, min(unexplained_bytes, own[0].used_bytes))  # the driver doesn't list every process

    @contextmanager
    def watch_peak(self, cap_bytes: int | None) -> Iterator[Peak]:
        peak, retries = Peak(), self._statistic("num_alloc_retries")
        self._module.reset_peak_memory_stats(self._device)
        try:
            with self._capped(cap_bytes):
                yield peak
        finally:
            peak.peak_bytes = self._statistic("reserved_bytes.all.peak")
            peak.squeezed = self._statistic("num_alloc_retries") > retries
            self._module.reset_peak_memory_stats(self._device)

    @contextmanager
    def _capped(self, cap_bytes: int | None) -> Iterator[None]:
        can_cap = self._accelerator.has("get_per_process_memory_fraction", "set_per_process_memory_fraction")
        if cap_bytes is None or not can_cap:
            yield
            return
        users_cap = self._module.get_per_process_memory_fraction(self._device)
        cap = min(users_cap, max(cap_bytes, 1) / self.capacity().total_bytes)
        self._module.set_per_process_memory_fraction(float(cap), self._device)
        try:
            yield
        finally:
            self._module.set_per_process_memory_fraction(float(users_cap), self._device)

    def _statistic(self, name: str) -> int:
        return int(self._module.memory_stats(self._device).get(name, 0))


class ResidentMemory:
    """The CPU's memory: this process's resident pages. Nothing can cap them safely."""

    drift = 0.15  # malloc's heap fragments as steps go by

    def capacity(self) -> Capacity:
        return host_memory.ram_capacity()

    def release(self) -> None:
        gc.collect()
        host_memory.return_freed_memory()

    def held_bytes(self) -> int:
        return psutil.Process().memory_info().rss

    def live_bytes(self) -> int:
        host_memory.return_freed_memory()
        return self.held_bytes()

    def overhead_bytes(self) -> int:
        return 0

    @contextmanager
    def watch_peak(self, cap_bytes: int | None) -> Iterator[Peak]:
        peak, done, process = Peak(self.held_bytes()), threading.Event(), psutil.Process()
        earlier_record_bytes = _highest_ever_resident_bytes()

        def poll() -> None:
            while not done.wait(0.001):
                peak.peak_bytes = max(peak.peak_bytes, process.memory_info().rss)

        poller = threading.Thread(target=poll, name="lightning-gpu-tools-peak", daemon=True)
        poller.start()
        try:
            yield peak
        finally:
            done.set()
            poller.join()
            # Polling can miss a short peak. If that set a record for the process, the kernel has it exactly.
            record_bytes = _highest_ever_resident_bytes()
            peak.peak_bytes = max(peak.peak_bytes, record_bytes if record_bytes > earlier_record_bytes else 0)


def _highest_ever_resident_bytes() -> int:
    with suppress(OSError):
        for line in Path("/proc/self/status").read_text().splitlines():
            if line.startswith("VmHWM:"):
                return int(line.split()[1]) * 1024
    return 0


def memory_of(accelerator: Accelerator, sampler: Sampler) -> DeviceMemory | None:
    """``None`` for an accelerator that doesn't tell its free memory and its peaks, such as MPS."""
    if accelerator.is_cpu:
        return ResidentMemory()
    if accelerator.has("mem_get_info", "memory_stats", "reset_peak_memory_stats", "empty_cache"):
        return CardMemory(accelerator, sampler)
    return None
