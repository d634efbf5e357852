"""Decides which batches have their FLOPs counted, and knows the FLOPs of the others from them."""

import math
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
from torch import nn

from lightning_gpu_tools.core.phases import WARM_UP_STEPS
from lightning_gpu_tools.runtime.batches import Shapes
from lightning_gpu_tools.throughput.flops.count import FlopCount, can_count, is_profiled

# A counted step is slower, and stays out of the rates. So there is a limit to them, apart from rare spot checks.
_MAX_COUNTS = 48
_COUNTS_IF_IRREGULAR = 24
_FIRST_SPOT_CHECK_BATCH = 37
_MAX_BATCHES_BETWEEN_SPOT_CHECKS = 10_007
# Uneven, so as not to keep time with a model that does more at every n-th step.
_STEPS_BETWEEN_COUNTS = (2, 3, 2, 2, 3, 3, 2)
_BATCHES_BETWEEN_FREEZE_CHECKS = 16
# These cover the default schedule of Lightning's profiler, which starts to record in the middle of a batch.
_PROFILED_BATCHES = 8

_MAX_KEPT_COUNTS = 64
_MAX_REMEMBERED_SHAPES = 1024
_MAX_TENSORS = 8
# A few shapes are simply all counted, which is exact whatever the model does.
_ALWAYS_COUNTED_SHAPES = 8
# The most by which a prediction may magnify the counts' departures from the linear form, such as a stride's rounding.
_MAX_MAGNIFICATION = 2.0
# While there are too few counts to tell, the cost is taken as mostly proportional to the size.
_WEIGHT_OF_OTHER_FEATURES = 0.03


class FlopModel:
    """Predicts the FLOPs of one kind of batch from its shapes, so that few batches have to be counted.

    Layers cost in proportion to the size of an input, and attention to the product of two. So the FLOPs are close to
    a linear function of those features, and a batch whose features are a mild combination of counted batches' needs
    no count of its own.
    """

    def __init__(self) -> None:
        self.is_irregular = False  # batches of one shape have differed, so a prediction is a mean
        self._counts: deque[tuple[Shapes, float]] = deque(maxlen=_MAX_KEPT_COUNTS)
        self._prediction = lru_cache(_MAX_REMEMBERED_SHAPES)(self._work_out)

    def add(self, shapes: Shapes, flops: float) -> None:
        earlier = self._counted(shapes)
        self.is_irregular |= bool(earlier) and not math.isclose(flops, earlier[-1], rel_tol=0.02)
        self._counts.append((shapes, flops))
        self._prediction.cache_clear()
        self._fit()

    def predict(self, shapes: Shapes) -> float | None:
        return self._prediction(shapes)[0] if self._counts else None

    def is_sure_of(self, shapes: Shapes) -> bool:
        return bool(self._counts) and self._prediction(shapes)[1]

    def _counted(self, shapes: Shapes) -> list[float]:
        return [flops for counted, flops in self._counts if counted == shapes]

    def _fit(self) -> None:
        tensors = {len(shapes) for shapes, _ in self._counts}
        self._tensors = tensors.pop() if len(tensors) == 1 and max(tensors) <= _MAX_TENSORS else None
        features, linear = zip(*(self._features(shapes) for shapes, _ in self._counts), strict=True)
        self._scale = np.where(linear[0], 1, _WEIGHT_OF_OTHER_FEATURES) / np.max(features, axis=0).clip(min=1)
        self._known = np.array(features) * self._scale
        self._inverse = np.linalg.pinv(self._known, 1e-10)
        self._flops = np.array([flops for _, flops in self._counts])
        self._distinct_shapes = len({shapes for shapes, _ in self._counts})

    def _features(self, shapes: Shapes) -> tuple[list[float], list[bool]]:
        """Return the features, and which are plain sizes. Lists of tensors of changing length go by their total."""
        sizes = list(map(math.prod, shapes))
        if self._tensors is None:
            sizes = [sum(sizes)]
        rows = max(shapes[0][0], 1) if shapes and shapes[0] else 1
        others = [1, rows, *(a * b / rows for a, b in combinations_with_replacement(sizes, 2))]
        return [*map(float, sizes), *others], [True] * len(sizes) + [False] * len(others)

    def _work_out(self, shapes: Shapes) -> tuple[float, bool]:
        """Return the FLOPs, and whether they are sure."""
        counted = self._counted(shapes)
        if counted:
            return sum(counted) / len(counted), True
        if self._tensors not in (None, len(shapes)):
            return float(self._flops.mean()), False
        features: Any = np.array(self._features(shapes)[0]) * self._scale
        weights = features @ self._inverse
        combines_known = np.abs(weights @ self._known - features).max() < 1e-7 * features.max()
        sure = self._distinct_shapes >= _ALWAYS_COUNTED_SHAPES and weights @ weights <= _MAX_MAGNIFICATION**2
        return max(0.0, float(weights @ self._flops)), bool(sure and combines_known)


@dataclass(eq=False)
class FlopEstimator:
    """Works for one rank. Under manual optimization, the number of optimizer steps tells kinds of batches apart."""

    model: nn.Module
    say_once: Callable[[str], None]
    is_manual: bool
    has_profiler: bool

    def __post_init__(self) -> None:
        self.count: FlopCount | None = None  # of the batch in progress
        self.precision: str | None = None  # in which most of the counted FLOPs ran
        self._parameters: list[nn.Parameter] = []
        self._trainable: list[bool] = []
        self._by_kind: defaultdict[int, FlopModel] = defaultdict(FlopModel)
        self._kinds_at: defaultdict[int, set[int]] = defaultdict(set)  # by a batch's position within its step
        self._position = 0
        self._counts = 0
        self._keeps_least = False
        self._batches = 0
        # The very first batch may compile, and sets up lazy layers.
        self._skipped_batches = _PROFILED_BATCHES if self.has_profiler else 1
        self._next_step: float = WARM_UP_STEPS + 1
        self._next_spot_check = _FIRST_SPOT_CHECK_BATCH
        self._next_freeze_check = 0
        # Batches of these shapes need no count, up to the next check.
        self._known_shapes: Shapes | None = None
        self._next_check = 0
        self._said_doubts: set[str] = set()

    def count_only_in_warm_up(self) -> None:
        """Keep the least of those counts, since a loop may evaluate after its first step."""
        self._next_step = math.inf
        self._keeps_least = True

    def begin_epoch(self) -> None:
        self._parameters = list(self.model.parameters())
        self._next_freeze_check = self._next_check = 0

    def begin_batch(self, shapes: Shapes, step: int) -> FlopCount | None:
        """Return a count for this batch, if it needs one. ``step`` is the number of steps before it."""
        self.count = None
        self._batches += 1
        if shapes == self._known_shapes and self._batches < self._next_check:
            return None
        self._known_shapes = None
        if self._batches >= self._next_freeze_check:
            self._forget_if_trainable_layers_changed()
        if not self._is_due(shapes, step) or self._batches <= self._skipped_batches:
            return None
        if is_profiled():
            self.say_once("FLOPs are not counted while a profiler records.")
            return None
        if not can_count():
            self.say_once("FLOPs of compiled code can be counted from torch 2.13 on. Pass flops_per_batch for MFU.")
            self._by_kind.clear()
            self._next_step = math.inf
            return None
        self._counts += 1
        if step >= WARM_UP_STEPS:
            self._next_step = step + _STEPS_BETWEEN_COUNTS[self._counts % len(_STEPS_BETWEEN_COUNTS)]
        if self._batches >= self._next_spot_check:
            self._next_spot_check = self._batches + min(3 * self._batches, _MAX_BATCHES_BETWEEN_SPOT_CHECKS)
        self.count = FlopCount()
        return self.count

    def end_batch(self, shapes: Shapes, optimizer_steps: int) -> FlopModel:
        """Return what will predict this batch's FLOPs. It is asked later, when it may have seen more."""
        kind = 0
        if self.is_manual:
            kind = optimizer_steps
            self._kinds_at[self._position].add(kind)
            self._position = 0 if optimizer_steps else self._position + 1
        model = self._by_kind[kind]
        if self.count is not None and self._keeps_least:
            if self.count.flops >= (model.predict(shapes) or math.inf):
                self.count = None
            else:
                model = self._by_kind[kind] = FlopModel()
        if self.count is not None:
            self._add_count(self.count, shapes, model)
            self.count = None
        return model

    def _is_due(self, shapes: Shapes, step: int) -> bool:
        if step < WARM_UP_STEPS:
            return self._counts < 2 or self._needs_count(shapes)
        if step < self._next_step:
            return False
        if self._batches >= self._next_spot_check or self._needs_count(shapes):
            return True
        if not self.is_manual:
            self._known_shapes = shapes
            self._next_check = min(self._next_freeze_check, self._next_spot_check)
        return False

    def _needs_count(self, shapes: Shapes) -> bool:
        if self._counts >= _MAX_COUNTS:
            return False
        likely_kinds = self._kinds_at.get(self._position) or self._kinds_at.get(self._position - 1) or {0}
        for kind in likely_kinds:
            model = self._by_kind[kind]
            if not model.is_sure_of(shapes) or (model.is_irregular and self._counts < _COUNTS_IF_IRREGULAR):
                return True
        return False

    def _forget_if_trainable_layers_changed(self) -> None:
        self._next_freeze_check = self._batches + _BATCHES_BETWEEN_FREEZE_CHECKS
        trainable = [each.requires_grad for each in self._parameters]
        if trainable != self._trainable:
            self._trainable = trainable
            self._by_kind.clear()
            self._counts = 0

    def _add_count(self, count: FlopCount, shapes: Shapes, model: FlopModel) -> None:
        if count.is_partial:
            if model.predict(shapes) is None:  # else the step that recorded the graph was counted
                self.say_once(
                    "the step runs as a CUDA graph, or as kernels that torch.compile has generated, and its FLOPs "
                    "can't be counted. They and MFU are left out, unless you pass flops_per_batch."
                )
            return
        model.add(shapes, count.flops)
        if count.flops:
            self.precision = count.by_precision.most_common(1)[0][0]
        for kind, text in self._doubts(count, model).items():
            if kind not in self._said_doubts:
                self._said_doubts.add(kind)
                self.say_once(f"{text} Pass flops_per_batch to override the count.")

    def _doubts(self, count: FlopCount, model: FlopModel) -> dict[str, str]:
        doubts = {}
        kernels = count.opaque_kernels
        if kernels:
            names = ", ".join(kernels[:4])
            if len(kernels) > 4:
                names += " and others"
            doubts["kernel"] = f"can't see into the custom kernel {names}, so FLOPs and MFU may be too low."
        elif not count.flops and not any(each.predict(()) for each in self._by_kind.values()):
            doubts["nothing"] = "found no matrix product, convolution or attention in a step, so it has no FLOPs."
        if count.recomputed_flops and count.flops:
            doubts["recomputation"] = (
                f"activation recomputation adds {count.recomputed_flops / count.flops:.0%} to the work. MFU leaves "
                "that out by definition, so the device does more than it shows."
            )
        if count.compiled:
            doubts["compiled"] = (
                "in compiled code, FLOPs are those of the calls to torch's own kernels. That misses what max-autotune "
                "or FlexAttention generate, and includes any activation recomputation."
            )
        if model.is_irregular:
            doubts["irregular"] = "batches of one shape differ in their FLOPs, so those are the mean of a sample."
        return doubts
