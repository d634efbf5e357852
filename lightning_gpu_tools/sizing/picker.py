"""Works out from a loader's sampler which samples its heaviest batch will hold."""

import copy
import math
import time
from collections.abc import Callable, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler

from lightning_gpu_tools.diagnosis import heavy_batches
from lightning_gpu_tools.diagnosis.heavy_batches import Draw, Rows
from lightning_gpu_tools.sizing.scan import Measured
from lightning_gpu_tools.trainer import internals
from lightning_gpu_tools.trainer.loaders import epoch_samples

_MOST_DRAWN, _DRAWING_SEC = 3_000_000, 0.5


class Span(NamedTuple):
    """How much of a loader a run reads: in epochs, and in batches of all ranks together."""

    epochs: int
    batches: float


class Picked(NamedTuple):
    """Lists of indices, as a batch sampler gives them."""

    heavy: list[Sequence[int]]
    ordinary: Sequence[int]


class Picker:
    """``span_of`` takes a batch size and the batches in an epoch."""

    def __init__(self, measured: Measured, span_of: Callable[[int, int], Span]) -> None:
        self._measured, self._span_of = measured, span_of
        self._foreseen: Any = None  # a sampler whose order is fixed by the epoch
        self._epochs: list[Rows] = []

    def pick(self, loader: Any) -> Picked:
        measured, samples, sampler = self._measured, epoch_samples(loader), loader.sampler
        if samples is None:
            return self._among_drawn(loader)
        size, self._foreseen = min(loader.batch_size, samples), None
        is_fixed = type(sampler) in (SequentialSampler, DistributedSampler)
        if is_fixed and measured.is_whole:
            self._foreseen = sampler
        if (draw := self._foreseen_draw(size)) is not None:
            heavy, ordinary = heavy_batches.among(draw, measured.extents)
            return Picked([draw.batch(each).tolist() for each in heavy], draw.batch(ordinary).tolist())
        if not is_fixed and type(sampler) is not RandomSampler and measured.is_whole:
            return self._among_drawn(loader)
        batches = self._span_of(size, math.ceil(samples / size)).batches
        rows = heavy_batches.under_shuffling(measured.extents, measured.samples, size, batches)
        return Picked([measured.indices[rows[0]].tolist()], measured.indices[rows[1]].tolist())

    def load(self, batch_size: int) -> float | None:
        """The total of the heaviest batch, where the order is known."""
        draw = self._foreseen_draw(batch_size)
        return None if draw is None else float(draw.totals(self._measured.extents).max())

    def _foreseen_draw(self, batch_size: int) -> Draw | None:
        if (sampler := self._foreseen) is None:
            return None
        shuffles = getattr(sampler, "shuffle", False)
        epochs = self._span_of(batch_size, math.ceil(len(sampler) / batch_size)).epochs if shuffles else 1
        if shuffles and epochs * self._measured.samples > _MOST_DRAWN:
            return None
        while len(self._epochs) < epochs:
            twin = copy.copy(sampler)
            twin.epoch = len(self._epochs)
            self._epochs.append(np.fromiter(twin, np.int64))
        return heavy_batches.in_batches(self._epochs[:epochs], batch_size)

    def _among_drawn(self, loader: Any) -> Picked:
        """Of any other sampler. It may be random, so it is drawn for many more epochs than the run has."""
        drawn: list[Sequence[int]] = []
        count, epoch, epochs, deadline_sec = 0, 0, 1, time.monotonic() + _DRAWING_SEC
        while epoch < epochs and count < _MOST_DRAWN and (not epoch or time.monotonic() < deadline_sec):
            internals.set_sampler_epoch(loader, epoch)
            for batch in filter(len, loader.batch_sampler):
                drawn.append(batch)
                if (count := count + len(batch)) >= _MOST_DRAWN:  # it may never end
                    break
            if not epoch and drawn:
                epochs = round(self._span_of(len(drawn[0]), len(drawn)).epochs / heavy_batches.CHANCE_OF_HEAVIER)
            epoch += 1
        if not drawn:
            return Picked([], [])
        measured, indices = self._measured, np.fromiter(chain.from_iterable(drawn), np.int64, count)
        rows = np.searchsorted(measured.indices, indices).clip(max=len(measured.indices) - 1)
        rows[measured.indices[rows] != indices] = len(measured.indices)  # not measured, so taken for a median one
        extents = np.vstack([measured.extents, np.median(measured.extents, axis=0)])
        heavy, ordinary = heavy_batches.among(Draw(rows, np.cumsum([0, *map(len, drawn[:-1])])), extents)
        return Picked([drawn[each] for each in heavy], drawn[ordinary])


def first_indices(loader: Any) -> Sequence[Any]:
    """Of the first batch; a short one, if the loader would drop that."""
    if epoch_samples(loader) is not None:
        return list(islice(loader.sampler, loader.batch_size))
    return next(iter(loader.batch_sampler), [])
