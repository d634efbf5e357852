"""An ordinary training script with one line added, whose loader is too slow. `python examples/slow_loader.py`."""

import time

import torch
from lightning.pytorch import Trainer
from text_model import Batch, ByteTransformer, HelpText
from torch.utils.data import DataLoader, default_collate

from lightning_gpu_tools import GPUDoctor


def from_a_slow_disk(pieces: list[Batch]) -> Batch:
    time.sleep(0.003 * len(pieces))
    return default_collate(pieces)


if __name__ == "__main__":
    torch.set_num_threads(1)
    loader = DataLoader(HelpText().training, batch_size=16, shuffle=True, collate_fn=from_a_slow_disk)
    trainer = Trainer(devices=1, max_steps=200, log_every_n_steps=5, limit_val_batches=0, callbacks=[GPUDoctor()])
    trainer.fit(ByteTransformer(), loader)
