"""The doctor among Fabric's callbacks. `python examples/fabric_loop.py`, or with a number of devices after it."""

import sys

import torch
from lightning.fabric import Fabric
from lightning.fabric.loggers import CSVLogger
from text_model import ByteTransformer, HelpText
from torch.utils.data import DataLoader

from lightning_gpu_tools import GPUDoctor


def train(fabric: Fabric) -> None:
    model = ByteTransformer()
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), lr=1e-3))
    model.mark_forward_method("loss")
    for batch in fabric.setup_dataloaders(DataLoader(HelpText().training[:3200], batch_size=16, shuffle=True)):
        fabric.backward(model.loss(batch))
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    devices = int(sys.argv[1]) if sys.argv[1:] else 1
    logger = CSVLogger("lightning_logs", "fabric", flush_logs_every_n_steps=50)
    Fabric(devices=devices, callbacks=[GPUDoctor()], loggers=logger).launch(train)
