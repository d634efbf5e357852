"""The meter's rules and advice, on plain values."""

import pytest
from torch.utils.data import DataLoader, IterableDataset

from lightning_gpu_tools.core.sizes import GiB, MiB
from lightning_gpu_tools.devices.processor import quota_cores
from lightning_gpu_tools.devices.readings import LoaderSettings
from lightning_gpu_tools.runtime import batches
from lightning_gpu_tools.throughput.rates import Tally
from lightning_gpu_tools.throughput.rules import bottleneck, loader_advice
from lightning_gpu_tools.throughput.rules.bottleneck import GPULoad
from lightning_gpu_tools.throughput.rules.loader_advice import NodeResources
from tests.devices.test_host_memory import machine_with

STEPS = Tally(100, 100, 400, training_sec=10, split_steps=100, forward_sec=3, backward_sec=6, optimizer_sec=1)
WAITING = Tally(100, 100, training_sec=10, data_wait_sec=7.5)
LOADER = LoaderSettings(workers=2, prefetch_factor=2, persistent_workers=False, pin_memory=True, batch_bytes=100 * MiB)
LARGE_NODE = NodeResources(
    1, usable_cores=32, idle_cores=28, spare_ram_bytes=64 * GiB, spare_shared_bytes=8 * GiB, worker_bytes=GiB
)


def texts(fixes):
    return {fix.action: fix.text for fix in fixes}


@pytest.mark.parametrize(
    ("loader", "actions"),
    [
        (LoaderSettings(2, 2, False, False, GiB), ["set-argument", "change-data"]),
        (LoaderSettings(2, 2, False, True, GiB), ["change-code", "change-data"]),
        (LoaderSettings(2, 2, False, True, 1000), ["change-code", "inspect"]),  # its size doesn't explain the time
        (None, ["change-code", "change-data"]),
    ],
)
def test_the_advice_for_a_slow_copy(loader, actions):
    finding = bottleneck.transfer_bound(Tally(10, 10, training_sec=2, transfer_sec=1), loader, rank=0, ranks=1)
    assert [fix.action for fix in finding.fixes] == actions
    assert (finding.fixes[0].arguments == {"pin_memory": True}) == (finding.evidence["pin_memory"] is False)


@pytest.mark.parametrize(
    ("gpus", "code"),
    [
        ([GPULoad(0.95, 10, True)], "compute-bound"),
        ([GPULoad(0.3, 10, True)], "launch-bound"),
        ([GPULoad(0.7, 10, True)], None),
        ([], None),
        ([GPULoad(0.95, 10, False)], None),  # it may be another process's work
        ([GPULoad(0.3, 30, True)], None),  # it may have been idle during checkpoints alone
        ([GPULoad(0.85, 30, True)], None),  # or busy during validation alone
        ([GPULoad(1.0, 10, True), GPULoad(0.2, 10, True)], None),  # a rank that waits in NCCL reads 100%
    ],
)
def test_utilization_counts_only_for_what_it_proves(gpus, code):
    finding = bottleneck.device_or_host_bound([STEPS], gpus, None, on_cpu=False)
    assert (finding and finding.code) == code


def test_one_gpu_that_cannot_be_read_leaves_the_job_without_a_finding():
    windows = [bottleneck.SpeedWindow(STEPS, None, gpus, None) for gpus in ([GPULoad(0.3, 10, True)], None)]
    assert bottleneck.findings(windows[:1], [None], on_cpu=False, in_16_bits=False)
    assert not bottleneck.findings(windows, [None] * 2, on_cpu=False, in_16_bits=False)


@pytest.mark.parametrize(
    ("ranks", "mfu", "words"),
    [
        ([STEPS], 0.4, "no more than about 11%"),
        ([STEPS], 0.02, "still pays"),
        ([STEPS], None, "still pays"),
        ([STEPS] * 2, 0.4, "still pays"),
        ([STEPS._replace(forward_sec=1, backward_sec=8)] * 2, 0.1, "spreads the exchange"),
    ],
)
def test_a_limit_to_the_gain_of_a_larger_batch_is_stated_only_for_a_full_device(ranks, mfu, words):
    fixes = texts(bottleneck.device_or_host_bound(ranks, [GPULoad(1, 10, True)], mfu, on_cpu=False).fixes)
    assert words in fixes.pop("raise-batch-size")
    assert not any("larger batch" in text for text in fixes.values())  # the doctor may withdraw that fix alone


@pytest.mark.parametrize("in_16_bits", [False, True])
def test_16_bits_are_advised_only_to_those_without(in_16_bits):
    finding = bottleneck.device_or_host_bound(
        [STEPS], [GPULoad(1, 10, True)], None, on_cpu=False, in_16_bits=in_16_bits
    )
    assert ("16-bit" in finding.advice) != in_16_bits


@pytest.mark.parametrize(
    ("node", "workers", "limited_by", "words"),
    [
        ({}, 8, None, "from 2 to 8"),
        ({"usable_cores": 5}, 4, "cores", "67% of the wait. It may take 8 to keep up, but the job has 5 cores"),
        ({"ranks": 8, "idle_cores": 8}, 3, "cores", "32 cores for 8 ranks"),
        ({"idle_cores": 1.2}, 3, "cores", "only 1.2 of 32 cores"),
        ({"usable_cores": 3, "idle_cores": 0}, None, "cores", "no room"),
        ({"usable_cores": 3, "idle_cores": 2.5, "busy_cores": 0.5}, 8, None, "from 2 to 8"),  # they mostly wait
        ({"usable_cores": 3, "idle_cores": 2, "busy_cores": 1.1}, 4, "cores", "storage"),
        ({"usable_cores": 3, "idle_cores": 61, "busy_cores": 3}, None, "cores", "cheaper"),  # a quota
        ({"spare_ram_bytes": 3 * GiB}, 4, "ram", "RAM has 3.00 GiB to spare, and each takes about 1.20 GiB"),
        ({"spare_ram_bytes": 0}, None, "ram", "cheaper"),
        ({"spare_shared_bytes": 250 * MiB}, 3, "shared-memory", "/dev/shm has 250 MiB"),
    ],
    ids=str,
)
def test_the_advised_workers_fit_the_cores_and_memory_that_are_free(node, workers, limited_by, words):
    window = bottleneck.SpeedWindow(WAITING, LOADER, None, LARGE_NODE._replace(**node))
    (finding,) = bottleneck.waits([window], on_cpu=False)
    assert (finding.evidence["advised_num_workers"], finding.evidence["limited_by"]) == (workers, limited_by)
    added = [fix.arguments for fix in finding.fixes if fix.action == "add-workers"]
    assert added == ([] if workers is None else [{"num_workers": workers}])
    assert "speed-up-samples" in texts(finding.fixes)
    assert words in finding.advice


@pytest.mark.parametrize(
    ("tally", "node", "is_advised"),
    [
        (WAITING, LARGE_NODE, False),
        (WAITING, LARGE_NODE._replace(busy_cores=1.1), True),
        (WAITING._replace(batches=3000), LARGE_NODE, True),
    ],
    ids=["they work", "they mostly wait", "the wait is as short as a handover"],
)
def test_no_workers_at_all_may_be_faster(tally, node, is_advised):
    assert ("reduce-workers" in texts(loader_advice.advise(tally, LOADER, node).fixes)) == is_advised


def test_more_workers_on_an_iterable_dataset_come_with_a_warning():
    class Stream(IterableDataset):
        __iter__ = None

    loader = batches.loader_settings([DataLoader(Stream(), num_workers=2)], None)
    assert "get_worker_info()" in texts(loader_advice.advise(WAITING, loader, LARGE_NODE).fixes)["add-workers"]


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/job", {"cpu.max": "max 100000", "job/cpu.max": "250000 100000"}, 2.5),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": 400000, "cpu/cpu.cfs_period_us": 100000}, 4),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, None),
    ],
)
def test_a_containers_quota_of_cores(tmp_path, membership, files, cores):
    assert quota_cores(machine_with(tmp_path, membership, files)) == cores
