"""Compiles the native parts, once for each source text and torch build."""

import fcntl
import hashlib
import shutil
import subprocess
from pathlib import Path

import torch

_HERE = Path(__file__).parent
_CACHE = _HERE.parents[1] / "build" / "simgpu"
_TORCH = Path(torch.__file__).parent
_RECIPES = {
    "nvml.c": ("libnvidia-ml.so.1", ["gcc", "-Wl,-soname,libnvidia-ml.so.1"]),
    "cuda.c": ("libcuda.so.1", ["gcc"]),
    "device.cpp": (
        "device.so",
        [
            *("g++", "-std=c++20", f"-I{_TORCH}/include", f"-L{_TORCH}/lib", "-lc10", "-ltorch_cpu"),
            f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        ],
    ),
}


def missing_tool():
    """What the simulation needs and is not installed, or None."""
    if torch.__version__ < "2.13":  # its device interfaces are younger than the package's oldest torch
        return "torch 2.13 or later"
    return next((command[0] for _, command in _RECIPES.values() if shutil.which(command[0]) is None), None)


def library(source):
    """The shared library made from `source`. Compiling takes about half a minute."""
    name, (compiler, *flags) = _RECIPES[source]
    digest = hashlib.sha256((_HERE / source).read_bytes() + torch.__version__.encode()).hexdigest()[:12]
    folder = _CACHE / digest
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / name).exists():
            draft = folder / "draft"
            subprocess.run([compiler, "-O1", "-shared", "-fPIC", _HERE / source, *flags, "-o", draft], check=True)
            draft.rename(folder / name)
    return folder / name
