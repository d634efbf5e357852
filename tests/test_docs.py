"""The manual's code runs, and its lists are whole."""

import inspect
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path
from typing import get_args

import pytest
from lightning_utilities.core.imports import RequirementCache

import lightning_gpu_tools
from lightning_gpu_tools import OOMGuard, ThroughputMeter, callbacks
from lightning_gpu_tools.cli.main import main
from lightning_gpu_tools.core.codes import CODES
from lightning_gpu_tools.core.finding import Action
from tests.clips import Bucketed
from tests.support import AtBatch, Regressor, all_callbacks, fit
from tests.throughput.test_meter import Language

REPOSITORY = Path(__file__).parents[1]
PAGES = [REPOSITORY / "README.md", REPOSITORY / "CONTRIBUTING.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


def first_column(page, heading):
    section = page.read_text().split(f"{heading}\n", 1)[1].split("\n## ")[0]
    return re.findall(r"^\| `([^`]+)` \|", section, re.MULTILINE)


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    if not anchor or not target.exists():
        return target.exists()
    headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_runs_and_links_lead_somewhere(page):
    names = {"model": Regressor(), "datamodule": None}
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(code.replace("Trainer(", "Trainer(accelerator='cpu', "), names)
    assert "trainer" not in names or names["trainer"].current_epoch == 2
    links = re.findall(r'(?:\]\(|src=")([^)"]+)', page.read_text())
    assert [link for link in links if not leads_somewhere(page, link)] == []


@pytest.mark.parametrize("name", [*callbacks.__all__, "BucketBatchSampler"])
def test_each_callbacks_page_lists_its_arguments(name):
    (page,) = [page for page in PAGES if page.read_text().startswith(f"# {name}\n")]
    assert first_column(page, f"# {name}") == list(inspect.signature(getattr(lightning_gpu_tools, name)).parameters)


def test_the_page_of_watch_lists_its_arguments():
    arguments = list(inspect.signature(lightning_gpu_tools.watch).parameters)
    assert first_column(REPOSITORY / "docs/any-loop.md", "## Arguments") == arguments


def test_the_metric_keys_are_those_that_a_run_logs(gpu, machine):
    machine.set(0, sm_active=50, tensor_active=10)

    class Everything(Language):
        def validation_step(self, batch):
            return self.loss(batch)

        test_step = predict_step = validation_step
        val_dataloader = test_dataloader = predict_dataloader = Language.train_dataloader

    others = [each for each in all_callbacks() if not isinstance(each, ThroughputMeter | OOMGuard)]
    others.append(OOMGuard("split", exact=False))
    settle = AtBatch(1, lambda _: time.sleep(1.2))  # for a second sample of the GPU
    trainer = fit(gpu, Everything(), [ThroughputMeter(peak_tflops=1), *others, settle], enable_checkpointing=True)
    trainer.test(trainer.lightning_module)
    trainer.predict(trainer.lightning_module)
    bucketed = fit(gpu, Bucketed(device=gpu, unit_sec=1e-4), [ThroughputMeter()])
    keys = "\n".join({*trainer.logger.series, *bucketed.logger.series} - {"train_loss", "epoch"})
    for pattern, placeholder in (
        (r"gpu/\d+", "gpu/<i>"),
        (r"bucket/\w+", "bucket/<name>"),
        ("/(validation|test|predict)/", "/<stage>/"),
        ("time/(data_wait|transfer|forward|backward|optimizer|other)_ms", "time/<part>_ms"),
    ):
        keys = re.sub(pattern, placeholder, keys)
    assert set(keys.split()) == set(first_column(REPOSITORY / "docs/reference.md", "## Metric keys"))


def test_the_findings_are_those_of_the_table_of_codes():
    page = (REPOSITORY / "docs/reference.md").read_text()
    rows = re.findall(r"^\| `([a-z-]+)` \| (\w+) \| [^|]+ \| (.*) \|$", page, re.MULTILINE)
    assert {code for code, _, _ in rows} == set(CODES)
    for code, severity, evidence in rows:
        undocumented = [key for key in CODES[code].evidence if f"`{key}`" not in evidence]
        assert (code, severity, undocumented) == (code, CODES[code].severity, [])
    assert [action for action in get_args(Action) if f"`{action}`" not in page] == []


def test_each_finding_is_explained_outside_the_reference():
    pages = "".join(page.read_text() for page in PAGES if page.name not in ("reference.md", "architecture.md"))
    assert [code for code in CODES if code not in pages] == []


def test_the_command_prints_what_the_readme_shows(capsys):
    ((command, shown),) = re.findall(
        r"\$ lightning-gpu-tools (.*?)\n(.*?)```", (REPOSITORY / "README.md").read_text(), re.DOTALL
    )
    main(shlex.split(command))
    assert capsys.readouterr().out.startswith(shown)


@pytest.mark.slow
@pytest.mark.skipif(not RequirementCache("torchmetrics>=1.8"), reason="an older Pearson of a constant is 1, not NaN")
def test_the_sweep_tells_its_trials_apart():
    printed = subprocess.check_output([sys.executable, REPOSITORY / "examples/nan_sweep.py"], text=True)
    healthy, constant, diverged, missing, root = printed.strip().split("\n\n")
    assert healthy == "A healthy trial: worth keeping."
    assert re.search("worth keeping.*target was constant", constant, re.DOTALL)
    assert re.search("stopped.*has diverged.*had risen", diverged, re.DOTALL)
    assert re.search(r"batch 6.*batch\[0\] held NaN.*rows \[4\]", missing, re.DOTALL)
    assert "SqrtBackward0" in root
