"""Checks of constructor arguments. Each error names the argument, its value and what is allowed."""

import math
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any, TypeVar

_Choice = TypeVar("_Choice", bound=str)


def refusal(name: str, value: object, allowed: str) -> ValueError:
    return ValueError(f"{name}={value!r} is not allowed. Use {allowed}.")


def one_of(name: str, value: object, choices: Sequence[_Choice]) -> _Choice:
    for choice in choices:
        if isinstance(value, str) and value.strip().lower() == choice:
            return choice
    raise refusal(name, value, "one of " + ", ".join(map(repr, choices)))


def whole_number(name: str, value: object, *, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise refusal(name, value, f"a whole number of at least {minimum}")
    return int(value)


def positive_number(name: str, value: object, allowed: str, *, below: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < below:
        raise refusal(name, value, allowed)
    return float(value)


def seconds(name: str, value: object) -> float:
    return positive_number(name, value, "a number of seconds above 0")


def function_of_batch(name: str, value: Callable[[Any], Any] | None) -> Callable[[Any], Any] | None:
    if value is not None and not callable(value):
        raise refusal(name, value, "a function that takes a batch and returns a count, or None")
    return value
