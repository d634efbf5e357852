"""Decides when a loop's run begins, and when it is over."""

import gc
import importlib
import multiprocessing.util
import os
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_gpu_tools.core import notices
from lightning_gpu_tools.integrations.torch_loop import discovery
from lightning_gpu_tools.integrations.torch_loop.follower import Follower, recorded_operators
from lightning_gpu_tools.integrations.torch_loop.hooks import Hooks, LoaderPass
from lightning_gpu_tools.integrations.torch_loop.run import EngineRequest, Fetched, LoopRun
from lightning_gpu_tools.runtime.error_boundary import ErrorBoundary

_MAX_KEPT_BATCHES = 256
_STEPS_TO_JOIN = 10  # within which the optimizer of another model is taken for a part of the same run
_BEFORE_OTHER_FINALIZERS = 100
# A script may make an optimizer for each client or image, and a verdict takes a second.
_MAX_SHORT_RUNS = 5
_SHORT_RUN_SEC = 10.0

_active: list["Watcher"] = []  # only the last listens


def innermost() -> "Watcher | None":
    return _active[-1] if _active else None


class Watcher:
    """A run begins at an optimizer's first step, which shows the model, the device and the ranks.

    Attributes:
        has_block: It ends with a ``with`` block. Otherwise a run ends with its optimizers, or with the process.
        before_stop: Is called as it stops.
        is_exclusive: No later one takes its place.
        owner: A callback that has started it, for one run.
    """

    def __init__(
        self,
        name: str,
        requests: Callable[[], Sequence[EngineRequest]],
        *,
        has_block: bool,
        total_steps: int | None = None,
        loggers: Sequence[Any] = (),
        absorbs_errors: bool = True,
        is_exclusive: bool = False,
    ) -> None:
        self.has_block = has_block
        self.is_exclusive = is_exclusive
        self.has_trained = self.has_fetched = self.has_seen_trainer = False
        self.before_stop: Callable[[], object] = lambda: None
        self.owner: object = None
        self.run: LoopRun | None = None
        self._requests = requests
        self._total_steps = total_steps
        self._loggers = loggers
        self._boundary = ErrorBoundary(name, acts=not absorbs_errors)
        self._cleanup = ExitStack()
        self._follower: Follower | None = None
        self._recent: list[Fetched] = []  # before a run: the fetches since the loop last recorded an operator
        self._earlier: dict[object, LoaderPass] = {}  # those of the fetches that it has trained on
        self._short_runs = 0
        self._operators = recorded_operators()
        self._pid = 0
        self._thread = threading.get_ident() if has_block else threading.main_thread().ident
        self._is_in_event = False

    def start(self) -> None:
        importlib.import_module("torch._dynamo")  # first, since under `run` and `tune` that starts their own watcher
        if _active and _active[-1].is_exclusive:
            return
        if _active:
            _active[-1]._pause()
        self._hooks = Hooks(self._cleanup, self, self._attempt, self._thread)
        _active.append(self)
        self._adopt_process()

    def stop(self, error: BaseException | None = None) -> None:
        if self not in _active or os.getpid() != self._pid:
            return
        _active.remove(self)
        self._cleanup.close()
        if _active:
            _active[-1]._hooks.is_paused = False
        if (
            error is not None
            and not self.has_trained
            and (self.has_fetched or self.has_block)
            and not self.has_seen_trainer
        ):
            self._boundary.run(self._begin_run, None)
        self._boundary.run_even_if_failed(self._end_run, error)
        self._recent = []
        self.before_stop()

    def saw_trainer(self) -> None:
        self.has_seen_trainer = True

    def before_fetch(self, loader_pass: LoaderPass) -> None:
        if self._follower is not None:
            self._follower.before_fetch(loader_pass)
        elif recorded_operators() != self._operators:
            self._earlier |= {each.loader_pass.kind: each.loader_pass for each in self._recent[-1:]}
            self._recent = []

    def after_fetch(self, loader_pass: LoaderPass, batch: Any) -> None:
        if self._follower is not None:
            self._follower.after_fetch(loader_pass, batch)
            return
        self._adopt_process()
        self.has_fetched = True
        self._operators = recorded_operators()
        if torch.is_grad_enabled():
            # Only the latest batch is kept, since this may be an evaluation.
            earlier = [each._replace(batch=None) for each in self._recent[-_MAX_KEPT_BATCHES:]]
            self._recent = [*earlier, Fetched(loader_pass, loader_pass.fetched - 1, batch)]

    def end_pass(self, loader_pass: LoaderPass) -> None:
        if self._follower is not None:
            self._follower.end_pass(loader_pass)

    def before_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        if self.run is not None and optimizer not in self.run.optimizers and self._trains_another_model(optimizer):
            self._end_run(None, for_another_model=True)
        if self.run is None and self._short_runs >= _MAX_SHORT_RUNS:
            self._hooks.is_paused = True
            notices.inform(f"{self._boundary.name} stops here, after {_MAX_SHORT_RUNS} runs of a few seconds each.")
            return
        if self.run is None:
            self._begin_run(optimizer)
        assert self.run is not None
        assert self._follower is not None
        if self.run.context.accelerator.is_capturing():
            return
        if optimizer not in self.run.optimizers and not self.has_block:
            weakref.finalize(optimizer, self._after_freeing).atexit = False
        self._follower.before_step(optimizer, has_closure)

    def after_step(self, optimizer: Optimizer) -> None:
        if self.run is not None and self._follower is not None and not self.run.context.accelerator.is_capturing():
            self._follower.after_step(optimizer)

    def _attempt(self, action: Callable[..., Any], *args: Any) -> Any:
        if self.run is not None and os.getpid() != self._pid:  # a forked child must not speak for its parent's run
            return None
        self._is_in_event = True
        try:
            result = self._boundary.run(action, *args)
            if self._boundary.failed and self.run is not None:
                self._drop_run()
            return result
        finally:
            self._is_in_event = False

    def _pause(self) -> None:
        self._boundary.run(self._end_run, None)
        self._hooks.is_paused = self.has_trained = True

    def _adopt_process(self) -> None:
        """Have it stop at this process's exit, which in a forked one skips `atexit`."""
        if self._pid != os.getpid():
            self._pid = os.getpid()
            if not self.has_block:
                multiprocessing.util.Finalize(
                    None, lambda: self.stop(_error_at_exit()), exitpriority=_BEFORE_OTHER_FINALIZERS
                )

    def _trains_another_model(self, optimizer: Optimizer) -> bool:
        assert self.run is not None
        assert self._follower is not None
        steps = self.run.context.global_step - self.run.found.first_step
        if self._follower.has_stepped_in_batch and not self.run.context.epoch_finished:
            return False
        known = set(map(id, self.run.found.model.parameters()))
        is_new = known.isdisjoint(map(id, discovery.parameters_of(optimizer)))
        return is_new and (steps > _STEPS_TO_JOIN or not self.run.optimizers)

    def _begin_run(self, optimizer: Optimizer | None) -> None:
        self._adopt_process()
        self.has_trained = True
        found = discovery.around(optimizer)
        found = found._replace(total_steps=self._total_steps or found.total_steps)
        fetched = _trained_on(self._recent)
        self._recent = []
        earlier = [each for each in self._earlier.values() if each.is_alive() and not each.has_ended]
        self._earlier = {}
        if not self.has_fetched and optimizer is not None:
            earlier = self._hooks.follow_running_passes()
        passes = list({each.kind: each for each in (*earlier, *(each.loader_pass for each in fetched))}.values())
        self.run = LoopRun(found, passes, [*self._loggers, *found.loggers], waits_for_ranks=optimizer is not None)
        for request in self._requests():
            self.run.add(request)
        self._follower = Follower(self.run, len(fetched) - sum(each.fetches_ahead for each in passes))
        self._follower.start_within_step(fetched)

    def _after_freeing(self) -> None:
        """Let go of the model as the script does. A collection of garbage may call this anywhere."""
        is_safe = threading.get_ident() == self._thread and not self._is_in_event
        if is_safe and self.run is not None and not list(self.run.optimizers):
            self._attempt(self._end_run if self.owner is None else self.stop, None)
            gc.collect()  # the engines are in cycles

    def _end_run(self, error: BaseException | None, *, for_another_model: bool = False) -> None:
        run = self.run
        follower = self._follower
        self.run = self._follower = None
        if run is None:
            return
        self._short_runs = self._short_runs + 1 if run.context.elapsed_sec() < _SHORT_RUN_SEC else 0
        is_clean_exit = isinstance(error, SystemExit) and not error.code and not self.has_block
        if error is not None and not is_clean_exit:
            run.fail(error)
            return
        if follower is not None:
            self._recent = follower.latest_unknown()
            follower.end(for_another_model=for_another_model)
        run.finish()

    def _drop_run(self) -> None:
        run = self.run
        self.run = self._follower = None
        if run is not None:
            self._boundary.run_even_if_failed(run.close)


def _trained_on(recent: list[Fetched]) -> list[Fetched]:
    """Leave out an evaluation or a look at one batch that came just before."""
    if not recent:
        return []
    last = recent[-1].loader_pass
    if last.has_ended and not last.fetches_ahead:  # the script has put its batches in a list
        return []
    return [
        each
        for each in recent
        if each.loader_pass is last
        or (each.loader_pass.kind != last.kind and not each.loader_pass.has_ended and each.loader_pass.is_alive())
    ]


def _error_at_exit() -> BaseException | None:
    """Python keeps an error that it has printed. A process of multiprocessing is still handling its own."""
    error = sys.exc_info()[1] or (None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))
    return error.__context__ or error if isinstance(error, SystemExit) else error
