"""Keeps a step that is only being tried from writing to the user's files."""

import builtins
import gc
import io
import os
import pathlib
import shutil
import sqlite3
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch

from lightning_gpu_tools.runtime.intercept import around
from lightning_gpu_tools.runtime.state import open_outputs
from lightning_gpu_tools.runtime.state.attributes import Attributes
from lightning_gpu_tools.runtime.state.open_outputs import FileWriteError

# Libraries keep compiled code and downloads in these, which the run needs as much as the trial.
_CACHE_FOLDERS = ("__pycache__", ".cache", ".triton", ".nv", ".cupy", "torchinductor_", "site-packages")
_CACHE_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
# For each audit event, how many of its first arguments are paths that change.
_CHANGED_PATHS = {"os.remove": 1, "os.rename": 2, "os.truncate": 1, "shutil.rmtree": 1, "sqlite3.connect": 1}


class _Current(threading.local):
    diversion: "Diversion | None" = None  # of each thread, so that a logger's goes on writing


_threads = _Current()


@contextmanager
def diverted(attributes: Attributes, model: Any, step_name: str) -> Iterator[None]:
    """Send what this thread writes to files that are thrown away. A write that can't be diverted raises."""
    with ExitStack() as stack:
        open_outputs.shield(stack, attributes, getattr(type(model), step_name))
        diversion = divert_paths(stack, stack.enter_context(tempfile.TemporaryDirectory()))
        try:
            yield
        except (ValueError, sqlite3.OperationalError) as error:
            if "readonly database" in str(error):
                raise FileWriteError("a database") from error
            if "destination is read-only" in str(error):
                raise FileWriteError("a large or mapped array") from error
            raise
        diversion.refuse_files_kept_open(model)


def divert_paths(stack: ExitStack, folder: str, *, whole_process: bool = False) -> "Diversion":
    """Send the files that this thread opens for writing to ``folder``, until ``stack`` is closed.

    ``whole_process`` is for one that will be thrown away. Its loaders may then open databases, to read them.
    """
    _install_audit_hook()
    diversion = Diversion(folder, opens_databases=whole_process)
    stack.callback(diversion.remove_new_folders)
    around(stack, builtins, "open", diversion.open)
    around(stack, io, "open", diversion.open)
    around(stack, torch, "save", diversion.save)
    for name in ("replace", "rename"):
        around(stack, os, name, diversion.rename)
    for name in ("stat", "remove", "unlink", "chmod", "utime"):
        around(stack, os, name, diversion.on_copy)
    accessor = getattr(pathlib, "_normal_accessor", None)  # Python 3.10's own references to those functions
    if accessor is not None:
        around(stack, accessor, "open", diversion.open)
        for name in ("replace", "rename"):
            around(stack, accessor, name, diversion.rename)
        for name in ("stat", "unlink"):
            around(stack, accessor, name, diversion.on_copy)
    owner: Any = _Current if whole_process else _threads
    stack.callback(setattr, owner, "diversion", None)
    owner.diversion = diversion
    return diversion


class Diversion:
    def __init__(self, folder: str, opens_databases: bool) -> None:
        self._opens_databases = opens_databases
        self._folder = os.path.realpath(folder)
        self._temporary = [self._folder]  # with what the step has had tempfile make
        self._temporary += [os.path.realpath(os.environ[each]) for each in _CACHE_VARIABLES if os.environ.get(each)]
        self._copies: dict[str, str] = {}  # by the real path
        self._opened: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._new_folders: list[str] = []

    def open(self, proceed: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        real = self._users_path(file)
        writes = bool(set(mode) & set("wax+"))
        if real is None or kwargs.get("opener") or not (writes or real in self._copies):
            return proceed(file, mode, *args, **kwargs)
        is_also_read = real not in self._copies and "+" in mode and "w" not in mode and os.path.exists(real)
        if is_also_read:
            with proceed(real, "rb") as source, proceed(self._copy_of(real), "wb") as copy:
                shutil.copyfileobj(source, copy)
        opened = proceed(self._copy_of(real), mode.replace("x", "w"), *args, **kwargs)
        if writes:
            self._opened[opened] = real
        return opened

    def save(self, proceed: Callable[..., Any], obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        """``torch.save`` opens a path in C++."""
        real = self._users_path(f)
        return proceed(obj, self._copy_of(real) if real else f, *args, **kwargs)

    def rename(self, proceed: Callable[..., Any], src: Any, dst: Any, **kwargs: Any) -> Any:
        """A step may write a draft, and then put it in the file's place."""
        target = self._users_path(dst)
        if target:
            source = self._users_path(src)
            if source is None or source in self._copies:
                return proceed(self._copies[source] if source else src, self._copy_of(target))
        return proceed(src, dst, **kwargs)

    def on_copy(self, proceed: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> Any:
        real = self._users_path(path) if self._copies else None
        return proceed(self._copies.get(real, path) if real else path, *args, **kwargs)

    def audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event in ("tempfile.mkstemp", "tempfile.mkdtemp"):
            self._temporary.append(os.path.realpath(os.fsdecode(args[0])))
        elif event == "os.mkdir":
            real = self._users_path(args[0])
            if real and not os.path.exists(real):
                self._new_folders.append(real)
        elif not (event == "sqlite3.connect" and self._opens_databases):
            for real in map(self._users_path, _changed_paths(event, args)):
                if real and (event == "shutil.rmtree" or not os.path.isdir(real)):
                    raise FileWriteError(real)

    def refuse_files_kept_open(self, model: Any) -> None:
        """One that the module holds is put back. In a global, it would send the run's own writes to the copy."""
        if all(each.closed for each in self._opened):
            return
        gc.collect()
        held = set(map(id, Attributes([model]).files))
        for file, path in self._opened.items():
            if not file.closed and id(file) not in held:
                raise FileWriteError(f"{path}, and keeps it open outside the module")

    def remove_new_folders(self) -> None:
        for each in reversed(self._new_folders):
            with suppress(OSError):  # it is not empty
                os.rmdir(each)

    def _users_path(self, path: Any) -> str | None:
        """Return ``None`` for what may be written: a device, a cache, a temporary file, or another thread's."""
        if getattr(_threads, "diversion", None) is not self or not isinstance(path, str | bytes | os.PathLike):
            return None
        name = os.fsdecode(path)
        if name in ("", ":memory:") or name.startswith(("/dev/", "/proc/")):
            return None
        real = os.path.realpath(name)
        is_cache = any(part.startswith(_CACHE_FOLDERS) for part in Path(real).parts)
        return None if is_cache or real.startswith(tuple(self._temporary)) else real

    def is_original(self, path: Any) -> bool:
        """Return whether it is the user's, and has not been diverted."""
        real = self._users_path(path)
        return real is not None and real not in self._copies

    def _copy_of(self, real: str) -> str:
        name = f"{len(self._copies)}-{os.path.basename(real)}"
        return self._copies.setdefault(real, os.path.join(self._folder, name))


def _changed_paths(event: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
    if event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR):
        return args[:1]
    if event == "os.remove" and args[1] not in (None, -1):  # within a folder that rmtree has opened
        return ()
    return args[: _CHANGED_PATHS.get(event, 0)]


@cache
def _install_audit_hook() -> None:
    """Python can't remove one, so it does nothing outside `diverted`."""

    def hook(event: str, args: tuple[Any, ...], threads: Any = _threads) -> None:
        diversion = getattr(threads, "diversion", None)
        if diversion is not None:
            diversion.audit(event, args)

    sys.addaudithook(hook)
