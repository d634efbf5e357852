"""ThroughputMeter's figures beside the truth, with a loader that is instant, slow but hidden, and too slow.

The true rate is samples over the wall time between two waits for the device, many steps apart. On a GPU, the true data
wait is the share by which the step is longer than with the instant loader. On a CPU it is the loader's sleep.
"""

import statistics
import tempfile
import time
from csv import DictReader
from pathlib import Path

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.loggers import CSVLogger
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks import common
from lightning_gpu_tools import ThroughputMeter

BATCH_SIZE, LOG_EVERY_STEPS, STEPS = 16, 20, 80


class Heavy(LightningModule):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.net = nn.Sequential(*(nn.Linear(width, width) for _ in range(4)))
        self.register_buffer("inputs", torch.randn(width, width))
        self.stamps_sec: list[float] = []

    def training_step(self, batch: Tensor) -> Tensor:
        return self.net(self.inputs).square().mean()

    def on_train_batch_end(self, outputs: object, batch: Tensor, batch_idx: int) -> None:
        if batch_idx + 1 in (LOG_EVERY_STEPS, STEPS):
            torch.get_device_module(self.device).synchronize()
            self.stamps_sec.append(time.perf_counter())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def measure(device: str, loader_sec: float) -> tuple[float, float, float]:
    """The true seconds of a step, and the meter's mean rate and data wait."""

    def collate(items: list[int]) -> Tensor:
        time.sleep(loader_sec)
        return torch.tensor(items)

    model = Heavy(4096 if device == "cuda" else 384)
    loader = DataLoader(range(STEPS * BATCH_SIZE), BATCH_SIZE, collate_fn=collate, pin_memory=device == "cuda")
    with tempfile.TemporaryDirectory() as folder:
        options = {"logger": CSVLogger(folder, name="", version=""), "log_every_n_steps": LOG_EVERY_STEPS}
        common.quiet_trainer(device, max_epochs=1, callbacks=[ThroughputMeter()], **options).fit(model, loader)
        lines = Path(folder, "metrics.csv").read_text().splitlines()
    rows = [row for row in DictReader(lines) if int(row["step"]) >= LOG_EVERY_STEPS and row["throughput/step_time_ms"]]
    return (
        (model.stamps_sec[1] - model.stamps_sec[0]) / (STEPS - LOG_EVERY_STEPS),
        statistics.harmonic_mean(float(row["throughput/samples_per_sec"]) for row in rows),
        statistics.mean(float(row["throughput/data_wait_fraction"]) for row in rows),
    )


def main() -> None:
    device = common.parser(__doc__).parse_args().device
    work_sec = min(measure(device, 0)[0] for _ in range(3))  # the first run of a process is slower
    print(common.describe_machine(device))
    print(f"A step is {work_sec * 1000:.1f} ms of work.")
    print(f"{'loader':>10}{'true samples/s':>16}{'meter':>9}{'error':>8}{'true data wait':>17}{'meter':>8}")
    for loader_sec in (0, work_sec / 2, work_sec * 2):
        step_sec, rate, data_wait = measure(device, loader_sec)
        true_rate, true_wait = (
            BATCH_SIZE / step_sec,
            loader_sec / step_sec if device == "cpu" else max(0, 1 - work_sec / step_sec),
        )
        print(
            f"{loader_sec * 1000:>7.1f} ms{true_rate:>16.1f}{rate:>9.1f}{rate / true_rate - 1:>8.1%}"
            f"{true_wait:>17.1%}{data_wait:>8.1%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
