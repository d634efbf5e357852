"""Reads from the Python stacks of a process what its rank is doing."""

import linecache
import threading
import traceback
from collections.abc import Sequence
from fnmatch import fnmatchcase
from types import FrameType
from typing import NamedTuple

from lightning_gpu_tools.runtime.stack_sampler import current_frames

# Each pattern is looked for in "path:function" of a frame.
_COMPILING = (
    "torch/_dynamo/convert_frame.py",
    "torch/_dynamo/backends/common.py:_wrapped_bw_compiler",
    "torch/_inductor/compile_fx.py:compile_fx",
    "torch/_inductor/compile_fx.py:bw_compiler",
    "torch/_inductor/async_compile.py",
    "torch/_inductor/runtime/*:autotune",
    "triton/compiler/*:compile",
    "triton/runtime/autotuner.py:_bench",
    "torch/utils/cpp_extension.py",
)
_DEBUGGING = ("/bdb.py:trace_dispatch", "/pdb.py", "/pydevd.py:do_wait_suspend")
_SAVING = (
    ":save_checkpoint",
    ":_save_checkpoint",
    ":save_pretrained",
    "/model_checkpoint.py",
    "torch/serialization.py:save",
    "torch/distributed/checkpoint/",
)
_OUTSIDE_TRAINING = ("/loops/evaluation_loop.py", "/loops/prediction_loop.py", "/loops/fit_loop.py:on_run_end")
_IN_COLLECTIVE = (
    "torch/distributed/distributed_c10d.py",
    "torch/nn/parallel/distributed.py:_pre_forward",
    "lightning_gpu_tools/runtime/exchange.py",
    ":_broadcast_sigterm_tensor",
    ":allreduce",  # a communication hook, or a process group that is written in Python
)
_AUTOGRAD = "torch/autograd/"
# These call the user's code too, so they count only as the innermost frame.
_ENDS_IN_COLLECTIVE = (_AUTOGRAD, "torch/distributed/fsdp/", "torch/distributed/_")
_LOADING = ("torch/utils/data/", "/loops/fetchers.py", "/combined_loader.py:__next__")
_WRAPPERS = ("/lightning_gpu_tools/runtime/intercept.py", "/torch/nn/modules/module.py", "/torch/utils/_contextlib.py")
_LIBRARIES = (
    "-packages/torch/",
    "/lightning/pytorch/",
    "/lightning/fabric/",
    "/pytorch_lightning/",
    "/lightning_fabric/",
    "/lightning_gpu_tools/",
    "/multiprocessing/",
    "/threading.py",
    "/selectors.py",
    "/queue.py",
    "runpy*:",
)
_MAX_USER_FRAMES = 8
_MAX_LIBRARY_FRAMES = 6
_MAX_SOURCE_CHARACTERS = 160


class StackFrame(NamedTuple):
    path: str
    line: int
    function: str


class ThreadStacks(NamedTuple):
    """The training thread's frames, outermost first, and those of all other threads."""

    training: Sequence[StackFrame] = ()
    others: Sequence[StackFrame] = ()

    def waits_for_ranks(self) -> bool:
        """A rank that waits for a GPU which is in a collective may be anywhere, so ``False`` proves little."""
        return _matches(self.training, _IN_COLLECTIVE) or _matches(self.training[-1:], _ENDS_IN_COLLECTIVE)

    def waits_for_data(self) -> bool:
        return _matches(self.training, _LOADING)

    def is_excused(self, *, is_evaluating: bool = False, collectives_advance: bool = False) -> bool:
        """Return whether the rank does something that may take longer than any batch."""
        if _matches([*self.training, *self.others], _COMPILING + _DEBUGGING):  # backward compiles in its own thread
            return True
        if is_evaluating or _matches(self.training, _SAVING + _OUTSIDE_TRAINING):
            return collectives_advance or not self.waits_for_ranks()
        return False

    def format(self) -> list[str]:
        """Return the user's innermost frames, and after them the innermost ones of what those have called."""
        user_frames = []
        called: list[StackFrame] = []
        for frame in self.training:
            if not is_of_library(frame):
                user_frames.append(frame)
                called = []
            elif not _matches([frame], _WRAPPERS):
                called.append(frame)
        return [_format_frame(frame) for frame in user_frames[-_MAX_USER_FRAMES:] + called[-_MAX_LIBRARY_FRAMES:]]


def read_stacks(training_thread: int) -> ThreadStacks:
    innermost = current_frames()
    training = _frames(innermost.pop(training_thread, None))
    if _matches(training[-1:], [_AUTOGRAD]):
        # For a GPU, autograd runs Python's hooks in a thread that Python didn't start.
        started = {each.ident for each in threading.enumerate() if type(each).__name__ != "_DummyThread"}
        training += _frames(next((frame for thread, frame in innermost.items() if thread not in started), None))
    return ThreadStacks(training, [frame for each in innermost.values() for frame in _frames(each)])


def is_of_library(frame: StackFrame) -> bool:
    return _matches([frame], _LIBRARIES)


def _frames(innermost: FrameType | None) -> list[StackFrame]:
    if innermost is None:
        return []
    frames = [
        StackFrame(frame.f_code.co_filename.replace("\\", "/"), line or 0, frame.f_code.co_name)
        for frame, line in traceback.walk_stack(innermost)
    ]
    return frames[::-1]


def _matches(frames: Sequence[StackFrame], patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(f"{each.path}:{each.function}", f"*{pattern}*") for each in frames for pattern in patterns)


def _format_frame(frame: StackFrame) -> str:
    source = linecache.getline(frame.path, frame.line).strip()[:_MAX_SOURCE_CHARACTERS]
    return f'File "{frame.path}", line {frame.line}, in {frame.function}\n  {source}'.rstrip()
