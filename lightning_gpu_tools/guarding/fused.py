"""torch's fused optimizers leave weights and state alone where ``optimizer.found_inf``, on the device, is 1.0."""

from typing import Any


def skips_on_device(optimizer: Any) -> bool:
    """Only torch's own ``step`` is trusted: a subclass's may do more than the fused kernel."""
    return (
        getattr(optimizer, "_step_supports_amp_scaling", False)
        and type(optimizer).step.__module__.startswith("torch.optim.")
        and all(group.get("fused") for group in optimizer.param_groups)
    )


def would_make_state(optimizer: Any) -> bool:
    """A first step makes its state even if it is skipped, and SGD leaves its momentum uninitialized."""
    state = optimizer.state
    groups = (group for group in optimizer.param_groups if group.get("momentum") != 0)
    return any(each.grad is not None and not state.get(each) for group in groups for each in group["params"])
