"""What the benchmarks share: the choice of device, and a Trainer that keeps quiet."""

import argparse
import logging
import multiprocessing.context
import os
import platform
import warnings
from typing import Any

import lightning
import torch
from lightning.pytorch import Trainer


def parser(description: str | None) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    return arguments


def processes() -> multiprocessing.context.ForkServerContext:
    """New processes that don't each import torch again."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "lightning_gpu_tools.callbacks"])
    return context


def describe_machine(device: str) -> str:
    name = torch.cuda.get_device_name() if device == "cuda" else f"{os.cpu_count()} {platform.machine()} CPU cores"
    return f"{name}, torch {torch.__version__}, Lightning {lightning.__version__}"


def quiet_trainer(accelerator: Any, *, devices: Any = 1, **options: Any) -> Trainer:
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore")
    warnings.filterwarnings("error", ".*has stopped watching")  # a callback that gave up would look cheap
    return Trainer(
        accelerator=accelerator,
        devices=devices,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
