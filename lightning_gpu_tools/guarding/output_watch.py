"""Follows what goes into and out of the model in validation and test, to tell a diverged model from a 0/0."""

import math
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from torchmetrics import Metric, MetricCollection

from lightning_gpu_tools.guarding.magnitudes import new_peak, raise_peak
from lightning_gpu_tools.trainer.batch_tensors import float_tensors

# A model may return every layer's cache, and a cell may be called for every token.
_MOST_TENSORS_IN_A_CALL, _MOST_CALLS_IN_A_BATCH = 2, 16


class OutputWatch:
    """Hooks the outermost modules that have weights, between `start` and `stop`. A loss module has none."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model, self._device = model, device
        self._hooks = ExitStack()
        # The same hooks under the same key each time, or compiled code would compile again for every validation.
        self._key = RemovableHandle(OrderedDict()).id
        self._hook_of: dict[str, Any] = {}
        self._output_peaks: dict[str, Tensor] = {}
        self._input_peak: Tensor | None = None
        self._calls = 0

    def start(self) -> None:
        self.stop()
        self._output_peaks, self._input_peak, self._calls = {}, new_peak(self._device), 0
        for name, module in _outermost(self._model, ""):
            # A hooked encoder layer would leave its fast path, and round differently.
            if not isinstance(module, nn.TransformerEncoderLayer | torch.jit.ScriptModule):
                module._forward_hooks[self._key] = self._hook_of.setdefault(name, _Hook(self, name))
                module._forward_hooks_with_kwargs[self._key] = True
                for hooks in (module._forward_hooks, module._forward_hooks_with_kwargs):
                    self._hooks.callback(hooks.pop, self._key, None)

    def stop(self) -> None:
        self._hooks.close()

    def end_batch(self) -> None:
        self._calls = 0

    def peaks(self) -> tuple[float | None, tuple[str, float] | None]:
        """The model's input, and the first module with a non-finite output or else the largest. It waits."""
        if self._input_peak is None or not self._output_peaks:
            return None, None
        input_peak, *values = torch.stack([self._input_peak, *self._output_peaks.values()]).tolist()
        outputs = zip(self._output_peaks, values, strict=True)
        return input_peak, max(outputs, key=lambda each: each[1] if math.isfinite(each[1]) else math.inf)

    def note(self, name: str, inputs: Any, output: Any) -> None:
        self._calls += 1
        if self._calls > _MOST_CALLS_IN_A_BATCH or self._input_peak is None:
            return
        with suppress(Exception):  # this only explains a finding, which is not worth the user's step
            for tensor in islice(float_tensors(inputs), _MOST_TENSORS_IN_A_CALL if self._calls == 1 else 0):
                raise_peak(self._input_peak, tensor)
            # A scalar is a loss that the model has computed itself, and may be the very 0/0 to be explained.
            for tensor in islice((each for each in float_tensors(output) if each.ndim), _MOST_TENSORS_IN_A_CALL):
                if name not in self._output_peaks:
                    self._output_peaks[name] = new_peak(self._device)
                raise_peak(self._output_peaks[name], tensor)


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
