"""What the meter finds in a plain torch loop. Each rule has a run that fires it, and one that doesn't."""

import pytest
from pytest import approx  # noqa: PT013

from lightning_gpu_tools.devices.readings import LoaderSettings
from tests.throughput.loops import MeteredLoop, report, two_ranks


def actions(finding):
    return [fix.action for fix in finding.fixes]


def findings_of(batches=20, *, on_gpu=False, utilization_pct=None, **seconds):
    with MeteredLoop(on_gpu=on_gpu, utilization_pct=utilization_pct, flops_per_batch=1) as loop:
        loop.epoch(batches, **seconds)
    return loop.findings


def test_a_loop_that_waits_for_data_is_input_bound():
    (finding,) = findings_of(data=0.06, forward=0.02).values()
    assert (finding.code, finding.severity) == ("input-bound", "warning")
    assert (finding.evidence["data_wait_fraction"], finding.evidence["speedup"]) == approx((0.75, 4))
    assert actions(finding) == ["add-workers", "speed-up-samples", "inspect"]
    assert str(finding).count("x faster") == str(finding).count("up to 4.0x faster") == 1


@pytest.mark.parametrize(
    ("batches", "data_sec", "forward_sec"),
    [(100, 0.009, 0.091), (1000, 0.0009, 0.001), (20, 0.01, 0.01), (6, 1, 1)],
    ids=["under a tenth", "under 1 ms a batch", "under 0.25 s in all", "under four timed steps"],
)
def test_a_small_wait_is_no_finding(batches, data_sec, forward_sec):
    assert "input-bound" not in findings_of(batches, data=data_sec, forward=forward_sec)


def test_workers_that_start_anew_in_each_epoch_are_the_cause_if_they_are():
    with MeteredLoop(info={"loader_settings": lambda batch: LoaderSettings(1, 2, False, False, 100)}) as loop:
        for _ in range(3):
            loop.epoch(8, start=0.3, forward=0.02)
    (fix,) = loop.findings["input-bound"].fixes
    assert (fix.action, fix.arguments) == ("add-workers", {"persistent_workers": True})


def test_a_long_run_gets_its_finding_after_30_seconds():
    with MeteredLoop(log_every=1, flops_per_batch=1) as loop:
        loop.batches(3 + 29, data=0.5, forward=0.5)
        assert not loop.findings
        loop.batches(1, data=0.5, forward=0.5)
        assert list(loop.findings) == ["input-bound"]
        loop.batches(5, forward=0.5)  # too short a tail to say otherwise
    assert list(loop.findings) == ["input-bound"]


def test_the_rank_that_waits_most_is_named():
    with two_ranks() as ranks:
        for rank, data_sec in zip(ranks, (0.02, 0.08), strict=True):
            rank.batches(20, data=data_sec, forward=0.1 - data_sec)
        report(ranks, final=True)
    assert {code: each.evidence["rank"] for code, each in ranks[0].findings.items()} == {"input-bound": 1}


def test_a_slow_copy_is_no_fault_of_the_loader():
    (finding,) = findings_of(on_gpu=True, transfer=0.03, forward=0.03).values()
    assert finding.code == "transfer-bound"
    assert (finding.evidence["transfer_fraction"], finding.evidence["speedup"]) == approx((0.5, 2))


def test_a_slow_loader_and_a_slow_copy_are_each_named():
    assert list(findings_of(on_gpu=True, data=0.1, transfer=0.03, forward=0.01)) == ["input-bound", "transfer-bound"]


@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_busy_device_is_compute_bound(on_gpu):
    (finding,) = findings_of(on_gpu=on_gpu, forward=0.03, backward=0.06, optimizer=0.01).values()
    assert (finding.code, finding.severity) == ("compute-bound", "info")
    assert (finding.evidence["samples_per_sec"], finding.evidence["backward_fraction"]) == approx((40, 0.6))
    assert "raise-batch-size" in actions(finding)


def test_a_loader_hidden_behind_a_busy_gpu_is_not_to_blame():
    assert list(findings_of(on_gpu=True, data=0.03, forward=0.06)) == ["compute-bound"]


def test_short_batches_on_a_cpu_prove_nothing():
    assert findings_of(100, forward=0.009) == {}


@pytest.mark.parametrize(("utilization_pct", "codes"), [(99, ["compute-bound"]), (20, ["launch-bound"]), (None, [])])
def test_nvml_decides_where_each_step_waits_for_the_gpu(utilization_pct, codes):
    with MeteredLoop(on_gpu=True, utilization_pct=utilization_pct, flops_per_batch=1) as loop:
        loop.epoch(103, forward=0.1, during=loop.synchronize)
    assert list(loop.findings) == codes
    if "launch-bound" in codes:
        assert loop.findings["launch-bound"].evidence["busy_fraction"] == approx(0.2 * 101 / 100)
        assert actions(loop.findings["launch-bound"]) == ["raise-batch-size", "change-code", "inspect"]


def validated(epochs, batch_sec, start=0.0):
    with MeteredLoop() as loop:
        for _ in range(epochs):
            loop.batches(10, forward=0.1)
            loop.validate(5, batch_sec, start=start)
    return loop.findings.get("validation-heavy")


def test_a_run_that_is_half_validation():
    finding = validated(2, 0.2)
    expected = {"validation_fraction": 0.5, "validation_sec": 1, "every_batches": 10, "speedup": 1.8}
    assert (finding.evidence, actions(finding)) == (approx(expected), ["set-argument"])


def test_a_validation_that_is_mostly_the_start_of_workers():
    finding = validated(1, 0.02, start=0.9)
    assert finding.evidence["speedup"] == approx(2 / 1.1)
    assert (finding.fixes[0].action, finding.fixes[0].arguments) == ("add-workers", {"persistent_workers": True})


def test_a_light_validation_is_no_finding():
    assert validated(2, 0.06) is None


def test_a_long_run_learns_of_its_validation_on_the_way_but_not_from_the_first():
    with MeteredLoop() as loop:
        for is_found in (False, True):
            loop.batches(10, forward=2)
            loop.validate(5, 4)
            assert ("validation-heavy" in loop.findings) == is_found


@pytest.mark.parametrize(
    ("checkpoints", "each_sec", "evidence"),
    [
        (4, 1, {"checkpoint_fraction": 0.5, "checkpoint_sec": 1, "speedup": 1.8}),
        (4, 0.3, None),
        (2, 1, None),  # too few to recur
    ],
)
def test_checkpoints_that_take_half_of_a_fit(checkpoints, each_sec, evidence):
    with MeteredLoop() as loop:
        for _ in range(checkpoints):
            loop.batches(10, forward=0.1)
            loop.save_checkpoint(each_sec)
    found = [each.evidence for each in loop.findings.values() if each.severity == "warning"]
    assert found == ([] if evidence is None else [approx(evidence)])


def test_a_checkpoint_before_training_is_none_of_the_fits():
    with MeteredLoop() as loop:
        loop.meter.count_checkpoint()  # as LearningRateFinder saves one
        for _ in range(3):
            loop.batches(10, forward=0.1)
            loop.save_checkpoint(1)
    assert loop.findings["checkpoint-heavy"].evidence["checkpoint_sec"] == approx(1)


@pytest.mark.parametrize(("seconds", "words"), [({"hooks": 0.06}, "for each batch"), ({"end": 0.6}, "between epochs")])
def test_hooks_that_take_most_of_a_fit(seconds, words):
    with MeteredLoop() as loop:
        for _ in range(3):
            loop.epoch(10, forward=0.02, **seconds)
    finding = loop.findings["hooks-heavy"]
    assert finding.evidence == approx({"hooks_fraction": 0.75, "speedup": 4, "location": None})
    assert words in finding.message


@pytest.mark.parametrize(
    "seconds",
    [{"forward": 0.01, "end": 9}, {"forward": 0.001, "hooks": 0.009}, {"forward": 0.07, "hooks": 0.03}],
    ids=["once", "under 10 ms a batch", "under a third"],
)
def test_other_hooks_are_no_finding(seconds):
    assert "hooks-heavy" not in findings_of(200, **seconds)
