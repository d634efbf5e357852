"""Adds the user's own line to a finding, where samples of the stack have shown one."""

from collections.abc import Sequence
from dataclasses import replace

from lightning_gpu_tools.core.code_line import CodeLine
from lightning_gpu_tools.core.finding import Finding, Fix
from lightning_gpu_tools.core.phases import PART_TITLES

NAMED_CODES = ("input-bound", "hooks-heavy", "slowing-down")
_MIN_SHARE = 0.2
_OUTSIDE_THE_CODE = ("neighbour", "clock", "cpu-contention", "cpu-speed")


def costly_line(finding: Finding, lines: Sequence[CodeLine]) -> CodeLine | None:
    """Return the first of the lines, if it explains the finding."""
    if not lines or lines[0].share < _MIN_SHARE:
        return None
    line = lines[0]
    if finding.code != "slowing-down":
        return line
    evidence = finding.evidence
    if evidence["cause"] in _OUTSIDE_THE_CODE or evidence["part"] != line.part:
        return None
    # It has surely grown if it now takes longer than its whole part did.
    return line if line.share * evidence["recent_part_ms"] > evidence["first_part_ms"] else None


def sentence(code: str, line: CodeLine) -> str:
    subjects = {"input-bound": "the wait", "hooks-heavy": "the hooks' time"}
    subject = subjects.get(code, f"the time in {PART_TITLES.get(line.part, line.part)}")
    return f"{line.share:.0%} of {subject} is in {line}."


def with_line(finding: Finding, line: CodeLine) -> Finding:
    """Name the line, in place of the advice on where to look."""
    fixes = [each for each in finding.fixes if each.action != "inspect"]
    return replace(
        finding,
        message=f"{finding.message} {sentence(finding.code, line)}",
        evidence=finding.evidence | {"location": line.location, "line_fraction": line.share},
        fixes=fixes or [_change_that_line(finding.code)],
    )


def _change_that_line(code: str) -> Fix:
    if code == "hooks-heavy":
        return Fix("change-code", "Run that line less often, or in the background.")
    return Fix("change-code", "See what that line works on, and why it has grown.")
