"""The time that the callbacks add to a step of about 1 ms, beside Lightning's own monitors in the same run.

Each setup trains the same small MLP with a TensorBoard logger at the default logging interval. The setups take
turns, round after round, and each is compared with the plain run of its round; the median round counts. The time is
the whole of the steps, logging steps included. "CPU time" is the process's, so background threads count.
"""

import statistics
import tempfile
import time
from collections.abc import Callable

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import DeviceStatsMonitor, SpikeDetection, ThroughputMonitor
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks import common
from lightning_gpu_tools import GPUParticipationChecker, GPUUtilizationMonitor, NaNGuard, ThroughputMeter

TARGET_RATIO = 0.4
WARM_UP_STEPS = 50
OURS, LIGHTNINGS = "the four watchers together", "Lightning's three monitors"
WATCHERS = (ThroughputMeter, GPUUtilizationMonitor, NaNGuard, GPUParticipationChecker)
SETUPS: dict[str, Callable[[], list[Callback]]] = {
    **{watcher.__name__: lambda watcher=watcher: [watcher()] for watcher in WATCHERS},
    OURS: lambda: [watcher() for watcher in WATCHERS],
    "plain": list,
    LIGHTNINGS: lambda: [ThroughputMonitor(batch_size_fn=len), DeviceStatsMonitor(), SpikeDetection(atol=1e9)],
}


class TimedMLP(LightningModule):
    flops_per_batch = 1  # ThroughputMonitor asks for it

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))
        self.stamps: list[tuple[float, float]] = []

    def training_step(self, batch: Tensor, batch_idx: int) -> Tensor:
        if batch_idx in (WARM_UP_STEPS, self.trainer.num_training_batches - 1):
            self.stamps.append((time.perf_counter(), time.process_time()))
        loss = (self.net(batch) - 1).square().mean()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def step_us(device: str, callbacks: list[Callback], steps: int) -> tuple[float, ...]:
    """Wall time and CPU time of one step."""
    model, batches = TimedMLP(), [torch.randn(32, 64)] * (WARM_UP_STEPS + steps + 1)
    with tempfile.TemporaryDirectory() as folder:
        trainer = common.quiet_trainer(device, max_epochs=1, callbacks=callbacks, logger=TensorBoardLogger(folder))
        trainer.fit(model, DataLoader(batches, batch_size=None))
    return tuple((end - start) / steps * 1e6 for start, end in zip(*model.stamps, strict=True))


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    torch.set_num_threads(1)
    rounds = [
        {name: step_us(options.device, make(), options.steps) for name, make in SETUPS.items()}
        for _ in range(options.rounds)
    ]
    added_us = {
        name: [statistics.median(each[name][clock] - each["plain"][clock] for each in rounds) for clock in (0, 1)]
        for name in SETUPS
    }
    print(common.describe_machine(options.device))
    print(f"A plain step takes {statistics.median(each['plain'][0] for each in rounds):.0f} us. Added to it:")
    print(f"{'':28}{'wall time':>12}{'CPU time':>12}")
    for name, (wall_us, cpu_us) in added_us.items():
        if name != "plain":
            print(f"{name:28}{wall_us:>9.0f} us{cpu_us:>9.0f} us")
    ratios = [ours / theirs for ours, theirs in zip(added_us[OURS], added_us[LIGHTNINGS], strict=True)]
    verdict = "met" if max(ratios) <= TARGET_RATIO else "MISSED"
    print(f"{'ours / theirs':28}{ratios[0]:>12.2f}{ratios[1]:>12.2f}   target {TARGET_RATIO}: {verdict}")


if __name__ == "__main__":
    main()
