"""``action="warn"``: reads each check once it has reached the host, and changes nothing."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_gpu_tools.diagnosis.fault_findings import update_finding
from lightning_gpu_tools.diagnosis.numerics import Fault, first_fault
from lightning_gpu_tools.guarding.update_watch import Ruling, UpdateWatch
from lightning_gpu_tools.trainer.session import Member

_MOST_UNREAD_CHECKS = 256
_MOST_REMEMBERED_FAULTS = 256


class UpdateReporter(UpdateWatch):
    """It adds no collective, so each rank's faults go to rank 0 with the next report.

    Attributes:
        unsent: This rank's faults, on their way there.
        applied: The first faults of all ranks, as far as they have been exchanged.
    """

    def __init__(self, member: Member) -> None:
        super().__init__(member)
        self.unsent: list[Fault] = []
        self.applied: list[Fault] = []
        self._unjudged: list[Fault] = []  # until the slowest rank has read that step too
        self._is_ruined = False

    def judge(self, optimizer: Optimizer, overflow_flag: Tensor | None) -> Ruling:
        self._enqueue(optimizer, torch.stack(self._look(optimizer, overflow_flag)))
        return Ruling()

    def end_batch(self) -> None:
        super().end_batch()
        self.catch_up(wait=False)

    def catch_up(self, *, wait: bool) -> None:
        # Without events, a check never arrives by itself.
        wait |= len(self._unread) > _MOST_UNREAD_CHECKS and not self._accelerator.times_own_work
        while check := self._next_arrived(wait=wait):
            fault = self._fault_in(check)
            if fault and not self._is_ruined:  # after that every step is bad, and tells nothing new
                self._is_ruined = fault.ruins_model
                self.unsent.append(fault)

    def read(self) -> dict[str, Any]:
        faults, self.unsent = self.unsent, []
        return {"faults": faults, "first_unread_step": self.first_unread_step}

    def conclude(self, readings: list[dict[str, Any]]) -> None:
        arrived = [Fault(*fields) for reading in readings for fields in reading["faults"]]
        self.applied += [each for each in arrived if each.ruins_model or len(self.applied) < _MOST_REMEMBERED_FAULTS]
        self.applied.sort(key=lambda each: each.step)
        unread_steps = [step for reading in readings if (step := reading["first_unread_step"]) is not None]
        faults, horizon = self._unjudged + arrived, min(unread_steps, default=math.inf)
        self._unjudged = [each for each in faults if each.step >= horizon]
        for step in sorted({each.step for each in faults if each.step < horizon}):
            fault = first_fault([each for each in faults if each.step == step], self._exchange.size)
            self._member.outcome.report(update_finding(fault, self._exchange.size, "applied"))
