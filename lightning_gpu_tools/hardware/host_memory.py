"""The host's RAM: what a job holds, and what it may have."""

import ctypes
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil


class Capacity(NamedTuple):
    total_bytes: int
    free_bytes: int


def job_bytes(pids: Iterable[int]) -> int:
    """The RAM of these processes and all their descendants, with shared pages counted once."""
    family: set[psutil.Process] = set()
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            if (parent := psutil.Process(pid)) not in family:
                family.update([parent, *parent.children(recursive=True)])
    return sum(map(proportional_bytes, family))


def proportional_bytes(process: psutil.Process) -> int:
    """A process's own pages plus its part of each shared one. Only Linux knows; elsewhere, all that is resident."""
    try:
        with suppress(psutil.AccessDenied):
            if (proportional := getattr(process.memory_full_info(), "pss", None)) is not None:
                return int(proportional)
        return process.memory_info().rss
    except (psutil.NoSuchProcess, psutil.AccessDenied):  # loader workers come and go
        return 0


def ram_capacity(root: Path = Path("/")) -> Capacity:
    """The machine's RAM, or less where a control group (a container, a SLURM job) limits this process."""
    machine = psutil.virtual_memory()
    bounds = [Capacity(machine.total, machine.available), *_cgroup_capacities(root)]
    return Capacity(min(each.total_bytes for each in bounds), min(each.free_bytes for each in bounds))


def shared_memory_capacity() -> Capacity | None:
    """``/dev/shm``, through which loader workers hand over their batches. ``None`` where there is none."""
    try:
        usage = shutil.disk_usage("/dev/shm")
    except OSError:
        return None
    return Capacity(usage.total, usage.free) if usage.total else None


def return_freed_memory() -> None:
    """Have glibc hand freed pages back, so that resident memory shows what is in use. Does nothing elsewhere."""
    with suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def _cgroup_capacities(root: Path) -> Iterator[Capacity]:
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, group = membership.split(":", 2)
        if not controllers:
            mount, files = root / "sys/fs/cgroup", ("memory.max", "memory.current", "")
        elif "memory" in controllers.split(","):
            mount, files = root / "sys/fs/cgroup/memory", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
        else:
            continue
        # Any ancestor may set the limit, and a container sees its own group at the mount point.
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            with suppress(OSError, ValueError):  # no such group here, or its limit is "max"
                yield _cgroup_capacity(mount / folder, *files)


def _cgroup_capacity(group: Path, limit_file: str, usage_file: str, stat_prefix: str) -> Capacity:
    limit_bytes, used_bytes = int((group / limit_file).read_text()), int((group / usage_file).read_text())
    stats = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    # The kernel drops cached files before it kills anything.
    cache_bytes = sum(int(stats.get(stat_prefix + name, 0)) for name in ("inactive_file", "active_file"))
    return Capacity(limit_bytes, max(0, limit_bytes - used_bytes + cache_bytes))
