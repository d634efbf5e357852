"""Tells a listener of each optimizer step and of each fetch from a DataLoader, in the thread that trains."""

import functools
import gc
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Protocol

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import DataLoader, get_worker_info
from torch.utils.data.dataloader import _BaseDataLoaderIter

from lightning_gpu_tools.runtime.draws import Draw, SamplerRecord, can_record, full_batch

_TRAINERS = ("lightning.pytorch.trainer.call", "pytorch_lightning.trainer.call")
_FETCHES_ONE_AHEAD = "accelerate.data_loader"


class LoaderPass:
    """One pass over a loader. It keeps neither that nor its iterator, whose workers end when they are freed."""

    def __init__(self, loader: DataLoader[Any], fetches_ahead: bool) -> None:
        self.loader = weakref.ref(loader)
        # A script may make its loader anew for each epoch.
        self.kind = (id(loader.dataset), type(loader.sampler), loader.batch_size)
        self.fetches_ahead = fetches_ahead
        self.fetched = 0
        self.has_ended = False
        self.record: SamplerRecord | None = None
        self.iterator: Callable[[], Any] = lambda: None
        self._full_batch = full_batch(loader)

    def is_alive(self) -> bool:
        return self.iterator() is not None

    def draw(self, position: int) -> Draw:
        return self._full_batch if self.record is None else self.record.draw(position)


class Listener(Protocol):
    def saw_trainer(self) -> None: ...
    def before_fetch(self, loader_pass: LoaderPass) -> None: ...
    def after_fetch(self, loader_pass: LoaderPass, batch: Any) -> None: ...
    def end_pass(self, loader_pass: LoaderPass) -> None: ...
    def before_step(self, optimizer: Optimizer, has_closure: bool) -> None: ...
    def after_step(self, optimizer: Optimizer) -> None: ...


class Hooks:
    """In place until ``cleanup`` is closed. Each call of the listener goes through ``attempt``."""

    def __init__(self, cleanup: ExitStack, listener: Listener, attempt: Callable[..., Any], thread: int | None) -> None:
        self.is_paused = False
        self._listener = listener
        self._attempt = attempt
        self._thread = thread
        self._is_fetching = False  # a dataset may have loaders or optimizers of its own
        self._is_in_trainer: weakref.WeakKeyDictionary[Optimizer, bool] = weakref.WeakKeyDictionary()
        self._stepping: int | None = None  # the id of the outermost, where one optimizer wraps another
        self._iterators: weakref.WeakSet[Any] = weakref.WeakSet()
        for register, hook in (
            (register_optimizer_step_pre_hook, self._before_step),
            (register_optimizer_step_post_hook, self._after_step),
        ):
            cleanup.enter_context(register(torch.compiler.disable(functools.partial(attempt, hook))))
        self._patch_loaders(cleanup)

    def follow_running_passes(self) -> list[LoaderPass]:
        """Take in those that began before the hooks were there."""
        objects = [each for each in gc.get_objects() if issubclass(type(each), DataLoader | _BaseDataLoaderIter)]
        loaders = {id(each.dataset): each for each in objects if "dataset" in vars(each)}
        passes = []
        for iterator in (each for each in objects if vars(each).get("_num_yielded")):
            loader = loaders.get(id(iterator._dataset))
            if loader is not None and not vars(iterator).get("_shutdown"):
                passes.append(LoaderPass(loader, fetches_ahead=False))
                passes[-1].fetched = iterator._num_yielded
                self._follow(loader, iterator, passes[-1])
        return passes

    def _is_listening(self) -> bool:
        return threading.get_ident() == self._thread and not (self.is_paused or self._is_fetching)

    def _called_by_trainer(self) -> bool:
        callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe()))
        if not any(each in _TRAINERS for each in callers):
            return False
        self._listener.saw_trainer()
        return True

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        is_in_backward = torch._C._current_graph_task_id() != -1
        if not self._is_listening() or is_in_backward or self._stepping not in (None, id(optimizer)):
            return
        if optimizer not in self._is_in_trainer:
            self._is_in_trainer[optimizer] = self._called_by_trainer() or get_worker_info() is not None
        if not self._is_in_trainer[optimizer] and self._stepping is None:
            self._stepping = id(optimizer)
            self._listener.before_step(optimizer, any(map(callable, (*args[1:], *kwargs.values()))))

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self._stepping == id(optimizer):
            self._stepping = None
            self._listener.after_step(optimizer)

    def _patch_loaders(self, cleanup: ExitStack) -> None:
        kind: Any = DataLoader
        start_pass = kind.__iter__

        @functools.wraps(start_pass)
        def start_watched_pass(loader: DataLoader[Any]) -> Any:
            fetches_ahead = sys._getframe(1).f_globals.get("__name__") == _FETCHES_ONE_AHEAD
            loader_pass = self._attempt(self._begin_pass, loader, fetches_ahead)
            iterator = start_pass(loader)
            if loader_pass is not None:
                self._attempt(self._follow, loader, iterator, loader_pass)
            return iterator

        def remove() -> None:
            self.is_paused = True  # other code may have wrapped it in turn
            if kind.__iter__ is start_watched_pass:
                kind.__iter__ = start_pass
            for each in list(self._iterators):
                vars(each).pop("_next_data", None)

        kind.__iter__ = start_watched_pass
        cleanup.callback(remove)

    def _begin_pass(self, loader: DataLoader[Any], fetches_ahead: bool) -> LoaderPass | None:
        if not self._is_listening() or get_worker_info() is not None or self._called_by_trainer():
            return None
        loader_pass = LoaderPass(loader, fetches_ahead)
        self._listener.before_fetch(loader_pass)  # the start of its workers is a wait too
        return loader_pass

    def _follow(self, loader: DataLoader[Any], iterator: Any, loader_pass: LoaderPass) -> None:
        if can_record(loader, iterator):
            loader_pass.record = SamplerRecord(loader, iterator)
        self._iterators.add(iterator)
        loader_pass.iterator = weakref.ref(iterator)
        # The script may keep only the iterator. A loader with persistent workers would be in a cycle with that.
        kept = None if loader.persistent_workers else loader
        vars(iterator)["_next_data"] = functools.partial(self._fetch, loader_pass, kept)

    def _fetch(self, loader_pass: LoaderPass, kept_loader: object) -> Any:
        iterator = loader_pass.iterator()
        if not self._is_listening() or loader_pass.has_ended:
            return type(iterator)._next_data(iterator)
        listener = self._listener
        self._stepping = None  # in case a step has raised
        self._attempt(listener.before_fetch, loader_pass)
        self._is_fetching = True
        try:
            batch = type(iterator)._next_data(iterator)
        except StopIteration:
            loader_pass.has_ended = True
            self._attempt(listener.end_pass, loader_pass)
            raise
        finally:
            self._is_fetching = False
        loader_pass.fetched += 1
        self._attempt(listener.after_fetch, loader_pass, batch)
        return batch
