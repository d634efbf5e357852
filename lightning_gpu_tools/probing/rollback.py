"""Undoes what a forward pass does besides computing: BatchNorm's statistics, and the sums that metrics keep."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torchmetrics import Metric

from lightning_gpu_tools.sizes import MiB
from lightning_gpu_tools.trainer.batches import tensor_bytes

# A buffer this large is a table, not a statistic, and a copy at each step would cost too much.
LARGEST_BUFFER_BYTES = 64 * MiB

_Slot = tuple[dict[str, Any], str]


class BufferRollback:
    """Saves a model's buffers before each optimizer step's first batch, in one copy for each dtype."""

    def __init__(self, model: nn.Module) -> None:
        self.too_large: list[str] = []
        self._slots: list[_Slot] = []
        for prefix, module in model.named_modules():
            for name, buffer in module._buffers.items():
                if buffer is None or is_lazy(buffer):
                    self._slots.append((module._buffers, name))
                elif tensor_bytes(buffer) > LARGEST_BUFFER_BYTES:
                    self.too_large.append(f"{prefix}.{name}".lstrip("."))
                elif buffer.layout is torch.strided and 0 not in buffer.stride():
                    self._slots.append((module._buffers, name))
        self._values = _SlotValues()

    def __len__(self) -> int:
        return len(self._slots)

    def save(self) -> None:
        self._values.save(self._slots)

    def restore(self) -> None:
        self._values.restore()


class MetricRollback:
    """The same for the states of metrics. ``find_metrics`` may give more of them as the run goes on."""

    def __init__(self, find_metrics: Callable[[], Iterable[Metric]]) -> None:
        self._find_metrics = find_metrics
        self._values = _SlotValues()
        self._saved_ids: set[int] = set()

    def save(self) -> None:
        metrics = list(self._find_metrics())
        self._saved_ids = set(map(id, metrics))
        self._values.save([(vars(each), name) for each in metrics for name in (*each.metric_state, "_update_count")])

    def restore(self) -> None:
        self._values.restore()
        for metric in self._find_metrics():
            if id(metric) not in self._saved_ids:  # the bad batch was its first
                metric.reset()
            metric._computed = None


class _SlotValues:
    """Dictionary entries as they were, whether they were since replaced, changed in place or appended to."""

    def __init__(self) -> None:
        self._entries: list[tuple[_Slot, Any]] = []
        self._tensors: list[Tensor] = []
        self._copies: list[Tensor] = []
        self._layout: list[Any] = []
        self._groups: list[list[int]] = []

    def save(self, slots: list[_Slot]) -> None:
        values = [holder.get(name) for holder, name in slots]
        # A metric's forward clears its lists in place.
        values = [value.copy() if isinstance(value, list) else value for value in values]
        self._entries = list(zip(slots, values, strict=True))
        self._tensors = [value for value in values if isinstance(value, Tensor) and not is_lazy(value)]
        layout = [(tensor.shape, tensor.dtype, tensor.device) for tensor in self._tensors]
        if layout != self._layout:
            self._layout, self._copies = layout, [torch.empty_like(tensor) for tensor in self._tensors]
            groups = defaultdict(list)
            for position, (_, *kind) in enumerate(layout):
                groups[tuple(kind)].append(position)
            self._groups = list(groups.values())
        with torch.no_grad():
            for group in self._groups:
                torch._foreach_copy_([self._copies[i] for i in group], [self._tensors[i] for i in group])

    def restore(self) -> None:
        for (holder, name), value in self._entries:
            holder[name] = value.copy() if isinstance(value, list) else value
        with torch.inference_mode():  # a tensor made during validation can be written only here
            for tensor, copy in zip(self._tensors, self._copies, strict=True):
                if tensor.shape == copy.shape:
                    tensor.data.copy_(copy)  # through .data, so that a graph which is still needed stays valid
                else:
                    tensor.data = copy.clone()
