"""Trains a small transformer with all five callbacks, on the GPU if there is one. Run it with `make demo`."""

import shlex
import sys
import textwrap
import warnings
from pathlib import Path

import psutil
import torch
from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.loggers import TensorBoardLogger
from text_model import ByteTransformer, HelpText

from lightning_gpu_tools import (
    GPUParticipationChecker,
    GPUUtilizationMonitor,
    MemoryAwareBatchSizeFinder,
    NaNGuard,
    ThroughputMeter,
)

SPOILT_STEP = 42


def main() -> None:
    warnings.filterwarnings("ignore", ".*(does not have many workers|LeafSpec)")  # the text is in memory already
    seed_everything(0, verbose=False)
    # The ceilings are low, so that memory is what limits the batch of so small a model.
    if torch.cuda.is_available():
        torch.set_float32_matmul_precision("high")
        model = ByteTransformer(width=512, layers=6, learning_rate=1e-3, spoil_step=SPOILT_STEP)
        data, accelerator, epochs, ceiling = HelpText(context=256), "gpu", 10, "3.5GiB"
    else:
        model, data, accelerator, epochs = ByteTransformer(spoil_step=SPOILT_STEP), HelpText(), "cpu", 5
        ceiling = f"{psutil.Process().memory_info().rss // 2**20 + 250}MiB"

    finder, guard = MemoryAwareBatchSizeFinder(ceiling=ceiling), NaNGuard(action="skip")
    callbacks = [finder, guard, ThroughputMeter(), GPUUtilizationMonitor(), GPUParticipationChecker(window_sec=10)]
    logger = TensorBoardLogger("lightning_logs", name="demo", default_hp_metric=False)
    trainer = Trainer(
        accelerator=accelerator,
        devices=1,
        max_epochs=epochs,
        max_time={"seconds": 75},
        callbacks=[*callbacks],
        logger=logger,
        log_every_n_steps=5,
        val_check_interval=0.5,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=sys.stdout.isatty(),
    )
    trainer.fit(model, data)

    print(f"\nTrained {trainer.global_step} steps at batch size {finder.result.batch_size}", end=", ")
    print(f"to a validation loss of {trainer.callback_metrics['loss/validation']:.2f}.")
    print(f"The demo spoils the loss of step {SPOILT_STEP} on purpose. Updates skipped: {guard.skipped_steps}.")
    print("\nFindings:")
    for finding in (finding for callback in callbacks for finding in callback.findings):
        print(textwrap.fill(f"{finding.severity}: {finding}", 100, initial_indent="  ", subsequent_indent="    "))
    tensorboard = Path(sys.executable).with_name("tensorboard")
    command = [str(tensorboard) if tensorboard.exists() else "tensorboard", "--logdir", logger.root_dir]
    print(f"\nFor the charts, run this and open http://localhost:6006\n  {shlex.join(command)}")


if __name__ == "__main__":
    main()
