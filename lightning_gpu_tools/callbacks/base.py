"""What every callback has in common: its findings, and its place in the run's session."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_gpu_tools.errors import GPUToolsError
from lightning_gpu_tools.finding import Finding
from lightning_gpu_tools.trainer import internals
from lightning_gpu_tools.trainer.outcome import Outcome
from lightning_gpu_tools.trainer.session import Member, Session

if TYPE_CHECKING:

    class _StandaloneCallback: ...

else:
    try:  # its Trainer refuses a callback that doesn't derive from its own class
        from pytorch_lightning import Callback as _StandaloneCallback
    except ImportError:

        class _StandaloneCallback: ...


_MemberT = TypeVar("_MemberT", bound=Member)

_STATE_VERSION = 1  # of what callbacks keep in checkpoints

_HOOKS_OF_EVERY_STEP = (
    *("on_train_batch_start", "on_before_zero_grad", "on_before_backward", "on_after_backward"),
    *("on_before_optimizer_step", "on_train_batch_end"),
)

_sessions: dict[Trainer, Session] = {}  # of the runs in progress


class SessionCallback(Callback, _StandaloneCallback, ABC, Generic[_MemberT]):
    """A callback keeps its arguments and its outcome. For each run it sends a new `Member` into the session."""

    _stages: ClassVar[tuple[str, ...]] = ("fit",)

    def __init__(self) -> None:
        self._outcome = Outcome()
        self._member: _MemberT | None = None
        self._led_session: Session | None = None

    @property
    def findings(self) -> list[Finding]:
        """What was found since the latest fit began. Whole on global rank 0, and in the parent of ``ddp_spawn``."""
        return self._outcome.findings

    @abstractmethod
    def _new_member(self, session: Session) -> _MemberT: ...

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._leave()  # left over if another callback's on_exception raised before ours ran
        if stage not in self._stages:
            return
        if trainer not in _sessions:
            self._led_session = _sessions[trainer] = Session(trainer)
        session = _sessions[trainer]
        self._outcome.begin(
            afresh=stage == "fit", speaks=trainer.is_global_zero, writes_home=internals.has_waiting_parent(trainer)
        )
        self._outcome.listener = session.note_finding
        self._member = self._new_member(session)
        session.members.append(self._member)
        self._member.attempt(self._member.join)
        if self in trainer.callbacks:  # type: ignore[attr-defined]
            self._mute_idle_hooks(session)

    def _mute_idle_hooks(self, session: Session) -> None:
        """Lightning spends about 4 us on each hook, even an empty one, and passes over one that is ``None``."""
        idle = Callback if self._led_session else SessionCallback
        for name in _HOOKS_OF_EVERY_STEP:
            self._mute(name, idle)

    def _mute(self, name: str, owner: type) -> None:
        """Unless a subclass of ``owner`` has its own."""
        if getattr(type(self), name) is getattr(owner, name):
            vars(self).setdefault(name, None)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._led_session:
            self._led_session.start_training()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._led_session:
            self._led_session.before_batch(batch, batch_idx)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._led_session:
            self._led_session.after_batch()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._led_session:
            self._led_session.end_epoch()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._led_session:
            self._led_session.end_training()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        try:
            if self._led_session:
                self._led_session.on_failure(exception)
        finally:
            self._leave()  # teardown doesn't run after an exception

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._leave()

    def _leave(self) -> None:
        session, self._led_session, self._member = self._led_session, None, None
        self._outcome.listener = None
        _unmute_hooks(vars(self))
        if session is not None:
            del _sessions[session.trainer]
            session.close()

    def _versioned(self, **state: Any) -> dict[str, Any]:
        return {"version": _STATE_VERSION, **state}

    def _check_version(self, state: dict[str, Any]) -> None:
        if state.get("version") != _STATE_VERSION:
            raise GPUToolsError(
                f"This checkpoint holds version {state.get('version')} of {type(self).__name__}'s state, and this "
                f"release reads version {_STATE_VERSION}. Upgrade lightning-gpu-tools."
            )

    def __getstate__(self) -> dict[str, Any]:
        state = vars(self) | {"_member": None, "_led_session": None}
        _unmute_hooks(state)
        return state


def _unmute_hooks(attributes: dict[str, Any]) -> None:
    for name in _HOOKS_OF_EVERY_STEP:
        if name in attributes and attributes[name] is None:
            del attributes[name]
