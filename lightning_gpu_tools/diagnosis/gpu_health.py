"""What the readings of a job's GPUs say, and which of them are missing."""

from collections.abc import Collection, Mapping

from lightning_gpu_tools.diagnosis.readings import GPU_FIGURES, GPUReading, gpu_label
from lightning_gpu_tools.finding import Finding
from lightning_gpu_tools.sizes import MiB, format_bytes

_CHECK_DRIVER = "See whether nvidia-smi works on that machine, and what dmesg says."


def unreadable(node: int, uuids: Collection[str], gpus: Mapping[str, GPUReading], problem: str | None) -> list[Finding]:
    """A finding for each of the job's GPUs that gave less than every reading. ``problem`` is NVML's own."""
    findings = []
    if unknown := sorted(uuid for uuid in uuids if uuid not in gpus):
        reason = f"NVML could not start ({problem})" if problem else "NVML does not list it (is it a MIG slice?)"
        message = f"The GPU with UUID {', '.join(unknown)} can't be read: {reason}. Its readings are left out."
        evidence = {"gpu": None, "node": node, "uuids": unknown}
        findings.append(Finding("gpu-unreadable", "warning" if problem else "info", message, _CHECK_DRIVER, evidence))
    for gpu in gpus.values():
        missing = [figure for figure in GPU_FIGURES if getattr(gpu, figure) is None]
        if gpu.uuid not in uuids or not missing:
            continue
        title, names = f"GPU {gpu_label(node, gpu.index)} ({gpu.name})", ", ".join(missing)
        facts = {"gpu": gpu.index, "node": node, "missing": missing}
        if gpu.fault:
            message = f"{title} answers with an error ({gpu.fault}). Left out: {names}."
            findings.append(Finding("gpu-unreadable", "warning", message, _CHECK_DRIVER, facts | {"error": gpu.fault}))
        else:
            findings.append(Finding("gpu-unreadable", "info", f"{title} does not report {names}.", "", facts))
    return findings


def silent(node: int, problem: str | None) -> Finding:
    """Samples have stopped coming."""
    reason = problem or "a call to the driver does not return"
    message = f"Sampling on node {node} has stopped: {reason}. GPU and host readings are left out until it resumes."
    return Finding("gpu-unreadable", "warning", message, _CHECK_DRIVER, {"gpu": None, "node": node})


def describe(node: int, gpu: GPUReading) -> str:
    """One GPU over a whole fit, in one line."""
    parts = [
        None if gpu.utilization_pct is None else f"{gpu.utilization_pct:.0f}% busy",
        None if gpu.memory_used_mib is None else f"up to {format_bytes(gpu.memory_used_mib * MiB)} used",
        None if gpu.power_w is None else f"{gpu.power_w:.0f} W",
        None if gpu.temperature_c is None else f"{gpu.temperature_c:.0f} C",
    ]
    return f"GPU {gpu_label(node, gpu.index)} ({gpu.name}): {', '.join(filter(None, parts)) or 'no readings'}."
