"""`watch()` on loops of the script's own: what it counts, what it finds, and the promises for watchers."""

import gc
import json
import math
import os
import pickle
import random
import threading
import time
import weakref
from contextlib import nullcontext, suppress
from itertools import islice
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import optimizer as optimizers
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch.utils.data import DataLoader, DistributedSampler
from torch.utils.flop_counter import FlopCounterMode
from torch.utils.tensorboard import SummaryWriter

from lightning_gpu_tools import GPUDoctor, NaNGuard, ThroughputMeter, watch
from lightning_gpu_tools.cli.main import main
from tests.backends import CPU
from tests.ranks import run_ranks
from tests.support import Recorder, Regressor, as_bytes, codes, fit, lines_with, regression_data, slow_loader

pytestmark = pytest.mark.usefixtures("no_charts")
FLOPS_OF_A_SAMPLE = 2 * (2 * 8 * 16 + 3 * 16)


class Net(nn.Sequential):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Linear(16, 1))


class Job:
    def __init__(self, device="cpu", **options):
        self.device = device
        self.model = Net().to(device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), **options)

    def loss(self, batch):
        inputs, targets = (each.to(self.device) for each in batch)
        return (self.model(inputs).squeeze(1) - targets).square().mean()

    def step(self):
        self.optimizer.step()
        self.optimizer.zero_grad()

    def train(self, batches):
        for batch in batches:
            self.loss(batch).backward()
            self.step()

    def state(self):
        return list(map(as_bytes, self.model.state_dict().values())), torch.rand(1).item(), random.random()


def loader(batches=24, size=4, **options):
    return DataLoader(regression_data(batches * size), size, **options)


def record_of(run):
    return json.loads((run.run_dir / "record.json").read_text())


def plain(job):
    for _ in range(2):
        job.train(loader(shuffle=True))


def accumulating(job):
    for index, batch in enumerate(loader(144), 1):
        job.loss(batch).backward()
        if index % 3 == 0:
            job.step()


def fetching_a_step_at_once(job):
    batches = iter(loader(144))
    while group := list(islice(batches, 3)):
        for batch in group:
            job.loss(batch).backward()
        job.step()


def zipping(job):
    for one, other in zip(loader(48), loader(48, 6), strict=True):
        (job.loss(one) + job.loss(other)).backward()
        job.step()


def with_two_optimizers(job):
    other = Job(job.device)
    for batch in loader(48):
        job.train([batch])
        other.train([batch])


def accumulating_on_a_new_dataset(job):
    for _ in range(2):
        for index, batch in enumerate(loader(72), 1):
            job.loss(batch).backward()
            if index % 3 == 0:
                job.step()


def with_a_forward_pass_between_two_fetches(job):
    ones, others = iter(loader(48)), iter(loader(48, 6))
    for _ in range(48):
        (job.loss(next(ones)) + job.loss(next(others))).backward()
        job.step()


def with_several_steps_on_a_batch(job):
    for batch in loader(48):
        job.train([batch] * 3)


def with_a_closure(job):
    for batch in loader(48):
        job.optimizer.step(lambda batch=batch: job.loss(batch).backward())


def _evaluate(job, batches, inside):
    with nullcontext() if inside else torch.inference_mode():
        for batch in batches:
            with torch.no_grad():
                job.loss(batch)
                time.sleep(0.001)


def evaluating(job):
    training, validation = loader(), loader(9, 7)
    _evaluate(job, validation, inside=True)
    next(iter(training))
    for inside in (True, False):
        job.train(training)
        _evaluate(job, validation, inside)
        _evaluate(job, training, inside=False)


def evaluating_within_steps(job):
    validation = loader(9, 7)
    for index, batch in enumerate(loader(48)):
        if index in (1, 2, 20):
            _evaluate(job, islice(validation, 5), inside=index == 20)
        job.train([batch])


def with_its_own_dispatch_mode(job):
    for batch in loader(48):
        with FlopCounterMode(display=False) as counter:
            job.train([batch])
        assert counter.get_total_flops() == 4 * FLOPS_OF_A_SAMPLE


# Each takes 48 steps. With its global batch, and how often the model sees a sample.
LOOPS = {
    plain: (4, 1),
    accumulating: (12, 1),
    fetching_a_step_at_once: (12, 1),
    zipping: (10, 1),
    with_two_optimizers: (4, 2),
    accumulating_on_a_new_dataset: (12, 1),
    with_a_forward_pass_between_two_fetches: (10, 1),
    with_several_steps_on_a_batch: (4, 3),
    with_a_closure: (4, 1),
    evaluating: (4, 1),
    evaluating_within_steps: (4, 1),
    with_its_own_dispatch_mode: (4, 1),
}


@pytest.mark.parametrize("loop", LOOPS)
def test_it_counts_and_changes_nothing(device, loop):
    def run(watching):
        random.seed(0)
        with watching as watched:
            loop(job := Job(device.name))
        return watched, job.state()

    watched, state = run(watch())
    assert state == run(nullcontext())[1]
    record = record_of(watched)
    speed = record["speed"]
    size, passes = LOOPS[loop]
    assert (record["name"], record["status"], record["last_step"], record["unwatched"]) == ("Net", "finished", 48, [])
    assert speed["global_batch_size"] == size
    assert speed["tflops_per_device"] * 1e12 / speed["samples_per_sec"] == pytest.approx(passes * FLOPS_OF_A_SAMPLE)
    assert record["time_sec"]["validation"] > 0.005 or loop not in (evaluating, evaluating_within_steps)
    assert "ended-early" not in codes(watched)
    assert not is_in_torch_dispatch_mode()  # or torch.compile would skip all later code


def test_a_loop_without_a_loader_gets_what_can_be_seen_and_is_told_the_rest(said):
    with watch(total_steps=120, loggers=[logger := Recorder()]) as run:
        job, batches = Job(), list(loader(120))
        job.train(batches[:1])
        _evaluate(job, batches, inside=True)
        job.train(batches[1:])
    speed = record_of(run)["speed"]
    assert (speed["samples_per_sec"], speed["data_wait_fraction"], record_of(run)["last_step"]) == (None, None, 120)
    assert speed["tflops_per_device"] * 1e9 * speed["step_time_ms"] == pytest.approx(4 * FLOPS_OF_A_SAMPLE)
    assert logger.steps("throughput/eta_sec") == [49, 99, 119]
    assert len(lines_with(said, "With no DataLoader")) == 1


def test_a_slow_loader_is_named_with_its_line_and_the_records_serve_the_commands(capsys):
    with watch("runs", tokens_fn=lambda batch: batch[0].numel()) as run:
        Job().train(slow_loader(240, 0.02))
    assert run.findings[0].code == "input-bound"
    assert "support.py" in run.findings[0].evidence["location"]
    speed = record_of(run)["speed"]
    assert speed["tokens_per_sec"] == pytest.approx(8 * speed["samples_per_sec"])
    with watch("runs"):
        plain(Job())
    for command, shown in (
        ("report", "Net finished 48"),
        ("compare", "input-bound"),
        ("estimate --gpu A100 --from", "A100"),
    ):
        assert main([*command.split(), "runs"]) == 0
        assert shown in capsys.readouterr().out


def test_what_follows_the_loop_is_no_part_of_it():
    with watch() as run:
        job = Job()
        for _ in range(3):
            job.train(islice(loader(), 20))
        time.sleep(1.5)
    assert sum(record_of(run)["time_sec"].values()) < 1.4
    assert "hooks-heavy" not in codes(run)


@pytest.mark.parametrize("bad_batch", [0, 7])
def test_the_first_non_finite_update_with_advice_that_needs_no_trainer(device, bad_batch):
    batches = loader()
    batches.dataset.tensors[1][4 * bad_batch] = math.nan
    with pytest.warns(UserWarning, match="non-finite"), watch() as run:
        Job(device.name).train(batches)
    finding = run.findings[0]
    assert (finding.code, finding.evidence["step"]) == ("non-finite-gradient", bad_batch)
    assert "NaNGuard" not in finding.advice


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("overflows", "expected"), [({9}, []), (set(range(4, 96, 3)), ["updates-dropped"])])
@pytest.mark.filterwarnings(r"ignore:\[updates-dropped")
def test_a_scalers_overflows_are_steps_and_no_fault(fused, overflows, expected):
    job, scaler = Job(fused=fused), torch.amp.GradScaler("cpu", growth_interval=2)
    with watch() as run:
        for index, batch in enumerate(loader(96)):
            scaler.scale(job.loss(batch) * (math.inf if index in overflows else 1)).backward()
            scaler.step(job.optimizer)
            scaler.update()
            job.optimizer.zero_grad()
    assert [each.code for each in run.findings if each.severity != "info"] == expected
    assert (record_of(run)["last_step"], record_of(run)["speed"]["global_batch_size"]) == (96, 4)


@pytest.mark.parametrize("at_batch", [0, 9])
def test_the_cause_of_a_crash(gpu, at_batch):
    def crash():
        job = Job(gpu.name)
        for index, batch in enumerate(loader()):
            torch.empty((1 << 42) * (index == at_batch), device=gpu.name)
            job.train([batch])

    with pytest.raises(torch.OutOfMemoryError), watch() as run:
        crash()
    assert (record_of(run)["status"], codes(run)[0]) == ("failed", "out-of-memory")
    assert traces() == []


def traces():
    found = [each.name for each in threading.enumerate() if "gpu-tools" in each.name]
    found += [*optimizers._global_optimizer_pre_hooks, *optimizers._global_optimizer_post_hooks]
    return found + [each for each in [DataLoader.__iter__] if hasattr(each, "__wrapped__")]


def test_it_leaves_nothing_and_holds_nothing(device):
    job, batches = Job(device.name), loader(num_workers=1)
    with watch():
        job.train(islice(unfinished := iter(batches), 5))
        pickle.dumps((job.model, job.optimizer, batches))
        job.train(islice(dropped := iter(batches), 5))
        workers = dropped._workers
        del dropped
        assert not workers[0].is_alive()
    assert traces() == []
    assert "_next_data" not in vars(unfinished)
    assert len(list(unfinished)) == 19
    weight = weakref.ref(job.model[0].weight)
    del job
    gc.collect()
    assert weight() is None


def test_it_never_waits_for_the_gpu_and_times_the_device(gpu):
    def waits(watching):
        job, counts = Job(gpu.name), []
        with gpu.counting_waits() as counter, watching as run:
            for batch in loader(70):
                gpu.work(0.02)
                job.loss([each.to(gpu.name, non_blocking=True) for each in batch]).backward()
                job.step()
                counts.append(counter.count())
        return run, counts[-1] - counts[1]

    run, count = waits(watch())
    assert count == waits(nullcontext())[1]
    record = record_of(run)
    assert record["speed"]["step_time_ms"] == pytest.approx(20, rel=0.15)
    assert "compute-bound" in codes(run)
    assert record["gpus"][0]["memory_used_mib"]
    assert "transfer" not in record["time_sec"]


def test_each_model_of_a_sweep_gets_its_run():
    shared = loader()
    with watch("runs"):
        for each in (shared, shared, loader()):
            Job().train(each)
    assert not any("ended-early" in each.read_text() for each in Path("runs").glob("*/record.json"))
    assert [json.loads(each.read_text())["last_step"] for each in Path("runs").glob("*/record.json")] == [24] * 3


def test_many_short_runs_end_the_watching(said):
    with watch("runs"):
        for _ in range(8):
            Job().train(loader(12))
    assert (len(list(Path("runs").iterdir())), len(lines_with(said, "stops here"))) == (5, 1)


def test_a_pass_that_began_before_the_block_is_followed():
    batches = iter(kept := loader())
    with watch() as run:
        Job().train(batches)
    assert (record_of(run)["last_step"], record_of(run)["speed"]["global_batch_size"]) == (len(kept), 4)


def test_an_error_that_the_script_catches_is_mentioned():
    job = Job()
    with watch() as run, suppress(ZeroDivisionError):
        for index, batch in enumerate(loader()):
            (job.loss(batch) * (1 / (9 - index))).backward()
            job.step()
    assert [each.evidence["step"] for each in run.findings if each.code == "ended-early"] == [9]


def test_a_trainer_is_left_to_its_callback(said):
    with watch("runs") as run:
        fit(CPU(), Regressor(), [GPUDoctor("runs")])
    assert (run.run_dir, len(list(Path("runs").iterdir())), len(lines_with(said, "finished 16 steps"))) == (None, 1, 1)


def test_it_says_if_it_saw_no_training(said):
    with watch() as run:
        list(loader())
    assert (run.run_dir, run.findings, len(lines_with(said, "saw no training"))) == (None, [], 1)


def test_its_own_failure_is_one_warning():
    with (
        pytest.warns(UserWarning, match="ThroughputMeter has stopped watching"),
        watch(batch_size_fn=lambda _: 1 / 0) as run,
    ):
        plain(Job())
    assert (record_of(run)["last_step"], record_of(run)["unwatched"]) == (48, ["ThroughputMeter"])


def test_a_summary_writer_gets_the_metrics_and_anything_else_is_refused():
    with SummaryWriter("board") as writer, watch(loggers=[writer]):
        plain(Job())
    assert b"throughput/samples_per_sec" in next(Path("board").iterdir()).read_bytes()
    with pytest.raises(ValueError, match="loggers"):
        watch(loggers=["tensorboard"])


def _train_with(fabric, apart):
    job = Job()
    if apart:
        job.model, job.optimizer = fabric.setup_module(job.model), fabric.setup_optimizers(job.optimizer)
    else:
        job.model, job.optimizer = fabric.setup(job.model, job.optimizer)
    for batch in fabric.setup_dataloaders(loader()):
        fabric.backward(job.loss(batch))
        job.step()


@pytest.mark.parametrize("apart", [False, True])
def test_under_fabric_the_doctor_works_and_the_others_say_that_they_do_not(apart):
    callbacks = [doctor := GPUDoctor("runs"), NaNGuard(), ThroughputMeter()]
    with pytest.warns(UserWarning, match="does nothing under Fabric") as caught:
        _train_with(Fabric(accelerator="cpu", callbacks=callbacks, loggers=[logger := Recorder()]), apart)
    gc.collect()
    assert sum("under Fabric" in str(each.message) for each in caught) == 2
    record = record_of(doctor)
    assert (record["name"], record["status"], record["last_step"]) == ("Net", "finished", 24 - apart)
    assert logger.values("throughput/samples_per_sec")
    assert record["speed"]["global_batch_size"] == 4
    assert traces() == []


def _ddp(folder, fault):
    rank = int(os.environ["LOCAL_RANK"])
    dist.init_process_group("gloo", rank=rank, world_size=2)
    states = []
    for watching in (nullcontext(), watch(folder) if fault != "unwatched" or rank == 0 else nullcontext()):
        random.seed(0)
        job = Job()
        job.model = DistributedDataParallel(job.model, broadcast_buffers=False)
        data = regression_data(8 * 60)
        sampler = None if fault == "duplicate-data" else DistributedSampler(data)
        with watching as run:
            for batch in islice(DataLoader(data, 4, sampler=sampler), 60):
                time.sleep(0.03 * (fault == "straggler" and rank == 1 and bool(states)))
                job.train([batch])
                if fault == "replicas-diverged" and rank:
                    job.model.module[0].bias.data += 0.1
        states.append(job.state())
    assert states[0] == states[1]
    return run and (run.findings, record_of(run))


@pytest.mark.slow
@pytest.mark.parametrize("fault", [None, "straggler", "duplicate-data", "replicas-diverged", "unwatched"])
def test_ranks(tmp_path, fault):
    (findings, record), _ = run_ranks(_ddp, tmp_path / "runs", fault)
    found = {each.code: each.evidence for each in findings if each.severity != "info"}
    if fault == "unwatched":
        assert (record["watched_one_rank"], record["speed"]["samples_per_sec"]) == (True, None)
        return
    assert record["speed"]["global_batch_size"] == 8
    assert found.keys() - {"straggler"} == {fault} - {None, "straggler"}
    assert fault != "straggler" or found[fault]["rank"] == 1
