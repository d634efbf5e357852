"""The manual's code runs, and its lists are whole."""

import inspect
import re
from pathlib import Path

import pytest

import lightning_gpu_tools
from lightning_gpu_tools import callbacks
from tests.support import Regressor, all_five, fit
from tests.test_throughput_meter import Language

REPOSITORY = Path(__file__).parents[1]
PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


def first_column(page, heading):
    section = page.read_text().split(f"{heading}\n", 1)[1].split("\n## ")[0]
    return re.findall(r"^\| `([^`]+)` \|", section, re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_runs_and_links_lead_somewhere(page):
    names = {"model": Regressor(), "datamodule": None}
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(code.replace("Trainer(\n", "Trainer(accelerator='cpu',\n"), names)
    assert "trainer" not in names or names["trainer"].current_epoch == 2
    links = re.findall(r"\]\(([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("name", callbacks.__all__)
def test_each_callbacks_page_lists_its_arguments(name):
    (page,) = [page for page in PAGES if page.read_text().startswith(f"# {name}\n")]
    assert first_column(page, f"# {name}") == list(inspect.signature(getattr(lightning_gpu_tools, name)).parameters)


def test_the_metric_keys_are_those_that_a_run_logs(gpu):
    logged = set(fit(gpu, Language(), all_five()).logger.series) - {"train_loss", "epoch"}
    keys = {re.sub(r"gpu/\d+", "gpu/<i>", key) for key in logged}
    assert keys == set(first_column(REPOSITORY / "docs/reference.md", "## Metric keys"))


def test_the_finding_codes_are_those_in_the_rules():
    rules = "".join(path.read_text() for path in (REPOSITORY / "lightning_gpu_tools/diagnosis").glob("*.py"))
    codes = set(re.findall(r'(?:Finding\(\s*|code, seen = )"([a-z-]+)"', rules))
    assert codes == set(first_column(REPOSITORY / "docs/reference.md", "## Findings"))
