"""A finding names the user's line. The stack is sampled only once there is trouble, and only for a while."""

import json
import os
import sys
import threading
import time
import zlib
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from torch.utils.data import DataLoader, Dataset

from lightning_gpu_tools import GPUDoctor, ThroughputMeter
from lightning_gpu_tools.core.code_line import CodeLine, location, quotable
from lightning_gpu_tools.runtime.stack_sampler import StackSampler
from lightning_gpu_tools.throughput import costly_lines, windows
from lightning_gpu_tools.throughput.rates import Tally
from lightning_gpu_tools.throughput.rules import slowdown, syncs
from lightning_gpu_tools.throughput.rules.bottleneck import GPULoad, SpeedWindow
from tests.backends import CPU
from tests.support import AtBatch, Regressor, Working, codes, fit, training_state

pytestmark = pytest.mark.filterwarnings(r"ignore:\[(device-sync|slowing-down)\]")


def marked(name):
    lines = Path(__file__).read_text().splitlines()
    return f"test_lines.py:{next(number for number, each in enumerate(lines, 1) if each.endswith(f'# {name}'))}"


def only(callback, code):
    (finding,) = [each for each in callback.findings if each.code == code]
    return finding


def is_sampling():
    return any(each.name == "lightning-gpu-tools-stacks" for each in threading.enumerate())


class Slow(Dataset):
    def __init__(self, samples=160, slow_ranks=(0,)):
        self.samples, self.slow_ranks = samples, slow_ranks

    def __len__(self):
        return self.samples

    def __getitem__(self, index):
        if int(os.environ.get("LOCAL_RANK", 0)) in self.slow_ranks:
            time.sleep(0.002)
            time.sleep(0.008)  # loads
        return torch.full((8,), index / 100), torch.tensor(0.0)


def test_the_line_of_a_loader_and_its_share(device, no_charts):
    watched = fit(device, Regressor(), [doctor := GPUDoctor()], DataLoader(Slow(), 4), log_every_n_steps=1000)
    finding = only(doctor, "input-bound")
    assert finding.evidence["location"] == marked("loads")
    assert 0.55 < finding.evidence["line_fraction"] < 0.92
    assert f"of the wait is in {marked('loads')}, `time.sleep(0.008)`." in finding.message
    assert "tune" not in finding.advice
    assert training_state(watched) == training_state(fit(device, Regressor(), [], DataLoader(Slow(slow_ranks=()), 4)))


def _line_of_the_slow_rank(device):
    fit(device, Regressor(), [meter := ThroughputMeter()], DataLoader(Slow(320, slow_ranks=[1]), 4), ranks=2)
    return [each.evidence for each in meter.findings if each.code == "input-bound"]


@pytest.mark.slow
def test_the_line_comes_from_the_rank_that_waits(on_ranks):
    (evidence,), _ = on_ranks(_line_of_the_slow_rank)
    assert (evidence["rank"], evidence["location"]) == (1, marked("loads"))


def test_a_wait_for_workers_names_no_line_and_points_to_tune():
    fit(CPU(), Regressor(), [meter := ThroughputMeter()], DataLoader(Slow(), 4, num_workers=1))
    finding = only(meter, "input-bound")
    assert finding.evidence["location"] is None
    assert "lightning-gpu-tools tune" in finding.advice


def test_a_line_that_comes_after_its_finding_revises_it(monkeypatch, said):
    monkeypatch.setattr(windows, "WINDOW_SEC", 0.6)
    monkeypatch.setattr(costly_lines, "_SAMPLED_SEC", 0.8)
    with pytest.warns(UserWarning, match="input-bound") as caught:
        fit(CPU(), Regressor(), [meter := ThroughputMeter()], DataLoader(Slow(240), 4))
    assert ["test_lines" in str(each.message) for each in caught if "[input-bound]" in str(each.message)] == [False]
    assert only(meter, "input-bound").evidence["location"] == marked("loads")
    assert sum(marked("loads") in each for each in said) == 1


def test_sampling_begins_with_the_trouble_and_stops(monkeypatch):
    monkeypatch.setattr(costly_lines, "_SAMPLED_SEC", 0.3)
    usual_sec = sys.getswitchinterval()
    seen = []

    class Looking(Callback):
        def on_train_batch_start(self, *_):
            seen.append((is_sampling(), sys.getswitchinterval() == usual_sec))

    fit(CPU(), Working(CPU(), 0.02, samples=160), [ThroughputMeter(), Looking()])
    assert set(seen) == {(False, True)}
    fit(CPU(), Regressor(), [ThroughputMeter(), Looking()], DataLoader(Slow(240), 4))
    assert (True, False) in seen
    assert set(seen[-5:]) == {(False, True)}


def test_an_error_ends_the_sampling():
    def fail_if_sampling(trainer):
        raise ValueError(is_sampling())

    with pytest.raises(ValueError, match="True"):
        fit(CPU(), Regressor(), [ThroughputMeter(), AtBatch(30, fail_if_sampling)], DataLoader(Slow(), 4))
    assert not is_sampling()


class SlowHooks(Callback):
    def __init__(self, batch_sec=0.0, epoch_sec=0.0):
        self.batch_sec, self.epoch_sec = batch_sec, epoch_sec

    def on_train_batch_end(self, *_):
        time.sleep(self.batch_sec)  # after a batch

    def on_train_epoch_end(self, *_):
        time.sleep(self.epoch_sec)  # after an epoch


@pytest.mark.parametrize(
    ("hooks", "samples", "epochs", "line"),
    [(SlowHooks(batch_sec=0.015), 520, 1, "after a batch"), (SlowHooks(epoch_sec=0.3), 16, 8, "after an epoch")],
)
def test_the_line_of_a_hook(hooks, samples, epochs, line):
    fit(CPU(), Regressor(samples=samples), [meter := ThroughputMeter(), hooks], max_epochs=epochs)
    finding = only(meter, "hooks-heavy")
    assert finding.evidence["location"] == marked(line)
    assert "profiler" not in finding.advice


@pytest.mark.slow
def test_the_line_that_has_grown(monkeypatch):
    monkeypatch.setattr(slowdown, "MIN_LASTING_SEC", 1.0)

    class Growing(Regressor):
        def training_step(self, batch, batch_idx):
            time.sleep(0.008)
            time.sleep(0.04 * (batch_idx > 150))  # grows
            return self.loss(batch)

    fit(CPU(), Growing(samples=4 * 290), [meter := ThroughputMeter()])
    finding = only(meter, "slowing-down")
    assert finding.evidence["location"] == (None if finding.evidence["cause"] else marked("grows"))


def test_pure_python_is_not_blamed_on_the_next_call_that_gives_up_the_gil():
    block = bytes(100_000)

    def step():
        sum(each * each for each in range(40_000))  # computes
        zlib.crc32(block)  # gives up the GIL and keeps the core, which a sleep on a busy machine would not

    sampler = StackSampler(lambda: "step")
    until_sec = time.monotonic() + 0.6
    while time.monotonic() < until_sec:
        step()
    sampler.stop()
    first = sampler.lines({"step"})[0]
    assert (first.location, first.share > 0.7) == (marked("computes"), True)


def test_a_forked_worker_gets_the_usual_switch_interval():
    usual_sec = sys.getswitchinterval()
    sampler = StackSampler(lambda: "step")
    while sys.getswitchinterval() == usual_sec:
        time.sleep(0.001)
    loader = DataLoader([0], num_workers=1, collate_fn=lambda _: sys.getswitchinterval())
    assert list(loader) == [usual_sec]
    sampler.stop()


def test_a_quoted_line_has_no_secrets_and_no_path_of_the_machine(tmp_path):
    assert quotable('  get("https://host/data?token=0123456789", "#1")  # it\'s slow\n') == 'get("...", "#1")'
    assert location(str(tmp_path / "src/data.py"), 3) == "src/data.py:3"
    assert location("/home/someone/data.py", 3) == "data.py:3"


class Syncing(Working):
    """The GPU works for 20 ms in a step, and then the host does for `host_sec`."""

    def __init__(self, device, read, host_sec):
        super().__init__(device, 0.02, samples=4 * 130)
        self.read, self.host_sec = read, host_sec

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.read(loss.detach())
        time.sleep(self.host_sec)
        return loss


def _item(loss):
    return [loss.item()]  # item


def _cpu(loss):
    return loss.cpu()  # cpu


def _print(loss):
    print(loss)  # print


def _branch(loss):
    if loss > 1e9:  # branch
        raise ValueError


def _synchronize(loss):
    torch.accelerator.synchronize()  # synchronize


@pytest.mark.parametrize(
    "read", [_item, *(pytest.param(each, marks=pytest.mark.slow) for each in (_cpu, _print, _synchronize, _branch))]
)
def test_the_line_that_waits_for_the_gpu(gpu, read):
    if read is _branch and sys.version_info < (3, 11):
        pytest.skip("any loop gives up the GIL at such a jump")
    fit(gpu, Syncing(gpu, read, host_sec=0.012), [meter := ThroughputMeter()])
    evidence = json.loads(json.dumps(only(meter, "device-sync").evidence))
    assert (evidence["count"], evidence["location"]) == (1, marked(read.__name__[1:]))
    assert 1.2 < evidence["speedup"] <= 2


def _work_on_the_host(loss):
    rows = [each for each in range(300_000) if each % 2]
    torch.tensor(rows).to(torch.float16)


@pytest.mark.slow
def test_a_gpu_that_idles_without_a_wait_has_no_device_sync(gpu):
    fit(gpu, Syncing(gpu, _work_on_the_host, host_sec=0.015), [meter := ThroughputMeter()])
    assert "device-sync" not in codes(meter)


@pytest.mark.parametrize(
    ("busy", "waiting", "speedup"), [(0.6, 0.5, 1 / 0.6), (0.3, 0.2, 1 / 0.8), (0.95, 0.9, None), (0.3, 0.05, None)]
)
def test_a_wait_costs_the_lesser_of_itself_and_the_idle_time(busy, waiting, speedup):
    window = SpeedWindow(Tally(steps=100, training_sec=10.0), None, [GPULoad(busy, 10.0, True)], None)
    finding = syncs.device_sync(window, [CodeLine("train.py:7", "loss.item()", "forward", 1.0, waiting)])
    assert (finding and finding.evidence["speedup"]) == (speedup and pytest.approx(speedup))
