"""What every callback must do, whatever its job."""

import copy
import os
import pickle
import random
import signal
import threading
from inspect import isfunction

import numpy as np
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import Callback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torchmetrics import Metric

from lightning_gpu_tools import (
    GPUDoctor,
    GPUParticipationChecker,
    GPUToolsError,
    GPUUtilizationMonitor,
    MemoryAwareBatchSizeFinder,
    NaNGuard,
    OOMGuard,
    ThroughputMeter,
)
from tests import simgpu
from tests.backends import CPU
from tests.support import (
    AtBatch,
    Recorder,
    Regressor,
    ValidatedRegressor,
    Working,
    all_callbacks,
    fit,
    make_trainer,
    training_state,
    waits_in_steps,
    watchers,
)

# How to make each, and a key that shows it at work. The checker logs none, and speaks instead.
pytestmark = pytest.mark.usefixtures("no_charts")

CALLBACKS = {
    "meter": (lambda: [ThroughputMeter()], "throughput/global_batch_size"),
    "monitor": (lambda: [GPUUtilizationMonitor()], "host/memory_used_mib"),
    "guard": (lambda: [NaNGuard()], "nan_guard/skipped_steps"),
    "oom": (lambda: [OOMGuard("split")], "oom_guard/split_steps"),
    "finder": (lambda: [MemoryAwareBatchSizeFinder(max_batch_size=8)], "batch_size/chosen"),
    "checker": (lambda: [GPUParticipationChecker()], None),
    "doctor": (lambda: [GPUDoctor()], "throughput/global_batch_size"),
    "all": (all_callbacks, "throughput/samples_per_sec"),
}


@pytest.fixture(params=CALLBACKS)
def kind(request):
    return request.param


@pytest.fixture
def callbacks(kind):
    return CALLBACKS[kind][0]()


@pytest.fixture
def assert_worked(kind, said):
    def check(logger):
        if key := CALLBACKS[kind][1]:
            assert logger.values(key)
            logger.series.clear()
        else:
            assert any("GPUParticipationChecker" in line or "[gpu-unused]" in line for line in said)
            said.clear()

    return check


def traces(trainer):
    """Threads, wrappers and hooks that are not Lightning's own."""
    found = [thread.name for thread in threading.enumerate() if "gpu-tools" in thread.name]
    loop, model = trainer.fit_loop.epoch_loop, trainer.lightning_module
    owners = (trainer, trainer.strategy, trainer.precision_plugin, trainer._logger_connector, trainer.fit_loop)
    owners += (trainer._checkpoint_connector, loop.automatic_optimization, loop._results)
    for owner in (*owners, loop, loop.val_loop, *model.modules(), *trainer.optimizers):
        own = {
            name: value for name, value in vars(owner).items() if not (isinstance(owner, Metric) and isfunction(value))
        }
        found += [name for name, value in own.items() if callable(value) and hasattr(type(owner), name)]
        found += [name for name, value in vars(owner).items() if name.endswith("_hooks") and value]
    for callback in trainer.callbacks:
        found += [name for name in vars(callback) if name.startswith("on_") and hasattr(type(callback), name)]
    return found


def test_it_leaves_no_thread_hook_or_wrapper(device, callbacks, assert_worked):
    trainer = fit(device, ValidatedRegressor(), callbacks)
    assert_worked(trainer.logger)
    assert traces(trainer) == []
    assert trainer.callbacks == callbacks
    if device.name == "simgpu":
        assert simgpu.nvml_users() == 0


def test_it_pickles_before_during_and_after_a_fit(device, callbacks, assert_worked):
    callbacks = pickle.loads(pickle.dumps(callbacks))
    during = []
    trainer = fit(device, Regressor(), [*callbacks, AtBatch(5, lambda _: during.append(pickle.dumps(callbacks)))])
    assert_worked(trainer.logger)
    after = copy.deepcopy(callbacks)
    assert [each.findings for each in after] == [each.findings for each in callbacks]
    for copies in (pickle.loads(during[0]), after):
        assert_worked(fit(device, Regressor(), copies).logger)


def test_it_fits_twice(device, callbacks, assert_worked):
    model = ValidatedRegressor()
    trainer = fit(device, model, callbacks)
    assert_worked(trainer.logger)
    findings = [len(each.findings) for each in callbacks]
    trainer.validate(model, verbose=False)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model)
    assert_worked(trainer.logger)
    assert trainer.current_epoch == 2
    assert [len(each.findings) for each in callbacks] == findings
    assert traces(trainer) == []


def test_it_resumes_from_a_checkpoint(device, kind, callbacks, assert_worked, tmp_path):
    first = fit(device, Regressor(), [*callbacks, ModelCheckpoint(tmp_path, "saved")], enable_checkpointing=True)
    assert_worked(first.logger)
    torch.load(tmp_path / "saved.ckpt", weights_only=True)
    second = make_trainer(
        device, [*CALLBACKS[kind][0](), ModelCheckpoint(tmp_path, "saved")], max_epochs=2, enable_checkpointing=True
    )
    second.fit(Regressor(), ckpt_path=tmp_path / "saved.ckpt")
    assert second.global_step == 2 * first.global_step
    assert min(step for series in second.logger.series.values() for step, _ in series) >= first.global_step
    assert_worked(second.logger)


def _fail(trainer):
    raise ZeroDivisionError("planted")


def _press_ctrl_c(trainer):
    os.kill(os.getpid(), signal.SIGINT)


@pytest.mark.parametrize(("interruption", "error"), [(_fail, ZeroDivisionError), (_press_ctrl_c, SystemExit)])
def test_it_survives_an_exception_and_ctrl_c(device, callbacks, assert_worked, interruption, error):
    trainer = make_trainer(device, [*callbacks, AtBatch(5, interruption)])
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(error):
            trainer.fit(Regressor())
    finally:
        signal.signal(signal.SIGINT, handler)  # Lightning leaves it ignored
    assert trainer.interrupted
    assert traces(trainer) == []
    assert_worked(fit(device, Regressor(), callbacks).logger)


def test_it_runs_without_a_logger(device, callbacks):
    trainer = fit(device, Regressor(), callbacks, logger=False)
    assert trainer.global_step == trainer.num_training_batches


def test_it_logs_the_same_to_two_loggers(device, callbacks, assert_worked):
    one, other = Recorder(), Recorder()
    fit(device, Regressor(), callbacks, logger=[one, other])
    assert one.series == other.series
    assert_worked(other)


def test_it_runs_in_a_fast_dev_run(device, callbacks):
    trainer = fit(device, ValidatedRegressor(), callbacks, fast_dev_run=True)
    assert trainer.global_step == 1
    assert [each for callback in callbacks for each in callback.findings if each.severity != "info"] == []


def test_validate_test_and_predict_leave_no_trace(device):
    class Evaluated(ValidatedRegressor):
        test_step = ValidatedRegressor.validation_step

        def predict_step(self, batch):
            return self.net(batch[0])

    model, trainer = Evaluated(), make_trainer(device, all_callbacks())
    validated, tested = (
        trainer.validate(model, verbose=False),
        trainer.test(model, model.val_dataloader(), verbose=False),
    )
    assert validated == tested
    assert len(trainer.predict(model, model.val_dataloader())) == 2
    assert traces(trainer) == []


def _seeded_run(device, callbacks, ranks=1):
    random.seed(0)
    np.random.seed(0)
    trainer = fit(device, ValidatedRegressor(), callbacks, ranks=ranks, max_epochs=2, accumulate_grad_batches=2)
    return training_state(trainer), torch.rand(1).item(), random.random(), np.random.rand()


def _plain_and_watched(device, ranks):
    guards = [NaNGuard("raise")], [NaNGuard("skip")], [OOMGuard("split")], [OOMGuard("skip")], [GPUDoctor()]
    return [_seeded_run(device, each, ranks) for each in ([], [*watchers(), OOMGuard()], *guards)]


def test_watching_changes_nothing(device):
    plain, *watched = _plain_and_watched(device, 1)
    assert watched == [plain] * 6


def test_watching_changes_nothing_under_ddp(on_ranks):
    for plain, *watched in on_ranks(_plain_and_watched, 2):
        assert watched == [plain] * 6


class _LogsAndWorks(Working):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.log("loss", loss, on_epoch=True)
        return loss


def test_watching_never_waits_for_the_gpu(gpu):
    kinds = [], [*watchers(), OOMGuard()], [OOMGuard("split")], [GPUDoctor()]
    plain, *watched = (waits_in_steps(gpu, _LogsAndWorks(gpu, 0.01), each, logger=False) for each in kinds)
    assert watched == [plain] * 3


def _waits_and_collectives(device):
    counts = []
    for callbacks in ([], [*watchers(), OOMGuard()], [GPUDoctor()]):
        calls = []
        notes = [
            AtBatch(index, lambda _, calls=calls: calls.append(simgpu.trainer.SimCollectives.calls)) for index in (1, 7)
        ]
        waits = waits_in_steps(device, _LogsAndWorks(device, 0.01), [*callbacks, *notes], ranks=2, log_every_n_steps=1)
        counts.append((waits, calls[1] - calls[0]))
    return counts


def test_watching_adds_no_wait_and_no_collective_under_ddp(device, on_ranks):
    if device.name == "cpu":
        pytest.skip("the CPU has no queue to wait for")
    for plain, *watched in on_ranks(_waits_and_collectives):
        assert watched == [plain] * 2


def test_metrics_lie_on_the_step_axis_of_self_log(device):
    logger = fit(device, Regressor(samples=88), all_callbacks(), max_epochs=2, accumulate_grad_batches=2).logger
    assert logger.steps("train_loss") == [3, 7, 11]
    for key in ("throughput/global_batch_size", "host/memory_used_mib", "nan_guard/skipped_steps", "batch_size/chosen"):
        assert logger.steps(key) == [3, 5, 7, 11]  # and at the end of each epoch, but not twice


def test_a_logger_that_throws_costs_one_warning(device):
    class FullDisk(Recorder):
        def log_metrics(self, metrics, step=None):
            if "train_loss" not in metrics:
                raise OSError("No space left on device")

    working = Recorder()
    with pytest.warns(UserWarning, match="FullDisk could not log") as caught:
        fit(device, Regressor(), watchers(), logger=[FullDisk(), working])
    assert sum("could not log" in str(each.message) for each in caught) == 1
    assert working.steps("throughput/global_batch_size") == [3, 7, 11, 15]


def test_the_csv_logger_gets_the_keys(device, tmp_path):
    fit(device, Regressor(), all_callbacks(), logger=CSVLogger(tmp_path, name="", version=""))
    header = (tmp_path / "metrics.csv").read_text().splitlines()[0].split(",")
    assert {"train_loss", "throughput/samples_per_sec", "host/memory_used_mib", "batch_size/chosen"} <= set(header)


def test_the_callbacks_share_one_sampler(device):
    threads = []
    note = AtBatch(3, lambda _: threads.extend(each.name for each in threading.enumerate() if "gpu-tools" in each.name))
    fit(device, Regressor(), [*all_callbacks(), note])
    assert sorted(threads) == ["lightning-gpu-tools-sampler", "lightning-gpu-tools-watchdog"]


def _pickle_trainer(trainer):
    loop = pickle.loads(pickle.dumps(trainer)).fit_loop.epoch_loop
    trainer.copy_has_plain_method = loop.run == type(loop).run.__get__(loop)


def test_a_running_trainer_pickles_without_the_wrappers():
    trainer = fit(CPU(), Regressor(), [*watchers(), AtBatch(0, _pickle_trainer)])
    assert trainer.copy_has_plain_method


@pytest.mark.parametrize("callback", [NaNGuard, OOMGuard, MemoryAwareBatchSizeFinder])
def test_state_from_a_later_release_is_refused_by_name(callback):
    with pytest.raises(GPUToolsError, match=rf"version 2 of {callback.__name__}'s state"):
        callback().load_state_dict({"version": 2})


def test_they_work_in_a_pytorch_lightning_trainer():
    class Model(pytorch_lightning.LightningModule):
        loss, training_step = Regressor.loss, Regressor.training_step
        configure_optimizers, train_dataloader = Regressor.configure_optimizers, Regressor.train_dataloader

    model, logger = Model(), Recorder()
    model.net, model.batch_size, model.samples = Regressor().net, 4, 64
    options = {"enable_checkpointing": False, "enable_progress_bar": False, "log_every_n_steps": 4}
    pytorch_lightning.Trainer(accelerator="cpu", max_epochs=1, callbacks=all_callbacks(), logger=logger, **options).fit(
        model
    )
    assert logger.values("throughput/global_batch_size") == [8, 8]


@pytest.mark.parametrize("name", ["Timer", "EarlyStopping", "GradientAccumulationScheduler"])
def test_a_callback_of_the_scripts_own_may_have_the_name_of_one_of_lightnings(name):
    own = type(name, (Callback,), {})()
    assert fit(CPU(), Regressor(), [GPUDoctor(), own]).logger.values("throughput/eta_sec")
