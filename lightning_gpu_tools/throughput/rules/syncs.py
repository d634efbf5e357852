"""A line that makes the host wait for the GPU in each step, after which the GPU has to wait for the host."""

from collections.abc import Sequence

from lightning_gpu_tools.core.code_line import CodeLine
from lightning_gpu_tools.core.codes import new_finding
from lightning_gpu_tools.core.finding import Finding, Fix
from lightning_gpu_tools.core.units import rounded
from lightning_gpu_tools.throughput.rules.bottleneck import SpeedWindow

_MIN_LOST_FRACTION = 0.1
_MIN_LINE_FRACTION = 0.02  # of a step
_MIN_WINDOW_SEC = 2.0  # NVML's readings lag by up to a second


def _idle_fraction(window: SpeedWindow) -> float:
    """Return a lower bound. NVML's window may hold pauses too, and other processes."""
    training_sec = window.tally.training_sec
    if not window.gpus or training_sec < _MIN_WINDOW_SEC:
        return 0.0
    return 1 - max(gpu.fraction * gpu.window_sec for gpu in window.gpus) / training_sec


def leaves_gpu_idle(window: SpeedWindow) -> bool:
    return _idle_fraction(window) >= _MIN_LOST_FRACTION


def device_sync(window: SpeedWindow, lines: Sequence[CodeLine]) -> Finding | None:
    """``lines`` are those in which the host was seen waiting. It could have used that time to stay ahead of the GPU."""
    lines = [each for each in lines if each.step_share >= _MIN_LINE_FRACTION]
    waiting_fraction = sum(each.step_share for each in lines)
    idle_fraction = _idle_fraction(window)
    lost_fraction = min(waiting_fraction, idle_fraction)
    if lost_fraction < _MIN_LOST_FRACTION:
        return None
    speedup = 1 / (1 - min(lost_fraction, 0.5))  # at best, the host and the GPU overlap wholly
    first, *others = lines
    message = (
        f"The host waits for the GPU in {first}, for {first.step_share:.0%} of each "
        f"{rounded(window.tally.step_time_ms)} ms step"
    )
    if others:
        message += f", and in {', '.join(each.location for each in others)}"
    message += (
        f". The GPU's queue is then empty, and it stands idle for {idle_fraction:.0%} of the time. Without such waits, "
        f"a training step would be up to {speedup:.1f}x faster."
    )
    fixes = [
        Fix(
            "change-code",
            "Keep values on the GPU, as with loss.detach(), and read them only every 50 steps or so. Copy to the GPU "
            "from pinned memory, with non_blocking=True.",
        ),
        Fix("inspect", "Any later .item(), .cpu() or print of a tensor in the step would wait in its place."),
    ]
    evidence = {
        "count": len(lines),
        "location": first.location,
        "waiting_fraction": waiting_fraction,
        "idle_fraction": idle_fraction,
        "speedup": speedup,
    }
    return new_finding("device-sync", message, fixes, evidence)
