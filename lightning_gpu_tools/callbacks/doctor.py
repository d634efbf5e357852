"""GPUDoctor: what is wrong with a run, and what to do."""

from functools import partialmethod
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_gpu_tools import arguments
from lightning_gpu_tools.callbacks.base import SessionCallback
from lightning_gpu_tools.callbacks.nan_guard import NaNGuard
from lightning_gpu_tools.callbacks.oom_guard import OOMGuard
from lightning_gpu_tools.callbacks.participation_checker import GPUParticipationChecker
from lightning_gpu_tools.callbacks.throughput_meter import ThroughputMeter
from lightning_gpu_tools.callbacks.utilization_monitor import GPUUtilizationMonitor
from lightning_gpu_tools.diagnosis import triage
from lightning_gpu_tools.doctoring import failures, telling
from lightning_gpu_tools.doctoring.doctor import Doctor, Onlooker
from lightning_gpu_tools.trainer import internals
from lightning_gpu_tools.trainer.session import Member, Session

# Beside the callbacks' state, and not in it: Lightning warns of state whose callback is missing at a resume.
_CHECKPOINT_KEY = "gpu_doctor"


class GPUDoctor(SessionCallback[Member]):
    """Watches a fit, and ends it with one verdict: is this normal, what holds it back, and what to change.

    It runs ``ThroughputMeter``, ``GPUUtilizationMonitor``, ``GPUParticipationChecker``, ``NaNGuard("warn")`` and
    ``OOMGuard("explain")``. Where the Trainer has one of these, or the finder, it uses that. It only watches.

    The verdict comes after a crash or Ctrl-C too, and goes to TensorBoard as text. ``run_dir`` gets a record as the fit
    goes, and ``report.html`` at its end. ``findings`` has those of all the callbacks, the costliest first.

    Args:
        output_dir: Where each fit gets a new folder. By default, ``gpu_doctor`` in the Trainer's log folder.
    """

    _stages = ("fit", "validate", "test", "predict")
    _is_automatic = False

    def __init__(self, output_dir: str | Path | None = None) -> None:
        super().__init__()
        self.output_dir = arguments.folder("output_dir", output_dir)
        self._monitor, self._guard = GPUUtilizationMonitor(), NaNGuard("warn")
        self._watchers: list[SessionCallback[Any]] = [
            *(ThroughputMeter(), self._monitor, GPUParticipationChecker()),
            *(self._guard, OOMGuard("explain")),
        ]
        self._at_work: list[SessionCallback[Any]] = []

    @property
    def run_dir(self) -> Path | None:
        """The folder of the latest fit. ``None`` before one, under ``fast_dev_run``, or if it could not be made."""
        path = self._outcome.values.get("run_dir")
        return None if path is None else Path(path)

    def _new_member(self, session: Session) -> Member:
        if session.trainer.state.fn != "fit":
            return Onlooker(type(self).__name__, session, self._outcome)
        folders = [each.output_dir for each in (self, *_doctors(session.trainer))]  # that of `run --output-dir` too
        return Doctor(type(self).__name__, session, self._outcome, next(filter(None, folders), None))

    def _is_in_charge(self, trainer: Any) -> bool:
        """Of several, the user's first."""
        return min(_doctors(trainer), key=lambda each: each._is_automatic, default=self) is self

    def _own_watchers(self, trainer: Any) -> list[SessionCallback[Any]]:
        return [own for own in self._watchers if not any(isinstance(each, type(own)) for each in trainer.callbacks)]

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not self._is_in_charge(trainer):
            return
        super().setup(trainer, pl_module, stage)
        self._at_work = self._own_watchers(trainer)
        for each in self._at_work:
            each.setup(trainer, pl_module, stage)
            if each._member is not None:
                each._member.is_brief = stage == "fit"

    def _mute_idle_hooks(self, session: Session) -> None:
        super()._mute_idle_hooks(session)
        if session.accelerator.is_cpu:
            self._mute("on_before_backward", GPUDoctor)

    # The session passes on most hooks. These are the watchers' own, and do nothing in one that is not at work.
    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        self._monitor.on_before_backward(trainer, pl_module, loss)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        self._guard.on_before_optimizer_step(trainer, pl_module, optimizer)

    def _pass_on(self, hook: str, *args: Any, **kwargs: Any) -> None:
        for each in self._at_work:
            if hook in vars(type(each)):
                getattr(each, hook)(*args, **kwargs)

    on_validation_batch_start = partialmethod(_pass_on, "on_validation_batch_start")
    on_validation_batch_end = partialmethod(_pass_on, "on_validation_batch_end")
    on_validation_end = partialmethod(_pass_on, "on_validation_end")
    on_test_batch_start = on_predict_batch_start = on_validation_batch_start
    on_test_batch_end = on_predict_batch_end = on_validation_batch_end
    on_test_end = on_predict_end = on_validation_end

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if isinstance(self._member, Doctor):
            self._member.attempt(self._member.finish)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if not self._is_in_charge(trainer):
            return
        is_parent = self._member is None and internals.has_waiting_parent(trainer) and trainer.state.fn == "fit"
        try:
            if self._led_session:
                self._led_session.on_failure(exception)
            for each in self._own_watchers(trainer):
                each.on_exception(trainer, pl_module, exception)
            if is_parent and self.run_dir:
                run = telling.in_parent(self.run_dir, failures.failure_of(exception, None, []))
                self._outcome.restate(triage.in_order(triage.issues_of(run)) if run else self.findings)
        finally:
            self._leave()

    def _leave(self) -> None:
        for each in self._at_work:
            each._leave()
        self._at_work = []
        super()._leave()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._member is not None and self.run_dir is not None:
            checkpoint[_CHECKPOINT_KEY] = self._versioned(run_dir=str(self.run_dir))

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        earlier = checkpoint.get(_CHECKPOINT_KEY, {}).get("run_dir")
        if isinstance(self._member, Doctor) and isinstance(earlier, str):
            self._member.attempt(self._member.goes_on_from, earlier)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_at_work": []}


def _doctors(trainer: Any) -> list[GPUDoctor]:
    return [each for each in trainer.callbacks if isinstance(each, GPUDoctor)]
