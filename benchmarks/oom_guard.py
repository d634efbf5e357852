"""What OOMGuard adds to a small step in which nothing fails. Run it with `python -m benchmarks.oom_guard`."""

import logging
import statistics
import time
import warnings
from itertools import pairwise

from lightning.pytorch import Callback, Trainer

from lightning_gpu_tools import OOMGuard
from tests.support import Regressor

ROUNDS, STEPS = 9, 400
ACTIONS = (None, "explain", "split", "skip")


class Stopwatch(Callback):
    def __init__(self) -> None:
        self.moments_sec: list[float] = []

    def on_train_batch_end(self, *_: object) -> None:
        self.moments_sec.append(time.perf_counter())


def step_sec(action: str | None) -> float:
    """The mean of the steps after the first hundred, in which the guard looks more often."""
    stopwatch = Stopwatch()
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    callbacks = [stopwatch, *([OOMGuard(action)] if action else [])]
    Trainer(max_epochs=1, devices=1, callbacks=callbacks, **quiet).fit(Regressor(samples=4 * STEPS))
    return statistics.mean(after - before for before, after in pairwise(stopwatch.moments_sec[100:]))


def main() -> None:
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    rounds = [[step_sec(action) for action in ACTIONS] for _ in range(ROUNDS)]
    print(f"Without the guard, a step takes {statistics.median(each[0] for each in rounds) * 1000:.2f} ms.")
    for position, action in enumerate(ACTIONS[1:], start=1):
        print(f"{action:>8}: {statistics.median(each[position] / each[0] for each in rounds):.2f} times that")


if __name__ == "__main__":
    main()
