"""This process's trial."""

import os
from functools import cache
from pathlib import Path

from lightning_gpu_tools import startup
from lightning_gpu_tools.tune import messages
from lightning_gpu_tools.tune.messages import Request


def folder() -> Path:
    return Path(os.environ[startup.TRIAL])


@cache
def current() -> Request:
    request: Request = messages.read(folder() / messages.REQUEST)
    return request
