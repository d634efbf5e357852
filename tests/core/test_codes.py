"""The table of finding codes agrees with the rules."""

import ast
import re
from dataclasses import asdict
from pathlib import Path

import pytest

import lightning_gpu_tools
from lightning_gpu_tools.core.codes import CODES, condition, new_finding
from lightning_gpu_tools.core.finding import Finding, Fix
from lightning_gpu_tools.throughput.rules.lines import NAMED_CODES

SOURCES = {path: path.read_text() for path in Path(lightning_gpu_tools.__file__).parent.rglob("*.py")}


def codes_made_in(source):
    calls = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)]
    firsts = [each.args[0] for each in calls if ast.unparse(each.func) == "new_finding"]
    return [each.value for each in firsts if isinstance(each, ast.Constant)]


def test_each_rule_spells_the_evidence_that_the_table_declares():
    """A key that a rule leaves out reads as unknown, so a misspelt one would pass unseen."""
    for path, source in SOURCES.items():
        for code in codes_made_in(source):
            unnamed = [key for key in CODES[code].evidence if not re.search(rf"\b{key}\b", source)]
            if code in NAMED_CODES:  # another rule adds it
                unnamed = [key for key in unnamed if key != "location"]
            assert unnamed == (["gpu"] if code == "host-memory-pressure" and unnamed else []), (path, code)


@pytest.mark.parametrize("code", CODES)
def test_a_stated_speedup_counts_in_the_ranking(code):
    assert CODES[code].gain is not None or "speedup" not in CODES[code].evidence
    assert set(CODES[code].explains) <= set(CODES)


def test_a_finding_takes_its_severity_and_keys_from_the_table_and_its_advice_from_its_fixes():
    fixes = [Fix("change-code", "Log less."), Fix("inspect", "Profile it.")]
    finding = new_finding("hooks-heavy", "Hooks are slow.", fixes, {"speedup": 2.0})
    assert (finding.severity, finding.evidence) == (
        "warning",
        {"hooks_fraction": None, "speedup": 2.0, "location": None},
    )
    assert str(finding) == "[hooks-heavy] Hooks are slow. Log less. Profile it."
    assert Finding.from_dict(asdict(finding)) == finding


@pytest.mark.parametrize(("code", "is_new"), [("straggler", True), ("input-bound", False)])
def test_only_some_findings_are_reported_again_for_another_rank(code, is_new):
    first, second = (new_finding(code, "", evidence={"rank": rank}) for rank in (0, 1))
    assert (condition(first) != condition(second)) == is_new
