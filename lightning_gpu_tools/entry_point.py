"""Lightning calls this for every Trainer that is made, so it imports nothing until it is asked for."""

import os
import sys

SWITCH = "LIGHTNING_GPU_TOOLS"
_ON = ("1", "true", "yes", "on")
_OFF = ("", "0", "false", "no", "off")


def callbacks() -> list[object]:
    return _callbacks_for("lightning.pytorch")


def standalone_callbacks() -> list[object]:
    return _callbacks_for("pytorch_lightning")


def _callbacks_for(package: str) -> list[object]:
    setting = os.environ.get(SWITCH, "").strip().strip("\"'").lower()
    if setting in _OFF:
        return []
    if setting not in _ON:
        from lightning_gpu_tools.core import notices

        notices.warn(f"{SWITCH}={setting!r} is neither 1 nor 0, so GPUDoctor is not added.")
        return []
    from lightning_gpu_tools import startup
    from lightning_gpu_tools.callbacks import GPUDoctor

    doctor = GPUDoctor(startup.output_dir())
    doctor._stand_in = sys.modules[package].Callback
    return [doctor]
