"""Where a fit's batch size lives, and how to get one batch of a given size without using up the data."""

import copy
import math
from collections.abc import Iterator, MutableMapping
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from lightning_gpu_tools.diagnosis.readings import LoaderSettings
from lightning_gpu_tools.errors import GPUToolsError
from lightning_gpu_tools.trainer import batches, internals


class BatchSizeSetting:
    """Every place that holds the batch size: the module, the datamodule, their hparams, a loader passed to ``fit``."""

    def __init__(self, trainer: Trainer, name: str) -> None:
        self._name = name
        self._source = internals.loader_source(trainer)
        self._passed_loader = None if self._source.is_module() else self._source.instance
        owners = [each for each in (trainer.lightning_module, trainer.datamodule) if each is not None]  # type: ignore[attr-defined]
        self._owners = [each for each in owners if hasattr(each, name) and not _is_read_only(each, name)]
        mappings = [each for owner in owners for each in (owner.hparams, internals.logged_hyperparameters(owner))]
        self._mappings = [each for each in mappings if isinstance(each, MutableMapping) and name in each]
        if self._passed_loader is not None and not _has_plain_batches(self._passed_loader):
            raise GPUToolsError(
                f"The batch size of the {type(self._passed_loader).__name__} passed to fit() can't be changed. "
                f"Pass one DataLoader with a batch_size, or build the loaders in train_dataloader() from self.{name}."
            )
        if self._passed_loader is None and not self._owners and not self._mappings:
            places = " or ".join(type(each).__name__ for each in owners)
            raise GPUToolsError(
                f"There is no {name!r} to set on {places}, nor in hparams. Add self.{name} and use it in "
                "train_dataloader(), or give its name as batch_arg_name."
            )

    def apply(self, size: int) -> None:
        for owner in self._owners:
            setattr(owner, self._name, size)
        for mapping in self._mappings:
            mapping[self._name] = size
        if self._passed_loader is not None:  # a copy: the user's own stays as it is
            self._source.instance = _rebatched(self._passed_loader, size, self._passed_loader.drop_last)


class Loaders:
    """The training or validation loaders, as the user's code builds them now.

    Attributes:
        ended: `first_batches` found that a loader of unknown length has no second batch.
    """

    def __init__(self, trainer: Trainer, *, validation: bool = False) -> None:
        given = internals.loader_source(trainer, validation=validation).dataloader()
        self.combined = CombinedLoader(given.iterables if internals.is_a(given, "CombinedLoader") else given)
        self.each: list[Any] = list(self.combined.flattened)
        self.ended = False
        self._fewest_batches = internals.fewest_batches(trainer, validation=validation)
        self._ranks = trainer.world_size if internals.adds_distributed_sampler(trainer) else 1
        for loader in self.each:
            if _reads_only_once(loader):
                raise GPUToolsError(
                    f"This {type(getattr(loader, 'dataset', loader)).__name__} can be read only once, so a batch-size "
                    "search would take samples away from training. Open the stream in __iter__, or drop the finder."
                )

    def stateful_parts(self) -> list[object]:
        """The objects that reading a batch may change."""
        samplers = [getattr(loader, "batch_sampler", None) for loader in self.each]
        names = ("dataset", "sampler", "collate_fn")
        parts = [getattr(owner, name, None) for owner in (*self.each, *samplers) for name in names]
        return [*self.each, *samplers, *(inner for part in parts for inner in _with_inner_datasets(part))]

    def declared_batch_size(self) -> int | None:
        sizes = [getattr(getattr(loader, "batch_sampler", None), "batch_size", None) for loader in self.each]
        return sum(filter(None, sizes)) if all(isinstance(size, int) for size in sizes) else None

    def largest_batch_size(self) -> int | None:
        """That leaves each rank the batches it needs. ``None`` unless every loader is a plain one with a length."""
        counts = [self._samples_in(loader) for loader in self.each]
        return None if None in counts else min(count or 0 for count in counts) // self._fewest_batches

    def _samples_in(self, loader: Any) -> int | None:
        if not _has_plain_batches(loader) or isinstance(loader.dataset, IterableDataset):
            return None
        if not hasattr(loader.sampler, "__len__"):
            return None
        return math.ceil(len(loader.sampler) / (1 if isinstance(loader.sampler, DistributedSampler) else self._ranks))

    def first_batches(self) -> list[Any]:
        """One batch of each loader; ``None`` of an empty one."""
        first = []
        for loader in self.each:
            iterator = iter(_for_one_batch(loader))
            first.append(next(iterator, None))
            self.ended |= self._samples_in(loader) is None and next(iterator, None) is None
        return first

    def nested(self, first_batches: list[Any]) -> Any:
        """The batches as ``training_step`` gets them."""
        nest = CombinedLoader(self.combined.iterables)
        nest.flattened = first_batches
        return nest.iterables

    def bytes_in_flight(self, first_batches: list[Any]) -> tuple[int, int]:
        """What the real loaders will hold at once: in RAM, and of that in shared memory."""
        ram_bytes = shared_bytes = 0
        for loader, batch in zip(self.each, first_batches, strict=True):
            workers = getattr(loader, "num_workers", 0)
            queued = workers * (getattr(loader, "prefetch_factor", None) or 2)
            if samples := self._samples_in(loader):
                epoch_batches = math.ceil(samples / loader.batch_size)
                workers, queued = min(workers, epoch_batches), min(queued, epoch_batches)
            # The batch in use is in shared memory too, and whoever collates holds the loose samples beside it.
            shared_bytes += (queued + 1) * batches.tensor_bytes(batch) if workers else 0
            ram_bytes += (queued + 1 + max(workers, 1)) * batches.tensor_bytes(batch)
        return ram_bytes, shared_bytes


def settings(loaders: list[Any], batch: Any) -> LoaderSettings | None:
    """``None`` unless all are DataLoaders."""
    if not loaders or not all(isinstance(each, DataLoader) for each in loaders):
        return None
    loader = min(loaders, key=lambda each: each.num_workers)
    prefetch_factor, size_bytes = loader.prefetch_factor or 2, batches.tensor_bytes(batch)
    options = loader.persistent_workers, loader.pin_memory, size_bytes, isinstance(loader.dataset, IterableDataset)
    return LoaderSettings(loader.num_workers, prefetch_factor, *options)


def _is_read_only(owner: object, name: str) -> bool:
    declared = getattr(type(owner), name, None)
    return isinstance(declared, property) and declared.fset is None


def _has_plain_batches(loader: Any) -> bool:
    return (
        isinstance(loader, DataLoader) and loader.batch_size is not None and type(loader.batch_sampler) is BatchSampler
    )


def _reads_only_once(loader: Any) -> bool:
    data = getattr(loader, "dataset", loader)
    if isinstance(loader, DataLoader) and not isinstance(data, IterableDataset):
        return False
    held = (each for part in _with_inner_datasets(data) for each in (part, *getattr(part, "__dict__", {}).values()))
    return any(isinstance(each, Iterator) for each in held)


def _with_inner_datasets(dataset: Any) -> Iterator[Any]:
    """Through Subset, ConcatDataset, ChainDataset and the like."""
    yield dataset
    attributes = getattr(dataset, "__dict__", {})
    several = attributes.get("datasets")
    for inner in (attributes.get("dataset"), *(several if isinstance(several, list | tuple) else ())):
        if inner is not None and inner is not dataset:
            yield from _with_inner_datasets(inner)


def _changed(loader: Any, **attributes: Any) -> Any:
    clone = copy.copy(loader)
    vars(clone).update(attributes, _iterator=None)  # a DataLoader refuses setattr once it is built
    return clone


def _rebatched(loader: Any, size: int, drop_last: bool) -> Any:
    sampler = BatchSampler(loader.sampler, size, drop_last)
    return _changed(loader, batch_size=size, drop_last=drop_last, batch_sampler=sampler)


def _for_one_batch(loader: Any) -> Any:
    if not isinstance(loader, DataLoader):
        return loader
    if _has_plain_batches(loader):
        loader = _rebatched(loader, loader.batch_size or 1, drop_last=False)
    # All the workers together would fetch many large batches. One stays, since a dataset may open files in it.
    workers = min(loader.num_workers, 1)
    return _changed(
        loader, num_workers=workers, prefetch_factor=workers or None, persistent_workers=False, pin_memory=False
    )
