"""GPUUtilizationMonitor: what the job's GPUs and its host memory are doing."""

import time
from dataclasses import asdict
from typing import Any

from lightning_gpu_tools import arguments
from lightning_gpu_tools.callbacks.base import SessionCallback
from lightning_gpu_tools.diagnosis import gpu_health
from lightning_gpu_tools.diagnosis.readings import GPU_FIGURES, GPUReading, gpu_label
from lightning_gpu_tools.finding import Finding
from lightning_gpu_tools.hardware.sampler import PATIENCE_SEC, Subscription, Window
from lightning_gpu_tools.sizes import MiB, format_bytes
from lightning_gpu_tools.trainer.session import Member, Session


class GPUUtilizationMonitor(SessionCallback["_Monitor"]):
    """Logs utilization, memory, power and temperature of the job's GPUs, and the job's host memory.

    One background thread on each node takes the samples. A logged value covers those since the last one.

    =============================  ================================================================
    ``gpu/<i>/utilization_pct``    Mean share of the time with a kernel running, of any process
    ``gpu/<i>/memory_used_mib``    Highest use of the card's memory, by all processes
    ``gpu/<i>/power_w``            Mean draw
    ``gpu/<i>/temperature_c``      Mean temperature
    ``host/memory_used_mib``       Highest RAM of the ranks and their loader workers; shared pages once
    =============================  ================================================================

    ``<i>`` is nvidia-smi's index. Further nodes log ``gpu/node<n>.<i>/...`` and ``host/node<n>/...``.

    Args:
        interval_sec: The time between two samples.
    """

    def __init__(self, interval_sec: float = 1.0) -> None:
        super().__init__()
        self.interval_sec = arguments.seconds("interval_sec", interval_sec)

    def _new_member(self, session: Session) -> "_Monitor":
        return _Monitor(self, session)


class _Monitor(Member):
    def __init__(self, callback: GPUUtilizationMonitor, session: Session) -> None:
        super().__init__(type(callback).__name__, session, callback._outcome)
        self._interval_sec = callback.interval_sec
        self._node = self.trainer.node_rank
        self._peers = [peer for peer in session.peers if peer.node == self._node]
        self._uuids = {peer.gpu_uuid for peer in self._peers if peer.gpu_uuid}
        self._metrics: dict[str, float] = {}
        self._recent: Subscription | None = None

    def start_training(self) -> None:
        if not self._uuids:
            device = self.session.accelerator.device
            reason = "this run uses no GPU" if self.session.accelerator.is_cpu else f"NVML can't read {device}"
            self.say_once(f"{reason}, so only the host's memory is logged.")
        if self.trainer.local_rank == 0:
            self._recent, self._whole_fit = self._subscribe(), self._subscribe()
            self._sampled_at_sec = time.monotonic()

    def _subscribe(self) -> Subscription:
        sampler, pids = self.session.sampler, [peer.pid for peer in self._peers]
        subscription = sampler.subscribe(self._interval_sec, gpus=bool(self._uuids), host_pids=pids)
        self.cleanup.callback(sampler.unsubscribe, subscription)
        return subscription

    def read(self, final: bool) -> Any:
        if self._recent is None:
            return {}
        if final:
            self.session.sampler.sample_now()
        window, findings = self._recent.take(), []
        if window.samples:  # else steps are logged faster than samples are taken, and the last values stand
            self._sampled_at_sec = time.monotonic()
            # A model that was split by hand lies on GPUs that the Trainer doesn't know of.
            self._uuids.update(each.uuid for each in self.session.accelerator.holdings() if each.tensor_bytes)
            self._metrics = self._metrics_of(window)
            findings = gpu_health.unreadable(self._node, self._uuids, window.gpus, self.session.sampler.problem)
        elif final or time.monotonic() - self._sampled_at_sec > 2 * self._interval_sec + PATIENCE_SEC:
            self._metrics = {}
            findings = [gpu_health.silent(self._node, self.session.sampler.problem)]
        summary = self._describe(self._whole_fit.take()) if final else []
        return {"metrics": self._metrics, "findings": list(map(asdict, findings)), "summary": summary}

    def _own_gpus(self, window: Window) -> list[GPUReading]:
        return [gpu for gpu in window.gpus.values() if gpu.uuid in self._uuids]

    def _metrics_of(self, window: Window) -> dict[str, float]:
        metrics = {
            f"gpu/{gpu_label(self._node, gpu.index)}/{figure}": value
            for gpu in self._own_gpus(window)
            for figure in GPU_FIGURES
            if (value := getattr(gpu, figure)) is not None
        }
        if window.host_used_bytes:
            host = f"host/node{self._node}" if self._node else "host"
            metrics[f"{host}/memory_used_mib"] = window.host_used_bytes / MiB
        return metrics

    def _describe(self, window: Window) -> list[str]:
        lines = [gpu_health.describe(self._node, gpu) for gpu in self._own_gpus(window)]
        if window.host_used_bytes:
            lines.append(f"the job held up to {format_bytes(window.host_used_bytes)} of host memory.")
        return lines

    def conclude(self, readings: list[Any], final: bool) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for node in filter(None, readings):
            metrics |= node["metrics"]
            for fields in node["findings"]:
                self.outcome.report(Finding(**fields))
        for line in readings[0]["summary"]:  # of the first node alone, to stay short on a cluster
            self.say_once(line)
        return metrics
