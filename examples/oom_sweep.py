"""Why do my sweep's trials die? An Optuna study that goes on when one doesn't fit or diverges, and records why.

So that it behaves alike everywhere, the process gives itself little memory: a cap on a GPU, or on Linux a limit on RAM.
"""

import logging
import sys
import warnings
from collections.abc import Callable
from typing import Any

import optuna
import psutil
import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_gpu_tools import GPUDoctor, NaNGuard

MiB = 1 << 20
ROOM_BYTES = 400 * MiB
SEARCH_SPACE = {"width": [64, 65_536], "learning_rate": [0.0001, 0.01, 50.0]}


class Regressor(LightningModule):
    def __init__(self, width: int, learning_rate: float) -> None:
        super().__init__()
        self.learning_rate = learning_rate
        self.net = nn.Sequential(nn.Linear(4, width), nn.ReLU(), nn.Linear(width, 1), nn.Flatten(0))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        loss = (self.net(batch[0]) - batch[1]).square().mean()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=self.learning_rate)


def objective(trial: optuna.Trial, **trainer_args: Any) -> float:
    seed_everything(0)
    model = Regressor(**{name: trial.suggest_categorical(name, values) for name, values in SEARCH_SPACE.items()})
    inputs = torch.randn(8192, 4)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    doctor = GPUDoctor("lightning_logs/oom_sweep")
    callbacks = [doctor, NaNGuard(max_saved_batches=0)]  # the doctor's own guard would only warn
    trainer = Trainer(max_epochs=5, callbacks=callbacks, **{"devices": 1, **quiet, **trainer_args})
    try:
        trainer.fit(model, DataLoader(TensorDataset(inputs, inputs.sum(1)), batch_size=1024))
        return trainer.callback_metrics["loss"].item()
    except RuntimeError as error:
        if (finding := getattr(error, "finding", None)) is None:
            raise  # a bug, which should end the study
    # Raised out here: an error that is chained to the first would keep its traceback, and with it the trial's tensors.
    trial.set_user_attr("code", finding.code)
    trial.set_user_attr("cause", finding.evidence.get("cause", "diverged"))
    trial.set_user_attr("explanation", f"{finding}\nReport: {doctor.run_dir}/report.html")
    raise optuna.TrialPruned(finding.message)


def run_study(held_bytes: Callable[[], int], trainer_args: Callable[[], dict[str, Any]] = dict) -> optuna.Study:
    def note_memory(study: optuna.Study, trial: optuna.trial.FrozenTrial) -> None:
        study.set_user_attr(f"held_bytes_after_{trial.number}", held_bytes())

    study = optuna.create_study(sampler=optuna.samplers.GridSampler(SEARCH_SPACE, seed=0))
    # A Trainer and its model refer to each other, so it takes a collection to free them.
    study.optimize(lambda trial: objective(trial, **trainer_args()), gc_after_trial=True, callbacks=[note_memory])
    return study


def limit_memory() -> Callable[[], int]:
    """Returns what tells the memory in use."""
    if torch.cuda.is_available():
        torch.cuda.set_per_process_memory_fraction(ROOM_BYTES / torch.cuda.mem_get_info()[1])
        return torch.cuda.memory_allocated
    process = psutil.Process()
    if sys.platform == "linux":
        torch.set_num_threads(1)  # each thread's stack counts against the limit
        limit_bytes = process.memory_info().data + ROOM_BYTES
        process.rlimit(psutil.RLIMIT_DATA, (limit_bytes, limit_bytes))
    return lambda: process.memory_info().rss


def main() -> None:
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    study = run_study(limit_memory())
    print(f"{'width':>6} {'learning rate':>14} {'held after':>11}   outcome")
    for trial in study.trials:
        notes, held_mib = trial.user_attrs, study.user_attrs[f"held_bytes_after_{trial.number}"] / MiB
        outcome = f"{notes['code']}: {notes['cause']}" if notes else f"loss {trial.value:.3f}"
        print(f"{trial.params['width']:>6} {trial.params['learning_rate']:>14} {held_mib:>7.0f} MiB   {outcome}")
    print(f"\nBest: {study.best_params}", end="")
    failures = {each.user_attrs["code"]: each.user_attrs["explanation"] for each in study.trials if each.user_attrs}
    print("", *failures.values(), sep="\n\n")


if __name__ == "__main__":
    main()
