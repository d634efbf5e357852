"""Turns this process into another program, so that signals, the terminal and the exit status are that one's own."""

import os
import shutil
import signal
import subprocess
import sys
from argparse import Namespace
from collections.abc import Mapping
from typing import NoReturn

# As a shell exits.
_CANNOT_RUN, _NOT_FOUND = 126, 127


def require(options: Namespace, program: str) -> None:
    if shutil.which(program) is not None:
        return
    if os.path.exists(program):
        _fail(options, f"{program!r} is no program. Put its interpreter first, such as python or sh.", _CANNOT_RUN)
    hint = " Leave out the quotes around the command, or put sh -c before them." if " " in program else ""
    if program.partition("=")[0].isidentifier() and "=" in program and not hint:
        hint = " To set a variable, put env before it."
    _fail(options, f"{program!r} was not found.{hint}", _NOT_FOUND)


def become(options: Namespace, command: list[str], environment: Mapping[str, str]) -> NoReturn:
    sys.stderr.flush()
    try:
        if sys.platform == "win32":  # its exec leaves the program running in the background
            signal.signal(signal.SIGINT, lambda *_: None)
            sys.exit(subprocess.call(command, env=environment))
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        os.execvpe(command[0], command, environment)
    except OSError as error:
        _fail(
            options, f"can't run {command[0]!r}: {error.strerror}. Has it a #! line, and Unix line ends?", _CANNOT_RUN
        )


def _fail(options: Namespace, reason: str, status: int) -> NoReturn:
    print(f"{options.parser.prog}: error: {reason}", file=sys.stderr)
    sys.exit(status)
