"""Counts the FLOPs of a real step as it runs, without changing its arithmetic.

torch's ``FlopCounterMode`` won't do: it decomposes operators, which changes gradients in their last bit.
"""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _get_current_dispatch_mode,
    _get_current_dispatch_mode_stack,
    _pop_mode,
)
from torch.utils._pytree import tree_leaves

from lightning_gpu_tools.devices import tf32
from lightning_gpu_tools.runtime import cuda_graphs
from lightning_gpu_tools.runtime.autograd_graph import nodes_of
from lightning_gpu_tools.runtime.compilation import compiled_graphs
from lightning_gpu_tools.runtime.error_boundary import is_from_signal
from lightning_gpu_tools.throughput.flops.formulas import flops_of
from lightning_gpu_tools.throughput.flops.plain_arithmetic import PlainArithmetic, has_other_backward

_C: Any = torch._C

_PRECISION_NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16", torch.float64: "fp64"}
# torch's own operators for plain arithmetic, copies and collectives.
_KNOWN_NAMESPACES = {"aten", "prim", "prims", "profiler", "inductor", "fsdp", "symm_mem", "_dtensor", "streams"}
# What a kernel that torch doesn't see has to do for its result.
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "zeros", "zeros_like", "new_zeros", "lift_fresh"}
# These are built of other operators, and are seen whole only where they can't be taken apart.
_COMPOSITES = {"matmul", "matmul_backward", "einsum", "scaled_dot_product_attention"}
# All that torch calls around the replay of a CUDA graph.
_AROUND_REPLAYS = {"_foreach_copy_", "copy_", "detach"}
# The autograd nodes of a compiled graph, and of make_graphed_callables.
_GRAPH_NODES = ("CompiledFunctionBackward", "GraphedBackward")


def is_profiled() -> bool:
    """Return whether a profiler records. It would record each counted operator twice."""
    return bool(_C._autograd._profiler_enabled())


def can_count() -> bool:
    """Return false where compiled code might meet the mode, and so fall back to eager for good, as before 2.13."""
    if torch.__version__ >= "2.13":
        return True
    backends = torch._dynamo.eval_frame.cached_backends.values()  # of each torch.compile, before its first call
    return not compiled_graphs() and not any(backends)


class FlopCount(TorchDispatchMode):
    """Counts what runs while it is entered, which may be several times."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Let compiled code run as it is. It calls torch for its matrix products, so they are still seen."""
        return True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.paused = False  # what runs now is not the model's, such as an optimizer's products
        self.compiled = False  # some of the work ran as a compiled graph
        self.by_precision: Counter[str] = Counter()  # model FLOPs, without those of activation recomputation
        self.recomputed_flops = 0
        self._unknown_operators: set[str] = set()
        self._allocating_functions: set[str] = set()
        self._computing_functions: set[str] = set()
        self._result_with_other_backward: Tensor | None = None
        self._saw_replay = False
        self._arithmetic = PlainArithmetic()
        self._nodes_without_products: set[Any] = set()

    @property
    def flops(self) -> float:
        return float(sum(self.by_precision.values()))

    @property
    def opaque_kernels(self) -> list[str]:
        """The operators without a formula, and the autograd functions that ran without any product of torch's."""
        return sorted(self._unknown_operators | (self._allocating_functions - self._computing_functions))

    @property
    def is_partial(self) -> bool:
        """Whether a CUDA graph was replayed, or a compiled graph ran its layers without any product of torch's."""
        return self._saw_replay or bool(self._nodes_without_products)

    def before_backward(self, loss: Tensor, model: nn.Module) -> None:
        """Note the graphs whose backward pass has to hold a product, since it trains a layer that is one."""
        graphs = [node for node in nodes_of(loss) if type(node).__name__ in _GRAPH_NODES]
        if not graphs:
            return
        weight_ids = _weight_ids_of_products(model)
        for node in graphs:
            if any(id(getattr(each, "variable", None)) in weight_ids for each, _ in node.next_functions):
                self._nodes_without_products.add(node)

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        kinds = {each.__name__ for each in types}
        if "DTensor" in kinds:  # it comes back as the operators on this rank's shards
            return NotImplemented
        self._leave_mode_in_other_backward()
        if not kinds and torch.is_inference_mode_enabled() and _can_take_apart(func, args):
            # Elsewhere autograd has done this already. It is the very kernel that torch would run next.
            with torch.overrides.enable_reentrant_dispatch(), self:
                return func._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        result = func(*args, **kwargs) if kinds else self._arithmetic.run(func, args, kwargs)
        if not self.paused and "FakeTensor" not in kinds:
            try:
                self._note(func, args, kwargs, result)
            except Exception as error:  # no formula is worth the user's step
                if is_from_signal(error):
                    raise
                self._unknown_operators.add(str(func))
        return result

    def __exit__(self, *exception: Any) -> None:
        self._leave_mode_in_other_backward()
        super().__exit__(*exception)  # type: ignore[no-untyped-call]

    def is_under_later_mode(self) -> bool:
        return self in _get_current_dispatch_mode_stack()[:-1]

    def _note(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        node = _C._current_autograd_node()
        function = type(node).__name__ if isinstance(node, torch.autograd.function.BackwardCFunction) else None
        self.compiled |= function == "CompiledFunctionBackward"
        flops = flops_of(func, args, kwargs, result)
        if flops is None:
            self._saw_replay |= func.overloadpacket.__name__ in _AROUND_REPLAYS and cuda_graphs.is_replaying()
            is_foreign = func.namespace not in _KNOWN_NAMESPACES and "c10d" not in func.namespace
            if is_foreign or func.overloadpacket.__name__ in _COMPOSITES:
                self._unknown_operators.add(str(func.overloadpacket))
            elif has_other_backward(func):
                self._result_with_other_backward = result if isinstance(result, Tensor) else result[0]
            elif function and func.overloadpacket.__name__ in _ALLOCATIONS and _is_third_party(node):
                self._allocating_functions.add(function.removesuffix("Backward"))
            return
        if function:
            self._nodes_without_products.discard(node)
            self._computing_functions.add(function.removesuffix("Backward"))
        # Backward records a graph only to recompute a forward pass, or for a second derivative, which keeps the first.
        if node is not None and torch.is_grad_enabled() and not _C._autograd._get_current_graph_task_keep_graph():
            self.recomputed_flops += round(flops)
        else:
            tensor = next(each for each in args if isinstance(each, Tensor))
            is_convolution = "conv" in func.__name__ or "rnn" in func.__name__  # cuDNN has one switch for both
            precision = precision_of(tensor.dtype, on_cpu=tensor.is_cpu, convolution=is_convolution)
            self.by_precision[precision] += round(flops)

    def _leave_mode_in_other_backward(self) -> None:
        # A result gets its grad_fn only after the dispatch that made it.
        result = self._result_with_other_backward
        self._result_with_other_backward = None
        if result is not None and result.grad_fn is not None:
            result.grad_fn.register_prehook(self._leave_mode)
            result.grad_fn.register_hook(self._leave_mode_in_second_derivative)

    def _leave_mode_in_second_derivative(self, gradients: Sequence[Tensor | None], _: Any) -> None:
        """Do the same for the operators that ran outside the mode, which may have other formulas too."""
        for node in (node for each in gradients if each is not None for node in nodes_of(each)):
            if type(node).__name__.startswith(("ProdBackward", "CumprodBackward")):
                node.register_prehook(self._leave_mode)

    def _leave_mode(self, _: Any) -> None:
        if _get_current_dispatch_mode() is self and not self._arithmetic.needs_mode_in(_C._current_autograd_node()):
            _pop_mode()  # for this node alone: autograd restores the thread's state after each


if not hasattr(TorchDispatchMode, "supports_higher_order_operators"):  # older releases want a rule for each, or raise
    for _operator in torch._ops._higher_order_ops.values():
        _operator.py_impl(FlopCount)(lambda _, *args, _operator=_operator, **kwargs: _operator(*args, **kwargs))


def _can_take_apart(func: Any, args: Sequence[Any]) -> bool:
    if not isinstance(func, torch._ops.OpOverload) or func.namespace != "aten" or func.is_view:
        return False
    name = func.name()
    tensors = [each for each in tree_leaves(args) if isinstance(each, Tensor)]
    if not tensors or any(each.layout != torch.strided or each.is_nested for each in tensors):
        return False
    has_kernel = partial(_C._dispatch_has_kernel_for_dispatch_key, name)
    own_kernels = (_C._dispatch_key_for_device(tensors[0].device.type), "CompositeExplicitAutograd")
    return (
        _C._dispatch_has_kernel(name)
        and has_kernel("CompositeImplicitAutograd")
        and not any(map(has_kernel, own_kernels))
    )


def _weight_ids_of_products(model: nn.Module) -> set[int]:
    # A tied weight may serve only as an embedding, and a compiler needs no product for a single row.
    layers = [each for each in model.modules() if isinstance(each, nn.Linear | _ConvNd | nn.Embedding)]
    embeddings = {id(weight) for each in layers if isinstance(each, nn.Embedding) for weight in each.parameters()}
    weights = (weight for each in layers for weight in each.parameters(recurse=False))
    return {id(each) for each in weights if each.ndim > 1 and min(each.shape[:2]) > 1} - embeddings


def _is_third_party(node: Any) -> bool:
    return not node._forward_cls.__module__.startswith("torch.")


def precision_of(dtype: torch.dtype, *, on_cpu: bool, convolution: bool) -> str:
    """Return the precision of a product, as the table of peaks names it."""
    if dtype == torch.float32 and not on_cpu and tf32.is_allowed(convolution=convolution):
        return "tf32"
    return _PRECISION_NAMES.get(dtype, "bf16")  # 8-bit work is by custom compared with the 16-bit peak
