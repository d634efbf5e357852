"""Has a part's mean count in a ``MeanMetric`` for its share of the batch, as in ``self.val_loss(loss)``."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torchmetrics import MeanMetric, Metric

from lightning_gpu_tools.trainer.intercept import around


@contextmanager
def weighing_means(metrics: Iterable[Metric], share: float) -> Iterator[None]:
    with ExitStack() as stack:
        for metric in metrics if share < 1 else ():
            if isinstance(metric, MeanMetric) and type(metric).update is MeanMetric.update:
                around(stack, metric, "update", torch.compiler.disable(partial(_update, share)))
        yield


def _update(share: float, update: Callable[..., None], value: Any, weight: Any = None) -> None:
    """Values of single samples, and those that come with a weight, add up by themselves."""
    if weight is None and getattr(value, "ndim", 0) == 0 and not isinstance(value, list | tuple):
        weight = share
    update(value, 1.0 if weight is None else weight)
