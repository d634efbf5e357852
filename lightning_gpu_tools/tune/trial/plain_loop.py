"""A trial of a script that has a loop of its own."""

import functools
from dataclasses import replace
from typing import Any

import torch

from lightning_gpu_tools.integrations.torch_loop.run import EngineRequest, LoopRun
from lightning_gpu_tools.integrations.torch_loop.watcher import Watcher
from lightning_gpu_tools.runtime.engine import Engine, EngineContext
from lightning_gpu_tools.runtime.finding_store import FindingStore
from lightning_gpu_tools.tune.messages import Script, Site

_GLOBAL_SWITCHES = ("tf32", "cudnn.benchmark")


def watch(_: object) -> None:
    requests = [EngineRequest("tune", FindingStore(), _create_engine, absorbs_errors=False)]
    Watcher("tune", lambda: requests, has_block=False, absorbs_errors=False, is_exclusive=True).start()


def _create_engine(context: EngineContext, run: LoopRun) -> Engine:
    # Not at the top, since the script may be in the middle of importing what this imports.
    from lightning_gpu_tools.tune.trial.engine import TrialEngine, TrialLoop

    _tell_losses(run)

    def describe(script: Script) -> Script:
        switches = {name: value for name, value in script.switches.items() if name in _GLOBAL_SWITCHES}
        # A global switch can go before the line that makes the optimizer.
        before_training = script.sites.get("optimizer", Site("", 0, ""))
        others = {name: value for name, value in script.switches.items() if name not in switches}
        return replace(script, switches=switches, needing_trainer=others, sites={"fit": before_training})

    return TrialEngine(context, TrialLoop(run.training_loaders, lambda: list(run.optimizers), run.plan, describe))


def _tell_losses(run: LoopRun) -> None:
    tensor: Any = torch.Tensor
    backward = tensor.backward

    @functools.wraps(backward)
    def tell_and_run(loss: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        run.emit("loss", loss)
        return backward(loss, *args, **kwargs)

    tensor.backward = tell_and_run
