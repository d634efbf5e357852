"""The tree of processes, and the control groups with which a container or a scheduler limits this one.

All of it works where ``/proc`` is mounted with ``hidepid``, and other users' processes can't be read.
"""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import psutil

_MAX_FILE_BYTES = 64 * 1024


def readable() -> Iterator[tuple[psutil.Process, int]]:
    """Yield each process that may be read, with its parent's id."""
    for pid in psutil.pids():
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            yield process, process.ppid()


def children(parent: psutil.Process, *, recursive: bool = False) -> list[psutil.Process]:
    with suppress(psutil.AccessDenied):  # psutil is quicker, but gives up at the first process that it may not read
        return parent.children(recursive=recursive)
    by_parent = defaultdict(list)
    for process, parent_pid in readable():
        by_parent[parent_pid].append(process)
    found = by_parent.pop(parent.pid, [])
    if recursive:
        for process in found:
            found += by_parent.pop(process.pid, [])
    return found


def has_ended(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return isinstance(error, psutil.NoSuchProcess)


def own_ancestor_pids() -> list[int]:
    """Return them up to the first that can't be read, such as root's sshd."""
    pids = []
    with suppress(psutil.Error):
        pid = psutil.Process().ppid()
        while pid > 0 and pid not in pids:
            pids.append(pid)
            pid = psutil.Process(pid).ppid()
    return pids


def kernel_file(path: str) -> str:
    """Return the text of a small file in ``/proc`` or ``/sys``, or ``""`` if it can't be read.

    Each system call in the sampler's thread takes the GIL from the training loop once, and this makes the fewest.
    """
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, _MAX_FILE_BYTES).decode(errors="replace").strip()
        finally:
            os.close(descriptor)
    except OSError:
        return ""


def control_groups(controller: str, root: Path) -> list[tuple[int, str]]:
    """Return the version and the folder of each group that may hold a limit of this controller, innermost first."""
    return _control_groups(controller, root, kernel_file(os.path.join(root, "proc/self/cgroup")))


@lru_cache
def _control_groups(controller: str, root: Path, memberships: str) -> list[tuple[int, str]]:
    groups = []
    for membership in memberships.splitlines():
        _, controllers, group = membership.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        version = 1 if controllers else 2
        mount = root / "sys/fs/cgroup"
        if version == 1:
            mount /= controller
        # Any ancestor may set the limit, and a container sees its own group at the mount point.
        own = Path(group.lstrip("/"))
        groups += [(version, str(mount / each)) for each in (own, *own.parents) if (mount / each).is_dir()]
    return groups
