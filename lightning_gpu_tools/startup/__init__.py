"""Reaches into a script that has not been edited, and into each Python process that it starts.

`environment` puts this folder on the path, where Python finds its ``sitecustomize`` before it runs anything else.
"""

import os
import sys

TRIAL = "LIGHTNING_GPU_TOOLS_TRIAL"  # the folder of a trial of `tune`
WATCHED = "LIGHTNING_GPU_TOOLS_RUN"  # the id of the process that `run` has become
FOLDER = "LIGHTNING_GPU_TOOLS_DIR"
NO_TRAINING = "GPUDoctor saw no training: no torch optimizer took a step in the thread that it watched."
MIN_CHILDREN_SEC = 0.5  # of CPU time, for a process whose children may have trained. An import of torch takes longer


def output_dir() -> str | None:
    return os.environ.get(FOLDER, "").strip() or None


def environment(**variables: str) -> dict[str, str]:
    paths = (os.path.dirname(__file__), os.environ.get("PYTHONPATH"))
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths)), **variables}


def after_imports() -> dict[str, str]:
    """Return the function to call with each module, once the script has imported that."""
    # Making an optimizer imports torch._dynamo, and so a process that makes none is left alone.
    if os.environ.get(TRIAL):
        return {
            "torch": "lightning_gpu_tools.tune.trial.patches:patch_torch",
            "torch._dynamo": "lightning_gpu_tools.tune.trial.plain_loop:watch",
            "safetensors.torch": "lightning_gpu_tools.tune.trial.files:patch_safetensors",
            "transformers.trainer": "lightning_gpu_tools.tune.trial.files:patch_transformers",
            "lightning.pytorch": "lightning_gpu_tools.tune.lightning.patches:patch_trainer",
            "pytorch_lightning": "lightning_gpu_tools.tune.lightning.patches:patch_trainer",
        }
    return {"torch._dynamo": "lightning_gpu_tools.doctor.watch:watch_process"} if os.environ.get(WATCHED) else {}


def say_if_nothing_was_watched() -> None:
    """Call this at the exit. If a watcher was started, that speaks for itself."""
    is_launcher = os.times().children_user > MIN_CHILDREN_SEC
    if os.environ.get(WATCHED) == str(os.getpid()) and "torch._dynamo" not in sys.modules and not is_launcher:
        print(NO_TRAINING, file=sys.stderr)
