"""One run of a loop of the script's own: its engines, and their subscriptions."""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

import torch

from lightning_gpu_tools.core.fit_plan import FitPlan
from lightning_gpu_tools.devices.accelerator import Accelerator
from lightning_gpu_tools.integrations.torch_loop import discovery
from lightning_gpu_tools.integrations.torch_loop.discovery import Found
from lightning_gpu_tools.integrations.torch_loop.hooks import LoaderPass
from lightning_gpu_tools.runtime.draws import DatasetIndices, Draw
from lightning_gpu_tools.runtime.engine import Engine, EngineContext
from lightning_gpu_tools.runtime.error_boundary import ErrorBoundary
from lightning_gpu_tools.runtime.finding_store import FindingStore
from lightning_gpu_tools.runtime.intercept import Action
from lightning_gpu_tools.runtime.publisher import Publisher
from lightning_gpu_tools.runtime.rank_discovery import RankDiscovery
from lightning_gpu_tools.runtime.reporter import Reporter
from lightning_gpu_tools.runtime.run_context import RunContext
from lightning_gpu_tools.runtime.step_events import PhaseListener
from lightning_gpu_tools.runtime.worker_signal import ignoring_worker_deaths

_KIND = "torch-loop"
_WAIT_FOR_RANKS_SEC = 5.0  # they have just exchanged their first gradients
_EVENTS = (
    "start_training",
    "before_batch",
    "before_optimizer_step",
    "after_skipped_step",
    "after_batch",
    "start_evaluation",
    "before_evaluation_batch",
    "after_evaluation_batch",
    "end_evaluation",
    "end_fit",
)


class Fetched(NamedTuple):
    loader_pass: LoaderPass
    position: int
    batch: Any = None


class Batches(list[Any]):
    """Those that were fetched one after the other, and are trained on together."""


class EngineRequest(NamedTuple):
    name: str
    store: FindingStore
    create: Callable[[EngineContext, "LoopRun"], Engine]
    is_under_doctor: bool = False
    absorbs_errors: bool = True


class LoopRun:
    """Implements `Draws` too. The follower keeps these attributes up to date, for the engines to ask.

    Attributes:
        passes: The latest over each training loader. There is none in a loop without a DataLoader.
        running: What the batch in progress is made of.
        is_busy: The loop is in a fetch or a batch. Otherwise the script may have finished training.
    """

    def __init__(
        self, found: Found, passes: list[LoaderPass], loggers: Sequence[Any], *, waits_for_ranks: bool
    ) -> None:
        self.found = found
        self.passes = passes
        self.sees_batches = bool(passes)
        self.running: Sequence[Fetched] = ()
        self.is_busy = False
        self.batches = self.epoch = self.batches_in_epoch = 0
        self.optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.listeners: defaultdict[str, list[Callable[..., Any]]] = defaultdict(list)
        job = discovery.job()
        accelerator = Accelerator(found.device)
        self._ranks = RankDiscovery(job, accelerator.uuid())
        if self._ranks.has_other_ranks and waits_for_ranks:
            self._ranks.register([_KIND])
            self._ranks.wait_for_all(_WAIT_FOR_RANKS_SEC)
            self._ranks.read()
            self._ranks.warn_if_alone("The watcher", _KIND)
        publisher = Publisher(lambda: loggers if job.rank == 0 else ())
        reporter = Reporter(self._ranks.everyone, publisher, lambda: self.context.global_step)
        self.context: RunContext = RunContext(found.model, accelerator, reporter, job)
        self.context.has_trainer = False
        self.context.draws = self
        self.context.global_step = found.first_step

    def add(self, request: EngineRequest) -> None:
        job = self.context.job
        where = f" on rank {job.rank}" if job.world_size > 1 else ""
        boundary = ErrorBoundary(request.name, acts=not request.absorbs_errors, where=where)
        boundary.run(self._create_engine, request, boundary)

    def emit(self, event: str, *args: Any) -> None:
        for listener in self.listeners[event]:
            listener(*args)

    def is_in_batch(self) -> bool:
        """A loop that has left with ``break`` after a fetch has dropped its iterator."""
        return self.is_busy and any(each.is_alive() for each in self.passes)

    def training_loaders(self) -> list[Any]:
        return [loader for loader in (each.loader() for each in self.passes) if loader is not None]

    def plan(self) -> FitPlan:
        steps = self.context.global_step - self.found.first_step
        loaders = self.training_loaders()
        batches_per_epoch = math.inf
        if len(loaders) == 1:
            with suppress(TypeError, NotImplementedError):  # it has no length
                batches_per_epoch = math.ceil(len(loaders[0]) / max(len(self.running), 1))
        return FitPlan(
            self.epoch,
            self.batches_in_epoch,
            self.batches,
            self.context.global_step,
            self.context.epoch_finished,
            batches_per_epoch,
            accumulation=max(1, round(self.batches / steps)) if steps else 1,
            max_steps=self.found.total_steps or math.inf,
        )

    def loaders(self) -> Any:
        loaders = [each.loader_pass.loader() for each in self.running]
        return loaders if len(loaders) > 1 else next(iter(loaders), None)

    def of(self, loader: Any) -> Draw:
        """Of several batches from one loader, the first is the largest."""
        return next(
            each.loader_pass.draw(each.position) for each in self.running if each.loader_pass.loader() is loader
        )

    def training_indices(self, batch_idx: int) -> DatasetIndices | None:
        record = self.passes[0].record if len(self.passes) == len(self.running) == 1 else None
        return record.indices(batch_idx) if record else None

    def finish(self) -> None:
        try:
            self.context.end_training(self.context.global_step - 1)
            self.emit("end_fit")
        finally:
            self.close()

    def fail(self, error: BaseException) -> None:
        try:
            with suppress(Exception), ignoring_worker_deaths():
                self._ranks.everyone.leave()
                self.context.fail(error, False)
        finally:
            self.close()

    def close(self) -> None:
        try:
            self.context.close()
        finally:
            self.listeners.clear()
            self.context.accelerator.release()
            vars(self).pop("context")  # with this cycle, the model would not be freed at once

    def _create_engine(self, request: EngineRequest, boundary: ErrorBoundary) -> None:
        request.store.begin(clears=True, announces=self.context.job.rank == 0, has_parent=False)
        cleanup = ExitStack()
        events = _Subscriptions(self, boundary, cleanup)
        exchange = self._ranks.everyone.channel(request.name)
        context = EngineContext(
            request.name,
            request.name,
            self.context,
            request.store,
            exchange,
            boundary,
            cleanup,
            events,
            request.is_under_doctor,
        )
        engine = request.create(context, self)
        for event in _EVENTS:
            if getattr(type(engine), event, None) is not getattr(Engine, event, None):
                self.listeners[event].append(partial(boundary.run, getattr(engine, event)))
        self.context.add(engine)


class _Subscriptions:
    """Implements `StepEvents`. Such a loop shows no loss, and its end is known only afterwards."""

    def __init__(self, run: LoopRun, boundary: ErrorBoundary, cleanup: ExitStack) -> None:
        self._listeners = run.listeners
        self._found = run.found
        self._boundary = boundary
        self._cleanup = cleanup

    def on_phase(self, signal: PhaseListener) -> None:
        self._listen("phase", signal)

    def around_step_parts(self, begin: PhaseListener, end: PhaseListener) -> None:
        self._listen("begin", begin)
        self._listen("end", end)

    def after_optimizer_step(self, action: Action) -> None:
        self._listen("stepped", action)

    def before_backward(self, action: Callable[[Any], object]) -> None:
        self._listen("loss", action)

    def before_training_ends(self, action: Action) -> None:
        pass

    def around_rank_waits(self, wait: Action, resume: Action, is_timed: Callable[[], bool]) -> None:
        """DDP waits in a callback at the end of the backward pass. Any weight's hook can queue one before that."""
        ddp = next((each for each in self._found.wrappers if discovery.is_a(each, "DistributedDataParallel")), None)
        weights = [each for each in self._found.model.parameters() if each.requires_grad]
        hooks = self._cleanup.enter_context(ExitStack())

        def queue_wait(_: object) -> None:
            if ddp is None or ddp.require_backward_grad_sync:
                torch.autograd.Variable._execution_engine.queue_callback(partial(self._boundary.run, wait))

        def hook_weight(*_: Any) -> None:
            if is_timed() and weights and weights[0].requires_grad:
                hooks.enter_context(weights[0].register_post_accumulate_grad_hook(queue_wait))

        self._listen("before_batch", hook_weight)
        self._listen("after_batch", hooks.close)

    def _listen(self, event: str, listener: Callable[..., object]) -> None:
        self._listeners[event].append(partial(self._boundary.run, listener))
