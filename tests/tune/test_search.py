"""The search, on a model of a machine whose speeds are known."""

import math
import random

import pytest

from lightning_gpu_tools import GPUToolsError
from lightning_gpu_tools.core.sizes import GiB, MiB
from lightning_gpu_tools.devices.readings import LoaderSettings
from lightning_gpu_tools.tune import report
from lightning_gpu_tools.tune.messages import Result, Script, Site, Timing
from lightning_gpu_tools.tune.rules.steady import Batch, SteadyWindow
from lightning_gpu_tools.tune.rules.trials import Trial
from lightning_gpu_tools.tune.search import Search
from tests.plain_loop import FakeClock

SWITCHES = {"precision": "bf16-mixed", "tf32": True, "fused": True, "torch.compile": True}
VALUES = {"num_workers": 0, "persistent_workers": False, "prefetch_factor": None, "pin_memory": True}


class Machine:
    """A step of 100 ms, which each of `speedups` shortens, and a loader that takes `load_sec` for a batch."""

    def __init__(self, load_sec=0.0, speedups=(), noise=0.0, seed=0, batches=1e5, results=lambda changes: {}, **more):
        self.load_sec, self.speedups, self.noise, self.batches = load_sec, dict(speedups), noise, batches
        self.results, self.more = results, more
        self.random, self.clock, self.requests = random.Random(seed), FakeClock(), []

    def __call__(self, request, timeout_sec, keeps_ceilings):
        self.requests.append(request)
        changes = request.changes
        compile_sec = self.more.get("compile_sec", 10.0) * ("torch.compile" in changes)
        seconds = 3 + request.steady_sec + compile_sec
        failure = next((text for name, text in self.more.get("failures", {}).items() if name in changes), None)
        if failure == "hangs" or seconds > timeout_sec:
            self.clock.advance(timeout_sec)
            return Trial(changes, failure="hangs", has_timed_out=True, seconds=timeout_sec)
        self.clock.advance(seconds)
        if failure:
            return Trial(changes, failure=failure, seconds=seconds)
        size = changes.get("batch_size", 8)
        step_sec = 0.1 * size / 8 / math.prod(self.speedups.get(name, 1) for name in changes)
        workers = changes.get("num_workers", 0)
        load_sec = self.load_sec * size / 8
        batch_sec = max(step_sec, load_sec / workers) if workers else step_sec + load_sec
        wait_fraction = 1 - step_sec / batch_sec
        batch_sec *= math.exp(self.random.gauss(0, self.noise))
        loader = LoaderSettings(
            workers, 2, False, True, self.more.get("batch_bytes", MiB), self.more.get("stream", False)
        )
        sites = dict.fromkeys(("fit", "trainer", "optimizer"), Site("", 0, "call"))
        values = VALUES | {"threads": 1, "batch_size": 8}
        script = Script(
            "A GPU", False, 1, values, SWITCHES, loader, (Site("", 0, "DataLoader"),), sites, (), self.batches
        )
        timing = Timing(size / batch_sec, batch_sec, compile_sec, wait_fraction, 0.0, 0.1)
        result = Result(script, timing, **{"losses": [1.0], "batch_hashes": [1, 2]} | self.results(changes))
        spare = {name: each - workers * 456 * MiB for name, each in self.more.get("spare", {}).items()}
        return Trial(changes, result, seconds=seconds, **spare)

    def tuned(self, budget_sec=300):
        search = Search(self, budget_sec, cores=8, clock=self.clock)
        search.run()
        self.text = report.as_text(search, None)
        self.found = report.as_json(search, None)
        return {each["setting"]: each["value"] for each in self.found["changes"]}


def test_gains_are_combined_and_the_loader_is_looked_at_again_after_a_faster_step():
    machine = Machine(load_sec=0.35, speedups={"precision": 2, "fused": 1.2})
    tuned = machine.tuned()
    assert tuned.pop("num_workers") >= 9
    assert tuned == {"precision": "bf16-mixed", "fused": True}
    assert machine.found["best_samples_per_sec"] == pytest.approx(8 / (0.1 / 2.4))
    kept = [each["speedup"] for each in machine.found["candidates"] if each["kept"]]
    assert math.prod(kept) == pytest.approx(machine.found["speedup"])
    assert machine.found["baseline_sec"] - machine.found["best_sec"] == pytest.approx(1e5 * (0.45 - 0.1 / 2.4))
    assert [bool(each.changes) for each in machine.requests if each.steady_sec > 2] == [1, 0, 0, 1, 1, 0]


@pytest.mark.parametrize("noise", [0.01, 0.05, 0.15])
def test_noise_alone_is_hardly_ever_called_a_gain(noise):
    assert sum(bool(Machine(noise=noise, seed=seed).tuned()) for seed in range(100)) <= 3


def test_the_interval_holds_the_true_gain():
    held = 0
    for seed in range(100):
        machine = Machine(speedups={"precision": 1.5}, noise=0.04, seed=seed)
        assert "precision" in machine.tuned()
        low, high = machine.found["interval"]
        held += low <= 1.5 <= high
    assert held >= 88


@pytest.mark.parametrize("budget_sec", [6, 20, 45])
def test_it_keeps_its_budget_and_says_what_was_left(budget_sec):
    machine = Machine(load_sec=1.0, speedups={"precision": 2}, failures={"prefetch_factor": "hangs"})
    machine.tuned(budget_sec)
    assert machine.clock() <= budget_sec
    assert "A larger --budget-sec would try" in " ".join(machine.text.split())


def test_a_gain_that_fell_in_a_slow_moment_gets_a_second_look():
    class Unlucky(Machine):
        def __call__(self, request, *args):
            self.speedups["fused"] = 1.5 if any("fused" in each.changes for each in self.requests) else 0.97
            return super().__call__(request, *args)

    machine = Unlucky()
    machine.tuned()
    assert sum("fused" in each.changes for each in machine.requests) > 1


def test_a_trial_that_fails_or_hangs_is_a_row():
    machine = Machine(speedups={"tf32": 1.5, "fused": 2}, failures={"precision": "out of memory", "fused": "hangs"})
    assert machine.tuned() == {"tf32": True}
    assert "out of memory" in machine.text
    assert "hangs" in machine.text


@pytest.mark.parametrize(
    ("batches", "is_kept", "is_tried"), [(1e5, True, True), (1000, False, True), (100, False, False)]
)
def test_compilation_has_to_repay_its_time(batches, is_kept, is_tried):
    machine = Machine(speedups={"torch.compile": 1.3}, batches=batches, compile_sec=30)
    assert ("torch.compile" in machine.tuned()) == is_kept
    assert any("torch.compile" in each.changes for each in machine.requests) == is_tried


@pytest.mark.parametrize(
    ("loss", "is_kept", "shown"),
    [(1.001, True, "loss 1.001, was 1"), (1.2, False, "1 to 1.2"), (math.nan, False, "finite")],
)
def test_a_change_to_rounding_shows_its_loss(loss, is_kept, shown):
    machine = Machine(
        speedups={"precision": 2}, results=lambda changes: {"losses": [loss if "precision" in changes else 1]}
    )
    assert ("precision" in machine.tuned()) == is_kept
    assert shown in machine.text


@pytest.mark.parametrize(("shards", "workers"), [(False, 1), (True, 3)])
def test_workers_that_repeat_a_stream_are_no_gain(shards, workers):
    machine = Machine(load_sec=0.19, stream=True, results=lambda changes: {"asks_which_worker": shards})
    assert machine.tuned() == {"num_workers": workers}
    assert ("repeats data" in machine.text) != shards


@pytest.mark.parametrize(("spare", "most"), [({"spare_ram_bytes": GiB}, 2), ({"spare_shared_bytes": 0.1 * GiB}, 0)])
def test_no_trial_is_started_that_would_use_up_memory(spare, most):
    machine = Machine(load_sec=1.0, batch_bytes=100 * MiB, spare=spare)
    assert machine.tuned().get("num_workers", 0) == most
    assert "would leave too little" in machine.text


def test_a_larger_batch_is_measured_and_never_among_the_changes():
    machine = Machine(speedups={"batch_size": 1.5})
    assert machine.tuned() == {}
    assert machine.found["best_samples_per_sec"] == machine.found["baseline_samples_per_sec"]
    assert "your choice" in machine.text.partition("Changes training:")[2]


def test_a_script_that_cannot_run_twice_is_an_error_and_no_all_clear():
    class Once(Machine):
        def __call__(self, request, *args):
            return (
                Trial({}, failure="failed", output="File exists") if self.requests else super().__call__(request, *args)
            )

    with pytest.raises(GPUToolsError, match=r"(?s)when it is run again.*File exists"):
        Once().tuned()


def test_a_script_that_never_gets_to_its_steps_is_an_error():
    with pytest.raises(GPUToolsError, match="raise --budget-sec"):
        Machine().tuned(2)


def window_of(batches, **options):
    window = SteadyWindow(2.0, **options)
    for each in batches:
        window.add(each)
    return window


def test_the_queue_of_the_warm_up_and_a_compilation_stay_out_of_the_pace():
    queued = [Batch(8, 5.0, is_unusual=True), *[Batch(8, 0.01)] * 8]
    bursts = [Batch(8, 0.37, 0.36), *[Batch(8, 0.01)] * 3] * 20
    timing = window_of(queued + bursts, workers=4, queued_batches=8).timing(math.inf)
    assert (timing.samples_per_sec, timing.wait_fraction) == pytest.approx((80, 0.9))
    assert 4 < timing.warm_up_sec < 5


@pytest.mark.parametrize("batches_per_epoch", [5, 100, 1000])
def test_an_epochs_start_counts_the_same_however_often_it_is_seen(batches_per_epoch):
    epoch = [Batch(8, 0.31, 0.3, 0.3), *[Batch(8, 0.01)] * (batches_per_epoch - 1)]
    timing = window_of(epoch * 50).timing(batches_per_epoch, restart_sec=0.3)
    assert timing.batch_sec == pytest.approx(0.01 + 0.3 / batches_per_epoch)
