"""The arithmetic of rates: from timed steps on each rank to figures for the whole job."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

from lightning_gpu_tools.core.phases import BETWEEN_EPOCHS, CHECKPOINTS, TRAINING, Phase, total_sec


class Tally(NamedTuple):
    """What one rank did in some whole steps. A figure that could not be had is ``None``."""

    steps: int = 0
    batches: int = 0
    samples: float | None = 0
    tokens: float = 0
    padded_tokens: float = 0  # with the padding
    training_sec: float = 0.0
    data_wait_sec: float | None = 0.0
    first_batch_wait_sec: float = 0.0  # of the data wait, that at the start of epochs
    transfer_sec: float | None = 0.0  # of batches to the device. ``None`` on a CPU
    # Of the steps whose FLOPs are known.
    flops: float = 0.0
    flops_sec: float = 0.0
    # Of the steps that were split.
    split_steps: int = 0
    least_busy_sec: float = 0.0  # for which the device can't have stood idle, since the host was ahead of it
    forward_sec: float = 0.0
    backward_sec: float | None = 0.0  # ``None`` where the loop can't tell it from forward, which then has both
    optimizer_sec: float = 0.0
    other_sec: float = 0.0
    # The most in any one step, since one pause says nothing of the others. These come last.
    longest_wait_sec: float = 0.0
    longest_transfer_sec: float = 0.0
    longest_other_sec: float = 0.0  # of the steps that were split

    def plus(self, other: "Tally") -> "Tally":
        if not self.steps:
            return other
        if not other.steps:
            return self
        pairs: list[Any] = list(zip(self, other, strict=True))
        first_longest = self._fields.index("longest_wait_sec")
        sums = [None if a is None or b is None else a + b for a, b in pairs[:first_longest]]
        return Tally._make([*sums, *map(max, pairs[first_longest:])])

    def shared_by(self, ranks: int) -> "Tally":
        """Return this rank's part, where that many ranks work on each batch together."""
        if ranks == 1:
            return self
        samples = None if self.samples is None else self.samples / ranks
        return self._replace(samples=samples, tokens=self.tokens / ranks, padded_tokens=self.padded_tokens / ranks)

    @property
    def step_time_ms(self) -> float:
        return 1000 * self.training_sec / self.steps

    @property
    def wait_fraction(self) -> float:
        return (self.data_wait_sec or 0.0) / self.training_sec

    @property
    def transfer_fraction(self) -> float:
        return (self.transfer_sec or 0.0) / self.training_sec

    @property
    def working_fraction(self) -> float:
        return 1 - self.wait_fraction - self.transfer_fraction

    @property
    def least_busy_fraction(self) -> float:
        """The share of the time that is neither data wait nor transfer."""
        return self.least_busy_sec / sum(self._split_sec().values())

    def shares(self, fallback: "Tally | None" = None) -> dict[str, float]:
        """Return each part's share of a step. The split steps stand for all; without any, those of ``fallback`` do."""
        split = self if self.split_steps or fallback is None else fallback
        if not split.split_steps:
            return {}
        shares = {"data_wait": self.wait_fraction}
        if self.transfer_sec is not None:
            shares["transfer"] = self.transfer_fraction
        parts_sec = split._split_sec()
        scale = self.working_fraction / sum(parts_sec.values())
        return shares | {name: part_sec * scale for name, part_sec in parts_sec.items()}

    def _split_sec(self) -> dict[str, float]:
        rest = {"optimizer": self.optimizer_sec, "other": self.other_sec}
        if self.backward_sec is None:
            return {"passes": self.forward_sec, **rest}
        return {"forward": self.forward_sec, "backward": self.backward_sec, **rest}


@dataclass
class FitTimes:
    """Where one rank's time has gone, up to the last work that its device has finished. A resumed fit starts from 0."""

    seconds: list[float] = field(default_factory=lambda: [0.0] * len(Phase))  # by phase
    timed: Tally = field(default_factory=Tally)  # the steps that count for the rates
    untimed: Tally = field(default_factory=Tally)  # all others, with those that ran out of memory
    out_of_memory: Tally = field(default_factory=Tally)
    epochs: int = 0  # that have begun
    has_ended: bool = False
    checkpoints: int = 0
    validations: int = 0
    validations_sec: float = 0.0
    first_validation_sec: float = 0.0
    latest_validation_sec: float = 0.0
    cpu_share: float = 1.0  # of the latest window, in which the training thread was not waiting for a core
    sanity_batch_sec: float | None = None  # a validation batch by the sanity check

    @property
    def batches(self) -> int:
        return self.timed.batches + self.untimed.batches

    @property
    def ended_epochs(self) -> int:
        return self.epochs if self.has_ended else self.epochs - 1

    @property
    def batch_sec(self) -> float:
        """The mean, with the batches that ran out of memory, since those will recur."""
        failed = self.out_of_memory
        return (self.timed.training_sec + failed.training_sec) / (self.timed.batches + failed.batches)

    @property
    def validation_sec(self) -> float | None:
        """The mean, without the first if there are others. That one may have compiled, or filled a cache."""
        if self.validations > 1:
            return (self.validations_sec - self.first_validation_sec) / (self.validations - 1)
        return self.first_validation_sec if self.validations else None

    def add_validation(self) -> None:
        self.validations += 1
        self.latest_validation_sec = self.seconds[Phase.VALIDATION] - self.validations_sec
        self.validations_sec = self.seconds[Phase.VALIDATION]
        if self.validations == 1:
            self.first_validation_sec = self.validations_sec

    def parts_sec(self) -> dict[str, float]:
        """Split the whole fit. What untimed steps took beyond the usual is warm-up, unless memory ran out."""
        failed = self.out_of_memory
        training_sec = max(0.0, total_sec(self.seconds, TRAINING) - failed.training_sec)
        usual_sec = min(training_sec, self.timed.training_sec / self.timed.batches * (self.batches - failed.batches))
        shares = self.timed.shares() or {"training": 1.0}
        parts = {name: share * usual_sec for name, share in shares.items()}
        other_sec = parts.pop("other", 0.0) + total_sec(self.seconds, BETWEEN_EPOCHS)
        parts["validation"] = self.seconds[Phase.VALIDATION]
        parts["checkpoints"] = total_sec(self.seconds, CHECKPOINTS)
        if failed.steps:
            parts["out_of_memory"] = failed.training_sec
        parts["warm_up"] = training_sec - usual_sec + self.seconds[Phase.SETUP]
        parts["other"] = other_sec
        return parts


def are_timed(ranks: Sequence[Tally]) -> bool:
    return all(rank.training_sec > 0 for rank in ranks)


def count_rates(ranks: Sequence[Tally]) -> dict[str, float]:
    """Sum samples and tokens a second. Each rank's rate is over its own steps, since devices lag differently."""
    figures = {}
    samples_per_sec = [rank.samples / rank.training_sec for rank in ranks if rank.samples is not None]
    if len(samples_per_sec) == len(ranks):
        figures["samples_per_sec"] = sum(samples_per_sec)
    tokens_per_sec = sum(rank.tokens / rank.training_sec for rank in ranks)
    if tokens_per_sec:
        figures["tokens_per_sec"] = tokens_per_sec
    return figures


def rates(ranks: Sequence[Tally], peaks_tflops: Sequence[float | None] = (None,)) -> dict[str, float]:
    """Return the job's figures, from a tally and a peak for each rank."""
    if not are_timed(ranks):
        return {}
    figures = count_rates(ranks)
    figures["step_time_ms"] = max(rank.step_time_ms for rank in ranks)
    if "tokens_per_sec" in figures and all(rank.padded_tokens >= rank.tokens for rank in ranks):
        figures["padded_tokens_per_sec"] = sum(rank.padded_tokens / rank.training_sec for rank in ranks)
        figures["padding_fraction"] = 1 - figures["tokens_per_sec"] / figures["padded_tokens_per_sec"]
    if all(rank.data_wait_sec is not None for rank in ranks):
        figures["data_wait_fraction"] = max(rank.wait_fraction for rank in ranks)
    if all(rank.flops_sec for rank in ranks) and any(rank.flops for rank in ranks):
        tflops = sum(rank.flops / rank.flops_sec for rank in ranks) / 1e12
        figures["tflops_per_device"] = tflops / len(ranks)
        if None not in peaks_tflops:
            figures["mfu"] = tflops / sum(filter(None, peaks_tflops))
    return figures


def global_batch_size(ranks: Sequence[Tally]) -> dict[str, float]:
    """Return the mean samples in a step, over all ranks and accumulated batches, if that is known."""
    sizes = [rank.samples / rank.steps for rank in ranks if rank.steps and rank.samples is not None]
    return {"global_batch_size": sum(sizes)} if len(sizes) == len(ranks) else {}


def step_parts_ms(latest: Sequence[Tally], whole_fit: Sequence[Tally]) -> dict[str, float]:
    """Return the parts of the latest steps, as their mean over the ranks."""
    if not are_timed(latest):
        return {}
    shares = list(map(Tally.shares, latest, whole_fit))
    if not all(shares):
        return {}
    ranks = list(zip(latest, shares, strict=True))
    return {name: fmean(tally.step_time_ms * own[name] for tally, own in ranks) for name in shares[0]}
