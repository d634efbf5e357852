"""Joins what the steps of a batch's parts have returned into what the whole batch's would have."""

import copy
import dataclasses
from collections.abc import MutableMapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_gpu_tools.trainer.batch_tensors import named_tensors
from lightning_gpu_tools.trainer.sample_lists import are_alike

_POSITIONS = ("idx", "index", "epoch", "step", "rank")  # an integer with such a name is no count
_MOST_SCALAR_FIELDS = 3


def joined(
    outputs: Sequence[Any],
    shares: Sequence[float],
    samples: Sequence[int | None],
    name: str = "",
    *,
    are_predictions: bool = False,
) -> Any:
    """Rows are put end to end, a float is averaged by ``shares``, and a count is summed. The rest becomes a list."""
    if len(outputs) == 1 or all(each is None for each in outputs):
        return outputs[0]
    outputs = _unsqueezed(outputs, samples, scalars_are_rows=are_predictions and not name.endswith(_POSITIONS))
    first, join = outputs[0], partial(joined, shares=shares, samples=samples, are_predictions=are_predictions)
    if len({(type(each), getattr(each, "ndim", None)) for each in outputs}) > 1:
        return list(outputs)
    if isinstance(first, Tensor | np.ndarray) and first.ndim:
        if any(each.shape[1:] != first.shape[1:] for each in outputs):
            return list(outputs)
        return torch.cat(list(outputs)) if isinstance(first, Tensor) else np.concatenate(outputs)
    if isinstance(first, float | np.floating) or (isinstance(first, Tensor) and first.is_floating_point()):
        return sum(each * share for each, share in zip(outputs, shares, strict=True) if share)
    if isinstance(first, str | bool) or (isinstance(first, int) and name.endswith(_POSITIONS)):
        return first if len(set(outputs)) == 1 else list(outputs)
    if isinstance(first, Tensor | int | np.integer):
        return sum(outputs)
    if isinstance(first, tuple | list):
        if _are_fields(outputs, samples):
            fields = [join(each) for each in zip(*outputs, strict=True)]
            return getattr(first, "_make", type(first))(fields)
        return type(first)(item for each in outputs for item in each)
    if isinstance(first, MutableMapping):
        whole = copy.copy(first)
        for key in dict.fromkeys(key for each in outputs for key in each):
            having = [index for index, each in enumerate(outputs) if key in each]
            own_share = sum(shares[index] for index in having) or 1
            whole[key] = join(
                [outputs[index][key] for index in having],
                shares=[shares[index] / own_share for index in having],
                samples=[samples[index] for index in having],
                name=str(key),
            )
        return whole
    if dataclasses.is_dataclass(first) and not isinstance(first, type):
        record = copy.copy(first)
        for field in dataclasses.fields(first):
            values = [getattr(each, field.name) for each in outputs]
            object.__setattr__(record, field.name, join(values, name=field.name))
        return record
    return list(outputs)


def _unsqueezed(outputs: Sequence[Any], samples: Sequence[int | None], *, scalars_are_rows: bool) -> Sequence[Any]:
    """``squeeze()`` takes the axis of samples from a part that has just one. A larger part shows that it did."""
    parts = list(zip(outputs, samples, strict=True))
    if larger := [(each, count) for each, count in parts if count != 1]:
        if not all(_axes(each) and len(each) == count for each, count in larger):
            return outputs
        lacking = (_axes(larger[0][0]) or 0) - 1
    elif scalars_are_rows:
        lacking = 0
    else:
        return outputs
    return [_as_row(each) if count == 1 and _axes(each) == lacking else each for each, count in parts]


def _axes(output: Any) -> int | None:
    """Of a tensor, an array, or what ``tolist()`` makes of one. ``None`` for anything else."""
    if isinstance(output, Tensor | np.ndarray):
        return output.ndim
    if isinstance(output, int | float):
        return 0
    if not isinstance(output, list) or not output or hasattr(output[0], "ndim"):
        return None
    inner = _axes(output[0])
    return None if inner is None else inner + 1


def _as_row(output: Any) -> Any:
    return output[None] if isinstance(output, Tensor | np.ndarray) else [output]


def _are_fields(outputs: Sequence[Sequence[Any]], samples: Sequence[int | None]) -> bool:
    """``return logits, labels``, and not a list with a result for each sample."""
    if len(set(map(len, outputs))) > 1:
        return False
    first = outputs[0]
    if hasattr(first, "_make"):
        return True
    have_rows = all(_has_rows(field, count) for each, count in zip(outputs, samples, strict=True) for field in each)
    if list(map(len, outputs)) != list(samples):
        return isinstance(first, tuple) or have_rows or all(any(named_tensors(each)) for each in outputs)
    # Each part has as many samples as it may have fields. People return fields as a tuple, and samples as a list.
    return not are_alike(first) or (isinstance(first, tuple) and (have_rows or len(first) <= _MOST_SCALAR_FIELDS))


def _has_rows(field: Any, samples: int | None) -> bool:
    if isinstance(field, list | Tensor | np.ndarray) and _axes(field) != 0:
        return len(field) == samples
    tensors = [tensor for _, tensor in named_tensors(field)]
    return bool(tensors) and all(each.shape[:1] == (samples,) for each in tensors)
