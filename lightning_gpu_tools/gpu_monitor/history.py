"""Follows one of the job's GPUs from window to window, and applies the rules that need more than one."""

from collections.abc import Sequence

from lightning_gpu_tools.core.finding import Finding
from lightning_gpu_tools.core.run_record import GPUUse
from lightning_gpu_tools.core.sizes import MiB
from lightning_gpu_tools.devices.readings import GPU_FIGURES, THROTTLE_FIGURES, GPUReading, GPUSum, RankOnGPU
from lightning_gpu_tools.gpu_monitor.rules import gpu as gpu_rules

_SAMPLES_PER_THROTTLE_CHECK = 10


class GPUHistory:
    """Holds what rank 0 knows of one GPU."""

    def __init__(self, node: int, first: GPUReading) -> None:
        self.node = node
        self.latest = first  # this window stands until the next comes
        self.whole_fit = GPUSum(first)
        self.hides_processes = False  # the driver doesn't tell which memory on it is this job's
        self._own_pids: set[int] | None = None
        self._reserved_bytes: list[int] = []
        self._was_shared = False
        # Since the latest check for throttling.
        self._samples = 0
        self._throttled_samples = dict.fromkeys(THROTTLE_FIGURES, 0.0)
        self._most_throttled = first

    def add(
        self, gpu: GPUReading, samples: int, seconds: float, ranks: Sequence[RankOnGPU], *, final: bool
    ) -> list[Finding]:
        """Add a window of that many samples and seconds, in which these ranks used the GPU."""
        self.latest = gpu
        self.whole_fit.add(gpu, seconds)
        self._find_own_pids(ranks, final)
        findings = (self._check_sharing(ranks, final), self._check_throttling(samples, final))
        return [each for each in findings if each is not None]

    def figures(self, ranks: Sequence[RankOnGPU]) -> dict[str, float]:
        """Return the figures to log, by name."""
        figures = {name: getattr(self.latest, name) for name in GPU_FIGURES}
        figures["others_memory_mib"] = gpu_rules.others_memory_mib(self.latest, self._own_pids)
        if ranks:
            figures["torch_allocated_mib"] = sum(rank.allocated_bytes for rank in ranks) / MiB
            figures["torch_reserved_mib"] = sum(rank.reserved_bytes for rank in ranks) / MiB
        return {name: value for name, value in figures.items() if value is not None}

    def for_record(self, label: str) -> GPUUse:
        gpu = self.whole_fit.total()
        usable_mib = gpu.memory_total_mib
        if usable_mib is not None and gpu.driver_reserve_mib is not None:
            usable_mib -= gpu.driver_reserve_mib
        return GPUUse(label, gpu.name, True, gpu.utilization_pct, gpu.memory_used_mib, usable_mib, gpu.sm_active_pct)

    def _find_own_pids(self, ranks: Sequence[RankOnGPU], final: bool) -> None:
        # The samples are older than the ranks' own figures, and match them only once those have stopped changing.
        reserved_bytes = [rank.reserved_bytes for rank in ranks]
        sizes_are_current = final or reserved_bytes == self._reserved_bytes
        self._reserved_bytes = reserved_bytes
        gpu = self.latest
        if ranks and gpu.memory_used_mib is not None and gpu_rules.others_memory_mib(gpu, self._own_pids) is None:
            self._own_pids = gpu.own_pids(ranks, sizes_are_current=sizes_are_current)
            self.hides_processes = sizes_are_current and self._own_pids is None

    def _check_sharing(self, ranks: Sequence[RankOnGPU], final: bool) -> Finding | None:
        """Other processes count once they are there in two windows in a row, or in the last."""
        finding = gpu_rules.shared_with_others(self.node, self.latest, ranks, self._own_pids) if ranks else None
        counts = self._was_shared or final
        self._was_shared = finding is not None
        return finding if counts else None

    def _check_throttling(self, samples: int, final: bool) -> Finding | None:
        gpu = self.latest
        if not self._samples or gpu_rules.throttled_fraction(gpu) >= gpu_rules.throttled_fraction(self._most_throttled):
            self._most_throttled = gpu
        self._samples += samples
        for name in THROTTLE_FIGURES:
            self._throttled_samples[name] += (getattr(gpu, name) or 0) * samples
        if self._samples < _SAMPLES_PER_THROTTLE_CHECK and not final:
            return None
        finding = gpu_rules.throttled(self.node, self._most_throttled, self._throttled_samples, self._samples)
        self._samples = 0
        self._throttled_samples = dict.fromkeys(THROTTLE_FIGURES, 0.0)
        return finding
