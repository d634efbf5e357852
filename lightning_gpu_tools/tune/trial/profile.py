"""Profiles a few batches with torch's profiler, for their costliest modules and operators, and for a trace."""

import re
from collections import Counter
from typing import Any

from torch import nn
from torch.jit import ScriptModule
from torch.profiler import profile, record_function

from lightning_gpu_tools.tune import messages
from lightning_gpu_tools.tune.trial import request

_LOADER = "enumerate(DataLoader)"
_MODULE = "module: "
_BACKWARD = "autograd::engine::evaluate_function"


class StepProfiler:
    """Records from now until `stop`."""

    def __init__(self, model: nn.Module, *, names_modules: bool) -> None:
        self._open: list[Any] = []
        for name, module in model.named_modules() if names_modules else ():
            if name and not isinstance(module, ScriptModule):  # which takes no hooks
                self._mark(module, f"{_MODULE}{re.sub(r'(?<![^.])[0-9]+(?=[.])', '*', name)} ({type(module).__name__})")
        self._profiler = profile()
        self._profiler.start()

    def stop(self) -> tuple[list[tuple[str, float]], list[tuple[str, float]]]:
        """Return the shares of modules and of operators: of the device's time, or without that of the CPU's."""
        self._profiler.stop()
        self._profiler.export_chrome_trace(str(request.folder() / messages.TRACE))
        events: Any = self._profiler.events()
        operators = [each for each in events if each.device_type.name == "CPU" and _is_operator(each.name)]
        operators = [each for each in operators if not _is_within(each, _LOADER)]
        on_device = any(each.self_device_time_total for each in operators)
        forward = {each.sequence_nr: _module_of(each, {}) for each in operators if not _is_within(each, _BACKWARD)}
        by_module: Counter[str] = Counter()
        by_operator: Counter[str] = Counter()
        for each in operators:
            time_us = each.self_device_time_total if on_device else each.self_cpu_time_total
            by_operator[each.name] += time_us
            by_module[_module_of(each, forward)] += time_us
        all_us = by_operator.total() or 1
        del by_module[""]
        modules = [(name, time_us / all_us) for name, time_us in by_module.most_common()]
        return modules, [(name, time_us / all_us) for name, time_us in by_operator.most_common()]

    def _mark(self, module: nn.Module, label: str) -> None:
        def end(*_: Any) -> None:
            self._open.pop().__exit__(None, None, None)

        module.register_forward_pre_hook(lambda *_: self._open.append(record_function(label).__enter__()))
        module.register_forward_hook(end, always_call=True)


def _is_operator(name: str) -> bool:
    return ("::" in name and not name.startswith(_BACKWARD)) or name.startswith("triton_")


def _is_within(event: Any, name: str) -> bool:
    return event is not None and (event.name.startswith(name) or _is_within(event.cpu_parent, name))


def _module_of(event: Any, forward: dict[int, str]) -> str:
    """Return the innermost. A node of the backward pass has the sequence number of the operator that made it."""
    while event is not None:
        if event.name.startswith(_MODULE):
            return str(event.name.removeprefix(_MODULE))
        if event.name.startswith(_BACKWARD):
            return forward.get(event.sequence_nr, "") if event.sequence_nr >= 0 else ""
        event = event.cpu_parent
    return ""
