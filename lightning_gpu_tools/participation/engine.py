"""The engine of ``GPUParticipationChecker``: each rank reports on itself, and rank 0 applies the rules to them all."""

import math
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from lightning_gpu_tools.core import notices
from lightning_gpu_tools.core.errors import ParticipationError
from lightning_gpu_tools.core.finding import Finding
from lightning_gpu_tools.core.run_record import RankTime
from lightning_gpu_tools.core.units import format_duration
from lightning_gpu_tools.participation.loop import TrainingLoop, with_environment
from lightning_gpu_tools.participation.readings import fingerprints, gpus
from lightning_gpu_tools.participation.readings.fingerprints import BatchFingerprints, WeightFingerprints
from lightning_gpu_tools.participation.readings.timing import RankTimer
from lightning_gpu_tools.participation.rules.gpus import MAX_FINDINGS_PER_CODE
from lightning_gpu_tools.participation.rules.reports import JobSettings, RankReport
from lightning_gpu_tools.participation.rules.verdict import WindowVerdict
from lightning_gpu_tools.participation.stalls.flight_record import FlightRecord
from lightning_gpu_tools.participation.stalls.stacks import read_stacks
from lightning_gpu_tools.participation.stalls.watchdog import ForcedEnd, Watchdog
from lightning_gpu_tools.participation.sync_schedule import SyncSchedule
from lightning_gpu_tools.runtime.batch_timer import BatchTimer
from lightning_gpu_tools.runtime.engine import Engine, EngineContext
from lightning_gpu_tools.runtime.error_boundary import is_from_signal
from lightning_gpu_tools.runtime.reports import Reports

_MAX_PRINTED_PER_CODE = 8


class ParticipationEngine(Engine):
    """A plain torch loop needs no more than ``ParticipationEngine(context)``. The callback explains the settings."""

    def __init__(
        self,
        context: EngineContext,
        *,
        expected_gpus: int | None = None,
        raises: bool = False,
        window_sec: float = 30.0,
        stall_timeout_sec: float = 300.0,
        describe_loop: Callable[[], TrainingLoop] = TrainingLoop,  # called once, as training starts
    ) -> None:
        super().__init__(context)
        self._expected_gpus = expected_gpus
        self._raises = raises
        self._window_sec = window_sec
        self._stall_timeout_sec = stall_timeout_sec
        self._describe_loop = describe_loop
        self._reports = Reports(self.exchange)
        self._schedule = SyncSchedule(self.exchange, self.run.clock, window_sec, waits=raises)
        self._memory = gpus.MemoryRecorder(self.run.accelerator, self.run.model)
        self._batches = 0
        self._windows = 0

        # These are set as training starts, where they apply.
        self._loop = TrainingLoop()
        self._window_opened_at_sec = 0.0
        self._frozen: set[str] = set()
        self._watchdog: Watchdog | None = None
        self._driver: gpus.DriverRecorder | None = None
        self._timer: RankTimer | None = None
        self._weights: WeightFingerprints | None = None
        self._data: BatchFingerprints | None = None

        # Only rank 0 uses these.
        self._verdict: WindowVerdict | None = None
        self._rank_times: list[RankTime] = []
        self._reported = Counter[str]()
        self._named_stragglers: set[int] = set()
        self._all_ranks_report = True

    def start_training(self) -> None:
        run = self.run
        self._loop = self._describe_loop()
        self._start_watchdog()
        if run.job.local_rank == 0:
            self._driver = gpus.DriverRecorder(run.sampler, run.clock, self.exchange.node_gpu_uuids, self._window_sec)
            self.cleanup.callback(self._driver.close)
        self._memory.ignore_allocations_so_far()
        self._schedule.start()
        self._window_opened_at_sec = run.clock()
        if self.exchange.size > 1:
            self._start_comparing_ranks()

    def before_batch(self, batch: Any, batch_idx: int) -> None:
        if self._watchdog is not None:
            self._watchdog.is_in_batch = True
        if self._batches == 1:  # what was put on a GPU up to now may never be used there
            self._memory.ignore_allocations_so_far()
        if self._timer is not None and self._timer.is_active:
            self._timer.measure(batch, batch_idx)
        if self._data is not None and self._batches >= self._data.due_at:
            with self._memory.ignoring_allocations():
                if not self._data.take(batch, self._batches):
                    self.say_once(f"it can't read a {type(batch).__name__}, so the ranks' data is not compared.")

    def after_batch(self) -> None:
        if self._timer is not None and self._timer.is_active:
            self._timer.close_batch()

    def start_evaluation(self) -> None:
        if self._watchdog is not None:
            self._watchdog.is_evaluating = True

    def end_evaluation(self) -> None:
        if self._watchdog is not None:
            self._watchdog.is_evaluating = False

    def sync_ranks(self, final: bool) -> None:
        if self._reports.pending:
            self._reports.settle()
        if final:
            self._sync(final=True)
            if self._watchdog is not None:
                self._watchdog.stop(has_finished=True)
            return
        self._batches += 1
        if self._watchdog is not None:
            self._watchdog.after_batch(self.exchange.size > 1 and self._loop.is_last_batch())
            if self.boundary.failed:  # before_batch is no longer called
                self._watchdog.is_in_batch = None
        if self._batches == self._loop.first_compared_batch:
            self.attempt(self._fingerprint_weights)
        if self._batches >= self._schedule.due_at:
            self._sync(final=False)
        if self._timer is not None and self._timer.is_active:  # after the sync, which is no part of a rank's own time
            self.attempt(self._timer.open_batch, self._batches)

    def final_metrics(self) -> dict[str, float]:
        if self._batches and not self._windows and not self.misses_ranks:
            self._apply_rules([self._own_report(final=True)], checks_gpus=True)
        return {}

    def record_fields(self) -> dict[str, Any]:
        unused = [] if self._verdict is None else self._verdict.gpus_outside_the_job()
        return {"ranks": self._rank_times, "gpus": unused}

    def _start_watchdog(self) -> None:
        forced_end = None
        if self._raises:
            forced_end = ForcedEnd(self.run.job.rank, self._loop)
            self.cleanup.callback(forced_end.close)
        report = partial(self.store.report, quietly=True)
        stacks = partial(read_stacks, threading.get_ident())
        record = partial(FlightRecord, self.run.accelerator)
        self._watchdog = Watchdog(
            self.name, self.exchange, self._stall_timeout_sec, report, stacks, self._loop.progress, forced_end, record
        )
        self.cleanup.callback(self._watchdog.stop)
        self._watchdog.start()

    def _start_comparing_ranks(self) -> None:
        loop = self._loop
        accelerator = self.run.accelerator
        if loop.why_weights_differ is None:
            self._frozen = {name for name, each in self.run.model.named_parameters() if not each.requires_grad}
            self._weights = WeightFingerprints(accelerator, self.run.clock)
            self.events.before_training_ends(self._fingerprint_weights)
        else:
            self.say_once(f"{loop.why_weights_differ}, so the ranks' weights are not compared.")
        if loop.why_batches_are_unseen is None:
            self._data = BatchFingerprints(accelerator)
        else:
            self.say_once(f"{loop.why_batches_are_unseen}, so the ranks' data is not compared.")
        if accelerator.times_own_work:
            self._timer = RankTimer(BatchTimer(self), loop.bucket_name)
        else:
            self.say_once(f"{accelerator.device} has no timing events, so no straggler can be found.")

    def _sync(self, *, final: bool) -> None:
        if self.misses_ranks:
            self._schedule.due_at = math.inf
        if not self._batches or self._schedule.due_at == math.inf:
            return
        try:
            if final:
                self._close_window(final=True)
            else:
                self._follow_schedule()
        except RuntimeError as error:  # the store has failed, or a rank has not answered
            if isinstance(error, ParticipationError) or is_from_signal(error):
                raise
            self._schedule.due_at = math.inf
            if not self.exchange.gone():  # if one has, the loop's next collective says so
                notices.warn(f"{self.name} has stopped comparing the ranks, after {error!r}. Training goes on.")

    def _follow_schedule(self) -> None:
        while self._batches >= self._schedule.due_at:  # more than once on a rank that has been ahead of rank 0
            is_due = self._weights is not None and self.exchange.rank == 0 and self.attempt(self._weights.is_due)
            continues = self._all_ranks_report and not self.failed
            plan = self._schedule.sync(self._batches, continues=continues, wants_fingerprints=bool(is_due))
            if plan is None:
                return
            self.attempt(self._adjust_sampling, plan.closes_window)
            if plan.takes_fingerprints:
                self.attempt(self._fingerprint_weights)
            if plan.closes_window:
                self._close_window(final=False)

    def _adjust_sampling(self, closes_window: bool) -> None:
        if self._driver is not None:
            self._driver.slow_down_if_due()
            if self._batches == 1 or closes_window:
                self._driver.follow(self._memory.gpus_with_tensors())

    def _fingerprint_weights(self) -> None:
        if self._weights is None:
            return
        run = self.run
        with self._memory.ignoring_allocations():
            replicas = run.job.world_size // run.ranks_sharing_a_batch
            copies = fingerprints.replicated_parameters(run.model, replicas, self._loop)
            if not self._weights.take(run.global_step, copies):
                self.say_once("sparse and quantized weights are not compared between ranks.")

    def _close_window(self, *, final: bool) -> None:
        report = self.attempt(self._own_report, final)  # None tells rank 0 that this rank's checker has failed
        # The tail of a run may be too short to show a GPU at work, and to end that run would save nothing.
        is_tail = final and self._windows > 0
        self._windows += 1
        if self._raises and not is_tail:
            self._raise_together(self.exchange.gather(report), final=final)
            return
        apply_rules = partial(self.attempt, partial(self._apply_rules, checks_gpus=not is_tail))
        self._reports.send(0 if final else self._windows, "window", report, apply_rules)
        if final:
            self._reports.finish(ranks_keep_step=True)

    def _raise_together(self, reports: list[Any] | None, *, final: bool) -> None:
        """Rank 0 has the reports. Every rank raises if it finds a fault."""
        verdict = None if reports is None else self.attempt(self._new_verdict, reports, True)
        faults = [] if verdict is None else [each for each in verdict.findings if each.severity != "info"]
        fields = asdict(replace(faults[0], severity="error")) if faults else None
        fields = self.exchange.broadcast(fields, is_last=bool(faults) or final)
        fatal = None if fields is None else Finding.from_dict(fields)
        if verdict is not None:
            if fatal is not None:
                verdict.findings[verdict.findings.index(faults[0])] = fatal
            self.attempt(self._publish, verdict)
        if fatal is not None:
            self.store.report(fatal)
            raise ParticipationError(fatal)

    def _own_report(self, final: bool) -> RankReport:
        now_sec = self.run.clock()
        window_sec = now_sec - self._window_opened_at_sec
        self._window_opened_at_sec = now_sec
        report = RankReport(*self.exchange.peers[self.exchange.rank], window_sec, self._memory.close_window())
        if self._driver is not None:
            readings, is_well_sampled = self._driver.close_window(final=final)
            report = report._replace(
                visible=gpus.visible_gpus(self.run.accelerator, readings),
                driver={each.uuid: gpus.to_driver_reading(each) for each in readings},
                is_well_sampled=is_well_sampled,
            )
        if self._weights is not None:
            report = report._replace(weights_step=self._weights.step, weights=self._weights.read(wait=final))
        if self._data is not None:
            data_rank = self.run.job.rank if self._loop.data_rank is None else self._loop.data_rank
            report = report._replace(data_rank=data_rank, data=self._data.close_window(self._batches, wait=final))
        if self._timer is not None:
            report = report._replace(times=self._timer.close_window())
        return report

    def _apply_rules(self, reports: list[Any], *, checks_gpus: bool) -> None:
        verdict = self._new_verdict(reports, checks_gpus)
        if verdict is not None:
            self._publish(verdict)

    def _new_verdict(self, reports: list[Any], checks_gpus: bool) -> WindowVerdict | None:
        self._all_ranks_report = None not in reports
        if not self._all_ranks_report:
            return None
        accelerator = self.run.accelerator
        if not accelerator.is_cpu and self.exchange.peers[0].gpu_uuid is None:
            self.say_once(f"{accelerator.device} doesn't say which GPU it is, so GPUs can't be checked.")
            checks_gpus = False
        parsed = [RankReport.from_json(each) for each in reports]
        return WindowVerdict(parsed, self._job_settings(), self._verdict, checks_gpus=checks_gpus)

    def _job_settings(self) -> JobSettings:
        run = self.run
        settings = self._loop.settings or JobSettings(devices=run.job.world_size)
        if self._weights is not None:
            trained = [name for name, each in run.model.named_parameters() if each.requires_grad]
            unfrozen = [name for name in trained if name in self._frozen]
            settings = settings._replace(unfrozen=unfrozen, parameter_groups=self._weights.groups)
        return with_environment(settings)._replace(
            ranks=run.job.world_size, expected_gpus=self._expected_gpus, on_cpu=run.accelerator.is_cpu
        )

    def _publish(self, verdict: WindowVerdict) -> None:
        is_first = self._verdict is None
        self._verdict = verdict
        if verdict.is_well_timed or not self._rank_times:
            self._rank_times = verdict.rank_times()
        if is_first:
            self._print_table(verdict)
        for finding in verdict.findings:
            reported = self._reported[finding.code]
            if reported >= MAX_FINDINGS_PER_CODE or self._is_known_straggler(finding):
                continue
            if self.store.report(finding, quietly=reported >= _MAX_PRINTED_PER_CODE):
                self._reported[finding.code] += 1

    def _is_known_straggler(self, finding: Finding) -> bool:
        """The ranks of a slow node take turns at being the slowest, and are named once."""
        if finding.code != "straggler":
            return False
        is_known = finding.evidence["rank"] in self._named_stragglers
        self._named_stragglers.update(finding.evidence["ranks"])
        return is_known

    def _print_table(self, verdict: WindowVerdict) -> None:
        if not verdict.gpus and self.exchange.size == 1:
            if self.run.accelerator.is_cpu:
                self.summarize("there is one process and no GPU, so it only watches for a stall.")
            return
        self.summarize(f"the first {format_duration(verdict.window_sec)} of training.\n{verdict.table()}")
        if any(gpu.driver is None for gpu in verdict.gpus):
            self.say_once("NVML can't read every GPU, so some go by torch's index and by its allocator alone.")
        if self._timer is not None and not verdict.is_well_timed:
            self.say_once("too few batches have been timed so far to find a straggler.")
