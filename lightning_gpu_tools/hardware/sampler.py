"""One background thread that reads the GPUs and the host's memory for every callback."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from lightning_gpu_tools.diagnosis.readings import GPU_FIGURES, GPUReading
from lightning_gpu_tools.hardware import host_memory
from lightning_gpu_tools.hardware.nvml import NVML

# A call that is stuck in the driver can't be interrupted. Nobody waits longer than this for the thread.
PATIENCE_SEC = 2.0
# Walking page tables takes about 10 ms for each GiB of each process: keep that to a fiftieth of a core.
_HOST_REST_FACTOR = 50


@dataclass(frozen=True)
class Window:
    """The samples since a subscriber last asked: for memory their highest, for all else their mean."""

    samples: int
    gpus: dict[str, GPUReading]
    host_used_bytes: int | None


class Subscription:
    """Sums up samples for one reader, in constant memory."""

    def __init__(self, interval_sec: float, wants_gpus: bool, host_pids: Sequence[int]) -> None:
        self.interval_sec, self.wants_gpus, self.host_pids = interval_sec, wants_gpus, host_pids
        self._lock = threading.Lock()
        self._reset()

    def _reset(self) -> None:
        self._samples = 0
        self._latest: dict[str, GPUReading] = {}
        self._totals: defaultdict[tuple[str, str], float] = defaultdict(float)
        self._counts: Counter[tuple[str, str]] = Counter()
        self._host_used_bytes: int | None = None

    def add(self, gpus: Sequence[GPUReading], host_used_bytes: int | None) -> None:
        with self._lock:
            self._samples += 1
            if host_used_bytes is not None:
                self._host_used_bytes = max(host_used_bytes, self._host_used_bytes or 0)
            for gpu in gpus:
                self._latest[gpu.uuid] = gpu
                for figure in GPU_FIGURES:
                    key, value = (gpu.uuid, figure), getattr(gpu, figure)
                    if value is None:
                        continue
                    if figure == "memory_used_mib":
                        self._totals[key], self._counts[key] = max(self._totals[key], value), 1
                    else:
                        self._totals[key] += value
                        self._counts[key] += 1

    def take(self) -> Window:
        """Close the current window and start the next."""
        with self._lock:
            figures: dict[str, dict[str, float]] = {uuid: {} for uuid in self._latest}
            for (uuid, figure), count in self._counts.items():
                figures[uuid][figure] = self._totals[uuid, figure] / count
            gpus = {uuid: replace(gpu, **figures[uuid]) for uuid, gpu in self._latest.items()}  # type: ignore[arg-type]
            window = Window(self._samples, gpus, self._host_used_bytes)
            self._reset()
        return window


class Sampler:
    """Samples at the shortest interval that any subscriber wants, for as long as there is one.

    Attributes:
        problem: Why there are no GPU readings, or ``None``.
    """

    def __init__(self) -> None:
        self.problem: str | None = None
        self._subscriptions: list[Subscription] = []
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._requested = self._served = 0

    def subscribe(self, interval_sec: float, *, gpus: bool = True, host_pids: Sequence[int] = ()) -> Subscription:
        """Start receiving samples; the first is in when this returns. ``host_pids`` are the job's processes."""
        subscription = Subscription(interval_sec, gpus, host_pids)
        with self._changed:
            self._subscriptions.append(subscription)
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="lightning-gpu-tools-sampler", daemon=True)
                self._thread.start()
        self.sample_now()
        return subscription

    def unsubscribe(self, subscription: Subscription) -> None:
        with self._changed:
            self._subscriptions.remove(subscription)
            if self._subscriptions:
                return
            thread, self._thread = self._thread, None
            self._changed.notify_all()
        if thread is not None:
            thread.join(PATIENCE_SEC)

    def sample_now(self) -> None:
        """Have a sample taken out of turn, and wait a little for it."""
        with self._changed:
            self._requested += 1
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._served >= self._requested, PATIENCE_SEC)

    def _run(self) -> None:
        # No torch call belongs here: a new thread starts on device 0, and would make a context there.
        me, nvml = threading.current_thread(), None
        host_used_bytes, host_due_sec = None, 0.0
        try:
            while True:
                with self._changed:
                    if self._thread is not me:
                        return
                    subscriptions, request = list(self._subscriptions), self._requested
                pids = [pid for each in subscriptions for pid in each.host_pids]
                if pids and time.monotonic() >= host_due_sec:
                    cpu_before_sec = time.thread_time()  # the wall time is mostly waits for the GIL
                    host_used_bytes = host_memory.job_bytes(pids)
                    host_due_sec = time.monotonic() + (time.thread_time() - cpu_before_sec) * _HOST_REST_FACTOR
                if nvml is None and any(each.wants_gpus for each in subscriptions):
                    nvml = NVML()
                    self.problem = nvml.problem
                gpus = nvml.read() if nvml else []
                for subscription in subscriptions:
                    subscription.add(gpus, host_used_bytes)
                with self._changed:
                    self._served = request
                    self._changed.notify_all()
                    if self._thread is me and self._requested == request:
                        self._changed.wait(min(each.interval_sec for each in subscriptions))
        except Exception as error:  # the subscribers notice that samples stay away, and say this
            self.problem = f"{type(error).__name__}: {error}"
        finally:
            if nvml is not None:
                nvml.close()
