"""What torch.compile has done again for one function."""

from typing import NamedTuple


class Recompiled(NamedTuple):
    function: str
    location: str | None  # if it is in the user's code
    guard: str  # the latest that failed
    times: int
    seconds: float
    hit_limit: bool
