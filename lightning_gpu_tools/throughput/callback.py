"""ThroughputMeter: how fast training really goes, what holds it back, and how long it has to go."""

from collections.abc import Callable
from typing import Any, cast

from lightning_gpu_tools.buckets.lightning.bucket_names import BucketNames
from lightning_gpu_tools.core import arguments
from lightning_gpu_tools.core.units import MAX_TFLOPS
from lightning_gpu_tools.integrations.lightning import internals, stages
from lightning_gpu_tools.integrations.lightning.callback import GPUToolsCallback
from lightning_gpu_tools.integrations.lightning.namespace import Trainer
from lightning_gpu_tools.integrations.lightning.trainer_events import TrainerEvents
from lightning_gpu_tools.runtime import batches
from lightning_gpu_tools.runtime.engine import EngineContext
from lightning_gpu_tools.throughput.engine import ThroughputEngine
from lightning_gpu_tools.throughput.loop_info import LoopInfo

# By the start of the Trainer's setting. Under 32-true, the model may cast by itself, or use TF32.
_PRECISIONS = {"bf16": "bf16", "16": "fp16", "64": "fp64", "transformer-engine": "bf16"}


class ThroughputMeter(GPUToolsCallback):
    """Logs rates, FLOPs and MFU, where the time goes and how much is left, and says what limits the speed.

    It sums what each rank really ran, and times steps with device events that it reads later, so no step waits for
    the GPU. Warm-up and compilation stay out of the rates.

    ======================================  =======================================================================
    ``throughput/samples_per_sec``          Over all ranks, per second of training (no validation or checkpoints)
    ``throughput/tokens_per_sec``           The same for tokens that are not padding
    ``throughput/padded_tokens_per_sec``    The same with the padding, whose share is ``padding_fraction``
    ``throughput/global_batch_size``        Mean samples in an optimizer step, over ranks and accumulated batches
    ``throughput/step_time_ms``             For one optimizer step
    ``throughput/data_wait_fraction``       Share of the time that the device stood idle waiting for a batch
    ``throughput/tflops_per_device``        Model FLOPs, of forward and backward
    ``throughput/mfu``                      Their share of the device's dense peak, from 0 to 1
    ``throughput/eta_sec``                  To the end of the whole fit, validation and checkpoints included
    ``throughput/<stage>/samples_per_sec``  For ``validation``, ``test`` and ``predict``; ``tokens_per_sec`` too
    ``time/<part>_ms``                      Of a step: data_wait, transfer, forward, backward, optimizer, other
    ``time/validation_sec``                 Of each validation
    ``time/checkpoint_sec``                 Of the checkpoints since the last logging step
    ======================================  =======================================================================

    With a ``BucketBatchSampler`` it adds ``throughput/global_batch_size_min`` and ``_max``, and
    ``throughput/bucket/<name>/samples_per_sec`` and ``/step_time_ms``.

    Its findings are ``input-bound``, ``transfer-bound``, ``compute-bound``, ``launch-bound``, ``step-blocked``,
    ``cpu-starved``, ``debug-mode``, ``validation-heavy``, ``checkpoint-heavy``, ``hooks-heavy``, ``slowing-down``,
    ``step-pauses``, ``device-sync``, ``recompiling`` and ``time-limit``. Where it can, a finding names your own line.

    Args:
        batch_size_fn: Returns the number of samples in a batch. By default, those that the loader drew.
        tokens_fn: Returns the number of tokens in a batch, as a number or as a tensor on the device. By default they
            are counted from ``input_ids`` and ``attention_mask``.
        flops_per_batch: The FLOPs of forward and backward for one batch on one device, or a function of the batch that
            returns them. By default the module's attribute of this name, and without one they are counted.
        peak_tflops: The peak of one device, for MFU. By default the card's rated dense peak, or the one that
            ``lightning-gpu-tools bench`` has measured.

    Example::

        meter = ThroughputMeter(tokens_fn=lambda batch: (batch[0] != 0).sum())
        Trainer(callbacks=[meter]).fit(model)
        for finding in meter.findings:
            print(finding.code, finding.advice)
    """

    _stages = ("fit", "validate", "test", "predict")

    def __init__(
        self,
        batch_size_fn: Callable[[Any], int] | None = None,
        tokens_fn: Callable[[Any], Any] | None = None,  # LightningCLI would insist on a class that is named here
        flops_per_batch: float | Callable[[Any], float] | None = None,
        peak_tflops: float | None = None,
    ) -> None:
        super().__init__()
        self.batch_size_fn = arguments.function_of_batch("batch_size_fn", batch_size_fn)
        self.tokens_fn = arguments.function_of_batch("tokens_fn", tokens_fn)
        if flops_per_batch is not None and not callable(flops_per_batch):
            allowed = "a number above 0, a function that takes a batch and returns one, or None"
            flops_per_batch = arguments.positive_number("flops_per_batch", flops_per_batch, allowed)
        if peak_tflops is not None:
            allowed = "the peak in TFLOP/s, such as 165.2 for 165.2e12 FLOP/s"
            peak_tflops = arguments.positive_number("peak_tflops", peak_tflops, allowed, below=MAX_TFLOPS)
        self.flops_per_batch = flops_per_batch
        self.peak_tflops = peak_tflops

    def _create_engine(self, context: EngineContext, trainer: Trainer) -> ThroughputEngine:
        buckets = BucketNames(trainer)
        setting = str(trainer.precision)
        loop = LoopInfo(
            plan=lambda: internals.plan_of_fit(trainer, epoch_finished=context.run.epoch_finished),
            checkpoints=lambda: internals.checkpoint_schedules(trainer),
            requeues_itself=internals.requeues_itself(trainer),
            stops_early=internals.stops_early(trainer),
            loader_settings=lambda batch: batches.loader_settings(stages.running_loaders(trainer), batch),
            precision=next((name for start, name in _PRECISIONS.items() if setting.startswith(start)), None),
            has_operator_profiler=internals.profiles_operators(trainer),
            has_costly_profiler=internals.has_costly_profiler(trainer),
            is_manual=lambda: not trainer.lightning_module.automatic_optimization,
            fetches_own_batches=lambda stage: internals.step_fetches_own_batches(trainer, f"{stage}_step"),
            trains_this_epoch=lambda: not internals.skips_backward(trainer),
            is_sanity_check=lambda: trainer.sanity_checking,
            has_buckets=lambda: bool(buckets.samplers()),
            bucket_name=buckets.name,
        )
        meter = ThroughputEngine(
            context, self.batch_size_fn, self.tokens_fn, self.flops_per_batch, self.peak_tflops, loop
        )
        events = cast(TrainerEvents, context.events)
        # A checkpoint of weights alone runs only the module's hook.
        events.listen("before", "[LightningModule]*.on_save_checkpoint", meter.count_checkpoint)
        if context.run.stage != "fit":
            events.around_evaluation_fetches(meter.evaluation.begin_fetch, meter.evaluation.end_fetch)
        return meter
