"""Where the script makes a thing. A change is made to what that line makes, just as an edit would."""

import sys
import traceback
from collections.abc import Iterator
from types import FrameType

from lightning_gpu_tools.runtime.user_code import is_users
from lightning_gpu_tools.tune.messages import Site

ATTRIBUTE = "_gpu_tools_site"


def callers() -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(sys._getframe()))


def of_call(callee: str) -> Site:
    frame = next((each for each in callers() if is_users(each.f_code)), None)
    return Site("", 0, callee) if frame is None else Site(frame.f_code.co_filename, frame.f_lineno, callee)


def of(made: object) -> Site | None:
    return getattr(made, "__dict__", {}).get(ATTRIBUTE)
