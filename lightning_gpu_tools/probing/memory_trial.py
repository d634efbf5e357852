"""Runs one batch size on every rank at once, and measures its memory."""

from typing import NamedTuple

import psutil

from lightning_gpu_tools.diagnosis.batch_search import Measurement, Trial
from lightning_gpu_tools.diagnosis.memory_budget import Gauge, Usage, gauges
from lightning_gpu_tools.hardware import host_memory
from lightning_gpu_tools.hardware.device_memory import ASSUMED_CONTEXT_BYTES, DeviceMemory, Peak, is_out_of_memory
from lightning_gpu_tools.probing.sandbox import Sandbox
from lightning_gpu_tools.sizes import Ceiling, format_bytes
from lightning_gpu_tools.trainer import internals
from lightning_gpu_tools.trainer.session import Member

_SHARED_MEMORY_CEILING = Ceiling(share=0.9)


class _Run(NamedTuple):
    """One rank's part of a trial. Memory is without the context."""

    peak_bytes: int
    floor_bytes: int
    ran_out: bool
    step_sec: float = 0.0
    counted_samples: int | None = None
    declared_samples: int | None = None
    loader_ram_bytes: int = 0
    loader_shared_bytes: int = 0


class TrialOutcome(NamedTuple):
    """The same on every rank."""

    trial: Trial
    measurement: Measurement
    counted_samples: int | None  # in the smallest rank's batch
    declared_samples: int | None  # by the loader's own batch_size


class MemoryTrials:
    def __init__(
        self, member: Member, sandbox: Sandbox, memory: DeviceMemory, ceiling: Ceiling, host_ceiling: Ceiling
    ) -> None:
        self._member, self._sandbox, self._memory = member, sandbox, memory
        self._ceiling, self._host_ceiling = ceiling, host_ceiling
        self._session, trainer = member.session, member.trainer
        self._on_cpu = self._session.accelerator.is_cpu
        self._node = f"node {trainer.node_rank}"
        self._device = self._node if self._on_cpu else self._session.accelerator.uuid() or f"rank {trainer.global_rank}"
        # DDP rebuilds its buckets in the second step, and the allocator keeps the first set.
        trained = [each for each in trainer.lightning_module.parameters() if each.requires_grad]
        is_ddp = internals.is_a(trainer.strategy, "DDPStrategy")
        self._late_bytes = sum(each.numel() * each.element_size() for each in trained) if is_ddp else 0
        self._idle = self._idle_usage()

    def run(self, batch_size: int) -> TrialOutcome:
        exchange = self._session.exchange
        with self._sandbox.trial(batch_size):
            own = self._run_here()
        self._memory.release()
        runs = [_Run(*fields) for fields in exchange.all_gather(own)]  # past this, every rank is idle
        self._idle = self._idle_usage()
        context_bytes = self._idle.idle_bytes - self._memory.held_bytes() if not self._on_cpu else 0
        peaks, *pools = zip(
            *exchange.all_gather([own.peak_bytes + context_bytes, *self._usages(own, context_bytes)]), strict=True
        )
        device, ram, shared = ([Usage(*fields) for fields in pool if fields] for pool in pools)
        all_gauges = [
            *self._device_gauges(device),
            *gauges("host-memory", "RAM", ram, self._host_ceiling, per_process=False, fatal=True),
            *gauges("host-memory", "/dev/shm", shared, _SHARED_MEMORY_CEILING, per_process=False, fatal=True),
        ]
        measurement = Measurement(batch_size, all_gauges, ran_out=any(each.ran_out for each in runs))
        trial = Trial(batch_size, None, None, fits=False)
        if not measurement.ran_out:
            samples = sum(each.declared_samples or each.counted_samples or batch_size for each in runs)
            trial = Trial(batch_size, max(peaks), samples / max(each.step_sec for each in runs), measurement.fits)
        counts = [each.counted_samples for each in runs]
        counted = None if None in counts else min(count or 0 for count in counts)
        return TrialOutcome(trial, measurement, counted, runs[0].declared_samples)

    def _run_here(self) -> _Run:
        room_bytes = min(gauge.ceiling_bytes - gauge.used_bytes for gauge in self._device_gauges([self._idle]))
        peak = Peak()
        try:
            with self._memory.watch_peak(cap_bytes=self._memory.held_bytes() + room_bytes) as peak:
                data = self._sandbox.fetch()
                step_sec = self._sandbox.run_steps(data)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return _Run(peak.peak_bytes, peak.peak_bytes, ran_out=True)
        facts = data.counted_samples, data.declared_samples, data.loader_ram_bytes, data.loader_shared_bytes
        del data
        return _Run(peak.peak_bytes, min(self._memory.live_bytes(), peak.peak_bytes), peak.squeezed, step_sec, *facts)

    def _device_gauges(self, ranks: list[Usage]) -> list[Gauge]:
        name = "RAM" if self._on_cpu else "GPU memory"
        return gauges("device-memory", name, ranks, self._ceiling, per_process=True, fatal=self._on_cpu)

    def _idle_usage(self) -> Usage:
        self._memory.release()
        (total_bytes, free_bytes), held_bytes = self._memory.capacity(), self._memory.held_bytes()
        context_bytes = self._memory.overhead_bytes()
        if context_bytes is None:
            context_bytes = min(ASSUMED_CONTEXT_BYTES, total_bytes - free_bytes - held_bytes)
            if self._ceiling.size_bytes is not None:
                self._member.say_once(
                    "the driver doesn't say what this process holds outside torch's allocator, "
                    f"so up to {format_bytes(ASSUMED_CONTEXT_BYTES)} of the ceiling is set aside for that."
                )
        own_bytes = held_bytes + context_bytes
        return Usage(self._device, total_bytes, free_bytes, own_bytes, own_bytes, own_bytes)

    def _usages(self, run: _Run, context_bytes: int) -> tuple[Usage, Usage, Usage | None]:
        """What the real fit will take of the device, of RAM and of shared memory."""
        idle = self._idle
        floor_bytes = run.floor_bytes + context_bytes + self._late_bytes
        peak_bytes = run.peak_bytes + context_bytes + self._late_bytes
        peak_bytes += int(self._memory.drift * max(0, peak_bytes - idle.idle_bytes))
        device = idle._replace(floor_bytes=floor_bytes, peak_bytes=peak_bytes)

        own_bytes = host_memory.proportional_bytes(psutil.Process())
        ram = Usage(self._node, *host_memory.ram_capacity(), own_bytes, own_bytes, own_bytes + run.loader_ram_bytes)
        if self._on_cpu:
            ram = ram._replace(
                floor_bytes=ram.floor_bytes + floor_bytes - idle.idle_bytes,
                peak_bytes=ram.peak_bytes + peak_bytes - idle.idle_bytes,
            )
        capacity = host_memory.shared_memory_capacity()
        # A /dev/shm that others have filled is no concern of a loader without workers.
        if capacity and not run.loader_shared_bytes:
            capacity = capacity._replace(free_bytes=capacity.total_bytes)
        return device, ram, capacity and Usage(self._node, *capacity, 0, 0, run.loader_shared_bytes)
