"""Reads, copies and compares nested values: batches, and whatever a module returns. All of it rests on `walk`."""

import copy
import dataclasses
import math
from collections import Counter, UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import DataLoader, IterableDataset

from lightning_gpu_tools.devices.readings import LoaderSettings

Shapes = tuple[tuple[int, ...], ...]
Route = tuple[tuple[Any, Any], ...]  # each container on the way to a part, with the key in it

# A batch may carry a whole tokenizer or dataset along, or refer to itself.
DEEPEST = 6
_MAX_PARTS = 4096
_MAX_FIELDS = 8  # a longer list that begins with a string is taken for texts
_WITHOUT_PARTS = (str, bytes, int, float, type(None), type, nn.Module)


class SampleCount(NamedTuple):
    """The samples in a batch. If it is ``doubtful``, its parts disagree, and this is the length that most have."""

    samples: int | None
    doubtful: bool = False


class Encoding(NamedTuple):
    """A tokenizer's output. ``mask`` is there only if it can tell padding."""

    name: str
    input_ids: Tensor
    mask: Tensor | None


def named_parts(value: Any) -> Iterable[tuple[Any, Any]]:
    """Return what a container or an object holds directly, each with its index, key or name."""
    if isinstance(value, list | tuple):
        if len(value) > _MAX_FIELDS and isinstance(value[0], str | bytes) and not hasattr(value, "_fields"):
            return ()
        return enumerate(value[:_MAX_PARTS])
    if isinstance(value, Mapping):
        return value.items() if len(value) <= _MAX_PARTS else ()
    if isinstance(value, _WITHOUT_PARTS):
        return ()
    if is_graph(value):
        return value.to_dict().items()  # type: ignore[no-any-return]
    names = getattr(value, "__dataclass_fields__", None) or getattr(value, "__dict__", ())
    return [(name, getattr(value, name, None)) for name in names if not name.startswith("_")]


def walk(value: Any, is_leaf: Callable[[Any], bool] | None = None, route: Route = ()) -> Iterator[tuple[Route, Any]]:
    """Yield ``value`` and all that it holds, depth first. Tensors are leaves, as is what ``is_leaf`` accepts."""
    yield route, value
    if isinstance(value, Tensor) or len(route) >= DEEPEST or (is_leaf is not None and is_leaf(value)):
        return
    for key, part in named_parts(value):
        if isinstance(part, Tensor):  # the usual case, without the cost of another generator
            yield (*route, (value, key)), part
        else:
            yield from walk(part, is_leaf, (*route, (value, key)))


def accessor(container: Any, key: Any) -> str:
    """Return the code that takes a part from its container, such as ``['image']`` or ``.image``."""
    if isinstance(container, tuple) and hasattr(container, "_fields"):
        return f".{container._fields[key]}"
    return f"[{key!r}]" if isinstance(container, Mapping | list | tuple) else f".{key}"


def tensors(value: Any) -> Iterator[Tensor]:
    return (part for _, part in walk(value) if isinstance(part, Tensor))


def named_tensors(value: Any, path: str = "batch") -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor with the expression that reaches it, such as ``batch['image']``."""
    for route, part in walk(value):
        if isinstance(part, Tensor):
            yield path + "".join(accessor(*step) for step in route), part


def float_tensors(value: Any) -> Iterator[Tensor]:
    return (each for each in tensors(value) if each.is_floating_point() or each.is_complex())


def tensor_bytes(batch: Any) -> int:
    """Return the size of its tensors and arrays."""
    if isinstance(batch, Tensor):
        return batch.numel() * batch.element_size()
    total_bytes = 0
    for _, part in walk(batch, _is_array):
        if isinstance(part, Tensor):
            total_bytes += part.numel() * part.element_size()
        elif _is_array(part):
            total_bytes += part.nbytes
    return total_bytes


def loader_settings(loaders: Sequence[Any], batch: Any) -> LoaderSettings | None:
    """Return those of the loader with the fewest workers, or ``None`` unless all are DataLoaders."""
    if not loaders or not all(isinstance(each, DataLoader) for each in loaders):
        return None
    loader = min(loaders, key=lambda each: each.num_workers)
    return LoaderSettings(
        loader.num_workers,
        loader.prefetch_factor or 2,
        loader.persistent_workers,
        loader.pin_memory,
        tensor_bytes(batch),
        isinstance(loader.dataset, IterableDataset),
    )


def shapes(batch: Any) -> Shapes:
    """Return the shapes of all that the batch holds. Batches with equal shapes have as many samples."""
    if type(batch) is Tensor and not batch.is_nested:
        return (batch.shape,)
    found: list[tuple[int, ...]] = []
    for _, part in walk(batch):
        if not isinstance(part, Tensor):
            length = _own_length(part)
            if length is not None:
                found.append(getattr(part, "shape", None) or (length,))
        elif part.is_nested:
            found.append((part.size(0), part.numel() // max(part.size(0), 1)))
        else:
            found.append(part.shape)
    return tuple(found)


def count_samples(batch: Any, *, may_be_zipped: bool = True) -> SampleCount:
    offsets = _field(batch, "cu_seq_lens_q")
    if isinstance(offsets, Tensor):  # sequences packed into one row
        return SampleCount(len(offsets) - 1)
    input_ids = _field(batch, "input_ids")
    if isinstance(input_ids, Tensor) and input_ids.ndim > 1:
        return SampleCount(input_ids.size(0))
    if may_be_zipped and is_zipped(batch):
        return SampleCount(len(batch[0]))

    def length_of(part: Any) -> int | None:
        if isinstance(part, Tensor):
            return part.size(0) if part.ndim else None
        if part is not batch and _are_unstacked_images(part):
            return len(part)
        return _own_length(part)

    parts = walk(batch, lambda part: length_of(part) is not None)
    lengths = [length for length in (length_of(part) for _, part in parts) if length is not None]
    if not lengths:
        return SampleCount(None)
    if lengths.count(lengths[0]) == len(lengths):
        return SampleCount(lengths[0])
    return SampleCount(Counter(lengths).most_common(1)[0][0], doubtful=True)


def loose_tensors(batch: Any) -> int:
    """Return how many tensors its samples held before they were collated."""
    found = list(tensors(batch))
    samples = count_samples(batch).samples or 0
    if len(found) >= samples:  # a list of samples, whose lengths may equal their number by chance
        return len(found)
    return sum(samples if each.ndim and each.size(0) == samples else 1 for each in found)


def encodings(batch: Any) -> Iterator[Encoding]:
    """Yield each ``input_ids`` with its ``attention_mask``, and such pairs as ``chosen_input_ids`` too."""
    for route, part in walk(batch):
        if not route or not isinstance(part, Tensor):
            continue
        container, key = route[-1]
        if isinstance(key, str) and "input_ids" in key:
            mask = _field(container, key.replace("input_ids", "attention_mask"))
            tells_padding = isinstance(mask, Tensor) and mask.shape == part.shape
            yield Encoding(".".join(str(each) for _, each in route), part, mask if tells_padding else None)


def by_loader(batch: Any, loaders: Any) -> Iterator[tuple[Any, Any]]:
    """Yield each batch with its loader. Lightning nests several loaders' batches as the loaders are nested."""
    if isinstance(loaders, Mapping) and isinstance(batch, Mapping) and batch.keys() == loaders.keys():
        for key, loader in loaders.items():
            yield from by_loader(batch[key], loader)
    elif isinstance(loaders, list | tuple) and isinstance(batch, list | tuple) and len(batch) == len(loaders):
        if any(isinstance(loader, Tensor) for loader in loaders):  # no loaders, but the data itself
            yield batch, None
            return
        for part, loader in zip(batch, loaders, strict=True):
            yield from by_loader(part, loader)
    elif batch is not None:  # None is from a loader that ran out before the others
        yield batch, loaders


def is_zipped(batch: Any) -> bool:
    """Return whether it is ``zip(*samples)``, as detection models collate: tuples, or lists beside dicts."""
    if not isinstance(batch, tuple | list) or not batch or type(batch[0]) not in (tuple, list) or not batch[0]:
        return False
    if not all(type(part) is type(batch[0]) and len(part) == len(batch[0]) for part in batch):
        return False
    return type(batch[0]) is tuple or (isinstance(batch[0][0], Tensor) and isinstance(batch[-1][0], Mapping))


def is_graph(batch: Any) -> bool:
    """Return whether it is a graph, or a batch of graphs, of PyTorch Geometric."""
    return hasattr(type(batch), "num_edges") and hasattr(batch, "to_dict")


def is_dataclass_instance(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def map_parts(container: Any, change: Callable[[Any, Any], Any]) -> Any:
    """Copy a list, a tuple, a dict or a dataclass, with ``change(key, part)`` in the place of each part."""
    if isinstance(container, list | tuple):
        parts = [change(index, part) for index, part in enumerate(container)]
        return getattr(container, "_make", type(container))(parts)
    result = copy.copy(container)
    if isinstance(container, dict | UserDict):
        for key, part in container.items():
            result[key] = change(key, part)
    else:
        for name, part in named_parts(container):
            object.__setattr__(result, name, change(name, part))  # it may be frozen
    return result


def rebuilt(batch: Any, change: Callable[[Tensor], Tensor], depth: int = 0) -> Any:
    """Return the batch in new containers, with ``change`` applied to its tensors. An unknown object stays as it is."""
    if isinstance(batch, Tensor):
        return change(batch)
    if depth >= DEEPEST or isinstance(batch, str | int | float | None):
        return batch
    try:
        if _can_be_mapped(batch):
            return map_parts(batch, lambda _, part: rebuilt(part, change, depth + 1))
        if is_graph(batch):
            return copy.copy(batch).apply(change)
    except (TypeError, AttributeError, NotImplementedError):  # it has rules of its own, as a read-only dict does
        pass
    return batch


def cloned(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def are_close(one: Any, other: Any, tolerance: float) -> bool:
    """Compare two nested values within a relative tolerance."""
    if isinstance(one, list | tuple) and one and all(isinstance(each, Real) for each in (*one, *other)):
        return are_close(np.asarray(one), np.asarray(other), tolerance)
    if isinstance(one, np.ndarray) and isinstance(other, np.ndarray) and one.dtype.kind in "biufc":
        return _are_tensors_close(torch.from_numpy(one.copy()), torch.from_numpy(other.copy()), tolerance)
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return _are_tensors_close(one, other, tolerance)
    if type(one) is not type(other) or (isinstance(one, Sized) and len(one) != len(other)):
        return False
    if isinstance(one, str | bytes | int):
        return bool(one == other)
    if isinstance(one, float):
        return math.isclose(one, other, rel_tol=tolerance, abs_tol=tolerance) or math.isnan(one + other)
    ours = dict(named_parts(one))
    theirs = dict(named_parts(other))
    return ours.keys() == theirs.keys() and all(are_close(each, theirs[key], tolerance) for key, each in ours.items())


def _are_tensors_close(one: Tensor, other: Tensor, tolerance: float) -> bool:
    if one.shape != other.shape:
        return False
    if not (one.is_floating_point() or one.is_complex()):
        # That share of integers may differ, as classes do where logits nearly tie.
        return bool((one != other).sum() <= tolerance * one.numel())
    one, other = (each.to(torch.promote_types(each.dtype, torch.float32)).nan_to_num(0, 0, 0) for each in (one, other))
    return bool((one - other).norm() <= tolerance * one.norm())


def _can_be_mapped(value: Any) -> bool:
    if type(value) in (list, tuple) or isinstance(value, dict | UserDict):
        return True
    if isinstance(value, tuple):
        return hasattr(value, "_make")
    return is_dataclass_instance(value) and not isinstance(value, Mapping)


def _is_array(part: Any) -> bool:
    return isinstance(getattr(part, "nbytes", None), int)


def _are_unstacked_images(part: Any) -> bool:
    """Return whether these are images of different sizes, whose first dimension is their channels."""
    if not isinstance(part, list | tuple) or not all(isinstance(each, Tensor) and each.ndim == 3 for each in part):
        return False
    return {each.size(0) for each in part} in ({1}, {3}) and len({each.shape for each in part}) > 1


def _own_length(part: Any) -> int | None:
    """Return the samples in something that is no tensor, if it tells them."""
    if type(part) in (list, tuple):
        return len(part) if part and isinstance(part[0], str | bytes) else None
    if type(part) is dict or isinstance(part, _WITHOUT_PARTS):
        return None
    if isinstance(part, PackedSequence):
        return int(part.batch_sizes[0])  # always on the host
    # PyG's batch of graphs; its sampled subgraph, with that many seed nodes; DGL's batch.
    for name in ("num_graphs", "batch_size"):
        length = getattr(part, name, None)
        if isinstance(length, int):
            return length
    shape = getattr(part, "shape", None)
    return int(shape[0]) if isinstance(shape, tuple) and shape else None


def _field(batch: Any, name: str) -> Any:
    return batch.get(name) if isinstance(batch, Mapping) else getattr(batch, name, None)
