"""Splits the batches of validation, test and predict. None is ever dropped: that would bias the metrics."""

from collections.abc import Callable
from functools import partial
from typing import Any

from lightning_gpu_tools.rescuing.part_metrics import weighing_means
from lightning_gpu_tools.rescuing.parts import Part
from lightning_gpu_tools.rescuing.retries import Kit, Retries
from lightning_gpu_tools.rescuing.step_undo import lent
from lightning_gpu_tools.trainer.part_outputs import joined


class EvaluationRescue:
    def __init__(self, kit: Kit) -> None:
        self._kit, self._retries = kit, Retries(kit, training=False)

    def run(self, step: Callable[..., Any], batch: Any, *args: Any) -> Any:
        self._retries.undo.find_metrics()
        try:
            return self._retries.run(batch, partial(self._attempt, step, args), lambda: None)
        finally:
            self._retries.kept = None

    def _attempt(self, step: Callable[..., Any], args: tuple[Any, ...], parts: list[Part]) -> Any:
        outputs = []
        for part in parts:
            self._kit.logs.begin_part(part.share, part.samples, is_whole=len(parts) == 1)
            with self._kit.ranks.step(alone=len(parts) > 1), weighing_means(self._retries.undo.metrics, part.share):
                outputs.append(step(lent(part.batch) if len(parts) > 1 else part.batch, *args))
        shares, samples = [part.share for part in parts], [part.samples for part in parts]
        return joined(outputs, shares, samples, are_predictions=self._kit.session.trainer.predicting)
