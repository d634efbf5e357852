"""Checks each update's losses, gradients and buffers on the device, and brings the results to the host."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from lightning_gpu_tools.devices.accelerator import Readback
from lightning_gpu_tools.nan_guard.rules.faults import COLLAPSED_LOSS_SCALE, CheckResult, Fault, loss_rise
from lightning_gpu_tools.nan_guard.rules.loss_scaling import Overflows
from lightning_gpu_tools.nan_guard.rules.spikes import QUANTITIES, Spike
from lightning_gpu_tools.nan_guard.spikes.update_sizes import UpdateSizes
from lightning_gpu_tools.nan_guard.spikes.watch import SpikeWatch
from lightning_gpu_tools.nan_guard.updates.optimizers import gradients_of
from lightning_gpu_tools.runtime.finiteness import BufferCheck, FinitenessCheck, local_values
from lightning_gpu_tools.runtime.run_context import RunContext

if TYPE_CHECKING:  # it imports torchmetrics, which a plain loop may not have loaded
    from lightning_gpu_tools.runtime.state.metric_rollback import ListGrowth

_MAX_LOSSES = 1024  # a module may never step an optimizer
_RECENT_UPDATES = 64
# Places among a check's readings, after its three flags and the loss scale.
NORM = 4
SPIKE = slice(5, 8)
LOSSES = slice(8, None)


class OptimizationSetup(NamedTuple):
    """How a loop optimizes. The defaults fit a plain loop without loss scaling.

    Attributes:
        optimizers: Returns all of them, so that a finding can give the index of one.
        scaler: The loop's ``GradScaler``.
        is_manual: The user's step function calls backward and steps the optimizers, as often as it likes.
        sees_gradients: ``False`` where a library keeps them, or leaves them scaled.
    """

    optimizers: Callable[[], Sequence[Optimizer]] = tuple
    scaler: Any = None
    is_manual: bool = False
    sees_gradients: bool = True


class UpdateWindow:
    """The batches that go into one update, or under manual optimization into those of one ``training_step``."""

    closed: bool = False  # its last batch has been checked
    unread_checks: int = 0
    updated_weights: bool = False
    overflowed: bool = False
    dropped: bool = False  # as far as the host knows
    drop_flag: Tensor | None = None  # the same on the device, where the host has not waited
    growth: "Sequence[ListGrowth]" = ()  # what it has appended to metrics, while the host doesn't know
    fault: Fault | Spike | None = None
    counted_optimizers: tuple[Optimizer | None, ...] = ()


@dataclass(eq=False)
class UpdateCheck:
    """One check of a window, on its way to the host. Without an optimizer, it had no gradients to look at."""

    window: UpdateWindow
    optimizer: Optimizer | None
    step: int
    batch_idx: int
    loss_batch_indices: list[int]
    readback: Readback
    is_comparable: bool
    dropped_by_host: bool = False

    @cached_property
    def result(self) -> CheckResult:
        """Wait for the device, unless the readback has arrived."""
        values = self.readback.value()
        dropped, gradient, buffers, scale = values[:NORM]
        return CheckResult(dropped, gradient, buffers, scale, values[LOSSES], values[NORM], values[SPIKE])

    @property
    def dropped(self) -> bool:
        return self.dropped_by_host or self.result.dropped_flag > 0 or self.result.is_bad


class UpdateChecker:
    """Follows the windows of a fit, and checks them. Its owner decides what follows.

    A check begins as *readings*: the values of a `CheckResult`, as scalars on the device.
    On a CPU the norm is a number, so `stacked` joins them.

    Attributes:
        step: The ``global_step`` at which the latest batch began.
        unread: The checks that `arrived_checks` has not given yet.
        has_unchecked_work: A batch has run since the latest check.
        is_first_of_update: The latest readings are the first of an update.
        has_usual_size: They are, and the update is not unusually small. So its norm can be judged for a spike.
        is_comparable: So can its loss, since no batch was run in parts or more than once.
        spikes: It is given the values of each update that is applied, unless ``watches_spikes`` is false.
    """

    def __init__(
        self,
        run: RunContext,
        rank: int,
        setup: OptimizationSetup,
        checked_buffers: Container[str] = (),
        spike_sigma: float | None = None,
        *,
        watches_spikes: bool = True,
    ) -> None:
        self.spikes = SpikeWatch(spike_sigma)
        self.is_first_of_update = self.has_usual_size = self.is_comparable = False
        self._sizes = UpdateSizes()
        self._watches_spikes = watches_spikes
        self._measured: set[Optimizer] = set()  # since the latest batch or backward pass began
        self._unclipped_norm: Tensor | None = None
        self.window = UpdateWindow()
        self.window.closed = True
        self.in_batch = False
        self.has_unchecked_work = False
        self.step = 0
        self.batch_idx = 0
        self.unread: deque[UpdateCheck] = deque()
        self.overflows = Overflows()
        self._last_overflow: tuple[UpdateWindow, Optimizer | None] | None = None
        self._run = run
        self._rank = rank
        self._setup = setup
        self._zero = torch.zeros((), dtype=torch.float32, device=run.accelerator.device)
        self.device = self._zero.device  # with its index
        self.buffers = BufferCheck(run.model, self.device, checked_buffers)
        self._has_buffers = bool(self.buffers)
        self._gradients = FinitenessCheck(self.device)
        self._losses: deque[Tensor] = deque(maxlen=_MAX_LOSSES)
        self._loss_batch_indices: deque[int] = deque(maxlen=_MAX_LOSSES)
        self._losses_are_checked = False
        self._recent_losses: defaultdict[Optimizer | None, deque[float]] = defaultdict(
            partial(deque, maxlen=_RECENT_UPDATES)
        )

    def start_batch(self, batch: Any, batch_idx: int) -> None:
        self._sizes.add(batch, begins_update=self.window.closed)
        self.batch_idx = batch_idx
        self.step = self._run.global_step
        self.in_batch = True
        self._measured.clear()
        if self.window.closed:
            self.window = UpdateWindow()
            # Under manual optimization, a backward pass may have followed the batch's last update.
            if self._losses_are_checked or not self._setup.is_manual:
                self._forget_losses()

    def end_epoch(self, *, is_of_training: bool) -> None:
        """Close the window too if a training epoch was cut short within it."""
        self.in_batch = False
        if is_of_training and not self._setup.is_manual:
            self.window.closed = True

    def note_loss(self, loss: Tensor) -> None:
        if self._losses_are_checked:  # kept until now, since one backward pass may feed several optimizers
            self._forget_losses()
        self.has_unchecked_work = self.in_batch
        self._measured.clear()
        if type(loss) is Tensor and not loss.ndim and loss.device == self.device:
            self._losses.append(loss.detach())
        else:
            self._losses.append(local_values(loss).abs().amax().to(self.device))
        self._loss_batch_indices.append(self.batch_idx)

    def take_readings(self, optimizer: Optimizer | None, overflow_flag: Tensor | None) -> list[Tensor]:
        """Take the gradients' norm, and check them, unless a scaler's own check has given an ``overflow_flag``."""
        zero = gradient_flag = buffer_flag = scale = self._zero
        norm: Any = zero
        self.is_first_of_update = False
        if optimizer is not None:
            # LBFGS also evaluates points that it only tries.
            self.is_first_of_update = optimizer not in self._measured and not isinstance(optimizer, LBFGS)
            self._measured.add(optimizer)
        self.has_usual_size = self.is_first_of_update and self._sizes.is_comparable()
        has_whole_losses = self._setup.is_manual or len(self._losses) == self._sizes.batches
        self.is_comparable = self.has_usual_size and has_whole_losses
        if optimizer is not None and self._setup.sees_gradients:
            gradients = gradients_of(optimizer)
            norm = self._norm_of(optimizer, gradients)
            if overflow_flag is None and not (self._run.accelerator.is_cpu and math.isfinite(norm)):
                gradient_flag = self._gradients.any_non_finite(gradients)
        if overflow_flag is not None:
            gradient_flag = overflow_flag
        if self._has_buffers:
            buffer_flag = self.buffers.any_non_finite()
        scaler = self._setup.scaler
        if scaler is not None and scaler._scale is not None:  # it has none before its first backward pass
            scale = scaler._scale
        self._losses_are_checked = True
        self.has_unchecked_work = False
        if optimizer is not None:
            self.window.closed = True
        return [zero, gradient_flag, buffer_flag, scale, norm, zero, zero, zero, *self._losses]

    def note_unclipped_gradients(self, optimizer: Optimizer) -> None:
        """Take their norm now, where their check comes only after clipping."""
        self._unclipped_norm = self._gradients.norm(gradients_of(optimizer))

    def wait_for(self, readings: list[Any]) -> list[float]:
        """Wait for the device once. Most readings are the constant zero, which is not worth a copy."""
        zero = self._zero
        if self._run.accelerator.is_cpu:
            return [0.0 if each is zero else each if type(each) is float else each.item() for each in readings]
        values = iter(torch.stack([each for each in readings if each is not zero] or [zero]).tolist())
        return [0.0 if each is zero else next(values) for each in readings]

    def accept_if_clean(self, optimizer: Optimizer | None, readings: list[Tensor], values: list[float]) -> bool:
        """Finish a check that the host has waited for, if no flag is up and all is finite, as in most steps."""
        losses = values[LOSSES]
        if values[0] or values[1] or values[2] or not math.isfinite(sum(losses)):
            return False
        self._note_values(optimizer, losses, values[NORM], None)
        self._gradients.recycle(readings[1])
        return True

    def enqueue(self, optimizer: Optimizer | None, stacked_readings: Tensor) -> UpdateCheck:
        readback = self._run.accelerator.read_later(stacked_readings)
        batches = list(self._loss_batch_indices)
        check = UpdateCheck(self.window, optimizer, self.step, self.batch_idx, batches, readback, self.is_comparable)
        self.unread.append(check)
        self.window.unread_checks += 1
        return check

    def arrived_checks(self, *, wait: bool) -> Iterator[UpdateCheck]:
        """Yield the checks that have reached the host, in order, or with ``wait`` all of them."""
        while self.unread and (wait or self.unread[0].readback.arrived()):
            check = self.unread.popleft()
            check.window.overflowed |= check.result.overflowed
            check.window.unread_checks -= 1
            if check.result.overflowed:
                self._count_overflow(check)
            if not check.dropped:
                self._note_values(check.optimizer, check.result.losses, check.result.gradient_norm, check)
            yield check

    def fault_in(self, check: UpdateCheck) -> Fault | None:
        fault = check.result.fault(check.step, self._rank, check.batch_idx, check.loss_batch_indices)
        if fault is None:
            return None
        optimizers = list(self._setup.optimizers())
        if len(optimizers) > 1 and check.optimizer in optimizers:
            fault = fault._replace(optimizer=optimizers.index(check.optimizer))
        if fault.loss == "nan" and check.optimizer is not None and self._setup.sees_gradients:
            fault = fault._replace(has_finite_gradients=not (check.result.gradient_flag or check.result.buffer_flag))
        return fault._replace(loss_rise=loss_rise(self._recent_losses[check.optimizer]))

    def spike_in(self, check: UpdateCheck) -> Spike | None:
        """Return the one for which the device has dropped this update, if any."""
        number, value, typical = check.result.spike
        if not number:
            return None
        return self._spike(check.result.losses, check, QUANTITIES[int(number) - 1], value, typical)

    def any_loss_rise(self) -> Sequence[float] | None:
        return next(filter(None, map(loss_rise, self._recent_losses.values())), None)

    def _norm_of(self, optimizer: Optimizer, gradients: list[Tensor]) -> Tensor | float:
        norm: Tensor | float | None = self._unclipped_norm
        self._unclipped_norm = None
        if norm is None:
            take_norm = self._gradients.norm_on_host if self._run.accelerator.is_cpu else self._gradients.norm
            norm = take_norm(gradients)
        scale = vars(optimizer).get("grad_scale")  # a scaler leaves it to a fused optimizer to unscale them
        return norm if scale is None else norm / scale.reshape(())

    def _note_values(
        self, optimizer: Optimizer | None, losses: Sequence[float], norm: float, check: UpdateCheck | None
    ) -> None:
        """Take those of a good check. Without a ``check``, they are of the latest readings."""
        loss = sum(losses)
        if losses:
            self._recent_losses[optimizer].append(loss)
        if self._watches_spikes and (check or self).is_comparable:
            self.spikes.add(optimizer, loss, norm, partial(self._spike, losses, check))

    def _spike(
        self, losses: Sequence[float], check: UpdateCheck | None, quantity: str, value: float, typical: float
    ) -> Spike:
        step = (check or self).step
        batch_indices = check.loss_batch_indices if check else self._loss_batch_indices
        _, batch_idx = max(zip(losses, batch_indices, strict=True), default=(0, (check or self).batch_idx))
        drawn = self._run.draws.training_indices(batch_idx) if quantity == "loss" or len(losses) == 1 else None
        indices = drawn.indices if drawn else None
        return Spike(
            quantity, value, typical, step, batch_idx, self._rank, sum(losses), indices, self._run.elapsed_sec()
        )

    def _count_overflow(self, check: UpdateCheck) -> None:
        if (check.window, check.optimizer) == self._last_overflow:  # an update may be checked twice
            return
        self._last_overflow = (check.window, check.optimizer)
        dropped, at_start, _ = self.overflows
        is_at_start = check.step - (self._run.first_step or 0) <= at_start
        self.overflows = Overflows(dropped + 1, at_start + is_at_start, check.result.loss_scale)

    def _forget_losses(self) -> None:
        self._losses.clear()
        self._loss_batch_indices.clear()
        self._losses_are_checked = False


def stacked(readings: list[Any]) -> Tensor:
    as_tensor = partial(torch.tensor, dtype=torch.float32, device="cpu")
    return torch.stack([as_tensor(each) if type(each) is float else each for each in readings])


def is_bad_on_device(readings: list[Tensor]) -> Tensor:
    """Return `CheckResult.is_bad` as a float32 flag of exactly 0 or 1, which is what a fused optimizer takes."""
    _, gradient, buffers, scale = readings[:NORM]
    losses = readings[LOSSES]
    bad = (gradient * (scale < COLLAPSED_LOSS_SCALE) + buffers) > 0
    if losses:
        bad |= (torch.stack(losses) * 0).sum().isnan()  # 0 times infinity is NaN
    return bad.float()
