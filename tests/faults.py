"""A model whose data says where it goes bad, and a second opinion on what a skip must leave behind."""

import copy
import math
from contextlib import nullcontext

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from tests.support import FEATURES

BATCHES, ROWS, BAD_ROW = 8, 6, 2
MARKS = {None: 0, "input": 0, "forward": 1, "backward": 2, "metric": 3}
CODES = {"input": "non-finite-loss", "forward": "non-finite-loss", "backward": "non-finite-gradient"}
MODULES = {"input": "net.first", "forward": "net.trap", "backward": "net.trap"}


def planted_batches(fault, bad_batches=(5,), rank=0, bad_rank=0, batches=BATCHES):
    """Each is inputs, targets, and a mark for each row."""
    generator, planted = torch.Generator().manual_seed(rank), []
    for index in range(batches):
        inputs, targets = torch.randn(ROWS, FEATURES, generator=generator), torch.randn(ROWS, generator=generator)
        marks = torch.zeros(ROWS, dtype=torch.long)
        if index in bad_batches and rank == bad_rank:
            marks[BAD_ROW] = MARKS[fault]
            inputs[BAD_ROW, 1] *= math.nan if fault == "input" else 1
        planted.append((inputs, targets, marks))
    return planted


class Batches:
    """A loader that Lightning neither takes for several, nor gives a distributed sampler."""

    def __init__(self, batches):
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        return iter(self.batches)


class Trap(nn.Module):
    """Passes its input on. A marked row becomes infinite, or gets a gradient that is not finite."""

    def forward(self, hidden, marks):
        is_safe = (marks != MARKS["backward"]).to(hidden.dtype)[:, None]
        hidden = hidden + (((hidden - hidden.detach()).abs() + is_safe).sqrt() - is_safe)
        return hidden / (marks != MARKS["forward"]).to(hidden.dtype)[:, None]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.drop = nn.Linear(FEATURES, 16), nn.BatchNorm1d(16), nn.Dropout(0.2)
        self.trap, self.last = Trap(), nn.Linear(16, 1)

    def forward(self, inputs, marks):
        return self.last(self.trap(self.drop(self.norm(self.first(inputs))), marks)).squeeze(1)


def adam(parameters, **options):
    return torch.optim.AdamW(parameters, lr=0.01, **options)


def fused_adam(parameters):
    return adam(parameters, fused=True)


def fused_sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.01, momentum=0.9, fused=True)


class Planted(LightningModule):
    """With a `device`, each step queues work on it, so that a GPU's verdicts arrive some steps late."""

    def __init__(self, fault=None, optimizer=adam, device=None, **planting):
        super().__init__()
        torch.manual_seed(0)
        self.fault, self.planting, self.make_optimizer, self.test_device = fault, planting, optimizer, device
        self.net = Net()

    def train_dataloader(self):
        return Batches(planted_batches(self.fault, rank=self.global_rank, **self.planting))

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return tuple(each.to(device, non_blocking=True) for each in batch)

    def on_train_batch_start(self, batch, batch_idx):
        if self.test_device is not None and self.test_device.name != "cpu":
            self.test_device.work(0.01)

    def predict(self, batch):
        return self.net(batch[0], batch[2])

    def loss(self, batch):
        loss = (self.predict(batch).float() - batch[1]).square().mean()
        is_defined = (batch[2] != MARKS["metric"]).all().float()
        self.log("loss", loss, on_step=False, on_epoch=True, batch_size=ROWS, sync_dist=True)
        self.log("ratio", is_defined / is_defined, batch_size=ROWS)
        return loss

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


class Manual(Planted):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()


class TwoOptimizers(Manual):
    """As a GAN: each optimizer has its own forward and backward pass."""

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(self.loss(batch))
            optimizer.step()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        first = [*self.net.first.parameters(), *self.net.norm.parameters()]
        return [self.make_optimizer(first), self.make_optimizer(self.net.last.parameters())]


def compiled(kind, backend="eager"):
    """Makes such a model with its steps compiled. Dynamo can't trace Lightning's own `log`."""
    kind = type(kind.__name__, (kind,), {"log": torch.compiler.disable(LightningModule.log)})

    def make(*args, **kwargs):
        torch._dynamo.reset()  # each Trainer compiles anew, and after eight dynamo would give up
        return torch.compile(kind(*args, **kwargs), backend=backend)

    return make


class _ScalerOnly(MixedPrecision):
    """For the simulated GPU, which has no autocast. The loss's own gradient passes through float16, and overflows."""

    def pre_backward(self, tensor, module):
        tensor.register_hook(lambda gradient: gradient.half().float())
        return super().pre_backward(tensor, module)

    def autocast_context_manager(self):
        return nullcontext()


def scaled(device, init_scale=8.0):
    plugin = _ScalerOnly if device.name == "simgpu" else MixedPrecision
    return plugin("16-mixed", device.name, torch.amp.GradScaler(device.name, init_scale=init_scale))


class Undo(Callback):
    """Takes back the batches from `first` to `last` by brute force, through state dicts."""

    def __init__(self, first, last):
        self.first, self.last = first, last

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if batch_idx == self.first:
            self.saved = copy.deepcopy([each.state_dict() for each in (pl_module, *trainer.optimizers)])

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        if batch_idx == self.last:
            for each, state in zip((pl_module, *trainer.optimizers), self.saved, strict=True):
                each.load_state_dict(state)
