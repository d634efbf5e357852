"""GPUParticipationChecker: each fault is planted and named, and healthy runs raise no warning."""

import time
from dataclasses import replace

import pytest
import torch

from lightning_gpu_tools import GPUParticipationChecker, ParticipationError
from lightning_gpu_tools.diagnosis.participation import GPUActivity, Job, judge
from lightning_gpu_tools.hardware.accelerator import visible_among
from tests import simgpu
from tests.devices import CPU, SimulatedGPU
from tests.ranks import run_ranks
from tests.support import AtBatch, MiB, Regressor, Working, fit, make_trainer

pytestmark = pytest.mark.filterwarnings(r"ignore:\[gpu-")


def verdicts(checker):
    return [(each.code, each.severity, each.evidence["gpu"]) for each in checker.findings]


def checked(device, model, *others, **arguments):
    checker = GPUParticipationChecker(**arguments)
    fit(device, model, [checker, *others])
    return checker


@pytest.mark.parametrize("work_sec", [0.02, 0], ids=["busy", "too small to show in utilization"])
def test_a_working_gpu_raises_no_warning(gpu, work_sec):
    checker = checked(gpu, Working(gpu, work_sec), action="raise", window_sec=0.02)
    assert [each for each in checker.findings if each.severity != "info"] == []


def test_a_free_gpu_that_nobody_asked_for_is_info_and_named_once(gpu, machine):
    checker = checked(gpu, Working(gpu, 0.06), window_sec=0.35)
    assert verdicts(checker) == [("gpu-unused", "info", 1)]
    assert "(0% busy, 0 MiB held) while GPU 0 ran at" in checker.findings[0].message
    assert checker.findings[0].advice == "To use both, pass devices=2."


def test_an_expected_gpu_that_is_idle_is_a_warning(gpu, machine):
    with pytest.warns(UserWarning, match=r"\[gpu-unused\] GPU 1 did no work"):
        checker = checked(gpu, Regressor(), expected_gpus=2)
    assert verdicts(checker) == [("gpu-unused", "warning", 1)]


def test_expecting_more_gpus_than_there_are(gpu):
    checker = checked(gpu, Regressor(), expected_gpus=99)
    assert verdicts(checker)[-1] == ("gpu-unused", "warning", None)
    assert "should use 99 GPUs, and uses 1." in checker.findings[-1].message


@pytest.mark.parametrize("neighbour_pct", [0, 90], ids=["alone", "beside a busy neighbour"])
def test_a_gpu_that_only_holds_tensors(gpu, machine, neighbour_pct):
    if neighbour_pct:
        machine.occupy(1, 4242, 100 * MiB, util=neighbour_pct)
    parked = torch.ones(64 * MiB, dtype=torch.uint8, device="simgpu:1")
    checker = checked(gpu, Working(gpu, 0.02))
    del parked
    assert verdicts(checker) == [("gpu-memory-only", "warning", 1)]
    assert checker.findings[0].evidence["held_mib"] == 64


def test_a_model_split_over_two_gpus_uses_both(gpu, machine, said):
    class Split(Regressor):
        def loss(self, batch):
            return super().loss(batch).to("simgpu:1").exp().to("simgpu:0")

    assert checked(gpu, Split(), expected_gpus=2).findings == []
    assert "GPUParticipationChecker: 2 GPUs at work for this job, and none idle." in said


def test_someone_elses_gpu_is_not_this_jobs_fault_nor_its_work(gpu, machine):
    machine.occupy(1, 4242, 100 * MiB, util=90)
    assert checked(gpu, Regressor()).findings == []
    assert "other processes are using 1" in checked(gpu, Regressor(), expected_gpus=2).findings[0].message


def test_a_run_on_the_cpu_beside_a_free_gpu(gpu):
    findings = checked(CPU(), Regressor(), expected_gpus=1).findings
    if gpu.name == "simgpu":  # on a real card, this process's earlier tests count as work
        assert [each.severity for each in findings] == ["warning", "info"]
        assert findings[0].advice == 'To use the GPU, pass accelerator="gpu".'
    assert findings[0].code == "gpu-unused"


def _on_a_machine_without_a_driver():
    return checked(CPU(), Regressor(), action="raise").findings


def test_without_any_gpu_there_is_nothing_to_find():
    assert run_ranks(_on_a_machine_without_a_driver, ranks=1, env={"CUDA_VISIBLE_DEVICES": ""}) == [[]]


def test_without_nvml_the_allocator_still_tells(gpu, machine, said):
    machine.set(None, fault="!9")
    assert verdicts(checked(gpu, Regressor(), expected_gpus=2)) == [("gpu-unused", "warning", 1)]
    assert sum("NVML can't read" in line for line in said) == 1


def test_a_device_without_an_identity_cannot_be_checked(gpu, machine, monkeypatch, said):
    monkeypatch.delattr(simgpu.device, "get_device_properties")
    assert checked(gpu, Regressor(), action="raise").findings == []
    assert sum("can't be checked" in line for line in said) == 1


def test_raise_ends_the_run_after_the_first_window(gpu, machine):
    checker = GPUParticipationChecker(expected_gpus=2, action="raise", window_sec=0.5)
    trainer = make_trainer(gpu, [checker, AtBatch(5, lambda _: time.sleep(0.5))])
    with pytest.raises(ParticipationError, match="GPU 1 did no work") as error:
        trainer.fit(Regressor())
    assert trainer.global_step == 8
    assert checker.findings == [error.value.finding]


def _job(devices, arguments, nodes=1):
    checker, device = GPUParticipationChecker(window_sec=0.1, **arguments), SimulatedGPU()
    trainer = make_trainer(device, [checker], **simgpu.trainer_args(devices, ddp=nodes > 1), num_nodes=nodes)
    try:
        trainer.fit(Working(device, 0.03, samples=96))
    except ParticipationError:
        return verdicts(checker), trainer.global_step
    return verdicts(checker), None


@pytest.mark.parametrize("pid_offset", [0, 70_000], ids=["bare", "in a container"])
def test_a_healthy_ddp_job(new_machine, pid_offset):
    results = run_ranks(_job, 2, {"action": "raise"}, machines=[new_machine()], pid_offset=pid_offset)
    assert results == [([], None)] * 2


def test_two_ranks_on_one_gpu_leave_the_other_idle(new_machine):
    (found, _), _ = run_ranks(_job, [0, 0], {}, machines=[new_machine()])
    assert found == [("gpu-unused", "warning", 1)]


def test_every_rank_raises_at_the_same_step(new_machine):
    first, second = run_ranks(_job, 2, {"expected_gpus": 3, "action": "raise"}, machines=[new_machine(3)])
    assert first == second
    assert first[0] == [("gpu-unused", "error", 2)]
    assert first[1] is not None


def test_the_idle_gpu_goes_by_nvidia_smis_index(new_machine):
    ((found, _),) = run_ranks(_job, 1, {}, ranks=1, machines=[new_machine(4)], env={"CUDA_VISIBLE_DEVICES": "1,3"})
    assert found == [("gpu-unused", "info", 3)]


def test_an_idle_gpu_on_another_node(new_machine):
    (found, _), _ = run_ranks(_job, 1, {"expected_gpus": 3}, 2, nodes=2, machines=[new_machine(1), new_machine(2)])
    assert found == [("gpu-unused", "warning", 1)]


WORKING = GPUActivity(0, 0, ranks=(0,), tensor_bytes=MiB, allocations=500, utilization_pct=96, samples=30)
HOLDING = GPUActivity(0, 1, tensor_bytes=MiB, allocations=0, utilization_pct=0, samples=30)


@pytest.mark.parametrize(
    ("changes", "found"),
    [
        ({}, ["gpu-memory-only"]),
        ({"utilization_pct": None}, ["gpu-memory-only"]),  # a MIG slice
        ({"utilization_pct": 80}, []),  # CUDA graphs
        ({"allocations": None}, ["gpu-memory-only"]),  # an allocator that doesn't count
        ({"allocations": None, "samples": 1}, []),
        ({"allocations": None, "utilization_pct": 80, "other_processes": 1}, []),
        ({"tensor_bytes": 0, "memory_used_mib": 20_000}, []),  # another container's, which the driver doesn't list
        ({"tensor_bytes": 0, "ranks": (1,), "utilization_pct": 100}, ["gpu-unused"]),  # only waits in NCCL
    ],
    ids=str,
)
def test_the_rules(changes, found):
    verdict = judge([WORKING, replace(HOLDING, **changes)], Job(ranks=1, window_sec=30))
    assert [each.code for each in verdict.findings] == found


def test_a_cpu_build_of_torch_is_named_as_the_cause():
    job = Job(ranks=1, window_sec=30, on_cpu=True, torch_supports_gpus=False)
    assert "no CUDA support" in judge([GPUActivity(0, 0)], job).findings[0].message


@pytest.mark.parametrize(
    ("setting", "visible"),
    [("", ""), ("2, 0", "ca"), ("1,7,0", "b"), ("-1", ""), ("0,0", ""), ("GPU-c1,GPU-a", "ca"), ("GPU-", "")],
)
def test_cuda_visible_devices(monkeypatch, setting, visible):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert "".join(uuid[0] for uuid in visible_among(["a1", "b1", "c1"])) == visible
