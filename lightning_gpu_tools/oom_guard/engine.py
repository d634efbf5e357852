"""Takes a few cheap readings during a run, and from them and the device explains the error that ends it."""

import math
import os
import signal
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from itertools import chain
from multiprocessing import connection
from typing import Any, Literal, NamedTuple

import psutil
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from lightning_gpu_tools.core import notices
from lightning_gpu_tools.core.finding import Finding, without_trainer
from lightning_gpu_tools.core.holder import Holder
from lightning_gpu_tools.devices import host_memory, oom_messages
from lightning_gpu_tools.devices.device_memory import GPUMemory, is_too_large
from lightning_gpu_tools.devices.oom_messages import Shortage, WorkerDeath
from lightning_gpu_tools.devices.readings import HostReading, fullest
from lightning_gpu_tools.oom_guard.oom_log import for_log
from lightning_gpu_tools.oom_guard.rules.killed_worker import HostFacts, LoaderQueue, worker_killed
from lightning_gpu_tools.oom_guard.rules.memory_growth import (
    KEPT_READINGS,
    MemoryHistory,
    MemoryReading,
    with_known_growth,
)
from lightning_gpu_tools.oom_guard.rules.oom_advice import Moment, RunFacts, moment_in
from lightning_gpu_tools.oom_guard.rules.out_of_memory import out_of_memory
from lightning_gpu_tools.oom_guard.split.cutting import samples_in
from lightning_gpu_tools.runtime.batches import tensor_bytes, tensors
from lightning_gpu_tools.runtime.engine import Engine, EngineContext
from lightning_gpu_tools.runtime.error_boundary import optional
from lightning_gpu_tools.runtime.finiteness import local_tensor
from lightning_gpu_tools.runtime.holders import HolderSearch

# Reading the allocator takes about 0.2 ms. So after the first batches, the gap between readings grows to a limit.
_READING_GAP_GROWTH_SEC = 0.05
_MAX_READING_GAP_SEC = 0.5
_HOST_INTERVAL_SEC = 1.0
_KEPT_HOST_READINGS = 10
_WORKER_EXIT_TIMEOUT_SEC = 1.0
_MAX_NAMED_HOLDERS = 3
_MIN_HOLDER_SHARE = 0.05  # of this process's tensors


class LoopState(NamedTuple):
    """What only the loop can tell. It is read only after an error, and a loop leaves out what it doesn't know."""

    stage: Literal["training", "validation", "test", "prediction"] = "training"
    step: int | None = None  # where the loop counts optimizer steps otherwise than the RunContext
    epoch: int | None = None
    optimizers: Sequence[Optimizer] = ()
    loaders: Sequence[Any] = ()  # of the running stage
    loop: object = None  # which refers to all else
    owners: Sequence[object] = ()  # whose attributes may hold tensors, besides the model's
    evaluation_batch_idx: int | None = None
    is_full_precision: bool = True
    could_split: bool = False
    is_terminating: bool = False  # the job was told to end, which kills its loader workers too


class OOMExplainer(Engine):
    """Adds the cause to an out-of-memory error, or to the error of a killed loader worker."""

    def __init__(self, context: EngineContext, read_loop: Callable[[], LoopState] = LoopState) -> None:
        super().__init__(context)
        self._read_loop = read_loop
        self._card: GPUMemory | None = None
        if not self.run.accelerator.is_cpu and GPUMemory.is_supported_by(self.run.accelerator):
            self._card = GPUMemory(self.run.accelerator, self.run.sampler)
        self._process = psutil.Process()
        self._training = MemoryHistory()
        self._evaluation = MemoryHistory()
        self._batch: Any = None
        self._batch_idx: int | None = None  # of training
        self._is_in_batch = False
        self._smallest_batch_bytes = 0
        self._reading_due_sec = 0.0
        self._host_readings: deque[HostReading] = deque(maxlen=_KEPT_HOST_READINGS)
        self._kills_before = host_memory.kernel_kills()
        shared = host_memory.shared_memory_capacity()
        self._foreign_shared_bytes = shared.used_bytes if shared else 0

    def setup(self) -> None:
        sampler = self.run.sampler
        subscription = sampler.subscribe(
            _HOST_INTERVAL_SEC, host_pids=[os.getpid()], on_host=self._host_readings.append
        )
        self.cleanup.callback(sampler.unsubscribe, subscription)

    def before_batch(self, batch: Any, batch_idx: int) -> None:
        self._batch_idx = batch_idx
        self._begin_batch(batch, self._training)

    def after_batch(self) -> None:
        self._batch = None
        self._is_in_batch = False

    def before_evaluation_batch(self, batch: Any) -> None:
        self._begin_batch(batch, self._evaluation)

    def after_evaluation_batch(self, batch_idx: int) -> None:
        self._batch = None
        self._is_in_batch = False

    def explain(self, error: BaseException, in_child: bool) -> None:
        if getattr(error, "finding", None) is not None:  # it is one of this package's
            return
        finding = self.final_finding(error)
        if finding is None or (finding.evidence.get("is_unconfirmed") and finding.evidence["cause"] == "unknown"):
            return
        if not self.run.has_trainer:
            finding = without_trainer(finding)
        _attach(finding, error)
        if in_child:
            self.store.report_from_any_child(finding)
        else:
            self.store.report(finding)
        if self.run.job.world_size > 1:
            notices.inform(str(finding))  # now, since the launcher may end this rank before it prints its traceback
            self.end_job(error)

    def end_job(self, error: BaseException) -> None:
        """See to it that the other ranks end too, where the loop's launcher doesn't."""

    def is_shortage(self, error: BaseException) -> bool:
        """Return whether the error is for lack of memory. An ambiguous one is, if a smaller batch has run."""
        return is_too_large(error, smaller_ran=0 < self._smallest_batch_bytes < tensor_bytes(self._batch))

    def diagnose(self, error: BaseException, *, ends_run: bool = False) -> Finding | None:
        """Return the cause of an error that is about memory. Call this while the failed batch's tensors are alive."""
        loop = self._read_loop()
        batch_idx = None
        if self._is_in_batch:
            batch_idx = self._batch_idx if loop.stage == "training" else loop.evaluation_batch_idx
        if self.is_shortage(error):
            shortage = self._read_shortage(error)
            facts = self._read_run(loop, batch_idx)
            with optional():
                facts = _with_holders(facts, self._find_holders(loop, shortage, error, ends_run), shortage)
            finding = out_of_memory(shortage, facts, _moment(loop, error))
        else:
            death = None if loop.is_terminating else _worker_death(error)
            if death is None:
                return None
            finding = worker_killed(death, self._read_host(loop))
        finding = with_known_growth(finding, [each for _, each in self.run.findings])
        job = self.run.job
        step = self.run.global_step if loop.step is None else loop.step
        where = {"rank": job.rank, "node": job.node_rank, "step": step, "batch_idx": batch_idx}
        finding = replace(finding, evidence=finding.evidence | where)
        return for_log(finding, job.rank if job.world_size > 1 else None)

    def final_finding(self, error: BaseException) -> Finding | None:
        """Return the finding for the error that ends the run."""
        return self.diagnose(error, ends_run=True)

    def _begin_batch(self, batch: Any, history: MemoryHistory) -> None:
        self._batch = batch
        self._is_in_batch = True
        history.batches += 1
        now_sec = self.run.clock()
        if history.readings >= KEPT_READINGS and now_sec < self._reading_due_sec:
            return
        gap_sec = _READING_GAP_GROWTH_SEC * max(1, history.readings - KEPT_READINGS)
        self._reading_due_sec = now_sec + min(gap_sec, _MAX_READING_GAP_SEC)
        batch_bytes = tensor_bytes(batch)
        if not 0 < self._smallest_batch_bytes < batch_bytes:
            self._smallest_batch_bytes = batch_bytes
        history.add(MemoryReading(history.batches, max(0, self._held_bytes() - batch_bytes), batch_bytes))

    def _history_of(self, loop: LoopState) -> MemoryHistory:
        return self._training if loop.stage == "training" else self._evaluation

    def _held_bytes(self) -> int:
        accelerator = self.run.accelerator
        if self._card is not None:
            return self._card.allocated_bytes()
        if accelerator.has("current_allocated_memory"):  # MPS
            return int(accelerator.module.current_allocated_memory())
        return self._process.memory_info().rss if accelerator.is_cpu else 0

    def _read_shortage(self, error: BaseException) -> Shortage:
        """Complete the error's own figures. Those are of the very moment, so they come before any that are read now."""
        accelerator = self.run.accelerator
        is_host = isinstance(error, MemoryError) or accelerator.is_cpu
        told = next(oom_messages.shortages_in(str(error)), Shortage("host" if is_host else "device"))
        if told.memory == "host":
            ram = host_memory.ram_capacity()
            held_bytes = self._process.memory_info().rss
            room_bytes = host_memory.room_under_ulimit_bytes()
            return told._replace(
                total_bytes=ram.total_bytes,
                free_bytes=ram.free_bytes,
                allocated_bytes=held_bytes,
                own_bytes=max(held_bytes, host_memory.job_bytes([os.getpid()])),
                allowed_bytes=None if room_bytes is None else held_bytes + room_bytes,
            )
        if self._card is None or told.gpu not in (None, accelerator.device.index or 0):
            return told
        try:
            return self._card.completed(told)
        except RuntimeError:  # a card that is full can refuse even a context
            return told

    def _model_tensors(self, loop: LoopState) -> dict[str, list[Any]]:
        model = self.run.model
        return {
            "weight": [*model.parameters(), *model.buffers()],
            "gradient": [each.grad for each in model.parameters()],
            "optimizer_state": list(_state_values(loop.optimizers)),
        }

    def _find_holders(self, loop: LoopState, shortage: Shortage, error: BaseException, ends_run: bool) -> list[Holder]:
        device_type = "cpu" if shortage.memory == "host" else self.run.accelerator.device.type
        counted = chain(*self._model_tensors(loop).values(), tensors(self._batch))
        search = HolderSearch(device_type, counted, closed=[loop.loop, self.run])
        return search.holders(self.run.model, loop.owners, error, reads_callers=ends_run)

    def _read_run(self, loop: LoopState, batch_idx: int | None) -> RunFacts:
        device_type = self.run.accelerator.device.type
        model_bytes = {}
        for name, group in self._model_tensors(loop).items():
            on_device = (each for each in group if isinstance(each, Tensor) and each.device.type == device_type)
            model_bytes[name] = sum(tensor_bytes(local_tensor(each)) for each in on_device)
        history = self._history_of(loop)
        earlier_batches = history.batches - 1 if self._is_in_batch else history.batches
        return RunFacts(
            place=_place(loop, batch_idx) if self._is_in_batch else "outside a batch",
            model_bytes=model_bytes,
            leak=max(filter(None, (self._training.leak(), self._evaluation.leak())), default=None),
            samples=samples_in(self._batch),
            batch_bytes=tensor_bytes(self._batch) or None,
            usual_batch_bytes=history.usual_batch_bytes(earlier_batches),
            is_full_precision=loop.is_full_precision,
            could_split=loop.could_split,
        )

    def _read_host(self, loop: LoopState) -> HostFacts:
        host = reduce(fullest, list(self._host_readings), host_memory.HostReader().read([os.getpid()]))
        kills = host_memory.kernel_kills()
        history = self._history_of(loop)
        loader = max(loop.loaders, key=lambda each: getattr(each, "num_workers", 0), default=None)
        queue = None
        if isinstance(loader, DataLoader):
            batch_size = getattr(loader.batch_sampler, "batch_size", None)
            queue = LoaderQueue(
                loader.num_workers, loader.prefetch_factor or 2, batch_size, history.latest_batch_bytes()
            )
        return HostFacts(
            host=host,
            process_bytes=host_memory.proportional_bytes(self._process),
            foreign_shared_bytes=self._foreign_shared_bytes,
            kernel_kills=None if kills is None or self._kills_before is None else kills - self._kills_before,
            ranks=len(self.exchange.node_peers),
            loader=queue,
            has_had_batch=history.batches > 0 or loop.evaluation_batch_idx is not None,
        )


def _with_holders(facts: RunFacts, holders: list[Holder], shortage: Shortage) -> RunFacts:
    min_bytes = _MIN_HOLDER_SHARE * (shortage.allocated_bytes or math.inf)
    large = [each for each in holders if each.size_bytes >= min_bytes]
    kept_bytes = sum(each.size_bytes for each in large if each.is_kept)
    return facts._replace(holders=large[:_MAX_NAMED_HOLDERS], kept_bytes=kept_bytes)


def _moment(loop: LoopState, error: BaseException) -> Moment | None:
    codes = (frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__))
    if moment_in(" ".join(f"{each.co_filename} {each.co_name}" for each in codes)) == "loading":
        return "loading"
    return None if loop.stage == "training" else "evaluation"


def _place(loop: LoopState, batch_idx: int | None) -> str:
    place = f"in a {loop.stage} batch" if batch_idx is None else f"in {loop.stage} batch {batch_idx}"
    return place if loop.epoch is None else f"{place} of epoch {loop.epoch}"


def _state_values(optimizers: Sequence[Optimizer]) -> Iterator[Any]:
    for optimizer in optimizers:
        for state in optimizer.state.values():
            yield from state.values() if isinstance(state, dict) else [state]


def _worker_death(error: BaseException) -> WorkerDeath | None:
    if not isinstance(error, RuntimeError | OSError | EOFError):
        return None
    told = oom_messages.worker_death_in(f"{error.__cause__} {error}")
    if (told and told.end) or os.name == "nt":
        return told
    # A worker that dies while it hands over a batch shows as a broken connection, with no word of its signal.
    exit_codes = _worker_exit_codes(error)
    for pid, code in exit_codes.items():
        if -code == signal.SIGKILL:
            return WorkerDeath(pid, "killed")
        if -code == signal.SIGBUS:
            return WorkerDeath(pid, "bus-error")
    return None if exit_codes else told


def _worker_exit_codes(error: BaseException) -> dict[int, int]:
    """Return those of the workers that have ended, by pid, if the error came from waiting for a loader's batch."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code.co_name == "_try_get_data")
    workers = [worker for frame in frames for worker in getattr(frame.f_locals.get("self"), "_workers", ())]
    if workers:
        with suppress(RuntimeError):  # torch's handler raises wherever this thread is when a worker ends
            connection.wait([worker.sentinel for worker in workers], _WORKER_EXIT_TIMEOUT_SEC)
            time.sleep(0.05)  # its pipe closes a moment before it has an exit code
    return {worker.pid: worker.exitcode for worker in workers if worker.exitcode}


def _attach(finding: Finding, error: Any) -> None:
    """Add a finding to an error, which keeps its type and its first words, since other tools know it by those."""
    error.finding = finding
    if len(error.args) == 1 and isinstance(error.args[0], str):
        error.args = (f"{error.args[0].rstrip()}\n\n{finding}",)
    elif isinstance(error, OSError) and error.strerror:
        error.strerror += f"\n\n{finding}"
    elif not error.args:
        error.args = (str(finding),)
    elif hasattr(error, "add_note"):  # NumPy's makes its text from its arguments
        error.add_note(str(finding))
