"""Finds out which ranks have which engines, with no collective. Each registers, and reads once all have."""

import json
import os
import uuid
from collections.abc import Callable
from typing import Any

import psutil
import torch.distributed as dist

from lightning_gpu_tools.core import notices
from lightning_gpu_tools.core.errors import GPUToolsError
from lightning_gpu_tools.core.units import named_ranks
from lightning_gpu_tools.runtime.exchange import Exchange, Peer, job_store
from lightning_gpu_tools.runtime.run_context import Job

_REGISTRATIONS = "registration"
_READERS = "registration-readers"
_CLOCK_TOLERANCE_SEC = 2.0


class RankDiscovery:
    """The ranks of one run, and the kinds of engine that each has.

    Attributes:
        has_other_ranks: Other ranks can be reached. A strategy that doesn't use torch.distributed hides them.
        everyone: After `read`, the exchange between all ranks, if all have registered. Else this rank's alone.
    """

    def __init__(self, job: Job, gpu_uuid: str | None, new_exchange: Callable[..., Exchange] = Exchange) -> None:
        self.has_other_ranks = job.world_size > 1 and dist.is_available() and dist.is_initialized()
        self._job = job
        self._new_exchange = new_exchange
        self._me = Peer(job.node_rank, os.getpid(), gpu_uuid)
        self._kinds_by_rank: dict[int, list[str]] = {}
        self.everyone = self._alone()

    def register(self, kinds: list[str]) -> None:
        """Tell the others which engines this rank has. A later call takes the place of an earlier one."""
        registration = {
            "rank": dist.get_rank(),
            "peer": self._me,
            "started_at_sec": psutil.Process().create_time(),
            "kinds": kinds,
            "run": uuid.uuid4().hex,  # the store outlives a run, and under torchrun even the processes
        }
        job_store().append(_REGISTRATIONS, json.dumps(registration) + "\n")

    def wait_for_all(self, timeout_sec: float) -> None:
        """Take the place of a barrier between `register` and `read`, where other ranks may never come."""
        store = job_store()

        def have_all_registered() -> bool:
            registered = store.get(_REGISTRATIONS).splitlines() if store.check([_REGISTRATIONS]) else ()
            return len(registered) >= self._job.world_size

        self.everyone.polled(have_all_registered, timeout_sec)

    def read(self) -> None:
        store = job_store()
        if not store.check([_REGISTRATIONS]):
            return
        by_rank = {each["rank"]: each for each in map(json.loads, store.get(_REGISTRATIONS).splitlines())}
        if store.add(_READERS, 1) >= len(by_rank):  # the last reader clears it for the next run
            store.delete_key(_REGISTRATIONS)
            store.delete_key(_READERS)
        self._kinds_by_rank = {rank: each["kinds"] for rank, each in by_rank.items()}
        if len(by_rank) == dist.get_world_size():
            peers = [Peer(*by_rank[rank]["peer"]) for rank in range(len(by_rank))]
            processes = {rank: self._process_of(each) for rank, each in by_rank.items()}
            visible = {rank: process for rank, process in processes.items() if process is not None}
            self.everyone = self._new_exchange(by_rank[0]["run"], dist.get_rank(), peers, visible)

    def ranks_without(self, kind: str) -> list[int]:
        ranks = range(dist.get_world_size()) if self.has_other_ranks else ()
        return [rank for rank in ranks if kind not in self._kinds_by_rank.get(rank, ())]

    def exchange_for(self, kind: str) -> Exchange:
        return self._alone() if self.ranks_without(kind) else self.everyone.channel(kind)

    def refusal(self, name: str, kind: str) -> GPUToolsError:
        return GPUToolsError(
            f"{name} acts on all ranks together, but is missing on {named_ranks(self.ranks_without(kind))}, or only "
            "watches there. Give every rank the same."
        )

    def warn_if_alone(self, name: str, kind: str, launcher: str = "The launcher") -> None:
        """Warn, on the first rank that has this engine, if others lack it."""
        job = self._job
        missing = self.ranks_without(kind)
        if missing and job.rank == min(set(range(job.world_size)) - set(missing), default=0):
            notices.warn(
                f"{name} is missing on {named_ranks(missing)}, so it watches rank {job.rank} alone. It "
                "leaves out sums over the ranks, and can't compare them. Add it on every rank for those."
            )
        elif job.world_size > 1 and not self.has_other_ranks and job.rank == 0:
            notices.warn(f"{launcher} hides the other ranks, so {name} watches rank 0 alone.")

    def _alone(self) -> Exchange:
        return self._new_exchange("", 0, [self._me])

    def _process_of(self, registration: dict[str, Any]) -> psutil.Process | None:
        """Return ``None`` for a rank on another node, or in another container."""
        peer = Peer(*registration["peer"])
        if peer.node != self._me.node:
            return None
        try:
            process = psutil.Process(peer.pid)
            is_same = abs(process.create_time() - registration["started_at_sec"]) < _CLOCK_TOLERANCE_SEC
        except psutil.Error:
            return None
        return process if is_same else None
