"""What a callback has found, and its way back to the parent of ``ddp_spawn``."""

import json
import os
import tempfile
import uuid
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any

from lightning_gpu_tools.core import notices
from lightning_gpu_tools.core.codes import condition, row_of
from lightning_gpu_tools.core.finding import Finding, without_trainer


class FindingStore:
    """Holds a callback's findings, and a few JSON-able values.

    No hook runs in the parent of ``ddp_spawn``, and Lightning brings no callback state back to it. So the child
    leaves a file, under a name that only it and its parent know, and the parent reads that when it is asked.
    """

    listener: Callable[[Finding], None] | None = None  # during a run
    has_trainer = True

    def __init__(self) -> None:
        self._findings: list[Finding] = []
        self.of_this_run: list[Finding] = []
        self._values: dict[str, Any] = {}
        self._announces = False
        self._has_parent = False
        self._choose_file()

    @property
    def findings(self) -> list[Finding]:
        self._receive_from_child()
        return self._findings

    @property
    def values(self) -> dict[str, Any]:
        self._receive_from_child()
        return self._values

    def begin(self, *, clears: bool, announces: bool, has_parent: bool) -> None:
        """Start a run in this process. ``clears`` drops the findings of earlier ones."""
        self._receive_from_child()
        if has_parent:
            self._read_file()  # a forked child hasn't seen what an earlier child left
        self.of_this_run = []
        self._announces = announces
        self._has_parent = has_parent
        if clears:
            self._findings = []

    def end(self, tells_parent: bool) -> None:
        self.listener = None
        if tells_parent:
            self.send_to_parent()

    def report(self, finding: Finding, *, quietly: bool = False) -> bool:
        """Keep and announce a finding, unless its condition is known already. Return whether it was new.

        The listener also gets one that is known only from an earlier run.
        """
        if not self.has_trainer:
            finding = without_trainer(finding)
        if condition(finding) in map(condition, self.of_this_run):
            if row_of(finding).is_revised and finding not in self.of_this_run:
                self._revise(finding)
            return False
        self.of_this_run.append(finding)
        is_new = condition(finding) not in map(condition, self._findings)
        if is_new:
            self._findings.append(finding)
            self.send_to_parent()  # now, since the launcher kills every rank when one fails
        listener = self.listener
        if listener is not None:
            listener(finding)
        if is_new and self._announces and not quietly:
            notices.announce(finding)
        return is_new

    def replace_findings(self, findings: list[Finding]) -> None:
        """Replace all findings, and announce none."""
        self._findings = findings
        self.send_to_parent()

    def silence(self) -> None:
        """Announce no more in this run."""
        self._announces = False

    def report_from_any_child(self, finding: Finding) -> None:
        """Add the last finding of a spawned rank to those that rank 0 has left for the parent."""
        if not self._has_parent:
            self._read_file()
            self._has_parent = True
        self.report(finding)

    def send_to_parent(self) -> None:
        if not self._has_parent:
            return
        content = {"findings": [asdict(finding) for finding in self._findings], "values": self._values}
        try:
            handle, draft = tempfile.mkstemp(dir=self._file.parent)
            with os.fdopen(handle, "w") as file:
                json.dump(content, file)
            os.replace(draft, self._file)
        except OSError as error:
            self._has_parent = False
            notices.warn(f"Findings will not reach the parent process: {error!r}.")

    def _revise(self, finding: Finding) -> None:
        for findings in (self.of_this_run, self._findings):
            findings[:] = [finding if condition(each) == condition(finding) else each for each in findings]
        self.send_to_parent()
        if self.listener is not None:
            self.listener(finding)

    def _choose_file(self) -> None:
        self._file = Path(tempfile.gettempdir(), f"lightning-gpu-tools-{uuid.uuid4().hex}.json")
        self._owner_pid = os.getpid()
        weakref.finalize(self, _remove, self._file, self._owner_pid)

    def _receive_from_child(self) -> None:
        if os.getpid() == self._owner_pid and self._read_file():
            _remove(self._file, self._owner_pid)

    def _read_file(self) -> bool:
        try:
            content = json.loads(self._file.read_text())
        except OSError:
            return False
        self._findings = [Finding.from_dict(fields) for fields in content["findings"]]
        self._values = content["values"]
        return True

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = {"_findings": self.findings, "_values": self.values}
        if get_spawning_popen() is not None:  # only a child shares the file; any other copy gets its own
            state |= {"_file": self._file, "_owner_pid": self._owner_pid}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, of_this_run=[], _announces=False, _has_parent=False)
        if "_file" not in state:
            self._choose_file()


def _remove(file: Path, owner_pid: int) -> None:
    if os.getpid() == owner_pid and file.exists():  # a finalizer may run within a step that must write no file
        with suppress(OSError):
            file.unlink()
