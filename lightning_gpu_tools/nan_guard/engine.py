"""The engine of ``action="warn"``, which reports the first non-finite update or spike of any training loop."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_gpu_tools.nan_guard.origin.inspection import inspect_inputs
from lightning_gpu_tools.nan_guard.rules.fault_findings import FaultLocation, update_finding
from lightning_gpu_tools.nan_guard.rules.faults import BatchInspection, Fault, first_fault
from lightning_gpu_tools.nan_guard.rules.loss_scaling import updates_dropped
from lightning_gpu_tools.nan_guard.updates import optimizers
from lightning_gpu_tools.nan_guard.updates.checker import OptimizationSetup, UpdateChecker, stacked
from lightning_gpu_tools.runtime.engine import Engine, EngineContext
from lightning_gpu_tools.runtime.error_boundary import optional
from lightning_gpu_tools.runtime.finiteness import first_bad_weight

_MAX_UNREAD_CHECKS = 256
_MAX_REMEMBERED_FAULTS = 256
_ONLY_WARNS = "the guard only warns"
_PLAIN_LOOP = OptimizationSetup()


class NaNWarningEngine(Engine):
    """Reads each check once it has reached the host. It changes nothing, never waits, and adds no collective.

    Attributes:
        unsent: This rank's faults, which go to rank 0 with the next report.
        applied: The first faults of all ranks, as far as they have been reported.
    """

    required_hooks = ("start_training", "before_batch", "before_optimizer_step", "after_batch")

    def __init__(
        self, context: EngineContext, setup: OptimizationSetup = _PLAIN_LOOP, spike_sigma: float | None = None
    ) -> None:
        super().__init__(context)
        self._spike_sigma = spike_sigma
        self.unsent: list[Fault] = []
        self.applied: list[Fault] = []
        self._setup = setup
        self._held_back: list[Fault] = []  # until the slowest rank has read that step too
        self._model_is_corrupt = False
        self._batch: Any = None
        self._inspected: set[bool] = set()  # by whether the gradients were finite
        listener = partial(self.attempt, self._before_direct_step)
        self._hooks = optimizers.DirectStepHooks(self.cleanup, listener, may_be_compiled=setup.is_manual)

    @property
    def has_news(self) -> bool:
        return bool(self.unsent or self.checker.spikes.unsent)

    def start_training(self) -> None:
        self.checker = UpdateChecker(self.run, self.exchange.rank, self._setup, spike_sigma=self._spike_sigma)
        self._bad_weight_at_start = first_bad_weight(self.run.model)  # later, a bad update would have spread
        self.events.before_backward(self.checker.note_loss)
        if self._setup.is_manual and self._setup.scaler is None:
            for optimizer in self._setup.optimizers():
                self._hooks.add(optimizer)
        if not self.run.accelerator.times_own_work:
            device = self.run.accelerator.device
            self.say_once(f"{device} has no events, so checks are read at logging steps, with a wait.")

    def before_batch(self, batch: Any, batch_idx: int) -> None:
        self._batch = batch
        self.checker.start_batch(batch, batch_idx)

    def before_optimizer_step(self, optimizer: Optimizer) -> None:
        if self._setup.scaler is None:
            self._check(optimizer, None)
        elif optimizers.unscales_itself(optimizer):  # the scaler checks its gradients only as it steps
            self._hooks.add(optimizer)
        else:
            flags = optimizers.overflow_flags(self._setup.scaler, optimizer)
            if flags:  # there are none without gradients
                self._check(optimizer, optimizers.any_overflow(flags))

    def after_batch(self) -> None:
        self.end_batch()
        if self.has_news and self.exchange.size == 1:  # with no rank to wait for, it needn't wait for a logging step
            self.run.reporter.check(self)

    def end_batch(self) -> None:
        """Do the work of `after_batch`, for an owner that sends the reports."""
        self.checker.in_batch = False
        if self.checker.unread:
            self.catch_up(wait=False)
        self._batch = None

    def catch_up(self, *, wait: bool) -> None:
        """Take in the checks that have reached the host, or with ``wait`` all of them."""
        # Without events, a check never arrives by itself.
        wait |= len(self.checker.unread) > _MAX_UNREAD_CHECKS and not self.run.accelerator.times_own_work
        for check in self.checker.arrived_checks(wait=wait):
            fault = self.checker.fault_in(check)
            if fault and not self._model_is_corrupt:  # after that every step is bad, and tells nothing new
                self._model_is_corrupt = fault.corrupts_model
                self.unsent.append(self._with_its_batch(fault))
                if fault.corrupts_model:
                    self.checker.spikes.close("non-finite")

    def read(self, final: bool) -> dict[str, Any]:
        self.catch_up(wait=final or not self.run.accelerator.times_own_work)
        return self._take_faults()

    def aggregate(self, readings: list[Any], final: bool) -> dict[str, float]:
        for finding in self.checker.spikes.findings([each["spikes"] for each in readings], self.exchange.size):
            self.store.report(finding)
        arrived = [Fault(*fields) for reading in readings for fields in reading["faults"]]
        for fault in arrived:
            if fault.corrupts_model or len(self.applied) < _MAX_REMEMBERED_FAULTS:
                self.applied.append(fault)
        self.applied.sort(key=lambda each: each.step)
        unread_steps = [each["first_unread_step"] for each in readings if each["first_unread_step"] is not None]
        first_unread_step = min(unread_steps, default=math.inf)
        faults = self._held_back + arrived
        self._held_back = [each for each in faults if each.step >= first_unread_step]
        for step in sorted({each.step for each in faults if each.step < first_unread_step}):
            self._report(first_fault([each for each in faults if each.step == step], self.exchange.size))
        return {}

    def final_metrics(self) -> dict[str, float]:
        self.catch_up(wait=False)
        return self.aggregate([self._take_faults()], True)

    def _before_direct_step(self, optimizer: Optimizer) -> None:
        self._check(optimizer, optimizers.handed_overflow_flag(optimizer, self._setup.scaler))

    def _check(self, optimizer: Optimizer, overflow_flag: Tensor | None) -> None:
        checker = self.checker
        if not (checker.in_batch or self._setup.is_manual):  # a learning-rate finder diverges on purpose
            return
        readings = checker.take_readings(optimizer, overflow_flag)
        can_read_now = self.run.accelerator.is_cpu and not checker.unread
        if not (can_read_now and checker.accept_if_clean(optimizer, readings, checker.wait_for(readings))):
            checker.enqueue(optimizer, stacked(readings))

    def _with_its_batch(self, fault: Fault) -> Fault:
        """Add what is known of the first bad loss's batch. To read one on a GPU would be to wait."""
        if fault.kind != "loss" or fault.has_finite_gradients in self._inspected:
            return fault
        self._inspected.add(fault.has_finite_gradients)
        drawn = self.run.draws.training_indices(fault.batch_idx)
        inspection = None
        if self.run.accelerator.is_cpu and self._batch is not None and fault.batch_idx == self.checker.batch_idx:
            with optional():
                inspection = inspect_inputs(self._batch, fault.batch_idx, self.exchange.rank, drawn)
        return fault._replace(dataset_indices=drawn.indices if drawn else None, inspection=inspection)

    def _take_faults(self) -> dict[str, Any]:
        unread = self.checker.unread
        reading = {"faults": self.unsent, "first_unread_step": unread[0].step if unread else None}
        self.unsent = []
        return reading | {"spikes": self.checker.spikes.read(has_ended=self.run.has_finished)}

    def _report(self, fault: Fault) -> None:
        location = None
        inspection = BatchInspection.from_json(fault.inspection) if fault.inspection else None
        if self._bad_weight_at_start and fault.step == self.run.first_step:
            location = FaultLocation(not_replayed_because=_ONLY_WARNS, bad_weight=self._bad_weight_at_start)
        elif inspection:
            location = FaultLocation(inspection, _ONLY_WARNS, has_checked_weights=False)
        self.store.report(update_finding(fault, self.exchange.size, "applied", location))


class PlainLoopNaNEngine(NaNWarningEngine):
    """For a loop that shows only its optimizers' steps. A scaler calls those after a good check, or with its flag."""

    def before_optimizer_step(self, optimizer: Optimizer) -> None:
        self._before_direct_step(optimizer)

    def after_skipped_step(self, optimizer: Optimizer) -> None:
        """The scaler has left out that optimizer's step."""
        self._check(optimizer, torch.ones((), device=self.checker.device))

    def aggregate(self, readings: list[Any], final: bool) -> dict[str, float]:
        dropped = updates_dropped(
            self.checker.overflows, self.run.global_step - (self.run.first_step or 0), final=final
        )
        if dropped is not None:
            self.store.report(dropped)
        return super().aggregate(readings, final)
