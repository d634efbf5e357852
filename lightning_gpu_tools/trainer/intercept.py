"""Runs code around a method of one of Lightning's objects, where Lightning has no hook."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

Action = Callable[[], object]


class _Intercepted:
    def __init__(self, owner: object, name: str, before: Action | None, after: Action | None) -> None:
        self.__wrapped__, self._place = getattr(owner, name), (owner, name)
        self._before, self._after = before, after

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._before is not None:
            self._before()
        result = self.__wrapped__(*args, **kwargs)
        if self._after is not None:
            self._after()
        return result

    def __reduce__(self) -> Any:
        # A running Trainer gets pickled, with a dataset that refers to it for one. The copy has the plain method.
        return getattr, self._place


def intercept(
    cleanup: ExitStack, owner: object, name: str, *, before: Action | None = None, after: Action | None = None
) -> None:
    """Wrap ``owner.name`` on this one object, until ``cleanup`` is closed."""
    attributes = vars(owner)
    if name in attributes:
        cleanup.callback(attributes.__setitem__, name, attributes[name])
    else:
        cleanup.callback(attributes.pop, name, None)
    attributes[name] = _Intercepted(owner, name, before, after)
