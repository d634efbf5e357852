"""``GPUDoctor``, which says what is wrong with a run and what to do."""

from collections.abc import Callable
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any

from lightning_gpu_tools.core import arguments, notices
from lightning_gpu_tools.doctor import ending, lightning, triage, watch
from lightning_gpu_tools.doctor.engine import DoctorEngine
from lightning_gpu_tools.gpu_monitor.callback import GPUUtilizationMonitor
from lightning_gpu_tools.integrations.lightning.callback import GPUToolsCallback
from lightning_gpu_tools.integrations.lightning.namespace import LightningModule, Trainer
from lightning_gpu_tools.integrations.lightning.trainer_run import EngineRequest
from lightning_gpu_tools.nan_guard.callback import NaNGuard
from lightning_gpu_tools.oom_guard.callback import OOMGuard
from lightning_gpu_tools.participation.callback import GPUParticipationChecker
from lightning_gpu_tools.runtime.engine import Engine, EngineContext
from lightning_gpu_tools.runtime.error_boundary import ErrorBoundary
from lightning_gpu_tools.throughput.callback import ThroughputMeter


class GPUDoctor(GPUToolsCallback):
    """Watches a run, and ends it with one verdict: is this normal, what holds it back, and what to change.

    It runs ``ThroughputMeter``, ``GPUUtilizationMonitor``, ``GPUParticipationChecker``, ``NaNGuard("warn")`` and
    ``OOMGuard("explain")``. Where the Trainer has one of these, or the finder, it uses that. It only watches.

    The verdict comes after a crash or Ctrl-C too, and goes to TensorBoard as text. ``run_dir`` gets a record as the fit
    goes, and ``report.html`` at its end. ``findings`` has those of all the callbacks, the costliest first.
    ``validate``, ``test`` and ``predict`` each get a verdict and a record too. Among Fabric's callbacks, it does
    what ``watch()`` does.

    Args:
        output_dir: Where each run gets a new folder. By default, ``gpu_doctor`` in the Trainer's log folder.
        batch_size_fn: Returns the number of samples in a batch, as for ``ThroughputMeter``.
        tokens_fn: Returns the number of tokens in a batch, as for ``ThroughputMeter``.

    Example::

        doctor = GPUDoctor("runs")
        Trainer(callbacks=[doctor]).fit(model)
        print(doctor.run_dir, [finding.code for finding in doctor.findings])
    """

    _stages = ("fit", "validate", "test", "predict")
    _is_set_up = False  # for the run that is going on
    _stand_in: type | None = None  # the entry point sets it on a doctor that it adds: that Trainer's own Callback

    def __init__(
        self,
        output_dir: str | Path | None = None,
        batch_size_fn: Callable[[Any], int] | None = None,
        tokens_fn: Callable[[Any], Any] | None = None,
    ) -> None:
        super().__init__()
        self.output_dir = arguments.folder("output_dir", output_dir)
        self._meter = ThroughputMeter(batch_size_fn, tokens_fn)
        self._watchers: list[GPUToolsCallback] = [
            self._meter,
            GPUUtilizationMonitor(),
            GPUParticipationChecker(),
            NaNGuard("warn"),
            OOMGuard("explain"),
        ]

    @property
    def run_dir(self) -> Path | None:
        """The folder of the latest fit, or without one of the latest run. ``None`` if that has none."""
        path = self._store.values.get("run_dir") or self._store.values.get("folder")
        return None if path is None else Path(path)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._is_set_up = True
        super().setup(trainer, pl_module, stage)

    def on_after_setup(self, **_: Any) -> None:
        watch.watch_fabric(self._store, self.output_dir, self._meter.batch_size_fn, self._meter.tokens_fn)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().teardown(trainer, pl_module, stage)
        self._is_set_up = False

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        super().on_exception(trainer, pl_module, exception)
        ErrorBoundary(type(self).__name__).run(self._fail_outside_run, trainer, exception)
        self._is_set_up = False

    def _create_engine(self, context: EngineContext, trainer: Trainer) -> Engine:
        return DoctorEngine(context, self._record_parent(trainer), lightning.loop_functions(trainer))

    def _record_parent(self, trainer: Trainer) -> Path | None:
        # A doctor that the entry point has added brings the folder of `run --output-dir`.
        output_dir = next((each.output_dir for each in (self, *_doctors(trainer)) if each.output_dir), None)
        return lightning.record_parent(trainer, output_dir)

    def _requests(self, trainer: Trainer, stage: str) -> list[EngineRequest]:
        if not self._is_in_charge(trainer):
            return []
        requests = super()._requests(trainer, stage)
        watchers = self._own_watchers(trainer)
        if self._meter not in watchers and (self._meter.batch_size_fn or self._meter.tokens_fn):
            notices.warn(
                "The Trainer's own ThroughputMeter does the counting. Pass batch_size_fn and tokens_fn to that, and "
                "not to GPUDoctor."
            )
        for watcher in watchers:
            requests += [each._replace(is_under_doctor=True) for each in watcher._requests(trainer, stage)]
        return requests

    def _is_in_charge(self, trainer: Any) -> bool:
        """Return whether it is the Trainer's first doctor. The user's come before one that the entry point added."""
        return min(_doctors(trainer), key=lambda each: each._stand_in is not None, default=self) is self

    def _own_watchers(self, trainer: Any) -> list[GPUToolsCallback]:
        """Return those of its watchers whose kind the Trainer lacks."""
        return [own for own in self._watchers if not any(isinstance(each, type(own)) for each in trainer.callbacks)]

    def _fail_in_parent(self, trainer: Trainer, error: BaseException) -> None:
        if not self._is_in_charge(trainer):
            return
        for each in self._own_watchers(trainer):
            each._fail_in_parent(trainer, error)
        folder = self._folder_from_child(trainer)
        run = None if folder is None else ending.end_in_parent(folder, error)
        if run is not None:
            self._store.replace_findings(triage.findings_of(run))

    def _folder_from_child(self, trainer: Trainer) -> Path | None:
        """Return the folder that a rank of this launch of ``ddp_spawn`` has made."""
        path = self._store.values.get("folder")
        is_of_this_launch = self._store.values.get("pid") in lightning.spawned_pids(trainer)
        return Path(path) if path and is_of_this_launch else None

    def _fail_outside_run(self, trainer: Trainer, error: BaseException) -> None:
        """Lightning sets up a DataModule before it calls any callback, and calls some hooks after the verdict."""
        if not (trainer.is_global_zero and self._is_in_charge(trainer)):
            return
        if lightning.is_from_last_hooks(error):
            folder = self._store.values.get("folder")
            run = None if folder is None else ending.end_after_verdict(Path(folder), error)
            if run is not None:
                self._store.replace_findings(triage.findings_of(run))
        elif not self._is_set_up and self._store.values.get("pid") not in lightning.spawned_pids(trainer):
            self._fail_before_setup(trainer, error)

    def _fail_before_setup(self, trainer: Trainer, error: BaseException) -> None:
        failure = ending.failure_of(error, None if lightning.spawned_pids(trainer) else 0, [])
        folder, run = ending.end_before_setup(self._record_parent(trainer), lightning.bare_record(trainer), failure)
        self._store.values["folder"] = folder and str(folder)
        if run.stage == "fit":
            self._store.values["run_dir"] = folder and str(folder)
        self._store.replace_findings(triage.findings_of(run))

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Lightning appends an added doctor to the script's own list, and what saves that must load without us.
        if self._stand_in is not None and get_spawning_popen() is None:
            return self._stand_in, ()
        return super().__reduce_ex__(protocol)


def _doctors(trainer: Any) -> list[GPUDoctor]:
    return [each for each in trainer.callbacks if isinstance(each, GPUDoctor)]
