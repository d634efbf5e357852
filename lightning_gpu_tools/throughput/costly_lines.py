"""Samples one rank's training thread, once for each kind of trouble, and only when its steps show that trouble."""

from collections.abc import Callable
from contextlib import ExitStack

from lightning_gpu_tools.core.code_line import CodeLine
from lightning_gpu_tools.core.phases import BETWEEN_EPOCHS, WAITING, Phase, total_sec
from lightning_gpu_tools.runtime.run_context import RunContext
from lightning_gpu_tools.runtime.stack_sampler import StackSampler
from lightning_gpu_tools.throughput.rules import overheads
from lightning_gpu_tools.throughput.rules.bottleneck import SpeedWindow, is_input_bound
from lightning_gpu_tools.throughput.rules.slowdown import Slowdown
from lightning_gpu_tools.throughput.rules.syncs import leaves_gpu_idle
from lightning_gpu_tools.throughput.step_log import StepLog

_SAMPLED_SEC = 3.0
_SAMPLED_STEPS = 3
_MIN_CHECK_INTERVAL_SEC = 0.25
_MAX_CHECK_INTERVAL_SEC = 30.0
_CHECK_AFTER_GROWTH = 0.25  # of the training so far
_PARTS = {
    **dict.fromkeys(WAITING, "data_wait"),
    **dict.fromkeys((Phase.WORK, *BETWEEN_EPOCHS), "other"),
    **{each: each.name.lower() for each in (Phase.FORWARD, Phase.BACKWARD, Phase.OPTIMIZER, Phase.TRANSFER)},
}


class CostlyLines:
    """``found`` has the costliest lines, by the code of the finding that they would explain."""

    def __init__(
        self, run: RunContext, log: StepLog, cleanup: ExitStack, open_window: Callable[[], SpeedWindow]
    ) -> None:
        self.found: dict[str, list[CodeLine]] = {}
        self._run = run
        self._log = log
        self._open_window = open_window
        self._sampler: StackSampler | None = None
        self._wanted: dict[str, set[str]] = {}  # the parts for each code that is being sampled for
        self._check_due_sec = 0.0
        self._parts = _PARTS if run.has_trainer else _PARTS | {Phase.FORWARD: "passes"}
        cleanup.callback(self.stop)

    def check(self, slowdown: Slowdown | None) -> None:
        """Call this in the training thread, between steps."""
        times = self._log.times
        if self._sampler is not None and self._sampler.is_running:
            return
        self.stop()
        wanted = {}
        if slowdown is not None and slowdown.is_sure:
            wanted["slowing-down"] = {slowdown.part or ""}
        fit_sec = sum(times.seconds)
        if fit_sec >= self._check_due_sec and times.timed.steps:
            interval_sec = max(_CHECK_AFTER_GROWTH * times.timed.training_sec, _MIN_CHECK_INTERVAL_SEC)
            self._check_due_sec = fit_sec + min(interval_sec, _MAX_CHECK_INTERVAL_SEC)
            wanted |= self._troubles()
        self._wanted = {code: parts for code, parts in wanted.items() if code not in self.found}
        if self._wanted:
            self._start()

    def stop(self) -> None:
        """Keep what has been sampled so far."""
        sampler = self._sampler
        if sampler is None:
            return
        self._sampler = None
        sampler.stop()
        self._log.split_every_step(False)
        for code, parts in self._wanted.items():
            # The time in a call that waits is the GPU's, and not that line's.
            waiting = None if self._run.accelerator.is_cpu or parts == {"data_wait"} else code == "device-sync"
            self.found[code] = sampler.lines(parts, waiting=waiting)[:10]

    def _troubles(self) -> dict[str, set[str]]:
        times = self._log.times
        window = self._open_window()
        troubles = {}
        if is_input_bound(window):
            troubles["input-bound"] = {"data_wait"}
        if overheads.hooks_heavy(times, [times.timed]):
            troubles["hooks-heavy"] = {"other"}
        if leaves_gpu_idle(window):
            # Under DDP, Lightning waits between steps itself, so a wait in a hook costs nothing more.
            hooks = ["other"] if self._run.job.world_size == 1 or not self._run.has_trainer else []
            troubles["device-sync"] = {"forward", "backward", "passes", "optimizer", *hooks}
        return troubles

    def _start(self) -> None:
        log = self._log
        times = log.times
        between_epochs = total_sec(times.seconds, BETWEEN_EPOCHS) > times.parts_sec()["other"] / 2
        awaits_epoch_end = between_epochs and list(self._wanted) == ["hooks-heavy"]
        first_steps: list[int] = []

        def is_done(sampled_sec: float) -> bool:
            if not first_steps:
                first_steps.append(log.steps)
            return sampled_sec >= _SAMPLED_SEC and log.steps >= first_steps[0] + _SAMPLED_STEPS

        log.split_every_step(True)
        self._sampler = StackSampler(
            lambda: self._parts.get(log.clock.phase, ""),
            is_done,
            lambda: not awaits_epoch_end or log.clock.phase in BETWEEN_EPOCHS,
        )
