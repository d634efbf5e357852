"""The run record stays small, opens whole, and is refused by name when it is damaged."""

import json
import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import fields, is_dataclass, replace
from pathlib import Path

import pytest

from lightning_gpu_tools import GPUToolsError
from lightning_gpu_tools.cli.main import main
from lightning_gpu_tools.core import run_record
from lightning_gpu_tools.core.finding import Finding, Fix
from lightning_gpu_tools.core.run_record import Process
from lightning_gpu_tools.doctor.record import folder as folders
from lightning_gpu_tools.doctor.record import schema, series
from tests.records import HEALTHY, run_with, saved

# Written by a real fit, on the simulated GPU. It never changes: every later release must open it.
VERSION_1 = Path(__file__).with_name("record_version_1.json")


def stored(content):
    folder = folders.create(Path("runs"))
    (folder / "record.json").write_bytes(content)
    return folder


def test_a_run_of_weeks_stays_small_and_keeps_its_means_peaks_and_counts():
    kept = series.Series()
    reports = 20_000
    for report in range(reports):
        gpus = {f"gpu/{each}/{name}": 71.234567 for each in range(2) for name in ("utilization_pct", "memory_used_mib")}
        metrics = {"throughput/samples_per_sec": 100 + report % 2 * 100, "nan_guard/skipped_steps": report // 7}
        kept.add(60.0 * report, 50 * report, gpus | metrics | {"host/memory_used_mib": 9000 if report == 777 else 1})
    columns = kept.columns()
    assert series.MAX_ROWS / 2 <= len(columns["step"]) <= series.MAX_ROWS
    assert (columns["step"][-1], columns["nan_guard/skipped_steps"][-1]) == (50 * (reports - 1), (reports - 1) // 7)
    assert set(columns["throughput/samples_per_sec"]) == {150}
    assert sorted(columns["host/memory_used_mib"])[-2:] == [1, 9000]
    assert (saved(run_with(series=columns)) / "record.json").stat().st_size < 30_000


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_opens_whole(encoding, no_charts):
    original = json.loads(VERSION_1.read_text())
    folder = stored(json.dumps(original | {"from a later release": 1}, indent=2).replace("\n", "\r\n").encode(encoding))
    loaded = json.loads(schema.encode(folders.load(folder)))
    for each in loaded["findings"]:
        del each["finding"]["fixes"]
    assert {each.pop("sm_active_pct") for each in loaded["gpus"]} == {None}
    assert loaded.items() >= original.items()
    assert main(["report", str(folder)]) == 0


def test_fixes_are_stored_beside_their_text_and_may_have_a_later_releases_action():
    fixes = [Fix("add-workers", "Add some.", {"num_workers": 4}), Fix("of-a-later-release", "Or don't.")]
    folder = saved(run_with(Finding("input-bound", "warning", "It waits.", fixes=fixes)))
    assert folders.load(folder).findings[0].finding.fixes == fixes
    assert json.loads((folder / "record.json").read_text())["findings"][0]["finding"]["advice"] == "Add some. Or don't."


def test_the_manual_has_every_field():
    page = (Path(__file__).parents[2] / "docs/run-record.md").read_text()
    kinds = [
        each for each in vars(run_record).values() if is_dataclass(each) and each.__module__ == run_record.__name__
    ]
    assert [each.name for kind in kinds for each in fields(kind) if f"`{each.name}`" not in page] == []


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b'{"version": 2}', "has format version 2, and this release reads version 1"),
        (b"[]", "is no run record"),
        (b"", "is damaged"),
        (b'{"version": 1}', "name is missing"),
        (b'{"version": 1, "name": "a", "gpus": [{"label": 3}]}', r"gpus\[0\].label can't be 3"),
        (b'{"version": 1, "name": "a", "elapsed_sec": NaN}', "elapsed_sec can't be NaN"),
        (b'{"version": 1, "name": "a", "series": {"a": [1], "b": []}}', "differ in length"),
        pytest.param(b"[" * 100_000, "is damaged", id="deep"),
        pytest.param(b" " * (17 << 20), "over 16 MiB", id="large"),
    ],
)
def test_a_damaged_record_is_named(content, words):
    with pytest.raises(GPUToolsError, match=words):
        folders.load(stored(content))


def _places(value):
    for key in range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ():
        if not isinstance(key, int) or key < 2:
            yield value, key
            yield from _places(value[key])


@pytest.mark.slow
def test_any_edit_gives_an_answer_or_an_error_and_never_a_crash(no_charts):
    chance = random.Random(0)
    statuses = []
    healthy = str(saved(HEALTHY))
    for _ in range(150):
        record = json.loads(VERSION_1.read_text())
        for owner, key in chance.sample(list(_places(record)), 3):
            is_number = isinstance(owner[key], int | float)
            kinds = [0, -1, 10**29, 10**-29] if is_number else [type(owner[key])()]
            owner[key] = chance.choice([*kinds * 8, None, "\ud800\n<", [[]], {"": {}}, True, 1e308])
        folder = str(stored(json.dumps(record).encode()))
        for command in (["report"], ["compare", healthy], ["estimate", "--gpu=T4", "--from"]):
            with suppress(SystemExit):
                statuses.append(main([*command, folder]))
        shutil.rmtree(folder)
    assert min(statuses.count(0), statuses.count(1)) > 30


def test_a_silent_run_on_another_machine_counts_as_killed_after_five_minutes():
    elsewhere = run_with(status="running", process=Process(0, 1, 0.0))
    folders_ = [saved(replace(elsewhere, updated_at_sec=time.time() - age_sec)) for age_sec in (280, 320)]
    assert [folders.load(each).status for each in folders_] == ["running", "killed"]


def test_jobs_that_start_at_once_get_a_folder_each():
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(folders.create, [Path("runs")] * 200))) == 200


def test_earlier_fits_end_at_a_missing_folder_or_a_loop():
    first = saved(run_with(resumes="../run_1", last_step=1))
    second = saved(run_with(resumes="../run_0"))
    assert [each.last_step for each in folders.earlier_fits(second, folders.load(second))] == [1]
    shutil.rmtree(first)
    assert folders.earlier_fits(second, folders.load(second)) == []
