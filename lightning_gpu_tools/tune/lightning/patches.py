"""Prepares the Trainer's class for a trial, as soon as the script has imported Lightning."""

import functools
import os
import sys
import traceback
from typing import Any

import torch

from lightning_gpu_tools.tune.trial import files, request, script, sites


def patch_trainer(package: Any) -> None:
    make = package.Trainer.__init__
    fit = package.Trainer.fit

    @functools.wraps(make)
    def make_changed(self: Any, /, *args: Any, **kwargs: Any) -> None:
        from lightning_gpu_tools.tune.lightning import callback  # Lightning was still being imported before

        changes = request.current().changes
        if "precision" in changes:
            kwargs["precision"] = changes["precision"]
        if "cudnn.benchmark" in changes:
            kwargs["benchmark"] = True
        make(self, *args, **kwargs | {"profiler": None})
        vars(self)[sites.ATTRIBUTE] = sites.of_call(type(self).__name__)
        callback.turn_off_outputs(self)

    @functools.wraps(fit)
    def fit_changed(self: Any, /, model: Any, *args: Any, **kwargs: Any) -> Any:
        from lightning_gpu_tools.tune.lightning import callback

        if any(getattr(each, "_early_exit", False) for each in self.callbacks):  # a Tuner, before the real fit
            return fit(self, model, *args, **kwargs)
        changes = request.current().changes
        script.switch_on()
        if "channels_last" in changes:
            model = model.to(memory_format=torch.channels_last)
        if "torch.compile" in changes:
            script.compile_parts(model)
        callback.turn_off_outputs(self)
        self.callbacks = [callback.TrialCallback(), *self.callbacks]
        try:
            fit(self, model, *args, **kwargs)
            print("The fit had nothing left to train on.", file=sys.stderr)
        except BaseException:
            traceback.print_exc()
        files.remove_new_folders()
        os._exit(1)  # neither what follows the fit nor a handler around it may run

    package.Trainer.__init__ = make_changed
    package.Trainer.fit = fit_changed
