"""Counts what is in a batch, from shapes alone."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor


class SampleCount(NamedTuple):
    samples: int | None
    # The parts of the batch disagree, and this is the length that most of them have.
    doubtful: bool = False


def count_samples(batch: Any) -> SampleCount:
    if isinstance(batch, Tensor):
        return SampleCount(batch.size(0) if batch.ndim else None)
    if isinstance(input_ids := _field(batch, "input_ids"), Tensor) and input_ids.ndim > 1:
        return SampleCount(input_ids.shape[0])
    if _is_zipped(batch):
        return SampleCount(len(batch[0]))
    lengths = list(_lengths(batch))
    if not lengths:
        return SampleCount(None)
    if lengths.count(lengths[0]) == len(lengths):
        return SampleCount(lengths[0])
    return SampleCount(Counter(lengths).most_common(1)[0][0], doubtful=True)


def count_tokens(batch: Any) -> int | Tensor | None:
    """The tokens in ``input_ids`` that are not padding. Where that takes a mask, the sum stays on the device."""
    if isinstance(batch, tuple | list):  # (encoding, labels)
        return count_tokens(batch[0]) if batch else None
    if isinstance(input_ids := _field(batch, "input_ids"), Tensor):
        mask = _field(batch, "attention_mask")
        if isinstance(mask, Tensor) and mask.shape == input_ids.shape:
            return mask.count_nonzero()
        return input_ids.numel()
    return None


def by_loader(batch: Any, loaders: Any) -> Iterator[Any]:
    """The batch of each loader. Lightning nests several loaders' batches as the loaders are nested."""
    if isinstance(loaders, Mapping) and isinstance(batch, Mapping) and batch.keys() == loaders.keys():
        for key, loader in loaders.items():
            yield from by_loader(batch[key], loader)
    elif isinstance(loaders, list | tuple) and isinstance(batch, list | tuple) and len(batch) == len(loaders):
        if any(isinstance(loader, Tensor) for loader in loaders):  # no loaders, but the data itself
            yield batch
            return
        for part, loader in zip(batch, loaders, strict=True):
            yield from by_loader(part, loader)
    elif batch is not None:  # a loader that ran out before the others
        yield batch


def tensor_bytes(batch: Any) -> int:
    if isinstance(batch, Tensor):
        return batch.numel() * batch.element_size()
    if isinstance(size_bytes := getattr(batch, "nbytes", None), int):
        return size_bytes
    return sum(map(tensor_bytes, _parts(batch)))


def _is_zipped(batch: Any) -> bool:
    """``tuple(zip(*samples))``, as detection models collate images of different sizes."""
    if not isinstance(batch, tuple | list) or not batch or type(batch[0]) is not tuple:
        return False
    return all(type(part) is tuple and len(part) == len(batch[0]) for part in batch)


def _lengths(batch: Any) -> Iterator[int]:
    if isinstance(batch, Tensor):
        if batch.ndim:
            yield batch.size(0)
    elif isinstance(graphs := getattr(batch, "num_graphs", None), int):
        yield graphs
    elif isinstance(shape := getattr(batch, "shape", None), tuple):
        yield from shape[:1]
    elif isinstance(batch, list | tuple) and batch and all(isinstance(item, str | bytes) for item in batch):
        yield len(batch)
    else:
        for part in _parts(batch):
            yield from _lengths(part)


def _parts(batch: Any) -> list[Any]:
    if isinstance(batch, list | tuple):
        return list(batch)
    if isinstance(batch, Mapping):
        return list(batch.values())
    if dataclasses.is_dataclass(batch):
        return [getattr(batch, field.name) for field in dataclasses.fields(batch)]
    if isinstance(getattr(batch, "num_graphs", None), int) and hasattr(batch, "to_dict"):
        return [batch.to_dict()]
    return []


def _field(batch: Any, name: str) -> Any:
    if isinstance(batch, Tensor | list):  # the usual cases, spared the slower checks
        return None
    return batch.get(name) if isinstance(batch, Mapping) else getattr(batch, name, None)
