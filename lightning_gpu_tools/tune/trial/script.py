"""Reads which settings a script has, and which more its model and its device allow, and sets torch's own."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from lightning_gpu_tools.devices import tf32
from lightning_gpu_tools.runtime import batches
from lightning_gpu_tools.runtime.run_context import RunContext
from lightning_gpu_tools.tune.messages import Script
from lightning_gpu_tools.tune.settings import FUSABLE, Changes
from lightning_gpu_tools.tune.trial import request, sites
from lightning_gpu_tools.tune.trial.loaders import own_settings

_CONTAINERS = (nn.ModuleList, nn.ModuleDict)
_AMPERE = (8, 0)
_VOLTA = (7, 0)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d)


def describe(run: RunContext, loaders: Sequence[Any], optimizers: Sequence[Any], batch: Any) -> Script:
    """An integration takes out the switches that it can't set, and adds what it knows."""
    values: Changes = {"threads": torch.get_num_threads()}
    loader_sites = [sites.of(each) for each in loaders]
    if loaders and all(loader_sites):
        loader = min(loaders, key=lambda each: each.num_workers)
        values |= own_settings(loader)
        if len(loaders) > 1 or not values["batch_size"]:
            del values["batch_size"]
    switches = _switches(run)
    known_sites = {}
    optimizer_site = sites.of(optimizers[0]) if len(optimizers) == 1 else None
    if optimizer_site:
        known_sites["optimizer"] = optimizer_site
        is_fusable = any(type(optimizers[0]) is getattr(torch.optim, name) for name in FUSABLE)
        if is_fusable and not optimizers[0].defaults.get("fused"):
            switches["fused"] = True
    return Script(
        run.accelerator.name(),
        run.accelerator.is_cpu,
        run.job.world_size,
        values,
        switches,
        batches.loader_settings(loaders, batch),
        tuple(dict.fromkeys(filter(None, loader_sites))),
        known_sites,
        compile_statements=tuple(_compile_statement(*each) for each in _parts_to_compile(run.model).items()),
    )


def switch_on() -> None:
    """Set torch's global switches. Call this just before training, so that they override the script's."""
    changes = request.current().changes
    if "threads" in changes:
        torch.set_num_threads(changes["threads"])
    if "tf32" in changes:
        torch.set_float32_matmul_precision("high")
    if "cudnn.benchmark" in changes:
        torch.backends.cudnn.benchmark = True


def compile_parts(model: nn.Module) -> None:
    """A whole LightningModule would break its graph at each ``self.log``, and some releases fail there."""
    for part in _parts_to_compile(model).values():
        for each in part.children() if isinstance(part, _CONTAINERS) else [part]:
            each.compile()


def _parts_to_compile(model: nn.Module) -> dict[str, nn.Module]:
    """A single layer has nothing to fuse."""
    with_layers = {name: each for name, each in model.named_children() if list(each.children())}
    return {name: each for name, each in with_layers.items() if list(each.parameters())}


def _compile_statement(name: str, part: nn.Module) -> str:
    if isinstance(part, _CONTAINERS):
        return f"for part in {{}}.{name}.children(): part.compile()"
    return f"{{}}.{name}.compile()"


def _switches(run: RunContext) -> Changes:
    accelerator = run.accelerator
    is_cuda = accelerator.device.type == "cuda"
    capability = torch.cuda.get_device_capability(accelerator.device) if is_cuda else (0, 0)
    layers = list(run.model.modules())
    switches: Changes = {"torch.compile": True} if _parts_to_compile(run.model) else {}
    if all(each.dtype == torch.float32 for each in run.model.parameters() if each.is_floating_point()):
        if capability >= _AMPERE or (accelerator.is_cpu and torch.cpu._is_avx512_bf16_supported()):
            switches["precision"] = "bf16-mixed"
        elif capability >= _VOLTA:
            switches["precision"] = "16-mixed"
        if capability >= _AMPERE and not tf32.is_allowed(convolution=False):
            switches["tf32"] = True
    kernels = [each.weight for each in layers if isinstance(each, nn.Conv2d)]
    if not all(each.is_contiguous(memory_format=torch.channels_last) for each in kernels):
        switches["channels_last"] = True
    has_chosen = torch.backends.cudnn.benchmark or torch.backends.cudnn.deterministic
    is_repeatable = torch.are_deterministic_algorithms_enabled()
    if is_cuda and not has_chosen and not is_repeatable and any(isinstance(each, _CONVOLUTIONS) for each in layers):
        switches["cudnn.benchmark"] = True
    return switches
