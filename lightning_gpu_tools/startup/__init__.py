"""Reaches into a script that has not been edited, and into each Python process that it starts.

`environment` puts this folder on the path, where Python finds its ``sitecustomize`` before it runs anything else.
"""

import os

TRIAL = "LIGHTNING_GPU_TOOLS_TRIAL"  # the folder of a trial of `tune`


def environment(**variables: str) -> dict[str, str]:
    paths = (os.path.dirname(__file__), os.environ.get("PYTHONPATH"))
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths)), **variables}


def after_imports() -> dict[str, str]:
    """Return the function to call with each module, once the script has imported that."""
    if os.environ.get(TRIAL):
        trainer = "lightning_gpu_tools.tune.lightning.patches:patch_trainer"
        torch = "lightning_gpu_tools.tune.trial.patches:patch_torch"
        return {"torch": torch, "lightning.pytorch": trainer, "pytorch_lightning": trainer}
    return {}
