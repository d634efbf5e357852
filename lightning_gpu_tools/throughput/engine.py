"""ThroughputMeter's engine: each rank logs its steps, and rank 0 joins them into metrics, findings and a summary."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from lightning_gpu_tools.core.phases import CHECKPOINTS, WARM_UP_STEPS, total_sec
from lightning_gpu_tools.core.recompiled import Recompiled
from lightning_gpu_tools.core.run_record import Speed
from lightning_gpu_tools.runtime.batch_counter import BatchCounter
from lightning_gpu_tools.runtime.batch_timer import BatchTimer
from lightning_gpu_tools.runtime.compilation import RecompileLog
from lightning_gpu_tools.runtime.engine import Engine, EngineContext
from lightning_gpu_tools.throughput import rates, summary
from lightning_gpu_tools.throughput.allocation import TimeLimitCheck
from lightning_gpu_tools.throughput.bucket_speeds import BucketLog, BucketSpeeds
from lightning_gpu_tools.throughput.costly_lines import CostlyLines
from lightning_gpu_tools.throughput.debug_settings import DebugSettings
from lightning_gpu_tools.throughput.evaluation import EvaluationTimer
from lightning_gpu_tools.throughput.flops import peak
from lightning_gpu_tools.throughput.line_namer import LineNamer
from lightning_gpu_tools.throughput.loop_info import LoopInfo
from lightning_gpu_tools.throughput.rates import FitTimes, Tally
from lightning_gpu_tools.throughput.rules import bottleneck, overheads, pauses, recompiles, slowdown, syncs
from lightning_gpu_tools.throughput.speed_trend import SpeedTrend
from lightning_gpu_tools.throughput.step_log import FlopsPerBatch, StepLog
from lightning_gpu_tools.throughput.time_left import Forecaster
from lightning_gpu_tools.throughput.windows import WINDOW_SEC, SpeedWindows

# Where steps are slow, the forecast and the samples of the stack should not have to wait for a logging step.
_EARLY_STEPS = {6, 8, 12, 16, 24, 32, 64, 128, 256, 512}
# Each value costs a logger about 50 us, which short steps would feel. So a step's parts wait for this much training.
_PARTS_INTERVAL_SEC = 1.0
_MIN_CPU_SHARE = 0.01
_REVISED_AT_RATIO = 1.1
_IMPOSSIBLE_MFU = 1.1  # a card may boost past its rated clock


class ThroughputEngine(Engine):
    """Takes `ThroughputMeter`'s arguments, and a `LoopInfo`. A plain torch loop needs only the context."""

    required_hooks = ("start_training", "before_batch", "after_batch")

    def __init__(
        self,
        context: EngineContext,
        batch_size_fn: Callable[[Any], int] | None = None,
        tokens_fn: Callable[[Any], int | Tensor] | None = None,
        flops_per_batch: FlopsPerBatch | None = None,
        peak_tflops: float | None = None,
        loop: LoopInfo = LoopInfo(),  # noqa: B008  it is frozen
    ) -> None:
        super().__init__(context)
        run = self.run
        self._loop = loop
        self._flops_per_batch = flops_per_batch
        self._peak_tflops = peak_tflops
        self._has_sought_peak = False
        self._counter = BatchCounter(run.accelerator, run.draws, self.say_once, batch_size_fn, tokens_fn)
        # In a fit, training has said what is in doubt about its batches.
        say_doubt = (lambda text: None) if run.stage == "fit" else self.say_once
        counter = BatchCounter(run.accelerator, run.draws, say_doubt, batch_size_fn, tokens_fn)
        self.evaluation = EvaluationTimer(run, loop, counter, self.say_once)
        self._times = FitTimes()
        self._windows = SpeedWindows(run, self.exchange, self.cleanup)
        self._debug_settings = DebugSettings(run, loop.has_costly_profiler)
        self._trend: SpeedTrend | None = None
        self._is_warm = False
        self._recompiles = RecompileLog()
        # The rest is rank 0's. The lists have an entry for each rank.
        self._latest_queued = [Tally()] * self.exchange.size
        self._latest_timed = [Tally()] * self.exchange.size
        self._all_timed = [Tally()] * self.exchange.size
        self._peaks_tflops: list[float | None] = [None] * self.exchange.size
        self._forecaster = Forecaster(self._times, loop.plan, self.say_once, announces=run.job.rank == 0)
        if not run.has_trainer:
            self._forecaster.end_setting = "watch(total_steps=...)"
        self._time_limit = TimeLimitCheck(self._times, loop, self.say_once)
        self._namer = LineNamer(self.store, self.summarize)
        self._report = self._namer.report
        self._reported_ratio = 0.0
        self._parts_due_sec = 0.0
        self._overheads_due_sec = WINDOW_SEC
        self._logged_checkpoints_sec = 0.0
        if run.meter is None:  # any later meter finds the samples counted
            run.meter = self

    def start_training(self) -> None:
        self._trend = SpeedTrend(self.run, self.exchange, self.cleanup, lambda groups: self._log.tally(groups))
        self._log: StepLog = StepLog(
            self.run,
            self.events,
            self._loop,
            self._counter,
            self._times,
            self._windows.cpu,
            self.say_once,
            flops_per_batch=self._flops_per_batch,
            adds_samples=self.run.meter is self,
            on_steady_steps=self._trend.add,
        )
        self.cleanup.callback(self._log.parts.end_batch)
        self._lines = CostlyLines(
            self.run, self._log, self.cleanup, lambda: self._windows.so_far(self._log.newly_timed)
        )
        self._buckets = None
        if self._loop.has_buckets() and not self.misses_ranks:
            self._buckets = BucketLog(BatchTimer(self))
        self._bucket_speeds = BucketSpeeds(self.exchange.size, self.run.ranks_sharing_a_batch)

    def before_batch(self, batch: Any, batch_idx: int) -> None:
        if not self._is_warm and self._log.steps == WARM_UP_STEPS - 1:
            self._end_warm_up(batch)
        counts = self._log.before_batch(batch, batch_idx)
        if self._buckets is not None and counts is not None:
            is_steady = self._is_warm and self._log.flops.count is None
            self._buckets.before_batch(self._loop.bucket_name(batch_idx), counts.samples, is_steady=is_steady)

    def after_batch(self) -> None:
        ends_step = self._log.after_batch()
        if self._buckets is not None:
            self._buckets.after_batch(ends_step=ends_step, ran_out_of_memory=self.run.batch_ran_out_of_memory)
        if ends_step and self._log.steps in _EARLY_STEPS:
            self._log.clock.read_marks()
            self._lines.check(None)
            if self._forecaster.announces:
                self._forecaster.seconds_left(self._log.clock.unread_steps)

    def _end_warm_up(self, batch: Any) -> None:
        self._is_warm = True
        loader = self._loop.loader_settings(batch)
        self._windows.start(loader)
        if self._trend is not None:
            self._trend.start(loader)
        self._debug_settings.look()
        if self.run.job.rank == 0:
            self._report(self._debug_settings.overridden())

    def count_checkpoint(self) -> None:
        """A checkpoint is being saved, perhaps of the weights alone."""
        if self._times.epochs:  # one from before training is not timed either
            self._times.checkpoints += 1

    def before_evaluation_batch(self, batch: Any) -> None:
        self.evaluation.before_batch(batch)
        if self.run.stage != "fit":
            self._windows.cpu.end_fetch()
            if not self._is_warm:
                self._end_warm_up(batch)

    def after_evaluation_batch(self, batch_idx: int) -> None:
        self.evaluation.after_batch(batch_idx)
        if self.run.stage != "fit":
            self._windows.cpu.end_work()

    def end_evaluation(self) -> None:
        if self._loop.is_sanity_check():
            self.attempt(self._end_sanity_check)
        elif self.exchange.size > 1 and not self.run.has_trainer:  # such a script often validates on one rank
            self.attempt(self._read_evaluation)
        else:
            self.run.reporter.log_outside_steps(self, self._read_evaluation, self._aggregate_evaluation)

    def _end_sanity_check(self) -> None:
        self.evaluation.end()
        self._times.sanity_batch_sec = self.evaluation.batch_sec

    def _read_evaluation(self) -> dict[str, Any]:
        if self.run.stage == "fit":
            self._log.end_validation()
        timed = self._share_of_job(self.evaluation.end())
        return {"timed": timed, "window": None if self.run.stage == "fit" else self._windows.read(timed, final=True)}

    def _aggregate_evaluation(self, readings: list[Any]) -> dict[str, float]:
        metrics = self.evaluation.aggregate([Tally(*reading["timed"]) for reading in readings])
        if self.run.stage != "fit":
            if self.evaluation.summary is not None:
                self.summarize(self.evaluation.summary)
            windows = self._windows.join([reading["window"] for reading in readings], final=True)
            self._report(*bottleneck.waits(windows, on_cpu=self.run.accelerator.is_cpu, step="a batch"))
            self._report(*self._debug_settings.look())
            return metrics
        # The first may have compiled, or filled a cache, so it is checked alone only at the end of the fit.
        if self._times.validations > 1 and sum(self._times.seconds) >= WINDOW_SEC:
            self._check_validation()
        return metrics | {"time/validation_sec": self._times.latest_validation_sec}

    def read(self, final: bool) -> Any:
        if final:
            # What a script does after its own loop is no part of the fit.
            self._log.clock.catch_up(to_present=self.run.has_trainer)
            self._times.has_ended = self.run.has_finished
            self._lines.stop()
        else:
            self._log.clock.read_marks()
            self._lines.check(self._trend.latest if self._trend else None)
        timed, held_up_steps = self._log.take_timed()
        timed = self._share_of_job(timed)
        if timed.flops and not self._has_sought_peak:
            self._seek_peak()
        reading: dict[str, Any] = {
            "queued": self._share_of_job(self._log.take_queued()),
            "timed": timed,
            "held_up_steps": held_up_steps,
            "peak_tflops": self._peak_tflops,
            "window": self._windows.read(timed, final),
            "slowdown": self._trend and self._trend.latest,
            "lines": self._lines.found,
            "recompiled": self._recompiles.read(),
        }
        if self._buckets is not None:
            reading["buckets"] = self._buckets.take()
        if final:
            reading["finished"] = self._share_of_job(self._times.timed.plus(self._times.untimed))
        return reading

    def _share_of_job(self, tally: Tally) -> Tally:
        if self.misses_ranks:  # a sum would be too low
            return tally._replace(samples=None, tokens=0, padded_tokens=0)
        return tally.shared_by(self.run.ranks_sharing_a_batch)

    def _precision(self) -> str:
        known = self._loop.precision or self._log.flops.precision
        return known or peak.precision_of_weights(self.run.model, self.run.accelerator)

    def _seek_peak(self) -> None:
        self._has_sought_peak = True
        if self._peak_tflops is None:
            ranks_on_node = len(self.exchange.node_peers)
            self._peak_tflops = peak.peak_tflops(self.run.accelerator, self._precision(), ranks_on_node, self.say_once)
        else:
            self.say_once(f"MFU is a share of {self._peak_tflops:g} TFLOP/s, as peak_tflops says.")

    def aggregate(self, readings: list[Any], final: bool) -> dict[str, float]:
        self._add_readings(readings)
        figures = rates.rates(self._latest_timed, self._peaks_tflops)
        figures |= rates.global_batch_size(self._latest_queued)
        self._explain_mfu(figures)
        if all("buckets" in reading for reading in readings):
            figures |= self._bucket_speeds.add([reading["buckets"] for reading in readings])
        if final:
            if self._times.timed.steps:
                figures["eta_sec"] = 0.0
            self._say_summary([Tally(*reading["finished"]) for reading in readings])
        else:
            seconds_left = self._forecaster.seconds_left(self._log.clock.unread_steps)
            if seconds_left is not None:
                figures["eta_sec"] = seconds_left
        self._namer.add([reading["lines"] for reading in readings])
        self._apply_rules(readings, final)
        self._apply_trend_rules([reading["slowdown"] for reading in readings], final)
        return {f"throughput/{name}": value for name, value in figures.items()} | self._time_metrics(final)

    def _add_readings(self, readings: list[Any]) -> None:
        # A rank that compiles, or runs out of memory, holds up all the others, and only it knows in which step.
        was_held_up = any(reading["held_up_steps"] != readings[0]["held_up_steps"] for reading in readings)
        for rank, reading in enumerate(readings):
            self._peaks_tflops[rank] = reading["peak_tflops"]
            queued = Tally(*reading["queued"])
            if queued.steps:
                self._latest_queued[rank] = queued
            timed = Tally(*reading["timed"])
            if timed.steps and not was_held_up:  # else the last rates stand
                self._latest_timed[rank] = timed
                self._all_timed[rank] = self._all_timed[rank].plus(timed)

    def _explain_mfu(self, figures: dict[str, float]) -> None:
        peaks = self._peaks_tflops
        if peaks[0] is not None and None in peaks and all(rank.flops for rank in self._all_timed):
            self.say_once(f"the peak of rank {peaks.index(None)}'s device is not known, so MFU is left out.")
        if figures.get("mfu", 0.0) > _IMPOSSIBLE_MFU:
            self.say_once("MFU is over 100%, so the peak is too low, or flops_per_batch too high.")

    def _apply_rules(self, readings: list[Any], final: bool) -> None:
        debug_findings = self._debug_settings.look()
        self._report(*debug_findings)
        windows = self._windows.join([reading["window"] for reading in readings], final)
        if windows:
            self._times.cpu_share = max(1 - windows[0].thread.waiting_fraction, _MIN_CPU_SHARE)
        if final:
            self._check_validation()
        if windows and debug_findings:
            self._report(*bottleneck.waits(windows, on_cpu=self.run.accelerator.is_cpu))
        elif windows:
            on_cpu = self.run.accelerator.is_cpu
            in_16_bits = self._precision() in ("bf16", "fp16")
            self._report(*bottleneck.findings(windows, self._peaks_tflops, on_cpu=on_cpu, in_16_bits=in_16_bits))
            self._report(syncs.device_sync(windows[0], self._namer.lines("device-sync")))
        fit_sec = sum(self._times.seconds)
        recompiled = [Recompiled(*each) for reading in readings for each in reading["recompiled"]]
        self._report(
            recompiles.recompiling(recompiled, fit_sec if final else self._forecaster.whole_fit_sec or fit_sec)
        )
        if (final or fit_sec >= self._overheads_due_sec) and rates.are_timed(self._all_timed):
            self._overheads_due_sec = fit_sec + WINDOW_SEC
            self._report(overheads.checkpoint_heavy(self._times), overheads.hooks_heavy(self._times, self._all_timed))

    def _apply_trend_rules(self, slowdowns: list[Any], final: bool) -> None:
        if any(slowdowns):
            self._report_slowdown([each and slowdown.Slowdown.from_json(each) for each in slowdowns])
        if not final:
            self._report(self._time_limit.finding(self._latest_timed[0]))
        elif self._trend is not None and self._trend.pauses:
            self._report(
                pauses.step_pauses(self._trend.pauses, self._times.timed.training_sec, self._trend.restarts_workers)
            )

    def _report_slowdown(self, by_rank: list[slowdown.Slowdown | None]) -> None:
        """The finding tells of the worst, so it is revised as the steps get slower still."""
        ratio = max((each.ratio for each in by_rank if each and each.is_sure), default=0.0)
        if ratio > _REVISED_AT_RATIO * self._reported_ratio:
            self._reported_ratio = ratio
            self._report(slowdown.slowing_down(by_rank, self.run.global_step))

    def _check_validation(self) -> None:
        if self.run.job.rank == 0:
            self._report(overheads.validation_heavy(self._times, self.evaluation.all_batches_sec))

    def _time_metrics(self, final: bool) -> dict[str, float]:
        metrics = {}
        timed_sec = self._times.timed.training_sec
        if timed_sec and (final or self.run.epoch_finished or timed_sec > self._parts_due_sec):
            self._parts_due_sec = timed_sec + _PARTS_INTERVAL_SEC
            parts_ms = rates.step_parts_ms(self._latest_timed, self._all_timed)
            metrics = {f"time/{name}_ms": value for name, value in parts_ms.items()}
        checkpoints_sec = total_sec(self._times.seconds, CHECKPOINTS)
        if checkpoints_sec > self._logged_checkpoints_sec + 1e-6:
            metrics["time/checkpoint_sec"] = checkpoints_sec - self._logged_checkpoints_sec
        self._logged_checkpoints_sec = checkpoints_sec
        return metrics

    def _say_summary(self, finished: list[Tally]) -> None:
        if not rates.are_timed(self._all_timed):
            return
        lines = (
            summary.rates_line(self._all_timed, self._peaks_tflops),
            self.evaluation.summary,
            summary.tokens_line(finished),
            summary.time_line(self._times.parts_sec()),
            self._bucket_speeds.summary(),
        )
        for line in filter(None, lines):
            self.summarize(line)

    def final_metrics(self) -> dict[str, float]:
        if self.run.first_step is None:
            return {}
        self._forecaster.announces = False
        reading = self.read(final=True)
        self._forecaster.seconds_left(self._log.clock.unread_steps)  # the record says how much was still to go
        return self.aggregate([reading], final=True)

    def record_fields(self) -> dict[str, Any]:
        if self.run.stage != "fit":
            return {"speed": self.evaluation.speed()}
        if not rates.are_timed(self._all_timed):
            return {}
        figures: dict[str, Any] = rates.rates(self._all_timed, self._peaks_tflops)
        figures |= rates.global_batch_size(self._all_timed) | self._bucket_speeds.global_batch_sizes()
        parts_sec = self._times.parts_sec()
        return {
            "speed": Speed(**figures, peak_tflops=self._peak_tflops, precision=self._precision()),
            "buckets": self._bucket_speeds.speeds(),
            "time_sec": parts_sec,
            "planned_sec": sum(parts_sec.values()) if self.run.has_finished else self._forecaster.whole_fit_sec,
        }
