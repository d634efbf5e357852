"""One run of one Trainer: it makes the callbacks' engines, and turns Lightning's hooks into their events."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

from lightning_gpu_tools.core import notices
from lightning_gpu_tools.core.errors import GPUToolsError
from lightning_gpu_tools.devices.accelerator import Accelerator
from lightning_gpu_tools.integrations.lightning import data_parallel, internals, run_end
from lightning_gpu_tools.integrations.lightning.chained_profiler import Actions
from lightning_gpu_tools.integrations.lightning.namespace import Trainer
from lightning_gpu_tools.integrations.lightning.rank_discovery import job_of, ranks_of
from lightning_gpu_tools.integrations.lightning.sigterm import end_cleanly_on_sigterm
from lightning_gpu_tools.integrations.lightning.trainer_draws import TrainerDraws
from lightning_gpu_tools.integrations.lightning.trainer_events import TrainerEvents
from lightning_gpu_tools.runtime.engine import Engine, EngineContext
from lightning_gpu_tools.runtime.error_boundary import ErrorBoundary
from lightning_gpu_tools.runtime.exchange import UnevenBatchesError
from lightning_gpu_tools.runtime.finding_store import FindingStore
from lightning_gpu_tools.runtime.intercept import around, intercept
from lightning_gpu_tools.runtime.publisher import Publisher
from lightning_gpu_tools.runtime.reporter import Reporter
from lightning_gpu_tools.runtime.run_context import RunContext
from lightning_gpu_tools.runtime.worker_signal import ignoring_worker_deaths

# The methods of `Engine` that its callback's hooks call.
_EVENTS_WITHIN_A_STEP = ("before_backward", "before_optimizer_step")
_EVENTS = (
    "load_checkpoint",
    "save_checkpoint",
    "start_training",
    "before_batch",
    *_EVENTS_WITHIN_A_STEP,
    "after_batch",
    "start_evaluation",
    "before_evaluation_batch",
    "after_evaluation_batch",
    "end_evaluation",
    "end_fit",
)
# The events that an engine can require. Each has its hook, and the owner that gets that hook after the callbacks.
_REQUIRABLE = {
    "start_training": ("on_train_start", "[Strategy]"),
    "before_batch": ("on_train_batch_start", "[Strategy]"),
    "before_optimizer_step": ("on_before_optimizer_step", "[LightningModule]"),
    "after_batch": ("on_train_batch_end", "[LightningModule]"),
}

active_runs: dict[int, "TrainerRun"] = {}  # by the id of their Trainer


class EngineRequest(NamedTuple):
    """A callback's request for one engine.

    Attributes:
        kind: Identifies the same engine on other ranks.
        acts: It may change or end the run, so every rank must have it.
        absorbs_errors: Its own failure costs one warning, and not the run.
    """

    name: str
    kind: str
    store: FindingStore
    create: Callable[[EngineContext, Trainer], Engine]
    acts: bool
    absorbs_errors: bool
    is_under_doctor: bool = False


class TrainerRun:
    """Each callback passes its own hooks on to its own engines. Shared work is done by whichever comes first.

    Attributes:
        handlers: What each hook of a callback has to call, by the callback's id and the name of the event.
    """

    def __init__(self, trainer: Trainer, name: str) -> None:
        self._trainer = trainer
        self._where = f" on rank {trainer.global_rank}" if trainer.world_size > 1 else ""
        self._boundary = ErrorBoundary(name, where=self._where)  # for the work that engines share
        accelerator = Accelerator(trainer.strategy.root_device)
        self._ranks = ranks_of(trainer, accelerator.uuid())
        job = job_of(trainer)
        stage = trainer.state.fn.value if trainer.state.fn else "fit"
        self.context = RunContext(trainer.lightning_module, accelerator, self._new_reporter(), job, stage)
        self.handlers: defaultdict[tuple[int, str], list[Callable[..., object]]] = defaultdict(list)
        self._requests: dict[int, list[EngineRequest]] = {}  # by the id of their callback
        self._waiting: list[Any] = []  # callbacks whose engines are not made yet
        self._last_callback: object = None
        self._batch_is_ending = False
        self._stops_jointly = False
        self._is_closed = False
        self._cleanup = cleanup = ExitStack()
        with ExitStack() as unless_set_up:
            unless_set_up.callback(cleanup.close)
            cleanup.callback(accelerator.release)
            self._actions = Actions(cleanup, trainer)
            self.context.draws = draws = TrainerDraws(trainer)
            note_fetch = partial(self._boundary.run, draws.before_training_fetch)
            self._actions.listen("before", "[*].train_dataloader_next", note_fetch)
            run_end.on_any_end(cleanup, trainer, self._actions, self.finish, self.fail)
            self._until_set_up = cleanup.enter_context(ExitStack())
            if self._ranks.has_other_ranks:
                around(self._until_set_up, trainer.strategy, "barrier", self._barrier)
            unless_set_up.pop_all()
        active_runs[id(trainer)] = self

    def has(self, callback: object) -> bool:
        return id(callback) in self._requests

    def add(self, callback: object, requests: list[EngineRequest]) -> None:
        """With several ranks, its engines are made at the end of ``setup``, when it is known which ranks have them."""
        kinds = [each.kind for earlier in self._requests.values() for each in earlier]
        numbered = [each._replace(kind=_numbered(each.kind, kinds)) for each in requests]
        self._requests[id(callback)] = numbered
        self._boundary.acts |= not all(each.absorbs_errors for each in requests)
        self._waiting.append(callback)
        if self._ranks.has_other_ranks:
            self._ranks.register(kinds + [each.kind for each in numbered])
        else:
            self._create_engines()

    def finish(self) -> None:
        """The run has ended without an error."""
        if self._is_closed:
            return
        try:
            everyone = self._ranks.everyone
            if self.context.stage != "fit" and everyone.rank != 0 and everyone.can_see([0]):
                everyone.leave()  # rank 0 would wait long for a report that this one has not sent
            self._boundary.run(partial(self.context.reporter.reports.finish, ranks_keep_step=False))
            for engine in self.context.engines:
                engine.attempt(engine.end_fit)  # in case its callback has missed the hook
        finally:
            self._close()

    def end_for_nested_run(self) -> None:
        """A hook of this run has started another run of the same Trainer."""
        if self.context.stage == "fit" and not self.context.has_finished:
            self._close()
            cause = "a hook has begun another run of the same Trainer within its fit"
            if self._boundary.acts:
                raise GPUToolsError(f"The guards can't go on, since {cause}. Use a second Trainer there.")
            notices.warn(f"{self._boundary.name} stops here, since {cause}.")
        self.finish()

    def fail(self, error: BaseException, in_child: bool) -> None:
        """This error ends the run. Nothing here waits for another rank, or takes the place of the error."""
        if self._is_closed:
            return
        for boundary in (self._boundary, *(engine.boundary for engine in self.context.engines)):
            boundary.acts = False
        try:
            with suppress(Exception), ignoring_worker_deaths():
                self._ranks.everyone.leave()
                if isinstance(error, UnevenBatchesError):  # the other ranks are in a collective
                    data_parallel.end_job_with(error, self._trainer)
                self._create_engines(watchers_only=True)
                self.context.fail(error, in_child)
        finally:
            with suppress(Exception):
                self._close(tells_parent=False)  # that would overwrite the last finding of another rank

    def _close(self, *, tells_parent: bool = True) -> None:
        self._is_closed = True
        del active_runs[id(self._trainer)]
        try:
            self.context.close(tells_parent=tells_parent)
        finally:
            self.handlers.clear()
            self._boundary.run_even_if_failed(self._cleanup.close)

    def _new_reporter(self) -> Reporter:
        trainer = self._trainer
        publisher = Publisher(lambda: trainer.loggers if trainer.is_global_zero else [])
        current_step = partial(internals.steps_logged, trainer)
        return Reporter(self._ranks.everyone, publisher, current_step, partial(internals.own_logged_step, trainer))

    def _barrier(self, proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = proceed(*args, **kwargs)
        if "post_setup" in args:
            self._until_set_up.close()
            self._boundary.run(self._discover_ranks)
        return result

    def _discover_ranks(self) -> None:
        self._ranks.read()
        self.context.reporter = self._new_reporter()
        self._create_engines()

    def _create_engines(self, *, watchers_only: bool = False) -> None:
        while self._waiting:
            callback = self._waiting.pop(0)
            self._route_shared_work(callback)
            requests = [each for each in self._requests[id(callback)] if not (watchers_only and each.acts)]
            if requests and not watchers_only:  # the first is its own, and the others are a doctor's watchers'
                self._check_ranks(requests[0])
            for request in requests:
                boundary = ErrorBoundary(request.name, acts=not request.absorbs_errors, where=self._where)
                self._boundary.dependents.append(boundary)
                boundary.run(self._create_engine, callback, request, boundary)
            self._last_callback = callback

    def _check_ranks(self, request: EngineRequest) -> None:
        if request.acts and self._ranks.ranks_without(request.kind):
            self._boundary.acts = True
            raise self._ranks.refusal(request.name, request.kind)
        self._ranks.warn_if_alone(request.name, request.kind, type(self._trainer.strategy).__name__)

    def _create_engine(self, callback: Any, request: EngineRequest, boundary: ErrorBoundary) -> None:
        trainer = self._trainer
        exchange = self._ranks.exchange_for(request.kind)
        if request.acts and not self._stops_jointly:
            self._stops_jointly = True
            end_cleanly_on_sigterm(self._cleanup, trainer, self._ranks.everyone)
            if exchange.size > 1:
                intercept(self._cleanup, trainer.fit_loop.epoch_loop, "advance", before=exchange.begin_batch)
        request.store.begin(
            clears=self.context.stage == "fit",
            announces=trainer.is_global_zero,
            has_parent=internals.has_waiting_parent(trainer),
        )
        cleanup = self._cleanup.enter_context(ExitStack())  # closed here if the engine can't be made
        events = TrainerEvents(trainer, self._actions, boundary, cleanup)
        context = EngineContext(
            request.name,
            request.kind,
            self.context,
            request.store,
            exchange,
            boundary,
            cleanup,
            events,
            request.is_under_doctor,
        )
        engine = request.create(context, trainer)
        self._route(callback, engine, events)
        self.context.add(engine)

    def _on(self, callback: object, event: str, action: Callable[..., object]) -> None:
        self.handlers[id(callback), event].append(partial(self._boundary.run, action))

    def _route_shared_work(self, callback: object) -> None:
        self._on(callback, "start_training", self._start_training)
        self._on(callback, "before_batch", self._start_batch)
        self._on(callback, "start_evaluation", self._start_loop)
        self._on(callback, "after_batch", self._note_batch)
        self._on(callback, "end_epoch", lambda: self.context.end_epoch(internals.steps_logged(self._trainer) - 1))
        self._on(callback, "end_training", lambda: self.context.end_training(internals.steps_logged(self._trainer) - 1))

    def _route(self, callback: Any, engine: Engine, events: TrainerEvents) -> None:
        for event in filter(engine.handles, _EVENTS):
            run = engine.boundary.run_even_if_failed if event == "end_evaluation" else engine.attempt
            handler: Callable[..., object] = partial(run, getattr(engine, event))
            if event in _EVENTS_WITHIN_A_STEP:
                handler = events.untraced(handler)
            self.handlers[id(callback), event].append(handler)
        for event in engine.required_hooks:
            if internals.overrides(callback, _REQUIRABLE[event][0]):
                self._require(callback, event, events)

    def _require(self, callback: object, event: str, events: TrainerEvents) -> None:
        """Have the engine fail unless its callback's subclass passes this event on."""
        hook, later_owner = _REQUIRABLE[event]
        calls: set[str] = set()

        def check() -> None:
            if not calls and internals.shows_callbacks(self._trainer):
                raise GPUToolsError(f"{type(callback).__name__}.{hook} must call super().{hook}.")

        self.handlers[id(callback), event].append(lambda *_: calls.add(event))
        events.listen("before", f"{later_owner}*.{hook}", check)

    def _start_loop(self) -> None:
        self._actions.stay_chained()
        self.context.ranks_sharing_a_batch = internals.ranks_sharing_a_batch(self._trainer)

    def _start_training(self) -> None:
        self._start_loop()
        if self.context.first_step is not None:
            return
        self.context.start_training(self._trainer.global_step)
        # A report needs every engine's batch. If a subclass keeps the last hook to itself, the module's will do.
        self._on(self._last_callback, "after_batch", self._end_batch)
        if internals.overrides(self._last_callback, "on_train_batch_end"):
            end_batch = partial(self._boundary.run, self._end_batch)
            self._actions.listen("before", "[LightningModule]*.on_train_batch_end", end_batch)
        if not internals.has_compiled_functions():
            self._actions.skip_default_profiler()

    def _start_batch(self, *_: Any) -> None:
        self._actions.stay_chained()
        self.context.start_batch()

    def _note_batch(self) -> None:
        if not self._batch_is_ending and self.context.first_step is not None:
            self._batch_is_ending = True
            self.context.global_step = self._trainer.global_step  # slow to read, so it is read once for all engines

    def _end_batch(self) -> None:
        if self._batch_is_ending:
            self._batch_is_ending = False
            logs = internals.is_logging_step(self._trainer)
            self.context.end_batch(internals.steps_logged(self._trainer) if logs else None)


def _numbered(kind: str, earlier: list[str]) -> str:
    return f"{kind}.{sum(each.rpartition('.')[0] == kind for each in earlier)}"
