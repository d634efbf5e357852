"""Undoes what a forward pass does besides computing: BatchNorm's statistics, and the sums that metrics keep."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torchmetrics import Metric

from lightning_gpu_tools.hardware.finiteness import local_tensor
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
                elif _is_writable(buffer):
                    self._slots.append((module._buffers, name))
        self._values = _SlotValues()
        self.restore, self.restore_if = self._values.restore, self._values.restore_if

    def save(self) -> None:
        if self._slots:
            self._values.save(self._slots)


class Growth(NamedTuple):
    """What some batches have appended to one of a metric's lists."""

    state: "_ListState"
    generation: int
    start: int
    stop: int

    def undo(self) -> None:
        """Later growth stays. Earlier growth can't be undone after this."""
        if self.generation == self.state.generation:
            self.state.remove(self.start, self.stop)


class MetricRollback:
    """The same for the states of metrics, and the tensors in ``tallies``. Both may become more as the run goes on."""

    def __init__(self, find_metrics: Callable[[], Iterable[Metric]], tallies: dict[str, Tensor]) -> None:
        self._find_metrics, self._tallies = find_metrics, tallies
        self._values = _SlotValues()
        self._saved_ids: set[int] = set()
        self._lists: dict[tuple[int, str], _ListState] = {}

    def save(self) -> None:
        slots: list[_Slot] = [(self._tallies, name) for name in self._tallies]
        self._saved_ids = set()
        for metric in self._find_metrics():
            self._saved_ids.add(id(metric))
            slots.append((vars(metric), "_update_count"))
            for name, state in metric.metric_state.items():
                if not isinstance(state, list):
                    slots.append((vars(metric), name))
                else:
                    self._lists.setdefault((id(metric), name), _ListState(vars(metric), name)).mark()
        self._values.save(slots)

    def growth(self) -> list[Growth]:
        """Since `save`. The length of a list is on the host, so `restore_if` can't decide it."""
        return [each.growth() for each in self._lists.values()]

    def restore(self) -> None:
        self._values.restore()
        for growth in self.growth():
            growth.undo()
        for metric in self._find_metrics():
            if id(metric) not in self._saved_ids:  # the bad batch was its first
                metric.reset()
            metric._computed = None

    def restore_if(self, flag: Tensor) -> bool:
        """See `_SlotValues.restore_if`."""
        metrics = list(self._find_metrics())
        for metric in metrics:
            metric._computed = None
        return self._saved_ids.issuperset(map(id, metrics)) and self._values.restore_if(flag)


class _ListState:
    """A metric's list, followed by its length alone: ``forward`` replaces the list and copies its items.

    Positions count the removed items too, so that a removal moves no later one.
    """

    def __init__(self, holder: dict[str, Any], name: str) -> None:
        self._holder, self._name = holder, name
        self.generation = self._removed = self._mark = self._seen = 0

    def mark(self) -> None:
        self._mark = self._end()

    def growth(self) -> Growth:
        stop = self._end()
        return Growth(self, self.generation, self._mark, stop)

    def remove(self, start: int, stop: int) -> None:
        first = max(start - self._removed, 0)
        if isinstance(items := self._holder[self._name], list) and stop - self._removed <= len(items):
            count = max(stop - self._removed - first, 0)
            del items[first : first + count]
            self._removed += count
            self._mark = max(self._mark, stop)

    def _end(self) -> int:
        items = self._holder[self._name]
        end = self._removed + len(items) if isinstance(items, list) else self._seen
        if end < self._seen:  # the metric was reset
            self.generation, self._removed, self._mark, end = self.generation + 1, 0, 0, len(items)
        self._seen = end
        return end


class _FlatCopy:
    """Room for tensors of one dtype and device, in one piece, so that one kernel can work on them all."""

    def __init__(self, tensors: list[Tensor]) -> None:
        sizes = [each.numel() for each in tensors]
        with torch.inference_mode(False):
            self.flat = tensors[0].new_empty(sum(sizes))
            self.parts = [part.view(each.shape) for part, each in zip(self.flat.split(sizes), tensors, strict=True)]


class _SlotValues:
    """Dictionary entries as they were, whether they were since replaced or changed in place."""

    def __init__(self) -> None:
        self._entries: list[tuple[_Slot, Any]] = []
        self._tensor_entries: list[tuple[_Slot, Tensor]] = []
        self._layout: list[Any] = []
        self._groups: list[tuple[list[int], _FlatCopy]] = []
        self._scratch: dict[int, _FlatCopy] = {}

    def save(self, slots: list[_Slot]) -> None:
        self._entries = [(slot, slot[0].get(slot[1])) for slot in slots]
        self._tensor_entries = [entry for entry in self._entries if _has_values(entry[1])]
        tensors = [local_tensor(tensor) for _, tensor in self._tensor_entries]
        if (layout := list(map(_form, tensors))) != self._layout:
            groups = defaultdict(list)
            for position, (_, *kind) in enumerate(layout):
                groups[tuple(kind)].append(position)
            self._groups = [(group, _FlatCopy([tensors[i] for i in group])) for group in groups.values()]
            self._layout, self._scratch = layout, {}
        with torch.no_grad():
            for group, copy in self._groups:
                torch._foreach_copy_(copy.parts, [tensors[i] for i in group])

    def restore(self) -> None:
        for (holder, name), value in self._entries:
            holder[name] = value
        with torch.inference_mode():  # a tensor made during validation can be written only here
            for group, copy in self._groups:
                for position, part in zip(group, copy.parts, strict=True):
                    tensor = local_tensor(self._tensor_entries[position][1])
                    if tensor.shape != part.shape:
                        tensor.data = part.clone()
                    elif _is_writable(tensor):
                        tensor.data.copy_(part)  # through .data, so that a graph which is still needed stays valid

    def restore_if(self, flag: Tensor) -> bool:
        """Restore on the device, if a flag there is set, without waiting to learn whether it is.

        Returns ``False`` where that won't do, as when a shape has changed. The caller must then wait, and `restore`.
        """
        now: list[Any] = [holder.get(name) for (holder, name), _ in self._tensor_entries]
        if sum(_has_values(holder.get(name)) for (holder, name), _ in self._entries) != len(now):
            return False
        if not all(map(_has_values, now)) or list(map(_form, map(local_tensor, now))) != self._layout:
            return False
        is_set = flag.bool()
        with torch.inference_mode():
            for index, (group, saved) in enumerate(self._groups):
                tensors = [local_tensor(now[i]).data for i in group]
                if saved.flat.is_cpu:  # a bad value gets there only if the user has waited for it
                    if any(each.is_floating_point() and not each.isfinite().all() for each in tensors):
                        return False
                    continue
                if not all(map(_is_writable, tensors)):
                    return False
                scratch = self._scratch.get(index) or self._scratch.setdefault(index, _FlatCopy(tensors))
                torch._foreach_copy_(scratch.parts, tensors)
                torch.where(is_set.to(saved.flat.device), saved.flat, scratch.flat, out=scratch.flat)
                torch._foreach_copy_(tensors, scratch.parts)
        return True


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def _has_values(value: Any) -> bool:
    return isinstance(value, Tensor) and not is_lazy(value) and value.layout is torch.strided


def _is_writable(tensor: Tensor) -> bool:
    """Not sparse, and not expanded."""
    return tensor.layout is torch.strided and (tensor.is_contiguous() or 0 not in tensor.stride())
