"""Times a Trainer's fit as a trial, and keeps it from writing."""

from dataclasses import replace
from typing import Any

from lightning_gpu_tools.integrations.lightning import internals
from lightning_gpu_tools.integrations.lightning.callback import GPUToolsCallback
from lightning_gpu_tools.integrations.lightning.namespace import DummyLogger, LightningModule, Trainer
from lightning_gpu_tools.integrations.lightning.trainer_run import EngineRequest
from lightning_gpu_tools.runtime.engine import Engine, EngineContext
from lightning_gpu_tools.tune.messages import Script
from lightning_gpu_tools.tune.trial import files, request, sites
from lightning_gpu_tools.tune.trial.engine import TrialEngine, TrialLoop

_VALIDATION_BATCHES = 1  # a scheduler may need its metrics


class TrialCallback(GPUToolsCallback):
    """Goes first in the list. Make it where the script calls ``fit``."""

    def __init__(self) -> None:
        super().__init__()
        self._fit_site = sites.of_call("fit")
        self._config_keys = _keys_of_calling_cli()

    def setup(self, trainer: Any, pl_module: LightningModule, stage: str) -> None:
        for each in trainer.callbacks:  # not before now, since the module may add its own
            if internals.is_a(each, "Checkpoint", "EarlyStopping"):
                _turn_off(each)
        trainer.num_sanity_val_steps = 0
        if trainer.limit_val_batches:
            trainer.limit_val_batches = _VALIDATION_BATCHES
        super().setup(trainer, pl_module, stage)

    def on_fit_start(self, trainer: Any, pl_module: LightningModule) -> None:
        trainer.save_checkpoint = lambda *_, **__: None
        files.divert()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.on_fit_start(trainer, pl_module)  # it may have come before that, and the script's handlers may save
        super().on_exception(trainer, pl_module, exception)

    def _requests(self, trainer: Trainer, stage: str) -> list[EngineRequest]:
        return [each._replace(absorbs_errors=False) for each in super()._requests(trainer, stage)]

    def _create_engine(self, context: EngineContext, trainer: Trainer) -> Engine:
        loop = TrialLoop(
            loaders=lambda: internals.training_loaders(trainer),
            optimizers=lambda: trainer.optimizers,
            plan=lambda: internals.plan_of_fit(trainer, epoch_finished=False),
            describe=lambda script: self._describe(script, trainer),
        )
        return TrialEngine(context, loop)

    def _describe(self, script: Script, trainer: Any) -> Script:
        fixed = set()
        if trainer.precision != "32-true":
            fixed |= {"precision", "tf32"}
        if internals.is_compiled(trainer):
            fixed.add("torch.compile")
        if any(internals.is_a(each, "MemoryAwareBatchSizeFinder", "BatchSizeFinder") for each in trainer.callbacks):
            fixed.add("batch_size")
        return replace(
            script,
            values={name: value for name, value in script.values.items() if name not in fixed},
            switches={name: value for name, value in script.switches.items() if name not in fixed},
            sites=script.sites | {"fit": self._fit_site, "trainer": sites.of(trainer) or self._fit_site},
            config_keys=self._config_keys,
        )


class _ScratchLogger(DummyLogger):
    """Takes any call, and has a folder that is thrown away."""

    @property
    def save_dir(self) -> str:
        return str(request.folder())

    log_dir = root_dir = save_dir


def turn_off_outputs(trainer: Any) -> None:
    if trainer.loggers:
        trainer.loggers = [_ScratchLogger()]
    trainer.callbacks = [
        each for each in trainer.callbacks if not internals.is_a(each, "SaveConfigCallback", "GPUDoctor")
    ]


def _turn_off(callback: object) -> None:
    """It stays in the list, where the script may look for it."""
    vars(callback).update({name: lambda *_, **__: None for name in dir(callback) if name.startswith("on_")})


def _keys_of_calling_cli() -> tuple[str, ...]:
    for frame in sites.callers():
        for cli in list(frame.f_locals.values()):
            if any(each.__name__ == "LightningCLI" for each in type(cli).__mro__):
                config = cli.config[cli.subcommand] if cli.subcommand else cli.config
                return tuple(config.keys())
    return ()
