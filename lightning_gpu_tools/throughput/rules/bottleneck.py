"""What limits the speed of a step: its data, its device, or the host that launches the device's work."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

from lightning_gpu_tools.core.codes import MEASURE_WITH_TUNE, new_finding
from lightning_gpu_tools.core.finding import Finding, Fix, TrainerFix
from lightning_gpu_tools.core.units import rounded
from lightning_gpu_tools.devices.readings import LoaderSettings
from lightning_gpu_tools.throughput import rates
from lightning_gpu_tools.throughput.rates import Tally
from lightning_gpu_tools.throughput.rules import loader_advice
from lightning_gpu_tools.throughput.rules.loader_advice import NodeResources
from lightning_gpu_tools.throughput.rules.starvation import CoreUse, ThreadUse, cpu_starved

# Less than this is noise, and costs nobody anything.
_MIN_STEPS = 4
_MIN_SEC = 0.25
_MIN_WAIT_FRACTION = 0.1
_MIN_WAIT_SEC_PER_BATCH = 0.001  # even an instant loader takes a part of a millisecond, to collate and to copy
_MIN_BUSY_FRACTION = 0.8
_MAX_LAUNCH_BOUND_FRACTION = 0.6
_MIN_CPU_WORK_SEC_PER_BATCH = 0.01  # a shorter batch may be mostly Python, which a larger batch does spread
_MIN_COPY_BYTES_PER_SEC = 2e8  # of pageable memory, over a single lane of PCIe
_MIN_AWAKE_SHARE = 0.5
_FULL_MFU = 0.25
_MIN_FULL_SM_SHARE = 0.5
_MAX_IDLE_TENSOR_PCT = 1.0
_MAX_BACKWARD_RATIO = 3.5  # to forward. With activation recomputation it is 3

_TRAINING_STEP = "a training step"
_FIND_LINE_WITH_TUNE = Fix(
    "inspect", "`lightning-gpu-tools tune SCRIPT` finds the loader's costliest lines, in workers too."
)


class GPULoad(NamedTuple):
    """A GPU's utilization by NVML, over a window that may hold more than the timed steps."""

    fraction: float
    window_sec: float
    is_alone: bool  # no other process is on the card
    sm_active_pct: float | None = None
    tensor_active_pct: float | None = None


class SpeedWindow(NamedTuple):
    """Some timed steps of one rank, and their circumstances."""

    tally: Tally
    loader: LoaderSettings | None
    gpus: list[GPULoad] | None  # those of its node, on one rank there. ``None`` unless all are known
    node: NodeResources | None  # measured only if it `is_input_bound`
    thread: ThreadUse = ThreadUse()
    cores: CoreUse | None = None  # measured only if the thread is starved

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> "SpeedWindow":
        tally, loader, gpus, node, thread, cores = fields
        return cls(
            Tally(*tally),
            None if loader is None else LoaderSettings(*loader),
            None if gpus is None else [GPULoad(*gpu) for gpu in gpus],
            None if node is None else NodeResources(*node),
            ThreadUse(*thread),
            None if cores is None else CoreUse(*cores),
        )


def findings(
    windows: Sequence[SpeedWindow], peaks_tflops: Sequence[float | None], *, on_cpu: bool, in_16_bits: bool
) -> list[Finding]:
    """Apply the rules to a window of each rank."""
    found = waits(windows, on_cpu=on_cpu)
    if found:
        return found
    tallies = [window.tally for window in windows]
    gpus = []
    if all(window.gpus is not None for window in windows):
        gpus = [gpu for window in windows for gpu in window.gpus or ()]
    mfu = rates.rates(tallies, peaks_tflops).get("mfu")
    limit = device_or_host_bound(tallies, gpus, mfu, on_cpu=on_cpu, in_16_bits=in_16_bits)
    if limit is None:
        return []
    if limit.code == "launch-bound":
        had_core_fraction = 1 - max(window.thread.waiting_fraction for window in windows)
        if limit.evidence["busy_fraction"] >= _MAX_LAUNCH_BOUND_FRACTION * had_core_fraction:
            return []  # with a core of its own, the host might have kept up
    if on_cpu and limit.code == "compute-bound":
        # A rank that waits for another is asleep too, so this goes by the busiest.
        busiest = max((window.thread for window in windows), key=lambda each: each.work_awake_share)
        if busiest.work_awake_share < _MIN_AWAKE_SHARE:
            return [_step_blocked(busiest, tallies)]
    return [limit]


def waits(windows: Sequence[SpeedWindow], *, on_cpu: bool, step: str = _TRAINING_STEP) -> list[Finding]:
    """Report each kind of wait for the rank that waits most: for a core, for data, and for its copy."""
    ranks = len(windows)
    found = []
    # While a GPU has work in its queue, it loses nothing to a host that waits.
    starved = {rank: each.cores for rank, each in enumerate(windows) if each.cores and not _keeps_gpu_busy(each.tally)}
    if starved:
        rank = max(starved, key=lambda rank: windows[rank].thread.waiting_fraction)
        window = windows[rank]
        workers = window.loader.workers if window.loader else 0
        found.append(cpu_starved(window.thread, starved[rank], workers, rank=rank, ranks=ranks))
    waiting = [rank for rank, each in enumerate(windows) if each.node is not None]
    if waiting:
        rank = max(waiting, key=lambda rank: windows[rank].tally.wait_fraction)
        found.append(input_bound(windows[rank], rank=rank, ranks=ranks, on_cpu=on_cpu, step=step))
    copying = [rank for rank, each in enumerate(windows) if _is_transfer_bound(each)]
    if copying:
        rank = max(copying, key=lambda rank: windows[rank].tally.transfer_fraction)
        found.append(transfer_bound(windows[rank].tally, windows[rank].loader, rank=rank, ranks=ranks))
    return found


def _keeps_gpu_busy(tally: Tally) -> bool:
    return bool(tally.split_steps) and tally.least_busy_fraction * tally.working_fraction >= _MIN_BUSY_FRACTION


def is_input_bound(window: SpeedWindow) -> bool:
    return _is_long_wait(window, window.tally.data_wait_sec or 0.0, window.tally.longest_wait_sec)


def _is_transfer_bound(window: SpeedWindow) -> bool:
    return _is_long_wait(window, window.tally.transfer_sec or 0.0, window.tally.longest_transfer_sec)


def _is_long_wait(window: SpeedWindow, wait_sec: float, longest_sec: float) -> bool:
    """Return whether it is long without a pause or two, and would be on a machine with cores to spare."""
    tally = window.tally
    # A wait at an epoch's start recurs, so only one of those is left out.
    pauses_sec = longest_sec if tally.first_batch_wait_sec >= longest_sec else 2 * longest_sec
    usual_sec = (wait_sec - pauses_sec) * (1 - window.thread.waiting_fraction)
    is_noise = usual_sec < max(_MIN_SEC, _MIN_WAIT_SEC_PER_BATCH * tally.batches)
    is_long = usual_sec >= _MIN_WAIT_FRACTION * (tally.training_sec - pauses_sec)
    return tally.steps >= _MIN_STEPS and is_long and not is_noise


def input_bound(window: SpeedWindow, *, rank: int, ranks: int, on_cpu: bool, step: str) -> Finding:
    """Describe a rank that `is_input_bound`."""
    tally, loader, _, node, thread, _ = window
    assert node is not None
    wait = tally.wait_fraction
    who = "The model" if on_cpu else "The GPU"
    if ranks > 1:
        who += f" of rank {rank}"
    message = (
        f"{who} stood idle for {wait:.0%} of its time, waiting for data ({_part_of_step(tally, wait)}). "
        f"Without the wait, {step} would be up to {_speedup(wait):.1f}x faster. A larger batch won't help."
    )
    advice = loader_advice.advise(tally, loader, node, thread.fetch_awake_share)
    evidence = {
        "rank": rank,
        "data_wait_fraction": wait,
        "step_time_ms": tally.step_time_ms,
        "speedup": _speedup(wait),
        "usable_cores": node.usable_cores,
        "idle_cores": node.idle_cores,
        "num_workers": None if loader is None else loader.workers,
        "advised_num_workers": advice.workers,
        "limited_by": advice.limited_by,
        "spare_ram_bytes": node.spare_ram_bytes,
    }
    is_a_guess = any(each.action == "speed-up-samples" for each in advice.fixes) and step == _TRAINING_STEP
    return new_finding(
        "input-bound", message, [*advice.fixes, _FIND_LINE_WITH_TUNE] if is_a_guess else advice.fixes, evidence
    )


def transfer_bound(tally: Tally, loader: LoaderSettings | None, *, rank: int, ranks: int) -> Finding:
    """Describe a rank whose batches take long to copy."""
    share = tally.transfer_fraction
    gpu = f"the GPU of rank {rank}" if ranks > 1 else "the GPU"
    message = (
        f"Copying batches to {gpu} takes {share:.0%} of its time ({_part_of_step(tally, share)}). "
        f"Without the copy, a training step would be up to {_speedup(share):.1f}x faster. "
        "More loader workers won't help, and nor will a larger batch."
    )
    if loader is None:
        pin = Fix("change-code", "Put batches in pinned memory, as a DataLoader with pin_memory=True does.")
    elif loader.pin_memory:
        pin = Fix("change-code", "The loader pins memory, but a batch of your own class needs a pin_memory() method.")
    else:
        pin = Fix("set-argument", "Pass pin_memory=True to the DataLoader.", {"pin_memory": True})
    copy_sec = share * tally.training_sec / tally.batches
    if loader is not None and loader.batch_bytes < _MIN_COPY_BYTES_PER_SEC * copy_sec:
        shorten = Fix(
            "inspect",
            "The batch's size doesn't explain so long a copy: look for many small tensors, or for work in "
            "transfer_batch_to_device.",
        )
    else:
        shorten = Fix(
            "change-data", "Send fewer bytes: keep images as uint8, and convert them in on_after_batch_transfer."
        )
    evidence = {
        "rank": rank,
        "transfer_fraction": share,
        "step_time_ms": tally.step_time_ms,
        "speedup": _speedup(share),
    }
    if loader is not None:
        evidence |= {"pin_memory": loader.pin_memory, "batch_bytes": loader.batch_bytes}
    return new_finding("transfer-bound", message, [pin, shorten], evidence)


def _part_of_step(tally: Tally, share: float) -> str:
    return f"{rounded(share * tally.step_time_ms)} ms of each {rounded(tally.step_time_ms)} ms step"


def _speedup(lost_share: float) -> float:
    return 1 / max(1 - lost_share, 0.001)


def device_or_host_bound(
    ranks: Sequence[Tally], gpus: Sequence[GPULoad], mfu: float | None, *, on_cpu: bool, in_16_bits: bool = False
) -> Finding | None:
    """Name the limit of a job that has its data in time, if the evidence allows. ``gpus`` has all or none."""
    if any(rank.steps < _MIN_STEPS or rank.training_sec < _MIN_SEC or not rank.shares() for rank in ranks):
        return None
    first = ranks[0]
    shares = {name: fmean(rank.shares()[name] for rank in ranks) for name in first.shares()}
    model_share = _passes_share(shares) + shares["optimizer"]
    working_fraction = fmean(rank.working_fraction for rank in ranks)
    work_sec = first.training_sec * working_fraction
    min_busy = min(rank.least_busy_fraction for rank in ranks)
    max_busy = 1.0
    if gpus:  # NVML's window may hold pauses too, in which the GPU was idle or busy
        max_busy = max(gpu.fraction * gpu.window_sec / work_sec for gpu in gpus)
        if all(gpu.is_alone for gpu in gpus):
            min_busy_by_nvml = min(1 - (1 - gpu.fraction) * gpu.window_sec / work_sec for gpu in gpus)
            min_busy = max(min_busy, min_busy_by_nvml)
    if on_cpu:
        device_is_limit = model_share * first.training_sec / first.batches >= _MIN_CPU_WORK_SEC_PER_BATCH
    else:
        device_is_limit = min_busy >= _MIN_BUSY_FRACTION
    if device_is_limit and model_share >= _MIN_BUSY_FRACTION:
        return _compute_bound(ranks, gpus, shares, mfu, on_cpu, in_16_bits)
    if max(max_busy, min_busy) < _MAX_LAUNCH_BOUND_FRACTION:
        return _launch_bound(first.step_time_ms, shares, max_busy * working_fraction)
    return None


def _passes_share(shares: dict[str, float]) -> float:
    return sum(shares.get(name, 0.0) for name in ("forward", "backward", "passes"))


def _compute_bound(
    ranks: Sequence[Tally],
    gpus: Sequence[GPULoad],
    shares: dict[str, float],
    mfu: float | None,
    on_cpu: bool,
    in_16_bits: bool,
) -> Finding:
    device = "CPU" if on_cpu else "GPU"
    passes_share = _passes_share(shares)
    samples_per_sec = rates.count_rates(ranks).get("samples_per_sec")
    message = f"The {device} is the limit"
    if samples_per_sec:
        message += f", at {rounded(samples_per_sec)} samples/s"
    message += ": forward and backward "
    if len(ranks) > 1:
        message += "(with the exchange of gradients) "
    message += (
        f"take {passes_share:.0%} of a step, the optimizer {shares['optimizer']:.0%}, "
        f"and waiting for data {shares['data_wait']:.0%}."
    )
    if mfu is not None:
        message += f" MFU is {mfu:.0%}."
    sm_active_pct, tensor_active_pct = _activity_while_busy_pct(gpus)

    # Forward and backward hold fixed costs too: the exchange of gradients, and the overhead of each operator.
    if len(ranks) > 1 and shares.get("backward", 0) > _MAX_BACKWARD_RATIO * shares.get("forward", 0):
        message += (
            " Backward takes far longer than the usual twice forward, so much of it is the exchange, or a wait for "
            "a slower rank."
        )
        fixes = [
            Fix("raise-batch-size", "A larger batch spreads the exchange over more samples."),
            TrainerFix(
                "set-argument",
                "With accumulate_grad_batches, the ranks exchange gradients less often.",
                otherwise="With gradient accumulation under no_sync(), the ranks exchange gradients less often.",
            ),
        ]
    elif sm_active_pct is not None and sm_active_pct < 100 * _MIN_FULL_SM_SHARE:
        text = (
            f"But its kernels are too small to fill it: while it is busy, {sm_active_pct:.0f}% of its SMs are active. "
            "So a larger batch is cheap."
        )
        fixes = [Fix("raise-batch-size", text)]
    else:
        normal = f"That is normal: once the operators fill the {device}, their time grows with the batch."
        larger = "While the operators are small, a larger batch still pays."
        if len(ranks) == 1 and mfu is not None and mfu >= _FULL_MFU:
            gain = 1 / passes_share - 1
            larger = f"Expect no more than about {gain:.0%} from a larger batch, which spreads the rest of the step."
        fixes = [Fix("none", normal), Fix("raise-batch-size", larger)]
    remedies = ["torch.compile"]
    if not in_16_bits and not on_cpu:
        remedies.append("16-bit precision")
    if ranks[0].padded_tokens > 1.1 * ranks[0].tokens:
        remedies.append("less padding")
    if not in_16_bits and tensor_active_pct is not None and tensor_active_pct < _MAX_IDLE_TENSOR_PCT:
        fixes.append(Fix("set-argument", "Its tensor cores are idle: they need TF32 or 16-bit precision."))
    fixes += [Fix("change-code", f"For more speed, try {' or '.join(remedies)}."), MEASURE_WITH_TUNE]
    evidence = {**_as_evidence(shares), "samples_per_sec": samples_per_sec, "mfu": mfu}
    evidence |= {"sm_active_pct": sm_active_pct, "tensor_active_pct": tensor_active_pct}
    return new_finding("compute-bound", message, fixes, evidence)


def _activity_while_busy_pct(gpus: Sequence[GPULoad]) -> tuple[float | None, float | None]:
    """Return that of the SMs and of the tensor cores, on the GPU where it is highest."""
    if not gpus or any(None in (gpu.sm_active_pct, gpu.tensor_active_pct) or not gpu.fraction for gpu in gpus):
        return None, None
    sm_pct = max((gpu.sm_active_pct or 0.0) / gpu.fraction for gpu in gpus)
    tensor_pct = max((gpu.tensor_active_pct or 0.0) / gpu.fraction for gpu in gpus)
    return min(sm_pct, 100.0), min(tensor_pct, 100.0)


def _step_blocked(thread: ThreadUse, ranks: Sequence[Tally]) -> Finding:
    asleep_fraction = 1 - thread.work_awake_share
    step_time_ms = ranks[0].step_time_ms
    message = (
        f"The training thread is asleep for {asleep_fraction:.0%} of each {rounded(step_time_ms)} ms step, and not for "
        "want of data. So computing is not the limit."
    )
    suspects = "a sleep, a lock, a file, the network or another thread"
    if len(ranks) > 1:
        suspects = f"the exchange of gradients, {suspects}"
    fix = Fix("inspect", f"Look for what the step waits for: {suspects}.")
    evidence = {"asleep_fraction": asleep_fraction, "step_time_ms": step_time_ms}
    return new_finding("step-blocked", message, [fix], evidence)


def _launch_bound(step_time_ms: float, shares: dict[str, float], busy_fraction: float) -> Finding:
    message = (
        f"The GPU was busy for only {busy_fraction:.0%} of each {rounded(step_time_ms)} ms step, and data is not the "
        f"cause ({shares['data_wait']:.0%} waiting for it). The host doesn't hand it work fast enough."
    )
    fixes = [
        Fix("raise-batch-size", "A larger batch is nearly free: raise it."),
        Fix(
            "change-code",
            "For fewer, larger kernels, try torch.compile or a fused optimizer, and keep .item(), .cpu() and Python "
            "loops out of the step.",
        ),
        MEASURE_WITH_TUNE,
    ]
    if shares["other"] > 0.3:
        text = f"Callbacks, logging and the loop itself take {shares['other']:.0%} of a step: log less."
        fixes.insert(0, Fix("change-code", text))
    evidence = {"busy_fraction": busy_fraction, "step_time_ms": step_time_ms, **_as_evidence(shares)}
    return new_finding("launch-bound", message, fixes, evidence)


def _as_evidence(shares: dict[str, float]) -> dict[str, float]:
    return {f"{name}_fraction": share for name, share in shares.items()}
