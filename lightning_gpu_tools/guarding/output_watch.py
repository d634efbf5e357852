"""Follows what goes into and out of the model in validation and test, to tell a diverged model from a 0/0."""

from collections import OrderedDict, deque
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from torchmetrics import Metric, MetricCollection

from lightning_gpu_tools.diagnosis.metric_causes import Magnitudes
from lightning_gpu_tools.diagnosis.numerics import HUGE
from lightning_gpu_tools.guarding import magnitudes
from lightning_gpu_tools.hardware.accelerator import Accelerator, Readback
from lightning_gpu_tools.trainer.batch_tensors import float_tensors
from lightning_gpu_tools.trainer.internals import is_a

# A model may return every layer's cache, and a cell may be called for every token.
_MOST_TENSORS_IN_A_CALL, _MOST_CALLS_IN_A_BATCH = 2, 16
_MOST_UNSENT = 256


class _Source(NamedTuple):
    module: str | None  # None for the model's input
    batch: int
    samples: int


class OutputWatch:
    """Hooks the outermost modules that have weights, between `start` and `stop`. A loss module has none."""

    def __init__(self, model: nn.Module, accelerator: Accelerator) -> None:
        self._model, self._accelerator = model, accelerator
        self._hooks = ExitStack()
        # The same hooks under the same key each time, or compiled code would compile again for every validation.
        self._key = RemovableHandle(OrderedDict()).id
        self._hook_of: dict[str, Any] = {}
        self._forget()

    def _forget(self) -> None:
        self._batches = self._calls = 0
        self._unsent: list[tuple[_Source, Tensor]] = []
        self._sent: deque[tuple[list[_Source], Readback]] = deque()
        self._summaries: dict[str | None, Magnitudes] = {}

    def start(self) -> None:
        self.stop()
        self._forget()
        for name, module in _outermost(self._model, ""):
            # A hooked encoder layer would leave its fast path, and round differently.
            if not is_a(module, "TransformerEncoderLayer", "ScriptModule"):
                module._forward_hooks[self._key] = self._hook_of.setdefault(name, _Hook(self, name))
                module._forward_hooks_with_kwargs[self._key] = True
                for hooks in (module._forward_hooks, module._forward_hooks_with_kwargs):
                    self._hooks.callback(hooks.pop, self._key, None)

    def stop(self) -> None:
        self._hooks.close()

    def end_batch(self, batch: Any) -> int:
        """Returns the batch's number in this evaluation."""
        if not self._calls:  # no hook has seen the model's input
            with suppress(Exception):
                self._measure(None, next(float_tensors(batch), None))
        self._calls, self._batches = 0, self._batches + 1
        if len(self._unsent) > _MOST_UNSENT:
            self._send(wait=not self._accelerator.times_own_work)
        return self._batches - 1

    def summaries(self) -> tuple[Magnitudes | None, Magnitudes | None]:
        """Of the model's input, and of the first module with a bad output or else any. It waits."""
        self._send(wait=True)
        outputs = [each for module, each in self._summaries.items() if module is not None]
        return self._summaries.get(None), max(outputs, key=lambda each: each.bad_samples > 0, default=None)

    def note(self, name: str, inputs: Any, output: Any) -> None:
        self._calls += 1
        if self._calls > _MOST_CALLS_IN_A_BATCH:
            return
        with suppress(Exception):  # this only explains a finding, which is not worth the user's step
            if self._calls == 1:
                self._measure(None, inputs)
            self._measure(name, output)

    def _measure(self, module: str | None, value: Any) -> None:
        # A scalar is a loss that the model has computed itself, and may be the very 0/0 to be explained.
        tensors = islice((each for each in float_tensors(value) if each.ndim), _MOST_TENSORS_IN_A_CALL)
        for position, tensor in enumerate(tensors):
            is_data = module is None and position == 0  # there -inf is no mask, but the log of 0
            if (rows := magnitudes.of_samples(tensor.abs() if is_data else tensor)) is not None:
                rows = rows.float()
                reading = torch.stack([rows.amax(), (rows < HUGE).sum(dtype=torch.float32)])
                source = _Source(module, self._batches, len(rows))
                self._unsent.append((source, reading.to(self._accelerator.device, non_blocking=reading.is_cpu)))

    def _send(self, *, wait: bool) -> None:
        if self._unsent:
            sources, readings = zip(*self._unsent, strict=True)
            self._sent.append((list(sources), self._accelerator.read_later(torch.stack(readings))))
            self._unsent = []
        while self._sent and (wait or self._sent[0][1].arrived()):
            arrived, readback = self._sent.popleft()
            for (module, batch, samples), (peak, good_samples) in zip(arrived, readback.value(), strict=True):
                so_far = self._summaries.get(module) or Magnitudes(module or "")
                self._summaries[module] = so_far.with_batch(batch, peak, samples, samples - int(good_samples))


class _Hook:
    def __init__(self, watch: OutputWatch | None = None, name: str = "") -> None:
        self._watch, self._name = watch, name

    def __call__(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if not torch.compiler.is_compiling() and self._watch is not None:
            self._watch.note(self._name, (args, kwargs), output)

    def __reduce__(self) -> Any:
        return _Hook, ()  # a copy of the model is not watched


def _outermost(parent: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    for name, module in parent.named_children():
        if isinstance(module, Metric | MetricCollection) or next(module.parameters(), None) is None:
            continue
        if isinstance(module, nn.ModuleList | nn.ModuleDict):
            yield from _outermost(module, f"{prefix}{name}.")
        else:
            yield prefix + name, module
