"""What is my real batch size with buckets? `python examples/video_buckets.py`.

It trains on clips of mixed shapes under DDP, with a batch size for each bucket. It takes two GPUs if there are that
many, and otherwise two CPU processes. The clips are made up: waves that drift.
"""

import random
from pathlib import Path

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from lightning_gpu_tools import BucketBatchSampler, GPUDoctor, MemoryAwareBatchSizeFinder

SIZES = [(360, 640), (640, 360), (96, 128), (720, 720), (36, 64)]


class Clips(Dataset):
    def __init__(self, count: int) -> None:
        chance = random.Random(0)
        self.shapes = [(chance.choice([1, 6, 12, 30]), *chance.choice(SIZES)) for _ in range(count)]

    def __len__(self) -> int:
        return len(self.shapes)

    def __getitem__(self, index: int) -> Tensor:
        # A real dataset would decode this many frames, and resize them to this height and width.
        frames, height, width = index.bucket.frames, index.bucket.height, index.bucket.width
        time, row, column = torch.meshgrid(*map(torch.arange, (frames, height, width)), indexing="ij")
        return torch.sin(index + time / 3 + row / 7 + column / 11)[None]


class Denoiser(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Conv3d(1, 8, 3, padding=1), nn.GELU(), nn.Conv3d(8, 1, 1))

    def training_step(self, clips: Tensor) -> Tensor:
        loss = (self.net(clips + 0.3 * torch.randn_like(clips)) - clips).square().mean()
        self.log("train_loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


if __name__ == "__main__":
    clips = Clips(2000)
    sampler = BucketBatchSampler(clips.shapes, Path(__file__).with_name("buckets.yaml"), drop_last=False)
    finder = MemoryAwareBatchSizeFinder(max_batch_size=32, even_out_buckets=True)
    trainer = Trainer(
        accelerator="gpu" if torch.cuda.device_count() > 1 else "cpu",
        devices=2,
        max_epochs=1,
        callbacks=[finder, GPUDoctor()],
        log_every_n_steps=10,
        enable_checkpointing=False,
        enable_model_summary=False,
    )
    trainer.print(sampler.describe(world_size=2))
    trainer.fit(Denoiser(), DataLoader(clips, batch_sampler=sampler))
