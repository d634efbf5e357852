"""NaNGuard: keeps NaN and infinity away from the weights."""

import math
from functools import partial
from typing import Any, Literal, get_args

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer
from torchmetrics import Metric

from lightning_gpu_tools import arguments
from lightning_gpu_tools.callbacks.base import SessionCallback
from lightning_gpu_tools.diagnosis import numerics
from lightning_gpu_tools.diagnosis.numerics import BadMetric, Consequence, Fault
from lightning_gpu_tools.errors import GPUToolsError, NonFiniteError
from lightning_gpu_tools.probing.rollback import LARGEST_BUFFER_BYTES, BufferRollback, MetricRollback
from lightning_gpu_tools.sizes import format_bytes
from lightning_gpu_tools.trainer import internals
from lightning_gpu_tools.trainer.metric_watch import MetricWatch
from lightning_gpu_tools.trainer.session import Member, Session
from lightning_gpu_tools.trainer.update_watch import UpdateWatch

Action = Literal["raise", "skip", "warn"]
MetricAction = Literal["warn", "stop", "raise"]


class NaNGuard(SessionCallback["_Guard"]):
    """Checks the loss and the gradients before every update, and every logged metric, for NaN and infinity.

    Whatever it does, it does on every rank. It logs the count of skipped updates as ``nan_guard/skipped_steps``.

    Args:
        action: What follows a non-finite loss or gradient. ``"raise"`` raises ``NonFiniteError`` and ``"skip"`` drops
            the update; both leave weights, buffers and optimizer state as they were, and wait for the device once a
            step. ``"warn"`` only reports, a few steps late, and never waits.
        on_metric: What follows a non-finite logged metric: ``"warn"``, ``"stop"`` the fit, or ``"raise"``.
        max_consecutive_skips: With ``"skip"``, how many updates in a row may be dropped. The next bad one raises.
    """

    _stages = ("fit", "validate", "test")

    def __init__(
        self, action: Action = "raise", on_metric: MetricAction = "warn", max_consecutive_skips: int = 10
    ) -> None:
        super().__init__()
        self.action: Action = arguments.one_of("action", action, get_args(Action))
        self.on_metric: MetricAction = arguments.one_of("on_metric", on_metric, get_args(MetricAction))
        self.max_consecutive_skips = arguments.whole_number("max_consecutive_skips", max_consecutive_skips, minimum=0)

    @property
    def skipped_steps(self) -> int:
        """The updates dropped in this training run, those before a resume included."""
        return int(self._outcome.values.get("skipped_steps", 0))

    def _new_member(self, session: Session) -> "_Guard":
        return _Guard(self, session)

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if self._member:
            self._member.attempt(self._member.note_loss, loss)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if self._member:
            self._member.attempt(self._member.check_update, optimizer)

    def state_dict(self) -> dict[str, Any]:
        return self._versioned(skipped_steps=self.skipped_steps)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._check_version(state_dict)
        if self._member is None or self._member.trainer.state.fn == "fit":  # testing a checkpoint rewinds nothing
            self._outcome.values["skipped_steps"] = state_dict["skipped_steps"]


class _Guard(Member):
    def __init__(self, callback: NaNGuard, session: Session) -> None:
        super().__init__(type(callback).__name__, session, callback._outcome)
        self._action, self._on_metric = callback.action, callback.on_metric
        self._max_consecutive_skips = callback.max_consecutive_skips
        self.decides = self._on_metric != "warn"
        self.watches_only = self._action == "warn" and not self.decides
        self._scaler = internals.loss_scaler(self.trainer)
        self._updates = UpdateWatch(session.accelerator, session.exchange, self._scaler)
        self._metrics = MetricWatch(self.trainer, session.accelerator, self._updates.overflowed)
        self._buffers: BufferRollback | None = None
        self._metric_states: MetricRollback | None = None
        # The update in progress.
        self._batch_idx = self._step = 0
        self._update_checked, self._update_skipped = True, False
        self._doomed: Optimizer | None = None
        self._consecutive_skips: dict[Optimizer, int] = {}
        # With "warn": faults on their way to rank 0, and there awaiting the slowest rank's verdicts.
        self._unsent_faults: list[Fault] = []
        self._unjudged_faults: list[Fault] = []
        self._bad_update_applied = self._at_epoch_end = False

    def join(self) -> None:
        if self.trainer.state.fn == "fit":
            if self.trainer.global_step == 0:  # a checkpoint is loaded after this
                self.outcome.values["skipped_steps"] = 0
            if internals.is_a(self.trainer.strategy, "DeepSpeedStrategy"):
                if self._action == "skip":
                    raise GPUToolsError('DeepSpeed keeps the gradients, so NaNGuard can\'t skip. Use action="raise".')
                self.say_once("DeepSpeed hides the gradients, so only the loss and the logged metrics are checked.")
        internals.after_epoch_metrics(self.cleanup, self.trainer, self._end_of_any_epoch)

    def start_training(self) -> None:
        module, accelerator = self.trainer.lightning_module, self.session.accelerator
        if self._action != "warn":
            buffers = self._buffers = BufferRollback(module)
            if buffers.too_large:
                names, limit = ", ".join(buffers.too_large), format_bytes(LARGEST_BUFFER_BYTES)
                self.say_once(f"buffers over {limit} are not put back after a bad batch: {names}.")
        elif not accelerator.times_own_work:
            self.say_once(f"{accelerator.device} has no events, so checks are read at logging steps, with a wait.")
        if self._action == "skip":
            own = [each for each in module.modules() if isinstance(each, Metric)]
            self._metric_states = MetricRollback(lambda: own + internals.logged_accumulators(self.trainer))
            internals.after_clipping(self.cleanup, self.trainer, self._drop_doomed_gradients)
        internals.after_batch_metrics(self.cleanup, self.trainer, partial(self.attempt, self._end_of_batch))
        if not module.automatic_optimization and self._scaler is None:
            for optimizer in self.trainer.optimizers:
                self.cleanup.enter_context(optimizer.register_step_pre_hook(self._before_bare_step))

    def _before_bare_step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> None:
        # Lightning's wrapper always passes a closure, and calls on_before_optimizer_step from it.
        if "closure" not in kwargs and len(args) == 1:
            self.attempt(self.check_update, optimizer)
            self._drop_doomed_gradients()

    def before_batch(self, batch: Any, batch_idx: int) -> None:
        self._batch_idx, self._step = batch_idx, self.session.global_step
        if self._update_checked:
            self._update_checked = self._update_skipped = False
            self._updates.forget_losses()
            if self._buffers:
                self._buffers.save()
            if self._metric_states:
                self._metric_states.save()

    def note_loss(self, loss: Tensor) -> None:
        self._updates.note_loss(loss, self._batch_idx)

    def check_update(self, optimizer: Optimizer) -> None:
        self._update_checked = True
        groups = optimizer.param_groups
        gradients = [gradient for group in groups for each in group["params"] if (gradient := each.grad) is not None]
        if self._action == "warn":
            self._updates.check_later(gradients, self._step, self._batch_idx)
        elif faults := self._updates.check_now(gradients, self._step, self._batch_idx):
            self._stop_update(optimizer, faults)
        else:
            self._consecutive_skips[optimizer] = 0

    def _stop_update(self, optimizer: Optimizer, faults: list[Fault]) -> None:
        if self._buffers:
            self._buffers.restore()
        skips = self._consecutive_skips.get(optimizer, 0)
        consequence: Consequence = "raised"
        if self._action == "skip":
            consequence = "skipped" if skips < self._max_consecutive_skips else "skipped too often"
        finding = numerics.update_finding(faults, self.session.exchange.size, consequence, skips)
        self.outcome.report(finding)
        if consequence != "skipped":
            raise NonFiniteError(finding)
        self._update_skipped, self._consecutive_skips[optimizer] = True, skips + 1
        self.outcome.values["skipped_steps"] = self.outcome.values.get("skipped_steps", 0) + 1
        # Zeros for now: the hooks and the clipping that follow expect gradients, and must not meet the bad ones.
        optimizer.zero_grad(set_to_none=False)
        self._doomed = optimizer

    def _drop_doomed_gradients(self) -> None:
        if self._doomed is None:
            return
        optimizer, self._doomed = self._doomed, None
        scaler_looks_later = self._scaler is not None and getattr(optimizer, "_step_supports_amp_scaling", False)
        for parameter in (each for group in optimizer.param_groups for each in group["params"]):
            if not scaler_looks_later:
                parameter.grad = None  # a zero gradient would still move the weight, by momentum and decay
            elif parameter.grad is not None:  # it fails if it finds no gradient, and skips if it finds this
                parameter.grad.fill_(math.inf)

    def _end_of_batch(self) -> None:
        self._metrics.note_batch(self._step)
        if self._update_checked:
            self._metrics.close_update(skipped=self._update_skipped)
            if self._update_skipped and self._metric_states:
                self._metric_states.restore()
        if self._action == "warn":
            self._unsent_faults += self._updates.take_faults(wait=False)
            if self._unsent_faults and self.session.exchange.size == 1:  # with no rank to wait for, say it now
                self.session.confer([self])

    def _end_of_any_epoch(self) -> None:
        if self.trainer.sanity_checking:  # two batches leave many a metric undefined
            return
        if self.trainer.training:  # the epoch may have been cut short in mid-update, and its metrics are reset now
            self._update_checked = True
        self.attempt(self._metrics.note_epoch, self.trainer.global_step)
        self._at_epoch_end = True
        self.session.confer([self])
        self._at_epoch_end = False

    def read(self, final: bool) -> Any:
        outside_step = final or self._at_epoch_end
        wait = outside_step or self.decides or not self.session.accelerator.times_own_work
        faults, self._unsent_faults = self._unsent_faults + self._updates.take_faults(wait=wait), []
        metrics = self._metrics.take_bad(wait=wait, look_at_weights=outside_step)
        return {"faults": faults, "metrics": metrics, "first_unread_step": self._updates.first_unread_step}

    def conclude(self, readings: list[Any], final: bool) -> dict[str, float]:
        self._report_faults(readings)
        bad_metrics = sorted(BadMetric(*fields) for reading in readings for fields in reading["metrics"])
        severity: Literal["error", "warning"] = "error" if self._on_metric == "raise" else "warning"
        findings = [numerics.metric_finding(each, self._bad_update_applied, severity) for each in bad_metrics]
        for finding in findings:
            self.outcome.report(finding)
        if findings and self._on_metric == "raise":
            raise NonFiniteError(findings[0])
        if findings and self._on_metric == "stop":
            self.trainer.should_stop = True
        return {"nan_guard/skipped_steps": self.outcome.values.get("skipped_steps", 0)}

    def _report_faults(self, readings: list[Any]) -> None:
        faults = self._unjudged_faults + [Fault(*fields) for reading in readings for fields in reading["faults"]]
        self._bad_update_applied |= any(each.reaches_weights for each in faults)
        unread_steps = [step for reading in readings if (step := reading["first_unread_step"]) is not None]
        horizon = min(unread_steps, default=math.inf)
        self._unjudged_faults = [each for each in faults if each.step >= horizon]
        for step in sorted({each.step for each in faults if each.step < horizon}):
            at_step = [each for each in faults if each.step == step]
            self.outcome.report(numerics.update_finding(at_step, self.session.exchange.size, "applied"))
