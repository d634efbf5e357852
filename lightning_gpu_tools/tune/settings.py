"""The settings that are tried, by what they do to the result."""

from enum import Enum
from typing import Any

Changes = dict[str, Any]  # from a setting's name to its value


class Effect(str, Enum):
    SAME = "same result"
    ROUNDING = "changes rounding"
    TRAINING = "changes training"


LOADER_SETTINGS = ("num_workers", "persistent_workers", "prefetch_factor", "pin_memory", "batch_size")
FUSABLE = ("Adam", "AdamW", "SGD")  # of torch.optim
EFFECTS = {
    **dict.fromkeys(LOADER_SETTINGS, Effect.SAME),
    # The number of threads sets the order of a sum on the CPU.
    **dict.fromkeys(
        ("threads", "tf32", "precision", "channels_last", "cudnn.benchmark", "fused", "torch.compile"), Effect.ROUNDING
    ),
    "batch_size": Effect.TRAINING,
}


def effect_of(changes: Changes) -> Effect:
    """Return the strongest of their effects."""
    return max((EFFECTS[name] for name in changes), key=list(Effect).index, default=Effect.SAME)


def described(changes: Changes) -> str:
    return ", ".join(name if value is True else f"{name}={value}" for name, value in changes.items()) or "baseline"
