"""A function that is compiled again and again is named, with its guard."""

import pytest
import torch

from lightning_gpu_tools import ThroughputMeter
from lightning_gpu_tools.core.recompiled import Recompiled
from lightning_gpu_tools.throughput.rules.recompiles import recompiling
from tests.backends import CPU
from tests.support import ValidatedRegressor, codes, fit


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch._dynamo.reset()
    yield
    torch._dynamo.reset()


def scale(values, name):
    return values * 2 if name.endswith("1") else values + 1


class Compiled(ValidatedRegressor):
    def __init__(self, name_of_step):
        super().__init__(samples=62)
        self.name_of_step = name_of_step
        self.scale = torch.compile(scale, backend="eager")

    def loss(self, batch):
        return super().loss((self.scale(batch[0], self.name_of_step(self.global_step)), batch[1]))


def test_it_names_the_function_the_count_and_the_guard_but_no_data():
    with pytest.warns(UserWarning, match="recompiling"):
        fit(CPU(), Compiled(lambda step: f"patient{step}"), [meter := ThroughputMeter()])
    (finding,) = [each for each in meter.findings if each.code == "recompiling"]
    evidence = finding.evidence
    assert (evidence["function"], evidence["count"], evidence["hit_limit"]) == ("scale", 7, True)
    assert evidence["location"] in [f"test_recompiles.py:{scale.__code__.co_firstlineno + each}" for each in (0, 1)]
    assert "name" in evidence["guard"]
    assert "patient" not in str(finding)


def test_evaluation_a_short_last_batch_and_an_earlier_fit_are_no_finding():
    with pytest.warns(UserWarning, match="recompiling"):
        fit(CPU(), Compiled(lambda step: f"patient{step}"), [ThroughputMeter()])
    fit(CPU(), ValidatedRegressor(), [later := ThroughputMeter()])
    torch._dynamo.reset()
    fit(CPU(), Compiled(lambda step: "same"), [healthy := ThroughputMeter()], max_epochs=2)
    assert "recompiling" not in codes(later) + codes(healthy)


def test_a_few_compilations_count_only_where_they_are_much_of_the_fit():
    shapes = Recompiled("forward", "model.py:3", "tensor 'x' size mismatch at index 1", 5, 60.0, False)
    assert recompiling([shapes], fit_sec=36_000) is None
    assert "dynamic=True" in recompiling([shapes], fit_sec=300).advice
