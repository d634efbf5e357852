"""What NaNGuard adds to a step of a 100M-parameter transformer, beside detect_anomaly and SpikeDetection.

Each setup trains the same model with fused AdamW, in a process of its own. The setups take turns, so that a drift in
the machine's speed hits all alike, and a figure is the median, over the turns, of the difference from the plain run's.
A second plain run shows the noise.

On a CPU that noise is larger than the guard's cost. So there the time outside forward, backward and the update is
taken too, which is where all the guard's work lies and none of the model's. detect_anomaly works within them.
"""

import statistics
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import SpikeDetection
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks import common
from lightning_gpu_tools import NaNGuard

TARGET_SHARE = 0.02
WARM_UP_TURNS = 2
VOCABULARY, WIDTH, LAYERS = 9728, 768, 12
# Sequences, their length, steps in a turn, and precision.
LOADS = {"cpu": (8, 128, 1, "32-true"), "cuda": (16, 1024, 10, "bf16-mixed")}
SETUPS: dict[str, Callable[[], dict[str, Any]]] = {
    "plain": dict,
    "plain again": dict,
    **{f'NaNGuard("{each}")': lambda each=each: {"callbacks": [NaNGuard(each)]} for each in ("raise", "skip", "warn")},
    "SpikeDetection": lambda: {"callbacks": [SpikeDetection(atol=1e9)]},
    "detect_anomaly": lambda: {"detect_anomaly": True},
}


class Transformer(LightningModule):
    def __init__(self, referee: Connection | None = None, steps_in_a_turn: int = 1) -> None:
        super().__init__()
        layer = nn.TransformerEncoderLayer(WIDTH, 12, 4 * WIDTH, dropout=0.0, batch_first=True, norm_first=True)
        encoder = nn.TransformerEncoder(layer, LAYERS, enable_nested_tensor=False)
        self.net = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), encoder, nn.Linear(WIDTH, VOCABULARY))
        self.referee, self.steps_in_a_turn = referee, steps_in_a_turn
        self.turn_began_sec = self.model_sec = 0.0

    def on_train_batch_start(self, batch: Tensor, batch_idx: int) -> int | None:
        if batch_idx % self.steps_in_a_turn == 0:
            if self.device.type == "cuda":
                torch.cuda.synchronize()
            turn_sec = time.perf_counter() - self.turn_began_sec
            self.referee.send((turn_sec, turn_sec - self.model_sec))
            self.referee.recv()
            self.turn_began_sec, self.model_sec = time.perf_counter(), 0.0
        return -1 if self.trainer.is_last_batch else None

    def training_step(self, batch: Tensor) -> Tensor:
        self.model_sec -= time.perf_counter()
        loss = nn.functional.cross_entropy(self.net(batch).flatten(0, 1), batch.flatten())
        self.model_sec += time.perf_counter()
        self.log("loss", loss)
        return loss

    def backward(self, loss: Tensor) -> None:
        self.model_sec -= time.perf_counter()
        loss.backward()
        self.model_sec += time.perf_counter()

    def on_before_optimizer_step(self, optimizer: Any) -> None:  # the callbacks' hooks have run
        self.model_sec -= time.perf_counter()

    def optimizer_step(self, *args: Any) -> None:
        super().optimizer_step(*args)
        self.model_sec += time.perf_counter()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-5, fused=True)


def train(setup: str, device: str, turns: int, referee: Connection) -> None:
    sequences, length, steps_in_a_turn, precision = LOADS[device]
    torch.manual_seed(0)
    batches = list(torch.randint(VOCABULARY, (turns * steps_in_a_turn + 1, sequences, length)))
    trainer = common.quiet_trainer(device, max_epochs=1, logger=False, precision=precision, **SETUPS[setup]())
    trainer.fit(Transformer(referee, steps_in_a_turn), DataLoader(batches, batch_size=None))


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--turns", type=int, default=7)
    options = parser.parse_args()
    sequences, length, steps_in_a_turn, precision = LOADS[options.device]
    with torch.device("meta"):
        parameters = sum(each.numel() for each in Transformer().parameters())
    print(common.describe_machine(options.device))
    print(f"{parameters / 1e6:.0f}M parameters, {sequences} x {length} tokens a step, {precision}", flush=True)
    readings = common.take_turns(train, list(SETUPS), options.device, options.turns, WARM_UP_TURNS)
    plain_sec = statistics.median(whole_sec for whole_sec, _ in readings["plain"])

    def added_share(setup: str, part: int) -> float:
        pairs = zip(readings[setup], readings["plain"], strict=True)
        return statistics.median(own[part] - plain[part] for own, plain in pairs) / plain_sec

    parts = ["whole step", "outside the model"][: 2 if options.device == "cpu" else 1]
    print(f"A plain step takes {plain_sec / steps_in_a_turn * 1000:,.0f} ms. Added to it:")
    print(f"{'':20}" + "".join(f"{part:>20}" for part in parts))
    for setup in list(SETUPS)[1:]:
        print(f"{setup:20}" + "".join(f"{added_share(setup, part):>+20.1%}" for part in range(len(parts))))
    worst = max(added_share(setup, len(parts) - 1) for setup in SETUPS if setup.startswith("NaNGuard"))
    print(f"Target {TARGET_SHARE:.0%}, by the last column: {'met' if worst < TARGET_SHARE else 'MISSED'}")


if __name__ == "__main__":
    main()
