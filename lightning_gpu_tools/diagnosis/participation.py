"""Which GPUs work for a job, and which don't.

Utilization alone can't tell: it counts every process on the card, and a rank that waits in NCCL reads 100%. So the
first witness is torch's allocator. A GPU without this job's tensors does nothing for it, and one on which the job
keeps allocating does.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lightning_gpu_tools.diagnosis.readings import gpu_label
from lightning_gpu_tools.finding import Finding, Severity
from lightning_gpu_tools.notices import counted
from lightning_gpu_tools.sizes import MiB, format_bytes

# NVML averages over up to a second, so a few zeros in a shorter time prove nothing.
_FEWEST_SAMPLES = 3
_SHORTEST_WINDOW_SEC = 1.0
_BUSY_PCT = 1.0
# With no tensors of this job on a card, more than a few contexts' worth of memory is somebody else's.
_FOREIGN_MIB = 2048


@dataclass(frozen=True)
class GPUActivity:
    """One GPU that the job can see, over one window."""

    node: int
    index: int
    ranks: tuple[int, ...] = ()  # those whose device it is
    tensor_bytes: int = 0
    allocations: int | None = 0  # by this job, during the window
    utilization_pct: float | None = None
    memory_used_mib: float | None = None
    other_processes: int = 0
    samples: int = 0

    @property
    def label(self) -> str:
        return f"GPU {gpu_label(self.node, self.index)}"

    @property
    def busy(self) -> bool:
        return (self.utilization_pct or 0) >= _BUSY_PCT


@dataclass(frozen=True)
class Job:
    ranks: int
    window_sec: float
    expected_gpus: int | None = None
    on_cpu: bool = False
    torch_supports_gpus: bool = True


@dataclass(frozen=True)
class Verdict:
    working: list[GPUActivity]
    findings: list[Finding]


def judge(gpus: Sequence[GPUActivity], job: Job) -> Verdict:
    ours = [gpu for gpu in gpus if gpu.tensor_bytes or gpu.allocations]
    parked = [gpu for gpu in ours if _only_holds_memory(gpu, job)]
    working = [gpu for gpu in ours if not _only_holds_memory(gpu, job)]
    rest = [gpu for gpu in gpus if not (gpu.tensor_bytes or gpu.allocations)]
    free = [gpu for gpu in rest if gpu.ranks or not _used_by_others(gpu)]
    expected = job.expected_gpus or (0 if job.on_cpu else job.ranks)
    shortfall = expected - len(ours)
    beside = _beside(working)
    findings = [_memory_only(gpu, job, beside) for gpu in parked]
    for gpu in sorted(free, key=lambda gpu: not gpu.ranks):  # those that were asked for by name come first
        severity: Severity = "warning" if gpu.ranks or shortfall > 0 else "info"
        findings.append(_unused(gpu, job, beside, severity, usable=len(ours) + len(free)))
        shortfall -= 1
    if shortfall > 0:
        findings.append(_too_few(expected, len(working), len(gpus), taken=len(rest) - len(free)))
    return Verdict(working, findings)


def _only_holds_memory(gpu: GPUActivity, job: Job) -> bool:
    if gpu.allocations:
        return False
    if gpu.allocations == 0:
        # Replayed CUDA graphs compute without allocating, so a busy card counts if the work can only be ours.
        return not gpu.busy or gpu.other_processes > 0
    watched = gpu.samples >= _FEWEST_SAMPLES and job.window_sec >= _SHORTEST_WINDOW_SEC
    return watched and gpu.utilization_pct == 0


def _used_by_others(gpu: GPUActivity) -> bool:
    # In a container, other containers' processes are not listed.
    return gpu.other_processes > 0 or gpu.busy or (gpu.memory_used_mib or 0) > _FOREIGN_MIB


def _beside(working: Sequence[GPUActivity]) -> str:
    busiest = max(working, key=lambda gpu: gpu.utilization_pct or 0, default=None)
    return f" while {busiest.label} ran at {busiest.utilization_pct:.0f}%" if busiest and busiest.busy else ""


def _evidence(gpu: GPUActivity, job: Job) -> dict[str, Any]:
    return {
        "gpu": gpu.index,
        "node": gpu.node,
        "utilization_pct": gpu.utilization_pct,
        "held_mib": gpu.tensor_bytes / MiB,
        "window_sec": job.window_sec,
    }


def _idleness(gpu: GPUActivity, job: Job) -> str:
    figures = [f"{format_bytes(gpu.tensor_bytes)} held"]
    if gpu.utilization_pct is not None:
        figures.insert(0, f"{gpu.utilization_pct:.0f}% busy{' for other processes' if gpu.busy else ''}")
    seconds = f"{job.window_sec:.0f}" if job.window_sec >= 10 else f"{job.window_sec:.2g}"
    return f"{gpu.label} did no work for this job in the last {seconds} s ({', '.join(figures)})"


def _unused(gpu: GPUActivity, job: Job, beside: str, severity: Severity, usable: int) -> Finding:
    if gpu.ranks:
        cause = f"It is the device of rank {gpu.ranks[0]}, whose tensors lie elsewhere."
        advice = 'Look for a fixed device in the model, such as .to("cuda:0"), and use self.device.'
    elif not job.on_cpu:
        cause = f"The Trainer runs {counted(job.ranks, 'process', 'processes')}."
        if job.ranks >= (job.expected_gpus or usable):
            advice = "Some of them share a GPU. Give each its own, through devices and CUDA_VISIBLE_DEVICES."
        elif gpu.node or job.ranks > 1:
            advice = "To use it, raise devices."
        else:
            wanted = min(job.expected_gpus or usable, usable)
            advice = f"To use {'both' if wanted == 2 else wanted}, pass devices={wanted}."
    elif job.torch_supports_gpus:
        cause, advice = "The Trainer runs on the CPU.", 'To use the GPU, pass accelerator="gpu".'
    else:
        cause, advice = "This build of torch has no CUDA support.", "To use the GPU, install a CUDA build of torch."
    return Finding("gpu-unused", severity, f"{_idleness(gpu, job)}{beside}. {cause}", advice, _evidence(gpu, job))


def _memory_only(gpu: GPUActivity, job: Job, beside: str) -> Finding:
    message = f"{_idleness(gpu, job)}{beside}. Tensors of this job lie there, but nothing computes with them."
    advice = "Look for a module or tensor that was moved there and is not used. To train on it, pass it in devices."
    if gpu.ranks:
        advice = f"It is the device of rank {gpu.ranks[0]}. Look for a fixed device in its step, and use self.device."
    return Finding("gpu-memory-only", "warning", message, advice, _evidence(gpu, job))


def _too_few(expected: int, working: int, visible: int, taken: int) -> Finding:
    others = f", and other processes are using {taken} of them" if taken else ""
    message = (
        f"This job should use {counted(expected, 'GPU')}, and uses {working}. "
        f"It can see {counted(visible, 'GPU')}{others}."
    )
    advice = "Check the Trainer's devices, CUDA_VISIBLE_DEVICES, and what the scheduler or the container grants."
    evidence = {"gpu": None, "expected_gpus": expected, "working_gpus": working, "visible_gpus": visible}
    return Finding("gpu-unused", "warning", message, advice, evidence)
