"""GPUUtilizationMonitor: the right card, honest figures, and no harm when the driver fails."""

import subprocess
import threading
import time

import psutil
import pytest
import torch
from lightning.pytorch import Callback
from torch.utils.data import DataLoader

from lightning_gpu_tools import GPUUtilizationMonitor
from lightning_gpu_tools.hardware import sampler
from tests import simgpu
from tests.devices import CPU, SimulatedGPU
from tests.ranks import run_ranks
from tests.support import AtBatch, MiB, Regressor, Working, codes, fit, regression_data

FIGURES = ("utilization_pct", "memory_used_mib", "power_w", "temperature_c")


class AtTrainEnd(Callback):
    """Takes a reading while the fit still holds its memory: Lightning's teardown frees cuBLAS's workspaces."""

    def __init__(self, read):
        self.read = read

    def on_train_end(self, *_):
        self.value = self.read()


def gpu_keys(logger):
    return {key for key in logger.series if key.startswith("gpu/")}


def keys_of(*labels):
    return {f"gpu/{label}/{figure}" for label in labels for figure in FIGURES}


def monitored(device, model, *others, **kwargs):
    monitor = GPUUtilizationMonitor(interval_sec=0.05)
    return monitor, fit(device, model, [monitor, *others], **kwargs).logger


def test_a_busy_gpu_reads_busy(gpu):
    held = torch.empty(200 * MiB, dtype=torch.uint8, device=gpu.name)
    card_bytes = AtTrainEnd(lambda: gpu.module.mem_get_info(0))
    monitor, logger = monitored(gpu, Working(gpu, 0.1), AtBatch(8, lambda _: gpu.module.synchronize()), card_bytes)
    free_bytes, total_bytes = card_bytes.value
    (label,) = {key.split("/")[1] for key in gpu_keys(logger)}
    assert gpu_keys(logger) == keys_of(label)
    assert max(logger.values(f"gpu/{label}/utilization_pct")) > 80
    assert logger.values(f"gpu/{label}/memory_used_mib")[-1] == pytest.approx((total_bytes - free_bytes) / MiB, abs=40)
    assert 5 < logger.values(f"gpu/{label}/power_w")[-1] < 1500
    assert 10 < logger.values(f"gpu/{label}/temperature_c")[-1] < 110
    assert monitor.findings == []
    del held


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a real GPU")
def test_it_agrees_with_nvidia_smi(gpu):
    uuid = f"GPU-{torch.cuda.get_device_properties(0).uuid}"
    query = [
        "nvidia-smi",
        f"--id={uuid}",
        "--query-gpu=index,memory.used,temperature.gpu",
        "--format=csv,noheader,nounits",
    ]
    answer = AtTrainEnd(lambda: subprocess.check_output(query, text=True))
    _, logger = monitored(gpu, Regressor(), AtBatch(8, lambda _: time.sleep(0.2)), answer)
    index, used_mib, temperature_c = map(int, answer.value.split(","))
    assert logger.values(f"gpu/{index}/memory_used_mib")[-1] == pytest.approx(used_mib, abs=40)
    assert logger.values(f"gpu/{index}/temperature_c")[-1] == pytest.approx(temperature_c, abs=5)


def test_units_and_the_drivers_reserve(gpu, machine):
    machine.set(0, power_mw=287_500, temperature_c=71)
    machine.occupy(0, 4242, 100 * MiB, util=40)
    _, logger = monitored(gpu, Regressor())
    assert set(logger.values("gpu/0/power_w")) == {287.5}
    assert set(logger.values("gpu/0/temperature_c")) == {71}
    assert logger.values("gpu/0/utilization_pct")[-1] >= 40
    assert 100 <= logger.values("gpu/0/memory_used_mib")[-1] < 124  # the 24 MiB that the driver keeps are left out


def test_an_old_driver_gives_its_memory_figure(gpu, machine):
    machine.set(0, has_memory_v2=None)
    monitor, logger = monitored(gpu, Regressor())
    assert logger.values("gpu/0/memory_used_mib")[-1] >= 24
    assert monitor.findings == []


def test_a_value_covers_the_whole_interval(gpu, machine):
    def draw(power_mw):
        return lambda _: (machine.set(0, power_mw=power_mw), time.sleep(0.5))

    _, logger = monitored(gpu, Regressor(), AtBatch(1, draw(100_000)), AtBatch(2, draw(300_000)))
    assert 150 < logger.values("gpu/0/power_w")[0] < 250


def test_without_a_gpu_it_logs_the_host_and_says_so_once(said):
    monitor, logger = monitored(CPU(), Regressor(), max_epochs=2)
    assert set(logger.series) == {"host/memory_used_mib", "train_loss", "epoch"}
    assert sum("uses no GPU" in line for line in said) == 1
    assert monitor.findings == []


def _with_workers(megabytes_each):
    shared = torch.ones(200 * MiB, dtype=torch.uint8)  # the forked workers share these pages

    def hold(_):
        torch.utils.data.get_worker_info().dataset.private = torch.ones(megabytes_each * MiB, dtype=torch.uint8)

    loader = DataLoader(regression_data(64), batch_size=4, num_workers=2, worker_init_fn=hold, persistent_workers=True)
    sampler._HOST_REST_FACTOR = 1  # in this process alone; on a slow machine the rest would outlast the run
    _, logger = monitored(CPU(), Regressor(), AtBatch(6, lambda _: time.sleep(1)), loader=loader)
    del shared
    return max(logger.values("host/memory_used_mib")) - psutil.Process().memory_info().rss / MiB - 200


def test_host_memory_counts_workers_and_shared_pages_once():
    ((beyond_own_mib),) = run_ranks(_with_workers, 400, ranks=1)
    assert 500 < beyond_own_mib < 950  # by resident size, each worker would add the parent's 450 MiB as well


def test_a_reading_that_the_card_lacks_is_left_out_and_named_once(gpu, machine):
    machine.set(0, power_mw=None)
    monitor, logger = monitored(gpu, Regressor(), max_epochs=2)
    assert gpu_keys(logger) == keys_of(0) - {"gpu/0/power_w"}
    ((code, severity, evidence),) = [(each.code, each.severity, each.evidence) for each in monitor.findings]
    assert (code, severity, evidence["gpu"], evidence["missing"]) == ("gpu-unreadable", "info", 0, ["power_w"])


def test_a_lost_gpu_is_named_and_its_old_values_are_not_repeated(gpu, machine):
    lose = AtBatch(5, lambda _: (machine.set(0, fault="!15"), time.sleep(0.3)))
    with pytest.warns(UserWarning, match="gpu-unreadable.*GPU is lost"):
        monitor, logger = monitored(gpu, Regressor(), lose, AtBatch(9, lambda _: time.sleep(0.3)))
    assert codes(monitor) == ["gpu-unreadable"]
    assert max(logger.steps("gpu/0/power_w")) <= 7
    assert logger.steps("host/memory_used_mib") == [3, 7, 11, 15]


def test_a_lost_gpu_of_another_job_does_no_harm(gpu, machine):
    machine.set(1, fault="!15")
    monitor, logger = monitored(gpu, Regressor())
    assert (gpu_keys(logger), monitor.findings) == (keys_of(0), [])


def test_without_nvml_it_logs_the_host_and_says_why(gpu, machine):
    machine.set(None, fault="!18")
    with pytest.warns(UserWarning, match="gpu-unreadable.*mismatch"):
        monitor, logger = monitored(gpu, Regressor())
    assert (gpu_keys(logger), codes(monitor)) == (set(), ["gpu-unreadable"])
    assert logger.values("host/memory_used_mib")


def test_a_driver_call_that_hangs_does_not_hang_the_run(gpu, machine):
    hang = AtBatch(1, lambda _: (machine.set(0, fault="hang"), time.sleep(0.2)))
    with pytest.warns(UserWarning, match="does not return"):
        monitor, logger = monitored(gpu, Regressor(), hang, AtBatch(5, lambda _: time.sleep(2.2)))
    assert codes(monitor) == ["gpu-unreadable"]
    assert logger.steps("gpu/0/power_w") == [3]
    machine.set(0, fault=None)
    for thread in threading.enumerate():
        if "sampler" in thread.name:
            thread.join(10)
    assert simgpu.nvml_users() == 0


def test_a_model_split_by_hand_has_both_its_gpus_logged(gpu, machine):
    model = Regressor()
    model.elsewhere = torch.ones(8, device="simgpu:1")
    assert gpu_keys(monitored(gpu, model)[1]) == keys_of(0, 1)
    del model.elsewhere


def _monitored_job(devices, nodes=1):
    _, logger = monitored(SimulatedGPU(), Regressor(), **simgpu.trainer_args(devices, ddp=nodes > 1), num_nodes=nodes)
    time.sleep(0.1)
    return logger, simgpu.device.contexts


def test_the_index_is_nvidia_smis_and_no_other_gpu_gets_a_context(new_machine):
    machine = new_machine(3)
    machine.set(2, temperature_c=77)
    ((logger, contexts),) = run_ranks(
        _monitored_job, 1, ranks=1, machines=[machine], env={"CUDA_VISIBLE_DEVICES": "2,0"}
    )
    assert (gpu_keys(logger), contexts) == (keys_of(2), {0})
    assert set(logger.values("gpu/2/temperature_c")) == {77}


def test_under_ddp_rank_0_logs_each_ranks_gpu(new_machine):
    (logger, _), (other_logger, _) = run_ranks(_monitored_job, [0, 2], machines=[new_machine(3)])
    assert gpu_keys(logger) == keys_of(0, 2)
    assert not gpu_keys(other_logger)


def test_further_nodes_have_keys_of_their_own(new_machine):
    machines = [new_machine(1), new_machine(1)]
    machines[1].set(0, temperature_c=77)
    (logger, _), _ = run_ranks(_monitored_job, 1, 2, nodes=2, machines=machines)
    assert gpu_keys(logger) == keys_of(0, "node1.0")
    assert set(logger.values("gpu/node1.0/temperature_c")) == {77}
    assert logger.values("host/node1/memory_used_mib")
