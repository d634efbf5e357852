"""One search, from the scan of the samples to the result. Every rank goes through it in step."""

import math
from contextlib import ExitStack

from lightning_gpu_tools import notices
from lightning_gpu_tools.diagnosis import batch_result
from lightning_gpu_tools.diagnosis.allowed_sizes import AllowedSizes
from lightning_gpu_tools.diagnosis.batch_fill import samples_available
from lightning_gpu_tools.diagnosis.batch_result import BatchSizeResult
from lightning_gpu_tools.diagnosis.batch_search import FastestSearch, LargestSearch
from lightning_gpu_tools.errors import GPUToolsError
from lightning_gpu_tools.hardware.device_memory import DeviceMemory
from lightning_gpu_tools.sizing.global_batch import GlobalBatch
from lightning_gpu_tools.sizing.ledger import does_not_fit_error
from lightning_gpu_tools.sizing.lockstep import UserCodeError, together
from lightning_gpu_tools.sizing.sandbox import DataBounds, Sandbox
from lightning_gpu_tools.sizing.settings import Settings
from lightning_gpu_tools.sizing.trials import TooFewBatches, TrialOutcome, Trials
from lightning_gpu_tools.trainer import internals, stages
from lightning_gpu_tools.trainer.batch_size_setting import BatchSizeSetting
from lightning_gpu_tools.trainer.session import Member

_HOOKS_COME_LATER = (
    "Trials run before the hooks that start a run or an epoch, such as on_fit_start and on_train_start. "
    "If the step needs something from those, make it in setup() or __init__()."
)


class SearchRun:
    def __init__(
        self, member: Member, settings: Settings, stage: stages.Stage, global_batch: GlobalBatch | None
    ) -> None:
        self._member, self._settings, self._stage, self._global_batch = member, settings, stage, global_batch
        self._trainer, self._exchange = member.trainer, member.session.exchange
        schedule = internals.accumulation_schedule(self._trainer) or {}
        self._users_accumulation = max([self._trainer.accumulate_grad_batches, *schedule.values()])
        share = global_batch.share if global_batch else None
        self._allowed = AllowedSizes(settings.min_batch_size, settings.max_batch_size, share)
        self._outcomes: list[TrialOutcome] = []

    def run(self, memory: DeviceMemory) -> BatchSizeResult:
        try:
            with ExitStack() as stack:
                self._prepare(stack)
                # Without accumulation, only one size makes the global batch.
                has_choice = self._global_batch is None or self._trainer.lightning_module.automatic_optimization
                search_class = FastestSearch if self._settings.objective == "fastest" and has_choice else LargestSearch
                self._search = search_class(self._allowed, self._sandbox.sources[0].loads)
                trials = Trials(self._member, self._settings, self._sandbox, memory)
                # Each rank knows its own heaviest batches, so they may want different sizes.
                while None not in (sizes := self._exchange.all_gather(self._search.next_size())):
                    self._try(trials, min(sizes))
        finally:
            memory.release()
        return self._conclude()

    def _accumulation(self, batch_size: int) -> int:
        if not self._trainer.lightning_module.automatic_optimization:
            return 1
        return math.ceil(self._global_batch.share / batch_size) if self._global_batch else self._users_accumulation

    def _prepare(self, stack: ExitStack) -> None:
        def prepare_here() -> DataBounds:
            setting = BatchSizeSetting(self._trainer, self._stage, self._settings.batch_arg_name)
            self._sandbox = Sandbox(stack, self._member, self._settings, self._stage, setting, self._accumulation)
            return self._sandbox.prepare(self._allowed.first_to_try)

        try:
            by_rank = [DataBounds(*each) for each in together(self._exchange, prepare_here)]
        except UserCodeError as error:
            message = f"Making the loaders and optimizers for the trials failed with {error}. {_HOOKS_COME_LATER}"
            raise GPUToolsError(message) from error.__cause__
        for bounds in by_rank:
            if self._global_batch:
                self._global_batch.check_against_data(bounds, self._settings.batch_arg_name, self._allowed.first_to_try)
            if bounds.largest_batch_size:
                self._bound_by_dataset(bounds.largest_batch_size)
        for samples in sorted({samples for bounds in by_rank for samples in bounds.keeps_last_batch}):
            self._allowed.avoid_a_last_batch_of_one(samples)

    def _bound_by_dataset(self, samples: int) -> None:
        # A small set is evaluated in one short batch, whatever the smallest size is.
        self._allowed.bound_by_dataset(samples if self._stage == "fit" else max(samples, self._allowed.lowest))

    def _try(self, trials: Trials, size: int) -> None:
        try:
            outcome = trials.run(size)
        except UserCodeError as error:
            if size == 1 and self._outcomes:  # as with BatchNorm
                self._allowed.lowest = 2
                return
            ran = [each.trial.batch_size for each in self._outcomes if each.trial.fits and each.trial.batch_size < size]
            advice = _HOOKS_COME_LATER
            if ran:
                advice = f"A batch of {max(ran)} ran; if that is a limit, pass it as max_batch_size."
            raise GPUToolsError(f"A trial at batch size {size} failed with {error}. {advice}") from error.__cause__
        if isinstance(outcome, TooFewBatches):
            ran = [each.trial.batch_size for each in self._outcomes if each.trial.batch_size < size]
            self._allowed.bound_by_dataset(max([*ran, min(outcome.data_allows, size - 1)]))
            return
        earlier = [each.fill for each in self._outcomes if not each.measurement.ran_out]
        name = self._settings.batch_arg_name
        if not outcome.measurement.ran_out and (available := samples_available(outcome.fill, earlier, name)):
            self._bound_by_dataset(available)
        else:
            self._outcomes.append(outcome)
            self._search.measurements.append(outcome.measurement)

    def _conclude(self) -> BatchSizeResult:
        search, global_batch = self._search, self._global_batch
        if search.chosen is None:
            self._allowed.allow_a_last_batch_of_one()
        if (chosen := search.chosen) is None:
            raise self._failure()
        limit = self._exchange.all_gather(search.limited_by())[0]  # each forecasts from its own batches
        own = [[each.doubt, each.is_in_doubt] for each in self._sandbox.sources if each.doubt]
        doubts = max(self._exchange.all_gather(own), key=lambda each: (sum(varies for _, varies in each), len(each)))
        result = BatchSizeResult(
            chosen.batch_size,
            limit,
            tuple(each.trial for each in self._outcomes),
            global_batch.accumulation(chosen.batch_size) if global_batch else None,
            global_batch.size if global_batch else None,
            scan_was_partial=bool(doubts),
        )
        notes = [batch_result.explained(limit, chosen.gauges), *(text for text, varies in doubts if not varies)]
        self._tell(
            result, notes, [f"{text} Give sample_sizes, or raise scan_sec." for text, varies in doubts if varies]
        )
        if finding := batch_result.plateau(result):
            self._member.outcome.report(finding)
        return result

    def _tell(self, result: BatchSizeResult, notes: list[str], warnings: list[str]) -> None:
        size, limit, allowed = result.batch_size, result.limited_by, self._allowed
        if self._global_batch:
            possible = size if limit == "throughput" else self._search.likely_limit()
            notes.append(self._global_batch.described(size, possible))
        if allowed.leaves_a_last_batch_of_one(size):
            warnings.append("An epoch will end on a batch of one, which BatchNorm may refuse. Pass drop_last=True.")
        elif limit == allowed.bound and allowed.leaves_a_last_batch_of_one(allowed.largest):
            notes.append(f"{allowed.largest:,} would leave BatchNorm a last batch of one.")
        if internals.is_compiled(self._trainer):
            notes.append("The trials ran without torch.compile.")
        if self._stage == "fit":
            notes.append("The learning rate is not changed.")
        headline = f"batch size {size:,}{'' if self._stage == 'fit' else f' for {self._stage}'}, limited by {limit}."
        self._member.say_once(f"{' '.join(filter(None, [headline, *notes]))}\n{result.table()}")
        for text in warnings if self._trainer.is_global_zero else ():
            notices.warn(f"{self._member.name}: {text}")

    def _failure(self) -> GPUToolsError:
        if self._global_batch and any(each.trial.fits for each in self._outcomes):
            return self._global_batch.impossible(self._allowed.lowest, self._search.likely_limit())
        smallest = min((each.measurement for each in self._outcomes), key=lambda each: each.batch_size)
        return does_not_fit_error(self._member, smallest.batch_size, smallest.tightest, ran_out=smallest.ran_out)
