"""Runs code around a method of one object, where its library has no hook."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Protocol

Action = Callable[[], object]


class Bracket(Protocol):
    """Encloses a call while it is ``active``. ``end`` gets what ``begin`` returned, even if the call raises."""

    active: bool
    begin: Callable[..., Any]
    end: Callable[..., Any]


class _Wrapper:
    def __init__(self, cleanup: ExitStack, owner: object, name: str) -> None:
        self.__wrapped__, self._place = getattr(owner, name), (owner, name)
        self._hides_attribute = name in vars(owner)
        vars(owner)[name] = self
        cleanup.callback(self._remove)

    def _remove(self) -> None:
        """Members wrap one method at different times, so wrappers don't always go in the reverse of their order."""
        attributes, name = vars(self._place[0]), self._place[1]
        outer = attributes.get(name)
        if outer is self and self._hides_attribute:
            attributes[name] = self.__wrapped__
        elif outer is self:
            del attributes[name]
        while isinstance(outer, _Wrapper):
            if outer.__wrapped__ is self:
                outer.__wrapped__, outer._hides_attribute = self.__wrapped__, self._hides_attribute
            outer = outer.__wrapped__

    def __reduce__(self) -> Any:
        # A running Trainer gets pickled, with a dataset that refers to it for one. The copy has the plain method.
        return getattr, self._place


class _Intercepted(_Wrapper):
    before: Action | None
    after: Action | None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.before is not None:
            self.before()
        result = self.__wrapped__(*args, **kwargs)
        if self.after is not None:
            self.after()
        return result


class _Around(_Wrapper):
    handler: Callable[..., Any]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.handler(self.__wrapped__, *args, **kwargs)


class _AskedFor(_Wrapper):
    argument: object
    action: Action

    def __call__(self, argument: object) -> Any:
        if argument == self.argument:
            self.action()
        return self.__wrapped__(argument)


class _Enclosed(_Wrapper):
    bracket: Bracket
    label: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.bracket.active:
            return self.__wrapped__(*args, **kwargs)
        token = self.bracket.begin(self.label)
        try:
            return self.__wrapped__(*args, **kwargs)
        finally:
            self.bracket.end(token)


def intercept(
    cleanup: ExitStack, owner: object, name: str, *, before: Action | None = None, after: Action | None = None
) -> None:
    """Wrap ``owner.name`` on this one object, until ``cleanup`` is closed."""
    wrapper = _Intercepted(cleanup, owner, name)
    wrapper.before, wrapper.after = before, after


def around(cleanup: ExitStack, owner: object, name: str, handler: Callable[..., Any]) -> None:
    """The same, for a ``handler`` that gets the method and its arguments, and calls it or not."""
    _Around(cleanup, owner, name).handler = handler


def when_asked_for(cleanup: ExitStack, owner: object, name: str, argument: object, action: Action) -> None:
    """The same, before a call with this one argument."""
    wrapper = _AskedFor(cleanup, owner, name)
    wrapper.argument, wrapper.action = argument, action


def enclose(cleanup: ExitStack, owner: object, name: str, bracket: Bracket, label: Any) -> None:
    """The same, for a method that calls others of the same ``bracket``."""
    wrapper = _Enclosed(cleanup, owner, name)
    wrapper.bracket, wrapper.label = bracket, label
