"""What torch.compile has done in this process."""

import re
from itertools import takewhile
from types import CodeType
from typing import Any

from torch._dynamo import utils
from torch._dynamo.utils import counters

from lightning_gpu_tools.core.code_line import location, quotable
from lightning_gpu_tools.core.recompiled import Recompiled
from lightning_gpu_tools.runtime.user_code import is_users, is_users_file

_RESUMED = re.compile(r"torch_dynamo_resume_in_(\w+)_at_(\d+)")  # what follows a graph break
_GUARDED_LINE = re.compile(r'File "(.+)", line (\d+)')
_STRING_VALUE = re.compile(r"""== ('[^']*'|"[^"]*")""")  # which may be data


def compiled_graphs() -> int:
    """Return how many graphs ``torch.compile`` has made in this process."""
    stats = counters.get("stats")
    return stats["unique_graphs"] if stats else 0


class RecompileLog:
    """Follows Dynamo's own records, from now on."""

    def __init__(self) -> None:
        self._latest: Any = next(reversed(utils.get_compilation_metrics()), None)
        self._by_frame: dict[str, Recompiled] = {}

    def read(self) -> list[Recompiled]:
        new = list(takewhile(lambda each: each is not self._latest, reversed(utils.get_compilation_metrics())))
        for record in reversed(new):
            self._latest = record
            self._add(record)
        return list(self._by_frame.values())

    def _add(self, record: Any) -> None:
        frame, _, number = str(record.compile_id).rpartition("/")
        if record.is_forward is False or not number.isdigit():
            return
        failure = _guard_failure(f"{frame}/{int(number) - 1}: ")
        if failure is None:
            return
        hit_limit = bool(re.search("recompile.limit|cache_size_limit", record.fail_reason or ""))
        before = self._by_frame.get(frame, Recompiled("", None, "", 0, 0.0, False))
        self._by_frame[frame] = Recompiled(
            *_described(*failure),
            before.times + (not hit_limit),
            before.seconds + (record.duration_us or 0) / 1e6,
            before.hit_limit or hit_limit,
        )


def _guard_failure(compile_id: str) -> tuple[CodeType, str] | None:
    for code, reasons in list(utils.guard_failures.items()):
        for reason in map(str, reversed(reasons)):
            if reason.startswith(compile_id):
                return code, reason.removeprefix(compile_id)
    return None


def _described(code: CodeType, reason: str) -> tuple[str, str | None, str]:
    resumed = _RESUMED.fullmatch(code.co_name)
    name, line = resumed.groups() if resumed else (code.co_name, code.co_firstlineno)
    places = [(code.co_filename, line)] if is_users(code) else []
    places += [each for each in _GUARDED_LINE.findall(reason) if is_users_file(each[0])]
    guard = quotable(_STRING_VALUE.sub("== '...'", reason.partition("\n")[0]))
    return name, location(places[-1][0], int(places[-1][1])) if places else None, guard
