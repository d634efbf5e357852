"""Times a trial's batches, writes its result, and then holds the process until the command ends it."""

import math
import os
import threading
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from lightning_gpu_tools.core import fit_plan
from lightning_gpu_tools.core.fit_plan import FitPlan
from lightning_gpu_tools.core.phases import TRAINING, WAITING, Phase, total_sec
from lightning_gpu_tools.devices import host_memory
from lightning_gpu_tools.runtime import batches
from lightning_gpu_tools.runtime.batch_counter import BatchCounter
from lightning_gpu_tools.runtime.compilation import compiled_graphs
from lightning_gpu_tools.runtime.engine import Engine, EngineContext
from lightning_gpu_tools.runtime.error_boundary import optional
from lightning_gpu_tools.runtime.step_clock import StepClock, TimedSteps
from lightning_gpu_tools.tune import messages
from lightning_gpu_tools.tune.messages import COMPARED_BATCHES, Profile, Result, Script, Timing
from lightning_gpu_tools.tune.rules.steady import Batch, SteadyWindow
from lightning_gpu_tools.tune.trial import files, loaders, request, script
from lightning_gpu_tools.tune.trial.profile import StepProfiler

_READ_INTERVAL_SEC = 0.1
_PROFILED_STEPS = 3
_HASHED_VALUES = 4096  # of each tensor
_MAX_SETTLE_SEC = 2.0
_LONG_EPOCH_SEC = 600.0  # whose start counts for nothing


@dataclass(frozen=True)
class TrialLoop:
    """What a trial asks of a training loop. ``describe`` completes what torch alone can tell of the script."""

    loaders: Callable[[], Sequence[Any]]
    optimizers: Callable[[], Sequence[Any]]
    plan: Callable[[], FitPlan]
    describe: Callable[[Script], Script]


class TrialEngine(Engine):
    """Rank 0 decides when the trial is over. The others keep its pace, and tell it of their samples and waits."""

    def __init__(self, context: EngineContext, loop: TrialLoop) -> None:
        super().__init__(context)
        self._loop = loop
        self._request = request.current()
        self._counter = BatchCounter(self.run.accelerator, self.run.draws, lambda text: None)
        self._window = SteadyWindow(self._request.steady_sec)
        self._script: Script | None = None
        self._batches = 0
        self._samples = 1
        self._samples_read = 0
        self._losses: list[Tensor] = []
        self._hashes: list[int] = []
        self._read_due_sec = 0.0
        self._result: Result | None = None
        self._profiler: StepProfiler | None = None
        self._profiled_steps = 0

    def start_training(self) -> None:
        script.switch_on()
        self._global_step = self.run.global_step
        self._max_steps = self._loop.plan().max_steps - 1  # a framework may save at its last
        self._graphs = compiled_graphs()
        self._clock = StepClock(self.run.accelerator.timeline, self.run.clock, self._add_finished)
        self.events.on_phase(self._clock.signal)
        self.events.around_step_parts(self._clock.enter, self._end_part)
        self.events.before_backward(self._keep_loss)
        self.events.before_training_ends(self._end_early)

    def before_batch(self, batch: Any, batch_idx: int) -> None:
        if self.run.batch_is_mistimed and not self._batches:  # a plain loop's first, which is seen only in part
            return
        samples = self._counter.count(batch).samples if self._loop.loaders() else None
        self._samples = samples or 1
        if self._script is None:
            self._script = self._describe(
                batch, counts_samples=samples is not None or self._counter.count_will_be_known
            )
            loader = self._script.loader
            if loader is not None:
                self._window.workers = loader.workers
                self._window.queued_batches = loader.workers * loader.prefetch_factor
        if self._batches < COMPARED_BATCHES:
            self._hashes.append(_hash(batch))

    def after_batch(self) -> None:
        ends_step = self.run.global_step != self._global_step
        graphs = compiled_graphs()
        self._clock.end_step(
            (self._batches, self._samples, ends_step, graphs != self._graphs or self.run.batch_is_mistimed)
        )
        self._global_step = self.run.global_step
        self._graphs = graphs
        self._batches += 1
        self._samples_read += self._samples
        if self._profiler is not None:
            self._profiled_steps += ends_step
            if self._profiled_steps == _PROFILED_STEPS:
                self._finish_profile()
        elif self.run.global_step >= self._max_steps and self.run.job.rank == 0:
            self._end_early()
        elif self.run.clock() >= self._read_due_sec:
            self._read_due_sec = self.run.clock() + _READ_INTERVAL_SEC
            self._clock.read_marks()
            if self.run.job.rank:
                self._tell_rank_0()
            elif self._window.is_complete:
                self._finish_timing(goes_on=self._request.profiles)

    def end_fit(self) -> None:
        self._end_early()

    def _end_part(self, phase: Phase) -> None:
        self._clock.enter(Phase.OPTIMIZER if phase is Phase.BACKWARD else Phase.WORK)

    def _keep_loss(self, loss: Any) -> None:
        if self._batches < COMPARED_BATCHES and isinstance(loss, Tensor):
            self._losses.append(loss.detach().float().mean())

    def _describe(self, batch: Any, *, counts_samples: bool) -> Script:
        plan = self._loop.plan()
        batches_left = fit_plan.batches_left(plan)
        is_known = math.isfinite(batches_left) and plan.time_allowed_sec is None
        seen = replace(
            script.describe(self.run, self._loop.loaders(), self._loop.optimizers(), batch),
            batches=batches_left + 1 if is_known else None,
            has_more_epochs=plan.max_epochs > plan.epoch + 1 and batches_left >= plan.batches_per_epoch,
            counts_samples=counts_samples,
        )
        return self._loop.describe(seen)

    def _add_finished(self, groups: list[TimedSteps]) -> None:
        for each in groups:
            _, samples, ends_step, is_unusual = each.note
            seconds = each.seconds
            times = total_sec(seconds, WAITING), seconds[Phase.FIRST_BATCH], seconds[Phase.OPTIMIZER] * ends_step
            self._window.add(Batch(samples, total_sec(seconds, TRAINING), *times, ends_step, is_unusual))

    def _tell_rank_0(self) -> None:
        messages.write(request.folder() / f"rank-{self.run.job.rank}", self._window.timing(math.inf))

    def _timing_of_job(self, own: Timing) -> Timing:
        ranks = [messages.read(request.folder() / f"rank-{rank}") or own for rank in range(self.run.job.world_size)]
        samples = sum(each.samples_per_sec * each.batch_sec for each in ranks) / self.run.ranks_sharing_a_batch
        wait_fraction = max(each.wait_fraction for each in ranks)
        return own._replace(samples_per_sec=samples / own.batch_sec, wait_fraction=wait_fraction)

    def _finish_timing(self, *, goes_on: bool) -> None:
        seen = self._script or script.describe(self.run, (), (), None)
        window = self._window
        training_loaders = self._loop.loaders()
        worker_bytes = host_memory.largest_child_bytes(
            os.getpid(), besides={each.pid for each in self.exchange.node_peers}
        )
        batches_per_epoch = self._loop.plan().batches_per_epoch
        timing = window.timing(batches_per_epoch)
        lacks_restart = window.workers and seen.has_more_epochs and not window.has_seen_epoch_start
        if timing and lacks_restart and not goes_on and batches_per_epoch * timing.batch_sec < _LONG_EPOCH_SEC:
            settle_sec = min(window.queued_batches * timing.batch_sec, _MAX_SETTLE_SEC)
            restart_sec = max(loaders.restart_sec(each, settle_sec) for each in training_loaders if each.num_workers)
            timing = window.timing(batches_per_epoch, restart_sec)
        self._result = Result(
            seen,
            timing and self._timing_of_job(timing),
            [float(each) for each in self._losses],
            self._hashes,
            self._samples_read + window.queued_batches * self._samples,
            worker_bytes if window.workers else None,
            bool(window.workers) and any(map(loaders.asks_which_worker, training_loaders)),
            profile=Profile(loaders.costliest_lines(), [], []) if self._request.profiles else None,
            loads_faster_again=self._request.profiles and any(map(loaders.loads_faster_again, training_loaders)),
            is_final=not goes_on,
        )
        files.remove_new_folders()
        messages.write(request.folder() / messages.RESULT, self._result)
        if not goes_on:
            _hold()
        self._profiler = StepProfiler(self.run.model, names_modules=not compiled_graphs())

    def _finish_profile(self) -> NoReturn:
        assert self._profiler is not None
        assert self._result is not None
        assert self._result.profile is not None
        self.run.accelerator.synchronize()
        files.remove_new_folders()
        profile = Profile(self._result.profile.loader_lines, *self._profiler.stop())
        messages.write(request.folder() / messages.RESULT, replace(self._result, profile=profile, is_final=True))
        _hold()

    def _end_early(self) -> NoReturn:
        if self._profiler is not None:
            self._finish_profile()
        if self.run.job.rank == 0:
            self._clock.catch_up()
            self._finish_timing(goes_on=False)
        _hold()


def _hold() -> NoReturn:
    """A process that ended would let its launcher's script run on."""
    while True:
        threading.Event().wait()


def _hash(batch: Any) -> int:
    value = 0
    for _, part in batches.walk(batch):
        with optional():  # such as a sparse tensor
            if isinstance(part, Tensor):
                flat = part.detach().reshape(-1)
                spread = flat[:: len(flat) // _HASHED_VALUES + 1].cpu().contiguous()
                value = zlib.crc32(spread.view(torch.uint8).numpy().tobytes(), value)
            elif isinstance(part, str | int | float):
                value = zlib.crc32(repr(part).encode(), value)
    return value
