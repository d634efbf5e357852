"""Training scripts with one planted limit each, for `benchmarks.tune`."""

import io
import os
import time
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import Dataset

from examples.text_model import ByteTransformer

TIMED = "BENCHMARK_TIMED"
_WARM_UP_SEC = 3.0
_TIMED_SEC = 8.0
_TEMPLATE = """\
import torch
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader

from benchmarks.tune_scripts import *


class Model({model}):
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-4{fused})


if __name__ == "__main__":
    torch.set_num_threads({threads})
    model = Model()
    loader = DataLoader({data}, shuffle=True)
    trainer = Trainer(accelerator="{device}", devices=1, {trainer}, callbacks=[Timer()], enable_progress_bar=False)
    trainer.fit(model, loader)
"""


class Planted(NamedTuple):
    model: str
    data: str
    trainer: str
    threads: int = 2
    fused: str = ""
    workers: tuple[int, ...] = (0, 1, 2, 4, 16)  # for the exhaustive search

    def source(self, device: str) -> str:
        return _TEMPLATE.format(device=device, **self._asdict())


SCRIPTS = {
    "slow storage": Planted("SmallTransformer", "Text(64, wait_sec=0.004), batch_size=8", "max_steps=2000"),
    "JPEG decoding": Planted("Classifier", "Photos(), batch_size=8", "max_steps=2000"),
    "short epochs": Planted("Classifier", "Rows(128), batch_size=16, num_workers=4", "max_epochs=500"),
    "too many threads": Planted("SmallTransformer", "Text(64), batch_size=8", "max_steps=1500", threads=16),
    "ResNet-50 in fp32": Planted("SmallImageResNet", "Rows(5000), batch_size=8", "max_steps=150", workers=(0, 2)),
    "transformer in fp32": Planted("Transformer", "Text(128), batch_size=8", "max_steps=20_000", workers=(0, 2)),
    "already tuned": Planted(
        "Transformer",
        "Text(128), batch_size=8",
        'max_steps=500, precision="bf16-mixed"',
        fused=", fused=True",
        workers=(),
    ),
}


class Timer(Callback):
    """With `TIMED` set, it prints the samples a second of some steady steps by the wall clock, and stops the fit."""

    def on_train_start(self, *_: Any) -> None:
        self.began_sec: float | None = None
        self.is_warm = False
        self.samples = 0

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        if TIMED not in os.environ or trainer.should_stop:
            return
        now_sec = time.perf_counter()
        self.began_sec = self.began_sec or now_sec
        self.samples += trainer.train_dataloader.batch_size
        if not self.is_warm and now_sec > self.began_sec + _WARM_UP_SEC:
            self.is_warm = True
            self.began_sec = now_sec
            self.samples = 0
        elif self.is_warm and now_sec > self.began_sec + _TIMED_SEC:
            print(self.samples / (now_sec - self.began_sec))
            trainer.should_stop = True


class Text(Dataset):
    def __init__(self, context: int, wait_sec: float = 0.0) -> None:
        self.tokens = torch.randint(256, (20_000, context))
        self.wait_sec = wait_sec

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        if self.wait_sec:
            time.sleep(self.wait_sec)
        return {"input_ids": self.tokens[index]}


class Rows(torch.utils.data.TensorDataset):
    def __init__(self, samples: int) -> None:
        super().__init__(torch.randn(samples, 3, 32, 32), torch.randint(10, (samples,)))


class Photos(Dataset):
    def __init__(self) -> None:
        self.file = io.BytesIO()
        Image.fromarray(np.random.default_rng(0).integers(256, size=(256, 256, 3), dtype="uint8")).save(
            self.file, "JPEG"
        )

    def __len__(self) -> int:
        return 20_000

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image = Image.open(io.BytesIO(self.file.getvalue())).resize((32, 32))
        return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255 + index / 1e5, index % 10


class Classifier(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net: nn.Module = nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 256), nn.ReLU(), nn.Linear(256, 10))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return functional.cross_entropy(self.net(batch[0]), batch[1])


class SmallImageResNet(Classifier):
    def __init__(self) -> None:
        from torchvision.models import resnet50

        super().__init__()
        self.net = resnet50(num_classes=10)


class SmallTransformer(ByteTransformer):
    pass


class Transformer(ByteTransformer):
    def __init__(self) -> None:
        super().__init__(width=256, layers=3)
