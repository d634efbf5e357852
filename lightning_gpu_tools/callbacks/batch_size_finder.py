"""MemoryAwareBatchSizeFinder: the largest batch that stays under a memory ceiling."""

from dataclasses import asdict
from typing import Any

from lightning_gpu_tools import arguments, notices
from lightning_gpu_tools.callbacks.base import SessionCallback
from lightning_gpu_tools.diagnosis import memory_budget
from lightning_gpu_tools.diagnosis.batch_search import BatchSizeResult, Search, Trial
from lightning_gpu_tools.errors import BatchDoesNotFitError, GPUToolsError
from lightning_gpu_tools.hardware.device_memory import DeviceMemory, memory_of
from lightning_gpu_tools.probing.memory_trial import MemoryTrials, TrialOutcome
from lightning_gpu_tools.probing.sandbox import Sandbox
from lightning_gpu_tools.sizes import parse_ceiling
from lightning_gpu_tools.trainer import internals
from lightning_gpu_tools.trainer.batches import tensor_bytes
from lightning_gpu_tools.trainer.loaders import BatchSizeSetting
from lightning_gpu_tools.trainer.session import Member, Session


class MemoryAwareBatchSizeFinder(SessionCallback["_Finder"]):
    """Finds the largest batch size that stays under a memory ceiling, and trains with it.

    Before the fit it runs a few steps at a few sizes, predicting each from the last, and then puts weights, metrics
    and random streams back. Under DDP all ranks try the same sizes, and the tightest decides. The size is logged as
    ``batch_size/chosen`` and kept in checkpoints, so a resumed fit doesn't search again.

    Args:
        ceiling: The device memory to stay under. A share (``0.9``, ``"90%"``) bounds the whole card, other processes
            included. A size (``"8GiB"``) bounds this process, its context included. On a CPU, this is resident memory.
        host_ceiling: The same for the RAM of the whole job on a node, with the batches that loader workers hold.
        min_batch_size: If even this doesn't fit, ``BatchDoesNotFitError`` is raised.
        max_batch_size: Never go above this.
        batch_arg_name: The attribute or hyperparameter, of the module or the datamodule, that holds the batch size.
    """

    def __init__(
        self,
        ceiling: float | str = 0.9,
        host_ceiling: float | str = 0.8,
        *,
        min_batch_size: int = 1,
        max_batch_size: int | None = None,
        batch_arg_name: str = "batch_size",
    ) -> None:
        super().__init__()
        self.ceiling = parse_ceiling("ceiling", ceiling)
        self.host_ceiling = parse_ceiling("host_ceiling", host_ceiling)
        self.min_batch_size = arguments.whole_number("min_batch_size", min_batch_size, minimum=1)
        if max_batch_size is not None:
            max_batch_size = arguments.whole_number("max_batch_size", max_batch_size, minimum=self.min_batch_size)
        self.max_batch_size = max_batch_size
        if not isinstance(batch_arg_name, str) or not batch_arg_name.strip().isidentifier():
            raise arguments.refusal("batch_arg_name", batch_arg_name, "the name of an attribute, such as 'batch_size'")
        self.batch_arg_name = batch_arg_name.strip()

    @property
    def result(self) -> BatchSizeResult | None:
        """``batch_size``, ``limited_by`` and ``trials``. ``None`` until a search has run."""
        fields = self._outcome.values.get("result")
        return BatchSizeResult.from_dict(fields) if fields else None

    def _new_member(self, session: Session) -> "_Finder":
        return _Finder(self, session)

    def state_dict(self) -> dict[str, Any]:
        fields = self._outcome.values.get("result")
        return self._versioned(result=fields) if fields else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._check_version(state_dict)
        self._outcome.values["result"] = state_dict["result"]


class _Finder(Member):
    watches_only = False

    def __init__(self, callback: MemoryAwareBatchSizeFinder, session: Session) -> None:
        super().__init__(type(callback).__name__, session, callback._outcome)
        self._callback = callback
        self._begun = False

    def join(self) -> None:
        strategy = self.trainer.strategy
        whole_replicas = internals.is_a(strategy, "SingleDeviceStrategy", "DDPStrategy")
        if not whole_replicas or internals.is_a(strategy, "DeepSpeedStrategy"):
            raise GPUToolsError(
                f"{self.name} works on one device and under DDP. It can't put back the weights that "
                f"{type(strategy).__name__} shards. Remove it, and set the batch size yourself."
            )
        if self.trainer.global_step == 0:  # a checkpoint is loaded after this
            self.outcome.values.pop("result", None)
        # This early, so that the real optimizers and schedules are made for the final size.
        internals.once_on_device(self.cleanup, self.trainer, self._set_batch_size)

    def _set_batch_size(self) -> None:
        if self._begun:  # the trials make optimizers too
            return
        self._begun = True
        setting = BatchSizeSetting(self.trainer, self._callback.batch_arg_name)
        memory = memory_of(self.session.accelerator, self.session.sampler)
        if result := self._callback.result:
            self.say_once(f"training goes on at batch size {result.batch_size}, with no new search.")
        elif self.trainer.ckpt_path is not None:
            self.say_once("the checkpoint was made without a search, so the batch size stays as it is.")
        elif self.trainer.fast_dev_run or self.trainer.limit_train_batches == 0:  # type: ignore[attr-defined]
            self.say_once("there is no search in a run that hardly trains, so the batch size stays as it is.")
        elif memory is None:
            device = self.session.accelerator.device
            notices.warn(f"{self.name}: {device} doesn't report its memory, so the batch size stays as it is.")
        else:
            self.say_once(f"looking for the largest batch under a ceiling of {self._callback.ceiling}.")
            result = self._search(setting, memory)
            self.outcome.values["result"] = asdict(result)
            self.outcome.write_home()
            self.say_once(
                f"batch size {result.batch_size}, limited by {result.limited_by}. "
                f"The learning rate is not changed.\n{result.table()}"
            )
        if result:
            setting.apply(result.batch_size)
            if internals.drop_training_loader(self.trainer):
                notices.warn(
                    f"{self.name}: the training loader was built before the batch size was set, and is built again. "
                    "If you read estimated_stepping_batches that early, it is stale: read it in configure_optimizers."
                )

    def _search(self, setting: BatchSizeSetting, memory: DeviceMemory) -> BatchSizeResult:
        callback = self._callback
        # All ranks must try the same sizes, even if they were given different bounds.
        bounds = self.session.exchange.all_gather([callback.min_batch_size, callback.max_batch_size])
        smallest, largest = max(low for low, _ in bounds), min((high for _, high in bounds if high), default=None)
        search = Search(smallest, largest)
        outcomes: list[TrialOutcome] = []
        try:
            with Sandbox(self.trainer, self.session.accelerator, setting, self.say_once) as sandbox:
                samples = sandbox.prepare(search.next_size() or smallest)
                for rank_samples in filter(None, self.session.exchange.all_gather(samples)):
                    self._bound_by_dataset(search, rank_samples)
                trials = MemoryTrials(self, sandbox, memory, callback.ceiling, callback.host_ceiling)
                while (size := search.next_size()) is not None:
                    outcome = self._run(trials, size, search)
                    if self._had_full_batch(outcome, outcomes, search):
                        outcomes.append(outcome)
                        search.measurements.append(outcome.measurement)
        finally:
            memory.release()
        if search.best is None:
            raise self._does_not_fit(outcomes[-1], memory)
        ran: tuple[Trial, ...] = tuple(each.trial for each in outcomes)
        return BatchSizeResult(search.best.batch_size, search.limited_by(), ran)

    def _run(self, trials: MemoryTrials, size: int, search: Search) -> TrialOutcome:
        try:
            return trials.run(size)
        except GPUToolsError:
            raise
        except Exception as error:
            if search.best is not None:
                advice = f"A batch of {search.best.batch_size} ran; if that is a limit, pass it as max_batch_size."
            else:
                advice = (
                    "Trials run before on_fit_start, on_train_start and on_train_epoch_start. "
                    "If the step needs something from those, make it in setup() or __init__()."
                )
            raise GPUToolsError(f"A trial at batch size {size} failed with {error!r}. {advice}") from error

    def _bound_by_dataset(self, search: Search, samples: int) -> None:
        if samples < search.smallest:
            raise GPUToolsError(
                f"min_batch_size={search.smallest} is more than the {samples} that a rank's data allows."
            )
        search.bound_by_dataset(samples)

    def _had_full_batch(self, outcome: TrialOutcome, earlier: list[TrialOutcome], search: Search) -> bool:
        """Whether the trial really ran the size it was meant to. If the data ran out first, that bounds the search."""
        if outcome.measurement.ran_out or not earlier or earlier[0].measurement.ran_out:
            return True
        first, counted, declared = earlier[0], outcome.counted_samples, outcome.declared_samples
        size, name = outcome.trial.batch_size, self._callback.batch_arg_name
        if (declared or counted) and (declared or counted) == (first.declared_samples or first.counted_samples):
            raise GPUToolsError(
                f"The training loader gives batches of {declared or counted} whether {name} is "
                f"{first.trial.batch_size} or {size}. Build it from {name} in train_dataloader(), or give the right "
                "name as batch_arg_name."
            )
        if not outcome.data_ended or counted == (declared or size):
            return True
        counting_works = all(
            each.counted_samples in (each.declared_samples or each.trial.batch_size, None) for each in earlier
        )
        available = size * counted // (declared or size) if counting_works and counted else 0
        ran = max(each.trial.batch_size for each in earlier if each.trial.batch_size < size or each is first)
        self._bound_by_dataset(search, max(ran, min(available, size - 1)))
        return False

    def _does_not_fit(self, outcome: TrialOutcome, memory: DeviceMemory) -> BatchDoesNotFitError:
        weights = self.trainer.lightning_module.parameters()
        finding = memory_budget.does_not_fit(
            outcome.trial.batch_size,
            outcome.measurement.tightest,
            ran_out=outcome.measurement.ran_out,
            weight_bytes=sum(map(tensor_bytes, weights)),
            total_bytes=memory.capacity().total_bytes,
        )
        self.outcome.report(finding)
        return BatchDoesNotFitError(finding)

    def conclude(self, readings: list[Any], final: bool) -> dict[str, float]:
        fields = self.outcome.values.get("result")
        return {"batch_size/chosen": fields["batch_size"]} if fields else {}
