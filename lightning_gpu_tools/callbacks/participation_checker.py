"""GPUParticipationChecker: names a GPU that does no work for this job."""

import time
from collections import defaultdict
from dataclasses import replace
from typing import Any, Literal, get_args

from lightning_gpu_tools import arguments
from lightning_gpu_tools.callbacks.base import SessionCallback
from lightning_gpu_tools.diagnosis import participation
from lightning_gpu_tools.diagnosis.participation import GPUActivity, Job
from lightning_gpu_tools.diagnosis.readings import Holding
from lightning_gpu_tools.errors import ParticipationError
from lightning_gpu_tools.hardware.accelerator import torch_supports_gpus, visible_among
from lightning_gpu_tools.hardware.sample_window import Subscription
from lightning_gpu_tools.notices import counted
from lightning_gpu_tools.trainer.session import Member, Session

Action = Literal["warn", "raise"]


class GPUParticipationChecker(SessionCallback["_Checker"]):
    """Names each GPU that does no work for this job, as ``gpu-unused`` or ``gpu-memory-only``.

    It judges every GPU that the job can see, at the first logging step after each window, and at the end of a run
    that is shorter than one. Other processes' work doesn't count as this job's, and their GPUs are not its fault.

    Args:
        expected_gpus: How many GPUs should work for the job, over all nodes. By default one for each rank; a free
            GPU beyond those is only ``info``.
        action: ``"warn"`` reports. ``"raise"`` ends every rank with ``ParticipationError`` in place of a warning.
        window_sec: How long to watch before each verdict.
    """

    def __init__(self, expected_gpus: int | None = None, action: Action = "warn", window_sec: float = 30.0) -> None:
        super().__init__()
        if expected_gpus is not None:
            expected_gpus = arguments.whole_number("expected_gpus", expected_gpus, minimum=1)
        self.expected_gpus = expected_gpus
        self.action: Action = arguments.one_of("action", action, get_args(Action))
        self.window_sec = arguments.seconds("window_sec", window_sec)

    def _new_member(self, session: Session) -> "_Checker":
        return _Checker(self, session)


class _Checker(Member):
    """Each rank closes windows by its own clock. A verdict is due when every rank has handed one in."""

    def __init__(self, callback: GPUParticipationChecker, session: Session) -> None:
        super().__init__(type(callback).__name__, session, callback._outcome)
        self.decides = callback.action == "raise"
        self._expected_gpus, self._window_sec = callback.expected_gpus, callback.window_sec
        self._subscription: Subscription | None = None
        self._windows: dict[int, dict[str, Any]] = {}
        self._judged = False

    def start_training(self) -> None:
        if self.trainer.local_rank == 0:
            interval_sec, own = min(1.0, self._window_sec / 10), self.session.node_gpu_uuids
            self._subscription = self.session.sampler.subscribe(interval_sec, uuids=own, all_gpus=True)
            self.cleanup.callback(self.session.sampler.unsubscribe, self._subscription)
        self._open_window(self.session.accelerator.holdings())

    def _open_window(self, holdings: list[Holding]) -> None:
        self._opened_at_sec = time.monotonic()
        self._allocations_before = {each.uuid: each.allocations for each in holdings}

    def read(self, final: bool) -> Any:
        seconds = time.monotonic() - self._opened_at_sec
        if not self.session.has_trained or (seconds < self._window_sec and not final):
            return {}
        holdings = self.session.accelerator.holdings()
        window: dict[str, Any] = {"seconds": seconds, "holdings": [self._during_window(each) for each in holdings]}
        if self._subscription is not None:
            if final:
                self.session.sampler.sample_now()
            sampled = self._subscription.take()
            window["samples"] = sampled.samples
            window["cards"] = {
                uuid: [gpu.index, gpu.utilization_pct, gpu.memory_used_mib, [each.pid for each in gpu.tenants or ()]]
                for uuid, gpu in sampled.gpus.items()
            }
            window["visible"] = visible_among(list(sampled.gpus)) if self.session.accelerator.is_cpu else []
        self._open_window(holdings)
        return window

    def _during_window(self, holding: Holding) -> Holding:
        before = self._allocations_before[holding.uuid]
        unknown = before is None or holding.allocations is None
        return holding._replace(allocations=None if unknown else (holding.allocations or 0) - (before or 0))

    def conclude(self, readings: list[Any], final: bool) -> dict[str, float]:
        self._windows.update({rank: window for rank, window in enumerate(readings) if window})
        # The tail of a run that has had its verdict may be too short to show anything.
        if len(self._windows) == len(readings) and not (final and self._judged):
            self._judge()
            self._windows, self._judged = {}, True
        return {}

    def _judge(self) -> None:
        accelerator, gpus = self.session.accelerator, self._activities()
        if not accelerator.is_cpu and not gpus:
            self.say_once(f"{accelerator.device} doesn't say which GPU it is, so participation can't be checked.")
            return
        job = Job(
            ranks=len(self.session.peers),
            window_sec=self._windows[0]["seconds"],
            expected_gpus=self._expected_gpus,
            on_cpu=accelerator.is_cpu,
            torch_supports_gpus=torch_supports_gpus(),
        )
        verdict = participation.judge(gpus, job)
        errors = []
        for finding in verdict.findings:
            if self.decides and finding.severity != "info":
                finding = replace(finding, severity="error")
                errors.append(finding)
            self.outcome.report(finding)
        if errors:
            raise ParticipationError(errors[0])
        if not verdict.findings and not self._judged:
            working = len(verdict.working)
            all_clear = f"{counted(working, 'GPU')} at work for this job, and none idle."
            self.say_once(all_clear if working else "there is no free GPU here, so there is nothing to check.")

    def _activities(self) -> list[GPUActivity]:
        by_node: defaultdict[int, list[int]] = defaultdict(list)
        for rank, peer in enumerate(self.session.peers):
            by_node[peer.node].append(rank)
        return [gpu for node, ranks in by_node.items() for gpu in self._activities_on(node, ranks)]

    def _activities_on(self, node: int, ranks: list[int]) -> list[GPUActivity]:
        peers = self.session.peers
        sampled = next(self._windows[rank] for rank in ranks if "cards" in self._windows[rank])
        holdings: dict[str, list[Holding]] = {uuid: [] for uuid in sampled["visible"]}
        for rank in ranks:
            for fields in self._windows[rank]["holdings"]:
                holdings.setdefault(fields[0], []).append(Holding(*fields))
        own_pids = {peers[rank].pid for rank in ranks}
        # In a container the driver may know the ranks by other ids.
        pids_match = any(own_pids.intersection(card[3]) for card in sampled["cards"].values())
        activities = []
        for uuid, held in holdings.items():
            if uuid not in sampled["cards"]:
                self.say_once("NVML can't read every GPU, so some go by torch's index and by its allocator alone.")
            index, utilization_pct, used_mib, pids = sampled["cards"].get(uuid) or (held[0].torch_index, None, None, [])
            present = sum(1 for each in held if each.tensor_bytes or each.allocations)
            counts = [each.allocations for each in held]
            activities.append(
                GPUActivity(
                    node,
                    index,
                    ranks=tuple(rank for rank in ranks if peers[rank].gpu_uuid == uuid),
                    tensor_bytes=sum(each.tensor_bytes for each in held),
                    allocations=None if None in counts else sum(filter(None, counts)),
                    utilization_pct=utilization_pct,
                    memory_used_mib=used_mib,
                    other_processes=len(set(pids) - own_pids) if pids_match else max(0, len(pids) - present),
                    samples=sampled["samples"],
                )
            )
        return sorted(activities, key=lambda gpu: gpu.index)
