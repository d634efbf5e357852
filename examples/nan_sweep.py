"""A sweep in which each trial goes wrong in another way, and NaNGuard says which are worth keeping."""

import logging
import tempfile
import warnings

import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import PearsonCorrCoef

from lightning_gpu_tools import NaNGuard, NonFiniteError, replay_batch


class Regressor(LightningModule):
    def __init__(self, learning_rate: float = 0.05, root_loss: bool = False) -> None:
        super().__init__()
        self.learning_rate, self.root_loss = learning_rate, root_loss
        self.net = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 1), nn.Flatten(0))
        self.pearson = PearsonCorrCoef()

    def training_step(self, batch: list[Tensor]) -> Tensor:
        inputs, targets = batch
        errors = (self.net(inputs) - targets).square()
        # A hinge under a root has no gradient where it is 0.
        return (errors * (errors > 0.01)).sqrt().mean() if self.root_loss else errors.mean()

    def validation_step(self, batch: list[Tensor]) -> None:
        self.pearson.update(self.net(batch[0]), batch[1])
        self.log("val_pearson", self.pearson)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=self.learning_rate)


def loader(*, constant_target: bool = False, missing_value_in: int | None = None) -> DataLoader:
    inputs = torch.randn(256, 4)
    targets = torch.ones(256) if constant_target else inputs.sum(1)
    if missing_value_in is not None:
        inputs[missing_value_in, 0] = torch.nan
    return DataLoader(TensorDataset(inputs, targets), batch_size=16)


def trial(name: str, model: Regressor, training: DataLoader, validation: DataLoader, folder: str) -> None:
    guard = NaNGuard(save_dir=folder)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(max_epochs=2, devices=1, callbacks=[guard], enable_model_summary=False, **quiet)
    try:
        trainer.fit(model, training, validation)
    except NonFiniteError as error:
        again = replay_batch(model, error.finding.evidence["saved_to"])
        print(f"\n{name}: stopped.\n  {error}")
        if rows := again.evidence.get("samples"):
            print(f"  A replay of the saved batch blames rows {rows} again.")
    else:
        print(f"\n{name}: worth keeping.", *guard.findings, sep="\n  ")


def main() -> None:
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")  # the findings are printed below
    seed_everything(0)
    with tempfile.TemporaryDirectory() as folder:
        trial("A healthy trial", Regressor(), loader(), loader(), folder)
        trial("A fold with a constant target", Regressor(), loader(), loader(constant_target=True), folder)
        trial("Too high a learning rate", Regressor(learning_rate=5.0), loader(), loader(), folder)
        trial("A missing value in sample 100", Regressor(), loader(missing_value_in=100), loader(), folder)
        trial("A root in the loss", Regressor(root_loss=True), loader(), loader(), folder)


if __name__ == "__main__":
    main()
