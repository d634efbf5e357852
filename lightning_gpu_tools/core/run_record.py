"""All that is known of one run. These classes are the run record's format, so a field is never renamed or removed."""

from dataclasses import dataclass, field
from typing import Literal

from lightning_gpu_tools.core.finding import Finding

Status = Literal["running", "finished", "failed", "interrupted", "exited", "terminated", "killed"]
Setting = bool | int | float | str

FAST_ENOUGH = 0.95  # of the best throughput
KERNEL_LIMIT = "kernel limit"
MAX_GPUS_LOGGED_APART = 16  # beyond this, a chart for each GPU is more than anybody reads


@dataclass(frozen=True)
class Speed:
    """The speed over all timed steps, under the names of the ``throughput/`` metrics."""

    step_time_ms: float
    samples_per_sec: float | None = None
    tokens_per_sec: float | None = None
    padded_tokens_per_sec: float | None = None
    padding_fraction: float | None = None
    global_batch_size: float | None = None
    global_batch_size_min: float | None = None
    global_batch_size_max: float | None = None
    data_wait_fraction: float | None = None
    tflops_per_device: float | None = None
    mfu: float | None = None
    peak_tflops: float | None = None
    precision: str | None = None  # of the arithmetic, as the table of peaks names it


@dataclass(frozen=True)
class BucketSpeed:
    """The speed on the batches of one bucket."""

    name: str
    batches: int
    step_time_ms: float
    batch_size: float | None = None
    samples_per_sec: float | None = None


@dataclass(frozen=True)
class GPUUse:
    """One GPU's mean utilization and highest memory use. ``label`` is as in the metric keys."""

    label: str
    name: str = ""
    in_job: bool = True
    utilization_pct: float | None = None
    memory_used_mib: float | None = None
    memory_total_mib: float | None = None
    sm_active_pct: float | None = None


@dataclass(frozen=True)
class HostUse:
    """The memory of one node at its fullest."""

    node: int
    memory_used_mib: float
    memory_free_mib: float
    memory_limit_mib: float
    shared_memory_used_mib: float | None = None
    shared_memory_limit_mib: float | None = None


@dataclass(frozen=True)
class RankTime:
    """The time that one rank spends on each part of a batch, with its wait for other ranks."""

    rank: int
    parts_ms: dict[str, float]


@dataclass(frozen=True)
class Trial:
    """One batch size that was run. The figures are ``None`` if it ran out of memory, or a kernel refused it.

    Attributes:
        peak_bytes: The device memory of one process at its highest, with the largest batch; the fullest rank's.
        samples_per_sec: Over all ranks, with an ordinary batch, and no more than the loader can deliver.
        fits: Whether it stayed under every ceiling, with the margin.
        epoch_sec: An epoch's batches at that rate. ``None`` if the loader has no length.
        over: Which memory was too full, with the margin: ``"GPU memory"``, ``"RAM"`` or ``"/dev/shm"``. Or
            ``"kernel limit"``.
        waits_for_data: The loader, and not the step, sets that rate.
        bucket: Its name, where batches come from buckets.
    """

    batch_size: int
    peak_bytes: int | None
    samples_per_sec: float | None
    fits: bool
    epoch_sec: float | None = None
    waits_for_data: bool = False
    over: str | None = None
    bucket: str | None = None

    @property
    def kernel_limit(self) -> bool:
        """Whether it was too large for a kernel."""
        return self.over == KERNEL_LIMIT


@dataclass(frozen=True)
class Sizing:
    """The finder's result. Its ceiling is a share of the card, or a size for the process."""

    batch_size: int
    limited_by: str
    trials: list[Trial] = field(default_factory=list)
    ceiling_share: float | None = None
    ceiling_mib: float | None = None


@dataclass(frozen=True)
class DatedFinding:
    """A finding, with the time into the fit at which it was made."""

    elapsed_sec: float
    finding: Finding


@dataclass(frozen=True)
class Failure:
    """The first error of the job. Its text is not kept, since it may quote data."""

    status: Status
    error: str
    rank: int | None = None
    place: str | None = None
    findings: list[Finding] = field(default_factory=list)
    lost_a_rank: bool = False  # the error only says that another rank has gone
    step: int | None = None


@dataclass(frozen=True)
class Process:
    """Rank 0's process, by which a reader tells a running fit from a killed one. ``machine`` is a checksum."""

    machine: int
    pid: int
    started_at_sec: float


@dataclass(frozen=True)
class Run:
    """The record of one run. Times that end in ``_at_sec`` are since 1970.

    Attributes:
        stage: The Trainer's method. Outside a fit, each batch counts as a step.
        series: Columns of equal length: ``elapsed_sec``, ``step``, and metrics by their keys.
        setup_sec: The part of ``elapsed_sec`` before training began, with any search and sanity check.
        time_sec: The rest, on rank 0, by what it was spent on.
        planned_sec: What the whole fit takes, or would have.
        unwatched: The callbacks that failed.
        watched_one_rank: The job had other ranks, and not all of them had a doctor.
        resumes: The folder of the fit that this one resumes, relative to this one's.
    """

    name: str
    status: Status = "running"
    started_at_sec: float = 0.0
    updated_at_sec: float = 0.0
    elapsed_sec: float = 0.0
    setup_sec: float = 0.0
    first_step: int = 0
    last_step: int = 0
    settings: dict[str, Setting] = field(default_factory=dict)
    speed: Speed | None = None
    buckets: list[BucketSpeed] = field(default_factory=list)
    time_sec: dict[str, float] = field(default_factory=dict)
    planned_sec: float | None = None
    gpus: list[GPUUse] = field(default_factory=list)
    hosts: list[HostUse] = field(default_factory=list)
    torch_reserved_mib: float | None = None
    ranks: list[RankTime] = field(default_factory=list)
    sizing: Sizing | None = None
    counts: dict[str, float] = field(default_factory=dict)
    findings: list[DatedFinding] = field(default_factory=list)
    series: dict[str, list[float | None]] = field(default_factory=dict)
    unwatched: list[str] = field(default_factory=list)
    watched_one_rank: bool = False
    resumes: str | None = None
    process: Process | None = None
    failure: Failure | None = None
    stage: str = "fit"

    @property
    def steps(self) -> int:
        return max(0, self.last_step - self.first_step)

    @property
    def steady_sec(self) -> float:
        """The time of the fit after its warm-up."""
        return sum(seconds for name, seconds in self.time_sec.items() if name != "warm_up")

    @property
    def paused_sec(self) -> float:
        """The part of `steady_sec` that went into validation and checkpoints."""
        return self.time_sec.get("validation", 0) + self.time_sec.get("checkpoints", 0)

    @property
    def training_share(self) -> float:
        """The share of `steady_sec` that went into training."""
        return 1 - self.paused_sec / self.steady_sec if self.steady_sec else 1.0

    @property
    def on_cpu(self) -> bool:
        return self.settings.get("accelerator") == "cpu"

    @property
    def world_size(self) -> int:
        return self.count("ranks") or 1

    def count(self, setting: str) -> int | None:
        """Return a setting if it is a whole number above 0."""
        value = self.settings.get(setting)
        return value if type(value) is int and value > 0 else None

    @property
    def batch_size(self) -> float | None:
        """The batch size on one device: the loader's, or else the mean."""
        if self.count("batch_size"):
            return self.count("batch_size")
        if self.speed is None or not self.speed.global_batch_size:
            return None
        accumulation = self.count("accumulate_grad_batches") or 1
        return self.speed.global_batch_size / (self.world_size * accumulation)

    @property
    def peak_memory_mib(self) -> float | None:
        """The highest memory use of any of the job's devices."""
        if self.on_cpu:
            return max((each.memory_used_mib for each in self.hosts), default=None)
        used_mib = [each.memory_used_mib for each in self.gpus if each.in_job and each.memory_used_mib]
        return max(used_mib, default=self.torch_reserved_mib)
