"""``tune``: measures what each change to a training script would bring."""

import json
import os
import shutil
import signal
import sys
import tempfile
import time
from argparse import ArgumentParser, Namespace
from itertools import count
from pathlib import Path

from lightning_gpu_tools.cli import launch, values
from lightning_gpu_tools.core.units import format_duration
from lightning_gpu_tools.devices.processor import CoreReader
from lightning_gpu_tools.tune import report
from lightning_gpu_tools.tune.runner import Runner
from lightning_gpu_tools.tune.search import Search

_DEFAULT_BUDGET_SEC = 300.0
_INTERRUPTED = 130


def configure(parser: ArgumentParser) -> None:
    parser.description = (
        "Runs a training script several times, for a few seconds each and with other settings, and says which lines to "
        "change. It edits no file. The script's loggers and checkpoints are off, and nothing after fit() runs."
    )
    parser.usage = "%(prog)s [--json] [--budget-sec N] [--trace FILE] (SCRIPT.py | -m MODULE | PROGRAM) [ARGUMENT ...]"
    add = parser.add_argument
    add(
        "--budget-sec",
        type=values.seconds,
        default=_DEFAULT_BUDGET_SEC,
        metavar="N",
        help="for all trials (default: 300)",
    )
    add("--trace", metavar="FILE", help="for the profiled trial's trace (default: a new tune-*.json.gz here)")
    launch.add_script_arguments(parser)
    parser.set_defaults(run=_run)


def _run(options: Namespace) -> int:
    command = launch.script_command(options, "tune")
    _say(
        f"Tuning for up to {format_duration(options.budget_sec)}. The code before fit() runs once in each trial, and "
        "none after it. Ctrl-C stops, and prints what is known."
    )
    numbers = count(1)
    status = 0
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) == signal.SIG_DFL:
            signal.signal(getattr(signal, name), signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="tune-") as folder:
        runner = Runner(command, Path(folder))
        cores = CoreReader([os.getpid()]).usable_cores
        search = Search(runner, options.budget_sec, cores, lambda each: _say(report.progress_line(next(numbers), each)))
        try:
            search.run()
        except KeyboardInterrupt:
            status = _INTERRUPTED
        trace = runner.trace and _saved(runner.trace, options.trace)
    _say("")
    print(json.dumps(report.as_json(search, trace), indent=2) if options.json else report.as_text(search, trace))
    return status


def _saved(trace: Path, wanted: str | None) -> Path | None:
    target = os.path.expanduser(wanted or time.strftime("tune-%Y%m%d-%H%M%S.json.gz"))
    try:
        return Path(shutil.copy(trace, target))
    except OSError as error:
        _say(f"The trace can't be written to {target}: {error.strerror}.")
        return None


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
