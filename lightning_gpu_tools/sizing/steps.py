"""Runs the steps of a trial as the run will, and marks where each stretch of a step ends."""

import copy
import itertools
import math
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_gpu_tools.hardware.device_memory import REST, is_out_of_memory
from lightning_gpu_tools.sizing.feed import Batches
from lightning_gpu_tools.sizing.source import Fetched
from lightning_gpu_tools.trainer import internals
from lightning_gpu_tools.trainer.batch_tensors import rebuilt
from lightning_gpu_tools.trainer.batches import tensor_bytes
from lightning_gpu_tools.trainer.rehearsal import Rehearsal
from lightning_gpu_tools.trainer.session import Member

EndStretch = Callable[[str], None]

_BACKWARD_STRETCHES = 48


class Timing(NamedTuple):
    """For one batch. ``launch_sec`` is the part until the host is free again."""

    step_sec: float
    launch_sec: float


class Steps:
    """Of one stage.

    Attributes:
        validates: It is a fit with validation, and ``validation_step`` has not failed in a trial.
    """

    def __init__(self, member: Member, stage: internals.Stage, rehearsal: Rehearsal) -> None:
        self._member, self._stage, self._rehearsal = member, stage, rehearsal
        self._trainer, self._accelerator = member.trainer, member.session.accelerator
        self.validates = stage == "fit" and self._trainer.enable_validation

    def run_heavy(self, batches: Batches, validation: Batches | None, end_stretch: EndStretch) -> None:
        if self._stage != "fit":
            self._evaluate(self._stage, batches, end_stretch)
            return
        heavy = batches.nested_heavy()
        self._rehearsal.training_step(_fresh(heavy[0]), 0)
        if not self._trainer.lightning_module.automatic_optimization:
            self._make_state_of_idle_optimizers()
        end_stretch(REST)
        for batch in heavy:  # beside the optimizer's state, and the gradients of the batch before
            with ExitStack() as stack:
                internals.around_backward(stack, self._trainer, _InStretches(end_stretch))
                self._rehearsal.training_step(_fresh(batch), 1)
            end_stretch("update")
        if validation is not None:
            self._validate(validation, end_stretch)

    def timed_loaders(self, batches: Batches) -> list[Fetched]:
        """A training step gets a batch of each, and an evaluation is timed on the first."""
        return batches.each if self._stage == "fit" else [each for each in batches.each if each.heavy][:1]

    def time_ordinary(self, batches: Batches) -> Timing:
        if self._stage != "fit":
            number, batch = next((i, each.ordinary) for i, each in enumerate(batches.each) if each.heavy)
            index = number if len(batches.each) > 1 else None
            return self._timed(lambda: self._rehearsal.evaluation_step(self._stage, _fresh(batch), index))
        batch, window = batches.nested_ordinary(), self._trainer.accumulate_grad_batches
        adding = Timing(0.0, 0.0)
        if window > 1:
            adding = self._timed(lambda: self._rehearsal.training_step(_fresh(batch), 0, updates=False))
        updating = self._timed(lambda: self._rehearsal.training_step(_fresh(batch), 1))
        return Timing(*(((window - 1) * each + last) / window for each, last in zip(adding, updating, strict=True)))

    def _timed(self, step: Callable[[], None]) -> Timing:
        self._accelerator.synchronize()
        started_sec = time.perf_counter()
        step()
        launched_sec = time.perf_counter()
        self._accelerator.synchronize()
        return Timing(time.perf_counter() - started_sec, launched_sec - started_sec)

    def _evaluate(self, stage: internals.Stage, batches: Batches, end_stretch: EndStretch) -> None:
        for number, fetched in enumerate(batches.each):
            for batch in fetched.heavy:
                self._rehearsal.evaluation_step(stage, _fresh(batch), number if len(batches.each) > 1 else None)
                end_stretch(f"{stage} {number}")

    def _validate(self, batches: Batches, end_stretch: EndStretch) -> None:
        try:
            self._evaluate("validation", batches, end_stretch)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            self.validates = False
            self._member.say_once(f"validation_step failed in a trial ({error!r}), so its memory is not counted.")

    def _make_state_of_idle_optimizers(self) -> None:
        """A step that optimizes by hand may update only every so many batches, or after a warm-up."""
        for optimizer in (each for each in self._trainer.optimizers if not each.state):
            weights = [each for group in optimizer.param_groups for each in group["params"] if each.requires_grad]
            for weight in (each for each in weights if each.grad is None):
                weight.grad = torch.zeros_like(weight)
            try:
                optimizer.step()
            except Exception as error:  # it needs a closure, or sparse gradients
                if is_out_of_memory(error):
                    raise

    def fixed_bytes(self, *, cut_short: bool) -> dict[str, int]:
        """What doesn't grow with the batch. Of a trial that was cut short, what it would have come to."""
        model = self._trainer.lightning_module
        parts = {"weight": weight_bytes(model)}
        if self._stage == "fit":
            optimizers = self._trainer.optimizers
            state_bytes = sum(tensor_bytes(each) for optimizer in optimizers for each in optimizer.state.values())
            parts["gradient"] = trained_bytes(model)
            parts["optimizer_state"] = max(state_bytes, sum(map(_state_bytes, optimizers)) if cut_short else 0)
        return parts


class _InStretches:
    """Wraps backward passes, whose peak moves from the end to the start as the batch grows."""

    def __init__(self, end_stretch: EndStretch) -> None:
        self._end_stretch, self._passes = end_stretch, 0

    def __call__(self, backward: Callable[..., Any], loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        self._passes += 1
        self._end_stretch(f"forward {self._passes}")
        nodes, done = _graph_of(loss), itertools.count()
        total, stride = len(nodes), math.ceil(len(nodes) / _BACKWARD_STRETCHES)

        def before_node(_: Any) -> None:
            number = next(done)
            if number % stride == 0 or number.bit_count() == 1:  # the loss's own nodes are the heaviest
                self._end_stretch(f"{self._passes}: {number}/{total}")

        with ExitStack() as hooks:
            while nodes:
                hooks.enter_context(nodes.pop().register_prehook(before_node))
            result = backward(loss, *args, **kwargs)
        self._end_stretch(f"{self._passes}: all of {total}")
        return result


def _graph_of(loss: Tensor) -> set[Any]:
    nodes, unvisited = set(), [getattr(loss, "grad_fn", None)]
    while unvisited:
        if (node := unvisited.pop()) is not None and node not in nodes:
            nodes.add(node)
            unvisited += [following for following, _ in node.next_functions]
    return nodes


def weight_bytes(model: torch.nn.Module) -> int:
    return sum(map(tensor_bytes, (*model.parameters(), *model.buffers())))


def trained_bytes(model: torch.nn.Module) -> int:
    return sum(tensor_bytes(each) for each in model.parameters() if each.requires_grad)


def _state_bytes(optimizer: Optimizer) -> int:
    """From one update of a small weight."""
    total_bytes = 0
    for group in optimizer.param_groups:
        with suppress(Exception):
            weight, twin = torch.ones(256, 256, device="cpu", requires_grad=True), copy.copy(optimizer)
            weight.grad, twin.state, twin.param_groups = (
                weight.detach().clone(),
                defaultdict(dict),
                [group | {"params": [weight]}],
            )
            type(twin).step(twin)
            group_bytes = sum(tensor_bytes(each) for each in group["params"] if each.requires_grad)
            total_bytes += group_bytes * tensor_bytes(twin.state[weight]) // tensor_bytes(weight)
    return total_bytes


def _fresh(batch: Any) -> Any:
    """A step may pop from its batch, or move it to the device in place."""
    return rebuilt(batch, lambda tensor: tensor)
