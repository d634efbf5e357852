"""Parses the command line, and runs a subcommand."""

import argparse
import sys
from collections.abc import Sequence

from lightning_gpu_tools.cli import bench, explain, launch, records, tune
from lightning_gpu_tools.cli.estimate import command as estimate
from lightning_gpu_tools.core.errors import GPUToolsError

# Each function adds its arguments to a parser, and sets the default `run` to the function that does the work.
_SUBCOMMANDS = {
    "run": (launch.configure_run, "run a training script with GPUDoctor"),
    "tune": (tune.configure, "measure which settings make a training script faster"),
    "report": (records.configure_report, "print the verdict on a run, and rebuild its report.html"),
    "compare": (records.configure_compare, "set runs side by side"),
    "estimate": (estimate.configure, "estimate the time and cost of training on a card"),
    "bench": (bench.configure, "measure matmul TFLOP/s on a GPU or the CPU"),
    "explain": (explain.configure, "say why a job died, from its log"),
    "claim": (launch.configure_claim, "wait for free GPUs, and run a command on them"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Return 1 if the work could not be done, 3 for ``report --fail-on``, and else 0. Bad input exits with 2."""
    if hasattr(sys.stdout, "reconfigure"):  # users' names may have letters that the console lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    options = _parser().parse_args(argv)
    try:
        status: int | None = options.run(options)
    except argparse.ArgumentTypeError as error:
        options.parser.error(str(error))
    except GPUToolsError as error:
        print(f"{options.parser.prog}: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0 if status is None else status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lightning-gpu-tools",
        description="Find out what a training run is really doing, how long it will take, and why memory ran out.",
    )
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, (configure, summary) in _SUBCOMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary)
        subparser.set_defaults(parser=subparser)
        configure(subparser)
        if name not in ("run", "claim"):
            subparser.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser
