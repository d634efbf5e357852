"""Turns readings into the monitor's metric keys and its summary."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from lightning_gpu_tools.core.sizes import MiB, format_bytes
from lightning_gpu_tools.core.units import rounded
from lightning_gpu_tools.devices.readings import GPUReading, HostReading, gpu_label
from lightning_gpu_tools.gpu_monitor.rules import gpu as gpu_rules

JOULES_PER_WATT_HOUR = 3600


class GPUFigures(NamedTuple):
    node: int
    gpu: GPUReading
    figures: Mapping[str, float]


def labels(gpus: Sequence[tuple[int, GPUReading]]) -> list[str]:
    """Return the label of each GPU, given with its node. MIG slices of one card are told apart."""
    slices = Counter((node, gpu.index) for node, gpu in gpus)
    result = []
    for node, gpu in gpus:
        label = gpu_label(node, gpu.index)
        if slices[node, gpu.index] > 1:
            label += f"-mig{gpu.mig_instance}"
        result.append(label)
    return result


def of_each(gpus: Sequence[GPUFigures], hosts: Mapping[int, HostReading]) -> dict[str, float]:
    """Return keys for each GPU and each host."""
    metrics: dict[str, float] = {}
    for node, host in hosts.items():
        metrics |= _prefixed(f"host/node{node}" if node else "host", host_figures(host))
    for label, each in zip(labels([(each.node, each.gpu) for each in gpus]), gpus, strict=True):
        metrics |= _prefixed(f"gpu/{label}", each.figures)
    return metrics


def of_large_job(gpus: Sequence[GPUFigures], hosts: Mapping[int, HostReading]) -> dict[str, float]:
    """Return keys for the first host, the worst GPU, and the spread over all."""
    metrics = _spread("gpu", (each.figures for each in gpus))
    if gpus:
        worst = max(gpus, key=lambda each: _badness(each.gpu))
        metrics |= _prefixed("gpu/worst", {"node": worst.node, "index": worst.gpu.index, **worst.figures})
    if 0 in hosts:
        metrics |= _prefixed("host", host_figures(hosts[0]))
    if len(hosts) > 1:
        metrics |= _spread("host", map(host_figures, hosts.values()))
    return metrics


def _prefixed(prefix: str, figures: Mapping[str, float]) -> dict[str, float]:
    return {f"{prefix}/{name}": value for name, value in figures.items()}


def _badness(gpu: GPUReading) -> tuple[bool, float, float]:
    """Rank a GPU that fails highest, then the one most slowed other than by its power cap, then the least busy."""
    slowed_fraction = gpu_rules.throttled_fraction(gpu) - (gpu.power_capped_fraction or 0)
    idle_pct = 0 if gpu.utilization_pct is None else 100 - gpu.utilization_pct
    return gpu.fault is not None, slowed_fraction, idle_pct


def _spread(prefix: str, all_figures: Iterable[Mapping[str, float]]) -> dict[str, float]:
    by_name: defaultdict[str, list[float]] = defaultdict(list)
    for figures in all_figures:
        for name, value in figures.items():
            by_name[name].append(value)
    metrics = {}
    for name, values in by_name.items():
        metrics[f"{prefix}/min/{name}"] = min(values)
        metrics[f"{prefix}/mean/{name}"] = fmean(values)
        metrics[f"{prefix}/max/{name}"] = max(values)
    return metrics


def host_figures(host: HostReading) -> dict[str, float]:
    figures = {
        "memory_used_mib": host.job_bytes / MiB,
        "memory_free_mib": host.ram.free_bytes / MiB,
        "memory_limit_mib": host.ram.total_bytes / MiB,
    }
    if host.shared_memory is not None:
        figures["shared_memory_used_mib"] = host.shared_memory.used_bytes / MiB
        figures["shared_memory_limit_mib"] = host.shared_memory.total_bytes / MiB
    return figures


def gpu_summary(node: int, gpu: GPUReading) -> str:
    parts = []
    if gpu.utilization_pct is not None:
        parts.append(f"{gpu.utilization_pct:.0f}% busy")
    if gpu.sm_active_pct is not None:
        parts.append(f"{gpu.sm_active_pct:.0f}% of its SMs active")
    if gpu.memory_used_mib is not None:
        parts.append(f"up to {format_bytes(gpu.memory_used_mib * MiB)} used")
    for value, unit in ((gpu.power_w, "W"), (gpu.temperature_c, "C"), (gpu.sm_clock_mhz, "MHz")):
        if value is not None:
            parts.append(f"{value:,.0f} {unit}")
    if not parts:
        parts.append("no readings")
    return f"{gpu_rules.title(node, gpu)}: {', '.join(parts)}."


def host_summary(host: HostReading) -> str:
    return (
        f"the job held up to {format_bytes(host.job_bytes)} of host memory, "
        f"where the limit is {format_bytes(host.ram.total_bytes)}."
    )


def energy_summary(total_wh: float, gpus: int, samples: float | None) -> str:
    subject = "the GPUs" if gpus > 1 else "the GPU"
    total = f"{rounded(total_wh / 1000)} kWh" if total_wh >= 1000 else f"{rounded(total_wh)} Wh"
    if not samples:
        return f"{subject} used {total}."
    return f"{subject} used {total}, or {rounded(total_wh * JOULES_PER_WATT_HOUR / samples)} J a sample."
