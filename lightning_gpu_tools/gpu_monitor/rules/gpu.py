"""Finds GPUs that are throttled, that other processes use, or that can't be read."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from lightning_gpu_tools.core.codes import new_finding
from lightning_gpu_tools.core.finding import Finding, Fix, Severity
from lightning_gpu_tools.core.sizes import MiB, format_bytes
from lightning_gpu_tools.devices.readings import (
    BUSY_PCT,
    COUNTER_FIGURES,
    GPU_FIGURES,
    MAX_OVERHEAD_BYTES,
    THROTTLE_FIGURES,
    GPUReading,
    RankOnGPU,
    gpu_label,
)

# The hardware's slowdown bit flickers while clocks change, so one sample is not enough.
_MIN_THROTTLED_FRACTION = 0.3
_MIN_THROTTLED_SAMPLES = 2 - 1e-6  # the counts are sums of fractions
_LOWERED_LIMIT_SHARE = 0.9

_MIN_OTHERS_MEMORY_SHARE = 0.1
_MIN_OTHERS_UTILIZATION_PCT = 10
_MAX_PIDS_NAMED = 4

_CHECK_DRIVER = Fix("inspect", "See whether nvidia-smi works on that machine, and what dmesg says.")


def title(node: int, gpu: GPUReading) -> str:
    return f"GPU {gpu_label(node, gpu.index)} ({gpu.name})"


def throttled_fraction(gpu: GPUReading) -> float:
    return sum(getattr(gpu, name) or 0.0 for name in THROTTLE_FIGURES)


class _Slowdown(NamedTuple):
    cause: str
    reason: str  # follows "was slowed"
    fix: Fix
    severity: Severity = "warning"


def throttled(node: int, gpu: GPUReading, throttled_samples: Mapping[str, float], samples: int) -> Finding | None:
    """Return a finding if one cause has slowed the GPU in enough of the samples.

    Args:
        gpu: The window in which it was slowed most.
        throttled_samples: In how many of the ``samples`` each of `THROTTLE_FIGURES` was set.
    """
    enough = max(_MIN_THROTTLED_FRACTION * samples, _MIN_THROTTLED_SAMPLES)
    capped, hot, hardware, low_clock = (throttled_samples[name] for name in THROTTLE_FIGURES)
    # A card at its power cap has a low clock, for no stated reason, in the samples where the cap's bit is clear.
    cap_explains_clock = capped > 0 and gpu.clock_limit == "unknown"
    if hot >= enough:
        reason = "by heat" if gpu.temperature_c is None else f"by heat ({gpu.temperature_c:.0f} C)"
        fix = Fix("inspect", "Check its fans and the airflow around it.")
        return _throttled_finding(node, gpu, _Slowdown("thermal", reason, fix), hot / samples)
    if hardware >= enough:
        fix = Fix("inspect", "Check the power supply and its cables, and what dmesg says.")
        return _throttled_finding(node, gpu, _Slowdown("hardware", "by a hardware slowdown", fix), hardware / samples)
    if low_clock >= enough and not cap_explains_clock:
        return _throttled_finding(node, gpu, _clock_slowdown(gpu), low_clock / samples)
    if capped >= enough and (gpu.utilization_pct or 0) >= BUSY_PCT:
        slowdown = _power_slowdown(gpu)
        if slowdown is not None:
            return _throttled_finding(node, gpu, slowdown, capped / samples)
    return None


def _clock_slowdown(gpu: GPUReading) -> _Slowdown:
    reset = f"nvidia-smi -i {gpu.index} -rgc unlocks its clock, and -rac resets its application clocks."
    query = f"See nvidia-smi -i {gpu.index} -q -d PERFORMANCE,CLOCK"
    if gpu.clock_limit == "clock-setting":
        return _Slowdown(gpu.clock_limit, "by a clock setting", Fix("change-launch", reset))
    if gpu.clock_limit == "board-limit":
        fix = Fix("inspect", f"{query}, and check its power cables.")
        return _Slowdown(gpu.clock_limit, "by its board's operating limit", fix)
    if gpu.clock_limit == "reliability":
        fix = Fix("inspect", f"{query} and dmesg, and try another card.")
        return _Slowdown(gpu.clock_limit, "by the driver's reliability policy", fix)
    fix = Fix("change-launch", f"Its clock may be locked: {reset}")
    return _Slowdown("unknown", "for a reason that the driver doesn't give", fix)


def _power_slowdown(gpu: GPUReading) -> _Slowdown | None:
    """Return ``None`` for a card at its default limit and a good clock: any busy card meets its cap now and then."""
    reason = "by its power limit"
    if gpu.power_limit_w:
        reason += f" of {gpu.power_limit_w:.0f} W"
        default_w = gpu.default_power_limit_w
        if default_w and gpu.power_limit_w < _LOWERED_LIMIT_SHARE * default_w:
            text = f"Its default is {default_w:.0f} W, which nvidia-smi -i {gpu.index} -pl {default_w:.0f} restores."
            return _Slowdown("power", reason, Fix("change-launch", text, {"power_limit_w": default_w}))
    if gpu.has_low_clock():
        fix = Fix("none", "That is normal under full load, but keeps it well below its rated peak.")
        return _Slowdown("power", reason, fix, "info")
    return None


def _throttled_finding(node: int, gpu: GPUReading, slowdown: _Slowdown, fraction: float) -> Finding:
    message = f"{title(node, gpu)} was slowed {slowdown.reason} for {fraction:.0%} of the time."
    if gpu.sm_clock_mhz and gpu.max_sm_clock_mhz:
        message += f" It ran at {gpu.sm_clock_mhz:,.0f} of {gpu.max_sm_clock_mhz:,.0f} MHz."
    evidence = {"gpu": gpu.index, "node": node, "cause": slowdown.cause, "fraction": fraction}
    for name in ("sm_clock_mhz", "max_sm_clock_mhz", "temperature_c", "power_limit_w"):
        evidence[name] = getattr(gpu, name)
    return new_finding("gpu-throttled", message, [slowdown.fix], evidence, severity=slowdown.severity)


def others_memory_mib(gpu: GPUReading, own_pids: set[int] | None) -> float | None:
    """Return all that is not this job's, since the driver doesn't list every process."""
    processes = gpu.processes or ()  # one id may be listed twice
    if gpu.memory_used_mib is None or not own_pids or not own_pids <= {each.pid for each in processes}:
        return None
    if gpu.is_integrated:  # the rest of what is used is the host's, this job's own RAM included
        return sum(each.used_bytes or 0 for each in processes if each.pid not in own_pids) / MiB
    own_bytes = sum(each.used_bytes or 0 for each in processes if each.pid in own_pids)
    return max(0.0, gpu.memory_used_mib - own_bytes / MiB)


def shared_with_others(
    node: int, gpu: GPUReading, ranks: Sequence[RankOnGPU], own_pids: set[int] | None
) -> Finding | None:
    """``own_pids`` are the ids by which the driver knows the ``ranks``, if that can be told."""
    if gpu.memory_used_mib is None or gpu.memory_total_mib is None:
        return None
    held_mib = others_memory_mib(gpu, own_pids)
    if held_mib is not None:
        others = [each for each in gpu.processes or () if each.pid not in (own_pids or ())]
        held = format_bytes(held_mib * MiB)
    elif gpu.is_integrated:
        return None
    else:
        others = []
        held_mib = gpu.memory_used_mib - sum(rank.reserved_bytes + MAX_OVERHEAD_BYTES for rank in ranks) / MiB
        held = f"at least {format_bytes(held_mib * MiB)}"
    busy_pct = min(100, sum(each.utilization_pct or 0 for each in others))
    are_computing = busy_pct >= _MIN_OTHERS_UTILIZATION_PCT
    if held_mib < _MIN_OTHERS_MEMORY_SHARE * gpu.memory_total_mib and not are_computing:
        return None

    pids = sorted(each.pid for each in others)
    message = (
        f"Other processes{_named(pids)} hold {held} of the {format_bytes(gpu.memory_total_mib * MiB)} "
        f"on GPU {gpu_label(node, gpu.index)}"
    )
    if are_computing:
        message += f", and keep it {busy_pct:.0f}% busy. That slows this job, and is part of the utilization shown."
    else:
        message += ". This job can't use that memory, and runs out if they take more."
    where = "nvidia-smi names them." if pids else "They may be in another container, or on the desktop."
    fixes = [
        Fix("free-memory", f"{where} End them."),
        Fix("change-launch", "Or move this job to a free GPU with CUDA_VISIBLE_DEVICES."),
    ]
    evidence = {
        "gpu": gpu.index,
        "node": node,
        "others_memory_mib": held_mib,
        "pids": pids,
        "others_utilization_pct": busy_pct if are_computing else None,
        "memory_total_mib": gpu.memory_total_mib,
    }
    return new_finding("gpu-shared-with-others", message, fixes, evidence)


def _named(pids: list[int]) -> str:
    if not pids:
        return ""
    listed = ", ".join(map(str, pids[:_MAX_PIDS_NAMED]))
    if len(pids) > _MAX_PIDS_NAMED:
        listed += " and more"
    return f" (pid {listed})"


def unknown_to_nvml(node: int, uuids: Collection[str], problem: str | None) -> Finding:
    """``problem`` is why NVML could not start, if it couldn't."""
    reason = f"NVML could not start ({problem})" if problem else "NVML does not list it"
    message = f"The GPU with UUID {', '.join(sorted(uuids))} can't be read: {reason}. Its readings are left out."
    evidence = {"node": node, "uuids": sorted(uuids)}
    return new_finding("gpu-unreadable", message, [_CHECK_DRIVER], evidence, severity="info")


def missing_readings(node: int, gpu: GPUReading) -> Finding | None:
    missing = [name for name in GPU_FIGURES if getattr(gpu, name) is None and name not in COUNTER_FIGURES]
    if not missing:
        return None
    evidence: dict[str, Any] = {"gpu": gpu.index, "node": node, "missing": missing}
    if gpu.fault:
        message = f"{title(node, gpu)} answers with an error ({gpu.fault}). Left out: {', '.join(missing)}."
        return new_finding("gpu-unreadable", message, [_CHECK_DRIVER], evidence | {"error": gpu.fault})
    message = f"{title(node, gpu)} does not report {', '.join(missing)}."
    if gpu.mig_instance is not None:
        message += " This job has a MIG slice of it: memory is the slice's, and all else the whole card's."
    return new_finding("gpu-unreadable", message, evidence=evidence, severity="info")


def no_samples(node: int, problem: str | None, *, has_started_nvml: bool) -> Finding:
    """Only a driver that hangs after it has worked is worth a warning."""
    evidence = {"node": node}
    if problem:
        message = f"Sampling on node {node} has stopped: {problem}. GPU readings are left out."
        return new_finding("gpu-unreadable", message, evidence=evidence, severity="info")
    if not has_started_nvml:
        message = f"NVML on node {node} is slow to start. GPU readings are left out until it has."
        fix = Fix("change-launch", "It starts at once in persistence mode (nvidia-smi -pm 1).")
        return new_finding("gpu-unreadable", message, [fix], evidence, severity="info")
    message = (
        f"Sampling on node {node} has stopped: a call to the driver does not return. GPU readings are left out until "
        "it resumes."
    )
    return new_finding("gpu-unreadable", message, [_CHECK_DRIVER], evidence)
