"""Follows one rank's training steps, and sums up those that the device has finished.

This code runs in every step, when the model's work has emptied the caches. So it makes few calls.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from lightning_gpu_tools.core.phases import TRAINING, WAITING, WARM_UP_STEPS, Phase, total_sec
from lightning_gpu_tools.runtime.batch_counter import BatchCounter, Counts
from lightning_gpu_tools.runtime.compilation import compiled_graphs
from lightning_gpu_tools.runtime.run_context import RunContext
from lightning_gpu_tools.runtime.step_clock import StepClock, TimedSteps, summed
from lightning_gpu_tools.runtime.step_events import StepEvents
from lightning_gpu_tools.throughput.cpu_use import CPUUseRecorder
from lightning_gpu_tools.throughput.flops.estimator import FlopEstimator, FlopModel
from lightning_gpu_tools.throughput.loop_info import LoopInfo
from lightning_gpu_tools.throughput.rates import FitTimes, Tally
from lightning_gpu_tools.throughput.step_parts import StepParts

FlopsPerBatch = float | Callable[[Any], float]

_MAX_BATCHES_IN_A_STEP = 10_000
# Splitting a step into its parts takes six more marks. Where steps are short, one in a few stands for all.
_SHORT_STEP_SEC = 0.02
_SPLIT_ONE_IN = 13
_UNSEEN_BATCH = Counts(samples=None)
_recorded_operators = torch._C._autograd._get_sequence_nr


class _Step(NamedTuple):
    batches: tuple[tuple[Counts, FlopModel | float], ...]  # each with its FLOPs, or with what will predict them
    is_split: bool
    operators: int  # that autograd has recorded
    is_steady: bool = True  # it could be counted, and no warm-up, compilation, FLOP count or lack of memory slowed it
    ran_out_of_memory: bool = False
    held_up_number: int | None = None  # its number, if it held up the other ranks for a reason unknown to them


@dataclass(eq=False)
class StepLog:
    """A step is one optimizer step, with all its accumulated batches. The finished ones are added to ``times``."""

    run: RunContext
    events: StepEvents
    loop: LoopInfo
    counter: BatchCounter
    times: FitTimes
    cpu: CPUUseRecorder
    say_once: Callable[[str], None]
    flops_per_batch: FlopsPerBatch | None
    adds_samples: bool  # to the run's count
    on_steady_steps: Callable[[list[TimedSteps], Tally], None]

    def __post_init__(self) -> None:
        accelerator = self.run.accelerator
        self._sees_batches = not self.loop.fetches_own_batches("training")
        self._sees_parts = self._sees_batches and accelerator.times_own_work
        if not self._sees_batches and self.run.has_trainer:
            self.say_once(
                "training_step fetches its own batches, so samples, tokens and the parts of a step are left out."
            )
        elif self._sees_batches and not self._sees_parts:
            self.say_once(
                f"{accelerator.device} has no timing events, so steps are timed on the host, and data wait and "
                "the parts of a step are left out."
            )
        self.steps = 0  # that the host has queued
        self.clock = StepClock(accelerator.timeline, self.run.clock, self._add_finished)
        self.times.seconds = self.clock.seconds
        is_manual = self.loop.is_manual()
        self.flops = FlopEstimator(self.run.model, self.say_once, is_manual, self.loop.has_operator_profiler)
        if not (self._sees_batches or self.run.has_trainer):  # a step runs up to the next, so a count might never end
            self.flops.count_only_in_warm_up()
        self.parts = StepParts(self.run, self.clock)
        self.events.on_phase(self.clock.signal)
        self.events.around_step_parts(self.parts.begin, self.parts.end)
        self.events.before_backward(self.parts.before_backward)
        if is_manual:
            self.events.after_optimizer_step(self._count_manual_step)
        # Of the epoch, the batch and the step in progress.
        self._trains = True
        self._model_has_flops = False
        self._counts: Counts | None = None
        self._given_flops: float | None = None
        self._manual_steps = 0
        self._batches: list[tuple[Counts, FlopModel | float]] = []
        self._counts_flops = False
        self._lacks_count = False
        self._ran_out_of_memory = False
        self._splits = True
        # From before them.
        self._global_step = self.run.global_step
        self._graphs = compiled_graphs()
        self._operators = _recorded_operators()
        self._splits_all = True
        self._must_split = False
        self._round_began_sec = self.run.clock()
        # Since they were last taken.
        self._queued_before = (0, 0, 0)
        self.newly_timed = Tally()
        self._held_up_steps: list[int] = []

    def before_batch(self, batch: Any, batch_idx: int) -> Counts | None:
        """Return the batch's counts, or ``None`` if it trains nothing."""
        if batch_idx == 0 or not self.times.epochs:
            self._begin_epoch()
        if not self._trains:
            return None
        self.cpu.end_fetch()
        # Counted now, since the step may take the batch apart. It is added up later, since the step may not run.
        counts = self._counts = self.counter.count(batch) if self._sees_batches else _UNSEEN_BATCH
        if counts.samples is None and self.counter.count_will_be_known:
            self._lacks_count = True
        given: Any = self.flops_per_batch
        if given is None and self._model_has_flops:
            given = self.run.model.flops_per_batch
        if given is None:
            self._given_flops = None
            self.parts.count = self.flops.begin_batch(counts.shapes, self.steps)
            if self.parts.count is not None:
                self._counts_flops = True
        else:
            self._given_flops = float(given(batch) if callable(given) else given)
        self.parts.is_active = self._splits or self._counts_flops
        return counts

    def _begin_epoch(self) -> None:
        self.times.epochs += 1
        self.counter.begin_pass()
        self.cpu.restart()
        self._model_has_flops = hasattr(self.run.model, "flops_per_batch")
        self._trains = self.loop.trains_this_epoch()
        self.flops.begin_epoch()

    def _count_manual_step(self) -> None:
        self._manual_steps += 1

    def after_batch(self) -> bool:
        """Return whether the batch has ended a step."""
        # A manual step may bypass global_step, and a wrapped optimizer may take no hooks.
        optimizer_steps = self._manual_steps or self.run.global_step - self._global_step
        ends_step = optimizer_steps != 0
        self._manual_steps = 0
        self._global_step = self.run.global_step
        if self.parts.is_active:
            self.parts.end_batch()
        self.cpu.end_work()
        if not self._trains:
            self.clock.read_marks()
            return False
        if self.run.batch_is_mistimed:
            self._lacks_count = True
            self.flops.count = None
        if self.run.batch_ran_out_of_memory:
            self._ran_out_of_memory = True
            self.flops.count = None  # it would hold half a step, or several attempts
        counts = self._counts
        self._counts = None
        if counts is None:  # the batch was None, and got no before_batch
            self._batches.append((Counts(), 0.0))
        elif self._given_flops is None:
            self._batches.append((counts, self.flops.end_batch(counts.shapes, optimizer_steps)))
        else:
            self._batches.append((counts, self._given_flops))
        if ends_step:
            self._end_step()
        elif len(self._batches) > _MAX_BATCHES_IN_A_STEP:  # or the clock's marks would pile up for ever
            raise RuntimeError(f"no optimizer has stepped in {_MAX_BATCHES_IN_A_STEP:,} batches")
        else:
            self.clock.end_batch_within_step()
        return ends_step

    def _end_step(self) -> None:
        operators = _recorded_operators()
        step = _Step(tuple(self._batches), self._splits, operators - self._operators)
        self._operators = operators
        graphs = compiled_graphs()
        holds_up_ranks = self._ran_out_of_memory or graphs != self._graphs
        if holds_up_ranks or self._counts_flops or self._lacks_count or self.steps < WARM_UP_STEPS:
            number = self.steps if holds_up_ranks and self.steps >= WARM_UP_STEPS else None
            step = step._replace(is_steady=False, ran_out_of_memory=self._ran_out_of_memory, held_up_number=number)
            self._graphs = graphs
            self._counts_flops = self._lacks_count = self._ran_out_of_memory = False
        self.clock.end_step(step)
        if self.adds_samples:
            for counts, _ in self._batches:
                self.run.add_samples(counts.samples)
        self._batches.clear()
        self.steps += 1
        self._splits = self._splits_all or self._must_split
        if self.steps % _SPLIT_ONE_IN == 0:
            now_sec = self.run.clock()
            self._splits = True
            self._splits_all = now_sec - self._round_began_sec > _SPLIT_ONE_IN * _SHORT_STEP_SEC
            self._round_began_sec = now_sec

    def split_every_step(self, must_split: bool) -> None:
        """Call this between steps."""
        self._must_split = must_split
        self._splits |= must_split

    def end_validation(self) -> None:
        self._graphs = compiled_graphs()  # what it compiled has slowed no training step
        self.clock.catch_up()
        self.times.add_validation()
        self.cpu.restart()

    def take_queued(self) -> Tally:
        """Return the steps and samples that the host has queued since the last call."""
        steps, samples, uncounted_batches = self._queued_before
        self._queued_before = (self.steps, self.run.samples, self.run.uncounted_batches)
        if self.run.uncounted_batches > uncounted_batches:
            return Tally(self.steps - steps, samples=None)
        return Tally(self.steps - steps, samples=self.run.samples - samples)

    def take_timed(self) -> tuple[Tally, list[int]]:
        """Return the steady steps since the last call, and the numbers of the steps that held up other ranks."""
        taken = self.newly_timed, sorted(self._held_up_steps)
        self.newly_timed = Tally()
        self._held_up_steps = []
        return taken

    def _add_finished(self, groups: list[TimedSteps]) -> None:
        times = self.times
        steady = []
        for group in groups:
            if group.note.is_steady:
                steady.append(group)
                continue
            tally = self.tally([group])
            times.untimed = times.untimed.plus(tally)
            if group.note.ran_out_of_memory:
                times.out_of_memory = times.out_of_memory.plus(tally)
            if group.note.held_up_number is not None:
                self._held_up_steps.append(group.note.held_up_number)
        if steady:
            tally = self.tally(steady)
            times.timed = times.timed.plus(tally)
            self.newly_timed = self.newly_timed.plus(tally)
            self.on_steady_steps(steady, tally)

    def tally(self, groups: list[TimedSteps]) -> Tally:
        steps = batches = samples = tokens = padded_tokens = 0
        flops = flops_sec = 0.0
        has_samples = True
        for group in groups:
            steps += group.steps
            for counts, _ in group.note.batches:
                batches += group.steps
                if counts.samples is None:
                    has_samples = False
                else:
                    samples += group.steps * counts.samples
                if counts.token_counts:  # these have arrived with their step
                    tokens += group.steps * counts.tokens()
                padded_tokens += group.steps * counts.padded_tokens
            step_flops = _flops(group.note)
            if step_flops is not None:
                flops += group.steps * step_flops
                flops_sec += total_sec(group.seconds, TRAINING)
        seconds = summed([group.seconds for group in groups])
        split = [group for group in groups if self._sees_parts and group.note.is_split and group.seconds[Phase.FORWARD]]
        split_seconds = summed([[0.0] * len(Phase), *(group.seconds for group in split)])
        sees_transfer = self._sees_parts and self.run.has_trainer and not self.run.accelerator.is_cpu
        return Tally(
            steps=steps,
            batches=batches,
            samples=samples if has_samples else None,
            tokens=tokens,
            padded_tokens=padded_tokens,
            training_sec=total_sec(seconds, TRAINING),
            data_wait_sec=total_sec(seconds, WAITING) if self._sees_parts else None,
            first_batch_wait_sec=seconds[Phase.FIRST_BATCH],
            transfer_sec=seconds[Phase.TRANSFER] if sees_transfer else None,
            flops=flops,
            flops_sec=flops_sec,
            split_steps=sum(group.steps for group in split),
            least_busy_sec=sum(group.least_busy_sec for group in split),
            forward_sec=split_seconds[Phase.FORWARD],
            backward_sec=split_seconds[Phase.BACKWARD] if self.run.has_trainer else None,
            optimizer_sec=split_seconds[Phase.OPTIMIZER],
            other_sec=split_seconds[Phase.WORK],
            longest_wait_sec=max(group.longest_sec[phase] for group in groups for phase in WAITING),
            longest_transfer_sec=max(group.longest_sec[Phase.TRANSFER] for group in groups),
            longest_other_sec=max((group.longest_sec[Phase.WORK] for group in split), default=0.0),
        )


def _flops(step: _Step) -> float | None:
    total = 0.0
    for counts, source in step.batches:
        flops = source if isinstance(source, float) else source.predict(counts.shapes)
        if flops is None:
            return None
        total += flops
    return total
