"""Looks through the losses and gradients of each update for values that are not finite."""

import math
from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_gpu_tools.diagnosis.numerics import Fault
from lightning_gpu_tools.hardware.accelerator import Accelerator, Readback
from lightning_gpu_tools.hardware.finiteness import FinitenessCheck, local_values
from lightning_gpu_tools.trainer.exchange import Exchange

# A GradScaler halves its scale at each overflow. Gradients that are still not finite down here did not overflow.
_COLLAPSED_LOSS_SCALE = 0.05
_MOST_UNREAD_UPDATES = 256


class _Unread(NamedTuple):
    step: int
    batch_idx: int
    loss_batch_indices: list[int]
    verdict: Readback


class UpdateWatch:
    """Each update gets a verdict on the device: a flag for the gradients, followed by the losses that went into it.

    The flag is 0 if they are finite, below 0 for a scaler's routine overflow, and above 0 for a fault.
    """

    def __init__(self, accelerator: Accelerator, exchange: Exchange, scaler: Any) -> None:
        self._accelerator, self._exchange, self._scaler = accelerator, exchange, scaler
        self._device = accelerator.device
        self._finiteness = FinitenessCheck(self._device)
        self._losses: list[Tensor] = []
        self._loss_batch_indices: list[int] = []
        self._losses_checked = False
        self._unread: deque[_Unread] = deque()
        self._late_faults: list[Fault] = []
        self._overflow_steps: deque[int] = deque(maxlen=1024)
        self._weights_ruined = False

    @property
    def first_unread_step(self) -> int | None:
        return self._unread[0].step if self._unread else None

    def forget_losses(self) -> None:
        self._losses, self._loss_batch_indices, self._losses_checked = [], [], False

    def note_loss(self, loss: Tensor, batch_idx: int) -> None:
        if self._losses_checked:  # kept until now, since one backward pass may feed several optimizers
            self.forget_losses()
        loss = loss.detach()
        if type(loss) is not Tensor or loss.ndim or loss.device != self._device:
            loss = local_values(loss).abs().amax().to(self._device)
        self._losses.append(loss)
        self._loss_batch_indices.append(batch_idx)

    def check_now(self, gradients: list[Tensor], step: int, batch_idx: int) -> list[Fault]:
        """The faults of all ranks, the same on each. Waits for the device once."""
        verdict = self._verdict(gradients)
        if self._exchange.size == 1:
            fault = self._fault(verdict.tolist(), step, batch_idx, self._loss_batch_indices)
            return [fault] if fault else []
        anywhere = ((verdict[:1] > 0) | ~verdict.isfinite().all()).float()
        self._exchange.max_on_device(anywhere)
        on_any_rank, *values = torch.cat([anywhere, verdict]).tolist()
        own = self._fault(values, step, batch_idx, self._loss_batch_indices)
        return [Fault(*fields) for fields in self._exchange.all_gather(own) if fields] if on_any_rank else []

    def check_later(self, gradients: list[Tensor], step: int, batch_idx: int) -> None:
        """Start a check whose result `take_faults` will give."""
        verdict = self._accelerator.read_later(self._verdict(gradients))
        self._unread.append(_Unread(step, batch_idx, self._loss_batch_indices, verdict))

    def take_faults(self, *, wait: bool) -> list[Fault]:
        """This rank's faults, among the verdicts that have reached the host."""
        # Without events, a verdict never arrives by itself.
        self._read(wait=wait or (len(self._unread) > _MOST_UNREAD_UPDATES and not self._accelerator.times_own_work))
        faults, self._late_faults = self._late_faults, []
        return faults

    def overflowed(self, step: int) -> bool:
        """Whether the scaler dropped this recent step, as a matter of routine."""
        self._read(wait=False)
        return step in self._overflow_steps

    def _read(self, *, wait: bool) -> None:
        while self._unread and (wait or self._unread[0].verdict.arrived()):
            step, batch_idx, loss_batch_indices, verdict = self._unread.popleft()
            fault = self._fault(verdict.value(), step, batch_idx, loss_batch_indices)
            if fault and not self._weights_ruined:  # after that every step is bad, and tells nothing new
                self._weights_ruined = fault.reaches_weights
                self._late_faults.append(fault)

    def _verdict(self, gradients: list[Tensor]) -> Tensor:
        self._losses_checked = True
        bad_gradient = self._finiteness.any_non_finite(gradients)
        if self._scaler is not None:
            bad_gradient *= torch.sign(_COLLAPSED_LOSS_SCALE - self._scaler.scale(torch.ones_like(bad_gradient)))
        return torch.stack([bad_gradient, *self._losses])

    def _fault(self, verdict: list[float], step: int, batch_idx: int, loss_batch_indices: list[int]) -> Fault | None:
        if verdict[0] < 0:
            self._overflow_steps.append(step)
        if verdict[0] <= 0 and all(map(math.isfinite, verdict)):
            return None
        reaches_weights = verdict[0] > 0 and self._scaler is None  # a scaler skips by itself
        for loss_batch_idx, loss in zip(loss_batch_indices, verdict[1:], strict=True):
            if not math.isfinite(loss):
                return Fault(step, self._exchange.rank, loss_batch_idx, str(loss), reaches_weights)
        return Fault(step, self._exchange.rank, batch_idx, None, reaches_weights)
