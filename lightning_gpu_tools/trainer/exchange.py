"""How ranks tell each other things.

Messages go through the key-value store with which torch.distributed started, not through a collective. That works
under every backend, never touches a GPU's queue, can time out, and leaves the user's own collectives in their order.
"""

import json
import time
import uuid
from typing import Any

import torch.distributed as dist
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_gpu_tools.errors import GPUToolsError

# A decision waits as long as a process group does by default. A mere report is given up sooner.
DECISION_TIMEOUT_SEC = 1800.0
REPORT_TIMEOUT_SEC = 120.0


class Exchange:
    """Rounds of JSON messages. Every rank must make the same calls in the same order.

    Attributes:
        size: The ranks that take part: 1 under a strategy that doesn't use torch.distributed.
    """

    def __init__(self, trainer: Trainer) -> None:
        self.rank, self.size = 0, 1
        self._rounds = 0
        if trainer.world_size > 1 and dist.is_available() and dist.is_initialized():
            self.rank, self.size = dist.get_rank(), dist.get_world_size()
            # The store outlives a fit, and under torchrun even the processes.
            prefix = f"lightning_gpu_tools/{trainer.strategy.broadcast(uuid.uuid4().hex)}"
            c10d: Any = dist.distributed_c10d
            self._store = c10d.PrefixStore(prefix, c10d._get_default_store())

    def gather(self, message: Any, timeout_sec: float = REPORT_TIMEOUT_SEC) -> list[Any] | None:
        """Every rank's message on rank 0, in order of rank. The other ranks don't wait, and get ``None``."""
        if self.size == 1:
            return [message]
        key = self._post(message)
        if self.rank != 0:
            return None
        messages = self._collect(key, timeout_sec)
        self._delete(key, f"{key}/posted")
        return messages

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
        # Polled, since a blocking wait in the store would not let Ctrl-C through.
        started_sec = time.monotonic()
        while (arrived := self._store.add(counter, 0)) < self.size:
            waited_sec = time.monotonic() - started_sec
            if waited_sec > timeout_sec:
                raise GPUToolsError(
                    f"Only {arrived} of {self.size} ranks answered within {timeout_sec:g} s. "
                    "A rank has stopped, or the ranks were given different callbacks."
                )
            time.sleep(min(0.05, 0.0001 + waited_sec / 10))

    def _delete(self, *keys: str) -> None:
        for key in keys:
            self._store.delete_key(key)
