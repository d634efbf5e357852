"""Parses the command line, and runs a subcommand."""

import argparse
import sys
from collections.abc import Sequence

from lightning_gpu_tools.cli import bench, estimate
from lightning_gpu_tools.errors import GPUToolsError


def main(argv: Sequence[str] | None = None) -> int:
    """Exits with 2 on bad input, and with 1 if the work could not be done."""
    parser = argparse.ArgumentParser(
        prog="lightning-gpu-tools", description="Measure a GPU, and estimate how long training will take on it."
    )
    subcommands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, command in (("bench", bench), ("estimate", estimate)):
        subparser = subcommands.add_parser(name, help=command.SUMMARY, description=command.DESCRIPTION)
        command.add_arguments(subparser)
        subparser.add_argument("--json", action="store_true", help="print the result as JSON")
        subparser.set_defaults(run=command.run, parser=subparser)
    options = parser.parse_args(argv)
    try:
        options.run(options)
    except argparse.ArgumentTypeError as error:
        options.parser.error(str(error))
    except GPUToolsError as error:
        print(f"{options.parser.prog}: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
