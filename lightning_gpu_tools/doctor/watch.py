"""``watch``, the doctor for any torch loop, and the same for a whole process."""

import multiprocessing
import os
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any

from lightning_gpu_tools import startup
from lightning_gpu_tools.core import arguments, notices
from lightning_gpu_tools.core.errors import GPUToolsError
from lightning_gpu_tools.core.finding import Finding
from lightning_gpu_tools.integrations.torch_loop import watcher
from lightning_gpu_tools.integrations.torch_loop.run import EngineRequest
from lightning_gpu_tools.integrations.torch_loop.watcher import Watcher
from lightning_gpu_tools.runtime.finding_store import FindingStore

_NAME = "GPUDoctor"


class Watch:
    """What `watch` returns. Its attributes are those of the latest run, and are whole on rank 0."""

    def __init__(self, new_watcher: Callable[[FindingStore], Watcher]) -> None:
        self._new_watcher = new_watcher
        self._store = FindingStore()
        self._watcher: Watcher | None = None

    @property
    def findings(self) -> list[Finding]:
        """What was found, the costliest first."""
        return self._store.findings

    @property
    def run_dir(self) -> Path | None:
        """The folder of the record and the report. ``None`` if there was no training."""
        path = self._store.values.get("run_dir")
        return None if path is None else Path(path)

    def __enter__(self) -> "Watch":
        if self._watcher is not None:
            raise GPUToolsError("This watch() is already in use. Call it again for another.")
        self._store = FindingStore()
        self._watcher = self._new_watcher(self._store)
        self._watcher.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        finished = self._watcher
        assert finished is not None
        self._watcher = None
        finished.stop(error)
        if finished.has_seen_trainer and not finished.has_trained:
            notices.inform("watch() leaves a Lightning Trainer to the GPUDoctor among its callbacks.")
        elif not finished.has_trained:
            notices.inform(startup.NO_TRAINING)


def watch(
    output_dir: str | Path | None = None,
    *,
    total_steps: int | None = None,
    batch_size_fn: Callable[[Any], int] | None = None,
    tokens_fn: Callable[[Any], Any] | None = None,
    loggers: Iterable[Any] = (),
) -> Watch:
    """Return a context manager that gives any torch training loop ``GPUDoctor``'s verdict, record and report.

    It works with a plain loop, Fabric, Accelerate and ``transformers.Trainer``. Enter it on every rank, before the
    loop begins its pass over the DataLoader. It only watches.

    Args:
        output_dir: Where each run gets a new folder. By default ``gpu_doctor``, in Fabric's log folder or here.
        total_steps: The optimizer steps of the whole loop, for the time left. ``transformers.Trainer`` tells its own.
        batch_size_fn: Returns the number of samples in a batch, as for ``ThroughputMeter``.
        tokens_fn: Returns the number of tokens in a batch, as for ``ThroughputMeter``.
        loggers: Lightning's, or a ``SummaryWriter``. They get the metrics every 50 steps, and after each epoch.

    Example::

        with watch("runs", total_steps=len(loader)) as run:
            for inputs, targets in loader:
                loss_fn(model(inputs), targets).backward()
                optimizer.step()
                optimizer.zero_grad()
        print(run.run_dir, [finding.code for finding in run.findings])
    """
    folder = arguments.folder("output_dir", output_dir)
    counts = (
        arguments.function_of_batch("batch_size_fn", batch_size_fn),
        arguments.function_of_batch("tokens_fn", tokens_fn),
    )
    if total_steps is not None:
        total_steps = arguments.whole_number("total_steps", total_steps, minimum=1)
    adapted = list(map(_as_logger, loggers if isinstance(loggers, Iterable) else [loggers]))

    def new_watcher(store: FindingStore) -> Watcher:
        requests = partial(_requests, store, folder, *counts)
        return Watcher(_NAME, requests, has_block=True, total_steps=total_steps, loggers=adapted)

    return Watch(new_watcher)


def watch_fabric(store: FindingStore, output_dir: str | None, batch_size_fn: Any, tokens_fn: Any) -> None:
    """Watch from now on for a ``GPUDoctor`` among Fabric's callbacks, unless a ``watch()`` block does."""
    active = watcher.innermost()
    if active is not None and (active.has_block or active.is_exclusive or active.owner is store):
        return
    if active is not None and active.owner is not None:
        active.stop()
    requests = partial(_requests, store, output_dir, batch_size_fn, tokens_fn)
    new = Watcher(_NAME, requests, has_block=False)
    new.owner = store
    new.before_stop = lambda: None if new.has_trained else notices.inform(startup.NO_TRAINING)
    new.start()


def watch_process(_: object) -> None:
    """Watch all that the script trains, for ``lightning-gpu-tools run``."""
    whole = Watcher(_NAME, lambda: _requests(FindingStore(), None, None, None), has_block=False)
    whole.before_stop = partial(_say_if_idle, whole)
    whole.start()


def _requests(store: FindingStore, output_dir: str | None, batch_size_fn: Any, tokens_fn: Any) -> list[EngineRequest]:
    from lightning_gpu_tools.doctor import any_loop  # only in a process that trains

    return any_loop.requests(store, output_dir or startup.output_dir(), batch_size_fn, tokens_fn)


def _say_if_idle(whole: Watcher) -> None:
    """Of a job's processes, the script itself says so, or else rank 0. A launcher's children have done the work."""
    is_launcher = not whole.has_fetched and os.times().children_user > startup.MIN_CHILDREN_SEC
    speaks = os.environ.get(startup.WATCHED) == str(os.getpid()) or os.environ.get("RANK") == "0"
    is_child = multiprocessing.parent_process() is not None
    if speaks and not (whole.has_trained or whole.has_seen_trainer or is_launcher or is_child):
        notices.inform(startup.NO_TRAINING)


class _Scalars:
    def __init__(self, writer: Any) -> None:
        self._writer = writer

    def log_metrics(self, metrics: dict[str, float], step: int) -> None:
        for key, value in metrics.items():
            self._writer.add_scalar(key, value, step)


def _as_logger(logger: Any) -> Any:
    if hasattr(logger, "log_metrics"):
        return logger
    if hasattr(logger, "add_scalar"):
        return _Scalars(logger)
    raise arguments.refusal("loggers", logger, "a list of Lightning's loggers or of SummaryWriters")
