"""A Trainer's ranks. Each registers during ``setup``, which Lightning ends with a barrier."""

from functools import partial
from typing import Any

from lightning_gpu_tools.integrations.lightning.internals import sigterm_exception
from lightning_gpu_tools.integrations.lightning.namespace import Trainer
from lightning_gpu_tools.runtime.exchange import Exchange
from lightning_gpu_tools.runtime.rank_discovery import RankDiscovery
from lightning_gpu_tools.runtime.run_context import Job


class _TrainerExchange(Exchange):
    def __init__(self, trainer: Trainer, *args: Any) -> None:
        super().__init__(*args)
        self._trainer = trainer

    def _batches_done(self) -> int:
        return self._trainer.fit_loop.total_batch_idx + 1  # with those before a resume

    def _sigterm_error(self) -> BaseException:
        return sigterm_exception(self._trainer)


def job_of(trainer: Trainer) -> Job:
    return Job(trainer.global_rank, trainer.local_rank, trainer.node_rank, trainer.world_size)


def ranks_of(trainer: Trainer, gpu_uuid: str | None) -> RankDiscovery:
    return RankDiscovery(job_of(trainer), gpu_uuid, partial(_TrainerExchange, trainer))


def exchange_of_all_ranks(trainer: Trainer) -> Exchange:
    """Make an exchange for code that is no callback. That takes a collective, so every rank must call this."""
    discovery = ranks_of(trainer, None)
    if discovery.has_other_ranks:
        discovery.register([])
        trainer.strategy.barrier()
        discovery.read()
        trainer.strategy.barrier()
    return discovery.everyone
