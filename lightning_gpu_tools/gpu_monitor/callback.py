"""GPUUtilizationMonitor: what the job's GPUs and its host memory are doing."""

from lightning_gpu_tools.core import arguments
from lightning_gpu_tools.gpu_monitor.engine import MonitorEngine
from lightning_gpu_tools.gpu_monitor.growth import GrowthLoop
from lightning_gpu_tools.integrations.lightning import internals
from lightning_gpu_tools.integrations.lightning.callback import GPUToolsCallback
from lightning_gpu_tools.integrations.lightning.namespace import Trainer
from lightning_gpu_tools.runtime import batches
from lightning_gpu_tools.runtime.engine import EngineContext


class GPUUtilizationMonitor(GPUToolsCallback):
    """Logs what the job's GPUs are doing, the energy that they use, and the job's host memory against its limit.

    One background thread on each node takes the samples. A logged value covers the time since the last one.

    ==========================================  ====================================================================
    ``gpu/<i>/utilization_pct``                 Mean share of the time with a kernel running, of any process
    ``gpu/<i>/memory_used_mib``                 Highest use of the card's memory, by all processes
    ``gpu/<i>/others_memory_mib``               The part of that which is not this job's
    ``gpu/<i>/torch_allocated_mib``             Highest size of this job's tensors; ``torch_reserved_mib``, with cache
    ``gpu/<i>/power_w``, ``temperature_c``      Means
    ``gpu/<i>/sm_clock_mhz``                    Mean; ``memory_clock_mhz`` too
    ``gpu/<i>/power_capped_fraction``           Share of the time; ``thermal_`` and ``hardware_throttled_fraction`` too
    ``gpu/<i>/low_clock_fraction``              Share of the time that it was busy at a low clock for another reason
    ``energy/total_wh``, ``per_sample_j``       Of all the job's GPUs
    ``host/memory_used_mib``                    Highest RAM of the ranks and their loader workers; shared pages once
    ``host/memory_free_mib``, ``_limit_mib``    Under the limit of a control group or SLURM, or else the machine's
    ``host/shared_memory_used_mib``             Of ``/dev/shm``, whose size is ``shared_memory_limit_mib``
    ==========================================  ====================================================================

    Cards with GPM counters add ``gpu/<i>/sm_active_pct`` and ``gpu/<i>/tensor_active_pct``.

    ``<i>`` is nvidia-smi's index. Further nodes log ``gpu/node<n>.<i>/...`` and ``host/node<n>/...``. Above 16 GPUs,
    ``<i>`` is ``min``, ``mean``, ``max`` and ``worst``.

    Its findings are ``gpu-throttled``, ``gpu-shared-with-others``, ``gpu-unreadable``, ``host-memory-pressure`` and
    ``memory-growing``.

    Args:
        interval_sec: The time between two samples.

    Example::

        monitor = GPUUtilizationMonitor(interval_sec=0.5)
        Trainer(callbacks=[monitor]).fit(model)
        throttled = [each.evidence["gpu"] for each in monitor.findings if each.code == "gpu-throttled"]
    """

    def __init__(self, interval_sec: float = 1.0) -> None:
        super().__init__()
        self.interval_sec = arguments.seconds("interval_sec", interval_sec)

    def _create_engine(self, context: EngineContext, trainer: Trainer) -> MonitorEngine:
        return MonitorEngine(
            context,
            self.interval_sec,
            loader_settings=lambda batch: batches.loader_settings(internals.training_loaders(trainer), batch),
            may_be_last_step=lambda: internals.may_be_last_step(trainer),
            sees_batches=not internals.step_fetches_own_batches(trainer),
            growth_loop=GrowthLoop(
                plan=lambda: internals.plan_of_fit(trainer, epoch_finished=context.run.epoch_finished),
                owners=lambda: [*internals.script_objects(trainer), *trainer.loggers],
                loaders=lambda: internals.training_loaders(trainer),
                itself=trainer,
            ),
        )
