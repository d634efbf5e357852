"""MemoryAwareBatchSizeFinder: the size it finds, held against the memory that the real fit then takes."""

import resource

import psutil
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lightning_gpu_tools import BatchDoesNotFitError, MemoryAwareBatchSizeFinder
from lightning_gpu_tools.sizing import trials
from tests import simgpu
from tests.devices import CPU, SimulatedGPU
from tests.ranks import run_ranks
from tests.support import AtBatch, MiB, Regressor, codes, fit, regression_data

FLOATS_IN_A_MIB = MiB // 4


class Hungry(Regressor):
    """Takes `sample_mib` for each sample of a training step, beside weights of `weight_mib`."""

    def __init__(self, sample_mib=1.0, weight_mib=0, validation_sample_mib=0):
        super().__init__(samples=10_000)
        self.sample_mib, self.validation_sample_mib = sample_mib, validation_sample_mib
        self.ballast = nn.ParameterList(nn.Parameter(torch.zeros(FLOATS_IN_A_MIB)) for _ in range(weight_mib))

    def take(self, mib):
        make = torch.ones if self.device.type == "cpu" else torch.empty  # untouched pages are not resident
        return make(int(mib * FLOATS_IN_A_MIB), device=self.device)

    def training_step(self, batch, batch_idx):
        self.activations = self.take(self.step_mib(len(batch[0])))
        return self.loss(batch) + sum(each.sum() for each in self.ballast)

    def on_after_backward(self):
        self.activations = None

    def step_mib(self, samples):
        return samples * self.sample_mib


class HungryValidation(Hungry):
    def validation_step(self, batch, batch_idx):
        self.take(len(batch[0]) * self.validation_sample_mib)

    val_dataloader = Hungry.train_dataloader


def found(device, model, **arguments):
    finder = MemoryAwareBatchSizeFinder(**arguments)
    trainer = fit(device, model, [finder], max_steps=4, limit_val_batches=2, val_check_interval=2)
    assert set(trainer.logger.values("batch_size/chosen")) == {model.batch_size} == {finder.result.batch_size}
    return finder.result


def with_room(gpu, room_mib):
    """A ceiling that leaves that much, whatever the card and its context."""
    held_bytes = []
    # Within a fit: CUDA loads kernels on first use, and Lightning frees cuBLAS's workspaces afterwards.
    fit(gpu, Regressor(), [AtBatch(1, lambda _: held_bytes.append(gpu.own_bytes()))], max_steps=2)
    return held_bytes[0] + room_mib * MiB


@pytest.mark.parametrize("as_share", [False, True], ids=["size", "share"])
def test_the_fit_stays_under_the_ceiling_and_fills_it(gpu, as_share):
    ceiling_bytes, failures = with_room(gpu, 400), gpu.failed_allocations()
    ceiling = ceiling_bytes / gpu.module.mem_get_info(0)[1] if as_share else f"{ceiling_bytes / MiB} MiB"
    result = found(gpu, Hungry(), ceiling=ceiling)
    assert result.limited_by == "device-memory"
    assert 0.9 * 400 < result.batch_size < 400
    assert gpu.peak_bytes() <= ceiling_bytes + (0 if as_share else 12 * MiB)  # CUDA keeps 9 MiB that no process owns
    assert gpu.failed_allocations() == failures
    assert len(result.trials) <= 6
    (chosen,) = [trial for trial in result.trials if trial.batch_size == result.batch_size]
    assert chosen.peak_bytes == pytest.approx(gpu.peak_bytes(), abs=24 * MiB)
    assert chosen.samples_per_sec > 0


def test_gradients_and_optimizer_state_are_counted(gpu):
    ceiling_bytes = with_room(gpu, 400)
    result = found(gpu, Hungry(weight_mib=40), ceiling=ceiling_bytes)
    assert 150 < result.batch_size <= 400 - 4 * 40
    assert gpu.peak_bytes() <= ceiling_bytes + 12 * MiB


def test_validation_is_counted(gpu):
    result = found(gpu, HungryValidation(validation_sample_mib=4), ceiling=with_room(gpu, 400))
    sample_mib = 4 + (gpu.name == "cuda")  # CUDA keeps training's smaller block cached beside validation's
    assert 0.9 * 400 < result.batch_size * sample_mib < 400


def test_memory_that_grows_with_the_square_of_the_batch(gpu):
    class Contrastive(Hungry):
        def step_mib(self, samples):
            return samples**2 / 25

    assert 90 <= found(gpu, Contrastive(), ceiling=with_room(gpu, 400)).batch_size < 100


def test_an_out_of_memory_error_that_comes_anyway_is_survived(gpu):
    class Cliff(Hungry):
        def step_mib(self, samples):
            return 1 if samples <= 50 else 450

    result = found(gpu, Cliff(), ceiling=with_room(gpu, 300))
    assert (result.batch_size in (49, 50), result.limited_by) == (True, "device-memory")
    assert any(trial.peak_bytes is None and not trial.fits for trial in result.trials)
    assert gpu.module.get_per_process_memory_fraction(0) == 1.0


def test_a_share_bounds_the_whole_card_and_a_size_this_process(gpu, machine):
    machine.occupy(0, 4242, 200 * MiB)
    context_mib = simgpu.device.CONTEXT_BYTES / MiB
    for ceiling, own_mib in {"75%": 384 - 200, "200MiB": 200, "8GiB": 512 - 200}.items():
        assert 0.9 < found(gpu, Hungry(), ceiling=ceiling).batch_size / (own_mib - context_mib) < 1


def test_a_context_that_the_driver_hides_is_named_and_kept_free(gpu, machine, said):
    machine.set(0, lists_processes=0)
    machine.occupy(0, 4242, 100 * MiB)
    assert found(gpu, Hungry(), ceiling="300MiB").batch_size < 300 - 116
    assert sum("set aside" in line for line in said) == 1


def test_a_batch_of_one_is_tried_last(gpu):
    model = Hungry(sample_mib=200)
    model.net[1] = nn.Identity()
    assert [trial.batch_size for trial in found(gpu, model, ceiling=with_room(gpu, 300)).trials] == [2, 1]


def test_a_smallest_batch_that_does_not_fit(gpu):
    finder, model = MemoryAwareBatchSizeFinder(with_room(gpu, 100), min_batch_size=128), Hungry()
    with pytest.raises(BatchDoesNotFitError, match="A batch of 128 does not fit") as error:
        fit(gpu, model, [finder])
    assert (codes(finder), error.value.finding.evidence["cause"]) == (["out-of-memory"], "job-too-large")
    assert (finder.result, model.batch_size) == (None, 4)


def test_other_processes_are_named_where_they_are_the_cause(gpu, machine):
    machine.occupy(0, 4242, 400 * MiB)
    with pytest.raises(BatchDoesNotFitError, match="Other processes hold 400 MiB") as error:
        fit(gpu, Hungry(), [MemoryAwareBatchSizeFinder(min_batch_size=128)])
    assert error.value.finding.evidence["cause"] == "other-processes"


def test_a_device_that_does_not_report_memory_keeps_its_batch_size(gpu, machine, monkeypatch):
    monkeypatch.delattr(simgpu.device, "mem_get_info")
    finder, model = MemoryAwareBatchSizeFinder(), Regressor()
    with pytest.warns(UserWarning, match="doesn't report its memory"):
        fit(gpu, model, [finder])
    assert (finder.result, model.batch_size) == (None, 4)


def _on_the_cpu():
    fit(CPU(), Regressor(), max_steps=1)
    ceiling_bytes = CPU().own_bytes() + 600 * MiB
    result = found(CPU(), Hungry(), ceiling=ceiling_bytes)
    return result, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / ceiling_bytes


def test_on_the_cpu_resident_memory_stays_under_the_ceiling_even_in_trials():
    ((result, share_of_ceiling),) = run_ranks(_on_the_cpu, ranks=1)
    assert result.limited_by == "device-memory"
    assert 0.75 * 600 < result.batch_size < 600
    assert share_of_ceiling <= 1


class Images(Dataset):
    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        return torch.ones(MiB // 4, dtype=torch.uint8), *regression_data(1)[0]


def _with_loader_workers(device):
    class Loaded(Regressor):
        def on_before_batch_transfer(self, batch, _):
            return batch[1:]

        def train_dataloader(self):
            return DataLoader(Images(), batch_size=self.batch_size, num_workers=2, prefetch_factor=4)

    fit(device, Regressor(), max_steps=1)
    host_ceiling = psutil.Process().memory_full_info().pss + 200 * MiB
    return found(device, Loaded(), host_ceiling=host_ceiling)


def test_the_batches_that_loader_workers_hold_count_against_the_host_ceiling(on_ranks):
    (result,) = on_ranks(_with_loader_workers, ranks=1)
    assert result.limited_by == "host-memory"
    assert 30 < result.batch_size <= 200 / (2 * 4 * 0.25)


def _tightest_rank_decides(device):
    class Uneven(Hungry):
        def step_mib(self, samples):
            self.all_gather(torch.ones(1, device=self.device))  # unequal numbers of trials would hang here
            return samples * (1, 3)[self.global_rank]

    baseline = MemoryAwareBatchSizeFinder(max_batch_size=2)  # the ranks may share a card, with each other and with us
    fit(device, Regressor(), [baseline], max_steps=1, ranks=2)
    finder = MemoryAwareBatchSizeFinder(
        baseline.result.trials[0].peak_bytes + (300 + torch.distributed.get_rank()) * MiB
    )
    trainer = fit(device, Uneven(), [finder], max_steps=2, ranks=2)
    return finder.result, trainer.train_dataloader.batch_size


def test_under_ddp_the_tightest_rank_decides_for_all(on_ranks):
    first, second = on_ranks(_tightest_rank_decides)
    assert first == second
    assert 65 < first[0].batch_size == first[1] < 110


def _one_rank_runs_out_before_a_collective():
    class Cliff(Hungry):
        def training_step(self, batch, batch_idx):
            self.take(600 if len(batch[0]) > 8 and self.global_rank == 1 else 1)
            return self.loss(batch) + self.all_gather(torch.ones(1, device=self.device)).sum()

    trials._STUCK_RANKS_TIMEOUT_SEC = 0.1
    fit(SimulatedGPU(), Cliff(), [MemoryAwareBatchSizeFinder()], ranks=2)


def test_a_rank_that_runs_out_does_not_wait_for_ever_on_ranks_that_wait_for_it(new_machine):
    with pytest.raises(AssertionError, match="Rank 1 ran out of memory in a trial at batch size"):
        run_ranks(_one_rank_runs_out_before_a_collective, machines=[new_machine()])


def _sharing_a_card():
    finder = MemoryAwareBatchSizeFinder()
    fit(SimulatedGPU(), Hungry(), [finder], max_steps=2, **simgpu.trainer_args([0, 0]))
    return finder.result.batch_size


def test_ranks_on_one_card_share_its_ceiling(new_machine):
    size, _ = run_ranks(_sharing_a_card, machines=[new_machine()])
    assert 0.85 < 2 * size / (0.9 * 512 - 32) < 1
