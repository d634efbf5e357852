"""What the callbacks of one Trainer share during one run: a sampler, a step clock and an exchange between ranks."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer

from lightning_gpu_tools import notices
from lightning_gpu_tools.errors import GPUToolsError
from lightning_gpu_tools.finding import Finding
from lightning_gpu_tools.hardware.accelerator import Accelerator
from lightning_gpu_tools.hardware.sampler import Sampler
from lightning_gpu_tools.trainer import internals
from lightning_gpu_tools.trainer.exchange import Exchange
from lightning_gpu_tools.trainer.outcome import Outcome
from lightning_gpu_tools.trainer.publisher import Publisher
from lightning_gpu_tools.trainer.sigterm import end_cleanly_on_sigterm
from lightning_gpu_tools.trainer.step_clock import StepClock
from lightning_gpu_tools.trainer.worker_signal import is_worker_death


class Peer(NamedTuple):
    """One rank of the job."""

    node: int
    pid: int
    gpu_uuid: str | None


class Member:
    """One callback's part in one run. It holds all the state of that run, so the callback itself holds none.

    Attributes:
        watches_only: Its failure costs one warning, and not the run.
        decides: It may change training, so `conclude` runs on every rank and not on rank 0 alone.
        is_brief: The doctor's verdict takes the place of its summary and of its last findings.
        cleanup: Closed when the run ends, however it ends.
    """

    watches_only = True
    decides = is_brief = False

    def __init__(self, name: str, session: "Session", outcome: Outcome) -> None:
        self.name, self.session, self.outcome = name, session, outcome
        self.trainer = session.trainer
        self.cleanup = ExitStack()
        self.failed = False
        self._said: set[str] = set()

    def join(self) -> None:
        """The run is being set up. The model is not on its device yet."""

    def device_bytes(self, batch_bytes: int, accumulation: int) -> int:
        """What it will keep on the device in training, for a batch-size search to set aside."""
        return 0

    def start_training(self) -> None:
        """The first training batch is about to be fetched."""

    def before_batch(self, batch: Any, batch_idx: int) -> None:
        """A training batch is on the device."""

    def after_batch(self) -> None:
        """The work of a training batch is in the device's queue."""

    def attend(self, final: bool) -> None:
        """Meet the other ranks in its own time: called after each batch and at the end, even once it has failed."""

    def read(self, final: bool) -> Any:
        """This rank's JSON-able reading for a report; never ``None``. ``final`` is the last of the fit."""
        return {}

    def conclude(self, readings: list[Any], final: bool) -> dict[str, float]:
        """Judge the readings of all ranks, and return the metrics to log."""
        return {}

    def facts(self) -> dict[str, Any]:
        """On rank 0: fields of the record's `Run`, for the whole fit so far."""
        return {}

    def explain(self, error: BaseException, *, in_child: bool = False) -> None:
        """Put what it knows into the error that ends the run. No other rank is asked anything."""

    def last_look(self) -> dict[str, float]:
        """The final report of a fit of one process that an error has ended."""
        return {}

    def attempt(self, action: Callable[..., Any], *args: Any) -> Any:
        """Run some of this member's work. If a watcher fails, it says so once and does nothing from then on."""
        if self.failed:
            return None
        try:
            return action(*args)
        except Exception as error:
            if isinstance(error, GPUToolsError | Warning) or not self.watches_only or is_worker_death(error):
                raise  # meant to end the run; a Warning is raised only where the user has asked for that
            self.failed = True
            where = f" on rank {self.trainer.global_rank}" if self.trainer.world_size > 1 else ""
            notices.warn(f"{self.name} has stopped watching{where}, after {error!r}. Training goes on.")
            return None

    def untraced(self, action: Callable[..., Any]) -> Callable[..., Any]:
        """For what runs within a step. A compiled ``training_step`` that optimizes by hand would trace into it."""
        automatic = self.trainer.lightning_module.automatic_optimization
        return action if automatic else torch.compiler.disable(partial(action))

    def say_once(self, text: str) -> None:
        if text not in self._said and self.trainer.is_global_zero:
            self._said.add(text)
            notices.inform(f"{self.name}: {text}")

    def summarise(self, text: str) -> None:
        """Say what the doctor's verdict says too."""
        if not self.is_brief:
            self.say_once(text)


class Session:
    """The members of one run, and what they share. The first member's callback passes Lightning's hooks on.

    Attributes:
        first_step: The ``global_step`` at which training began, once it has.
        samples: That this rank has trained on, without those of its `uncounted_batches`.
        batch_was_upset: The latest training batch ran out of memory at first, or its update was dropped for that.
        meter: The member that counts samples. Without one, a member that needs them counts them.
        findings: Of all members, each with its `elapsed_sec`.
        on_report, on_finding, on_failure: For the doctor. A finding may come from any thread.
    """

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.members: list[Member] = []
        self.accelerator = Accelerator(trainer.strategy.root_device)
        self.sampler = Sampler()
        self.exchange = Exchange(trainer)
        me = Peer(trainer.node_rank, os.getpid(), self.accelerator.uuid())
        self.peers = [Peer(*fields) for fields in self.exchange.all_gather(me)]
        self.node_peers = [peer for peer in self.peers if peer.node == me.node]
        self.node_gpu_uuids = [peer.gpu_uuid for peer in self.node_peers if peer.gpu_uuid]
        self.epoch_finished = self.has_trained = self.has_finished = self.batch_was_upset = False
        self.first_step: int | None = None
        self.samples = self.uncounted_batches = 0
        self.meter: Member | None = None
        self.findings: list[tuple[float, Finding]] = []
        self.on_report: Callable[[dict[str, float], int], object] = _ignore
        self.on_finding: Callable[[Finding], object] = _ignore
        self.on_failure: Callable[..., object] = _ignore
        self._began_sec = time.monotonic()
        self._clock: StepClock | None = None
        self._publisher = Publisher(trainer)
        self._unreported_batches = self._missed_a_report = self._has_reporters = False
        self._cleanup = ExitStack()
        end_cleanly_on_sigterm(self._cleanup, trainer, self.exchange)
        if self.exchange.size != trainer.world_size and trainer.is_global_zero:
            notices.warn(f"{type(trainer.strategy).__name__} hides the other ranks: GPU metrics cover rank 0 alone.")

    def clock(self, member: Member) -> StepClock:
        """The step clock. It starts, at the first asker's risk, only if some member asks for it."""
        if self._clock is None:
            clock = self._clock = StepClock(self.accelerator.timeline)
            internals.follow_phases(member.cleanup, self.trainer, partial(member.attempt, clock.signal))
        return self._clock

    def elapsed_sec(self) -> float:
        return time.monotonic() - self._began_sec

    def note_finding(self, finding: Finding) -> None:
        self.findings.append((self.elapsed_sec(), finding))
        self.on_finding(finding)

    def add_samples(self, samples: int | None) -> None:
        if samples is None:
            self.uncounted_batches += 1
        else:
            self.samples += samples

    def start_training(self) -> None:
        self.global_step = self.first_step = self.trainer.global_step  # read once a batch, for all members
        self._before_batch, self._after_batch = self._members_with("before_batch"), self._members_with("after_batch")
        self._attend = [hook for _, hook in self._members_with("attend")]
        self._has_reporters = bool(self._members_with("read") or self._members_with("conclude"))
        for member in self.members:
            member.attempt(member.start_training)

    def _members_with(self, hook: str) -> list[tuple[Member, Callable[..., None]]]:
        idle = getattr(Member, hook)
        return [(each, getattr(each, hook)) for each in self.members if getattr(type(each), hook) is not idle]

    def before_batch(self, batch: Any, batch_idx: int) -> None:
        self.epoch_finished = self.batch_was_upset = False
        for member, hook in self._before_batch:
            member.attempt(hook, batch, batch_idx)

    def after_batch(self) -> None:
        self._unreported_batches = self.has_trained = True
        self.global_step = self.trainer.global_step
        for member, hook in self._after_batch:
            member.attempt(hook)
        if internals.is_logging_step(self.trainer):
            self._report(internals.steps_logged(self.trainer))
        for attend in self._attend:
            attend(False)

    def end_epoch(self) -> None:
        self.epoch_finished = True
        if self._unreported_batches:
            self._report(internals.steps_logged(self.trainer) - 1)

    def end_training(self) -> None:
        self.has_finished = True
        self._hush_the_brief()
        self._report(internals.steps_logged(self.trainer) - 1, final=True)
        for attend in self._attend:
            attend(True)

    def take_last_look(self) -> None:
        """After an error, which may have left a member or the device in any state. Other ranks can't be asked."""
        self._hush_the_brief()
        metrics: dict[str, float] = {}
        for member in self.members if self.exchange.size == 1 else ():
            with suppress(Exception):
                metrics |= {} if member.failed else member.last_look()
        self.on_report(metrics, internals.steps_logged(self.trainer))

    def _hush_the_brief(self) -> None:
        for member in self.members:
            if member.is_brief:
                member.outcome.hush()

    def confer(self, members: Sequence[Member], *, final: bool = False) -> dict[str, float]:
        """One exchange for all these members. Every rank attends it, whether or not its members still work."""
        own = [member.attempt(member.read, final) for member in members]
        by_rank = self.exchange.all_gather(own) if any(each.decides for each in members) else self._gather(own)
        metrics: dict[str, float] = {}
        for member, readings in zip(members, zip(*by_rank or (), strict=True), strict=False):
            if None not in readings and (member.decides or self.exchange.rank == 0):
                metrics |= member.attempt(member.conclude, list(readings), final) or {}
        return metrics

    def report_apart(
        self, member: Member, read: Callable[[], Any], conclude: Callable[[list[Any]], dict[str, float]]
    ) -> None:
        """A report of one member's, outside the steps. Every rank attends it, whether or not the member still works."""
        readings = self._gather(member.attempt(read))
        if readings is not None and None not in readings:
            self._publisher.publish(member.attempt(conclude, readings) or {}, internals.steps_logged(self.trainer))

    def _gather(self, own: Any) -> list[Any] | None:
        try:
            return self.exchange.gather(own)
        except Exception as error:
            if is_worker_death(error):
                raise
            if not self._missed_a_report:
                self._missed_a_report = True
                notices.warn(f"A report of GPU metrics was dropped: {error} Training goes on.")
            return None

    def _report(self, step: int, *, final: bool = False) -> None:
        self._unreported_batches = False
        if self._has_reporters:
            metrics = self.confer(self.members, final=final)
            self._publisher.publish(metrics, max(step, 0))
            self.on_report(metrics, max(step, 0))

    def close(self) -> None:
        """Undo all that the members set up. No rank is asked anything, so this is safe after an exception."""
        with self._cleanup as stack:
            for member in self.members:
                stack.callback(member.outcome.write_home)
                stack.push(member.cleanup)
            self.members = []
            self.on_report = self.on_finding = self.on_failure = _ignore


def _ignore(*_: object) -> None:
    pass
