"""What to change about a loader that is too slow, within the cores and the memory that are free."""

import math
from typing import NamedTuple

from lightning_gpu_tools.core.finding import Fix
from lightning_gpu_tools.core.sizes import format_bytes
from lightning_gpu_tools.core.units import counted, format_duration
from lightning_gpu_tools.devices.readings import ASSUMED_WORKER_BYTES, LoaderSettings
from lightning_gpu_tools.throughput.rates import Tally

# Workers that use less of a core than this mostly wait, and several of them can share one.
_WAITING_CORE_SHARE = 0.5
_MAX_GROWTH_OF_WAITING_WORKERS = 4  # of their number, counted from at least 2
_MIN_CORES_FOR_WORKERS = 0.25  # that a rank which waits for data can spare of its own core
_HANDOVER_SEC = 0.003  # about what it takes to get a batch from a worker at all

_CHEAPER_SAMPLES = "Make a sample cheaper: decode, resize or tokenize once and cache it, or augment on the device."
_NEARER_DATA = (
    "Loading mostly waits, and computes little. If that is for storage, move the data to a local disk, or cache it."
)


class NodeResources(NamedTuple):
    """What one node has left for loader workers. The spare bytes leave a reserve."""

    ranks: int
    usable_cores: float
    idle_cores: float
    spare_ram_bytes: int
    spare_shared_bytes: int | None
    worker_bytes: int | None
    busy_cores: float = math.inf  # by anyone. Under a quota that is not the usable ones less the idle


class LoaderAdvice(NamedTuple):
    fixes: list[Fix]
    workers: int | None = None  # to change to
    limited_by: str | None = None


class _WorkerLimit(NamedTuple):
    more_workers: int  # for each rank
    resource: str
    reason: str


def advise(
    tally: Tally, loader: LoaderSettings | None, node: NodeResources, fetch_awake_share: float = 1.0
) -> LoaderAdvice:
    """Return the advice for a rank that waits for data. Its own thread computes for that share of a fetch."""
    if loader is None:
        use_workers = Fix("add-workers", "Prepare batches in other processes, as a DataLoader with num_workers does.")
        return LoaderAdvice([use_workers, Fix("speed-up-samples", _CHEAPER_SAMPLES)])
    wait_sec = tally.wait_fraction * tally.training_sec
    start_share = tally.first_batch_wait_sec / wait_sec
    if loader.workers and not loader.persistent_workers and start_share > 0.5:
        text = (
            f"{start_share:.0%} of the wait, {format_duration(tally.first_batch_wait_sec)} in all, is for workers to "
            "start, at each epoch. Pass persistent_workers=True."
        )
        return LoaderAdvice([Fix("add-workers", text, {"persistent_workers": True})])

    needed = math.ceil(max(loader.workers, 1) / max(1 - tally.wait_fraction, 0.01))
    core_share = _core_share_of_a_worker(tally, loader, node) if loader.workers else fetch_awake_share
    limit = min(_limit_of_cores(loader, node, core_share), *_limits_of_memory(loader, node))
    workers = min(needed, loader.workers + max(0, limit.more_workers))
    alternatives = _alternatives_to_workers(loader, wait_sec / tally.batches, core_share)
    if workers == loader.workers:
        no_room = Fix("none", f"There is no room for more loader workers: {limit.reason}.")
        return LoaderAdvice([no_room, *alternatives], None, limit.resource)

    text = f"Raise the DataLoader's num_workers from {loader.workers} to {workers}"
    limited_by = None
    if workers == needed:
        text += "; the free cores and RAM allow that."
    else:
        limited_by = limit.resource or None
        text += (
            f", which removes up to {_share_of_wait_removed(tally, loader, workers):.0%} of the wait. "
            f"It may take {needed} to keep up, but {limit.reason}."
        )
    if loader.iterable and workers > 1:
        text += " Each worker reads the whole of an IterableDataset, unless __iter__ shards by get_worker_info()."
    return LoaderAdvice([Fix("add-workers", text, {"num_workers": workers}), *alternatives], workers, limited_by)


def _alternatives_to_workers(loader: LoaderSettings, batch_wait_sec: float, core_share: float) -> list[Fix]:
    workers_wait = core_share < _WAITING_CORE_SHARE
    fixes = [Fix("speed-up-samples", _NEARER_DATA if workers_wait else _CHEAPER_SAMPLES)]
    if loader.workers and (workers_wait or batch_wait_sec < _HANDOVER_SEC):
        text = "For data in memory, try no workers: the time goes into the handover."
        fixes.append(Fix("reduce-workers", text, {"num_workers": 0}))
    return fixes


def _share_of_wait_removed(tally: Tally, loader: LoaderSettings, workers: int) -> float:
    # In steps. Without workers, the wait is at least the time that a batch takes to load.
    load_time = loader.workers if loader.workers else tally.wait_fraction
    return min(1.0, (1 - load_time / workers) / tally.wait_fraction)


def _core_share_of_a_worker(tally: Tally, loader: LoaderSettings, node: NodeResources) -> float:
    """Return an upper bound, since other processes may have kept the cores busy too."""
    workers_cores = node.busy_cores / node.ranks - (1 - tally.wait_fraction)
    return min(1.0, max(0.0, workers_cores) / loader.workers)


def _limit_of_cores(loader: LoaderSettings, node: NodeResources, core_share: float) -> _WorkerLimit:
    unclaimed_cores = node.usable_cores - node.ranks * (1 + loader.workers)  # each rank needs one for itself
    cores = counted(math.ceil(node.usable_cores), "core")
    reason = f"the job has {cores} for {counted(node.ranks, 'rank')}"
    if node.idle_cores < unclaimed_cores:
        reason = f"only {node.idle_cores:.1f} of {cores} stood idle"
    more_workers = int(min(unclaimed_cores, node.idle_cores) + 0.5) // node.ranks
    if core_share < _WAITING_CORE_SHARE:
        fitting = int(max(node.usable_cores / node.ranks - 1, _MIN_CORES_FOR_WORKERS) / max(core_share, 0.01))
        most = _MAX_GROWTH_OF_WAITING_WORKERS * max(loader.workers, 2)
        if fitting > most > loader.workers + more_workers:
            return _WorkerLimit(most - loader.workers, "", "what they wait for may not serve so many at once")
        more_workers = max(more_workers, min(fitting, most) - loader.workers)
    return _WorkerLimit(more_workers, "cores", reason)


def _limits_of_memory(loader: LoaderSettings, node: NodeResources) -> list[_WorkerLimit]:
    def limit(resource: str, title: str, spare_bytes: int, each_bytes: int) -> _WorkerLimit:
        reason = f"{title} has {format_bytes(spare_bytes)} to spare, and each takes about {format_bytes(each_bytes)}"
        return _WorkerLimit(spare_bytes // (each_bytes * node.ranks), resource, reason)

    queue_bytes = max(loader.prefetch_factor * loader.batch_bytes, 1)
    limits = [limit("ram", "RAM", node.spare_ram_bytes, (node.worker_bytes or ASSUMED_WORKER_BYTES) + queue_bytes)]
    if node.spare_shared_bytes is not None:
        limits.append(limit("shared-memory", "/dev/shm", node.spare_shared_bytes, queue_bytes))
    return limits
