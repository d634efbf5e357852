"""Why is a bigger batch no faster, and why was my loader worker killed? `python examples/bigger_batch.py`.

Three runs at batch sizes 4, 8 and 32 are compared. A fourth, at 256, queues more images than a container's default
/dev/shm of 64 MiB holds. To meet that limit on Linux outside a container, give it a /dev/shm of its own:

    unshare -rm sh -c 'mount -t tmpfs -o size=64m none /dev/shm && python examples/bigger_batch.py'
"""

import logging
import subprocess
import sys
import warnings

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from lightning_gpu_tools import GPUDoctor


class Images(Dataset):
    def __len__(self) -> int:
        return 100_000

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return torch.full((3, 96, 96), index % 10 / 10), index % 10


class Classifier(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        layers = nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
        self.net = nn.Sequential(*layers, nn.Flatten(), nn.Linear(32, 10))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


def train(batch_size: int, steps: int) -> GPUDoctor:
    doctor = GPUDoctor("lightning_logs/bigger_batch")
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    loader = DataLoader(Images(), batch_size, num_workers=2, prefetch_factor=4)
    Trainer(devices=1, max_steps=steps, log_every_n_steps=4, callbacks=[doctor], **quiet).fit(Classifier(), loader)
    return doctor


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # the verdicts say it all
    for package in ("pytorch", "fabric"):
        logging.getLogger(f"lightning.{package}.utilities.rank_zero").setLevel(logging.WARNING)
    runs = [str(train(batch_size, steps=8 + 256 // batch_size).run_dir) for batch_size in (4, 8, 32)]
    print("\n$ lightning-gpu-tools compare RUN RUN RUN", flush=True)
    subprocess.run([sys.executable, "-m", "lightning_gpu_tools", "compare", *runs], check=True)
    try:
        train(256, steps=4)
    except RuntimeError as error:
        if not hasattr(error, "finding"):
            raise
    else:
        print("\nAt batch size 256 no worker died: this machine's /dev/shm is large enough.")
