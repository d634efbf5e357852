"""`tune` against an exhaustive search, and its figure against a fresh run with its diff applied."""

import json
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from statistics import geometric_mean

import lightning.pytorch

from benchmarks import common
from benchmarks.tune_scripts import SCRIPTS, TIMED, Planted
from lightning_gpu_tools import startup
from lightning_gpu_tools.tune import messages
from lightning_gpu_tools.tune.lightning.patches import patch_trainer
from lightning_gpu_tools.tune.messages import Request, Result, Script
from lightning_gpu_tools.tune.settings import Changes, described
from lightning_gpu_tools.tune.trial.patches import patch_torch

GRID_SEC = 0.6
FINALISTS = 3
FINAL_ROUNDS = 3
FINAL_SEC = 1.5


def forked_trial(script: Path, request: Request) -> Result:
    """Run one of `tune`'s own trials, without the seconds that its imports take."""
    with tempfile.TemporaryDirectory() as folder:
        messages.write(Path(folder, messages.REQUEST), request)
        process = common.processes().Process(target=_trial, args=(str(script), folder))
        process.start()
        while not Path(folder, messages.RESULT).exists():
            assert process.is_alive(), Path(folder, "output").read_text()
            time.sleep(0.05)
        os.killpg(process.pid, signal.SIGKILL)
        process.join()
        return messages.read(Path(folder, messages.RESULT))


def _trial(script: str, folder: str) -> None:
    os.setsid()
    os.chdir(folder)
    output = os.open("output", os.O_WRONLY | os.O_CREAT)
    os.dup2(output, 1)
    os.dup2(output, 2)
    multiprocessing.set_start_method("fork", force=True)
    os.environ[startup.TRIAL] = folder
    patch_torch(None)
    patch_trainer(lightning.pytorch)
    runpy.run_path(script, run_name="__main__")


def grid(planted: Planted, script: Script) -> list[Changes]:
    loaders = [
        {"num_workers": workers, "persistent_workers": persists}
        for workers, persists in product(planted.workers, (False, True))
        if workers or not persists
    ]
    threads = [{"threads": each} for each in {1, os.cpu_count()}]
    switches = [[{}, {name: value}] for name, value in script.switches.items() if name != "torch.compile"]
    return [
        {name: value for each in parts for name, value in each.items()}
        for parts in product(loaders, threads, *switches)
    ]


def share_of_gain(path: Path, planted: Planted, tuned: Changes) -> tuple[float, int, float, Changes]:
    """Return `tune`'s share of the best gain, the trials of the grid, and the best speedup with its changes."""
    script = forked_trial(path, Request({}, GRID_SEC)).script

    def rate(changes: Changes, seconds: float) -> float:
        return forked_trial(path, Request(changes, seconds, script.loader_sites)).timing.samples_per_sec

    ranked = sorted(grid(planted, script), key=lambda each: -rate(each, GRID_SEC))
    compiled = {name: value for name, value in tuned.items() if name == "torch.compile"}
    finalists = [{}, tuned, *(each | compiled for each in ranked[:FINALISTS])]
    rounds = [[rate(each, FINAL_SEC) for each in finalists] for _ in range(FINAL_ROUNDS)]
    baseline, own, *others = map(geometric_mean, zip(*rounds, strict=True))
    best = max(others)
    return (own - baseline) / (best - baseline), len(ranked), best / baseline, finalists[2 + others.index(best)]


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--scripts", nargs="+", choices=SCRIPTS, default=list(SCRIPTS))
    parser.add_argument("--budget-sec", default="300")
    options = parser.parse_args()
    print(common.describe_machine(options.device), flush=True)
    for name in options.scripts:
        planted = SCRIPTS[name]
        if "ResNet" in name and not find_spec("torchvision"):
            print(f"\n{name}: left out, for want of torchvision")
            continue
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "train.py")
            path.write_text(planted.source(options.device))

            def run(*words: str, folder: str = folder, **variables: str) -> str:
                paths = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
                environment = os.environ | {"PYTHONPATH": paths} | variables
                done = subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True, check=False)
                assert done.returncode == 0, done.stderr
                return done.stdout

            tune = ["-m", "lightning_gpu_tools", "tune", "--json", "--budget-sec", options.budget_sec]
            found = json.loads(run(sys.executable, *tune, "train.py"))
            tuned = {each["setting"]: each["value"] for each in found["changes"]}
            print(
                f"\n{name}: {found['speedup']:.2f}x by {described(tuned)}, in {found['elapsed_sec']:.0f} s", flush=True
            )
            print(json.dumps(found["candidates"]), file=sys.stderr, flush=True)
            if not planted.workers:
                print(f"  It recommends nothing, after {found['trials']} trials: {common.verdict(not tuned)}")
                continue
            share, trials, speedup, best = share_of_gain(path, planted, tuned)
            print(f"  The best of the grid: {speedup:.2f}x by {described(best)}")
            print(f"  {share:.0%} of that gain (90%): {common.verdict(share >= 0.9)}")
            print(f"  {found['trials']} trials of {trials} (a fifth): {common.verdict(5 * found['trials'] <= trials)}")
            if tuned:
                subprocess.run(["patch", "-s", "train.py"], input=found["diff"], text=True, cwd=folder, check=True)
            ratio = float(run(sys.executable, "train.py", **{TIMED: "1"}).split()[-1]) / found["best_samples_per_sec"]
            print(
                f"  A fresh run has {ratio:.0%} of its figure (90 to 110%): {common.verdict(abs(ratio - 1) <= 0.1)}",
                flush=True,
            )


if __name__ == "__main__":
    main()
