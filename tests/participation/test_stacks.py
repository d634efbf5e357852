"""What the watchdog reads from the real stacks of Lightning, of torch and of this package."""

import threading

import pytest
import torch
from lightning.pytorch.callbacks import LearningRateFinder
from torch.utils.data import DataLoader, default_collate

from lightning_gpu_tools import GPUParticipationChecker
from lightning_gpu_tools.participation.lightning import describe_loop
from lightning_gpu_tools.participation.stalls.stacks import read_stacks
from tests.backends import CPU
from tests.participation.plain_ranks import exchanges
from tests.support import Regressor, ValidatedRegressor, fit, needs_sound_lr_finder, regression_data


def own_stacks():
    return read_stacks(threading.get_ident())


def test_which_parts_of_a_fit_may_take_long():
    seen = {}

    class Looking(ValidatedRegressor):
        def train_dataloader(self):
            def collate(items):
                seen["loader"] = own_stacks()
                return default_collate(items)

            return DataLoader(regression_data(8), batch_size=4, collate_fn=collate)

    excused = {"validation_step", "on_validation_epoch_end", "on_save_checkpoint", "on_train_end"}
    for hook in (*excused, "training_step", "on_train_batch_end", "on_train_epoch_end"):
        setattr(Looking, hook, lambda self, *_, hook=hook: seen.update({hook: own_stacks()}))
    fit(CPU(), Looking(), [GPUParticipationChecker()], enable_checkpointing=True)
    assert len(seen) == 8
    assert {place for place, stacks in seen.items() if stacks.is_excused()} == excused
    assert {place for place, stacks in seen.items() if stacks.waits_for_data()} == {"loader"}
    assert not any(stacks.waits_for_ranks() for stacks in seen.values())


@pytest.mark.slow
def test_a_compilation_may_take_long():
    seen = []

    def backend(graph, _):
        seen.append(own_stacks().is_excused())
        return graph.forward

    torch.compile(torch.nn.Linear(2, 2), backend=backend)(torch.ones(2))
    torch._dynamo.reset()
    assert seen == [True]


def test_a_wait_for_another_ranks_message_is_a_wait_for_ranks():
    with exchanges(1) as (exchange,):
        assert exchange.polled(lambda: own_stacks().waits_for_ranks(), timeout_sec=0)


def test_the_users_frames_are_shown_with_their_source():
    *_, caller, innermost, library, _ = own_stacks().format()
    assert caller.endswith("their_source\n  *_, caller, innermost, library, _ = own_stacks().format()")
    assert "in own_stacks" in innermost
    assert "in read_stacks" in library


@needs_sound_lr_finder
def test_the_batches_of_a_search_for_the_learning_rate_are_progress():
    progress = []

    class Looking(Regressor):
        def loss(self, batch):
            progress.append(describe_loop(self.trainer).progress())
            return super().loss(batch)

    fit(CPU(), Looking(), [LearningRateFinder(1e-6, 1e-3, num_training_steps=5, update_attr=False)], max_steps=1)
    assert len(set(progress)) >= 5
