"""Follows forward, backward and the optimizer through the batches that are split or counted."""

from typing import Any

from lightning_gpu_tools.diagnosis.phases import Phase
from lightning_gpu_tools.probing.flop_count import FlopCount
from lightning_gpu_tools.trainer import internals
from lightning_gpu_tools.trainer.session import Member
from lightning_gpu_tools.trainer.step_clock import StepClock


class StepParts:
    """The parts nest: the optimizer calls the other two, and under manual optimization forward does.

    Attributes:
        active: Whether the batch in progress is followed. Otherwise it costs no marks.
        count: Entered for forward and backward, if there is one.
        backlogged: Set when the host has queued a backward pass before the device has begun it.
        bare_steps: The optimizer steps under manual optimization, which may bypass Lightning and its ``global_step``.
    """

    def __init__(self, member: Member, clock: StepClock) -> None:
        self.active = self.backlogged = False
        self.count: FlopCount | None = None
        self.bare_steps = 0
        self._clock, self._attempt = clock, member.attempt
        self._enclosing: list[tuple[Phase, bool]] = []  # each with whether the part within entered the count
        self._bare_step_token: int | None = None
        self.begin, self.end = member.untraced(self._begin), member.untraced(self._end)
        if not member.trainer.lightning_module.automatic_optimization:
            for optimizer in member.trainer.optimizers:
                member.cleanup.enter_context(optimizer.register_step_pre_hook(member.untraced(self._before_bare_step)))
                member.cleanup.enter_context(optimizer.register_step_post_hook(member.untraced(self._after_bare_step)))
        internals.enclose_step_parts(member.cleanup, member.trainer, self)

    def _begin(self, phase: Phase) -> int:
        count, is_model = self.count, phase is not Phase.OPTIMIZER
        enters = count is not None and is_model and not any(entered for _, entered in self._enclosing)
        self._enclosing.append((self._clock.phase, enters))
        self._attempt(self._clock.enter, phase)
        if count is not None:
            count.paused = not is_model
            if enters:
                count.__enter__()  # type: ignore[no-untyped-call]
        return len(self._enclosing) - 1

    def _end(self, token: int) -> None:
        phase, entered = self._enclosing[token]
        del self._enclosing[token:]  # with any part within that an exception has cut short
        if self.count is not None:
            self.count.paused = phase is Phase.OPTIMIZER
            if entered:  # even after a failure of the meter's
                self.count.__exit__(None, None, None)
        if self._clock.phase is Phase.BACKWARD:
            self.backlogged |= bool(self._attempt(self._clock.device_is_behind))
        self._attempt(self._clock.enter, phase)

    def _before_bare_step(self, *_: Any) -> None:
        # An optimizer's step may call its parent's, which runs the hooks again.
        within_other = self._clock.phase is Phase.OPTIMIZER
        if self.active and not within_other:
            self._bare_step_token = self._begin(Phase.OPTIMIZER)

    def _after_bare_step(self, *_: Any) -> None:
        self.bare_steps += 1
        token, self._bare_step_token = self._bare_step_token, None
        if token is not None and token < len(self._enclosing):
            self._end(token)
