"""The one form in which every callback says what it found."""

from dataclasses import astuple, dataclass, field, replace
from typing import Any, Literal, get_args

Severity = Literal["info", "warning", "error"]

Action = Literal[
    "add-workers",  # more loader workers or prefetched batches, or persistent workers: all take host memory
    "reduce-workers",  # or prefetched batches
    "speed-up-samples",  # less work or waiting for each sample in the loader
    "raise-batch-size",
    "lower-batch-size",
    "set-argument",  # of the Trainer, a loader, an optimizer or one of this package's classes
    "change-code",  # of the model or the script
    "change-data",  # the samples, or how they are drawn and batched
    "change-launch",  # the launcher, the environment, or what is asked of the scheduler or the container
    "free-memory",  # that this process or another holds
    "inspect",  # where to look for the cause
    "none",  # why nothing needs to change, or what won't help
]


@dataclass(frozen=True)
class Fix:
    """One step of a finding's advice. Logic reads its action and arguments, and never its text.

    Attributes:
        action: The kind of change.
        text: The step in whole sentences.
        arguments: The values that it proposes, by the names that the user would set, such as ``{"num_workers": 4}``.
    """

    action: Action
    text: str
    arguments: dict[str, Any] = field(default_factory=dict, hash=False)


class TrainerFix(Fix):
    """A fix in the words of Lightning's Trainer. ``otherwise`` is for any other loop, and empty if there is none."""

    otherwise: str

    def __init__(self, action: Action, text: str, arguments: dict[str, Any] | None = None, *, otherwise: str) -> None:
        super().__init__(action, text, arguments or {})
        vars(self)["otherwise"] = otherwise

    def __eq__(self, other: object) -> bool:  # one that has been stored is a plain Fix
        return isinstance(other, Fix) and astuple(self) == astuple(other)

    __hash__ = Fix.__hash__


@dataclass(frozen=True)
class Finding:
    """Something that a callback saw.

    Attributes:
        code: A stable name for the condition, such as ``"gpu-unused"``. Match on this, not on the message.
        severity: ``"info"``; ``"warning"`` for whatever costs time or correctness; ``"error"`` if it ended the run.
        message: What was seen, with figures.
        advice: What to do about it. Where there are ``fixes``, it is their text.
        evidence: The figures behind the message, ready for ``json.dumps``.
        fixes: The advice as data, the most useful step first.

    Example::

        guard = NaNGuard("skip")
        Trainer(callbacks=[guard]).fit(model)
        bad_steps = [each.evidence["step"] for each in guard.findings if each.code == "non-finite-loss"]
    """

    code: str
    severity: Severity
    message: str
    advice: str = ""
    evidence: dict[str, Any] = field(default_factory=dict, hash=False)
    fixes: list[Fix] = field(default_factory=list, hash=False)

    def __post_init__(self) -> None:
        if self.severity not in get_args(Severity):
            raise ValueError(f"severity={self.severity!r} is not allowed. Use one of {get_args(Severity)}.")
        if self.fixes:
            object.__setattr__(self, "advice", " ".join(fix.text for fix in self.fixes))

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Finding":
        """Reverse ``dataclasses.asdict``."""
        fixes = [Fix(**each) for each in fields["fixes"]]
        return cls(**{**fields, "fixes": fixes})

    def __str__(self) -> str:
        gap = "" if self.message.endswith("\n") else " "
        return f"[{self.code}] {self.message}{gap}{self.advice}".rstrip()


def without_trainer(finding: Finding) -> Finding:
    """Return it with advice for a loop of the script's own."""
    if not any(isinstance(each, TrainerFix) for each in finding.fixes):
        return finding
    fixes = [Fix(each.action, each.otherwise) if isinstance(each, TrainerFix) else each for each in finding.fixes]
    return replace(finding, advice="", fixes=[each for each in fixes if each.text])
