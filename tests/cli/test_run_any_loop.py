"""`run` and `tune` on scripts without a Trainer, in real processes."""

import json
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

from lightning_gpu_tools.tune.edits import edits_for
from lightning_gpu_tools.tune.messages import Request
from lightning_gpu_tools.tune.runner import Runner

pytestmark = pytest.mark.slow

START = """\
import os, sys, time, torch, weakref
from torch.utils.data import DataLoader
def train(rank=None, samples=160, wait_sec=0.0, fail_at=None):
    model = torch.nn.Linear(1, 1)
    if "RANK" in os.environ or rank is not None:
        spawned = {"init_method": "file://" + os.path.abspath("store"), "rank": rank, "world_size": 2}
        torch.distributed.init_process_group("gloo", **({} if rank is None else spawned))
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    torch.save([], "weights.pt")
    collate = lambda rows: time.sleep(wait_sec) or torch.stack(rows)
    for index, batch in enumerate(DataLoader(torch.rand(samples, 1), 4, collate_fn=collate)):
        assert index != fail_at
        model(batch).sum().backward()
        optimizer.step()
    torch.save(model.state_dict(), "weights.pt")
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    return weakref.ref(model)
"""


@pytest.fixture(autouse=True)
def _one_thread(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def run(code, *launcher):
    Path("train.py").write_text(f'{START}if __name__ == "__main__":\n{textwrap.indent(code, "    ")}\n')
    words = [sys.executable, "-m", "lightning_gpu_tools", "run", "--output-dir", "runs", *launcher, "train.py"]
    done = subprocess.run(words, capture_output=True, text=True, timeout=120, check=False)
    records = [json.loads(each.read_text()) for each in sorted(Path().glob("runs/*/record.json"))]
    assert "stopped watching" not in done.stderr
    assert len(list(Path().glob("runs/*/report.html"))) == len(records)
    return done.returncode, done.stderr, records


def test_each_training_gets_a_verdict_and_its_model_is_freed_with_the_scripts():
    status, output, records = run(
        "assert train()() is None\ntrain(wait_sec=0.02)\nassert 'lightning' not in sys.modules"
    )
    assert (status, output.count("GPUDoctor: Linear finished 40 steps"), len(records)) == (0, 2, 2), output
    assert "input-bound" in [each["finding"]["code"] for each in records[1]["findings"]]
    assert "saw no training" not in output


@pytest.mark.parametrize("at_batch", [0, 9])
def test_a_crash(at_batch):
    status, output, (record,) = run(f"train(fail_at={at_batch})")
    assert (status, record["status"], record["failure"]["place"]) == (1, "failed", "train (train.py, line 13)"), output


@pytest.mark.parametrize(
    ("code", "launcher"),
    [
        ("train()", ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]),
        ("torch.multiprocessing.spawn(train, nprocs=2)", []),
    ],
)
def test_ranks(code, launcher):
    status, output, (record,) = run(code, *launcher)
    assert (status, record["speed"]["global_batch_size"], output.count("finished 40 steps")) == (0, 8, 1), output
    assert "saw no training" not in output


@pytest.mark.parametrize("code", ["pass", "torch.optim.SGD([torch.ones(1)])"])
def test_no_training(code):
    status, output, records = run(code)
    assert (status, output.count("saw no training"), records) == (0, 1, [])


def test_a_watch_in_the_script_is_counted_once_and_its_own_sitecustomize_still_runs(monkeypatch):
    Path("own").mkdir()
    Path("own/sitecustomize.py").write_text("import sys; sys.has_run = True")
    monkeypatch.setenv("PYTHONPATH", "own")
    status, output, records = run("from lightning_gpu_tools import watch\nwith watch(): train()\nassert sys.has_run")
    assert (status, len(records), "saw no training" in output) == (0, 1, False), output


@pytest.mark.parametrize("samples", [400, 400_000])
def test_tune_changes_the_loader_and_keeps_the_scripts_files(samples):
    Path("train.py").write_text(f"{START}train(samples={samples}, wait_sec=0.02)\n")
    Path("weights.pt").write_text("trained")
    with tempfile.TemporaryDirectory() as folder:
        runner = Runner([sys.executable, "train.py"], Path(folder))
        first = runner(Request({}, 5.0 if samples == 400 else 0.5, profiles=True), 100, True)
        script = first.result.script
        second = runner(Request({"num_workers": 4}, 0.5, script.loader_sites), 100, True)
    assert second.timing.samples_per_sec > 1.5 * first.timing.samples_per_sec
    assert (first.result.losses, script.switches) == (second.result.losses, {})
    assert first.result.losses
    assert "num_workers=4" in edits_for({"num_workers": 4, "threads": 1}, script).diff
    assert Path("weights.pt").read_text() == "trained"
