"""What the entry point adds to a Trainer that doesn't ask for GPUDoctor: `python -m benchmarks.entry_point`.

A new process imports Lightning, and then times the loading and the call of the entry point, as Lightning does them.
It is set against the making of the first Trainer in the same process.
"""

import statistics
import subprocess
import sys

TARGET_MS, PROCESSES = 5.0, 7
_TIMED = """
import os, time
from importlib.metadata import entry_points
from lightning.pytorch import Trainer
os.environ.pop("LIGHTNING_GPU_TOOLS", None)
(point,) = entry_points(group="lightning.pytorch.callbacks_factory", name="lightning_gpu_tools")
began = time.perf_counter()
assert point.load()() == []
loaded = time.perf_counter()
Trainer(accelerator="cpu", logger=False)
print(1000 * (loaded - began), 1000 * (time.perf_counter() - loaded))
"""


def main() -> None:
    runs = [subprocess.run([sys.executable, "-c", _TIMED], capture_output=True, check=True) for _ in range(PROCESSES)]
    own_ms, trainer_ms = (statistics.median(float(run.stdout.split()[column]) for run in runs) for column in (0, 1))
    verdict = "met" if own_ms < TARGET_MS else "MISSED"
    print(f"The entry point takes {own_ms:.2f} ms, {own_ms / trainer_ms:.1%} of making a Trainer.", end=" ")
    print(f"Target {TARGET_MS:g} ms: {verdict}")


if __name__ == "__main__":
    main()
