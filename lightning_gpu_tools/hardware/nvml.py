"""The one gateway to NVML. Vendor errors end here, as missing readings.

A call can hang in the driver, so only the sampler's thread uses this module.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

import pynvml

from lightning_gpu_tools.diagnosis.readings import GPUReading, Tenant
from lightning_gpu_tools.hardware.accelerator import bare_uuid
from lightning_gpu_tools.sizes import MiB

_T = TypeVar("_T")

# Newer bindings raise this, which is no NVMLError, for some functions that the driver lacks.
_Mismatch = getattr(pynvml, "NVMLLibraryMismatchError", pynvml.NVMLError_FunctionNotFound)
# These say that a card, driver or binding lacks a reading. Any other error is a fault.
_LACKING = (
    pynvml.NVMLError_NotSupported,
    pynvml.NVMLError_NoPermission,
    pynvml.NVMLError_FunctionNotFound,
    pynvml.NVMLError_ArgumentVersionMismatch,
    _Mismatch,
    AttributeError,
)
_FAULTS = (pynvml.NVMLError, _Mismatch, UnicodeDecodeError)


class _Card(NamedTuple):
    number: int
    handle: Any
    uuid: str
    name: str


class NVML:
    """A reference to the library, held until `close`.

    Attributes:
        problem: Why NVML can't be used, or ``None``.
    """

    def __init__(self) -> None:
        self.problem: str | None = None
        self._cards: list[_Card] = []
        self._initialised = False
        try:
            pynvml.nvmlInit()
            self._initialised = True
            count = pynvml.nvmlDeviceGetCount()
        except _FAULTS as error:
            self.problem = str(error)
            return
        # By index, because a look-up by UUID can fail when any other card is lost.
        for index in range(count):
            with suppress(*_FAULTS):
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                uuid, name = pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle)
                self._cards.append(_Card(index, handle, bare_uuid(uuid), name))

    def read(self) -> list[GPUReading]:
        """Every GPU of the machine, now."""
        return [_read_card(card) for card in self._cards]

    def close(self) -> None:
        # The library counts references: a shutdown too many would take another tool's.
        if self._initialised:
            self._initialised = False
            with suppress(*_FAULTS):
                pynvml.nvmlShutdown()


def _read_card(card: _Card) -> GPUReading:
    faults: list[str] = []

    def first_of(*queries: Callable[[Any], _T]) -> _T | None:
        for query in queries:
            try:
                return query(card.handle)
            except _LACKING:
                continue
            except _FAULTS as error:
                faults.append(str(error))
        return None

    return GPUReading(
        card.number,
        card.uuid,
        card.name,
        utilization_pct=first_of(lambda gpu: pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu),
        # Version 2 leaves out the driver's own reserve, as nvidia-smi does.
        memory_used_mib=first_of(partial(_used_mib, version=pynvml.nvmlMemory_v2), _used_mib),
        power_w=first_of(lambda gpu: pynvml.nvmlDeviceGetPowerUsage(gpu) / 1000),
        temperature_c=first_of(
            lambda gpu: pynvml.nvmlDeviceGetTemperatureV(gpu, pynvml.NVML_TEMPERATURE_GPU),
            lambda gpu: pynvml.nvmlDeviceGetTemperature(gpu, pynvml.NVML_TEMPERATURE_GPU),
        ),
        tenants=first_of(_tenants),
        fault=faults[0] if faults else None,
    )


def _used_mib(gpu: Any, version: int | None = None) -> float | None:
    memory = pynvml.nvmlDeviceGetMemoryInfo(gpu, version)
    return memory.used / MiB if memory.total else None  # a GPU that shares the host's RAM may report 0 of 0


def _tenants(gpu: Any) -> tuple[Tenant, ...]:
    return tuple(Tenant(each.pid, each.usedGpuMemory) for each in pynvml.nvmlDeviceGetComputeRunningProcesses(gpu))
