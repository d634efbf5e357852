"""Keeps a trial's training from writing to the user's files."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from lightning_gpu_tools.tune.trial import request

_tidying: list[Callable[[], None]] = []


def divert() -> None:
    """Send this thread's files to the trial's folder from now on, and those of workers that it forks."""
    from lightning_gpu_tools.runtime.state.file_writes import divert_paths  # the script may be importing its imports

    _tidying.append(divert_paths(ExitStack(), str(request.folder()), opens_databases=True).remove_new_folders)


def remove_new_folders() -> None:
    """An empty one would pass for the latest checkpoint."""
    for each in _tidying:
        each()


def patch_safetensors(module: Any) -> None:
    """It writes from Rust, where files can't be diverted."""
    write = module.serialize_file
    module.serialize_file = lambda *args, **kwargs: None if _tidying else write(*args, **kwargs)


def patch_transformers(module: Any) -> None:
    """So does its tokenizer. Its loggers are turned off too."""
    module.Trainer.save_model = module.Trainer._save_checkpoint = lambda *_, **__: None
    module.get_reporting_integration_callbacks = lambda *_: []
