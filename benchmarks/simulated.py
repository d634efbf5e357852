"""ThroughputMeter against a known truth, on the simulated GPU of the tests. No figure here is one of hardware.

The simulation says exactly how long its GPU was busy, which a real card doesn't. The true rate is the samples of all
ranks over the wall time between two waits for the device. The true data wait is the share of that time in which the
GPU had nothing to do, less that share in a run with an instant loader. The true time left is the wall time from a
logged forecast to the end of the fit.
"""

import statistics
import tempfile
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks import common
from lightning_gpu_tools import ThroughputMeter
from tests import simgpu
from tests.ranks import run_ranks
from tests.support import Recorder

WORK_SEC, LOG_EVERY_STEPS, STEPS = 0.04, 20, 120
# Closer to the end than this, a tenth of the time left is less than a step.
SHORTEST_FORECAST_SEC = 10 * WORK_SEC


class Row(NamedTuple):
    case: str
    truth: str
    meter: str
    error: float
    target: float


class Busy(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Linear(8, 1)
        self.stamps: list[tuple[float, float]] = []

    def training_step(self, batch: Tensor) -> Tensor:
        simgpu.launch(WORK_SEC)
        return self.net(batch).square().mean()

    def validation_step(self, batch: Tensor) -> None:
        simgpu.launch(WORK_SEC)

    def on_train_batch_end(self, outputs: object, batch: Tensor, batch_idx: int) -> None:
        if batch_idx + 1 in (LOG_EVERY_STEPS, STEPS):
            simgpu.device.synchronize()
            self.stamps.append((time.perf_counter(), simgpu.card().busy_total))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=1e-3)


class Stamper(Recorder):
    """Notes when each time left was logged."""

    def log_metrics(self, metrics: dict[str, float], step: int | None = None) -> None:
        super().log_metrics(metrics, step)
        if "throughput/eta_sec" in metrics:
            super().log_metrics({"logged_at_sec": time.perf_counter()}, step)


def loader(batches: int, batch_size: int, seconds: float = 0) -> DataLoader:
    def collate(items: list[int]) -> Tensor:
        time.sleep(seconds)
        return torch.ones(len(items), 8)

    return DataLoader(range(batches * batch_size), batch_size, collate_fn=collate)


def trainer_on(ranks: int, **options: Any) -> Any:
    device = simgpu.trainer_args(ranks)
    return common.quiet_trainer(
        device.pop("accelerator"), **device, callbacks=[ThroughputMeter()], logger=Stamper(), **options
    )


def rates(batch_sizes: tuple[int, ...], loader_sec: float) -> tuple[float, float, float, float] | None:
    """The true rate and idle share, and the meter's rate and data wait."""
    options = {"max_epochs": 1, "log_every_n_steps": LOG_EVERY_STEPS, "use_distributed_sampler": False}
    model, trainer = Busy(), trainer_on(len(batch_sizes), limit_val_batches=0, **options)
    trainer.fit(model, loader(STEPS, batch_sizes[trainer.global_rank], loader_sec))
    if not trainer.is_global_zero:
        return None
    wall_sec, busy_sec = (after - before for before, after in zip(*model.stamps, strict=True))
    logged = [trainer.logger.values(f"throughput/{name}")[1:] for name in ("samples_per_sec", "data_wait_fraction")]
    true_rate = sum(batch_sizes) * (STEPS - LOG_EVERY_STEPS) / wall_sec
    return true_rate, 1 - busy_sec / wall_sec, statistics.harmonic_mean(logged[0]), statistics.mean(logged[1])


def worst_forecast(options: dict[str, Any]) -> tuple[float, float]:
    """The true and the logged time left, where they differ most from the first validation on."""
    trainer = trainer_on(1, log_every_n_steps=5, num_sanity_val_steps=0, **options)
    between_validations = options.get("val_check_interval", 40)
    trainer.fit(Busy(), loader(40, 16), loader(between_validations, 16))
    simgpu.device.synchronize()
    end_sec, logger = time.perf_counter(), trainer.logger
    logged = zip(logger.series["logged_at_sec"], logger.values("throughput/eta_sec"), strict=True)
    pairs = [(end_sec - at_sec, eta_sec) for (step, at_sec), eta_sec in logged if step >= between_validations]
    return max((pair for pair in pairs if pair[0] > SHORTEST_FORECAST_SEC), key=lambda pair: abs(pair[1] / pair[0] - 1))


def on_new_machine(function: Any, *args: Any, ranks: int = 1) -> Any:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        return run_ranks(function, *args, ranks=ranks, machines=[simgpu.Machine.create(folder)])[0]


def rows() -> Iterator[Row]:
    idle_anyway = 0.0
    for case, batch_sizes, loader_sec in (
        ("instant loader", (16,), 0.0),
        ("ranks of 32 and 2", (32, 2), 0.0),
        ("hidden loader", (16,), WORK_SEC / 2),
        ("starving loader", (16,), WORK_SEC * 2),
    ):
        true_rate, idle, rate, data_wait = on_new_machine(rates, batch_sizes, loader_sec, ranks=len(batch_sizes))
        yield Row(f"samples/s, {case}", f"{true_rate:.1f}", f"{rate:.1f}", rate / true_rate - 1, 0.03)
        if loader_sec:
            true_wait = max(0.0, idle - idle_anyway)
            yield Row(f"data wait, {case}", f"{true_wait:.1%}", f"{data_wait:.1%}", data_wait - true_wait, 0.05)
        elif len(batch_sizes) == 1:
            idle_anyway = idle
    for case, options in (
        ("max_epochs", {"max_epochs": 4}),
        ("max_steps, validating within epochs", {"max_steps": 140, "val_check_interval": 20}),
    ):
        true_sec, eta_sec = on_new_machine(worst_forecast, options)
        yield Row(f"time left, {case}", f"{true_sec:.2f} s", f"{eta_sec:.2f} s", eta_sec / true_sec - 1, 0.1)


def main() -> None:
    if torch.cuda.is_available() or simgpu.missing_tool():
        print("Skipped: the simulated GPU needs a C++ compiler and torch 2.13, and can't run beside a real one.")
        return
    print(f"Simulated GPU, {WORK_SEC * 1000:.0f} ms of work in a batch. A time left is the worst that was logged.")
    print(f"{'':48}{'truth':>9}{'meter':>9}{'error':>8}{'target':>8}")
    for row in rows():
        verdict = "met" if abs(row.error) <= row.target else "MISSED"
        print(f"{row.case:48}{row.truth:>9}{row.meter:>9}{row.error:>+8.1%}{row.target:>8.0%}  {verdict}", flush=True)


if __name__ == "__main__":
    main()
