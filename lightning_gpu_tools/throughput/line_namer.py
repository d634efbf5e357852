"""Reports the meter's findings on rank 0, each with the user's line that some rank has sampled for it."""

from collections.abc import Callable
from typing import Any

from lightning_gpu_tools.core.code_line import CodeLine
from lightning_gpu_tools.core.finding import Finding
from lightning_gpu_tools.runtime.finding_store import FindingStore
from lightning_gpu_tools.throughput.rules import lines


class LineNamer:
    """A finding doesn't wait for its line. It is revised when that comes."""

    def __init__(self, store: FindingStore, say: Callable[[str], None]) -> None:
        self._store = store
        self._say = say
        self._by_rank: list[dict[str, Any]] = [{}]
        self._unnamed: dict[str, Finding] = {}
        self._reported: set[str] = set()

    def lines(self, code: str, rank: int = 0) -> list[CodeLine]:
        found = self._by_rank[rank] if rank < len(self._by_rank) else {}
        return [CodeLine(*each) for each in found.get(code, ())]

    def add(self, by_rank: list[dict[str, Any]]) -> None:
        """Take each rank's `CostlyLines.found`."""
        self._by_rank = by_rank
        for code, finding in list(self._unnamed.items()):
            line = self._report_with_line(finding)
            if line is not None:
                self._say(f"[{code}] {lines.sentence(code, line)}")

    def report(self, *findings: Finding | None) -> None:
        for finding in filter(None, findings):
            if finding.code not in lines.NAMED_CODES:
                self._store.report(finding)
            elif finding.code not in self._reported or finding.code == "slowing-down":  # which tells of the worst
                self._reported.add(finding.code)
                self._unnamed[finding.code] = finding
                if self._report_with_line(finding) is None:
                    self._store.report(finding)

    def _report_with_line(self, finding: Finding) -> CodeLine | None:
        line = lines.costly_line(finding, self.lines(finding.code, finding.evidence.get("rank") or 0))
        if line is not None:
            del self._unnamed[finding.code]
            self._store.report(lines.with_line(finding, line))
        return line
