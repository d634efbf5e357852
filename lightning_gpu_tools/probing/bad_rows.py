"""Tells which samples of a batch a tensor's bad values belong to."""

from typing import Any

from torch import Tensor

from lightning_gpu_tools.hardware.finiteness import extremes, local_values
from lightning_gpu_tools.trainer import batches
from lightning_gpu_tools.trainer.batch_tensors import named_tensors


class BatchRows:
    """Every method waits for the device.

    Attributes:
        count: The samples in the batch, where that can be told.
    """

    def __init__(self, batch: Any) -> None:
        self._batch = batch
        self.count = batches.count_samples(batch).samples
        graph_of_node = getattr(batch, "batch", None) if batches.is_graph(batch) else None
        self._graph_of_node = graph_of_node if isinstance(graph_of_node, Tensor) else None

    def bad_inputs(self) -> tuple[list[str], list[int] | None]:
        """The tensors of the batch that are not finite, and their rows."""
        bad = [(path, each) for path, each in named_tensors(self._batch) if not extremes(each).are_finite]
        rows = {row for _, each in bad for row in self.bad_in(each) or ()}
        return [path for path, _ in bad], sorted(rows) or None

    def bad_in(self, tensor: Tensor) -> list[int] | None:
        """``None`` unless the tensor has a row for each sample: first, or second as in a sequence-first layout."""
        if tensor.is_nested or tensor.is_sparse:
            return None
        values = local_values(tensor)
        if self._graph_of_node is not None and values.shape[:1] == self._graph_of_node.shape:
            return sorted(set(self._graph_of_node[_bad_along(values, 0)].tolist())) or None
        if self.count in values.shape[:1] or (values.ndim > 2 and values.size(1) == self.count):
            return _bad_along(values, values.shape.index(self.count)) or None
        return None


def _bad_along(values: Tensor, dim: int) -> list[int]:
    others = [each for each in range(values.ndim) if each != dim]
    # Two reductions need no copy of a tensor that may be the largest on the card.
    finite = values.amax(others).isfinite() & values.amin(others).isfinite() if others else values.isfinite()
    return [row for row, is_finite in enumerate(finite.tolist()) if not is_finite]
