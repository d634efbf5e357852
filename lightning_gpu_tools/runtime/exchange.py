"""How ranks tell each other things.

Messages go through the key-value store with which torch.distributed started, not through a collective. That works
under every backend, never touches a GPU's queue, can time out, and leaves the user's own collectives in their order.
"""

import copy
import json
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

import psutil
import torch.distributed as dist
from torch import Tensor

from lightning_gpu_tools.core.codes import EVEN_OUT_BATCHES, new_finding
from lightning_gpu_tools.core.errors import GPUToolsError
from lightning_gpu_tools.core.finding import Finding
from lightning_gpu_tools.devices.processes import has_ended

# A decision waits as long as a process group does by default, and less for ranks that may be stuck in a collective.
DECISION_TIMEOUT_SEC = 1800.0
SHORT_TIMEOUT_SEC = 120.0
_READING_TIMEOUT_SEC = 5.0  # for ranks that are known to be looking for a message
_LEAVING_TIMEOUT_SEC = 1.0
_LONG_WAIT_SEC = 0.2
_PROGRESS_INTERVAL_SEC = 1.0

LEFT_ON_SIGTERM = "left-on-sigterm"
_LEFT = "left"
_BATCHES = "batches"


class Peer(NamedTuple):
    """One rank of the job."""

    node: int
    pid: int
    gpu_uuid: str | None


class RankLeftError(GPUToolsError):
    """A rank whose answer was needed has failed or been killed."""


class UnevenBatchesError(GPUToolsError):
    """This rank's epoch has ended, and another's goes on."""


def job_store(prefix: str = "") -> Any:
    c10d: Any = dist.distributed_c10d
    return c10d.PrefixStore(f"lightning_gpu_tools/{prefix}", c10d._get_default_store())


class Exchange:
    """JSON messages between some ranks. No wait outlives the rank that it is for.

    `gather`, `broadcast` and `all_gather` are for decisions: every rank must make the same calls in the same order.
    A watcher uses `Reports`, which is built on the other methods.

    Attributes:
        rank: This one's place in `peers`.
        peers: All the job's ranks, or this one alone.
    """

    def __init__(
        self,
        run: str,
        rank: int,
        peers: list[Peer],
        processes: dict[int, psutil.Process] | None = None,
    ) -> None:
        self.rank = rank
        self.size = len(peers)
        self.peers = peers
        self.node_peers = [peer for peer in peers if peer.node == peers[rank].node]
        self.node_gpu_uuids = [peer.gpu_uuid for peer in self.node_peers if peer.gpu_uuid]
        self._processes = processes or {}
        self._prefix = run
        self._rounds = self._announcements = 0
        self._batches_begun = [0]  # one count for all its channels
        if self.size > 1:
            self._store = self._shared = job_store(run)  # _shared is the same for all its channels

    def channel(self, name: str) -> "Exchange":
        """Return another exchange between the same ranks, whose rounds don't have to keep in step with this one's."""
        other = copy.copy(self)
        other._rounds = other._announcements = 0
        other._prefix = f"{self._prefix}/{name}"
        if self.size > 1:
            other._store = job_store(other._prefix)
        return other

    def second_connection(self) -> Any:
        """Connect another thread to this exchange's keys. The first connection is locked while torch waits on it."""
        c10d: Any = dist.distributed_c10d
        store = c10d._get_default_store()
        while isinstance(store, c10d.PrefixStore):
            store = store.underlying_store
        if hasattr(store, "host"):
            store = type(store)(store.host, store.port, timeout=timedelta(seconds=SHORT_TIMEOUT_SEC))
        return c10d.PrefixStore(f"lightning_gpu_tools/{self._prefix}", store)

    def gather(self, message: Any) -> list[Any] | None:
        """Return every rank's message on rank 0, in order of rank. The other ranks don't wait, and get ``None``."""
        if self.size == 1:
            return [message]
        key = self._post_next(message)
        if self.rank != 0:
            return None
        messages = self._collect(key, DECISION_TIMEOUT_SEC)
        self.discard(key)
        return messages

    def all_gather(self, message: Any, timeout_sec: float = DECISION_TIMEOUT_SEC) -> list[Any]:
        """Return every rank's message on every rank, in order of rank."""
        if self.size == 1:
            return [message]
        key = self._post_next(message)
        messages = self._collect(key, timeout_sec)
        self._store.add(f"{key}/read", 1)
        # Rank 0 may host the store, and may be about to raise.
        if self.rank == 0 and self.polled(lambda: self._is_counted(f"{key}/read"), _READING_TIMEOUT_SEC):
            self.discard(key)
            self._store.delete_key(f"{key}/read")
        return messages

    def broadcast(self, message: Any, *, is_last: bool = False) -> Any:
        """Return rank 0's message on every rank. Rank 0 waits only if the message ``is_last`` before it leaves."""
        if self.rank == 0:
            key = self.announce(message)
            if is_last and self.size > 1:
                self.polled(lambda: not self._store.check([key]), _READING_TIMEOUT_SEC)
            return message
        received = self.receive(DECISION_TIMEOUT_SEC)
        if received is None:
            raise self._error_for([0], DECISION_TIMEOUT_SEC)
        return received[0]

    def announce(self, message: Any) -> str:
        """On rank 0, leave a message for each other rank to `receive`."""
        self._announcements += 1
        key = f"announcement/{self._announcements}"
        if self.size > 1:
            self._store.set(key, json.dumps(message))
        return key

    def receive(self, timeout_sec: float) -> tuple[Any] | None:
        """Return rank 0's next announcement, or ``None`` if that is not there in time."""
        key = f"announcement/{self._announcements + 1}"
        if not self.polled(lambda: self._store.check([key]), timeout_sec, awaited=lambda: [0]):
            return None
        self._announcements += 1
        message = json.loads(self._store.get(key))
        if self._store.add(f"{key}/read", 1) == self.size - 1:
            self._store.delete_key(f"{key}/read")
            self._store.delete_key(key)
        return (message,)

    def post(self, key: str, message: Any) -> None:
        self._store.append(key, json.dumps([self.rank, message]) + "\n")
        self._store.add(f"{key}/posted", 1)

    def messages(self, key: str, timeout_sec: float) -> list[Any] | None:
        """Return what every rank has posted, or ``None`` if not all have in time."""
        if not self.polled(lambda: self._is_counted(f"{key}/posted"), timeout_sec, lambda: self.missing(key)):
            return None
        by_rank = self._posted(key)
        return [by_rank[rank] for rank in range(self.size)] if len(by_rank) == self.size else None

    def missing(self, key: str) -> list[int]:
        """Return the ranks that have not posted. Call it after this one has."""
        return sorted(set(range(self.size)) - self._posted(key).keys())

    def discard(self, key: str) -> None:
        self._store.delete_key(key)
        self._store.delete_key(f"{key}/posted")

    def tally(self, name: str, amount: int = 0) -> int:
        """Add to a count that all ranks share, outside the rounds. It is 0 once rank 0 has taken the store with it."""
        with suppress(RuntimeError):
            return int(self._shared.add(name, amount))
        return 0

    def polled(
        self, is_done: Callable[[], bool], timeout_sec: float, awaited: Callable[[], Iterable[int]] = tuple
    ) -> bool:
        """Poll, and return whether it was done in time and before an ``awaited`` rank had gone.

        A blocking wait in the store would not let Ctrl-C through.
        """
        started_sec = time.monotonic()
        while not is_done():
            waited_sec = time.monotonic() - started_sec
            if waited_sec >= timeout_sec:
                return False
            if waited_sec > _LONG_WAIT_SEC and self._any_has_gone(awaited):
                return is_done()
            time.sleep(min(0.05, 0.0001 + waited_sec / 10))
        return True

    def gone(self) -> set[int]:
        """Return the ranks that have said that they leave, and those on this node whose process has ended."""
        gone = {rank for rank, process in self._processes.items() if has_ended(process)}
        if 0 not in gone and self.size > 1:
            with suppress(RuntimeError):
                gone.update(map(int, self._shared.get(_LEFT).split()) if self._shared.check([_LEFT]) else ())
        return gone

    def has_lost_rank_0(self) -> bool:
        """Tell from this node's processes. Rank 0 may host the store, and torch logs each failed call at length."""
        return 0 in self._processes and has_ended(self._processes[0])

    def can_see(self, ranks: Iterable[int]) -> bool:
        """Return whether `gone` would tell if one of these were killed."""
        return self._processes.keys() >= set(ranks)

    def leave(self) -> None:
        """Tell the others not to wait for this rank. In a thread, since a store whose host is frozen never answers."""

        def tell() -> None:
            with suppress(RuntimeError):
                self._shared.append(_LEFT, f"{self.rank} ")

        if self.size > 1 and not self.has_lost_rank_0():
            thread = threading.Thread(target=tell, name="lightning-gpu-tools-leaving", daemon=True)
            thread.start()
            thread.join(_LEAVING_TIMEOUT_SEC)

    def begin_batch(self) -> None:
        """Tell the others that this rank begins a training batch. It doesn't wait for the store."""
        self._batches_begun[0] += 1
        self._shared.set(f"{_BATCHES}/{self.rank}", str(self._batches_begun[0]))

    def max_on_device(self, tensor: Tensor) -> None:
        """Replace a tensor by its maximum over the ranks: the one real collective. The host doesn't wait for it."""
        if self.size > 1:
            dist.all_reduce(tensor, op=dist.ReduceOp.MAX)

    def _any_has_gone(self, ranks: Callable[[], Iterable[int]]) -> bool:
        gone = self.gone()
        return bool(gone) and not gone.isdisjoint(ranks())  # asking for the ranks costs a call to the store

    def _batches_done(self) -> int:
        return self._batches_begun[0]

    def _sigterm_error(self) -> BaseException:
        return SystemExit()

    def _post_next(self, message: Any) -> str:
        self._rounds += 1
        key = f"round/{self._rounds}"
        self.post(key, message)
        return key

    def _posted(self, key: str) -> dict[int, Any]:
        return dict(map(json.loads, self._store.get(key).splitlines()))

    def _is_counted(self, counter: str) -> bool:
        return bool(self._store.add(counter, 0) >= self.size)

    def _collect(self, key: str, timeout_sec: float) -> list[Any]:
        deadline_sec = time.monotonic() + timeout_sec
        while True:
            messages = self.messages(key, min(timeout_sec, _PROGRESS_INTERVAL_SEC))
            if messages is not None:
                return messages
            # These two are read first, since a rank posts before it goes on or leaves.
            ahead = self._ranks_ahead()
            gone = self.gone()
            missing = self.missing(key)
            ahead.intersection_update(missing)
            if ahead:
                raise UnevenBatchesError(out_of_data(self.rank, min(ahead), self._batches_done()))
            if gone.intersection(missing) or time.monotonic() > deadline_sec:
                raise self._error_for(missing, timeout_sec)

    def _ranks_ahead(self) -> set[int]:
        """Return the ranks that have begun a batch that this one has not. They wait in that batch's collectives."""
        keys = [f"{_BATCHES}/{rank}" for rank in range(self.size)]
        if not self._batches_begun[0] or not self._shared.check(keys):
            return set()
        return {rank for rank, count in enumerate(self._shared.multi_get(keys)) if int(count) > self._batches_begun[0]}

    def _error_for(self, missing: list[int], timeout_sec: float) -> BaseException:
        if self.tally(LEFT_ON_SIGTERM):
            return self._sigterm_error()
        gone = self.gone().intersection(missing)
        if gone:
            return RankLeftError(f"Rank {min(gone)} has left the run. Its own output says why.")
        return GPUToolsError(f"Only {self.size - len(missing)} of {self.size} ranks answered within {timeout_sec:g} s.")


def out_of_data(rank: int, other_rank: int, batches: int) -> Finding:
    """Make the finding of a rank that is out of data when it needs the others for a decision."""
    message = f"Rank {rank} ran out of data after {batches:,} batches, and rank {other_rank} has more."
    evidence = {"rank": rank, "cause": "out-of-data", "stalled_sec": 0.0, "stack": []}
    return new_finding("rank-stalled", message, [EVEN_OUT_BATCHES], evidence, severity="error")
