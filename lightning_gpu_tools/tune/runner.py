"""Runs one trial as a process of its own, within the memory that is free, and leaves nothing of it running."""

import os
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from lightning_gpu_tools import startup
from lightning_gpu_tools.core.units import format_duration
from lightning_gpu_tools.devices import host_memory, processes, readings
from lightning_gpu_tools.tune import messages
from lightning_gpu_tools.tune.messages import Request
from lightning_gpu_tools.tune.rules.trials import Trial

_POLL_SEC = 0.1
_TREE_POLLS = 10  # a walk through all processes takes milliseconds
_END_TIMEOUT_SEC = 10.0
_OUTPUT_BYTES = 4000
_MAX_ERROR_LENGTH = 70
# These remove their processes' semaphores and shared memory, and then end by themselves.
_CLEANERS = re.compile("multiprocessing.resource_tracker|torch_shm_manager")
_ERROR = re.compile(r"^(?:\[rank\d+\]: )?(?:\w+\.)*(\w*(?:Error|Exception)\b.*)", re.MULTILINE)
_VARIABLES = {"PYTHONUNBUFFERED": "1", "PYTHONHASHSEED": "0", "WANDB_MODE": "disabled", "LIGHTNING_GPU_TOOLS": "0"}


class Runner:
    """Each trial gets a new folder in ``folder``."""

    def __init__(self, command: Sequence[str], folder: Path) -> None:
        self.trace: Path | None = None
        self._command = command
        self._folder = folder
        self._trials = 0

    def __call__(self, request: Request, timeout_sec: float, keeps_ceilings: bool) -> Trial:
        self._trials += 1
        folder = self._folder / str(self._trials)
        folder.mkdir()
        messages.write(folder / messages.REQUEST, request)
        began_sec = time.monotonic()
        with open(folder / "output", "wb") as output:
            process = subprocess.Popen(
                self._command,
                env=startup.environment(**_VARIABLES, **{startup.TRIAL: str(folder)}),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # out of reach of Ctrl-C, which would have the script run its handlers
            )
        tree = {psutil.Process(process.pid): None}
        try:
            trial = _follow(process, tree, folder, Trial(request.changes), began_sec + timeout_sec, keeps_ceilings)
        finally:
            _end(process, tree)
        if (folder / messages.TRACE).exists() and trial.result and trial.result.profile:
            self.trace = (folder / messages.TRACE).replace(self._folder / messages.TRACE)
        trial = replace(trial, seconds=time.monotonic() - began_sec, output=_tail(folder / "output"))
        shutil.rmtree(folder, ignore_errors=True)  # it may hold diverted checkpoints
        if trial.result is not None:
            return replace(trial, failure=None if trial.result.timing else "too few steps to time")
        if trial.has_timed_out:
            return replace(trial, failure=f"had no steady steps after {format_duration(timeout_sec)}")
        return replace(trial, failure=trial.failure or _failure(process.returncode, trial.output))


def _follow(
    process: "subprocess.Popen[bytes]",
    tree: dict[psutil.Process, None],
    folder: Path,
    trial: Trial,
    deadline_sec: float,
    keeps_ceilings: bool,
) -> Trial:
    polls = 0
    while True:
        has_ended = process.poll() is not None
        shared = host_memory.shared_memory_capacity()
        ram_bytes = readings.spare_ram_bytes(host_memory.ram_capacity())
        shared_bytes = readings.spare_shared_bytes(shared) if shared else trial.spare_shared_bytes
        trial = replace(
            trial,
            result=messages.read(folder / messages.RESULT),
            spare_ram_bytes=min(trial.spare_ram_bytes, ram_bytes),
            spare_shared_bytes=min(trial.spare_shared_bytes, shared_bytes),
        )
        if keeps_ceilings and not (ram_bytes and shared_bytes):
            return replace(trial, result=None, failure=f"leaves too little {'/dev/shm' if ram_bytes else 'RAM'}")
        if has_ended or (trial.result and trial.result.is_final):
            return trial
        if time.monotonic() > deadline_sec:
            return replace(trial, has_timed_out=True)
        polls += 1
        if polls % _TREE_POLLS == 0:
            _extend(tree)
        time.sleep(_POLL_SEC)


def _extend(tree: dict[psutil.Process, None]) -> None:
    """torchrun starts each rank in a session of its own, so the process group is not all."""
    with suppress(psutil.Error):
        tree.update(dict.fromkeys(processes.children(next(iter(tree)), recursive=True)))


def _end(process: "subprocess.Popen[bytes]", tree: dict[psutil.Process, None]) -> None:
    """Kill, and parents first. One that saw its child end, or got a signal that it can catch, would run on."""
    ignored = {each: signal.signal(each, signal.SIG_IGN) for each in (signal.SIGINT, signal.SIGTERM)}
    try:
        _extend(tree)
        for each in tree:
            with suppress(psutil.Error):
                if each.pid == process.pid or not _CLEANERS.search(" ".join(each.cmdline())):
                    each.kill()
        process.wait()
        deadline_sec = time.monotonic() + _END_TIMEOUT_SEC
        # The next trial needs their memory.
        while not all(map(processes.has_ended, tree)) and time.monotonic() < deadline_sec:
            time.sleep(0.01)
        with suppress(OSError, AttributeError):
            os.killpg(process.pid, signal.SIGKILL)
    finally:
        for number, handler in ignored.items():
            signal.signal(number, handler)


def _tail(path: Path) -> str:
    with open(path, "rb") as file:
        file.seek(max(0, path.stat().st_size - _OUTPUT_BYTES))
        return file.read().decode(errors="replace").strip()


def _failure(status: int, output: str) -> str:
    errors = _ERROR.findall(output)
    if re.search("out of memory|can't allocate memory", " ".join(errors)):
        return "out of memory"
    if status == 0:
        return "ended without training"
    if errors and status > 0:
        return f"failed: {errors[-1][:_MAX_ERROR_LENGTH]}"
    return f"exited with {status}" if status > 0 else f"was killed by signal {-status}"
