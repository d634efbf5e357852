"""Finds what a script trains with, from its optimizer: the model, a loss scaler, and the framework around them."""

import gc
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from lightning_gpu_tools.runtime.run_context import Job

_WRAPPERS = ("_FabricModule", "OptimizedModule", "DistributedDataParallel", "DataParallel")


class Found(NamedTuple):
    """It holds no optimizer, and nothing that does."""

    model: nn.Module  # without its wrappers
    wrappers: list[nn.Module]
    device: torch.device
    scaler: Any = None
    framework: str = "torch"
    loggers: Sequence[Any] = ()
    total_steps: int | None = None
    first_step: int = 0


def is_a(instance: object, *class_names: str) -> bool:
    """Go by name, so as to import no framework."""
    return any(each.__name__ in class_names for each in type(instance).__mro__)


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def around(optimizer: Optimizer | None) -> Found:
    """Look through all objects, once. Reading the callers' variables would keep their tensors alive.

    Without an optimizer, as after a crash in the first batch, the model is the largest that can be trained.
    """
    everything = gc.get_objects()
    by_type: dict[type, list[Any]] = {kind: [] for kind in set(map(type, everything)) if _is_wanted(kind)}
    for each in everything:
        if type(each) in by_type:
            by_type[type(each)].append(each)
    objects = [each for of_type in by_type.values() for each in of_type]
    modules = [each for each in objects if isinstance(each, nn.Module) and "_modules" in vars(each)]
    parameters = parameters_of(optimizer) if optimizer else _of_largest(modules)
    wrappers = _wrapped_model(modules, parameters)
    devices = [each.device for each in parameters] or [torch.device("cpu")]
    found = Found(wrappers.pop(), wrappers, next((each for each in devices if each.type != "cpu"), devices[0]))
    for each in objects:
        state = vars(each)
        if isinstance(each, torch.amp.GradScaler) and id(optimizer) in state.get("_per_optimizer_states", ()):
            found = found._replace(scaler=each)
        elif is_a(each, "Fabric") and wrappers and vars(wrappers[0]).get("_strategy") is state.get("_strategy"):
            found = found._replace(framework="Fabric", loggers=list(each.loggers))
        elif state.get("is_in_train") and is_a(each, "Trainer"):
            steps = each.state
            found = found._replace(framework="transformers", total_steps=steps.max_steps, first_step=steps.global_step)
    return found


def job() -> Job:
    if not (dist.is_available() and dist.is_initialized()):
        return Job()
    rank = dist.get_rank()
    local_rank = _number_in("LOCAL_RANK", "SLURM_LOCALID", default=rank)
    return Job(
        rank, local_rank, _number_in("GROUP_RANK", "NODE_RANK", "SLURM_NODEID", default=0), dist.get_world_size()
    )


def _number_in(*variables: str, default: int) -> int:
    return next((int(os.environ[each]) for each in variables if os.environ.get(each, "").isdecimal()), default)


def _is_wanted(kind: type) -> bool:
    names = (each.__name__ for each in type.mro(kind)) if type(kind) is type else ()
    return issubclass(kind, nn.Module | torch.amp.GradScaler) or any(each in ("Fabric", "Trainer") for each in names)


def _outermost(modules: list[nn.Module]) -> list[nn.Module]:
    children = {id(child) for each in modules for child in each._modules.values()}
    return [each for each in modules if id(each) not in children]


def _own_parameters(module: nn.Module) -> list[torch.Tensor]:
    return [each for part in module.modules() for each in part._parameters.values() if each is not None]


def _of_largest(modules: list[nn.Module]) -> list[torch.Tensor]:
    def size(parameters: list[torch.Tensor]) -> int:
        return sum(each.numel() for each in parameters if each.requires_grad and not nn.parameter.is_lazy(each))

    return max(map(_own_parameters, _outermost(modules)), key=size, default=[])


def _wrapped_model(modules: list[nn.Module], parameters: list[torch.Tensor]) -> list[nn.Module]:
    """Return the model's wrappers from the outermost on, and then the model. Several models are joined in a list."""
    left = set(map(id, parameters))
    owned = {each: left.intersection(map(id, _own_parameters(each))) for each in _outermost(modules)}
    owners = []
    for module in sorted(owned, key=lambda each: (-len(owned[each]), -len(list(each.modules())))):
        if left & owned[module]:
            owners.append(module)
            left -= owned[module]
    if not owners:
        return [nn.ParameterList(each for each in parameters if isinstance(each, nn.Parameter))]
    chain = [owners[0] if len(owners) == 1 else nn.ModuleList(owners)]
    while is_a(chain[-1], *_WRAPPERS):
        chain.append(next(chain[-1].children()))
    return chain
