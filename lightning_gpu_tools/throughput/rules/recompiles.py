"""A function that torch.compile compiles again and again."""

from collections.abc import Sequence

from lightning_gpu_tools.core.codes import new_finding
from lightning_gpu_tools.core.finding import Finding, Fix
from lightning_gpu_tools.core.recompiled import Recompiled
from lightning_gpu_tools.core.units import counted, format_duration

# A healthy run recompiles for evaluation, for a last batch, and once more to make a size dynamic.
_MIN_COUNT = 4
_MIN_FIT_SHARE = 0.1


def recompiling(functions: Sequence[Recompiled], fit_sec: float) -> Finding | None:
    """``fit_sec`` is the length of the whole fit if that is known, and else its time so far."""
    costly = [
        each
        for each in functions
        if each.hit_limit or (each.times >= _MIN_COUNT and each.seconds >= _MIN_FIT_SHARE * fit_sec)
    ]
    if not costly:
        return None
    worst = max(costly, key=lambda each: (each.hit_limit, each.seconds))
    function = f"{worst.function} ({worst.location})" if worst.location else worst.function
    message = f"torch.compile has recompiled {function} {counted(worst.times, 'time')}, which took "
    message += f"{format_duration(worst.seconds)}."
    if worst.hit_limit:
        message += " It has reached its limit, so from now on such calls run uncompiled."
    message += f" The guard that failed last is `{worst.guard}`."
    if "size" in worst.guard or "stride" in worst.guard:
        fix = Fix("change-code", "Pad the batches to a few fixed shapes, or compile with dynamic=True.")
    else:
        fix = Fix("change-code", "Keep that value in a tensor, or use it outside the compiled code.")
    evidence = {
        "function": worst.function,
        "count": worst.times,
        "location": worst.location,
        "guard": worst.guard,
        "compile_sec": worst.seconds,
        "hit_limit": worst.hit_limit,
    }
    show_all = Fix("inspect", "TORCH_LOGS=recompiles shows each guard.")
    return new_finding("recompiling", message, [fix, show_all], evidence)
