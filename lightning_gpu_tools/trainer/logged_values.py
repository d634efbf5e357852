"""What ``self.log`` holds now. Reading ``callback_metrics`` could start a collective, or wait for the GPU."""

from typing import Any, NamedTuple

from lightning.pytorch import Trainer
from torchmetrics import Metric


class Source(NamedTuple):
    """One name that was given to ``self.log``."""

    name: str
    spellings: tuple[str, ...]  # with _step and _epoch as loggers show it, and without its loader's index
    metric: Metric | None  # the object, if one was logged in place of a value
    is_of_training: bool
    is_from_epoch_hook: bool


class LoggedValues:
    """Values come with a handle, for `source`."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._training = trainer, trainer.fit_loop.epoch_loop._results
        self._seen: dict[int, Any] = {}

    def new_of_batch(self, *, training: bool) -> list[tuple[Any, Any]]:
        """The step values that were logged since the last call. It runs at every step.

        In validation and test an epoch's running sum counts too, to tell which batch has spoilt it.
        """
        new = []
        for each in (self._training if training else self._current()).values():
            if each.meta.on_step:
                value = each._forward_cache
            else:
                value = each.value if not training and each.is_tensor and not each.has_reset else None
            if value is not self._seen.get(id(each)):
                self._seen[id(each)] = value
                new.append((each, value))
        return new

    def of_epoch(self) -> list[tuple[Any, Any]]:
        """The values of the training, validation or test epoch that is ending, as far as they are computed."""
        return [
            (each, each._computed) for each in self._current().values() if each.meta.on_epoch and not each.has_reset
        ]

    def sources(self) -> list[Source]:
        """All that training and the running stage have logged."""
        return [self.source(each) for results in (self._current(), self._training) for each in results.values()]

    def source(self, handle: Any) -> Source:
        name, of_step = self._training._forked_name(handle, True)
        of_epoch = self._training._forked_name(handle, False)[1]
        return Source(
            name,
            (name, of_step, of_epoch, handle.meta.name),
            None if handle.is_tensor else handle.value,
            is_of_training=any(handle is each for each in self._training.values()),
            is_from_epoch_hook="epoch_end" in handle.meta.fx,
        )

    def _current(self) -> dict[str, Any]:
        return self._trainer._results or {}
