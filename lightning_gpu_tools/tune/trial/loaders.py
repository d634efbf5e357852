"""Changes the training loaders as they are made, and looks into them, in their workers too."""

import functools
import inspect
import os
import sys
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import islice, takewhile
from typing import Any

import torch.utils.data
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, WeightedRandomSampler
from torch.utils.data._utils import fetch

from lightning_gpu_tools.core.code_line import CodeLine
from lightning_gpu_tools.runtime.error_boundary import optional
from lightning_gpu_tools.runtime.stack_sampler import StackSampler
from lightning_gpu_tools.runtime.user_code import is_users
from lightning_gpu_tools.tune import messages
from lightning_gpu_tools.tune.messages import COMPARED_BATCHES, Site
from lightning_gpu_tools.tune.settings import LOADER_SETTINGS, Changes
from lightning_gpu_tools.tune.trial import request, sites

_ASKED = "asked-which-worker"
_WRITE_INTERVAL_SEC = 0.5
_REREAD_SAMPLES = 8
_CACHED_RATIO = 4
_MIN_LOAD_SEC = 0.0005

_given_prefetch_factors: dict[Site, int | None] = {}
_iterators: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()  # each loader's latest


def patch() -> None:
    loader: Any = DataLoader
    loader.__init__ = _changing(loader.__init__)
    loader._get_iterator = _skipping_cached_samples(loader._get_iterator)
    torch.utils.data.get_worker_info = _noting_the_question(torch.utils.data.get_worker_info)
    if request.current().profiles:
        fetcher: Any
        for fetcher in (fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher):
            fetcher.fetch = _sampled(fetcher.fetch)


def own_settings(loader: DataLoader[Any]) -> Changes:
    """Return them as the script gives them. The loader fills in a ``prefetch_factor`` itself."""
    site = sites.of(loader)
    given = _given_prefetch_factors.get(site, loader.prefetch_factor) if site else loader.prefetch_factor
    return {name: getattr(loader, name) for name in LOADER_SETTINGS} | {"prefetch_factor": given}


def asks_which_worker(loader: DataLoader[Any]) -> bool:
    is_pipe = isinstance(loader.dataset, torch.utils.data.IterDataPipe)  # torch shards those itself
    return is_pipe or (request.folder() / _ASKED).exists()


def restart_sec(loader: DataLoader[Any], settle_sec: float) -> float:
    """Time the start of another epoch. The pass that is going on can't be continued after this."""
    time.sleep(settle_sec)  # at an epoch's end, the workers have nothing left to do
    began_sec = time.perf_counter()
    iterator = _iterators[loader]() if loader in _iterators else None
    if iterator is not None and not loader.persistent_workers:
        iterator._shutdown_workers()
    again = iter(loader)
    next(again, None)
    return time.perf_counter() - began_sec


def loads_faster_again(loader: Any) -> bool:
    """Read its last few samples twice. One before them pays for what the dataset sets up at its first use."""
    dataset = getattr(loader, "dataset", None)
    if dataset is None or isinstance(dataset, torch.utils.data.IterableDataset):
        return False
    with optional():  # it may load only in a worker, or by other keys
        seconds = []
        for indices in ([_REREAD_SAMPLES + 1], *[range(1, _REREAD_SAMPLES + 1)] * 2):
            began_sec = time.perf_counter()
            for each in indices:
                dataset[len(dataset) - each]
            seconds.append(time.perf_counter() - began_sec)
        return seconds[1] > max(_CACHED_RATIO * seconds[2], _MIN_LOAD_SEC * _REREAD_SAMPLES)
    return False


def costliest_lines() -> list[CodeLine]:
    """Join the samples of all processes that have loaded batches."""
    _sampler_of(os.getpid()).write()
    seconds: defaultdict[tuple[str, str], float] = defaultdict(float)
    for path in request.folder().glob("lines-*[0-9]"):
        for line, line_sec in messages.read(path):
            seconds[line.location, line.source] += line_sec
    lines = [CodeLine(*key, "data_wait", each / sum(seconds.values()), 0.0) for key, each in seconds.items()]
    return sorted(lines, key=lambda each: -each.share)


def _changing(make: Callable[..., None]) -> Callable[..., None]:
    signature = inspect.signature(make)

    @functools.wraps(make)
    def make_changed(self: Any, /, *args: Any, **kwargs: Any) -> None:
        bound = signature.bind(self, *args, **kwargs)
        site = _site_of_original(bound.arguments["dataset"]) or sites.of_call(type(self).__name__)
        if site in request.current().loader_sites:
            changes = {name: value for name, value in request.current().changes.items() if name in LOADER_SETTINGS}
            if bound.arguments.get("batch_sampler") is not None:  # it is a copy of the changed loader's
                changes.pop("batch_size", None)
            bound.arguments.update(changes)
        make(*bound.args, **bound.kwargs)
        vars(self)[sites.ATTRIBUTE] = site
        _given_prefetch_factors[site] = bound.arguments.get("prefetch_factor")

    return make_changed


def _site_of_original(dataset: object) -> Site | None:
    """A library makes a loader again to give it a DistributedSampler, from the script's own arguments."""
    for frame in takewhile(lambda each: not is_users(each.f_code), sites.callers()):
        for value in list(frame.f_locals.values()):
            if issubclass(type(value), DataLoader) and sites.of(value) and value.dataset is dataset:
                return sites.of(value)
    return None


def _skipping_cached_samples(get_iterator: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Trials share a seed. Each would find the last one's samples in the page cache, where a real run would not."""

    def get_skipping_iterator(loader: Any) -> Any:
        trial = request.current()
        batch_sampler = loader.batch_sampler
        sampler = getattr(batch_sampler, "sampler", None)
        shuffles = isinstance(sampler, RandomSampler | WeightedRandomSampler) or (
            isinstance(sampler, DistributedSampler) and sampler.shuffle
        )
        iterator = get_iterator(loader)
        if shuffles and sites.of(loader) in trial.loader_sites and 2 * trial.skipped_samples < len(sampler or ()):
            drawn = getattr(iterator, "_send_idx", 0)
            skipped = trial.skipped_samples // batch_sampler.batch_size
            iterator._sampler_iter = _without(iterator._sampler_iter, max(0, COMPARED_BATCHES - drawn), skipped)
        _iterators[loader] = weakref.ref(iterator)
        return iterator

    return get_skipping_iterator


def _without(batches: Iterator[Any], first: int, count: int) -> Iterator[Any]:
    yield from islice(batches, first)
    yield from islice(batches, count, None)


def _noting_the_question(get_worker_info: Callable[[], Any]) -> Callable[[], Any]:
    note = functools.cache(lambda: (request.folder() / _ASKED).touch())

    @functools.wraps(get_worker_info)
    def ask() -> Any:
        worker = get_worker_info()
        if worker is not None and not sys._getframe(1).f_globals.get("__name__", "").startswith("torch."):
            note()
        return worker

    return ask


class _FetchSampler:
    def __init__(self) -> None:
        self.part = ""
        self.write_due_sec = 0.0
        self._sampler = StackSampler(lambda: self.part)

    def write(self) -> None:
        self.write_due_sec = time.monotonic() + _WRITE_INTERVAL_SEC
        lines = self._sampler.lines({"fetch"}, in_libraries=True)
        sampled_sec = self._sampler.sampled_sec
        messages.write(
            request.folder() / f"lines-{os.getpid()}", [(each, each.step_share * sampled_sec) for each in lines]
        )


@functools.cache
def _sampler_of(pid: int) -> _FetchSampler:
    return _FetchSampler()


def _sampled(fetch_batch: Callable[..., Any]) -> Callable[..., Any]:
    def fetch_sampled(*args: Any) -> Any:
        sampler = _sampler_of(os.getpid())
        sampler.part = "fetch"
        try:
            return fetch_batch(*args)
        finally:
            sampler.part = ""
            if time.monotonic() > sampler.write_due_sec:
                sampler.write()

    return fetch_sampled
