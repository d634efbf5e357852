"""Keeps a trial's training from writing to the user's files, or removing them."""

import os
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

import psutil
import torch

from lightning_gpu_tools.runtime.intercept import around
from lightning_gpu_tools.tune.trial import request

if TYPE_CHECKING:
    from lightning_gpu_tools.runtime.state.file_writes import Diversion

_diversions: list["Diversion"] = []


def divert() -> None:
    """Send this process's files to the trial's folder from now on, and those of workers that it forks."""
    if _diversions:
        return
    from lightning_gpu_tools.runtime.state.file_writes import divert_paths  # the script may be importing its imports

    _divert_open_files()
    for_good = ExitStack()
    diversion = divert_paths(for_good, str(request.folder()), whole_process=True)
    _diversions.append(diversion)
    for owner, name in ((os, "remove"), (os, "unlink"), (os, "rename"), (os, "replace"), (shutil, "rmtree")):
        around(for_good, owner, name, partial(_sparing_originals, diversion))
    # These two open a path in C++. The first is within a `save` that the script may have imported by name.
    around(
        for_good,
        torch.serialization,
        "_open_zipfile_writer",
        lambda proceed, f: diversion.save(lambda _, to: proceed(to), None, f),
    )
    jit: Any = torch.jit
    jit.ScriptModule.save = jit.RecursiveScriptModule.save = _do_nothing


def remove_new_folders() -> None:
    """An empty one would pass for the latest checkpoint."""
    for each in _diversions:
        each.remove_new_folders()


def patch_safetensors(module: Any) -> None:
    """It writes from Rust, where files can't be diverted."""
    write = module.serialize_file
    module.serialize_file = lambda *args, **kwargs: None if _diversions else write(*args, **kwargs)


def patch_transformers(module: Any) -> None:
    """So does its tokenizer. Its loggers are turned off too."""
    module.Trainer.save_model = module.Trainer._save_checkpoint = _do_nothing
    module.get_reporting_integration_callbacks = lambda *_: []


def _do_nothing(*_: Any, **__: Any) -> None:
    pass


def _sparing_originals(
    diversion: "Diversion", proceed: Callable[..., Any], path: Any, *args: Any, **kwargs: Any
) -> Any:
    if "dir_fd" in kwargs or not diversion.is_original(path):  # the first is within a folder that may go
        return proceed(path, *args, **kwargs)
    return None


def _divert_open_files() -> None:
    with open(os.devnull, "wb") as nowhere:
        for each in psutil.Process().open_files():
            if getattr(each, "mode", "") in ("w", "a") and not each.path.startswith(str(request.folder().resolve())):
                os.dup2(nowhere.fileno(), each.fd)
