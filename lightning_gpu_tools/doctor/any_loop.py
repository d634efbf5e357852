"""The doctor and its watchers, for a loop without a Trainer."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset

from lightning_gpu_tools.core.run_record import Setting
from lightning_gpu_tools.doctor.engine import DoctorEngine, LoopFunctions
from lightning_gpu_tools.gpu_monitor.engine import MonitorEngine
from lightning_gpu_tools.gpu_monitor.growth import GrowthLoop
from lightning_gpu_tools.integrations.torch_loop.discovery import is_a
from lightning_gpu_tools.integrations.torch_loop.run import Batches, EngineRequest, LoopRun
from lightning_gpu_tools.nan_guard.engine import PlainLoopNaNEngine
from lightning_gpu_tools.nan_guard.updates.checker import OptimizationSetup
from lightning_gpu_tools.oom_guard.engine import LoopState, OOMExplainer
from lightning_gpu_tools.participation.engine import ParticipationEngine
from lightning_gpu_tools.participation.loop import TrainingLoop
from lightning_gpu_tools.participation.rules.reports import JobSettings
from lightning_gpu_tools.runtime import batches
from lightning_gpu_tools.runtime.engine import Engine, EngineContext
from lightning_gpu_tools.runtime.finding_store import FindingStore
from lightning_gpu_tools.throughput.engine import ThroughputEngine
from lightning_gpu_tools.throughput.loop_info import LoopInfo

_DEFAULT_FOLDER = "gpu_doctor"
_FIRST_COMPARED_BATCH = 8

OfBatch = Callable[[Any], Any] | None


def requests(
    store: FindingStore, output_dir: str | None, batch_size_fn: OfBatch, tokens_fn: OfBatch
) -> list[EngineRequest]:
    watchers: dict[str, Callable[[EngineContext, LoopRun], Engine]] = {
        "ThroughputMeter": partial(_meter, _summed(batch_size_fn), _summed(tokens_fn)),
        "GPUUtilizationMonitor": _monitor,
        "GPUParticipationChecker": lambda context, loop: ParticipationEngine(
            context, describe_loop=partial(_ranks, loop)
        ),
        "NaNGuard": _nan_guard,
        "OOMGuard": lambda context, loop: OOMExplainer(context, partial(_loop_state, loop)),
    }
    own = EngineRequest("GPUDoctor", store, partial(_doctor, output_dir))
    return [
        own,
        *(EngineRequest(name, FindingStore(), create, is_under_doctor=True) for name, create in watchers.items()),
    ]


def _summed(count: OfBatch) -> OfBatch:
    def count_all(batch: Any) -> Any:
        assert count is not None
        return sum(count(each) for each in (batch if isinstance(batch, Batches) else [batch]) if each is not None)

    return count and count_all


def _doctor(output_dir: str | None, context: EngineContext, loop: LoopRun) -> Engine:
    run = context.run
    functions = LoopFunctions(lambda: run.global_step, lambda: run.global_step, partial(_settings, loop))
    engine = DoctorEngine(context, output_dir or _log_folder(loop.found.loggers), functions)
    unseen = "the loss, metrics or checkpoints, or tell forward from backward"
    if not loop.sees_batches:
        unseen += ". With no DataLoader, samples are left out, and a step holds its wait for data and any evaluation"
    engine.say_once(f"without a Trainer, it can't see {unseen}.")
    return engine


def _log_folder(loggers: Sequence[Any]) -> Path:
    """Stay out of a logger's own version, which it expects to find empty."""
    folders = (getattr(each, "root_dir", None) for each in loggers)
    return Path(next((each for each in folders if isinstance(each, str) and "://" not in each), ""), _DEFAULT_FOLDER)


def _settings(loop: LoopRun) -> dict[str, Setting | None]:
    found = loop.found
    loaders = loop.training_loaders()
    loader = loaders[0] if len(loaders) == 1 else None
    settings: dict[str, Setting | None] = {
        "loop": found.framework,
        "compiled": any(is_a(each, "OptimizedModule") for each in found.wrappers),
        "batch_size": getattr(getattr(loader, "batch_sampler", None), "batch_size", None),
    }
    return settings | {
        name: getattr(loader, name, None) for name in ("num_workers", "pin_memory", "persistent_workers")
    }


def _meter(batch_size_fn: OfBatch, tokens_fn: OfBatch, context: EngineContext, loop: LoopRun) -> Engine:
    info = LoopInfo(
        plan=loop.plan,
        checkpoints=lambda: None,
        loader_settings=lambda batch: batches.loader_settings(loop.training_loaders(), batch),
        fetches_own_batches=lambda stage: stage == "training" and not loop.sees_batches,
    )
    return ThroughputEngine(context, batch_size_fn, tokens_fn, loop=info)


def _monitor(context: EngineContext, loop: LoopRun) -> Engine:
    return MonitorEngine(
        context,
        loader_settings=lambda batch: batches.loader_settings(loop.training_loaders(), batch),
        sees_batches=loop.sees_batches,
        growth_loop=GrowthLoop(plan=loop.plan, loaders=loop.training_loaders, itself=loop),
    )


def _nan_guard(context: EngineContext, loop: LoopRun) -> Engine:
    return PlainLoopNaNEngine(context, OptimizationSetup(scaler=loop.found.scaler))


def _ranks(loop: LoopRun) -> TrainingLoop:
    parts = [*loop.found.wrappers, *loop.found.model.modules()]
    replicas = [each for each in parts if is_a(each, "DistributedDataParallel", "FSDPModule")]
    why = None if replicas else "the model is under neither DDP nor FSDP2"
    loaders = loop.training_loaders()
    settings = JobSettings(
        devices=loop.context.job.world_size,
        splits_data=any(is_a(each.sampler, "DistributedSampler") for each in loaders),
        streams_data=any(isinstance(each.dataset, IterableDataset) for each in loaders),
    )
    return TrainingLoop(
        settings=settings,
        ignored_parameters=getattr(next(iter(replicas), None), "parameters_to_ignore", ()),
        why_weights_differ=why,
        why_batches_are_unseen=why if loop.sees_batches else "the loop has no DataLoader",
        first_compared_batch=_FIRST_COMPARED_BATCH,
        progress=lambda: None if loop.is_in_batch() else time.monotonic(),  # a script that has gone on is not stalled
    )


def _loop_state(loop: LoopRun) -> LoopState:
    is_evaluating = any(each.loader_pass not in loop.passes for each in loop.running)
    return LoopState(
        "validation" if is_evaluating else "training",
        optimizers=list(loop.optimizers),
        loaders=[each.loader_pass.loader() for each in loop.running] if is_evaluating else loop.training_loaders(),
        loop=loop,
        is_full_precision=False,  # which is not known
    )
