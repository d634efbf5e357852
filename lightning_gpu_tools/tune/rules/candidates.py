"""Picks the next change to try, from where the time goes under the changes that have been kept."""

import math
from collections.abc import Iterator
from typing import Protocol

from lightning_gpu_tools.devices.readings import ASSUMED_WORKER_BYTES
from lightning_gpu_tools.tune.messages import Script, Timing
from lightning_gpu_tools.tune.rules.trials import Trial
from lightning_gpu_tools.tune.settings import Changes

_MIN_SHARE = 0.03  # of a step, for a part to be worth a trial
_MIN_WAIT_SHARE = 0.05
_MAX_WAIT_SHARE = 0.8  # above this, a faster step brings next to nothing
_SHORT_BATCH_SEC = 0.01  # so short that the handover from a worker counts
_MAX_WAITING_WORKERS = 32  # beyond the cores
_NEARLY_LINEAR = 0.8
_MIN_COMPILED_FIT_SEC = 60.0


class Progress(Protocol):
    """A search, which updates these between two candidates."""

    script: Script
    cores: int  # for each rank
    kept: Changes
    trials: list[Trial]

    @property
    def best(self) -> Trial: ...

    def pass_over(self, changes: Changes, reason: str) -> None: ...


def candidates(search: Progress) -> Iterator[Changes]:
    """Yield what to add to the kept changes. The cheap and the likely come first, since time may run out."""
    for name, value in search.script.needing_trainer.items():
        search.pass_over({name: value}, "only a Trainer's can be set without an edit")
    yield from _of_loader(search)
    yield from _of_threads(search)
    for stage in (_of_arithmetic, _of_compiler):
        before = dict(search.kept)
        if search.best.timing.wait_fraction < _MAX_WAIT_SHARE:
            yield from stage(search)
        if search.kept != before:  # the loader may no longer keep up
            yield from _of_loader(search)


def larger_batches(search: Progress) -> Iterator[Changes]:
    size = search.script.values.get("batch_size", 0)
    for factor in (2, 4) if size and search.script.counts_samples else ():
        if _fits_in_memory(search, {"batch_size": factor * size}):
            yield {"batch_size": factor * size}


def _value(search: Progress, name: str) -> int:
    return search.kept.get(name, search.script.values[name]) or 0


def _waits(search: Progress) -> bool:
    return search.best.timing.wait_fraction >= _MIN_WAIT_SHARE


def _of_loader(search: Progress) -> Iterator[Changes]:
    if "num_workers" not in search.script.values:
        return
    yield from _persistent_workers(search)
    yield from _more_workers(search)
    yield from _persistent_workers(search)
    workers = _value(search, "num_workers")
    if workers > search.cores and ("num_workers" not in search.kept or "threads" in search.kept):
        yield {"num_workers": search.cores}
    if workers and "num_workers" not in search.kept:
        timing = search.best.timing
        if timing.batch_sec < _SHORT_BATCH_SEC or timing.epoch_start_fraction >= _MIN_SHARE:
            needing_workers = {"persistent_workers": False, "prefetch_factor": None}
            yield {"num_workers": 0} | {name: off for name, off in needing_workers.items() if _value(search, name)}
    if _value(search, "num_workers") and _waits(search):
        deeper = {"prefetch_factor": 2 * (_value(search, "prefetch_factor") or 2)}
        if _fits_in_memory(search, deeper):
            yield deeper
    if not search.script.on_cpu and not _value(search, "pin_memory"):
        yield {"pin_memory": True}


def _persistent_workers(search: Progress) -> Iterator[Changes]:
    restarts = _value(search, "num_workers") and not _value(search, "persistent_workers")
    if restarts and search.best.timing.epoch_start_fraction >= _MIN_SHARE:
        yield {"persistent_workers": True}


def _more_workers(search: Progress) -> Iterator[Changes]:
    """Go up to the cores at first. Workers that wait for storage share cores, which shows as a linear gain."""
    growth = 2
    while _waits(search):
        workers = _value(search, "num_workers")
        timing = search.best.timing
        count = _enough_workers(search, timing, growth)
        if count <= workers or not _fits_in_memory(search, {"num_workers": count}):
            return
        yield {"num_workers": count}
        if not _value(search, "num_workers"):
            yield from _first_workers_with_help(search, count)
        if _value(search, "num_workers") != count:
            return
        speedup = search.best.timing.samples_per_sec / timing.samples_per_sec
        growth = 4 if speedup > _NEARLY_LINEAR * count / max(workers, 1) else 2


def _enough_workers(search: Progress, timing: Timing, growth: int) -> int:
    workers = _value(search, "num_workers")
    needed = math.ceil(max(workers, 1) / max(1 - timing.wait_fraction, 0.01))
    count = min(needed, max(growth * workers, search.cores, 2), max(search.cores, _MAX_WAITING_WORKERS))
    while count > workers + 1 and _short_memory(search, {"num_workers": count}):
        count -= 1
    return count


def _first_workers_with_help(search: Progress, count: int) -> Iterator[Changes]:
    """Workers may lose by their start in each epoch, by the cores that they take, or by repeating a stream."""
    script = search.script
    is_stream = script.loader is not None and script.loader.iterable
    changes: Changes = {"num_workers": 1 if is_stream else count}
    if script.has_more_epochs:
        changes["persistent_workers"] = True
    yield changes
    threads = _value(search, "threads")
    if script.on_cpu and threads > 1 and not _value(search, "num_workers"):
        yield changes | {"threads": max(1, min(threads, search.cores) - changes["num_workers"])}


def _of_threads(search: Progress) -> Iterator[Changes]:
    threads = _value(search, "threads")
    if threads > search.cores or (search.script.on_cpu and 2 * threads <= search.cores):
        yield {"threads": search.cores}
    threads = _value(search, "threads")
    while threads > 1 and (search.script.on_cpu or _waits(search)):
        threads = min(threads, search.cores) // 2 or 1
        yield {"threads": threads}
        if _value(search, "threads") != threads:
            return


def _of_arithmetic(search: Progress) -> Iterator[Changes]:
    yield from _switched_on(search, "precision", "channels_last")
    if "channels_last" in search.kept:  # without which 16 bits may not pay
        yield from _switched_on(search, "precision")
    if "precision" not in search.kept:
        yield from _switched_on(search, "tf32")
    yield from _switched_on(search, "cudnn.benchmark")
    if search.best.timing.optimizer_fraction >= _MIN_SHARE:
        yield from _switched_on(search, "fused")


def _of_compiler(search: Progress) -> Iterator[Changes]:
    batches = search.script.batches
    for changes in _switched_on(search, "torch.compile"):
        if batches is not None and batches * search.best.timing.batch_sec < _MIN_COMPILED_FIT_SEC:
            search.pass_over(changes, "the fit is too short to repay it")
        else:
            yield changes


def _switched_on(search: Progress, *names: str) -> Iterator[Changes]:
    for name in names:
        if name in search.script.switches and name not in search.kept:
            changes = {name: search.script.switches[name]}
            yield changes
            if name not in search.kept:
                yield from _with_more_workers(search, changes)


def _with_more_workers(search: Progress, changes: Changes) -> Iterator[Changes]:
    """A step that got faster shows no gain if it only waits longer for the workers."""
    latest = search.trials[-1]
    if latest.failure or latest.changes != search.kept | changes or "num_workers" not in search.script.values:
        return
    added_wait = latest.timing.wait_fraction - search.best.timing.wait_fraction
    more = {"num_workers": _enough_workers(search, latest.timing, growth=2)}
    has_more = 0 < _value(search, "num_workers") < more["num_workers"]
    if added_wait >= _MIN_WAIT_SHARE and has_more and not _short_memory(search, more):
        yield changes | more


def _fits_in_memory(search: Progress, changes: Changes) -> bool:
    short = _short_memory(search, changes)
    if short:
        search.pass_over(changes, f"it would leave too little {short}")
    return not short


def _short_memory(search: Progress, changes: Changes) -> str | None:
    """Forecast which memory the workers and their queues would use up, from the best trial so far."""
    script = search.script
    best = search.best
    assert script.loader is not None
    assert best.result is not None
    batch_bytes = script.loader.batch_bytes

    def workers_and_queue_bytes(values: Changes) -> tuple[int, float]:
        growth = values["batch_size"] / script.values["batch_size"] if "batch_size" in values else 1
        return values["num_workers"], values["num_workers"] * (values["prefetch_factor"] or 2) * batch_bytes * growth

    workers, queue_bytes = workers_and_queue_bytes(script.values | search.kept)
    new_workers, new_queue_bytes = workers_and_queue_bytes(script.values | search.kept | changes)
    shared_bytes = script.ranks * (new_queue_bytes - queue_bytes)
    worker_bytes = max(best.result.worker_bytes or 0, ASSUMED_WORKER_BYTES)  # they grow as they touch shared pages
    if shared_bytes > best.spare_shared_bytes:
        return "/dev/shm"
    return (
        "RAM" if shared_bytes + script.ranks * (new_workers - workers) * worker_bytes > best.spare_ram_bytes else None
    )
