"""Each user's question gets its answer from its example, run as they would run it."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from examples import second_gpu
from lightning_gpu_tools.doctor import triage
from lightning_gpu_tools.doctor.record import folder as folders
from tests import simgpu
from tests.ranks import run_ranks
from tests.records import as_json, flat
from tests.scripts import run_script

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[1] / "examples"
COMMAND = [sys.executable, "-m", "lightning_gpu_tools"]
SMALL_SHARED_MEMORY = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=64m none /dev/shm && exec "$@"', "-"]


def output(*command, status=0):
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == status, f"{shlex.join(map(str, command))}\n{done.stdout}"
    return flat(done.stdout)


def output_of_example(name):
    status, text = run_script(EXAMPLES / name)
    assert status == 0, text
    return flat(text)


def can_shrink_shared_memory():
    try:
        return subprocess.run([*SMALL_SHARED_MEMORY, "true"], capture_output=True).returncode == 0
    except OSError:
        return False


def test_the_readmes_example():
    assert "[input-bound] up to" in output_of_example("slow_loader.py")


def test_a_plain_loop():
    assert "ByteTransformer finished 200 steps" in output_of_example("plain_loop.py")


def test_fabric_on_two_ranks():
    text = output(sys.executable, EXAMPLES / "fabric_loop.py", "2")
    assert re.search("finished 100 steps.*for a global batch of 32", text)
    assert "is not empty" not in text
    assert "throughput/samples_per_sec" in Path("lightning_logs/fabric/version_0/metrics.csv").read_text()


def test_a_bigger_batch_is_no_faster_and_then_a_worker_dies():
    in_container = can_shrink_shared_memory()
    text = output(*SMALL_SHARED_MEMORY * in_container, sys.executable, EXAMPLES / "bigger_batch.py")
    rates = [folders.load(Path(f"lightning_logs/bigger_batch/run_{each}")).speed.samples_per_sec for each in range(3)]
    knee = next(size for size, rate in zip((4, 8, 32), rates, strict=True) if rate >= 0.95 * max(rates))
    assert f"Speed {'still rises' if knee == 32 else 'levels off'} at batch size {knee}," in text
    if not in_container:
        pytest.skip("the worker's death needs a /dev/shm of its own, and so user namespaces")
    assert re.search(r"1\. \[worker-killed\].*shared memory ran out.*of the 64 MiB of /dev/shm", text)
    death = triage.findings_of(folders.load(Path("lightning_logs/bigger_batch/run_3")))[0]
    assert death.evidence["advised_num_workers"] is not None or "before any batch arrived" in text


def test_a_sweep_meets_oom_and_nan(capsys):
    output_of_example("oom_sweep.py")
    trials = as_json(capsys, "compare", "lightning_logs/oom_sweep")["runs"]
    first_problems = sorted(each["problems"][0] for each in trials if each["status"] == "failed")
    assert first_problems == ["non-finite-loss", *["out-of-memory"] * 3]
    assert len(trials) == 6


def test_how_long_will_this_take_on_my_card(capsys):
    text = output_of_example("how_long.py")
    result = as_json(capsys, "estimate", "--from", "lightning_logs", "--tokens=2B", "--gpu", "T4", "4090")
    run, (slow, fast) = folders.load(Path(result["from"])), result["estimates"]
    assert result["measured_sec"] == pytest.approx(2e9 / run.speed.tokens_per_sec, rel=0.01)
    assert fast["low_sec"] <= slow["low_sec"] < slow["high_sec"]
    assert slow["low_sec"] > 6 * run.settings["parameters"] * 2e9 / 8.1e12
    assert re.search(r"T4 8.1 fp32 \d.* to .*RTX 4090 82.6 fp32 \d.* to .*A100", text)


def _second_gpu(fixed, folder):
    options = {"default_root_dir": folder, "enable_progress_bar": False}
    doctor = second_gpu.train(fixed, 16, 20, **simgpu.trainer_args(1 + fixed), **options)
    return [each for each in doctor.findings if each.code.startswith("gpu")]


def test_the_second_gpu_is_idle(new_machine, tmp_path):
    ((finding,),) = run_ranks(_second_gpu, False, tmp_path, ranks=1, machines=[new_machine()])
    assert (finding.code, finding.evidence["gpu"], finding.evidence["held_mib"]) == ("gpu-memory-only", 1, 64)
    assert {"devices": 2} in [fix.arguments for fix in finding.fixes]
    assert run_ranks(_second_gpu, True, tmp_path, machines=[new_machine()]) == [[], []]


def test_without_a_second_gpu_it_says_what_it_needs(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    status, text = run_script(second_gpu.__file__)
    assert (status, "needs two NVIDIA GPUs" in text) == (1, True)


def test_what_is_my_real_batch_size_with_buckets():
    text = output_of_example("video_buckets.py")
    *_, planned = re.findall(
        r"has (\d+) steps. In epoch \d+, the mean global batch is ([\d.]+), and single steps have (\d+) to (\d+)", text
    )
    measured = re.search(r"finished (\d+) steps.*global batch of about (\d+) on average \((\d+) to (\d+)\)", text)
    assert list(map(float, measured.groups())) == pytest.approx(list(map(float, planned)), abs=0.55)
    assert float(planned[1]) == pytest.approx(2000 / int(planned[0]), abs=0.05)


SCRIPT = """
import os, sys, torch, lightning
class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
    def training_step(self, batch):
        if self.global_rank == 1 and self.global_step == 12 and "--crash" in sys.argv:
            raise ZeroDivisionError
        return self.layer(batch).mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())
if __name__ == "__main__":
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=sys.argv[1], max_steps=20, log_every_n_steps=5)
    trainer.fit(Net(), torch.utils.data.DataLoader(torch.rand(400, 4), batch_size=4))
"""
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


@pytest.mark.parametrize(
    ("launch", "crashes"),
    [(["train.py", "ddp"], True), (["train.py", "ddp_spawn"], True), ([*TORCHRUN, "train.py", "ddp"], False)],
    ids=["ddp", "ddp_spawn", "torchrun"],
)
def test_a_script_that_knows_nothing_of_it_gets_one_verdict(launch, crashes):
    Path("train.py").write_text(SCRIPT)
    done = subprocess.run(
        [*COMMAND, "run", "--output-dir=out", *launch, *["--crash"] * crashes], capture_output=True, text=True
    )
    assert (done.stderr.count("GPUDoctor: Net"), done.returncode != 0) == (1, crashes), done.stderr
    expected = "Rank 1 raised ZeroDivisionError in training_step (train.py, line 9)" if crashes else "as 2 ranks"
    assert expected in flat(done.stderr)
    assert expected in Path("out/run_0/report.html").read_text()
