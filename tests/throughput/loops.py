"""The meter on a clock that the test sets: in a plain loop, on several ranks, and in a real Trainer."""

import json
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import torch
from torch import nn
from torch.utils.data import DataLoader, default_collate

from lightning_gpu_tools import ThroughputMeter
from lightning_gpu_tools.core.phases import Phase
from lightning_gpu_tools.devices.readings import GPUReading
from lightning_gpu_tools.throughput.engine import ThroughputEngine
from lightning_gpu_tools.throughput.loop_info import LoopInfo
from tests.backends import CPU
from tests.plain_loop import FakeClock, PlainLoop
from tests.support import regression_data

BATCH = torch.ones(4, 8)
BATCH_FLOPS = 2 * 2 * 4 * 8  # forward, and the weight's gradient


class QueueTimeline:
    """A device that works through its queue behind the host."""

    def __init__(self, clock):
        self.clock = clock
        self.busy_until_sec = 0.0

    def launch(self, seconds):
        self.busy_until_sec = self.mark() + seconds

    def synchronize(self):
        self.clock.now_sec = self.mark()

    def mark(self):
        return max(self.clock(), self.busy_until_sec)

    def reached(self, mark):
        return mark <= self.clock()

    def seconds_between(self, start, end):
        return end - start

    def recycle(self, mark):
        pass


class MeteredLoop(PlainLoop):
    """Has a meter from the start. With `on_gpu`, the parts of a step only queue their work.

    `info` has fields of `LoopInfo`, and `utilization_pct` is what NVML reads.
    """

    def __init__(self, *, log_every=4, on_gpu=False, utilization_pct=None, ranks=1, info=None, **meter_arguments):
        model = nn.Linear(8, 1, bias=False)
        super().__init__(model, torch.optim.SGD(model.parameters(), lr=0.0), log_every_n_steps=log_every)
        self.log_every = log_every
        self.gpu = None
        if on_gpu:
            self.gpu = self.run.accelerator.timeline = QueueTimeline(self.clock)
            self.run.accelerator.is_cpu = False

        def create(context):
            context.exchange.size = ranks
            if utilization_pct is not None:
                context.exchange.node_gpu_uuids = ["gpu"]
                self.run.sampler = _sampler_that_reads(utilization_pct)
            return ThroughputEngine(context, loop=LoopInfo(**info or {}), **meter_arguments)

        self.meter = self.add(create, "ThroughputEngine")
        self.batch_idx = 0
        self.start_training()

    def __exit__(self, kind, error, traceback):
        if error is None and self.meter.exchange.size == 1:
            self.synchronize()
            self.end_training()
        super().__exit__(kind, error, traceback)

    def figure(self, name):
        return self.metrics[f"throughput/{name}"]

    @property
    def findings(self):
        json.dumps([each.evidence for each in self.meter.store.findings])
        return {each.code: each for each in self.meter.store.findings}

    def synchronize(self):
        if self.gpu is not None:
            self.gpu.synchronize()

    def work(self, seconds):
        (self.clock.advance if self.gpu is None else self.gpu.launch)(seconds)

    def epoch(self, batches, *, start=0.0, end=0.0, **options):
        """`start` is the start of loader workers, and `end` the hooks after the last batch."""
        self.batch_idx = 0
        self.events.emit("phase", Phase.FIRST_BATCH)
        self.clock.advance(start)
        self.batches(batches, **options)
        self.events.emit("phase", Phase.EPOCH_END)
        self.run.end_epoch(self.run.global_step - 1)
        self.clock.advance(end)

    def batches(self, count, *, accumulation=1, **options):
        for index in range(1, count + 1):
            self.batch(ends_step=index % accumulation == 0 or index == count, **options)

    def batch(self, batch=BATCH, *, ends_step=True, during=None, data=0.0, transfer=0.0, hooks=0.0, **parts_sec):
        """`during` is called within forward. `parts_sec` may have forward, backward and optimizer."""
        self.events.emit("phase", Phase.DATA)
        self.clock.advance(data)
        if self.gpu is not None:
            self.events.emit("phase", Phase.TRANSFER)
            self.work(transfer)
        self.events.emit("phase", Phase.WORK)
        self.run.start_batch()
        self.call("before_batch", batch, self.batch_idx)
        with self.part(Phase.FORWARD, parts_sec):
            loss = self.model(BATCH).sum()
            if during is not None:
                during()
        with self.part(Phase.BACKWARD, parts_sec):
            loss.backward()
        if ends_step:
            with self.part(Phase.OPTIMIZER, parts_sec):
                self.run.global_step += 1
        self.clock.advance(hooks)
        self.batch_idx += 1
        self.call("after_batch")
        logs = ends_step and self.run.global_step % self.log_every == 0
        self.run.end_batch(self.run.global_step - 1 if logs else None)

    @contextmanager
    def part(self, phase, parts_sec):
        self.events.emit("begin", phase)
        self.work(parts_sec.get(phase.name.lower(), 0.0))
        yield
        self.events.emit("end", phase)

    def run_out_of_memory(self):
        self.clock.advance(1.0)
        self.run.batch_ran_out_of_memory = True

    def validate(self, batches, batch_sec, *, start=0.0, batch=BATCH):
        self.events.emit("phase", Phase.VALIDATION)
        self.call("start_evaluation")
        for batch_idx in range(batches):
            self.call("before_evaluation_batch", batch)
            self.work(batch_sec + (0.0 if batch_idx else start))
            self.call("after_evaluation_batch", batch_idx)
        self.synchronize()
        self.call("end_evaluation")

    def save_checkpoint(self, seconds):
        self.events.emit("phase", Phase.BATCH_CHECKPOINT)
        self.meter.count_checkpoint()
        self.clock.advance(seconds)


def _sampler_that_reads(utilization_pct):
    window = SimpleNamespace(gpus={"gpu": GPUReading(0, "gpu", "card", utilization_pct)})
    subscription = SimpleNamespace(take=lambda: window, so_far=lambda: window)
    return SimpleNamespace(subscribe=lambda *_, **__: subscription, unsubscribe=lambda _: None, sample_now=lambda: None)


@contextmanager
def two_ranks(**options):
    """Yield two loops, which log only through `report`."""
    with ExitStack() as stack:
        yield [stack.enter_context(MeteredLoop(log_every=10**9, ranks=2, **options)) for _ in range(2)]


def report(ranks, *, final=False):
    """Return the job's metrics, from readings that have been through JSON."""
    readings = json.loads(json.dumps([rank.meter.read(final) for rank in ranks]))
    return ranks[0].meter.aggregate(readings, final)


class ClockedCPU(CPU):
    """For a real Trainer. Work advances the clock of this device's `meter`, and nothing else takes any time."""

    def __init__(self):
        self.clock = FakeClock()

    def work(self, seconds):
        self.clock.advance(seconds)

    def meter(self, **arguments):
        return _ClockedMeter(self.clock, **arguments)

    def loader(self, samples, batch_sec, batch_size=4):
        def collate(items):
            self.work(batch_sec)
            return default_collate(items)

        return DataLoader(regression_data(samples), batch_size, collate_fn=collate)


class _ClockedMeter(ThroughputMeter):
    def __init__(self, clock, **arguments):
        super().__init__(**arguments)
        self.clock = clock

    def _create_engine(self, context, trainer):
        context.run.clock = context.run.cpu_clock = context.run.accelerator.timeline.mark = self.clock
        context.run.run_queue_clock = lambda: 0.0
        return super()._create_engine(context, trainer)
