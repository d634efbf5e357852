"""Saves what a trial may change, and puts it back."""

import os
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_gpu_tools.hardware.finiteness import is_sharded, local_tensor
from lightning_gpu_tools.probing.random_streams import generator_state, set_generator_state
from lightning_gpu_tools.sizes import MiB
from lightning_gpu_tools.trainer.batches import tensor_bytes

# Larger than this, a container is data, not state: it is not searched.
_LARGEST_SEARCHED_CONTAINER = 10_000
_MOST_LOOSE_BYTES = 256 * MiB  # in all
_LARGEST_LOOSE_BYTES_IN_RAM, _SMALLEST_SPILLED_BYTES = 16 * MiB, 4096


class Attributes:
    """The attributes of some objects, the containers among them, and the random generators in those."""

    def __init__(self, owners: Iterable[object]) -> None:
        self._tensors: list[tuple[int, Tensor]] = []
        self._containers: list[tuple[Any, list[Any]]] = []
        self._generators: list[tuple[Any, Any]] = []
        self._seen: dict[int, Any] = {}  # kept alive, so that no id is used again
        self.add(owners)

    @property
    def tensors(self) -> list[Tensor]:
        """With arrays. Attributes come first, and what lies deep in containers last, since that may be a dataset."""
        return [tensor for _, tensor in sorted(self._tensors, key=lambda each: each[0])]

    @property
    def generators(self) -> list[Any]:
        return [generator for generator, _ in self._generators]

    def add(self, owners: Iterable[object]) -> None:
        """Save these too. Whatever was saved earlier stays as it was then."""
        for owner in owners:
            if hasattr(owner, "__dict__"):
                self._save(vars(owner))

    def _save(self, value: Any, depth: int = 0) -> None:
        if isinstance(value, str | int | float | None) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, Tensor):
            self._tensors.append((depth, value))
        elif type(value) is np.ndarray:
            with suppress(TypeError, ValueError):  # of objects, or read backwards
                self._tensors += [(depth, torch.from_numpy(value))] if value.flags.writeable else []
        elif isinstance(value, dict | list | set | deque | tuple):
            if not isinstance(value, tuple):
                self._containers.append((value, _contents(value)))
            if len(value) <= _LARGEST_SEARCHED_CONTAINER:
                for item in value.values() if isinstance(value, dict) else value:
                    self._save(item, depth + 1)
        elif isinstance(value, Optimizer | LRScheduler | GradScaler):
            self._save(vars(value), depth)
        elif (state := generator_state(value)) is not None:
            self._generators.append((value, state))

    def forget(self) -> None:
        """Let go of all that was saved, now and not when the garbage is next collected."""
        for saved in (self._tensors, self._containers, self._generators, self._seen):
            saved.clear()

    def restore(self) -> None:
        for container, contents in self._containers:
            current = _contents(container)
            if len(current) == len(contents) and all(a is b for a, b in zip(current, contents, strict=True)):
                continue
            container.clear()
            if isinstance(container, dict):
                for key, value in zip(contents[::2], contents[1::2], strict=True):  # a Counter's update() counts
                    container[key] = value
            elif isinstance(container, set):
                container.update(contents)
            else:
                container.extend(contents)
        for generator, state in self._generators:
            set_generator_state(generator, state)


class TensorValues:
    """A model's parameters, buffers and small loose tensors, copied off the device so as to take no room there.

    With a ``spill`` file the large ones take no RAM either.
    """

    def __init__(
        self,
        model: nn.Module,
        loose: Iterable[Tensor],
        of_any_size: Iterable[Tensor] = (),
        spill: IO[bytes] | None = None,
    ) -> None:
        tensors: dict[int, Tensor] = {id(each): each for each in (*model.parameters(), *model.buffers(), *of_any_size)}
        room_bytes = _MOST_LOOSE_BYTES
        for each in (each for each in loose if id(each) not in tensors):
            if (size_bytes := tensor_bytes(each)) <= min(
                room_bytes, room_bytes if spill else _LARGEST_LOOSE_BYTES_IN_RAM
            ):
                tensors[id(each)], room_bytes = each, room_bytes - size_bytes
        self._spill = spill
        self._saved = [
            (each, data := local_tensor(each).data, self._copy_of(data), each.requires_grad)
            for each in tensors.values()
            if each.is_leaf and not (each.is_meta or is_lazy(each) or each.is_nested) and each.layout is torch.strided
            if 0 not in each.stride()
        ]

    def _copy_of(self, data: Tensor) -> Tensor | int:
        """Or its place in the file."""
        is_plain = type(data) is Tensor and not (data.is_quantized or data.is_conj() or data.is_neg())
        if self._spill is not None and is_plain and tensor_bytes(data) >= _SMALLEST_SPILLED_BYTES:
            with suppress(OSError):  # the disk is full
                offset = self._spill.seek(0, os.SEEK_END)
                self._spill.write(data.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
                self._spill.flush()
                return offset
        return data.to("cpu", copy=True)

    def _read(self, offset: int, like: Tensor) -> Tensor:
        spill: Any = self._spill
        raw = torch.empty(tensor_bytes(like), dtype=torch.uint8, device="cpu")
        spill.seek(offset)
        spill.readinto(raw.numpy().data)
        return raw.view(like.dtype).view(like.shape)

    def restore(self) -> None:
        for tensor, data, copy, requires_grad in self._saved:
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                data.copy_(self._read(copy, data) if isinstance(copy, int) else copy)
                if not is_sharded(tensor):
                    tensor.data = data
                tensor.requires_grad, tensor.grad = requires_grad, None


def _contents(container: Any) -> list[Any]:
    return [each for pair in container.items() for each in pair] if isinstance(container, dict) else list(container)
