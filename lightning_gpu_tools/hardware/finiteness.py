"""Looks for NaN and infinity on the device, without waiting for the answer."""

import math
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

_Kind = tuple[torch.device, torch.dtype]


class FinitenessCheck:
    """One fused pass over many tensors, whose values it leaves as they are."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._ones: dict[torch.device, Tensor] = {}
        self._kinds_without_kernel: set[_Kind] = set()

    def any_non_finite(self, tensors: Iterable[Tensor]) -> Tensor:
        """A float32 tensor of one element on the device: above 0 if any value is NaN or infinite."""
        groups: defaultdict[_Kind, list[Tensor]] = defaultdict(list)
        for tensor in tensors:
            values = local_values(tensor)
            groups[values.device, values.dtype].append(values)
        verdict = torch.zeros(1, dtype=torch.float32, device=self._device)
        for kind, group in groups.items():
            if kind[0] == verdict.device:
                self._flag(kind, group, verdict)
            else:
                elsewhere = torch.zeros_like(verdict, device=kind[0])
                self._flag(kind, group, elsewhere)
                verdict += elsewhere.to(self._device)
        return verdict

    def _flag(self, kind: _Kind, group: list[Tensor], verdict: Tensor) -> None:
        if kind not in self._kinds_without_kernel:
            if verdict.device not in self._ones:
                self._ones[verdict.device] = torch.ones_like(verdict)
            try:
                # GradScaler's kernel, with a scale of 1. On a CPU it is ten times faster than a maximum.
                torch._amp_foreach_non_finite_check_and_unscale_(group, verdict, self._ones[verdict.device])
                return
            except RuntimeError:  # CUDA has none for bfloat16. A real fault will come again below.
                self._kinds_without_kernel.add(kind)
        # The largest magnitude can't overflow, as a sum of squares can, and NaN passes through it.
        if filled := [tensor for tensor in group if tensor.numel()]:
            verdict += ~torch.stack(torch._foreach_norm(filled, math.inf)).isfinite().all()


def local_values(tensor: Tensor) -> Tensor:
    """The real, dense values that this process holds of a tensor that may be sharded, sparse or complex."""
    if type(tensor) is not Tensor and hasattr(tensor, "to_local"):
        tensor = tensor.to_local()
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.is_sparse:
        tensor = tensor._values()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
