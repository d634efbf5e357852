"""A place to run training steps that leaves no trace."""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer

from lightning_gpu_tools.errors import GPUToolsError
from lightning_gpu_tools.hardware.accelerator import Accelerator
from lightning_gpu_tools.hardware.device_memory import is_out_of_memory
from lightning_gpu_tools.probing.random_streams import RandomStreams
from lightning_gpu_tools.probing.snapshot import Attributes, TensorValues
from lightning_gpu_tools.trainer import batches, internals
from lightning_gpu_tools.trainer.loaders import BatchSizeSetting, Loaders
from lightning_gpu_tools.trainer.rehearsal import Rehearsal


class TrialData(NamedTuple):
    training_batch: Any
    validation_batches: list[Any]
    counted_samples: int | None
    declared_samples: int | None
    data_ended: bool
    loader_ram_bytes: int
    loader_shared_bytes: int


class Sandbox:
    """Use as a context manager. On leaving it, model, data, Trainer and random streams are as they were."""

    def __init__(
        self, trainer: Trainer, accelerator: Accelerator, setting: BatchSizeSetting, say_once: Callable[[str], None]
    ) -> None:
        self._trainer, self._accelerator, self._setting, self._say_once = trainer, accelerator, setting, say_once
        self._module = trainer.lightning_module
        self._rehearsal = Rehearsal(trainer)
        self._validates = trainer.enable_validation
        self._between_trials: Attributes | None = None

    def __enter__(self) -> "Sandbox":
        if any(torch.nn.parameter.is_lazy(each) for each in self._module.parameters()):
            raise GPUToolsError(
                "The model has lazy parameters. Run one forward pass before fit(), to give them shapes."
            )
        if internals.step_fetches_own_batches(self._trainer):
            raise GPUToolsError("training_step takes a dataloader_iter, so there is no batch to try. Drop the finder.")
        with ExitStack() as stack:
            streams = RandomStreams(self._accelerator)
            stack.callback(streams.write, streams.read())
            self._original = Attributes(self._module.modules())
            self._values = TensorValues(self._module, self._original.tensors)
            self._original.add([self._trainer.datamodule, *self._rehearsal.stage_props()])  # type: ignore[attr-defined]
            stack.callback(self._values.restore)
            stack.callback(self._original.restore)
            # A second batch size would switch a compiled model to dynamic shapes for good.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            # Autotuning tries workspaces as large as the free memory, which says nothing of what a batch needs.
            stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
            torch.backends.cudnn.benchmark = False
            self._scratch_folder = stack.enter_context(tempfile.TemporaryDirectory())
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exit.close()

    def prepare(self, batch_size: int) -> int | None:
        """Make the trial optimizers. Returns the largest batch size that the data allows, where that is known."""
        self._setting.apply(batch_size)
        loaders = Loaders(self._trainer)
        self._original.add(loaders.stateful_parts())
        bounds = [loaders.largest_batch_size()]
        if self._validates and internals.fewest_batches(self._trainer, validation=True) > 1:
            validation = Loaders(self._trainer, validation=True)
            if validation.declared_batch_size() == batch_size * len(validation.each):  # it follows the setting
                bounds.append(validation.largest_batch_size())
        self._rehearsal.begin(loaders.combined, self._scratch_folder)
        schedulers = [each.scheduler for each in self._trainer.lr_scheduler_configs]
        self._between_trials = Attributes([*self._module.modules(), *self._trainer.optimizers, *schedulers])
        return min(filter(None, bounds), default=None)

    @contextmanager
    def trial(self, batch_size: int) -> Iterator[None]:
        """Each trial starts as the fit will: with the first weights, and with no optimizer state."""
        assert self._between_trials is not None, "call prepare first"
        self._setting.apply(batch_size)
        try:
            yield
        finally:
            self._rehearsal.forget_logs()
            self._between_trials.restore()
            self._values.restore()

    def fetch(self) -> TrialData:
        loaders, first, in_flight = self._first_batches(validation=False)
        if any(batch is None for batch in first):
            raise GPUToolsError("The training loader gives no batch, so there is no batch size to find.")
        counts = [batches.count_samples(batch).samples for batch in first]
        _, validation, more = self._first_batches(validation=True) if self._validates else (None, [], (0, 0))
        return TrialData(
            loaders.nested(first),
            validation,
            counted_samples=None if None in counts else sum(filter(None, counts)),
            declared_samples=loaders.declared_batch_size(),
            data_ended=loaders.ended,
            loader_ram_bytes=in_flight[0] + more[0],
            loader_shared_bytes=in_flight[1] + more[1],
        )

    def _first_batches(self, *, validation: bool) -> tuple[Loaders, list[Any], tuple[int, int]]:
        loaders = Loaders(self._trainer, validation=validation)
        unread = Attributes(loaders.stateful_parts())
        try:
            first = loaders.first_batches()
        finally:
            unread.restore()
        return loaders, first, loaders.bytes_in_flight(first)

    def run_steps(self, data: TrialData) -> float:
        """Three steps and a validation, all but the first beside the optimizer's state. Returns the last's seconds."""
        self._rehearsal.training_step(data.training_batch, 0)
        self._validate(data.validation_batches)
        self._rehearsal.training_step(data.training_batch, 0)
        self._accelerator.synchronize()
        started_sec = time.perf_counter()
        self._rehearsal.training_step(data.training_batch, 1)  # beside the gradients of the one before
        self._accelerator.synchronize()
        return time.perf_counter() - started_sec

    def _validate(self, first_batches: list[Any]) -> None:
        try:
            for index, batch in enumerate(first_batches):
                if batch is not None:
                    self._rehearsal.validation_step(batch, index if len(first_batches) > 1 else None)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            self._validates = False
            self._say_once(f"validation_step failed in a trial ({error!r}), so validation's memory is not counted.")
