"""Runs one batch size on every rank at once, and measures its memory and its speed."""

import statistics
import time
from contextlib import suppress
from typing import NamedTuple

import torch

from lightning_gpu_tools.diagnosis.batch_fill import Fill
from lightning_gpu_tools.diagnosis.batch_result import Trial
from lightning_gpu_tools.diagnosis.batch_search import Measurement
from lightning_gpu_tools.diagnosis.loader_cost import Pace, pace
from lightning_gpu_tools.hardware.device_memory import REST, DeviceMemory, Peak, is_out_of_memory
from lightning_gpu_tools.hardware.processor import CoreWatch
from lightning_gpu_tools.sizes import MiB
from lightning_gpu_tools.sizing.feed import Batches, samples_in
from lightning_gpu_tools.sizing.ledger import Ledger, Taken
from lightning_gpu_tools.sizing.lockstep import together
from lightning_gpu_tools.sizing.sandbox import Sandbox
from lightning_gpu_tools.sizing.settings import Settings
from lightning_gpu_tools.sizing.steps import Timing, trained_bytes
from lightning_gpu_tools.trainer.batches import tensor_bytes
from lightning_gpu_tools.trainer.session import Member

# How long a rank that has left a step early waits for the others, at the least.
_STUCK_RANKS_TIMEOUT_SEC = 60.0
# By objective: the fewest and the most steps that are timed, and the time to aim for.
_TIMING = {"largest": (1, 5, 0.2), "fastest": (3, 30, 0.6)}
_BUCKET_BYTES = 25 * MiB  # DDP's
_BACKWARD_SHARE = 2 / 3  # of a step, in which DDP can exchange gradients unnoticed


class _Run(NamedTuple):
    """What one rank tells the others of its trial."""

    ran_out: bool
    step_sec: float = 0.0
    counted_samples: int | None = None
    declared_samples: int | None = None
    data_ended: bool = False
    timed_samples: int | None = None
    epoch_batches: float | None = None


class TrialOutcome(NamedTuple):
    """The same on every rank."""

    trial: Trial
    measurement: Measurement
    fill: Fill


class Trials:
    def __init__(self, member: Member, settings: Settings, sandbox: Sandbox, memory: DeviceMemory) -> None:
        self._session, self._sandbox, self._memory = member.session, sandbox, memory
        self._exchange, self._objective = member.session.exchange, settings.objective
        peers = self._session.node_peers
        self._cores = CoreWatch(peer.pid for peer in peers).usable_cores / len(peers)
        self._longest_trial_sec = 0.0
        self._batches: Batches | None = None
        self._exchange_sec = self._time_gradient_exchange()
        memory.release()
        self._exchange.all_gather(None)
        self._ledger = Ledger(member, settings, memory)

    def run(self, batch_size: int) -> TrialOutcome:
        started_sec, own_pace = time.monotonic(), Pace(0.0, waits_for_data=False)
        try:
            with self._sandbox.trial(batch_size):
                runs = self._run_together(batch_size)
                if not (ran_out := any(each.ran_out for each in runs)):
                    own_pace = self._pace(max(each.step_sec for each in runs))
        finally:
            self._batches = None
            self._memory.release()
        self._longest_trial_sec = max(self._longest_trial_sec, time.monotonic() - started_sec)
        slowest = max(Pace(*each) for each in self._exchange.all_gather(own_pace))
        self._ledger.measure_idle()  # only now is every rank idle
        usages = self._ledger.usages(self._taken)
        assert usages[0] is not None
        by_rank = self._exchange.all_gather([usages[0].peak_bytes - usages[0].parts["margin"], usages])
        rate = 0.0 if ran_out else sum(each.timed_samples or batch_size for each in runs) / slowest.batch_sec
        measurement = Measurement(batch_size, self._ledger.gauges([each for _, each in by_rank]), ran_out, rate)
        trial = Trial(batch_size, None, None, fits=False)
        if not ran_out:
            epoch_sec = runs[0].epoch_batches and runs[0].epoch_batches * slowest.batch_sec
            peak_bytes = max(each for each, _ in by_rank)
            trial = Trial(batch_size, peak_bytes, rate, measurement.fits, epoch_sec, slowest.waits_for_data)
        counts = [each.counted_samples for each in runs]
        counted = None if None in counts else min(count or 0 for count in counts)
        fill = Fill(batch_size, counted, runs[0].declared_samples, any(each.data_ended for each in runs))
        return TrialOutcome(trial, measurement, fill)

    def _run_together(self, batch_size: int) -> list[_Run]:
        by_rank = together(
            self._exchange,
            self._run_here,
            trouble=lambda run: f"ran out of memory in a trial at batch size {batch_size}" if run.ran_out else None,
            patience_sec=_STUCK_RANKS_TIMEOUT_SEC + 20 * self._longest_trial_sec,
        )
        return [_Run(*fields) for fields in by_rank]

    def _run_here(self) -> _Run:
        steps, peak = self._sandbox.steps, Peak()
        # With several ranks, a failure on one could leave the others in a collective of the step.
        cap_bytes = self._ledger.cap_bytes() if self._exchange.size == 1 else None
        try:
            with self._memory.watch_peak() as peak:
                batches, validation = self._sandbox.fetch()
                peak.end_stretch("fetch")
                with self._memory.capped(cap_bytes):
                    steps.run_heavy(batches, validation, peak.end_stretch)
                    self._first_timing = steps.time_ordinary(batches)
                    peak.end_stretch(REST)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self._taken = Taken(peak, steps.fixed_bytes(cut_short=True), ran_out=True)
            return _Run(ran_out=True)
        self._batches = batches
        costs = [each.cost for each in (*batches.each, *(validation.each if validation else ()))]
        batch_bytes = sum(each.cost.batch_bytes for each in batches.each)
        fixed = steps.fixed_bytes(cut_short=False)
        accumulation = self._session.trainer.accumulate_grad_batches
        self._taken = Taken(peak, fixed, peak.squeezed, costs, batch_bytes, accumulation)
        declared, ended = batches.loaders.declared_batch_size(), any(each.ended for each in batches.each)
        timed = samples_in(steps.timed_loaders(batches))
        return _Run(
            peak.squeezed,
            self._first_timing.step_sec,
            samples_in(batches.each),
            declared,
            ended,
            timed,
            batches.epoch_batches,
        )

    def _pace(self, slowest_step_sec: float) -> Pace:
        """Every rank times the same number of steps, since a step may hold a collective."""
        assert self._batches is not None
        (fewest, most, aim_sec), timings = _TIMING[self._objective], [self._first_timing]
        with suppress(Exception):  # such as a schedule that the step moves by hand, and that has ended
            for _ in range(1, max(fewest, min(most, int(aim_sec / slowest_step_sec)))):
                timings.append(self._sandbox.steps.time_ordinary(self._batches))
        step_sec, launch_sec = Timing(*map(statistics.median_low, zip(*timings, strict=True)))
        step_sec += max(0.0, self._exchange_sec - _BACKWARD_SHARE * step_sec) / self._taken.accumulation
        costs = [each.cost for each in self._sandbox.steps.timed_loaders(self._batches)]
        return pace(step_sec, launch_sec, costs, self._cores)

    def _time_gradient_exchange(self) -> float:
        """It also has NCCL take its buffers now, which it would put off until the first backward pass."""
        trainer, accelerator = self._session.trainer, self._session.accelerator
        if self._exchange.size == 1:
            return 0.0
        gradient_bytes = trained_bytes(trainer.lightning_module) if trainer.state.fn == "fit" else 0
        gradient_bytes = int(min(self._exchange.all_gather(gradient_bytes)))
        bucket = torch.zeros(max(1, min(gradient_bytes, _BUCKET_BYTES) // 4), device=accelerator.device)
        seconds = []
        for _ in range(3):
            started_sec = time.perf_counter()
            self._exchange.max_on_device(bucket)
            accelerator.synchronize()
            seconds.append(time.perf_counter() - started_sec)
        return min(seconds) * gradient_bytes / tensor_bytes(bucket)
