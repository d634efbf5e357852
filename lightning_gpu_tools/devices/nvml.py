"""The one gateway to NVML. Vendor errors end here, as missing readings.

A call can hang in the driver, so only the sampler's thread uses this module.
"""

import re
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from statistics import fmean
from typing import Any

import psutil
import pynvml

from lightning_gpu_tools.core.sizes import MiB
from lightning_gpu_tools.devices.readings import ClockLimit, GPUProcess, GPUReading
from lightning_gpu_tools.devices.visibility import bare_uuid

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
_ANY_FAILURE = _LACKING + _FAULTS

# Bits of the clock event reasons.
_IDLE = 0x1
_CLOCK_SETTING = 0x2 | 0x100
_POWER_CAP = 0x4
_HARDWARE_SLOWDOWN = 0x8 | 0x80  # 0x8 is set for heat too
_THERMAL = 0x20 | 0x40
_BOARD_LIMIT = 0x200
_RELIABILITY = 0x400

_COMPUTE_MODES = {
    pynvml.NVML_COMPUTEMODE_PROHIBITED: "prohibited",
    pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS: "exclusive",
}
# NVML has no query for whether a GPU's memory is the host's RAM.
_INTEGRATED_NAMES = re.compile(r"\b(GB10|Orin|Thor|Xavier|Tegra)\b")
# Utilization and power cover 1/6 s to 1 s, or an instant. Across a longer gap, the driver's own records are needed.
_LONG_GAP_SEC = 0.5
_GPM_METRICS = {"sm_active_pct": 2, "tensor_active_pct": 5}  # NVML's ids
_MIN_GPM_GAP_SEC = 0.1  # that NVML asks for between two samples


class NVML:
    """A reference to the library, held until `close`."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.problem: str | None = None  # why NVML can't be used
        self._clock = clock
        self._cards: dict[str, _GPUReader] = {}
        self._requested: dict[str, _GPUReader | None] = {}
        self._is_open = False
        try:
            pynvml.nvmlInit()
            self._is_open = True
            count = pynvml.nvmlDeviceGetCount()
        except _FAULTS as error:
            self.problem = str(error)
            return
        # Go by index, because a look-up by UUID can fail when any other card is lost.
        for index in range(count):
            with suppress(*_FAULTS):
                board = pynvml.nvmlDeviceGetHandleByIndex(index)
                uuid = bare_uuid(pynvml.nvmlDeviceGetUUID(board))
                self._cards[uuid] = _GPUReader(uuid, board, index)

    def read(self, uuids: Collection[str], *, all_gpus: bool) -> list[GPUReading]:
        """Read these GPUs in full. With ``all_gpus``, add the main readings of the machine's others."""
        readers = dict(self._cards) if all_gpus else {}
        for uuid in uuids:
            if uuid not in self._requested:
                self._requested[uuid] = self._find(uuid)
            reader = self._requested[uuid]
            if reader is not None:
                readers[uuid] = reader
        return [reader.read(self._clock(), in_full=uuid in uuids) for uuid, reader in readers.items()]

    def close(self) -> None:
        # The library counts references: a shutdown too many would take another tool's.
        if self._is_open:
            self._is_open = False
            for reader in filter(None, self._requested.values()):
                reader.counters.close()
            with suppress(*_FAULTS):
                pynvml.nvmlShutdown()

    def _find(self, uuid: str) -> "_GPUReader | None":
        """A MIG slice goes by its own UUID, by ``<card's UUID>/<instance>/<compute instance>``, or by its card's."""
        if uuid in self._cards:
            card = self._cards[uuid]
            slices = _mig_slices(card.board)
            return _GPUReader(uuid, card.board, card.index, slices[0]) if len(slices) == 1 else card
        for card in self._cards.values():
            for handle in _mig_slices(card.board):
                with suppress(*_ANY_FAILURE):
                    instance = pynvml.nvmlDeviceGetGpuInstanceId(handle)
                    path = f"{card.uuid}/{instance}/{pynvml.nvmlDeviceGetComputeInstanceId(handle)}"
                    if uuid in (path, bare_uuid(pynvml.nvmlDeviceGetUUID(handle))):
                        return _GPUReader(uuid, card.board, card.index, handle)
        return None


def _mig_slices(board: Any) -> list[Any]:
    slices = []
    with suppress(*_ANY_FAILURE):
        if pynvml.nvmlDeviceGetMigMode(board)[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
            for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(board)):
                with suppress(*_FAULTS):  # an empty slot, or another container's
                    slices.append(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(board, index))
    return slices


class _Counters:
    """The GPM counters of a GPU or a MIG slice. A card that lacks them, or fails once, is not asked again."""

    def __init__(self, board: Any, mig_instance: int | None) -> None:
        self._board = board
        self._mig_instance = mig_instance
        self._samples: list[Any] | None = None  # two buffers, the older first
        self._sampled_at_sec = 0.0

    def read(self, now_sec: float) -> dict[str, float]:
        """Return the figures since the last reading."""
        try:
            if self._samples is None:
                self._samples = []
                if pynvml.nvmlGpmQueryDeviceSupport(self._board).isSupportedDevice:
                    self._samples.extend(pynvml.nvmlGpmSampleAlloc() for _ in range(2))
                    self._sample(self._samples, now_sec)
            elif self._samples and now_sec - self._sampled_at_sec > _MIN_GPM_GAP_SEC:
                self._sample(self._samples, now_sec)
                return self._figures(*self._samples)
        except _ANY_FAILURE:
            self.close()
        return {}

    def close(self) -> None:
        while self._samples:
            with suppress(*_ANY_FAILURE):
                pynvml.nvmlGpmSampleFree(self._samples.pop())

    def _sample(self, samples: list[Any], now_sec: float) -> None:
        samples.reverse()
        self._sampled_at_sec = now_sec
        if self._mig_instance is None:
            pynvml.nvmlGpmSampleGet(self._board, samples[-1])
        else:
            pynvml.nvmlGpmMigSampleGet(self._board, self._mig_instance, samples[-1])

    def _figures(self, older: Any, newer: Any) -> dict[str, float]:
        request = pynvml.c_nvmlGpmMetricsGet_t(pynvml.NVML_GPM_METRICS_GET_VERSION, len(_GPM_METRICS), older, newer)
        metrics = dict(zip(_GPM_METRICS, request.metrics, strict=False))
        for name, metric in metrics.items():
            metric.metricId = _GPM_METRICS[name]
        pynvml.nvmlGpmMetricsGet(request)
        return {name: each.value for name, each in metrics.items() if not each.nvmlReturn and 0 <= each.value <= 100}


class _GPUReader:
    """Reads one GPU or MIG slice, and keeps what it takes to cover the time since the last reading."""

    def __init__(self, uuid: str, board: Any, index: int, mig_slice: Any = None) -> None:
        self.uuid = uuid
        self.board = board
        self.index = index
        self._fault: str | None = None
        self._name = self._query("nvmlDeviceGetName", board) or "unnamed"
        self._is_integrated = _INTEGRATED_NAMES.search(self._name) is not None
        self._is_split = mig_slice is None and bool(_mig_slices(board))
        self._memory_handle = board
        self._mig_instance = None
        if mig_slice is not None:
            self._memory_handle = mig_slice
            self._mig_instance = self._query("nvmlDeviceGetGpuInstanceId", mig_slice)
        self.counters = _Counters(board, self._mig_instance)
        self._max_sm_clock_mhz: int | None = None
        self._default_power_limit_w: float | None = None
        self._read_at_sec: float | None = None
        self._energy_mj: int | None = None
        self._counts_energy = False
        self._newest_stamp_us = 0

    def read(self, now_sec: float, *, in_full: bool) -> GPUReading:
        gap_sec = 0.0 if self._read_at_sec is None else now_sec - self._read_at_sec
        self._read_at_sec = now_sec
        self._fault = None
        figures = self._memory() | self._compute_mode()
        figures["processes"] = self._processes(with_utilization=in_full)
        figures["utilization_pct"] = self._utilization_pct(gap_sec if in_full else 0.0)
        if in_full:
            figures |= self._power(gap_sec) | self._clocks() | self.counters.read(now_sec)
            figures["temperature_c"] = self._temperature_c()
        figures |= {"fault": self._fault, "is_split": self._is_split, "mig_instance": self._mig_instance}
        gpu = GPUReading(self.index, self.uuid, self._name, **figures)
        if None in (gpu.power_capped_fraction, gpu.utilization_pct, gpu.sm_clock_mhz, gpu.max_sm_clock_mhz):
            return gpu
        return replace(gpu, low_clock_fraction=float(gpu.is_held_at_low_clock()))

    def _query(self, function: str, *args: Any) -> Any:
        """Return ``None`` if the call fails. The function goes by name, since an older binding may lack it."""
        try:
            return getattr(pynvml, function)(*args)
        except _LACKING:
            return None
        except _FAULTS as error:
            if self._fault is None:
                self._fault = str(error)
            return None

    def _watts(self, function: str) -> float | None:
        milliwatts = self._query(function, self.board)
        return None if milliwatts is None else milliwatts / 1000

    def _memory(self) -> dict[str, Any]:
        if self._is_integrated:  # NVML gives nothing, or counts the page cache as used
            ram = psutil.virtual_memory()
            used_mib = (ram.total - ram.available) / MiB
            return {"memory_used_mib": used_mib, "memory_total_mib": ram.total / MiB, "is_integrated": True}
        # Version 2 leaves out the driver's own reserve, as nvidia-smi does.
        memory = self._query("nvmlDeviceGetMemoryInfo", self._memory_handle, pynvml.nvmlMemory_v2)
        if memory is None:
            memory = self._query("nvmlDeviceGetMemoryInfo", self._memory_handle)
        if memory is None or not memory.total:  # a GPU that shares the host's RAM may report 0 of 0
            return {}
        return {
            "memory_used_mib": memory.used / MiB,
            "memory_total_mib": memory.total / MiB,
            "driver_reserve_mib": getattr(memory, "reserved", 0) / MiB,
        }

    def _compute_mode(self) -> dict[str, Any]:
        figures: dict[str, Any] = {}
        with suppress(*_ANY_FAILURE):
            figures["compute_mode"] = _COMPUTE_MODES.get(pynvml.nvmlDeviceGetComputeMode(self.board), "shared")
            if figures["compute_mode"] == "exclusive":
                displays = pynvml.nvmlDeviceGetGraphicsRunningProcesses(self._memory_handle)
                figures["graphics_memory_mib"] = sum(each.usedGpuMemory or 0 for each in displays) / MiB
        return figures

    def _processes(self, *, with_utilization: bool) -> tuple[GPUProcess, ...] | None:
        processes = self._query("nvmlDeviceGetComputeRunningProcesses", self._memory_handle)
        if processes is None:
            return None
        busy_pct = {}
        if with_utilization and len(processes) > 1:  # it takes over a millisecond, so only where the GPU is shared
            with suppress(*_ANY_FAILURE):
                last_second_us = int((time.time() - 1) * 1e6)
                shares = pynvml.nvmlDeviceGetProcessUtilization(self._memory_handle, last_second_us)
                busy_pct = {each.pid: each.smUtil for each in shares if each.smUtil <= 100}
        return tuple(GPUProcess(each.pid, each.usedGpuMemory, busy_pct.get(each.pid)) for each in processes)

    def _utilization_pct(self, gap_sec: float) -> float | None:
        rates = self._query("nvmlDeviceGetUtilizationRates", self.board)
        if rates is None:
            return None
        recorded = self._recorded_utilization(gap_sec) if gap_sec >= _LONG_GAP_SEC else []
        return fmean(recorded) if recorded else float(rates.gpu)

    def _recorded_utilization(self, gap_sec: float) -> list[int]:
        """Return the driver's samples since the last reading. It keeps about 12 s of them."""
        try:
            _, samples = pynvml.nvmlDeviceGetSamples(self.board, pynvml.NVML_GPU_UTILIZATION_SAMPLES, 0)
        except _ANY_FAILURE:
            return []
        # The stamps are on the driver's clock, so the gap is measured back from the newest.
        newest_us = max((each.timeStamp for each in samples), default=0)
        since_us = max(self._newest_stamp_us, newest_us - gap_sec * 1e6)
        self._newest_stamp_us = newest_us
        return [each.sampleValue.uiVal for each in samples if each.timeStamp > since_us]

    def _power(self, gap_sec: float) -> dict[str, Any]:
        power_w = self._watts("nvmlDeviceGetPowerUsage")
        energy_j = self._counted_energy_j()
        if energy_j is not None and gap_sec >= _LONG_GAP_SEC:
            power_w = energy_j / gap_sec
        elif energy_j is None and power_w is not None:
            energy_j = power_w * gap_sec
        if self._default_power_limit_w is None:
            self._default_power_limit_w = self._watts("nvmlDeviceGetPowerManagementDefaultLimit")
        return {
            "power_w": power_w,
            "energy_j": energy_j,
            "power_limit_w": self._watts("nvmlDeviceGetEnforcedPowerLimit"),
            "default_power_limit_w": self._default_power_limit_w,
        }

    def _counted_energy_j(self) -> float | None:
        """Return the energy since the last reading, once the card's counter has been seen to move."""
        before_mj = self._energy_mj
        self._energy_mj = self._query("nvmlDeviceGetTotalEnergyConsumption", self.board)
        if before_mj is None or self._energy_mj is None or self._energy_mj < before_mj:
            return None
        self._counts_energy |= self._energy_mj > before_mj
        return (self._energy_mj - before_mj) / 1000 if self._counts_energy else None

    def _temperature_c(self) -> Any:
        celsius = self._query("nvmlDeviceGetTemperatureV", self.board, pynvml.NVML_TEMPERATURE_GPU)
        if celsius is None:
            return self._query("nvmlDeviceGetTemperature", self.board, pynvml.NVML_TEMPERATURE_GPU)
        return celsius

    def _clocks(self) -> dict[str, Any]:
        if self._max_sm_clock_mhz is None:
            self._max_sm_clock_mhz = self._query("nvmlDeviceGetMaxClockInfo", self.board, pynvml.NVML_CLOCK_SM)
        figures: dict[str, Any] = {
            "sm_clock_mhz": self._query("nvmlDeviceGetClockInfo", self.board, pynvml.NVML_CLOCK_SM),
            "memory_clock_mhz": self._query("nvmlDeviceGetClockInfo", self.board, pynvml.NVML_CLOCK_MEM),
            "max_sm_clock_mhz": self._max_sm_clock_mhz,
        }
        reasons = self._query("nvmlDeviceGetCurrentClocksEventReasons", self.board)
        if reasons is None:
            reasons = self._query("nvmlDeviceGetCurrentClocksThrottleReasons", self.board)
        if reasons is not None:
            is_hot = bool(reasons & _THERMAL)
            figures["power_capped_fraction"] = float(bool(reasons & _POWER_CAP))
            figures["thermal_throttled_fraction"] = float(is_hot)
            figures["hardware_throttled_fraction"] = float(bool(reasons & _HARDWARE_SLOWDOWN) and not is_hot)
            figures["clock_limit"] = _clock_limit(reasons)
        return figures


def _clock_limit(reasons: int) -> ClockLimit | None:
    if reasons & (_IDLE | _POWER_CAP | _THERMAL | _HARDWARE_SLOWDOWN):
        return None
    if reasons & _CLOCK_SETTING:
        return "clock-setting"
    if reasons & _BOARD_LIMIT:
        return "board-limit"
    if reasons & _RELIABILITY:
        return "reliability"
    return "unknown"  # newer drivers no longer set the bit for a clock setting
