"""Plain readings of the hardware, and the arithmetic on them. A reading that could not be had is ``None``, never 0."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from lightning_gpu_tools.core.sizes import GiB, MiB

ClockLimit = Literal["clock-setting", "board-limit", "reliability", "unknown"]

# The fields of GPUReading that are logged, under these names.
THROTTLE_FIGURES = (
    "power_capped_fraction",
    "thermal_throttled_fraction",
    "hardware_throttled_fraction",
    "low_clock_fraction",
)
COUNTER_FIGURES = ("sm_active_pct", "tensor_active_pct")  # which most cards lack
GPU_FIGURES = (
    "utilization_pct",
    *COUNTER_FIGURES,
    "memory_used_mib",
    "power_w",
    "temperature_c",
    "sm_clock_mhz",
    "memory_clock_mhz",
    *THROTTLE_FIGURES,
)
_MEAN_FIGURES = tuple(name for name in GPU_FIGURES if name != "memory_used_mib")

BUSY_PCT = 50
_FULLY_BUSY_PCT = 90  # below this, a driver may lower the clock of its own accord
_LOW_CLOCK_SHARE = 0.7
_NEAR_POWER_LIMIT_SHARE = 0.9  # there, the power cap's bit comes and goes while the clock stays low

# What a process holds outside torch's allocator: a context of about 0.5 GiB, and NCCL's buffers of 1 to 2 GiB.
MAX_OVERHEAD_BYTES = 3 * GiB

# Where no loader worker runs to be measured: a forked interpreter that has touched some of its parent's pages.
ASSUMED_WORKER_BYTES = 256 * MiB

_RAM_RESERVE_SHARE = 0.1
_MAX_RAM_RESERVE_BYTES = 16 * GiB
SHARED_RESERVE_SHARE = 0.2  # /dev/shm fills in bursts, a batch for each worker at a time


class Capacity(NamedTuple):
    total_bytes: int
    free_bytes: int

    @property
    def used_bytes(self) -> int:
        return self.total_bytes - self.free_bytes


def spare_ram_bytes(ram: Capacity) -> int:
    """Return what can still be used before RAM counts as short."""
    reserve_bytes = min(_RAM_RESERVE_SHARE * ram.total_bytes, _MAX_RAM_RESERVE_BYTES)
    return max(0, ram.free_bytes - round(reserve_bytes))


def spare_shared_bytes(shared: Capacity) -> int:
    """Return what can still be used before ``/dev/shm`` counts as short."""
    return max(0, shared.free_bytes - round(SHARED_RESERVE_SHARE * shared.total_bytes))


class HostReading(NamedTuple):
    """``ram`` is measured against the job's real limit. ``job_bytes`` is this job's part of what is used."""

    job_bytes: int
    ram: Capacity
    shared_memory: Capacity | None

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> "HostReading":
        job_bytes, ram, shared = fields
        return cls(job_bytes, Capacity(*ram), None if shared is None else Capacity(*shared))


def fullest(one: HostReading, other: HostReading) -> HostReading:
    """Return the higher use of each kind of memory."""
    shared = [each.shared_memory for each in (one, other) if each.shared_memory]
    return HostReading(
        max(one.job_bytes, other.job_bytes),
        min(one.ram, other.ram, key=lambda ram: ram.free_bytes),
        min(shared, key=lambda each: each.free_bytes, default=None),
    )


class LoaderSettings(NamedTuple):
    """Describes a rank's training loader. Of several, it is the one with the fewest workers, with their joint batch."""

    workers: int
    prefetch_factor: int
    persistent_workers: bool
    pin_memory: bool
    batch_bytes: int
    iterable: bool = False

    @property
    def queued_bytes(self) -> int:
        """What its full queues hold, with the batch that is in use."""
        return (self.workers * self.prefetch_factor + 1) * self.batch_bytes


class AllocatorUse(NamedTuple):
    """What one process keeps on one GPU, by torch's allocator."""

    uuid: str
    torch_index: int
    tensor_bytes: int
    allocations: int | None
    reserved_bytes: int = 0
    has_context: bool | None = None


class RankOnGPU(NamedTuple):
    """The most that one of this job's processes has held on a GPU, by torch's allocator."""

    pid: int
    allocated_bytes: int
    reserved_bytes: int


class GPUProcess(NamedTuple):
    """A compute process that the driver lists on a GPU. In a container, ``pid`` may be the host's."""

    pid: int
    used_bytes: int | None
    utilization_pct: float | None = None


@dataclass(frozen=True)
class GPUReading:
    """What NVML says of one GPU, since the sample before or over a window of samples.

    A MIG slice has its card's index, its own memory and processes, and the rest from the whole card.
    """

    index: int  # the one that nvidia-smi shows
    uuid: str
    name: str
    utilization_pct: float | None = None
    memory_used_mib: float | None = None
    power_w: float | None = None
    temperature_c: float | None = None
    sm_clock_mhz: float | None = None
    memory_clock_mhz: float | None = None
    power_capped_fraction: float | None = None
    thermal_throttled_fraction: float | None = None
    hardware_throttled_fraction: float | None = None
    low_clock_fraction: float | None = None
    energy_j: float | None = None
    memory_total_mib: float | None = None
    max_sm_clock_mhz: float | None = None
    power_limit_w: float | None = None
    default_power_limit_w: float | None = None
    processes: tuple[GPUProcess, ...] | None = None
    mig_instance: int | None = None
    fault: str | None = None  # the first error with which the driver answered
    driver_reserve_mib: float | None = None  # part of the total, and neither used nor free
    is_split: bool = False  # a whole card in MIG mode
    is_integrated: bool = False  # its memory is the host's RAM, and the memory figures are the host's
    compute_mode: Literal["shared", "exclusive", "prohibited"] = "shared"
    graphics_memory_mib: float = 0.0  # read only in exclusive-process mode, where a display is no obstacle
    clock_limit: ClockLimit | None = None  # what sets the clock, unless idleness, heat, power or the hardware does
    # From the GPM counters, which cards have from Hopper on.
    sm_active_pct: float | None = None
    tensor_active_pct: float | None = None

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "GPUReading":
        if fields["processes"] is not None:
            fields = {**fields, "processes": tuple(GPUProcess(*each) for each in fields["processes"])}
        return cls(**fields)

    def bytes_by_pid(self) -> dict[int, int]:
        """Return the memory of each process whose size the driver tells."""
        return {each.pid: each.used_bytes for each in self.processes or () if each.used_bytes}

    def own_pids(self, ranks: Sequence[RankOnGPU], *, sizes_are_current: bool) -> set[int] | None:
        """Return the ids by which the driver knows these ranks, or ``None`` if that can't be told."""
        sizes = self.bytes_by_pid()
        if all(rank.pid in sizes for rank in ranks):
            return {rank.pid for rank in ranks}
        if not sizes_are_current and len(sizes) != len(ranks):
            return None
        # In a container the driver may use the host's ids. Each rank is then the process that is just large enough.
        found: set[int] = set()
        for reserved_bytes in sorted((rank.reserved_bytes for rank in ranks), reverse=True):
            fitting = [pid for pid in sizes.keys() - found if 0 <= sizes[pid] - reserved_bytes <= MAX_OVERHEAD_BYTES]
            if not fitting:
                return None
            found.add(min(fitting, key=sizes.__getitem__))
        return found

    def has_low_clock(self) -> bool:
        if not self.sm_clock_mhz or not self.max_sm_clock_mhz:
            return False
        return self.sm_clock_mhz < _LOW_CLOCK_SHARE * self.max_sm_clock_mhz

    def is_held_at_low_clock(self) -> bool:
        """Return whether this one sample shows it busy at a low clock, for a reason that `clock_limit` covers."""
        if self.clock_limit is None or self.utilization_pct is None or not self.has_low_clock():
            return False
        if self.clock_limit != "unknown":
            return self.utilization_pct >= BUSY_PCT
        if self.power_w and self.power_limit_w and self.power_w >= _NEAR_POWER_LIMIT_SHARE * self.power_limit_w:
            return False
        return self.utilization_pct >= _FULLY_BUSY_PCT


class GPUSum:
    """Sums up the readings of one GPU, in constant memory.

    Memory is that of the fullest moment, with the processes of that moment. Energy is the sum. The other logged
    figures are means over time, and all else is the latest.
    """

    def __init__(self, first: GPUReading) -> None:
        self._latest = first
        self._fullest = first
        self._clock_limit = first.clock_limit
        self._means: dict[str, Any] = {}
        self._covered_sec = dict.fromkeys(_MEAN_FIGURES, 0.0)
        self.energy_j: float | None = None

    def add(self, gpu: GPUReading, seconds: float, energy_share: float = 1.0) -> None:
        """Add a reading that covers ``seconds``, which must be above 0."""
        self._latest = gpu
        if (gpu.memory_used_mib or 0) >= (self._fullest.memory_used_mib or 0):
            self._fullest = gpu
        if gpu.low_clock_fraction:
            self._clock_limit = gpu.clock_limit
        if gpu.energy_j is not None:
            self.energy_j = (self.energy_j or 0.0) + gpu.energy_j * energy_share
        for name in _MEAN_FIGURES:
            value = getattr(gpu, name)
            if value is not None:
                self._covered_sec[name] += seconds
                mean = self._means.get(name, value)
                self._means[name] = mean + (value - mean) * seconds / self._covered_sec[name]

    def total(self) -> GPUReading:
        return replace(
            self._latest,
            memory_used_mib=self._fullest.memory_used_mib,
            memory_total_mib=self._fullest.memory_total_mib,
            driver_reserve_mib=self._fullest.driver_reserve_mib,
            processes=self._fullest.processes,
            energy_j=self.energy_j,
            clock_limit=self._clock_limit,
            **self._means,
        )


def gpu_label(node: int, index: int) -> str:
    """Return a GPU's name in metric keys and messages: ``1`` on the first node, ``node2.1`` on further ones."""
    return f"node{node}.{index}" if node else str(index)
