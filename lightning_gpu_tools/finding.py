"""The one form in which every callback says what it found."""

from dataclasses import dataclass, field
from typing import Any, Literal, get_args

Severity = Literal["info", "warning", "error"]


@dataclass(frozen=True)
class Finding:
    """Something that a callback saw.

    Attributes:
        code: A stable name for the condition, such as ``"gpu-unused"``. Match on this, not on the message.
        severity: ``"info"``; ``"warning"`` for whatever costs time or correctness; ``"error"`` if it ended the run.
        message: What was seen, with figures.
        advice: What to do about it.
        evidence: The figures behind the message, ready for ``json.dumps``.
    """

    code: str
    severity: Severity
    message: str
    advice: str = ""
    evidence: dict[str, Any] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        if self.severity not in get_args(Severity):
            raise ValueError(f"severity={self.severity!r} is not allowed. Use one of {get_args(Severity)}.")

    def __str__(self) -> str:
        gap = "" if self.message.endswith("\n") else " "
        return f"[{self.code}] {self.message}{gap}{self.advice}".rstrip()
