"""Which GPUs work for a job, and which don't. Each gets one finding at most.

Utilization alone can't tell: it counts every process on the card, and a rank that waits in NCCL reads 100%. So the
rules first ask torch's allocator. A GPU without this job's tensors does nothing for it, and one on which the job
keeps allocating is at work.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from lightning_gpu_tools.core.codes import new_finding
from lightning_gpu_tools.core.finding import Finding, Fix, Severity, TrainerFix
from lightning_gpu_tools.core.sizes import MiB, format_bytes
from lightning_gpu_tools.core.units import counted, format_duration, named_ranks
from lightning_gpu_tools.participation.rules.gpu_activity import BUSY_PCT, GPUActivity
from lightning_gpu_tools.participation.rules.reports import JobSettings, RankMemory

MAX_FINDINGS_PER_CODE = 64  # so that a job of a thousand GPUs has a list that can be read
_CLEARLY_BUSY_PCT = 20
# Cards that never work at once are busy 100% between them at most. Far below that, something else holds them all up.
_MIN_TURNS_TOTAL_PCT = 40
_MAX_TURNS_TOTAL_PCT = 115
_MIN_TURN_PCT = 5
_LAUNCHER_FLAGS = {"srun": "--ntasks-per-node", "torchrun": "--nproc-per-node"}
_FIXED_DEVICE = Fix("change-code", 'Look for a fixed device in the model, such as .to("cuda:0"), and use self.device.')


class GPURules:
    """Applies the rules to the GPUs of one window."""

    def __init__(self, gpus: Sequence[GPUActivity], job: JobSettings, window_sec: float) -> None:
        self._gpus = gpus
        self._job = job
        self._window_sec = window_sec
        self._of_rank: defaultdict[int, list[GPUActivity]] = defaultdict(list)  # where it has tensors
        self._on_node: defaultdict[int, list[GPUActivity]] = defaultdict(list)
        for gpu in gpus:
            self._on_node[gpu.node].append(gpu)
            for rank in gpu.memory:
                self._of_rank[rank].append(gpu)
        self._in_use = sum(bool(gpu.memory) for gpu in gpus)
        asked_for = 0 if job.on_cpu else max(job.ranks, job.devices * job.nodes)
        self._expected = asked_for if job.expected_gpus is None else job.expected_gpus

    def findings(self, hidden_gpus: int) -> list[Finding]:
        """Return causes before their effects. ``hidden_gpus`` are those that the driver lists and the job can't see."""
        found: list[Finding | None] = []
        missing = self._expected - self._in_use
        for gpu in self._gpus:
            if gpu.memory:
                found.append(self._check_gpu_with_tensors(gpu))
            elif gpu.bare_contexts and not gpu.ranks:
                found.append(self._stray_context(gpu, gpu.bare_contexts))
                if not gpu.has_others:
                    missing -= 1
        free = self._free_gpus()
        for position, gpu in enumerate(free[:MAX_FINDINGS_PER_CODE]):
            is_needed = bool(gpu.ranks) or position < missing
            found.append(self._unused(gpu, "warning" if is_needed else "info"))
        # Unless the user named a number, shared GPUs and missing ranks have their own findings.
        if missing > len(free) and self._job.expected_gpus is not None:
            found.append(self._too_few(hidden_gpus))
        return [each for each in found if each is not None]

    def _free_gpus(self) -> list[GPUActivity]:
        """Return first those that are a rank's device, and then those of the nodes that use the fewest."""
        numbered: list[tuple[int, GPUActivity]] = []
        for gpus in self._on_node.values():
            empty = [gpu for gpu in gpus if not gpu.memory]
            free = [gpu for gpu in empty if gpu.ranks or not (gpu.has_others or gpu.bare_contexts)]
            numbered += enumerate(free, start=len(gpus) - len(empty))
        return [gpu for _, gpu in sorted(numbered, key=lambda each: (not each[1].ranks, each[0]))]

    def _check_gpu_with_tensors(self, gpu: GPUActivity) -> Finding | None:
        if self._only_holds_memory(gpu):
            return self._memory_only(gpu)
        if len(gpu.memory) == 1 and not gpu.bare_contexts:
            return self._take_turns(gpu)
        sharing = [rank for rank, memory in gpu.memory.items() if rank in gpu.ranks or not _is_negligible(memory)]
        if len(sharing) > 1:
            return self._shared(gpu, sharing)
        strays = sorted({*gpu.memory, *gpu.bare_contexts} - {*sharing, *gpu.ranks})
        return self._stray_context(gpu, strays) if strays else None

    def _only_holds_memory(self, gpu: GPUActivity) -> bool:
        allocations = [each.allocations for each in gpu.memory.values()]
        reads_idle = gpu.is_well_sampled and gpu.own_pct is not None and gpu.own_pct < BUSY_PCT / 2
        if any(allocations):  # batches may only pass through on their way to the model
            return reads_idle and not gpu.parameter_bytes and _working_pct(self._busiest(gpu.node)) >= _CLEARLY_BUSY_PCT
        if None in allocations:
            return reads_idle
        return _working_pct(gpu) < BUSY_PCT  # replayed CUDA graphs compute without allocating

    def _unused(self, gpu: GPUActivity, severity: Severity) -> Finding:
        job = self._job
        if gpu.ranks:
            rank = gpu.ranks[0]
            cause = f"It is the device of rank {rank}, whose parameters are on {self._place_of_parameters(rank)}."
            fix = _FIXED_DEVICE
        elif job.on_cpu and job.torch_supports_gpus:
            cause = "The job runs on the CPU."
            fix = TrainerFix(
                "set-argument",
                'To use the GPU, pass accelerator="gpu".',
                {"accelerator": "gpu"},
                otherwise="To use the GPU, move the model and the batches there.",
            )
        elif job.on_cpu:
            cause = "This build of torch has no CUDA support."
            fix = Fix("change-launch", "To use the GPU, install a CUDA build of torch.")
        elif job.ranks < job.devices * job.nodes:
            cause = f"The Trainer has devices={job.devices}, but no rank was started for it."
            fix = Fix("change-launch", "Start one process for each device.")
        else:
            fix = self._use_free_gpus(gpu.node)
            if any(len(each.ranks) > 1 for each in self._on_node[gpu.node]):
                cause = "Ranks share another GPU."
            elif job.ranks == 1:
                cause = f"The job runs one process, with the parameters on {self._place_of_parameters(0)}."
            else:
                cause = f"The job runs {job.ranks:,} processes, with devices={job.devices}."
        message = f"{self._describe_idle(gpu)} {cause}"
        return new_finding("gpu-unused", message, [fix], self._evidence(gpu), severity=severity)

    def _too_few(self, hidden_gpus: int) -> Finding:
        message = f"This job should use {counted(self._expected, 'GPU')}, and uses {self._in_use}."
        message += f" It can see {counted(len(self._gpus), 'GPU')}"
        taken = sum(gpu.has_others and not gpu.memory for gpu in self._gpus)
        message += f", and other processes are using {taken} of them." if taken else "."
        fix = Fix("inspect", "Check the Trainer's devices, and what the scheduler or the container grants.")
        if hidden_gpus and self._job.visible_setting is not None:
            message += f" CUDA_VISIBLE_DEVICES={self._job.visible_setting!r} hides {hidden_gpus} more."
            fix = Fix("change-launch", "Add them to that variable, or ask the scheduler that sets it for more.")
        evidence = {"expected_gpus": self._expected, "working_gpus": self._in_use, "visible_gpus": len(self._gpus)}
        return new_finding("gpu-unused", message, [fix], evidence)

    def _memory_only(self, gpu: GPUActivity) -> Finding:
        rank, memory = max(gpu.memory.items(), key=lambda item: item[1].tensor_bytes)
        if memory.parameter_bytes:
            cause = f"The parameters of {memory.modules} are there, and no batch uses them."
        else:
            cause = f"Tensors of this job are there, but the parameters are on {self._place_of_parameters(rank)}."
        if gpu.ranks:
            cause += f" It is the device of rank {gpu.ranks[0]}."
            fixes = [_FIXED_DEVICE]
        else:
            text = f'Look for .to("cuda:{gpu.torch_index}"), or a torch.load without map_location="cpu".'
            fixes = [Fix("change-code", text)]
            if not gpu.has_others:
                fixes.append(self._use_free_gpus(gpu.node))
        return new_finding("gpu-memory-only", f"{self._describe_idle(gpu)} {cause}", fixes, self._evidence(gpu))

    def _take_turns(self, gpu: GPUActivity) -> Finding | None:
        (rank,) = gpu.memory
        if len(self._of_rank[rank]) == 1 or not gpu.is_well_sampled:
            return None
        unshared = [each for each in self._of_rank[rank] if len(each.memory) == 1]
        working = [each for each in unshared if _working_pct(each) >= _MIN_TURN_PCT]
        total_pct = sum(map(_working_pct, working))
        if len(working) < 2 or any(each.own_pct is None for each in unshared):
            return None
        if not _MIN_TURNS_TOTAL_PCT <= total_pct <= _MAX_TURNS_TOTAL_PCT:
            return None
        if gpu is not next((each for each in working if not each.ranks), None):  # they get one finding between them
            return None
        shares = []
        for each in working:
            shares.append(f"{each.label} was {each.own_pct:.0f}% busy")
            if each.parameter_bytes:
                shares[-1] += f" with {each.memory[rank].modules}"
        count = len(working)
        message = (
            f"{count} GPUs take turns: {', '.join(shares)}. Together they did the work of {total_pct / 100:.1f} cards. "
            "One process has split its model over them, which adds memory and no speed."
        )
        if_it_fits = f"If the model fits on one card, drop the moves between them and pass devices={count}."
        fixes = [
            TrainerFix(
                "change-code",
                if_it_fits,
                {"devices": count},
                otherwise="If the model fits on one card, run one DDP rank on each.",
            ),
            TrainerFix(
                "set-argument",
                'If not, add strategy="fsdp", or pipeline each batch in parts.',
                {"strategy": "fsdp"},
                otherwise="If not, use FSDP, or pipeline each batch in parts.",
            ),
        ]
        indices = [each.index for each in working]
        evidence = self._evidence(gpu, rank=rank, gpus=indices, total_utilization_pct=total_pct)
        return new_finding("gpus-take-turns", message, fixes, evidence)

    def _shared(self, gpu: GPUActivity, ranks: list[int]) -> Finding:
        others = [rank for rank in ranks if rank not in gpu.ranks]
        severity: Severity = "warning"
        if len(gpu.ranks) > 1:
            cause = "same-device"
            message = f"{gpu.label} is the device of {named_ranks(gpu.ranks)}, which share its time and its memory."
            devices = list(range(len(gpu.ranks)))
            fixes = [
                TrainerFix(
                    "set-argument",
                    f"Name each GPU once in devices, as in devices={devices}.",
                    {"devices": devices},
                    otherwise="Call torch.cuda.set_device with each LOCAL_RANK.",
                ),
                Fix("change-launch", "Give no two ranks the same single GPU in CUDA_VISIBLE_DEVICES."),
            ]
            if self._job.expected_gpus is not None and self._job.expected_gpus <= self._in_use:
                severity = "info"
        elif any(gpu.memory[rank].allocations for rank in others):
            cause = "fixed-device"
            message = (
                f"{named_ranks(ranks).capitalize()} compute on {gpu.label}, though it is not the device of "
                f"{named_ranks(others)}. Rank {others[0]}'s parameters are on {self._place_of_parameters(others[0])}."
            )
            fixes = [_FIXED_DEVICE]
        else:
            cause = "parked-tensors"
            held = format_bytes(sum(gpu.memory[rank].tensor_bytes for rank in others))
            message = f"{gpu.label} holds {held} of tensors of {named_ranks(others)}, whose work is done elsewhere."
            text = 'Pass map_location="cpu" to torch.load, and call no .cuda() before the rank has set its device.'
            fixes = [Fix("change-code", text)]
        evidence = self._evidence(gpu, cause=cause, ranks=ranks)
        return new_finding("gpu-shared-by-ranks", message, fixes, evidence, severity=severity)

    def _stray_context(self, gpu: GPUActivity, ranks: list[int]) -> Finding:
        who = "This process" if self._job.ranks == 1 else named_ranks(ranks).capitalize()
        own_gpus = [each for each in self._of_rank[ranks[0]] if ranks[0] in each.ranks]
        if len(ranks) > 1:
            seen = f"{who} each hold a CUDA context on {gpu.label}, and run no work there."
        elif own_gpus:
            seen = f"{who} holds a CUDA context on {gpu.label}, and trains on {own_gpus[0].label}."
        else:
            seen = f"{who} holds a CUDA context on {gpu.label}, and runs no work there."
        message = f"{seen} A context takes a few hundred MiB of that card's memory."
        fix = Fix(
            "change-code",
            "Look for what touches CUDA before the rank has set its device, or in another thread: .cuda(), "
            'torch.cuda.mem_get_info(), or a torch.load without map_location="cpu".',
        )
        return new_finding("stray-context", message, [fix], self._evidence(gpu, rank=ranks[0], ranks=ranks))

    def _use_free_gpus(self, node: int) -> Fix:
        """Propose the ``devices`` that take in the node's free GPUs, but no more than are expected."""
        job = self._job
        usable = [gpu for gpu in self._on_node[node] if gpu.memory or not gpu.has_others]
        if job.expected_gpus is not None:
            expected_on_node = math.ceil(job.expected_gpus / job.nodes)
            if expected_on_node > sum(bool(gpu.ranks) for gpu in usable):
                usable = sorted(usable, key=lambda gpu: not gpu.memory)[:expected_on_node]
        indices = sorted(gpu.torch_index for gpu in usable)
        count = len(indices)
        arguments: dict[str, Any] = {"devices": count if indices == list(range(count)) else indices}
        which = "both" if count == 2 else counted(count, "GPU")
        text = f"To use {which}, pass devices={arguments['devices']}"
        if job.in_notebook:
            arguments["strategy"] = "ddp_notebook"
            text += ', strategy="ddp_notebook"'
        if job.launcher:
            text += f", with {_LAUNCHER_FLAGS[job.launcher]}={count}"
        return TrainerFix(
            "set-argument",
            f"{text}.",
            arguments,
            otherwise=f"To use {which}, run one DDP rank on each, as with torchrun --nproc-per-node={count}.",
        )

    def _describe_idle(self, gpu: GPUActivity) -> str:
        figures = f"{format_bytes(gpu.tensor_bytes)} held"
        if gpu.utilization_pct is not None:
            whose = " for other processes" if gpu.has_others and gpu.utilization_pct >= BUSY_PCT else ""
            figures = f"{gpu.utilization_pct:.0f}% busy{whose}, {figures}"
        text = f"{gpu.label} did no work for this job in the last {format_duration(self._window_sec)} ({figures})"
        busiest = self._busiest(gpu.node)
        if busiest is not gpu and _working_pct(busiest) >= BUSY_PCT:
            text += f" while {busiest.label} ran at {busiest.own_pct:.0f}%"
        return f"{text}."

    def _busiest(self, node: int) -> GPUActivity:
        return max(self._on_node[node], key=_working_pct)

    def _place_of_parameters(self, rank: int) -> str:
        labels = [gpu.label for gpu in self._of_rank[rank] if gpu.memory[rank].parameter_bytes]
        return " and ".join(labels) if labels else "the host"

    def _evidence(self, gpu: GPUActivity, **more: Any) -> dict[str, Any]:
        figures = {"utilization_pct": gpu.utilization_pct, "held_mib": gpu.tensor_bytes / MiB}
        return {"gpu": gpu.index, "node": gpu.node, **figures, "window_sec": self._window_sec, **more}


def _working_pct(gpu: GPUActivity) -> float:
    """Return how busy this job is known to keep the GPU."""
    return gpu.own_pct if gpu.memory and gpu.own_pct is not None else 0.0


def _is_negligible(memory: RankMemory) -> bool:
    """A forgotten scalar costs nothing beside the context that it keeps."""
    return not memory.allocations and memory.tensor_bytes < MiB
