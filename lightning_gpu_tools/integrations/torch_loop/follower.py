"""Cuts a running loop into training batches, steps and evaluations.

A batch begins when it has been fetched, and ends at the next fetch. Forward and backward run up to an optimizer's step.
Autograd's count of operators tells whether anything was trained between two fetches.
"""

import weakref
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_gpu_tools.core.codes import new_finding
from lightning_gpu_tools.core.finding import Finding, Fix
from lightning_gpu_tools.core.phases import Phase
from lightning_gpu_tools.integrations.torch_loop.hooks import LoaderPass
from lightning_gpu_tools.integrations.torch_loop.run import Batches, Fetched, LoopRun

_LOG_EVERY_STEPS = 50
_MAX_BATCHES_TOGETHER = 256
_MANY_STEPS_WITHOUT_FETCH = 10
_MAX_STEPS_IN_A_BATCH = 64

recorded_operators = torch._C._autograd._get_sequence_nr


class _StandIn:
    """What the engines read of an optimizer. They may keep this, and the real one must be freed with the script's."""

    param_groups: Any
    found_inf: Any
    grad_scale: Any


class Follower:
    """``together`` is how many batches the loop fetches in a row: from several loaders, or to accumulate."""

    def __init__(self, run: LoopRun, together: int) -> None:
        self._run = run
        self._context = run.context
        self._emit = run.emit
        self._together = max(1, together)
        self._waiting: list[Fetched] = []  # for the rest of their group
        self._untrained = 0  # fetches since the loop last trained
        self._operators = recorded_operators()
        self._is_open = False
        self._part: Phase | None = None
        self._stepped: list[int] = []  # the ids of the optimizers that have, in this batch
        self._most_optimizers = 1
        self._steps_without_fetch = 0
        self._may_train_on_evaluated = False
        self._ends_epoch = False
        self._evaluated: Fetched | None = None  # the latest batch of the evaluation that is going on
        self._evaluated_passes: dict[LoaderPass, int] = {}  # with the count of operators at the first fetch
        self._stand_ins: weakref.WeakKeyDictionary[Optimizer, _StandIn] = weakref.WeakKeyDictionary()
        self._scaler_states = self._states_of_scaler()
        self._context.start_training(self._context.global_step)
        self._emit("start_training")

    @property
    def has_stepped_in_batch(self) -> bool:
        return bool(self._stepped) and self._run.sees_batches

    def latest_unknown(self) -> list[Fetched]:
        """Return the latest fetch, in case it is the first of another run."""
        return [self._evaluated] if self._evaluated else self._waiting or list(self._run.running)

    def start_within_step(self, fetched: list[Fetched]) -> None:
        """The first step is about to be taken, after these fetches."""
        self._waiting = fetched
        self._begin_batch(is_late=True)

    def before_fetch(self, loader_pass: LoaderPass) -> None:
        trains = self._trains_on(loader_pass)
        if self._is_open or self._waiting:
            self._end_batch(goes_on=trains and loader_pass.fetched > 0)
        if self._evaluated is not None:
            self._end_evaluated_batch(ends_evaluation=trains)
        if not trains:
            self._emit("phase", Phase.VALIDATION)
        elif loader_pass.fetched:
            self._emit("phase", Phase.DATA)
        else:
            self._begin_pass(loader_pass)
        self._run.is_busy = True

    def after_fetch(self, loader_pass: LoaderPass, batch: Any) -> None:
        self._operators = recorded_operators()
        if not self._trains_on(loader_pass):
            self._begin_evaluated_batch(Fetched(loader_pass, loader_pass.fetched - 1), batch)
            return
        self._waiting.append(Fetched(loader_pass, loader_pass.fetched - 1, batch))
        is_ahead = loader_pass.fetches_ahead
        self._untrained += not (is_ahead and loader_pass.fetched == 1)
        if len(self._waiting) >= self._together + is_ahead:
            self._begin_batch(held_back=is_ahead)

    def end_pass(self, loader_pass: LoaderPass) -> None:
        self._run.is_busy = False
        if not self._trains_on(loader_pass):
            self._end_evaluated_batch(ends_evaluation=True)
        elif self._waiting and (loader_pass.fetches_ahead or len(self._run.passes) == 1):
            self._ends_epoch = True
            self._begin_batch()
        else:
            self._end_epoch()

    def before_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        if self._evaluated is not None and recorded_operators() != self._operators:
            self._train_on_evaluated()
        if self._run.sees_batches and id(optimizer) in self._stepped:  # another step without another fetch
            self._end_batch_if_unfed()
        if not self._is_open:
            self._begin_batch(is_late=True)
        self._stepped.append(id(optimizer))
        self._run.optimizers.add(optimizer)
        if not has_closure:  # or the passes are yet to come
            self._enter(Phase.OPTIMIZER)
            self._emit("before_optimizer_step", self._stand_in(optimizer))

    def after_step(self, optimizer: Optimizer) -> None:
        if self._part is Phase.FORWARD:
            self._emit("before_optimizer_step", self._stand_in(optimizer))
        self._emit("stepped")
        self._most_optimizers = max(self._most_optimizers, len(self._stepped))
        self._run.is_busy = len(self._stepped) < self._most_optimizers
        self._enter(Phase.FORWARD if self._run.is_busy else None)
        if not self._run.sees_batches and optimizer is next(iter(self._stand_ins), None):
            self._end_batch()
            self._begin_batch()
            self._run.is_busy = False
        elif self._ends_epoch and not self._run.is_busy:
            self._end_batch()

    def end(self, *, for_another_model: bool) -> None:
        """The script is done with training, and may have been for long."""
        self._context.global_step += bool(self._stepped)  # its batch is left open, or it would take in all that time
        if for_another_model or not self._is_open or self._stepped or self._was_step_skipped():
            return
        run = self._run
        steps_each_batch = run.sees_batches and run.batches == self._context.global_step - run.found.first_step
        if steps_each_batch and recorded_operators() != self._operators:
            self._context.engines[-1].store.report(
                _ended_within_batch(self._context.global_step, self._context.job.rank)
            )

    def _trains_on(self, loader_pass: LoaderPass) -> bool:
        return torch.is_grad_enabled() and any(each.kind == loader_pass.kind for each in self._run.passes)

    def _begin_pass(self, loader_pass: LoaderPass) -> None:
        run = self._run
        if loader_pass not in run.passes:
            run.passes = [loader_pass if each.kind == loader_pass.kind else each for each in run.passes]
            if loader_pass is run.passes[0]:
                self._waiting = []
                self._untrained = run.batches_in_epoch = 0
                run.epoch += 1
        self._emit("phase", Phase.FIRST_BATCH)

    def _begin_batch(self, *, held_back: bool = False, is_late: bool = False) -> None:
        run = self._run
        if is_late and self._waiting:
            last = self._waiting[-1].loader_pass
            held_back = last.fetches_ahead and not last.has_ended
        count = len(self._waiting) - held_back
        group = self._waiting[:count]
        del self._waiting[:count]
        run.running = [Fetched(each.loader_pass, each.position) for each in group]
        run.is_busy = self._is_open = True
        self._scaler_states = self._states_of_scaler()
        self._emit("phase", Phase.DATA if is_late or not run.sees_batches else Phase.WORK)
        if is_late or not run.sees_batches:
            self._emit("phase", Phase.WORK)
        self._context.start_batch()
        self._context.batch_is_mistimed = is_late
        batch = Batches(each.batch for each in group) if count > 1 else next((each.batch for each in group), None)
        self._steps_without_fetch = 0 if group else self._steps_without_fetch + 1
        if self._steps_without_fetch == _MANY_STEPS_WITHOUT_FETCH and run.sees_batches:
            self._context.engines[0].say_once("steps that follow no fetch from a DataLoader are left out of the rates.")
        self._emit("before_batch", batch, group[0].position if len(group) == 1 else run.batches_in_epoch)
        self._enter(Phase.FORWARD)

    def _end_batch(self, *, goes_on: bool = False) -> None:
        """With ``goes_on``, the next fetch may belong to the same group."""
        has_trained = bool(self._stepped) or recorded_operators() != self._operators
        if not self._is_open:
            if not has_trained:
                return
            self._begin_batch(is_late=True)
        if has_trained and goes_on and 0 < self._untrained <= _MAX_BATCHES_TOGETHER:
            self._together = self._untrained
        if has_trained:
            self._untrained = 0
        self._enter(None)
        run = self._run
        context = self._context
        has_stepped = bool(self._stepped) or (run.sees_batches and self._was_step_skipped())
        self._stepped = []
        self._is_open = False
        self._operators = recorded_operators()
        run.batches += 1
        run.batches_in_epoch += 1
        context.global_step += has_stepped
        context.batch_is_mistimed |= not has_trained
        self._emit("after_batch")
        logs = has_stepped and context.global_step % _LOG_EVERY_STEPS == 0
        context.end_batch(context.global_step - 1 if logs else None)
        if self._ends_epoch:
            self._end_epoch()

    def _end_batch_if_unfed(self) -> None:
        """A few steps on one batch, as a WGAN takes, count as one. Beyond those, the loop gets its data elsewhere."""
        if self._run.running and len(self._stepped) < _MAX_STEPS_IN_A_BATCH:
            return
        self._context.global_step += self._stepped.count(self._stepped[0]) - 1
        self._context.batch_is_mistimed = True
        self._most_optimizers = 1
        self._end_batch()

    def _end_epoch(self) -> None:
        self._ends_epoch = False
        self._emit("phase", Phase.EPOCH_END)
        self._context.end_epoch(self._context.global_step - 1)

    def _enter(self, part: Phase | None) -> None:
        if self._part is not None:
            self._emit("end", self._part)
        self._part = part
        if part is not None:
            self._emit("begin", part)

    def _states_of_scaler(self) -> object:
        return getattr(self._run.found.scaler, "_per_optimizer_states", None)

    def _was_step_skipped(self) -> bool:
        """A scaler calls no optimizer after an overflow, but it replaces its states at each update."""
        if self._scaler_states is self._states_of_scaler():
            return False
        for each in list(self._stand_ins.values())[:1]:
            self._emit("after_skipped_step", each)
        return True

    def _stand_in(self, optimizer: Optimizer) -> "_StandIn":
        stand_in = self._stand_ins.get(optimizer) or self._stand_ins.setdefault(optimizer, _StandIn())
        attributes = vars(optimizer)
        stand_in.param_groups = optimizer.param_groups
        stand_in.found_inf = attributes.get("found_inf")
        stand_in.grad_scale = attributes.get("grad_scale")
        return stand_in

    def _begin_evaluated_batch(self, fetched: Fetched, batch: Any) -> None:
        if not self._evaluated_passes:
            self._emit("start_evaluation")
        self._evaluated = fetched
        self._may_train_on_evaluated = torch.is_grad_enabled()
        self._evaluated_passes.setdefault(fetched.loader_pass, self._operators)
        self._run.running = [fetched]
        self._run.is_busy = False
        self._emit("before_evaluation_batch", batch)

    def _end_evaluated_batch(self, *, ends_evaluation: bool) -> None:
        if self._evaluated is not None and self._evaluated.position >= 0:
            self._emit("after_evaluation_batch", self._evaluated.position)
            self._evaluated = self._evaluated._replace(position=-1)
        if ends_evaluation:
            if self._evaluated_passes:
                self._emit("end_evaluation")
            self._evaluated = None
            self._evaluated_passes = {}
            self._emit("phase", Phase.EPOCH_END)

    def _train_on_evaluated(self) -> None:
        """A step follows another loader's batch. If its earlier ones trained nothing, an evaluation has broken off."""
        run = self._run
        new = [
            each
            for each, operators in self._evaluated_passes.items()
            if each.fetched <= self._together + each.fetches_ahead or operators != self._operators
        ]
        self._end_evaluated_batch(ends_evaluation=True)
        if new and run.sees_batches and self._may_train_on_evaluated:
            run.passes = [each for each in run.passes if not each.has_ended and each.is_alive()] + new


def _ended_within_batch(step: int, rank: int) -> Finding:
    """It is only information, since a loop may leave after a fetch, and the script then run its model once more."""
    message = f"The loop ended in the middle of step {step:,}: the script has caught an error, or left by itself."
    evidence = {"cause": "unknown", "step": step, "rank": rank}
    return new_finding(
        "ended-early", message, [Fix("inspect", "See its output for the cause.")], evidence, severity="info"
    )
