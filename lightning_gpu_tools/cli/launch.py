"""``run`` and ``claim``. Each becomes another program, so signals, the terminal and the exit status are that one's."""

import os
import shutil
import signal
import subprocess
import sys
from argparse import REMAINDER, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Mapping
from importlib.metadata import entry_points
from typing import NoReturn

from lightning_gpu_tools import entry_point, startup
from lightning_gpu_tools.claim.claim import claim_gpus
from lightning_gpu_tools.cli import values
from lightning_gpu_tools.core.errors import GPUToolsError

# A shell's exit statuses.
_CANNOT_RUN = 126
_NOT_FOUND = 127


def configure_run(parser: ArgumentParser) -> None:
    parser.description = (
        "Runs a script, a module or a launcher such as torchrun, with GPUDoctor in each Trainer and on any other "
        f"torch loop. {entry_point.SWITCH}=1 in the environment does that for Trainers. Signals and the exit status "
        "are the script's own."
    )
    parser.usage = "%(prog)s [--output-dir FOLDER] (SCRIPT.py | -m MODULE | PROGRAM) [ARGUMENT ...]"
    parser.add_argument("--output-dir", metavar="FOLDER", help="for the record (default: in the Trainer's log folder)")
    add_script_arguments(parser)
    parser.set_defaults(run=_run_with_doctor)


def add_script_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("-m", dest="module", nargs=REMAINDER, help="run a module, as python -m does")
    parser.add_argument("command", nargs=REMAINDER, metavar="SCRIPT", help="with its arguments, which no shell reads")


def configure_claim(parser: ArgumentParser) -> None:
    parser.description = (
        "Waits for GPUs that nobody has claimed, and then becomes the command, which sees only those GPUs and holds "
        "them until it ends. Signals and the exit status are the command's own."
    )
    parser.usage = "%(prog)s [--gpus N] [--min-free SIZE] [--timeout TIME] -- COMMAND [ARGUMENT ...]"
    add = parser.add_argument
    add("--gpus", type=values.whole_number, default=1, metavar="N", help="how many (default: 1)")
    add("--min-free", type=values.memory, metavar="SIZE", help="the memory that must be free on each: 20GiB, or 90%%")
    add("--timeout", type=values.seconds, metavar="TIME", help="how long to wait: 90s, 30min, 2h (default: for ever)")
    add("command", nargs=REMAINDER, metavar="COMMAND", help="run as it is, without a shell")
    parser.set_defaults(run=_run_on_claimed_gpus)


def script_command(options: Namespace, subcommand: str) -> list[str]:
    """Return the command line that `add_script_arguments` has read."""
    command = _without_separator(options.command)
    if options.module:
        command = [sys.executable, "-m", *options.module, *options.command]
    elif not command:
        raise ArgumentTypeError(f"name the script to run, as in: {subcommand} train.py --lr 0.01")
    elif command[0].lower().endswith(".py"):
        if not os.path.isfile(command[0]):
            raise ArgumentTypeError(f"there is no script {command[0]!r}.")
        command = [sys.executable, *command]
    _check_program(options.parser, command[0])
    return command


def _run_with_doctor(options: Namespace) -> None:
    command = script_command(options, "run")
    factories = entry_points(group="lightning.pytorch.callbacks_factory")
    if all(factory.module != entry_point.__name__ for factory in factories):
        raise GPUToolsError("Lightning can't find GPUDoctor, since this package is not installed. Install it with pip.")
    environment = startup.environment(**{entry_point.SWITCH: "1", startup.WATCHED: str(os.getpid())})
    if options.output_dir:
        environment[startup.FOLDER] = os.path.abspath(os.path.expanduser(options.output_dir))
    _exec(options.parser, command, environment)


def _run_on_claimed_gpus(options: Namespace) -> None:
    command = _without_separator(options.command)
    if not command:
        raise ArgumentTypeError("name the command to run, as in: claim --gpus 1 -- python train.py")
    _check_program(options.parser, command[0])  # now, and not after hours of waiting
    with claim_gpus(options.gpus, min_free=options.min_free, timeout_sec=options.timeout) as claim:
        _exec(options.parser, command, claim.hand_to_command())


def _without_separator(words: list[str]) -> list[str]:
    return words[1:] if words[:1] == ["--"] else words


def _check_program(parser: ArgumentParser, program: str) -> None:
    if shutil.which(program) is not None:
        return
    if os.path.exists(program):
        _fail(parser, _CANNOT_RUN, f"{program!r} is not a program. Put its interpreter first, such as python or sh.")
    reason = f"{program!r} was not found."
    if " " in program:
        reason += " Leave out the quotes around the command, or put sh -c before them."
    elif "=" in program and program.partition("=")[0].isidentifier():
        reason += " To set a variable, put env before it."
    _fail(parser, _NOT_FOUND, reason)


def _exec(parser: ArgumentParser, command: list[str], environment: Mapping[str, str]) -> NoReturn:
    sys.stderr.flush()
    try:
        if sys.platform == "win32":  # its exec leaves the program running in the background
            signal.signal(signal.SIGINT, lambda *_: None)
            sys.exit(subprocess.call(command, env=environment))
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        os.execvpe(command[0], command, environment)
    except OSError as error:
        _fail(parser, _CANNOT_RUN, f"can't run {command[0]!r}: {error.strerror}. Check its #! line and its line ends.")


def _fail(parser: ArgumentParser, status: int, reason: str) -> NoReturn:
    parser.exit(status, f"{parser.prog}: error: {reason}\n")
