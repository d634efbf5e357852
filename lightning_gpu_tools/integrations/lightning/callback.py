"""What every callback has in common: its findings, and the hooks that it passes on to its engine."""

import sys
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from torch import Tensor
from torch.optim import Optimizer

from lightning_gpu_tools.core import notices
from lightning_gpu_tools.core.errors import GPUToolsError
from lightning_gpu_tools.core.finding import Finding
from lightning_gpu_tools.integrations.lightning import internals, namespace, run_end
from lightning_gpu_tools.integrations.lightning.namespace import Callback, LightningModule, Trainer
from lightning_gpu_tools.integrations.lightning.trainer_run import EngineRequest, TrainerRun, active_runs
from lightning_gpu_tools.runtime.engine import STATE_VERSION, Engine, EngineContext
from lightning_gpu_tools.runtime.error_boundary import ErrorBoundary
from lightning_gpu_tools.runtime.finding_store import FindingStore


class GPUToolsCallback(Callback, ABC):
    """A callback keeps its arguments and its findings. It makes a new engine for each run."""

    _stages: ClassVar[tuple[str, ...]] = ("fit",)
    _has_met_fabric = False

    def __init__(self) -> None:
        add_missing_bases()
        self._store = FindingStore()

    @property
    def findings(self) -> list[Finding]:
        """What was found since the latest fit began. Whole on global rank 0, and in the parent of ``ddp_spawn``."""
        return self._store.findings

    @property
    def _acts(self) -> bool:
        """Whether it may change or end the run. Otherwise it is a watcher."""
        return False

    @abstractmethod
    def _create_engine(self, context: EngineContext, trainer: Trainer) -> Engine: ...

    def _requests(self, trainer: Trainer, stage: str) -> list[EngineRequest]:
        if stage not in self._stages:
            return []
        own_class = next(each for each in type(self).__mro__ if each.__module__.startswith("lightning_gpu_tools."))
        kind = own_class.__name__ + ("-acting" if self._acts else "")
        return [EngineRequest(type(self).__name__, kind, self._store, self._create_engine, self._acts, not self._acts)]

    def _join_run(self, trainer: Any, stage: str) -> None:
        if sum(each is self for each in trainer.callbacks) > 1:
            raise GPUToolsError("It is in the list of callbacks twice, and would count each batch twice.")
        requests = self._requests(trainer, stage)
        if requests:
            run = active_runs.get(id(trainer)) or TrainerRun(trainer, type(self).__name__)
            run.add(self, requests)

    def _pass_on(self, trainer: Trainer, event: str, *args: Any) -> None:
        run = active_runs.get(id(trainer))
        if run is not None:
            for handler in run.handlers.get((id(self), event), ()):
                handler(*args)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        run = active_runs.get(id(trainer))
        if run is not None and (run.context.stage != stage or run.has(self)):
            run.end_for_nested_run()
        ErrorBoundary(type(self).__name__, acts=self._acts).run(self._join_run, trainer, stage)

    def on_after_setup(self, **_: Any) -> None:
        """Fabric calls this, and `on_after_optimizer_step`, and none of a Trainer's hooks."""
        if not self._has_met_fabric:
            self._has_met_fabric = True
            notices.warn(f"{type(self).__name__} does nothing under Fabric. It needs a Trainer. GPUDoctor works there.")

    def on_after_optimizer_step(self, **_: Any) -> None:
        self.on_after_setup()

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._pass_on(trainer, "load_checkpoint", checkpoint)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._pass_on(trainer, "save_checkpoint", checkpoint)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._acts and not (id(trainer) in active_runs and active_runs[id(trainer)].has(self)):
            raise GPUToolsError(
                f"{type(self).__name__} was not set up. Pass it to the Trainer before fit(), and in a subclass, call "
                "super().setup."
            )
        self._pass_on(trainer, "start_training")

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._pass_on(trainer, "before_batch", batch, batch_idx)

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        self._pass_on(trainer, "before_backward")

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        self._pass_on(trainer, "before_optimizer_step", optimizer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._pass_on(trainer, "after_batch")

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._pass_on(trainer, "end_epoch")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._pass_on(trainer, "end_training")

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._pass_on(trainer, "end_fit")

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._pass_on(trainer, "start_evaluation")

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._pass_on(trainer, "before_evaluation_batch", batch)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._pass_on(trainer, "after_evaluation_batch", batch_idx)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._pass_on(trainer, "end_evaluation")

    on_test_start = on_predict_start = on_validation_start
    on_test_batch_start = on_predict_batch_start = on_validation_batch_start
    on_test_batch_end = on_predict_batch_end = on_validation_batch_end
    on_test_end = on_predict_end = on_validation_end

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        run = active_runs.get(id(trainer))
        if run is not None:
            run.fail(exception, False)
        elif internals.has_waiting_parent(trainer):
            ErrorBoundary(type(self).__name__).run(self._fail_in_parent, trainer, exception)

    def _fail_in_parent(self, trainer: Trainer, error: BaseException) -> None:
        """Handle an error in the parent of ``ddp_spawn``, where no run is going on and it only quotes a child's."""
        if self._acts:  # it may be why the run has ended
            run_end.skip_checkpoints_on_exception(trainer, "this process holds only the untrained model")

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        run = active_runs.get(id(trainer))
        if run is not None:
            run.finish()

    def _is_loading_for_evaluation(self) -> bool:
        """Return whether a checkpoint is loaded only to be evaluated, which must rewind no count."""
        return any(each.has(self) and each.context.stage != "fit" for each in list(active_runs.values()))

    def _versioned(self, **state: Any) -> dict[str, Any]:
        return {"version": STATE_VERSION, **state}

    def _check_version(self, state: dict[str, Any]) -> None:
        if state.get("version") != STATE_VERSION:
            raise GPUToolsError(
                f"This checkpoint holds version {state.get('version')} of {type(self).__name__}'s state, and this "
                f"release reads version {STATE_VERSION}. Upgrade lightning-gpu-tools."
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        add_missing_bases()
        vars(self).update(state)


def add_missing_bases() -> None:
    """Derive from the ``Callback`` of each Lightning package that is imported. Each Trainer insists on its own."""
    for package in namespace.imported_packages():
        base = getattr(sys.modules[package], "Callback", Callback)  # missing while that is still being imported
        if not issubclass(GPUToolsCallback, base):
            GPUToolsCallback.__bases__ = (*GPUToolsCallback.__bases__, base)


add_missing_bases()
