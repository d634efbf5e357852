"""Looks for NaN and infinity on the device, without waiting for the answer."""

import math
from collections import defaultdict
from operator import attrgetter

import torch
from torch import Tensor

_Kind = tuple[torch.device, torch.dtype]
_form = attrgetter("__class__", "dtype", "requires_grad")
# On CUDA, GradScaler's kernel looks at each value as a float32, and so takes a large float64 for infinite.
_NARROW_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_PLAIN_FORMS = {(Tensor, dtype, False) for dtype in _NARROW_DTYPES}


class FinitenessCheck:
    """One fused pass over many tensors, whose values it leaves as they are."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._constants: dict[torch.device, tuple[Tensor, Tensor]] = {}
        self._kinds_without_kernel: set[_Kind] = set()
        self._needs_sorting = False

    def any_non_finite(self, tensors: list[Tensor]) -> Tensor:
        """A float32 scalar on the device: above 0 if any value is NaN or infinite."""
        # Most models have one kind of gradient, and sorting them would cost more than the check.
        if not self._needs_sorting and tensors and _PLAIN_FORMS.issuperset(map(_form, tensors)):
            if (verdict := self._by_scaler_kernel(tensors, self._device)) is not None:
                return verdict
            self._needs_sorting = True
        groups: defaultdict[_Kind, list[Tensor]] = defaultdict(list)
        for values in map(local_values, tensors):
            if values.numel():
                groups[values.device, values.dtype].append(values)
        verdict = torch.zeros((), dtype=torch.float32, device=self._device)
        for kind, group in groups.items():
            verdict += self._of_one_kind(kind, group).to(self._device)
        return verdict

    def _of_one_kind(self, kind: _Kind, group: list[Tensor]) -> Tensor:
        if kind[1] in _NARROW_DTYPES and kind not in self._kinds_without_kernel:
            if (verdict := self._by_scaler_kernel(group, kind[0])) is not None:
                return verdict
            self._kinds_without_kernel.add(kind)
        # The largest magnitude can't overflow, as a sum of squares can, and NaN passes through it.
        return ~torch.stack(torch._foreach_norm(group, math.inf)).isfinite().all()

    def _by_scaler_kernel(self, tensors: list[Tensor], device: torch.device) -> Tensor | None:
        """GradScaler's check, with a scale of 1. On a CPU it is ten times faster than a maximum."""
        if (constants := self._constants.get(device)) is None:
            zero = torch.zeros((), dtype=torch.float32, device=device)
            constants = self._constants[device] = zero, zero + 1
        zero, one = constants
        verdict = zero.clone()
        try:
            torch._amp_foreach_non_finite_check_and_unscale_(tensors, verdict, one)
        except RuntimeError:  # sparse, on several devices, or bfloat16 on CUDA. A real fault will come again.
            return None
        return verdict


def local_values(tensor: Tensor) -> Tensor:
    """The real, dense values that this process holds of a tensor that may be sharded, sparse or complex."""
    if type(tensor) is not Tensor and hasattr(tensor, "to_local"):
        tensor = tensor.to_local()
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.is_sparse:
        tensor = tensor._values()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
