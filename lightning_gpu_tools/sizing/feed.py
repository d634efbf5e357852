"""The data of one stage for the trials. Reading it uses none up."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from lightning_gpu_tools.probing.snapshot import Attributes
from lightning_gpu_tools.sizing.picker import Span
from lightning_gpu_tools.sizing.settings import Settings
from lightning_gpu_tools.sizing.source import Fetched, Source
from lightning_gpu_tools.trainer import internals, one_shot
from lightning_gpu_tools.trainer.loaders import Loaders, epoch_samples, length_of
from lightning_gpu_tools.trainer.session import Member

_ENDLESS_EPOCHS = 1000
_TITLES = {"fit": "training", "validate": "validation", "predict": "prediction"}


class Batches(NamedTuple):
    """Of one stage at one size.

    Attributes:
        epoch_batches: That the run reads; a short last one counts in part. ``None`` without a length.
    """

    loaders: Loaders
    each: list[Fetched]
    epoch_batches: float | None

    def nested_heavy(self) -> list[Any]:
        rounds = range(max(len(each.heavy) for each in self.each))
        return [self.loaders.nested([each.heavy[turn % len(each.heavy)] for each in self.each]) for turn in rounds]

    def nested_ordinary(self) -> Any:
        return self.loaders.nested([each.ordinary for each in self.each])


def samples_in(fetched: list[Fetched]) -> int | None:
    """Of their ordinary batches together."""
    counts = [each.samples for each in fetched if each.heavy]
    return None if None in counts else sum(filter(None, counts))


class Feed:
    """``accumulation`` gives the batches in an update at a batch size."""

    def __init__(
        self,
        member: Member,
        settings: Settings,
        stage: internals.Stage,
        streams: one_shot.OneShotStreams,
        accumulation: Callable[[int], int],
    ) -> None:
        self._member, self._settings, self._stage, self._streams = member, settings, stage, streams
        self._trainer, self._accumulation = member.trainer, accumulation
        self.sources: list[Source] = []

    def prepare(self, original: Attributes) -> Loaders:
        """Measures the samples. What reading may change is added to ``original`` first."""
        loaders = Loaders(self._trainer, self._stage)
        if any(map(one_shot.stream_holders, loaders.given)):
            loaders = self._with_streams_kept()
        original.add(loaders.stateful_parts())
        title = _TITLES.get(self._stage, self._stage)
        self.sources = [Source(self._member, self._settings, title, self._span) for _ in loaders.each]
        with self._unread(loaders):
            for number, (source, loader) in enumerate(zip(self.sources, loaders.each, strict=True)):
                one_shot.refuse_a_spent_sampler(loader)
                source.measure(loader, sizes_are_its_own=self._stage == "fit" and number == 0)
        return loaders

    def _with_streams_kept(self) -> Loaders:
        self._streams.keep([self._trainer.lightning_module, self._trainer.datamodule])  # type: ignore[attr-defined]
        both = []
        for _ in range(2):
            both.append(Loaders(self._trainer, self._stage))
            self._streams.keep(holder for loader in both[-1].given for holder in one_shot.stream_holders(loader))
        for loader, rebuilt in zip(both[0].given, both[1].given, strict=True):
            one_shot.refuse_what_cannot_be_rewound(loader, rebuilt)
        return both[-1]

    def largest_batch_size(self, loaders: Loaders) -> int | None:
        """That leaves this rank the batches it needs. ``None`` unless every loader is a plain one with a length."""
        counts = [epoch_samples(loader) for loader in loaders.each]
        fewest = internals.fewest_batches(self._trainer, self._stage)
        if None in counts or not counts:
            return None
        # Evaluation reads its loaders one after another, so a small one doesn't hold the others back.
        return (min if self._stage == "fit" or fewest > 1 else max)(count or 0 for count in counts) // fewest

    def fetch(self) -> Batches:
        self._streams.rewind()
        loaders = Loaders(self._trainer, self._stage)
        with self._unread(loaders):
            each = [source.fetch(loader) for source, loader in zip(self.sources, loaders.each, strict=True)]
        lengths = [self._batches_read(loader) for loader in loaders.each]
        joined: Callable[[Any], float] = max if self._stage == "fit" else sum
        return Batches(loaders, each, None if None in lengths else joined(lengths))

    @contextmanager
    def _unread(self, loaders: Loaders) -> Iterator[None]:
        before = Attributes(loaders.stateful_parts())
        try:
            yield
        finally:
            before.restore()

    def _batches_read(self, loader: Any) -> float | None:
        samples, limit = epoch_samples(loader), internals.batch_limit(self._trainer, self._stage)
        batches = length_of(loader) if samples is None or loader.drop_last else max(1, samples / loader.batch_size)
        if batches is None:
            return limit if isinstance(limit, int) else None
        return self._limited(batches)

    def _limited(self, epoch_batches: float) -> float:
        limit = internals.batch_limit(self._trainer, self._stage)
        return min(epoch_batches, limit) if isinstance(limit, int) else max(1, epoch_batches * limit)

    def _span(self, batch_size: int, epoch_batches: int) -> Span:
        trainer, read = self._trainer, self._limited(epoch_batches)
        batches = read
        if self._stage == "fit":
            by_epochs = read * trainer.max_epochs if trainer.max_epochs and trainer.max_epochs > 0 else math.inf
            by_steps = trainer.max_steps * self._accumulation(batch_size) if trainer.max_steps > 0 else math.inf
            batches = min(by_epochs, by_steps) if min(by_epochs, by_steps) < math.inf else read * _ENDLESS_EPOCHS
        return Span(max(1, math.ceil(batches / read - 1e-9)), batches * trainer.world_size)
