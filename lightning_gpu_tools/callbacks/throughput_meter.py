"""ThroughputMeter: how fast training really goes, and how long it has to go."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader

from lightning_gpu_tools import arguments
from lightning_gpu_tools.callbacks.base import SessionCallback
from lightning_gpu_tools.diagnosis import throughput, time_left
from lightning_gpu_tools.diagnosis.throughput import Phase, StepTimes, Tally
from lightning_gpu_tools.hardware.accelerator import Readback
from lightning_gpu_tools.trainer import batches, internals
from lightning_gpu_tools.trainer.session import Member, Session

_MOST_UNSUMMED_STEPS = 256
_MOST_BATCHES_IN_A_STEP = 10_000

_Step = tuple[int, int | None, list[int | Readback]]  # its batches, its samples, and the tokens of each batch


class ThroughputMeter(SessionCallback["_Meter"]):
    """Logs samples and tokens a second, global batch size, step time, data wait and time left.

    It sums what each rank really ran, and times steps with device events that it reads later, so it never waits for
    the GPU. The first three optimizer steps stay out of the rates.

    ==================================  ===========================================================================
    ``throughput/samples_per_sec``      Over all ranks, per second of training (validation and checkpoints left out)
    ``throughput/tokens_per_sec``       The same for tokens that are not padding
    ``throughput/global_batch_size``    Mean samples in an optimizer step, over all ranks and accumulated batches
    ``throughput/step_time_ms``         For one optimizer step
    ``throughput/data_wait_fraction``   Share of the time that the device stood idle for want of a batch; worst rank
    ``throughput/eta_sec``              To the end of the whole fit, validation and checkpoints included
    ==================================  ===========================================================================

    Args:
        batch_size_fn: Returns the number of samples in a batch. By default, the first dimension of its tensors.
        tokens_fn: Returns the number of tokens in a batch, as a number or as a tensor on the device. By default they
            are counted from ``input_ids`` and ``attention_mask``.
    """

    def __init__(
        self,
        batch_size_fn: Callable[[Any], int] | None = None,
        tokens_fn: Callable[[Any], int | Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.batch_size_fn = arguments.function_of_batch("batch_size_fn", batch_size_fn)
        self.tokens_fn = arguments.function_of_batch("tokens_fn", tokens_fn)

    def _new_member(self, session: Session) -> "_Meter":
        return _Meter(self, session)


class _Meter(Member):
    def __init__(self, callback: ThroughputMeter, session: Session) -> None:
        super().__init__(type(callback).__name__, session, callback._outcome)
        self._batch_size_fn, self._tokens_fn = callback.batch_size_fn, callback.tokens_fn
        # The batch and the optimizer step in progress.
        self._batch_samples: int | None = 0
        self._batch_tokens: list[int | Readback] = []
        self._step_batches = 0
        self._step_samples: int | None = 0
        self._step_tokens: list[int | Readback] = []
        self._stepped = False
        # Since the last report: as the host has queued it, and as the device has finished it.
        self._queued, self._timed = Tally(), Tally()
        self._queued_steps: list[_Step] = []
        # The latest of each that held a step.
        self._last_queued, self._last_timed = Tally(), Tally()
        self._whole_fit, self._whole_fit_times = Tally(), StepTimes()
        self._has_tokens = self._doubted = False

    def start_training(self) -> None:
        self._clock = self.session.clock(self)
        self._clock.subscribe(self._add_timed_steps)
        self._loaders = self.trainer.train_dataloader
        self._global_step = self.trainer.global_step
        self._sees_batches = not internals.step_fetches_own_batches(self.trainer)
        self._sees_data_wait = self._sees_batches and self.session.accelerator.times_own_work
        if not self._sees_batches:
            self.say_once("training_step fetches its own batches, so samples, tokens and data wait are left out.")
        elif not self._sees_data_wait:
            device = self.session.accelerator.device
            self.say_once(f"{device} has no timing events, so steps are timed on the host and data wait is left out.")
        if not self.trainer.lightning_module.automatic_optimization:
            for optimizer in self.trainer.optimizers:  # global_step misses steps that bypass Lightning's wrapper
                self.cleanup.enter_context(optimizer.register_step_post_hook(self._note_optimizer_step))

    def _note_optimizer_step(self, *_: Any) -> None:
        self._stepped = True

    def before_batch(self, batch: Any, batch_idx: int) -> None:
        # Counted now, since the step may take the batch apart. It is added up later, since the step may not run.
        self._batch_samples, self._batch_tokens = None, []
        if not self._sees_batches:
            return
        if batch_idx == 0:  # they may have been reloaded
            self._loaders = self.trainer.train_dataloader
        loaders = self._loaders
        parts = [batch] if isinstance(loaders, DataLoader) else list(batches.by_loader(batch, loaders))
        if self._batch_size_fn is not None:
            self._batch_samples = int(self._batch_size_fn(batch))
        else:
            self._batch_samples = self._count_samples(parts, loaders if batch_idx == 0 else None)
        for tokens in map(batches.count_tokens, parts) if self._tokens_fn is None else [self._tokens_fn(batch)]:
            if isinstance(tokens, Tensor):
                self._batch_tokens.append(self.session.accelerator.read_later(tokens.detach().reshape(())))
            elif tokens is not None:
                self._batch_tokens.append(int(tokens))

    def _count_samples(self, parts: list[Any], loader_to_compare: Any) -> int | None:
        total, doubt = 0, None
        for samples, doubtful in map(batches.count_samples, parts):
            if samples is None:
                self.say_once("found no tensor to count samples by. Pass batch_size_fn to get samples a second.")
                return None
            total += samples
            doubt = "its tensors differ in their first dimension" if doubtful else doubt
        declared = getattr(loader_to_compare, "batch_size", None)
        if declared not in (None, total) and self.trainer.num_training_batches > 1:
            doubt = f"the loader's batch_size is {declared}"
        if doubt and not self._doubted:
            self._doubted = True
            self.say_once(f"counts {total} samples in a batch, though {doubt}. If that is wrong, pass batch_size_fn.")
        return total

    def after_batch(self) -> None:
        samples, so_far = self._batch_samples, self._step_samples
        self._step_samples = None if samples is None or so_far is None else so_far + samples
        self._step_tokens += self._batch_tokens
        self._step_batches += 1
        self._batch_samples, self._batch_tokens = 0, []  # for a batch that is None, and gets no before_batch
        if self.session.global_step == self._global_step and not self._stepped:
            if self._step_batches > _MOST_BATCHES_IN_A_STEP:  # or the clock's marks would pile up for ever
                raise RuntimeError(f"no optimizer has stepped in {_MOST_BATCHES_IN_A_STEP:,} batches")
            return
        step = (self._step_batches, self._step_samples, self._step_tokens)
        self._clock.end_step(step)
        self._queued_steps.append(step)
        if len(self._queued_steps) > _MOST_UNSUMMED_STEPS:
            self._sum_queued_steps()
        self._global_step, self._stepped = self.session.global_step, False
        self._step_batches, self._step_samples, self._step_tokens = 0, 0, []

    def _sum_queued_steps(self) -> None:
        self._queued, self._queued_steps = self._queued.plus(_counts_of(self._queued_steps)), []

    def _add_timed_steps(self, times: StepTimes, steps: list[_Step]) -> None:
        for phase in (Phase.VALIDATION, Phase.CHECKPOINT, Phase.EPOCH_END):
            self._whole_fit_times.add(phase, times.seconds[phase], times.visits[phase])
        if times.warming_up:
            return
        self._whole_fit_times.add(Phase.EPOCH_START, times.seconds[Phase.EPOCH_START])
        # The device has finished these steps, so their counts have arrived.
        tokens = [each if isinstance(each, int) else each.value() for _, _, counts in steps for each in counts]
        self._has_tokens |= bool(tokens)
        wait_sec = times.seconds[Phase.DATA]
        self._timed = self._timed.plus(
            _counts_of(steps)._replace(
                tokens=sum(tokens),
                training_sec=times.seconds[Phase.WORK] + wait_sec,
                data_wait_sec=wait_sec if self._sees_data_wait else None,
            )
        )

    def read(self, final: bool) -> Any:
        if final:
            self._clock.read_last_marks()
        else:
            self._clock.read_marks()
        self._sum_queued_steps()
        if self._queued.steps:
            self._last_queued, self._queued = self._queued, Tally()
        if self._timed.steps:  # else the device is still behind, and the last rates stand
            self._whole_fit = self._whole_fit.plus(self._timed)
            self._last_timed, self._timed = self._timed, Tally()
        tallies = [self._last_queued, self._last_timed, self._whole_fit]
        return tallies if self._has_tokens else [tally._replace(tokens=None) for tally in tallies]

    def conclude(self, readings: list[Any], final: bool) -> dict[str, float]:
        sharers = internals.ranks_sharing_a_batch(self.trainer)
        queued, timed, whole_fit = (
            [Tally(*fields).shared_by(sharers) for fields in ranks] for ranks in zip(*readings, strict=True)
        )
        figures = {
            **throughput.rates(timed),
            "global_batch_size": throughput.global_batch_size(queued),
            "eta_sec": 0.0 if final and self._whole_fit.steps else self._seconds_left(),
        }
        if final and (summary := throughput.describe(whole_fit)):
            self.say_once(summary)
        return {f"throughput/{name}": value for name, value in figures.items() if value is not None}

    def _seconds_left(self) -> float | None:
        if not self._whole_fit.batches:
            return None
        seconds, visits = self._whole_fit_times.seconds, self._whole_fit_times.visits
        validations, epoch_ends = visits[Phase.VALIDATION], visits[Phase.EPOCH_END]
        pace = time_left.Pace(
            batch_sec=(self._whole_fit.training_sec + seconds[Phase.CHECKPOINT]) / self._whole_fit.batches,
            validation_sec=seconds[Phase.VALIDATION] / validations if validations else None,
            between_epochs_sec=(seconds[Phase.EPOCH_END] + seconds[Phase.EPOCH_START]) / max(epoch_ends, 1),
        )
        plan = internals.plan_of_fit(self.trainer, epoch_finished=self.session.epoch_finished)
        seconds_left = time_left.seconds_left(plan, pace)
        if seconds_left is None:
            self.say_once("this fit has no known end yet, so the time left is left out. max_steps would give it one.")
        return seconds_left


def _counts_of(steps: list[_Step]) -> Tally:
    samples = [count for _, count, _ in steps]
    return Tally(
        len(steps), sum(count for count, _, _ in steps), None if None in samples else sum(filter(None, samples))
    )
