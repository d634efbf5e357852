"""What the package reads from Lightning's private attributes, and where the callbacks that act cut into its loops."""

import math
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torchmetrics import Metric

from lightning_gpu_tools.core.fit_plan import CheckpointSchedule, FitPlan
from lightning_gpu_tools.integrations.lightning import namespace
from lightning_gpu_tools.integrations.lightning.namespace import Trainer
from lightning_gpu_tools.runtime.intercept import Action, around, intercept

_takes_parameter = namespace.load("pytorch.utilities.signature_utils").is_param_in_hook_signature


def is_a(instance: object, *class_names: str) -> bool:
    """Do ``isinstance`` by name, since ``lightning.pytorch`` and ``pytorch_lightning`` have separate classes."""
    return any(base.__name__ in class_names for base in instance.__class__.__mro__)


def has_waiting_parent(trainer: Trainer) -> bool:
    """Return whether this process was spawned or forked by one that will get rank 0's results."""
    return trainer.local_rank == 0 and is_a(trainer.strategy.launcher, "_MultiProcessingLauncher", "_XLALauncher")


def spawns_ranks(trainer: Trainer) -> bool:
    return is_a(trainer.strategy.launcher, "_MultiProcessingLauncher")


def sigterm_exception(trainer: Trainer) -> BaseException:
    """Make the ``SIGTERMException`` of the package that this Trainer is from."""
    kind: type[BaseException] = sys.modules[type(trainer.fit_loop).__module__].SIGTERMException
    return kind()


def steps_logged(trainer: Trainer) -> int:
    """Return the step of ``self.log``, which is not ``global_step``. It moves on after the step's hooks have run."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def own_logged_step(trainer: Any) -> int | None:
    """Return the latest value that the script has logged as ``"step"``, which Lightning takes for the loggers' axis.

    It may be on the device. Lightning waits for it at the same logging step.
    """
    if not (trainer.loggers and trainer.is_global_zero):
        return None
    evaluated = trainer._results.values() if trainer.evaluating else ()
    values = [each._computed for each in evaluated if _is_step(each) and not each.meta.on_step]
    trained = trainer.fit_loop.epoch_loop._results.values() if trainer.state.fn == "fit" else ()
    values += [each._forward_cache for each in trained if _is_step(each) and not each.meta.on_epoch]
    step = next((float(each) for each in values if each is not None), math.nan)
    return int(step) if math.isfinite(step) else None


def _is_step(result: Any) -> bool:
    return bool(result.meta.name == "step" and result.meta.logger)


def is_accumulating(trainer: Trainer) -> bool:
    return trainer.fit_loop._should_accumulate()


def is_logging_step(trainer: Any) -> bool:
    """Answer alike on every rank, unlike Lightning's ``should_update_logs``, which also looks at ``should_stop``."""
    interval = trainer.log_every_n_steps
    due = trainer.fast_dev_run or (interval and (steps_logged(trainer) + 1) % interval == 0)
    return bool(due) and not is_accumulating(trainer)


def may_be_last_step(trainer: Trainer) -> bool:
    return trainer.is_last_batch or trainer.should_stop or trainer.fit_loop.epoch_loop._is_training_done


def was_last_batch(trainer: Trainer) -> bool:
    """Return whether the epoch is over, by its data or by ``limit_train_batches``."""
    return trainer.fit_loop.epoch_loop._num_ready_batches_reached()


def batches_begun(trainer: Trainer) -> tuple[int, int]:
    """Count the batches of training and of validation, with those of Lightning's tuners, which no callback sees."""
    loop = trainer.fit_loop.epoch_loop
    return loop.batch_progress.total.ready, loop.val_loop.batch_progress.total.ready


def nodes_asked_for(trainer: Trainer) -> int:
    """``trainer.num_nodes`` is the strategy's, and 1 under one that can't use several."""
    return max(trainer.num_nodes, trainer._accelerator_connector._num_nodes_flag)


def injects_sampler(trainer: Trainer) -> bool:
    return trainer._accelerator_connector.use_distributed_sampler


def averages_weights_now_and_then(trainer: Trainer) -> bool:
    return is_a(getattr(trainer.strategy, "_ddp_comm_state", None), "PostLocalSGDState")


def skips_backward(trainer: Trainer) -> bool:
    """Return whether this is the epoch that StochasticWeightAveraging adds, to update BatchNorm."""
    return trainer.fit_loop._skip_backward


def shows_callbacks(trainer: Any) -> bool:
    """Return whether our callbacks are in the list. Lightning's tuners and our trials take them out."""
    return any(is_a(each, "GPUToolsCallback") for each in trainer.callbacks)


def profiles_operators(trainer: Any) -> bool:
    return is_a(trainer.profiler, "PyTorchProfiler")


def has_costly_profiler(trainer: Any) -> bool:
    return is_a(trainer.profiler, "PyTorchProfiler", "AdvancedProfiler")


def step_fetches_own_batches(trainer: Trainer, step: str = "training_step") -> bool:
    """Return whether that method of the module takes a ``dataloader_iter``."""
    method = getattr(trainer.lightning_module, step, None)
    return callable(method) and bool(_takes_parameter(method, "dataloader_iter", explicit=True))


def is_compiled(trainer: Trainer) -> bool:
    model = trainer.lightning_module
    parts = (is_a(each, "OptimizedModule") or each._compiled_call_impl is not None for each in model.modules())
    return model._compiler_ctx is not None or any(parts)


def has_compiled_functions() -> bool:
    """Return whether this process has called ``torch.compile`` at all."""
    return any(torch._dynamo.eval_frame.cached_backends.values())


def accumulation_schedule(trainer: Trainer) -> dict[int, int] | None:
    """Return a GradientAccumulationScheduler's factors, by epoch."""
    scheduler = _callback(trainer, "GradientAccumulationScheduler")
    return scheduler.scheduling if scheduler else None


def logged_hyperparameters(owner: object) -> Any:
    """Return the copy of ``hparams`` that loggers are given."""
    return getattr(owner, "_hparams_initial", {})


def loss_scaler(trainer: Trainer) -> Any:
    """Return the GradScaler of ``16-mixed``, or ``None``."""
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    return scaler if scaler is not None and scaler.is_enabled() else None


def _callback(trainer: Any, class_name: str) -> Any:
    """Return Lightning's own of that name, or a subclass. The script's ``Timer`` may be another thing."""
    for callback in trainer.callbacks:
        for base in type(callback).__mro__:
            if base.__name__ == class_name and base.__module__.startswith(("lightning.", "pytorch_lightning.")):
                return callback
    return None


def plan_of_fit(trainer: Trainer, *, epoch_finished: bool) -> FitPlan:
    progress = trainer.fit_loop.epoch_loop.batch_progress
    timer = _callback(trainer, "Timer")
    validates = trainer.enable_validation
    return FitPlan(
        epoch=trainer.current_epoch,
        batches_in_epoch=progress.current.ready,
        batches_in_all=progress.total.ready,
        global_step=trainer.global_step,
        epoch_finished=epoch_finished,
        batches_per_epoch=trainer.num_training_batches,
        accumulation=trainer.accumulate_grad_batches if trainer.lightning_module.automatic_optimization else None,
        accumulation_from_epoch=tuple(sorted((accumulation_schedule(trainer) or {}).items())),
        max_epochs=math.inf if trainer.max_epochs in (None, -1) else trainer.max_epochs or 0,
        max_steps=math.inf if trainer.max_steps == -1 else trainer.max_steps,
        time_allowed_sec=timer.time_remaining() if timer else None,
        time_used_sec=timer.time_elapsed() if timer else None,
        stops_at_epoch_end=bool(timer) and timer._interval == "epoch",
        min_epochs=trainer.min_epochs or 0,
        min_steps=trainer.min_steps or 0,
        validation_batches=sum(trainer.num_val_batches) if validates else 0,
        validate_every_batches=trainer.val_check_batch if validates else None,
        validate_every_epochs=trainer.check_val_every_n_epoch,
        validate_every_sec=getattr(trainer, "_val_check_time_interval", None) if validates else None,
    )


def checkpoint_schedules(trainer: Any) -> list[CheckpointSchedule]:
    """Return one for each ModelCheckpoint from whose files a fit can be resumed."""
    schedules = []
    for each in trainer.callbacks:
        if not is_a(each, "ModelCheckpoint") or each.save_weights_only or not (each.save_top_k or each.save_last):
            continue
        interval = each._train_time_interval
        every_epochs = each.every_n_epochs
        every_batches = 0
        if every_epochs and not each._should_save_on_train_epoch_end(trainer):
            if not trainer.enable_validation:
                continue
            every_epochs = math.lcm(every_epochs, trainer.check_val_every_n_epoch or 1)
            if every_epochs == 1 and trainer.val_check_batch != trainer.num_training_batches:
                every_batches = trainer.val_check_batch or 0
        schedules.append(
            CheckpointSchedule(
                every_steps=each._every_n_train_steps,
                every_sec=interval.total_seconds() if interval else 0.0,
                every_epochs=0 if every_batches else every_epochs,
                every_batches=every_batches,
                needs_improvement=each.monitor is not None and each.save_top_k != -1,
            )
        )
    return schedules


def requeues_itself(trainer: Trainer) -> bool:
    """Return whether Lightning saves and resubmits the job on a signal from SLURM."""
    environment = trainer._accelerator_connector.cluster_environment
    return is_a(environment, "SLURMEnvironment") and getattr(environment, "auto_requeue", False)


def stops_early(trainer: Trainer) -> bool:
    return _callback(trainer, "EarlyStopping") is not None


def augments_on_device(trainer: Any) -> bool:
    owners = [each for each in (trainer.lightning_module, trainer.datamodule) if each is not None]
    return any(
        not getattr(each.on_after_batch_transfer, "__qualname__", "").startswith("DataHooks.") for each in owners
    )


def takes_hooks(optimizer: object) -> bool:
    """Return whether torch's step hooks work on it. On a wrapper around an optimizer they may not."""
    return hasattr(optimizer, "_optimizer_step_pre_hooks")


def overrides(callback: object, hook: str) -> bool:
    """Return whether a subclass of one of our callbacks has its own."""
    return not getattr(getattr(callback, hook), "__module__", "").startswith("lightning_gpu_tools.")


def training_loaders(trainer: Trainer) -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else combined.flattened


def script_objects(trainer: Any) -> list[object]:
    """Return those besides the model in which the script may keep tensors."""
    return [each for each in (*trainer.callbacks, trainer.datamodule) if each is not None]


def current_batch(trainer: Any) -> Any:
    return trainer._results.batch


def is_between_epochs(trainer: Trainer) -> bool:
    """Return whether ``callback_metrics`` holds the values of an epoch, and not of a step."""
    return trainer._logger_connector._first_loop_iter is None


def before_metrics_are_acted_on(cleanup: ExitStack, trainer: Any, action: Action) -> None:
    """Call ``action`` just before EarlyStopping, ModelCheckpoint or ReduceLROnPlateau reads ``callback_metrics``."""
    intercept(cleanup, trainer.fit_loop.epoch_loop, "_get_monitor_value", before=action)
    for callback in trainer.callbacks:
        if is_a(callback, "EarlyStopping") and hasattr(callback, "_run_early_stopping_check"):
            intercept(cleanup, callback, "_run_early_stopping_check", before=action)
        elif is_a(callback, "ModelCheckpoint") and hasattr(callback, "_monitor_candidates"):
            intercept(cleanup, callback, "_monitor_candidates", before=action)


def around_checkpoint(cleanup: ExitStack, trainer: Trainer, handler: Callable[..., Any]) -> None:
    """Wrap the making of a checkpoint's dict. No callback hook runs for one of weights alone."""
    around(cleanup, trainer._checkpoint_connector, "dump_checkpoint", handler)


def has_later_gradient_hooks(trainer: Any) -> bool:
    """Return whether the module, or a callback behind one of ours, has an ``on_before_optimizer_step``."""
    ours = [is_a(each, "GPUToolsCallback") for each in trainer.callbacks]
    later = [each for each in trainer.callbacks[ours.index(True) :] if not is_a(each, "GPUToolsCallback")]
    names = (getattr(each.on_before_optimizer_step, "__qualname__", "") for each in (*later, trainer.lightning_module))
    return not all(each.startswith(("Callback.", "ModelHooks.")) for each in names)


def after_training_batches(cleanup: ExitStack, trainer: Trainer, action: Action) -> None:
    """Call ``action`` before the first hook of a training epoch's end."""
    intercept(cleanup, trainer.fit_loop.epoch_loop, "run", after=action)


def before_validation(cleanup: ExitStack, trainer: Trainer, action: Action) -> None:
    """Call ``action`` before all hooks of each validation in a fit."""
    intercept(cleanup, trainer.fit_loop.epoch_loop.val_loop, "run", before=action)


def around_training_step(cleanup: ExitStack, trainer: Trainer, handler: Callable[..., Any]) -> None:
    """Wrap all of a batch's optimization. Its last argument is a dict of the step's, with any ``"batch"``."""
    loop = trainer.fit_loop.epoch_loop
    automatic = trainer.lightning_module.automatic_optimization
    around(cleanup, loop.automatic_optimization if automatic else loop.manual_optimization, "run", handler)


def around_backward(cleanup: ExitStack, trainer: Trainer, handler: Callable[..., Any]) -> None:
    """Its first argument is the loss. ``on_before_backward`` gets that scaled, when it may have overflowed."""
    around(cleanup, trainer.strategy, "backward", handler)


def around_optimizer_step(cleanup: ExitStack, trainer: Trainer, handler: Callable[..., Any]) -> None:
    around(cleanup, trainer.precision_plugin, "optimizer_step", handler)


def untoggle_optimizer(trainer: Trainer) -> None:
    """Restore ``requires_grad`` after a step that was cut short with an optimizer toggled."""
    frozen = trainer.lightning_module._param_requires_grad_state
    while frozen:
        parameter: Any
        parameter, required_grad = frozen.popitem()
        parameter.requires_grad = required_grad


def records_static_graph(trainer: Trainer) -> bool:
    """Return whether DDP counts how often each gradient is made in its first step. A replay would add to that."""
    return is_a(trainer.strategy.model, "DistributedDataParallel") and getattr(
        trainer.strategy.model, "static_graph", False
    )


def after_clipping(cleanup: ExitStack, trainer: Trainer, action: Action) -> None:
    """Call ``action`` when nothing is left between the gradients and the optimizer."""
    intercept(cleanup, trainer.precision_plugin, "_after_closure", after=action)


def once_on_device(cleanup: ExitStack, trainer: Trainer, action: Action) -> None:
    """Call ``action`` when the model is on its device, and has neither optimizers nor DDP's hooks on it yet."""
    name = "configure_ddp" if is_a(trainer.strategy, "DDPStrategy") else "setup_optimizers"
    intercept(cleanup, trainer.strategy, name if trainer.state.fn == "fit" else "setup_precision_plugin", before=action)


def ranks_sharing_a_batch(trainer: Trainer) -> int:
    """Return the ranks that get the same batch: more than one under tensor parallelism."""
    replicas = (trainer.distributed_sampler_kwargs or {}).get("num_replicas")
    return max(1, trainer.world_size // replicas) if replicas else 1


def logged_accumulators(trainer: Trainer) -> list[Metric]:
    """Return the running sums that ``self.log(..., on_epoch=True)`` keeps of plain tensors in training."""
    return [each for each in trainer.fit_loop.epoch_loop._results.values() if each.is_tensor and each.meta.on_epoch]
