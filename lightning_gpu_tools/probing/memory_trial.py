"""Runs one batch size on every rank at once, and measures its memory."""

import time
from dataclasses import astuple
from typing import NamedTuple

import psutil

from lightning_gpu_tools.diagnosis.batch_search import Measurement, Trial
from lightning_gpu_tools.diagnosis.memory_budget import Gauge, Usage, gauges
from lightning_gpu_tools.errors import GPUToolsError
from lightning_gpu_tools.hardware import host_memory
from lightning_gpu_tools.hardware.device_memory import ASSUMED_CONTEXT_BYTES, DeviceMemory, Peak, is_out_of_memory
from lightning_gpu_tools.probing.sandbox import Sandbox
from lightning_gpu_tools.sizes import Ceiling, format_bytes
from lightning_gpu_tools.trainer import internals
from lightning_gpu_tools.trainer.batches import tensor_bytes
from lightning_gpu_tools.trainer.session import Member

_SHARED_MEMORY_SHARE = 0.9
# How long a rank that ran out of memory waits for the others, at the least.
_STUCK_RANKS_TIMEOUT_SEC = 60.0


class _Run(NamedTuple):
    """One rank's part of a trial. Memory is without the context."""

    peak_bytes: int
    floor_bytes: int
    ran_out: bool
    step_sec: float = 0.0
    counted_samples: int | None = None
    declared_samples: int | None = None
    data_ended: bool = False
    loader_ram_bytes: int = 0
    loader_shared_bytes: int = 0


class TrialOutcome(NamedTuple):
    """The same on every rank."""

    trial: Trial
    measurement: Measurement
    counted_samples: int | None  # in the smallest rank's batch
    declared_samples: int | None  # by the loader's own batch_size
    data_ended: bool  # on some rank, with this one batch


class MemoryTrials:
    def __init__(
        self, member: Member, sandbox: Sandbox, memory: DeviceMemory, ceiling: Ceiling, host_ceiling: Ceiling
    ) -> None:
        self._member, self._sandbox, self._memory = member, sandbox, memory
        self._ceiling, self._host_ceiling = ceiling, host_ceiling
        trainer, accelerator = member.trainer, member.session.accelerator
        self._exchange, self._on_cpu = member.session.exchange, accelerator.is_cpu
        self._node = f"node {trainer.node_rank}"
        self._device = self._node if self._on_cpu else accelerator.uuid() or f"rank {trainer.global_rank}"
        # DDP's buckets come after the trials. It rebuilds them in the second step, and the allocator keeps both sets.
        trained = [each for each in trainer.lightning_module.parameters() if each.requires_grad]
        is_ddp = internals.is_a(trainer.strategy, "DDPStrategy")
        self._late_bytes = 2 * sum(map(tensor_bytes, trained)) if is_ddp else 0
        self._longest_trial_sec = 0.0
        memory.release()
        self._measure_idle()

    def run(self, batch_size: int) -> TrialOutcome:
        started_sec = time.monotonic()
        with self._sandbox.trial(batch_size):
            own = self._run_here()
        self._memory.release()
        self._longest_trial_sec = max(self._longest_trial_sec, time.monotonic() - started_sec)
        runs = self._runs_of_all_ranks(own, batch_size)
        self._measure_idle()  # only now is every rank idle
        usages = self._exchange.all_gather([own.peak_bytes + self._context_bytes, *self._usages(own)])
        peaks, *pools = zip(*usages, strict=True)
        device, ram, shared = ([Usage(*fields) for fields in pool if fields] for pool in pools)
        all_gauges = [
            *self._device_gauges(device),
            *gauges("host-memory", "RAM", ram, per_process=False, fatal=True),
            *gauges("host-memory", "/dev/shm", shared, per_process=False, fatal=True),
        ]
        measurement = Measurement(batch_size, all_gauges, ran_out=any(each.ran_out for each in runs))
        trial = Trial(batch_size, None, None, fits=False)
        if not measurement.ran_out:
            samples = sum(each.declared_samples or each.counted_samples or batch_size for each in runs)
            trial = Trial(batch_size, max(peaks), samples / max(each.step_sec for each in runs), measurement.fits)
        counts = [each.counted_samples for each in runs]
        counted = None if None in counts else min(count or 0 for count in counts)
        return TrialOutcome(
            trial, measurement, counted, runs[0].declared_samples, any(each.data_ended for each in runs)
        )

    def _run_here(self) -> _Run:
        cap_bytes = None
        if self._exchange.size == 1:  # else a failure on one rank could leave the others in a collective of the step
            room_bytes = min(gauge.ceiling_bytes - gauge.used_bytes for gauge in self._device_gauges([self._idle]))
            cap_bytes = self._memory.held_bytes() + room_bytes
        peak = Peak()
        try:
            with self._memory.watch_peak(cap_bytes) as peak:
                data = self._sandbox.fetch()
                step_sec = self._sandbox.run_steps(data)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return _Run(peak.peak_bytes, peak.peak_bytes, ran_out=True)
        facts = {name: value for name, value in data._asdict().items() if name in _Run._fields}
        del data  # the batches must be gone before the floor is measured
        return _Run(peak.peak_bytes, min(self._memory.live_bytes(), peak.peak_bytes), peak.squeezed, step_sec, **facts)

    def _runs_of_all_ranks(self, own: _Run, batch_size: int) -> list[_Run]:
        if not own.ran_out:
            return [_Run(*fields) for fields in self._exchange.all_gather(own)]
        try:
            timeout_sec = _STUCK_RANKS_TIMEOUT_SEC + 20 * self._longest_trial_sec
            return [_Run(*fields) for fields in self._exchange.all_gather(own, timeout_sec)]
        except GPUToolsError as error:
            raise GPUToolsError(
                f"Rank {self._exchange.rank} ran out of memory in a trial at batch size {batch_size}, and the other "
                "ranks are still in that step, most likely in a collective. Pass a max_batch_size below that."
            ) from error

    def _device_gauges(self, ranks: list[Usage]) -> list[Gauge]:
        name = "RAM" if self._on_cpu else "GPU memory"
        return gauges("device-memory", name, ranks, per_process=True, fatal=self._on_cpu)

    def _measure_idle(self) -> None:
        capacity, held_bytes = self._memory.capacity(), self._memory.held_bytes()
        context_bytes = self._memory.overhead_bytes()
        if context_bytes is None:
            context_bytes = min(ASSUMED_CONTEXT_BYTES, capacity.total_bytes - capacity.free_bytes - held_bytes)
            if self._ceiling.size_bytes is not None:
                self._member.say_once(
                    "the driver doesn't say what this process holds outside torch's allocator, "
                    f"so up to {format_bytes(ASSUMED_CONTEXT_BYTES)} of the ceiling is set aside for that."
                )
        self._context_bytes, own_bytes = context_bytes, held_bytes + context_bytes
        self._idle = Usage(self._device, *capacity, own_bytes, own_bytes, own_bytes, *astuple(self._ceiling))

    def _usages(self, run: _Run) -> tuple[Usage, Usage, Usage | None]:
        """What the real fit will take of the device, of RAM and of shared memory."""
        idle = self._idle
        floor_bytes = run.floor_bytes + self._context_bytes + self._late_bytes
        peak_bytes = run.peak_bytes + self._context_bytes + self._late_bytes
        peak_bytes += int(self._memory.drift * max(0, peak_bytes - idle.idle_bytes))
        device = idle._replace(floor_bytes=floor_bytes, peak_bytes=peak_bytes)

        own_bytes = host_memory.proportional_bytes(psutil.Process())
        ram_floor_bytes = own_bytes + (floor_bytes - idle.idle_bytes if self._on_cpu else 0)
        ram_peak_bytes = own_bytes + (peak_bytes - idle.idle_bytes if self._on_cpu else 0) + run.loader_ram_bytes
        ceiling = astuple(self._host_ceiling)
        ram = Usage(self._node, *host_memory.ram_capacity(), own_bytes, ram_floor_bytes, ram_peak_bytes, *ceiling)

        if (capacity := host_memory.shared_memory_capacity()) is None:
            return device, ram, None
        # A /dev/shm that others have filled is no concern of a loader without workers.
        free_bytes = capacity.free_bytes if run.loader_shared_bytes else capacity.total_bytes
        shared = Usage(
            self._node, capacity.total_bytes, free_bytes, 0, 0, run.loader_shared_bytes, _SHARED_MEMORY_SHARE
        )
        return device, ram, shared
