"""Prepares torch for a trial, as soon as the script has imported it."""

import functools
import inspect
import multiprocessing
import os
import random
import signal
import threading
import time
from contextlib import suppress
from typing import Any

import numpy as np
import psutil
import torch

from lightning_gpu_tools.devices.processes import has_ended
from lightning_gpu_tools.tune.settings import FUSABLE
from lightning_gpu_tools.tune.trial import files, loaders, request, sites

_SEED = 0
_WATCH_INTERVAL_SEC = 0.5


def patch_torch(_: object) -> None:
    threading.Thread(target=_end_with_the_command, args=[request.current().command_pid], daemon=True).start()
    # So that a script with no seed gets the same weights and first batches in each trial.
    random.seed(_SEED)
    np.random.seed(_SEED)
    torch.manual_seed(_SEED)
    process: Any = multiprocessing.current_process()
    process._config["tempdir"] = str(request.folder())  # for the workers' sockets, which a kill leaves behind
    loaders.patch()
    _divert_files_from_first_optimizer()
    for name in FUSABLE:
        _patch_optimizer(getattr(torch.optim, name))


def _divert_files_from_first_optimizer() -> None:
    """A loop of the script's own may evaluate and save before its first step."""
    optimizer: Any = torch.optim.Optimizer
    make = optimizer.__init__

    @functools.wraps(make)
    def make_and_divert(self: Any, /, *args: Any, **kwargs: Any) -> None:
        make(self, *args, **kwargs)
        files.divert()

    optimizer.__init__ = make_and_divert


def _patch_optimizer(kind: Any) -> None:
    make = kind.__init__
    signature = inspect.signature(make)

    @functools.wraps(make)
    def make_changed(self: Any, /, *args: Any, **kwargs: Any) -> None:
        bound = signature.bind(self, *args, **kwargs)
        if "fused" in request.current().changes:
            bound.arguments["fused"] = True
        make(*bound.args, **bound.kwargs)
        vars(self)[sites.ATTRIBUTE] = sites.of_call(type(self).__name__)

    kind.__init__ = make_changed


def _end_with_the_command(pid: int) -> None:
    """The command ends its trials, unless it is killed itself."""
    with suppress(psutil.NoSuchProcess):
        command = psutil.Process(pid)
        while not has_ended(command):
            time.sleep(_WATCH_INTERVAL_SEC)
    os.killpg(0, signal.SIGKILL)
