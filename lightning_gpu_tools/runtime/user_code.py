"""Tells the script's own code from that of libraries."""

import os
import re
import sysconfig
from functools import lru_cache
from pathlib import Path
from types import CodeType

import torch

_LIBRARIES = tuple(
    str(folder) + os.sep
    for folder in (sysconfig.get_path("stdlib"), Path(__file__).parents[1], Path(torch.__file__).parent)
)
# Installed, or generated. A notebook's cell may have a name in angle brackets too.
_NOT_WRITTEN_BY_USER = re.compile(r"[/\\]((site|dist)-packages[/\\]|torchinductor_)|^<(?!ipython|stdin)")


def is_users(code: CodeType) -> bool:
    return is_users_file(code.co_filename)


@lru_cache(4096)
def is_users_file(path: str) -> bool:
    return not (path.startswith(_LIBRARIES) or _NOT_WRITTEN_BY_USER.search(path))
