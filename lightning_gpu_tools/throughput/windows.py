"""Cuts each rank's training into windows, and adds what its host and GPUs did in them, for the rules on speed."""

import os
from contextlib import ExitStack
from typing import Any

from lightning_gpu_tools.devices import host_memory
from lightning_gpu_tools.devices.readings import GPUReading, LoaderSettings, spare_ram_bytes, spare_shared_bytes
from lightning_gpu_tools.devices.sampler import Subscription
from lightning_gpu_tools.runtime.exchange import Exchange
from lightning_gpu_tools.runtime.run_context import RunContext
from lightning_gpu_tools.throughput.cpu_use import CPUUseRecorder
from lightning_gpu_tools.throughput.rates import Tally
from lightning_gpu_tools.throughput.rules.bottleneck import GPULoad, SpeedWindow, is_input_bound
from lightning_gpu_tools.throughput.rules.loader_advice import NodeResources

WINDOW_SEC = 30.0
# NVML averages over up to a second, so a shorter window shows what came before it.
_SAMPLE_INTERVAL_SEC = 1.0


class SpeedWindows:
    """Each rank closes its windows by its own clock. The rules are due when every rank has handed one in."""

    def __init__(self, run: RunContext, exchange: Exchange, cleanup: ExitStack) -> None:
        self._run = run
        self._pids = {peer.pid for peer in exchange.node_peers}
        self._gpu_uuids = exchange.node_gpu_uuids
        self.cpu = CPUUseRecorder(run, self._pids)
        self._cores = self.cpu.cores
        self._subscription: Subscription | None = None
        if self._gpu_uuids and run.job.local_rank == 0:
            self._subscription = run.sampler.subscribe(_SAMPLE_INTERVAL_SEC, uuids=self._gpu_uuids)
            cleanup.callback(run.sampler.unsubscribe, self._subscription)
        self._loader: LoaderSettings | None = None
        self._tally = Tally()
        self._began_sec = run.clock()
        self._has_measured_worker = False
        self._by_rank: dict[int, SpeedWindow] = {}
        self._has_joined = False

    def start(self, loader: LoaderSettings | None) -> None:
        """Open the first window, and drop the readings of the warm-up."""
        self._loader = loader
        self._cores.idle_cores()
        self.cpu.open_window()
        self._take_gpus(final=False)

    def read(self, newly_timed: Tally, final: bool) -> SpeedWindow | None:
        """Add steps to this rank's window, and return it if that closes it."""
        tally = self._tally = self._tally.plus(newly_timed)
        if not tally.training_sec or (tally.training_sec < WINDOW_SEC and not final):
            return None
        self._tally = Tally()
        idle_cores = self._cores.idle_cores()
        thread, cores = self.cpu.close_window(idle_cores)
        window = SpeedWindow(tally, self._loader, self._take_gpus(final), None, thread, cores)
        return window._replace(node=self._node_resources(idle_cores)) if is_input_bound(window) else window

    def so_far(self, untaken: Tally) -> SpeedWindow:
        """Return the open window, with steps that `read` has yet to get. It lacks what takes long to measure."""
        gpus = None
        if self._subscription is not None:
            sampled = self._subscription.so_far()
            gpus = self._loads(sampled.gpus, self._run.clock() - self._began_sec)
        return SpeedWindow(self._tally.plus(untaken), self._loader, gpus, None)

    def join(self, readings: list[Any], final: bool) -> list[SpeedWindow]:
        """Take what `read` returned on each rank. Return a window of each once there is one, and otherwise none."""
        for rank, fields in enumerate(readings):
            if fields is not None:
                self._by_rank[rank] = SpeedWindow.from_json(fields)
        # The tail of a run that has been checked may be too short to show anything.
        if len(self._by_rank) < len(readings) or (final and self._has_joined):
            return []
        self._has_joined = True
        return [self._by_rank.pop(rank) for rank in range(len(readings))]

    def _take_gpus(self, final: bool) -> list[GPULoad] | None:
        if self._subscription is None:
            return []
        window_sec = self._run.clock() - self._began_sec
        self._began_sec += window_sec
        if final and window_sec >= _SAMPLE_INTERVAL_SEC:
            self._run.sampler.sample_now()
        return self._loads(self._subscription.take().gpus, window_sec)

    def _loads(self, sampled: dict[str, GPUReading], window_sec: float) -> list[GPULoad] | None:
        gpus = []
        for uuid in self._gpu_uuids:
            gpu = sampled.get(uuid)
            if gpu is None or gpu.utilization_pct is None or window_sec < _SAMPLE_INTERVAL_SEC:
                return None
            is_alone = len(gpu.processes or ()) <= 1
            gpus.append(
                GPULoad(gpu.utilization_pct / 100, window_sec, is_alone, gpu.sm_active_pct, gpu.tensor_active_pct)
            )
        return gpus

    def _node_resources(self, idle_cores: float) -> NodeResources:
        worker_bytes = None
        if not self._has_measured_worker:  # that takes milliseconds, and only the first finding is kept
            self._has_measured_worker = True
            worker_bytes = host_memory.largest_child_bytes(os.getpid(), besides=self._pids)
        shared = host_memory.shared_memory_capacity()
        return NodeResources(
            ranks=len(self._pids),
            usable_cores=self._cores.usable_cores,
            idle_cores=idle_cores,
            spare_ram_bytes=spare_ram_bytes(host_memory.ram_capacity()),
            spare_shared_bytes=None if shared is None else spare_shared_bytes(shared),
            worker_bytes=worker_bytes,
            busy_cores=self._cores.visible_cores - idle_cores,
        )
