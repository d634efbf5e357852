"""What the command and a trial tell each other, through files in a folder that only they know."""

import os
import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from lightning_gpu_tools.core.code_line import CodeLine
from lightning_gpu_tools.devices.readings import LoaderSettings
from lightning_gpu_tools.tune.settings import Changes

REQUEST = "request"
RESULT = "result"
TRACE = "trace.json.gz"
COMPARED_BATCHES = 8  # at the start of each trial


class Site(NamedTuple):
    """The innermost line of the user's code during a call, and the name of what was called."""

    path: str
    line: int
    callee: str


@dataclass(frozen=True)
class Request:
    """``skipped_samples`` have been read by earlier trials, and so may be in the page cache."""

    changes: Changes
    steady_sec: float
    loader_sites: tuple[Site, ...] = ()
    skipped_samples: int = 0
    profiles: bool = False
    command_pid: int = field(default_factory=os.getpid)


@dataclass(frozen=True)
class Script:
    """What a trial has seen of the script.

    Attributes:
        values: Those of the settings that can be changed in it.
        switches: The settings that are off and could be on, each with that value.
        sites: Where the ``"trainer"`` and the ``"optimizer"`` are made, and ``"fit"`` is called.
        config_keys: Those of its LightningCLI, if it has one.
    """

    device: str
    on_cpu: bool
    ranks: int
    values: Changes
    switches: Changes
    loader: LoaderSettings | None = None
    loader_sites: tuple[Site, ...] = ()
    sites: dict[str, Site] = field(default_factory=dict)
    config_keys: tuple[str, ...] = ()
    batches: float | None = None  # that the fit has to go
    has_more_epochs: bool = False
    counts_samples: bool = True  # or each batch counts as one
    compile_statements: tuple[str, ...] = ()  # with {} for the model
    needing_trainer: Changes = field(default_factory=dict)  # switches that can't be set in a loop of its own


class Timing(NamedTuple):
    """Of the steady batches. ``warm_up_sec`` is what the others took beyond that pace, compilation included."""

    samples_per_sec: float
    batch_sec: float
    warm_up_sec: float = 0.0
    wait_fraction: float = 0.0
    epoch_start_fraction: float = 0.0
    optimizer_fraction: float = 0.0


@dataclass(frozen=True)
class Profile:
    """Each module and operator has its share of the profiled time."""

    loader_lines: list[CodeLine]
    modules: list[tuple[str, float]]
    operators: list[tuple[str, float]]


@dataclass(frozen=True)
class Result:
    """``timing`` is ``None`` if the fit ended too soon. A profiled trial goes on after its first result."""

    script: Script
    timing: Timing | None
    losses: list[float] = field(default_factory=list)
    batch_hashes: list[int] = field(default_factory=list)
    samples_read: int = 0
    worker_bytes: int | None = None
    asks_which_worker: bool = False  # the dataset does, as one that shards must
    loads_faster_again: bool = False  # a sample does, as from a cache
    profile: Profile | None = None
    is_final: bool = True


def write(path: Path, message: object) -> None:
    draft = path.with_name(f"{path.name}.draft")
    draft.write_bytes(pickle.dumps(message))
    draft.replace(path)


def read(path: Path) -> Any:
    return pickle.loads(path.read_bytes()) if path.exists() else None
