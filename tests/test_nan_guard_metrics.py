"""NaNGuard and logged metrics."""

import math

import pytest
import torch
from torchmetrics import MeanMetric, PearsonCorrCoef

from lightning_gpu_tools import NaNGuard, NonFiniteError
from tests.support import Regressor, ValidatedRegressor, fit, make_trainer

pytestmark = pytest.mark.filterwarnings(r"ignore:\[non-finite-", "ignore:The variance of")


def named(guard):
    return [(each.code, each.evidence["metric"], each.evidence["cause"]) for each in guard.findings]


class ConstantTarget(ValidatedRegressor):
    def __init__(self):
        super().__init__()
        self.pearson = PearsonCorrCoef()

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.pearson.update(self.net(batch[0]).squeeze(1), torch.zeros_like(batch[1]))
        self.log("val_pearson", self.pearson)

    test_step = validation_step


def test_an_undefined_metric_is_reported_once_and_training_goes_on(device):
    guard = NaNGuard()
    with pytest.warns(UserWarning, match="'val_pearson' was nan at step 16"):
        trainer = fit(device, ConstantTarget(), [guard], max_epochs=2)
    assert named(guard) == [("non-finite-metric", "val_pearson", "undefined")]
    assert trainer.global_step == 32


def test_on_metric_stop_and_raise(device):
    assert fit(device, ConstantTarget(), [NaNGuard(on_metric="stop")], max_epochs=3).global_step == 16
    with pytest.raises(NonFiniteError, match="val_pearson"):
        fit(device, ConstantTarget(), [NaNGuard(on_metric="raise")])


def test_metrics_of_test_runs_are_checked(device):
    guard, model = NaNGuard(), ConstantTarget()
    make_trainer(device, [guard]).test(model, model.val_dataloader(), verbose=False)
    assert named(guard) == [("non-finite-metric", "val_pearson", "undefined")]


def test_ruined_weights_mean_diverged(device):
    guard, model = NaNGuard(), ValidatedRegressor()
    model.net[0].weight.data[0, 0] = math.nan
    make_trainer(device, [guard]).validate(model, verbose=False)
    assert named(guard) == [("non-finite-metric", "val_loss", "diverged")]


def test_each_validation_loader_is_checked(device):
    class TwoLoaders(ValidatedRegressor):
        def validation_step(self, batch, batch_idx, dataloader_idx):
            self.log("score", 1.0 if dataloader_idx else math.inf)

        def val_dataloader(self):
            return [super().val_dataloader()] * 2

    guard = NaNGuard()
    fit(device, TwoLoaders(), [guard])
    assert named(guard) == [("non-finite-metric", "score/dataloader_idx_0", "undefined")]


class BadRatio(Regressor):
    def training_step(self, batch, batch_idx):
        bad = batch_idx == 1 and self.global_rank == self.trainer.world_size - 1
        self.log("ratio", math.nan if bad else 1.0)
        self.log("on_the_host", torch.tensor(1.0))
        return super().training_step(batch, batch_idx)


def test_a_bad_value_between_logging_steps_is_seen(device):
    guard = NaNGuard()
    fit(device, BadRatio(), [guard])
    assert named(guard) == [("non-finite-metric", "ratio", "undefined")]
    assert guard.findings[0].evidence["step"] == 1


def _stops(device):
    guard = NaNGuard(on_metric="stop")
    return fit(device, BadRatio(), [guard], ranks=2).global_step, guard.findings[0].evidence["rank"]


def test_one_ranks_metric_stops_every_rank(on_ranks):
    assert on_ranks(_stops) == [(4, 1), (4, 1)]


def test_what_the_module_logs_at_the_end_of_an_epoch_is_seen_and_not_frozen_early(device):
    class Late(Regressor):
        def __init__(self):
            super().__init__()
            self.mean = MeanMetric()

        def training_step(self, batch, batch_idx):
            self.mean.update(1.0)
            self.log("mean", self.mean, on_step=False, on_epoch=True)
            return self.loss(batch)

        def on_train_epoch_end(self):
            self.mean.update(18.0)
            self.log("late", -math.inf)

    guard = NaNGuard()
    logger = fit(device, Late(), [guard]).logger
    assert named(guard) == [("non-finite-metric", "late", "undefined")]
    assert logger.values("mean") == [2.0]
