"""What the engines of one run share, and the events of a run that concern all of them."""

import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from torch import nn

from lightning_gpu_tools.core.finding import Finding
from lightning_gpu_tools.devices import processor
from lightning_gpu_tools.devices.accelerator import Accelerator
from lightning_gpu_tools.devices.sampler import Sampler
from lightning_gpu_tools.runtime.draws import Draws, UnknownDraws
from lightning_gpu_tools.runtime.engine import Engine
from lightning_gpu_tools.runtime.reporter import Reporter

Clock = Callable[[], float]  # in seconds, from any start


@dataclass(frozen=True)
class Job:
    """This process's place in its job."""

    rank: int = 0
    local_rank: int = 0
    node_rank: int = 0
    world_size: int = 1


class RunContext:
    """An integration makes one for each run, adds the engines, and tells it how the run goes.

    Attributes:
        stage: ``"fit"``, ``"validate"``, ``"test"`` or ``"predict"``.
        clock: The host's. Engines read no other, so a test can set the time.
        cpu_clock: The CPU time of the thread that reads it.
        run_queue_clock: The time that this thread has waited for a core. It takes some 20 microseconds to read.
        draws: An integration sets this before it adds engines.
        first_step: The `global_step` at which training began, once it has.
        global_step: The optimizer steps up to the end of the latest batch.
        samples: Those that this rank has trained on, without those of its `uncounted_batches`.
        ranks_sharing_a_batch: More than one under tensor parallelism.
        batch_ran_out_of_memory: The latest training batch did at first, or its update was dropped for that.
        batch_is_mistimed: The loop learnt too late that the latest batch had begun, or that it trained nothing.
        has_trainer: Otherwise the loop is the script's own, and advice must not name a Trainer's arguments.
        meter: The engine that counts samples. Without one, an engine that needs them counts them.
        findings: Those of all engines, each with its `elapsed_sec`.
        on_finding: For the doctor. A finding may come from any thread.
    """

    def __init__(
        self,
        model: nn.Module,
        accelerator: Accelerator,
        reporter: Reporter,
        job: Job,
        stage: str = "fit",
        clock: Clock = time.perf_counter,
    ) -> None:
        self.model = model
        self.accelerator = accelerator
        self.reporter = reporter
        self.job = job
        self.stage = stage
        self.clock = clock
        self.cpu_clock: Clock = time.thread_time
        self.run_queue_clock: Clock = processor.run_queue_sec
        self.draws: Draws = UnknownDraws()
        self.sampler = Sampler(clock)
        self.engines: list[Engine] = []
        self.first_step: int | None = None
        self.global_step = 0
        self.samples = 0
        self.uncounted_batches = 0
        self.ranks_sharing_a_batch = 1
        self.epoch_finished = False
        self.has_finished = False
        self.batch_ran_out_of_memory = False
        self.batch_is_mistimed = False
        self.has_trainer = True
        self.meter: Engine | None = None
        self.findings: list[tuple[float, Finding]] = []
        self.on_finding: Callable[[Finding], object] | None = None
        self._began_sec = clock()
        self._has_unreported_batches = False
        self._reporting: list[Engine] = []
        self._syncing: list[Engine] = []

    def elapsed_sec(self) -> float:
        return self.clock() - self._began_sec

    def add_samples(self, samples: int | None) -> None:
        if samples is None:
            self.uncounted_batches += 1
        else:
            self.samples += samples

    def add(self, engine: Engine) -> None:
        self.engines.append(engine)
        engine.store.listener = self._note_finding
        engine.store.has_trainer = self.has_trainer
        engine.setup()

    def start_training(self, global_step: int) -> None:
        """Call this before the engines' own ``start_training``."""
        self.first_step = self.global_step = global_step
        self._reporting = [each for each in self.engines if each.handles("read") or each.handles("aggregate")]
        self._syncing = [each for each in self.engines if each.handles("sync_ranks")]

    def start_batch(self) -> None:
        """Call this before the engines' ``before_batch``."""
        self.epoch_finished = False
        self.batch_ran_out_of_memory = self.batch_is_mistimed = False

    def end_batch(self, log_step: int | None) -> None:
        """Call this after the engines' ``after_batch``, with the step at which to log metrics, if any."""
        self._has_unreported_batches = True
        if self.reporter.reports.pending:
            self.reporter.reports.settle()
        if log_step is not None:
            self._log(log_step)
        for engine in self._syncing:
            engine.boundary.run_even_if_failed(engine.sync_ranks, False)

    def end_epoch(self, log_step: int) -> None:
        self.epoch_finished = True
        if self._has_unreported_batches:
            self._log(log_step)

    def end_training(self, log_step: int) -> None:
        if self.has_finished or self.first_step is None:
            return
        self.has_finished = True
        self._leave_findings_to_doctor()
        self._log(log_step, final=True)
        self.reporter.reports.finish(ranks_keep_step=True)
        for engine in self._syncing:
            engine.boundary.run_even_if_failed(engine.sync_ranks, True)

    def fail(self, error: BaseException, in_child: bool) -> None:
        for engine in self.engines:
            engine.attempt(engine.explain, error, in_child)
        for engine in self.engines:
            engine.attempt(engine.on_error, error, in_child)

    def final_metrics(self) -> dict[str, float]:
        """Collect what is left after an error. An engine or the device may be in any state, and no rank is asked."""
        self._leave_findings_to_doctor()
        metrics: dict[str, float] = {}
        for engine in self.engines:
            if engine.exchange.size == 1 and not engine.failed:
                with suppress(Exception):
                    metrics |= engine.final_metrics()
        return metrics

    def close(self, *, tells_parent: bool = True) -> None:
        """Release all that the engines have set up, even if one of them raises."""
        with ExitStack() as stack:
            stack.callback(self._drop_references)
            for engine in self.engines:
                stack.callback(engine.boundary.run_even_if_failed, engine.store.end, tells_parent)
                stack.callback(engine.boundary.run_even_if_failed, engine.cleanup.close)

    def _drop_references(self) -> None:
        """Without these cycles, the model is freed with the script's last reference to it."""
        self.engines = self._reporting = self._syncing = []
        self.on_finding = self.reporter.on_metrics = self.meter = None
        self.reporter.reports.pending.clear()

    def _note_finding(self, finding: Finding) -> None:
        self.findings.append((self.elapsed_sec(), finding))
        listener = self.on_finding
        if listener is not None:
            listener(finding)

    def _log(self, step: int, *, final: bool = False) -> None:
        self._has_unreported_batches = False
        if self._reporting:
            self.reporter.log_step(self._reporting, max(step, 0), final=final)

    def _leave_findings_to_doctor(self) -> None:
        for engine in self.engines:
            if engine.is_under_doctor:
                engine.store.silence()
