"""A line of the user's code, with the time that was spent in it."""

import os
import re
from typing import NamedTuple

_MAX_SOURCE_LENGTH = 100
_MAX_LITERAL_LENGTH = 24  # a longer one may be a token, a path or a prompt
_LITERAL_OR_COMMENT = re.compile(r"""("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')|#.*""")


class CodeLine(NamedTuple):
    """``share`` is of the sampled time in ``part``, and ``step_share`` of all the sampled time."""

    location: str
    source: str
    part: str
    share: float
    step_share: float

    def __str__(self) -> str:
        return f"{self.location}, `{self.source}`" if self.source else self.location


def location(path: str, line: int) -> str:
    """Write ``file:line``, with the file's folders only if it is within the working directory."""
    inside = os.path.abspath(path).removeprefix(os.getcwd() + os.sep)
    return f"{os.path.basename(path) if os.path.isabs(inside) else inside}:{line}"


def quotable(source: str) -> str:
    """Return a line of code without its comment and its long strings."""

    def shortened(match: re.Match[str]) -> str:
        literal = match[1] or ""
        return literal if len(literal) <= _MAX_LITERAL_LENGTH else '"..."'

    code = _LITERAL_OR_COMMENT.sub(shortened, source).strip()
    return code if len(code) <= _MAX_SOURCE_LENGTH else code[: _MAX_SOURCE_LENGTH - 3] + "..."
