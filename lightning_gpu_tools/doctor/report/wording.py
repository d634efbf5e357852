"""The sentences that the verdict and the page share."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from lightning_gpu_tools.core.codes import Cost
from lightning_gpu_tools.core.finding import Finding
from lightning_gpu_tools.core.phases import PART_TITLES, STAGE_TITLES
from lightning_gpu_tools.core.run_record import GPUUse, Run, Speed
from lightning_gpu_tools.core.sizes import MiB, format_bytes
from lightning_gpu_tools.core.units import counted, format_duration, rounded
from lightning_gpu_tools.doctor.triage import Issue

COUNT_TITLES = {
    "nan_guard/skipped_steps": "skipped for NaN",
    "oom_guard/split_steps": "split for lack of memory",
    "oom_guard/inexact_steps": "changed by an inexact split",
    "oom_guard/skipped_steps": "skipped for lack of memory",
}
MAX_GPU_LINES = 8
_MAX_OTHER_GPU_LINES = 2
_MIN_GAIN = 1.05
_MIN_TIME_SHARE = 0.005
_STATUS_WORDS = {
    "running": "is running, after",
    "finished": "finished",
    "failed": "failed after",
    "interrupted": "was interrupted after",
    "exited": "was ended by sys.exit(0) after",
    "terminated": "was terminated after",
    "killed": "was killed after at least",
}
_COST_WORDS = {
    Cost.ENDED: "ended the run",
    Cost.INVALID_RESULT: "makes the result invalid",
    Cost.RISK: "may end the run",
    Cost.UNSTABLE: "may harm the model",
    Cost.LOST_UPDATES: "loses updates",
    Cost.INVALID_METRIC: "makes a metric invalid",
    Cost.WASTE: "wastes time or memory",
    Cost.INFO: "for information",
}


def size(mib: float) -> str:
    return format_bytes(mib * MiB)


def part_title(name: str) -> str:
    """Return the words for a key of `Run.time_sec`."""
    return PART_TITLES.get(name, name)


def headline(run: Run) -> str:
    work = counted(run.steps, "step")
    if run.stage in STAGE_TITLES:
        work = counted(run.steps, f"{STAGE_TITLES[run.stage]} batch", f"{STAGE_TITLES[run.stage]} batches")
    text = f"{run.name} {_STATUS_WORDS[run.status]} {work} in {format_duration(run.elapsed_sec)}"
    if run.failure is not None and not run.elapsed_sec:
        text = f"{run.name} {_STATUS_WORDS[run.status].partition(' after')[0]} in its setup"
    if run.first_step:
        text += f", from step {run.first_step:,}"
    if not run.on_cpu:
        text += f", on {counted(sum(each.in_job for each in run.gpus) or run.world_size, 'GPU')}"
    elif run.world_size > 1:
        text += f", on the CPU, as {run.world_size:,} ranks"
    else:
        text += ", on the CPU"
    if _free_gpus_beside_cpu(run):
        text += f", beside {counted(_free_gpus_beside_cpu(run), 'free GPU')}"
    shared_name = _shared_gpu_name(run)
    if shared_name:
        text += f" ({shared_name.removeprefix('NVIDIA ')})"
    return text + "."


def _free_gpus_beside_cpu(run: Run) -> int:
    findings = (each.finding for each in run.findings if run.on_cpu)
    return sum(each.code == "gpu-unused" and each.evidence.get("gpu") is not None for each in findings)


def outcome(run: Run, issues: Sequence[Issue]) -> str:
    """Say how many problems there are. "All clear" needs a run that was timed and watched whole."""
    caveats = []
    if run.unwatched:
        caveats.append(f"{' and '.join(run.unwatched)} stopped watching, so more may be wrong.")
    if run.watched_one_rank:
        caveats.append("Only rank 0 was watched.")
    problems = sum(each.is_problem for each in issues)
    if problems > 1:
        summary = f"{problems:,} problems, the costliest first."
    elif problems:
        summary = "1 problem."
    elif _free_gpus_beside_cpu(run):
        summary = "It ran on the CPU while a GPU stood free. No other problem was seen."
    elif caveats or any(each.finding.code == "step-blocked" for each in issues):
        summary = "No problem was seen."
    elif run.speed is None:
        summary = "No problem was seen. Too few steps were timed to assess the speed."
    elif run.status == "finished":
        summary = "All clear."
    else:
        summary = "All clear so far."
    return " ".join([summary, *caveats])


def heading(issue: Issue, run: Run) -> str:
    """Say what an issue costs. Its gain is the figure that the finding's own message gives, if that has one."""
    if issue.gain is None or issue.gain < _MIN_GAIN:
        return _COST_WORDS[issue.cost]
    gain = f"up to {issue.gain:.1f}x faster"
    if f"{issue.speedup:.1f}" != f"{issue.gain:.1f}":
        gain += f" in training, which is {run.training_share:.0%} of the fit"
    if issue.cost is Cost.WASTE:
        return gain
    return f"{_COST_WORDS[issue.cost]}; {gain}"


def shown_related(issue: Issue) -> list[Finding]:
    """Leave out the effects that are only information, since they would contradict their cause."""
    return [each for each in issue.related if each.severity != "info" or issue.finding.severity == "info"]


def related(issue: Issue) -> str:
    """Name what is listed under an issue, if anything is."""
    names = []
    for code, count in Counter(each.code for each in shown_related(issue)).items():
        if code == issue.finding.code:
            names.append(f"{count} more {code}")
        elif count > 1:
            names.append(f"{code} ({count})")
        else:
            names.append(code)
    return f"Related: {', '.join(names)}." if names else ""


def key_figures(run: Run) -> list[tuple[str, str]]:
    """Return the lines that open the verdict, each with its label."""
    lines = []
    if run.speed is not None:
        lines.append(("Speed", _rates(run.speed, run.world_size, with_mfu=run.stage == "fit")))
        lines.append(("Step", _step(run.speed)) if run.stage == "fit" else ("Batch", _evaluated_batch(run.speed)))
    counts = [f"{run.counts[key]:,.0f} {title}" for key, title in COUNT_TITLES.items() if run.counts.get(key)]
    lines += [("Time", _time(run)), *_gpu_lines(run), ("RAM", _ram(run)), ("Updates", ", ".join(counts))]
    return [(label, text) for label, text in lines if text]


def _rates(speed: Speed, ranks: int, *, with_mfu: bool) -> str:
    rates = {"samples/s": speed.samples_per_sec, "tokens/s": speed.tokens_per_sec}
    parts = [f"{rounded(rate)} {unit}" for unit, rate in rates.items() if rate is not None]
    if speed.tflops_per_device:
        unit = "TFLOP/s on each device" if ranks > 1 else "TFLOP/s"
        parts.append(f"{_rounded_or_tiny(speed.tflops_per_device)} {unit}")
    if with_mfu:
        parts.append("MFU not known" if speed.mfu is None else f"{_rounded_or_tiny(100 * speed.mfu)}% MFU")
    return ", ".join(parts)


def _rounded_or_tiny(value: float) -> str:
    return "under 0.001" if value < 0.001 else rounded(value)


def _step(speed: Speed) -> str:
    text = f"{rounded(speed.step_time_ms)} ms"
    if speed.global_batch_size:
        about = "" if speed.global_batch_size == round(speed.global_batch_size) else "about "
        text += f", for a global batch of {about}{speed.global_batch_size:,.0f}"
        smallest = speed.global_batch_size_min
        largest = speed.global_batch_size_max
        if smallest and largest and smallest < largest:
            text += f" on average ({smallest:,.0f} to {largest:,.0f})"
    if speed.padding_fraction:
        text += f"; {speed.padding_fraction:.0%} of the tokens are padding"
    return text


def _evaluated_batch(speed: Speed) -> str:
    text = f"{rounded(speed.step_time_ms)} ms"
    if speed.data_wait_fraction is not None:
        text += f", {speed.data_wait_fraction:.0%} of it waiting for data"
    return text


def _time(run: Run) -> str:
    whole_sec = sum(run.time_sec.values())
    if not whole_sec:
        return ""
    text = ", ".join(
        f"{part_sec / whole_sec:.0%} {part_title(name)}"
        for name, part_sec in run.time_sec.items()
        if part_sec >= _MIN_TIME_SHARE * whole_sec or name == "data_wait"
    )
    if run.setup_sec > max(1, 0.05 * whole_sec):
        text += f"; before that, {format_duration(run.setup_sec)} of setup"
    if run.status != "finished" and run.planned_sec is not None and run.planned_sec >= whole_sec + 1:
        to_go = "to go" if run.status == "running" else "were still to go"
        text += f"; {format_duration(run.planned_sec - whole_sec)} {to_go}"
    return text


def _shared_gpu_name(run: Run) -> str | None:
    names = [each.name for each in run.gpus if each.in_job]
    return names[0] if len(names) > 1 and len(set(names)) == 1 else None


def _gpu_lines(run: Run) -> list[tuple[str, str]]:
    own = [each for each in run.gpus if each.in_job]
    others = [each for each in run.gpus if not each.in_job]
    if _shared_gpu_name(run):  # the headline has it
        own = [replace(each, name="") for each in own]
    if len(own) <= MAX_GPU_LINES:
        lines = [(f"GPU {each.label}", gpu_use(each)) for each in own]
    else:
        lines = _lines_for_many_gpus(own)
    if len(others) <= _MAX_OTHER_GPU_LINES:
        lines += [(f"GPU {each.label}", gpu_use(each)) for each in others]
    elif len(others) <= MAX_GPU_LINES:
        labels = ", ".join(each.label for each in others)
        lines.append(("Others", f"{len(others)} GPUs ({labels}) are not used by this job"))
    else:
        lines.append(("Others", f"{len(others):,} GPUs are not used by this job"))
    if run.stage == "fit" and run.elapsed_sec and not run.on_cpu and not any(each.memory_used_mib for each in own):
        text = f"{run.settings.get('device', 'unknown')}: no readings of its memory"
        if run.torch_reserved_mib:
            text += f"; torch held up to {size(run.torch_reserved_mib)}"
        lines.append(("GPU", text))
    return lines


def gpu_use(gpu: GPUUse) -> str:
    parts = []
    if not gpu.in_job:
        parts.append("not used by this job")
    if gpu.utilization_pct is not None:
        parts.append(f"{gpu.utilization_pct:.0f}% busy")
    if gpu.sm_active_pct is not None:
        parts.append(f"{gpu.sm_active_pct:.0f}% of its SMs active")
    if gpu.memory_used_mib is not None and gpu.memory_total_mib:
        memory = f"{size(gpu.memory_used_mib)} of {size(gpu.memory_total_mib)}"
        if gpu.in_job:
            memory = f"up to {memory}, {size(max(0, gpu.memory_total_mib - gpu.memory_used_mib))} to spare"
        parts.append(memory)
    text = ", ".join(parts) if parts else "no readings"
    return f"{gpu.name}: {text}" if gpu.name else text


def _lines_for_many_gpus(gpus: Sequence[GPUUse]) -> list[tuple[str, str]]:
    lines = []
    busy_pct = {each: each.utilization_pct for each in gpus if each.utilization_pct is not None}
    if busy_pct:
        idlest = min(busy_pct, key=busy_pct.__getitem__)
        lines.append(("GPUs", f"{fmean(busy_pct.values()):.0f}% busy on average"))
        lines.append(("Idlest", f"GPU {idlest.label}, {gpu_use(idlest)}"))
    fullest = max(gpus, key=lambda each: each.memory_used_mib or 0)
    return [*lines, ("Fullest", f"GPU {fullest.label}, {gpu_use(fullest)}")]


def _ram(run: Run) -> str:
    if not run.hosts:
        return ""
    host = min(run.hosts, key=lambda each: each.memory_free_mib)
    text = f"up to {size(host.memory_used_mib)} of {size(host.memory_limit_mib)}, {size(host.memory_free_mib)} to spare"
    if len(run.hosts) > 1:
        text += f" on node {host.node}, the fullest"
    return text
