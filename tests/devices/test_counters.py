"""NVML's GPM counters: logged where a card has them, and used by the verdict."""

import ctypes
import time

import pytest

from lightning_gpu_tools import GPUDoctor
from lightning_gpu_tools.devices.nvml import NVML
from lightning_gpu_tools.devices.visibility import bare_uuid
from tests.plain_loop import FakeClock
from tests.simgpu.build import library
from tests.support import Working, fit


def buffers_in_use():
    return ctypes.CDLL(str(library("nvml.c"))).simgpu_gpm_samples()


def second_reading(uuid):
    nvml = NVML(clock := FakeClock())
    uuids = [bare_uuid(uuid)]
    assert nvml.read(uuids, all_gpus=False)[0].sm_active_pct is None
    time.sleep(0.11)
    clock.advance(0.11)
    (gpu,) = nvml.read(uuids, all_gpus=False)
    nvml.close()
    assert buffers_in_use() == 0
    return gpu.sm_active_pct, gpu.tensor_active_pct, gpu.fault


@pytest.mark.parametrize(
    ("sm", "tensor", "expected"),
    [
        (12, 3, (12, 3)),
        (12, None, (12, None)),
        (None, None, (None, None)),
        ("!999", 3, (None, None)),
        (250, 3, (None, 3)),
    ],
)
def test_what_a_card_lacks_is_left_out_and_is_no_fault(machine, sm, tensor, expected):
    machine.set(0, sm_active=sm, tensor_active=tensor)
    assert second_reading(machine.get(0, "uuid")) == (*expected, None)


def test_a_mig_slice_has_its_own(machine, new_machine, monkeypatch):
    split = new_machine(1)
    _, second = split.split(0, 2)
    split.set(0, sm_active=90)
    split.set(second, sm_active=20, tensor_active=5)
    monkeypatch.setenv("SIMGPU_MACHINE", str(split.folder))
    assert second_reading(split.get(second, "uuid")) == (20, 5, None)


@pytest.mark.parametrize(("sm", "tensor", "advice"), [(3, 0, "too small to fill it"), (90, 40, "That is normal")])
def test_a_busy_gpu_is_not_always_a_full_one(machine, gpu, no_charts, said, sm, tensor, advice):
    machine.set(0, sm_active=sm, tensor_active=tensor)
    trainer = fit(gpu, Working(gpu, 0.03, samples=4 * 70), [doctor := GPUDoctor()])
    assert trainer.logger.values("gpu/0/sm_active_pct")[-1] == sm
    assert trainer.logger.values("gpu/0/tensor_active_pct")[-1] == tensor
    (finding,) = [each for each in doctor.findings if each.code == "compute-bound"]
    assert advice in finding.advice
    assert ("tensor cores are idle" in finding.advice) == (tensor == 0)
    assert f"{sm}% of its SMs active" in " ".join(said[-1].replace("\n", " ").split())
