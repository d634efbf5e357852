"""Every private name that the package reaches for in Lightning, torch or another library is still where it is expected.

Many are read with a default, or wrapped only if they exist, so a move would otherwise go unseen.
"""

import ast
import multiprocessing
import pkgutil
import re
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch import Callback, callbacks
from lightning.pytorch.loops.optimization.automatic import Closure
from lightning.pytorch.strategies import DDPStrategy, launchers
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities import CombinedLoader
from lightning_utilities.core.imports import RequirementCache
from torch.optim.lr_scheduler import LinearLR, SequentialLR
from torch.utils.data import BatchSampler, DataLoader
from torchmetrics import MeanMetric

from lightning_gpu_tools.integrations.lightning import stages
from tests.backends import CPU
from tests.support import ValidatedRegressor, fit

PACKAGE = Path(__file__).parents[2] / "lightning_gpu_tools"

# By their owner, as `owners` names it.
LIGHTNINGS = {
    "trainer": "_accelerator_connector _active_loop _checkpoint_connector _data_connector _evaluation_loop _fit_impl "
    "_logger_connector _predict_impl _results _run_stage _signal_connector _test_impl _validate_impl "
    "_val_check_time_interval",
    "accelerator_connector": "_num_nodes_flag",
    "data_connector": "_prepare_dataloader",
    "logger_connector": "_callback_metrics _first_loop_iter",
    "signal_connector": "_sigterm_notifier_fn",
    "fit_loop": "_combined_loader _data_fetcher _data_source _should_accumulate _skip_backward "
    "_last_train_dl_reload_epoch",
    "epoch_loop": "_batches_that_stepped _broadcast_sigterm_tensor _build_kwargs _get_monitor_value _is_training_done "
    "_num_ready_batches_reached _results",
    "val_loop": "_build_kwargs _build_step_args_from_hook_kwargs _combined_loader _data_fetcher _data_source _results "
    "_on_evaluation_model_eval _on_evaluation_model_train",
    "predict_loop": "_build_kwargs _build_step_args_from_hook_kwargs _combined_loader _data_source "
    "_on_predict_model_eval",
    "optimization": "_make_closure _training_step",
    "closure": "_backward_fn _result _zero_grad_fn",
    "combined_loader": "_iterator _mode",
    "loaders_in_turn": "_iterator_idx",
    "results": "_forked_name",
    "result": "_computed _defaults _forward_cache",
    "module": "_compiler_ctx _current_fx_name _hparams_initial _on_before_batch_transfer _param_requires_grad_state",
    "precision": "_after_closure",
    "ddp": "_ddp_comm_state",
    "timer": "_interval",
    "tuner": "_early_exit",
    "averaging": "_average_model _device",
    "pruning": "_parameters_to_prune _use_global_unstructured",
    "early_stopping": "_run_early_stopping_check",
    "checkpoint": "_every_n_train_steps _monitor_candidates _save_checkpoint _should_save_on_train_epoch_end "
    "_train_time_interval",
    "call": "_call_lightning_module_hook _call_strategy_hook _call_teardown_hook",
    "launchers": "_MultiProcessingLauncher _SubprocessScriptLauncher _XLALauncher",
    "loader_functions": "_is_dataloader_shuffled _replace_dunder_methods",
    "batch_sampler": "__pl_saved_args __pl_saved_arg_names __pl_saved_default_kwargs __pl_saved_kwargs",
}
LATER_THAN_2_5_0 = {"_val_check_time_interval", "_broadcast_sigterm_tensor"}
# By the path of their owner, or as `instance` names it.
OTHERS = {
    "sys": "_current_frames _getframe",
    "os": "_exit",
    "ctypes": "_SimpleCData",
    "threading": "_DummyThread",
    "tqdm:tqdm": "_instances",
    "torch": "_C _amp_foreach_non_finite_check_and_unscale_ _dynamo _foreach_copy_ _foreach_norm _inductor _ops",
    "torch._C": "_ForceDispatchKeyGuard _are_functorch_transforms_active _autograd _current_autograd_node "
    "_current_graph_task_id _dispatch_has_kernel _dispatch_has_kernel_for_dispatch_key _dispatch_key_for_device "
    "_dispatch_tls_local_exclude_set _dispatch_tls_local_include_set _get_cpp_backtrace "
    "_get_privateuse1_backend_name _get_tracing_state _distributed_c10d",
    "torch._C:_distributed_c10d": "_dump_fr_trace",
    "torch._C:_autograd": "_get_current_graph_task_keep_graph _get_sequence_nr _profiler_enabled",
    "torch._ops": "_higher_order_ops",
    "torch:Tensor": "_backward_hooks _nnz _post_accumulate_grad_hooks _values _version",
    "torch:ops.aten": "_addmm_activation _convolution _ctc_loss _cudnn_rnn _cudnn_rnn_backward "
    "_efficient_attention_backward "
    "_efficient_attention_forward _flash_attention_backward _flash_attention_forward _grouped_mm _int_mm _linalg_det "
    "_linalg_eigh _linalg_svd _native_multi_head_attention _scaled_grouped_mm _scaled_mm _sparse_addmm "
    "_transformer_encoder_layer_fwd _trilinear",
    "torch:ops.aten.mm.default": "_op_dk _schema",
    "torch.autograd:Variable": "_execution_engine",
    "torch.distributed.distributed_c10d": "_get_default_group _get_default_store _rank_not_in_group _world",
    "torch.distributed:ProcessGroup": "_get_sequence_number_for_group",
    "torch.distributed:Reducer": "_reset_state",
    "torch.nn.modules.batchnorm": "_BatchNorm",
    "torch.nn.modules.conv": "_ConvNd",
    "torch.nn.modules.module": "_global_forward_pre_hooks",
    "torch.nn.parallel:DistributedDataParallel": "_pre_forward",
    "torch.serialization": "_open_zipfile_writer",
    "torch.cpu": "_is_avx512_bf16_supported",
    "torch.utils.data": "_utils",
    "torch.utils.data:DataLoader": "_get_iterator",
    "torch.utils.data.dataloader": "_BaseDataLoaderIter",
    "torch.utils.data._utils.fetch": "_IterableDatasetFetcher _MapDatasetFetcher",
    "process": "_config",
    "lightning.fabric.wrappers": "_FabricModule",
    "fabric": "_strategy",
    "torch.utils": "_python_dispatch _pytree",
    "torch.utils._python_dispatch": "_get_current_dispatch_mode _get_current_dispatch_mode_stack _pop_mode",
    "module": "_buffers _compiled_call_impl _forward_hooks _forward_hooks_with_kwargs _modules "
    "_non_persistent_buffers_set _parameters",
    "fused optimizer": "_optimizer_step_pre_hooks _step_supports_amp_scaling",
    "scaler": "_found_inf_per_device _maybe_opt_step _per_optimizer_states _scale",
    "node": "_raw_saved_other _sequence_nr",
    "node of a function": "_forward_cls",
    "iterator with workers": "_dataset _shutdown _next_data _num_yielded "
    "_sampler_iter _send_idx _shutdown_workers _try_get_data _workers",
    "sequence of schedules": "_milestones _schedulers",
    "metric": "_enable_grad _is_synced _should_unsync _to_sync _update_count",
}
LATER_THAN_TORCH_2_6 = {"_grouped_mm", "_scaled_grouped_mm", "_dump_fr_trace"}
# Only compared with the names in a stack, or with an operator's namespace; or only in Python 3.10, or with NCCL.
ONLY_COMPARED = {"_normal_accessor", "_bench", "_wrapped_bw_compiler", "_all_", "_reduce_", "_dtensor"}
ONLY_COMPARED |= {"_run_finalizers", "_STATUS_", "_dump_nccl_trace"}
# The package's own, used from another file or as the end of a key, and those of named tuples.
NOT_FOREIGN = {"_stand_in", "_fraction", "_bytes", "_mib", "_ms", "_sec", "_per_sec", "_step", "_sampler", "_MEMORY"}
NOT_FOREIGN |= {"_profiler", "_skipping", "_batch", "_dl", "_csv", "_OF_MEMORY", "_DEVICE_MEMORY"}
NOT_FOREIGN |= {"_gpu_tools_site", "_make", "_asdict", "_replace", "_fields"}
STARTS_OF_LISTED_NAMES = {"_on_evaluation_model", "_on_predict_model", "_raw_saved_"}


@pytest.fixture(scope="module")
def owners(tmp_path_factory):
    found = {}

    class Looking(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            loop = trainer.fit_loop.epoch_loop
            found.update(
                trainer=trainer, module=module, fit_loop=trainer.fit_loop, epoch_loop=loop, results=loop._results
            )
            found.update(val_loop=loop.val_loop, predict_loop=trainer.predict_loop, precision=trainer.precision_plugin)
            found.update(optimization=loop.automatic_optimization, combined_loader=trainer.fit_loop._combined_loader)
            found.update(
                {name: getattr(trainer, f"_{name}", None) for name in LIGHTNINGS if name.endswith("_connector")}
            )
            found["result"] = next(iter(loop._results.values()))

    model = ValidatedRegressor()
    model.save_hyperparameters({"rate": 1})
    fit(CPU(), model, [Looking()], default_root_dir=tmp_path_factory.mktemp("private"))
    with stages._replace_dunder_methods(BatchSampler):
        found["batch_sampler"] = BatchSampler(range(4), 2, False)
    found.update(
        closure=Closure(list), ddp=DDPStrategy(), timer=callbacks.Timer(), checkpoint=callbacks.ModelCheckpoint()
    )
    return found | {
        "early_stopping": callbacks.EarlyStopping("a"),
        "averaging": callbacks.StochasticWeightAveraging(0.1),
        "pruning": callbacks.ModelPruning("l1_unstructured"),
        "loaders_in_turn": iter(CombinedLoader([[1]], "sequential"))._iterator,
        "tuner": callbacks.LearningRateFinder(),
        "call": call,
        "launchers": launchers,
        "loader_functions": stages,
    }


@pytest.mark.parametrize(
    ("owner", "name"), [(owner, name) for owner, names in LIGHTNINGS.items() for name in names.split()]
)
def test_it_is_still_there(owners, owner, name):
    if name in LATER_THAN_2_5_0 and lightning.__version__.startswith("2.5."):
        pytest.skip("this release may not have it yet")
    assert name in dir(owners[owner])


class Doubling(torch.autograd.Function):
    forward = staticmethod(lambda _, x: 2 * x)


def instance(name):
    weight = torch.ones(1, requires_grad=True)
    makers = {
        "module": torch.nn.Identity,
        "fused optimizer": lambda: torch.optim.Adam([weight], fused=True),
        "scaler": lambda: torch.amp.GradScaler("cpu"),
        "node": lambda: (2 * weight).grad_fn,
        "node of a function": lambda: Doubling.apply(weight).grad_fn,
        "iterator with workers": lambda: iter(DataLoader(range(1), num_workers=1)),
        "metric": MeanMetric,
        "fabric": lambda: lightning.Fabric(accelerator="cpu"),
        "process": multiprocessing.current_process,
        "sequence of schedules": lambda: SequentialLR(each := torch.optim.SGD([weight]), [LinearLR(each)], []),
    }
    return makers[name]() if name in makers else pkgutil.resolve_name(name)


@pytest.mark.parametrize("owner", OTHERS)
def test_those_of_other_libraries_are_still_there(owner):
    found, names = instance(owner), set(OTHERS[owner].split())
    if RequirementCache("torch<2.8"):
        names -= LATER_THAN_TORCH_2_6
    if owner == "tqdm:tqdm":
        found(disable=True)  # its first bar makes the set
    assert [name for name in names if not hasattr(found, name)] == []


def foreign_private_names(path):
    """Without the pieces of f-strings. The names that those make are listed whole, or belong to one backend."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    pieces = {id(each) for node in nodes if isinstance(node, ast.JoinedStr) for each in node.values}
    used, own = set(), set()
    for node in nodes:
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
            own.add(node.attr)
        elif isinstance(node, ast.Attribute):
            used.add(node.attr)
        elif isinstance(node, ast.Constant) and re.fullmatch(r"[\w.]+", str(node.value)) and id(node) not in pieces:
            used.update(str(node.value).split("."))
        elif isinstance(node, ast.ImportFrom):
            used.update(node.module.split("."), (each.name for each in node.names))
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            own.add(node.name)
        elif isinstance(node, ast.Assign) and ast.unparse(node.value).startswith("TypeVar("):
            own.add(node.targets[0].id)
    return {each for each in used - own if re.fullmatch(r"_[A-Za-z]\w*", each)}


def test_the_lists_cover_the_whole_package():
    known = {*" ".join([*LIGHTNINGS.values(), *OTHERS.values()]).split(), *ONLY_COMPARED, *NOT_FOREIGN}
    known |= STARTS_OF_LISTED_NAMES
    unknown = {str(path.relative_to(PACKAGE)): foreign_private_names(path) - known for path in PACKAGE.rglob("*.py")}
    assert {path: names for path, names in unknown.items() if names} == {}
