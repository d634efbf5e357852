"""How ranks tell each other things.

Messages go through the key-value store with which torch.distributed started, not through a collective. That works
under every backend, never touches a GPU's queue, can time out, and leaves the user's own collectives in their order.
"""

import copy
import json
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_gpu_tools.errors import GPUToolsError
from lightning_gpu_tools.trainer.internals import sigterm_exception

# A decision waits as long as a process group does by default. A mere report is given up sooner.
DECISION_TIMEOUT_SEC = 1800.0
REPORT_TIMEOUT_SEC = 120.0
_LONG_WAIT_SEC = 0.5

LEFT_ON_SIGTERM = "left-on-sigterm"


class Exchange:
    """Rounds of JSON messages. Every rank must make the same calls in the same order.

    Attributes:
        size: The ranks that take part: 1 under a strategy that doesn't use torch.distributed.
    """

    def __init__(self, trainer: Trainer) -> None:
        self.rank, self.size = 0, 1
        self._trainer, self._rounds = trainer, 0
        self._broadcast_keys: list[str] = []
        if trainer.world_size > 1 and dist.is_available() and dist.is_initialized():
            self.rank, self.size = dist.get_rank(), dist.get_world_size()
            # The store outlives a fit, and under torchrun even the processes.
            self._open(f"lightning_gpu_tools/{trainer.strategy.broadcast(uuid.uuid4().hex)}")
            self._tallies = self._store  # its channels share them

    def _open(self, prefix: str) -> None:
        c10d: Any = dist.distributed_c10d
        self._prefix, self._store = prefix, c10d.PrefixStore(prefix, c10d._get_default_store())

    def channel(self, name: str) -> "Exchange":
        """Another exchange between the same ranks, whose rounds don't have to keep in step with this one's."""
        other = copy.copy(self)
        other._rounds, other._broadcast_keys = 0, []
        if self.size > 1:
            other._open(f"{self._prefix}/{name}")
        return other

    def second_connection(self) -> Any:
        """To this exchange's part of the store, for another thread. The first is locked while torch waits on it."""
        c10d: Any = dist.distributed_c10d
        store = c10d._get_default_store()
        while isinstance(store, c10d.PrefixStore):
            store = store.underlying_store
        if hasattr(store, "host"):
            store = type(store)(store.host, store.port, timeout=timedelta(seconds=REPORT_TIMEOUT_SEC))
        return c10d.PrefixStore(self._prefix, store)

    def gather(self, message: Any, timeout_sec: float = REPORT_TIMEOUT_SEC) -> list[Any] | None:
        """Every rank's message on rank 0, in order of rank. The other ranks don't wait, and get ``None``."""
        if self.size == 1:
            return [message]
        key = self._post(message)
        if self.rank != 0:
            return None
        messages = self._collect(key, timeout_sec)
        self._delete(key, f"{key}/posted", *self._broadcast_keys)  # every rank has read those by now
        self._broadcast_keys = []
        return messages

    def broadcast(self, message: Any, *, is_last: bool = False) -> Any:
        """Rank 0's message on every rank. Rank 0 doesn't wait, unless it says that it ``is_last`` before it leaves."""
        if self.size == 1:
            return message
        self._rounds += 1
        key = str(self._rounds)
        if self.rank == 0:
            self._store.set(key, json.dumps(message))
            self._store.add(f"{key}/read", 1)
            self._broadcast_keys += [key, f"{key}/read"]
            if is_last:
                self._await_all(f"{key}/read", REPORT_TIMEOUT_SEC)
            return message
        if not self.polled(lambda: self._store.check([key]), DECISION_TIMEOUT_SEC):
            raise GPUToolsError(f"Rank 0 did not answer within {DECISION_TIMEOUT_SEC:g} s.")
        message = json.loads(self._store.get(key))
        self._store.add(f"{key}/read", 1)
        return message

    def all_gather(self, message: Any, timeout_sec: float = DECISION_TIMEOUT_SEC) -> list[Any]:
        """Every rank's message on every rank, in order of rank."""
        if self.size == 1:
            return [message]
        key = self._post(message)
        messages = self._collect(key, timeout_sec)
        self._store.add(f"{key}/read", 1)
        if self.rank == 0:  # it may host the store, and may be about to raise
            self._await_all(f"{key}/read", timeout_sec)
            self._delete(key, f"{key}/posted", f"{key}/read")
        return messages

    def tally(self, name: str, amount: int = 0) -> int:
        """Add to a count that all ranks share, outside the rounds. It is 0 once rank 0 has taken the store with it."""
        with suppress(RuntimeError):
            return int(self._tallies.add(name, amount))
        return 0

    def polled(self, is_done: Callable[[], bool], timeout_sec: float) -> bool:
        """Whether it was done in time. A blocking wait in the store would not let Ctrl-C through."""
        started_sec = time.monotonic()
        while not is_done():
            waited_sec = time.monotonic() - started_sec
            if waited_sec > timeout_sec:
                return False
            if waited_sec > _LONG_WAIT_SEC and self.tally(LEFT_ON_SIGTERM):
                raise sigterm_exception(self._trainer)
            time.sleep(min(0.05, 0.0001 + waited_sec / 10))
        return True

    def max_on_device(self, tensor: Tensor) -> None:
        """Replace a tensor by its maximum over the ranks: the one real collective. The host doesn't wait for it."""
        if self.size > 1:
            dist.all_reduce(tensor, op=dist.ReduceOp.MAX)

    def _post(self, message: Any) -> str:
        self._rounds += 1
        key = str(self._rounds)
        self._store.append(key, json.dumps([self.rank, message]) + "\n")
        self._store.add(f"{key}/posted", 1)
        return key

    def _collect(self, key: str, timeout_sec: float) -> list[Any]:
        self._await_all(f"{key}/posted", timeout_sec)
        by_rank = dict(map(json.loads, self._store.get(key).splitlines()))
        return [by_rank[rank] for rank in range(self.size)]

    def _await_all(self, counter: str, timeout_sec: float) -> None:
        if not self.polled(lambda: self._store.add(counter, 0) >= self.size, timeout_sec):
            raise GPUToolsError(
                f"Only {self._store.add(counter, 0)} of {self.size} ranks answered within {timeout_sec:g} s. "
                "A rank has stopped, or the ranks were given different callbacks."
            )

    def _delete(self, *keys: str) -> None:
        for key in keys:
            self._store.delete_key(key)
