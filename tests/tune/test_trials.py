"""Real trials: each is a new process of a script."""

import gzip
import json
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import psutil
import pytest

from lightning_gpu_tools.cli.main import main
from lightning_gpu_tools.devices import host_memory
from lightning_gpu_tools.devices.readings import Capacity
from lightning_gpu_tools.tune.messages import Request
from lightning_gpu_tools.tune.rules import checks
from lightning_gpu_tools.tune.runner import Runner
from tests.scripts import REPOSITORY

pytestmark = pytest.mark.slow

START = """\
import os, time, torch, lightning as L
from pathlib import Path
from torch.utils.data import DataLoader, Dataset, IterableDataset
class Rows(Dataset):
    def __init__(self, samples=100_000, wait_sec=0.002):
        self.samples, self.wait_sec = samples, wait_sec
    def __len__(self):
        return self.samples
    def __getitem__(self, index):
        time.sleep(self.wait_sec)
        return torch.full((3, 4, 4), index / self.samples)
class Net(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.first, self.wide = torch.nn.Conv2d(3, 3, 2), torch.nn.Linear(3, 4096)
    def training_step(self, batch, batch_idx):
        return self.wide(self.first(batch)).square().mean()
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
"""
FIT = 'L.Trainer(accelerator="cpu", max_epochs=1).fit(Net(), DataLoader(Rows(), 8))'


def write(code, definitions=""):
    main_block = textwrap.indent(textwrap.dedent(code).strip(), "    ")
    Path("train.py").write_text(f'{START}{textwrap.dedent(definitions)}\nif __name__ == "__main__":\n{main_block}\n')


def left_running():
    """Processes that began in this test's folder."""
    found = []
    for each in psutil.process_iter(["cwd", "status", "cmdline"]):
        is_here = each.info["cwd"] == os.getcwd() and each.info["status"] != psutil.STATUS_ZOMBIE
        found += [each] if is_here and "train.py" in (each.info["cmdline"] or ()) else []
    return found


def files():
    return {str(each): each.read_bytes() for each in Path().rglob("*") if each.is_file() and each.parts[0] != "cache"}


@pytest.fixture(autouse=True)
def _one_thread(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture
def trial():
    with tempfile.TemporaryDirectory() as folder:
        runners = {}

        def run(changes=(), sites=(), *, before=(), after=(), timeout_sec=100, **options):
            command = (sys.executable, *before, "train.py", *after)
            run.runner = runners.setdefault(command, Runner(command, Path(tempfile.mkdtemp(dir=folder))))
            finished = run.runner(Request(dict(changes), 0.5, sites, **options), timeout_sec, True)
            assert left_running() == []
            return finished

        yield run


def test_it_profiles_workers_and_a_change_reaches_only_the_training_loader(trial):
    write(
        """
        validation = DataLoader(Rows(8), 8)
        training = DataLoader(Rows(), 8, shuffle=True, num_workers=1)
        assert validation.num_workers == 0
        L.Trainer(accelerator="cpu", max_epochs=2).fit(Net(), training)
        """
    )
    first = trial(profiles=True)
    profile, script = first.result.profile, first.result.script
    assert (str(profile.loader_lines[0]), script.batches) == ("train.py:10, `time.sleep(self.wait_sec)`", 25_000)
    assert profile.loader_lines[0].share > 0.5
    assert not first.result.loads_faster_again
    assert {name for name, _ in profile.modules} == {"first (Conv2d)", "wide (Linear)"}
    assert "aten::addmm" in dict(profile.operators)
    assert json.loads(gzip.decompress(trial.runner.trace.read_bytes()))["traceEvents"]
    assert 30 < first.timing.samples_per_sec < 500

    changes = {"num_workers": 3, "threads": 2, "fused": True, "channels_last": True, "precision": "bf16-mixed"}
    second = trial(changes, script.loader_sites, skipped_samples=800)
    changed = second.result.script
    assert (changed.loader.workers, changed.values["threads"], list(changed.switches)) == (3, 2, [])
    assert second.result.batch_hashes == first.result.batch_hashes
    losses = checks.compared_losses(second, [first])
    assert losses.after != losses.before == pytest.approx(losses.after, rel=0.02)


def test_a_resume_reads_and_nothing_is_written_or_run_after_the_fit(trial):
    write(
        """
        from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
        from lightning_gpu_tools import GPUDoctor
        saving = ModelCheckpoint("saved", every_n_train_steps=1, save_last=True)
        callbacks = [saving, LearningRateMonitor(), GPUDoctor()]
        epochs = 1000 if Path("trained").exists() else 1
        trainer = L.Trainer(accelerator="cpu", max_epochs=epochs, callbacks=callbacks)
        try:
            trainer.fit(Saving(), DataLoader(Rows(32), 8), ckpt_path="last")
        finally:
            Path("trained").write_text(str(time.time()))
        """,
        """
        import shutil, threading
        from torch import save
        LOG = open("log.txt", "a")
        class Saving(Net):
            def on_train_epoch_end(self):
                torch.save(self.state_dict(), "weights.pt")
                self.trainer.save_checkpoint("own.ckpt")
                assert self.trainer.checkpoint_callback.dirpath
                save([self.current_epoch], "by_name.pt")
                shutil.copy("by_name.pt", f"copy{self.current_epoch}.pt")
                Path(f"copy{self.current_epoch - 1}.pt").unlink(missing_ok=True)
                (thread := threading.Thread(target=Path("by_thread").write_text, args=[str(time.time())])).start()
                thread.join()
                print(self.current_epoch, file=LOG, flush=True)
                os.makedirs(f"epochs/{self.current_epoch}", exist_ok=True)
                self.logger.experiment.add_text("note", "text")
                print(self.current_epoch, file=open("notes.txt", "a"))
        """,
    )
    subprocess.run([sys.executable, "train.py"], check=True, capture_output=True)
    before = files()
    assert trial().result.script.batches == 999 * 4
    assert (files(), os.listdir("epochs")) == (before, ["0"])


@pytest.mark.parametrize("launcher", ["ddp", "ddp_spawn", "torchrun"])
def test_ranks(trial, launcher):
    strategy = launcher.replace("torchrun", "ddp")
    write(
        f"""
        trainer = L.Trainer(accelerator="cpu", devices=2, strategy="{strategy}", max_epochs=1)
        trainer.fit(Net(), DataLoader(Rows(wait_sec=0.01), 8))
        Path("trained").touch()
        """
    )
    before = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"] if launcher == "torchrun" else []
    first = trial(before=before)
    script = first.result.script
    assert (script.ranks, first.timing.samples_per_sec * first.timing.batch_sec) == (2, pytest.approx(16))
    if launcher == "ddp":
        changed = trial({"num_workers": 2, "batch_size": 16}, script.loader_sites)
        assert (changed.result.script.loader.workers, changed.timing.samples_per_sec * changed.timing.batch_sec) == (
            2,
            pytest.approx(32),
        )
    assert list(files()) == ["train.py"]


@pytest.mark.parametrize("shards", [False, True])
def test_a_stream_that_shuffles_is_seen_to_shard_or_not(trial, shards):
    write(
        'L.Trainer(accelerator="cpu", max_steps=10**6).fit(Net(), DataLoader(Stream(), 8, num_workers=2))',
        f"""
        from torch.utils.data import get_worker_info
        class Stream(IterableDataset):
            def __iter__(self):
                order = torch.randperm(10**5)[get_worker_info().id :: 2] if {shards} else torch.randperm(10**5)
                return (Rows()[each] for each in order.tolist())
        """,
    )
    assert checks.reads_whole_stream_in_each_worker(trial().result) != shards


def test_a_compiled_trial_has_the_same_losses_and_its_compilation_in_its_warm_up(trial):
    write(
        FIT.replace("Net()", "Nested()"),
        """
        class Block(torch.nn.Sequential):
            def forward(self, x):
                return self[0](x).tanh() * 2
        class Nested(Net):
            def __init__(self):
                super().__init__()
                self.wide = Block(self.wide)
            def on_train_batch_end(self, *_):
                assert bool(torch._dynamo.utils.counters["stats"]) == bool(self.wide._compiled_call_impl)
        """,
    )
    plain, compiled = trial(), trial({"torch.compile": True}, timeout_sec=200)
    assert compiled.failure is None, compiled.output
    assert "torch.compile" not in compiled.result.script.switches
    assert compiled.result.losses == pytest.approx(plain.result.losses, rel=1e-3)
    assert compiled.timing.warm_up_sec > 10 * compiled.timing.batch_sec


def test_a_dataset_that_caches_is_noticed(trial):
    write(FIT, "import functools\nRows.__getitem__ = functools.cache(Rows.__getitem__)")
    assert trial(profiles=True).result.loads_faster_again


def test_lightning_cli(trial, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY / "examples"))
    Path("train.py").write_text((REPOSITORY / "examples/cli.py").read_text())
    script = trial(after=["fit", "--trainer.max_epochs=9", "--trainer.accelerator=cpu"]).result.script
    assert {"data.batch_size", "trainer.precision"} <= set(script.config_keys)
    assert Path(script.loader_sites[0].path).name == "text_model.py"
    assert list(files()) == ["train.py"]


def test_on_a_gpu_it_times_the_device_and_not_the_host(trial, new_machine, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY))
    write(
        f"""
        from tests import simgpu
        from tests.support import Working
        from tests.backends import SimulatedGPU
        simgpu.install(simgpu.Machine("{new_machine().folder}"))
        L.Trainer(**simgpu.trainer_args(), max_epochs=1).fit(Working(SimulatedGPU(), 0.05, samples=4000))
        """
    )
    assert trial().timing.batch_sec == pytest.approx(0.05, rel=0.1)


@pytest.mark.parametrize(
    ("code", "failure"),
    [
        ('raise torch.OutOfMemoryError("CUDA out of memory.")', "out of memory"),
        ("os.kill(os.getpid(), 9)", "was killed by signal 9"),
        ("time.sleep(1000)", "had no steady steps after 3.0 s"),
    ],
)
def test_failures(trial, code, failure):
    write(code)
    assert trial(timeout_sec=3 if "sleep" in code else 100).failure == failure


def test_a_trial_that_uses_up_shared_memory_is_ended(trial, monkeypatch):
    monkeypatch.setattr(host_memory, "shared_memory_capacity", lambda: Capacity(1000, 100))
    write(FIT)
    assert trial({"num_workers": 2}).failure == "leaves too little /dev/shm"


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("pass", "never called Trainer.fit"),
        (f'try: {FIT.replace("Rows()", "[object()]")}\nfinally: Path("trained").touch()', "fails before"),
        ('raise ValueError("own words")', "fails before any change"),
        (FIT.replace("Rows()", "Rows(16)") + '; Path("trained").touch()', "too few steps"),
    ],
)
def test_a_script_that_cannot_be_tuned_gets_an_error_with_its_output(capsys, code, said):
    write(code, 'print("own words")')
    assert main(["tune", "train.py"]) == 1
    printed = capsys.readouterr().err
    assert (
        printed.index("The code before fit() runs")
        < printed.index(said)
        < printed.rindex("default_collate" if "object" in code else "own words")
    )
    assert list(files()) == ["train.py"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_command_leaves_no_process(number, tmp_path_factory):
    write(FIT.replace("Rows()", "Rows(wait_sec=0.01)"))
    command = subprocess.Popen(
        [sys.executable, "-m", "lightning_gpu_tools", "tune", "train.py"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"TMPDIR": str(tmp_path_factory.mktemp("tmp"))},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    last = "Trial 3" if number == signal.SIGINT else "Trial 1"
    next(each for each in command.stderr if each.startswith(last))
    time.sleep(1)
    command.send_signal(number)
    printed, _ = command.communicate(timeout=30)
    if number == signal.SIGINT:
        assert command.returncode == 130
        assert "Same result:\n  num_workers=" in printed
    else:
        psutil.wait_procs(left_running(), timeout=30)
    assert left_running() == []
