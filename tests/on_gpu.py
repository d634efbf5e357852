"""`make test-gpu`: all that needs a real GPU, in under ten minutes, with one file of results.

It needs the package's dependencies and pytest, and no network. A stage that runs out of its time is stopped and fails.
The behaviour tests come last, get the time that is left, and skip those that they have not reached.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from benchmarks.common import describe_machine

REPOSITORY = Path(__file__).parents[1]
_ALL_SEC, _LEAST_FOR_TESTS_SEC, _WINDING_UP_SEC, _LAST_WORDS_SEC = 580, 240, 35, 5


class Stage(NamedTuple):
    name: str
    most_sec: int
    arguments: list[str]


def stages(device):
    """Each is made when the one before has ended."""
    ceiling_sec = 150 if device == "cuda" else 400  # a rehearsal's searches run on the CPU
    yield Stage("The demo", 105, [str(REPOSITORY / "examples/demo.py")])
    yield Stage("The finder against its ceiling", ceiling_sec, ["-m", "benchmarks.ceiling", f"--device={device}"])
    overhead = ["-m", "benchmarks.overhead", f"--device={device}", "--rounds=1", "--turns=15"]
    yield Stage("Time added to a step", 55, overhead)
    left_sec = max(_LEAST_FOR_TESTS_SEC, int(_ALL_SEC - (time.time() - psutil.Process().create_time())))
    pytest = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", str(REPOSITORY / "tests")]
    yield Stage("Behaviour tests", left_sec, [*pytest, f"--gpu-sec={left_sec - _WINDING_UP_SEC}"])


def stop(process):
    """Ctrl-C comes first, since pytest prints its failures only as it ends."""
    family = [process, *process.children(recursive=True)]
    with suppress(psutil.NoSuchProcess, psutil.TimeoutExpired, subprocess.TimeoutExpired):
        process.send_signal(signal.SIGINT)
        process.wait(_LAST_WORDS_SEC)
    for each in family:
        with suppress(psutil.NoSuchProcess):
            each.kill()


def run(stage):
    """Returns how it ended, and what it printed."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, [REPOSITORY, *sys.path])),
        "PYTHONUNBUFFERED": "1",
    }
    with tempfile.TemporaryDirectory() as folder, Path(folder, "output").open("w+", errors="replace") as output:
        process = psutil.Popen(
            [sys.executable, *stage.arguments], cwd=folder, env=environment, stdout=output, stderr=output
        )
        try:
            end = "failed" if process.wait(stage.most_sec) else "passed"
        except (psutil.TimeoutExpired, subprocess.TimeoutExpired):
            end = "ran out of time"
            stop(process)
        output.seek(0)
        printed = output.read()
    return "missed a target" if end == "passed" and "MISSED" in printed else end, printed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=Path("gpu-results.md"))
    parser.add_argument(
        "--rehearse", action="store_true", help="on the CPU and the simulated GPU, to check this script"
    )
    options = parser.parse_args()
    if torch.cuda.is_available() == options.rehearse:
        sys.exit("--rehearse is for a machine without a GPU." if options.rehearse else "torch sees no CUDA GPU here.")
    device = "cpu" if options.rehearse else "cuda"
    title = "A rehearsal without a GPU" if options.rehearse else "Results on a real GPU"
    summary, details, ends = [f"# {title}\n\n{describe_machine(device)}, Python {sys.version.split()[0]}\n"], [], []
    for stage in stages(device):
        began_sec = time.monotonic()
        end, output = run(stage)
        ends.append(end)
        summary.append(f"- {stage.name}: {end}, in {time.monotonic() - began_sec:.0f} s")
        details.append(f"\n## {stage.name}\n\n````text\n{output.strip()}\n````")
        print(summary[-1], flush=True)
        options.results.write_text("\n".join([*summary, *details, ""]), encoding="utf-8")
    print(f"All of it is in {options.results}.")
    sys.exit(set(ends) != {"passed"})


if __name__ == "__main__":
    main()
