"""Sets what the ranks used in a trial against the ceilings."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from lightning_gpu_tools.finding import Finding
from lightning_gpu_tools.sizes import format_bytes

MemoryKind = Literal["device-memory", "host-memory"]


class Usage(NamedTuple):
    """One process's use of one pool of memory: a card, a node's RAM, or its ``/dev/shm``.

    It carries its ceiling, so that all ranks reach the same verdict even if they were given different ones.
    """

    pool: str
    total_bytes: int
    free_bytes: int  # of the whole pool, while every rank was idle
    idle_bytes: int
    floor_bytes: int  # what doesn't grow with the batch: weights, gradients and optimizer state
    peak_bytes: int
    ceiling_share: float | None = None
    ceiling_bytes: int | None = None


class Gauge(NamedTuple):
    """A use of memory that must stay under a bound."""

    kind: MemoryKind
    name: str
    used_bytes: int
    floor_bytes: int
    ceiling_bytes: int
    others_bytes: int = 0  # the part of the use that is not this job's
    fatal_bytes: int | None = None  # past this nothing raises: the kernel kills


def gauges(kind: MemoryKind, name: str, ranks: Sequence[Usage], *, per_process: bool, fatal: bool) -> list[Gauge]:
    """A share bounds the whole pool. A size bounds each process or the whole job, and the pool still bounds that."""
    pools = defaultdict(list)
    for usage in ranks:
        pools[usage.pool].append(usage)
    result = []
    for sharers in pools.values():
        total_bytes = sharers[0].total_bytes
        idle_bytes, floor_bytes, peak_bytes = _sums(sharers)
        others_bytes = total_bytes - min(each.free_bytes for each in sharers) - idle_bytes
        result.append(
            Gauge(
                kind,
                name,
                used_bytes=others_bytes + peak_bytes,
                floor_bytes=others_bytes + floor_bytes,
                ceiling_bytes=int(total_bytes * min(each.ceiling_share or 1.0 for each in sharers)),
                others_bytes=max(0, others_bytes),
                fatal_bytes=total_bytes if fatal else None,
            )
        )
        for bounded in [[each] for each in sharers] if per_process else [sharers]:
            if sizes := [each.ceiling_bytes for each in bounded if each.ceiling_bytes]:
                _, floor_bytes, peak_bytes = _sums(bounded)
                result.append(Gauge(kind, name, peak_bytes, floor_bytes, min(sizes)))
    return result


def fullest(gauges: Iterable[Gauge]) -> Gauge:
    return max(gauges, key=lambda gauge: gauge.used_bytes / gauge.ceiling_bytes)


def does_not_fit(batch_size: int, gauge: Gauge, *, ran_out: bool, weight_bytes: int, total_bytes: int) -> Finding:
    """Why the smallest batch is too large. ``ran_out``: the trial was cut short, so its need is not known."""
    own_bytes = gauge.used_bytes - gauge.others_bytes
    room_bytes = max(0, gauge.ceiling_bytes - gauge.others_bytes)
    need = "more" if ran_out else format_bytes(own_bytes)
    message = (
        f"A batch of {batch_size} does not fit: the ceiling leaves this job {format_bytes(room_bytes)} of "
        f"{gauge.name}, and it needs {need}. The weights alone take {format_bytes(weight_bytes)}."
    )
    if gauge.others_bytes > total_bytes / 10 and own_bytes <= gauge.ceiling_bytes:
        cause, advice = "other-processes", "Wait for them or stop them, or move to another device."
        message += f" Other processes hold {format_bytes(gauge.others_bytes)}."
    elif gauge.kind == "host-memory":
        cause, advice = "job-too-large", "Raise host_ceiling, or lower the loader's num_workers or prefetch_factor."
    else:
        cause = "job-too-large"
        advice = "Raise the ceiling, or use less: mixed precision, activation checkpointing, or shorter samples."
    evidence = {
        "cause": cause,
        "batch_size": batch_size,
        "needed_bytes": None if ran_out else own_bytes,
        "room_bytes": room_bytes,
        "other_processes_bytes": gauge.others_bytes,
        "weight_bytes": weight_bytes,
    }
    return Finding("out-of-memory", "error", message, advice, evidence)


def _sums(ranks: Sequence[Usage]) -> tuple[int, int, int]:
    return (
        sum(each.idle_bytes for each in ranks),
        sum(each.floor_bytes for each in ranks),
        sum(each.peak_bytes for each in ranks),
    )
