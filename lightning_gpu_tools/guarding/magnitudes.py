"""The largest magnitude that some tensors have had, kept on the device. It is NaN from the first NaN on."""

import torch
from torch import Tensor

from lightning_gpu_tools.hardware.finiteness import local_values


def new_peak(device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # it is written in and out of that mode
        return torch.zeros((), dtype=torch.float32, device=device)


def raise_peak(peak: Tensor, tensor: Tensor) -> None:
    """Of each sample, only the highest value counts: -inf beside finite scores is a mask. It never waits."""
    if not tensor.is_floating_point() or tensor.is_nested or tensor.layout is not torch.strided:
        return
    if torch.compiler.is_compiling():
        values = tensor.detach()
    elif torch._C._are_functorch_transforms_active() or torch._C._get_tracing_state() or tensor.is_meta:
        return
    else:
        values = local_values(tensor)
    if values.numel():
        highest = values.amax(tuple(range(1, values.ndim))) if values.ndim > 1 else values
        own = highest.abs().amax()
        # A scalar on the host can go into a kernel as it is.
        peak.copy_(torch.maximum(peak, own if own.is_cpu else own.to(peak.device)))
