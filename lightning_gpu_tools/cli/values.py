"""Reads the values of flags. Each error names the value, and says what to write."""

import math
import re
from argparse import ArgumentTypeError
from collections.abc import Callable
from functools import wraps
from typing import TypeVar

from lightning_gpu_tools import figures
from lightning_gpu_tools.hardware.peak_table import PRECISIONS

_T = TypeVar("_T")

_OTHER_NAMES = {"float32": "fp32", "32": "fp32", "float16": "fp16", "half": "fp16", "16": "fp16", "bfloat16": "bf16"}


def _naming_the_value(parse: Callable[[str], _T]) -> Callable[[str], _T]:
    @wraps(parse)
    def parse_or_refuse(typed: str) -> _T:
        try:
            return parse(typed)
        except ValueError as error:
            raise ArgumentTypeError(f"{typed!r} {error}") from None

    return parse_or_refuse


count = _naming_the_value(figures.parse_count)


@_naming_the_value
def whole_number(typed: str) -> int:
    number, unit = figures.parse_quantity(typed) or (0.0, "")
    if unit not in ("", "x") or not 1 <= number < 1e9 or number % 1:
        raise ValueError("is not a whole number of at least 1.")
    return int(number)


@_naming_the_value
def share(typed: str) -> float:
    number, unit = figures.parse_quantity(typed) or (0.0, "")
    if number == 1 and not unit:
        raise ValueError("is ambiguous. Write 1% or 100%.")
    if unit not in ("", "%") or not 1e-9 < number <= 100:
        raise ValueError("is not a share above 0 and up to 100%. Write it like 0.35 or 35%.")
    return number / 100 if unit or number > 1 else number


@_naming_the_value
def price(typed: str) -> float:
    bare = re.sub(r"[$€£¥₹]|usd|eur|gbp|cny|rmb|/ ?h(ou)?r?$", "", figures.plain_text(typed))
    number, unit = figures.parse_quantity(bare) or (math.inf, "")
    if unit or number == math.inf:
        raise ValueError("is not a price. Write it like 0.40, and put a $ sign in single quotes, or leave it out.")
    return number


@_naming_the_value
def tflops(typed: str) -> float:
    number, unit = figures.parse_quantity(figures.plain_text(typed).removesuffix("/s")) or (0.0, "")
    if unit not in ("", "t", "tflop", "tflops") or not 1e-9 < number < figures.MOST_TFLOPS:
        raise ValueError("is not a peak in TFLOP/s. Write it like 165.2.")
    return number


@_naming_the_value
def precision(typed: str) -> str:
    name = figures.plain_text(typed).removeprefix("torch.").removesuffix("-mixed").removesuffix("-true")
    if (name := _OTHER_NAMES.get(name, name)) not in PRECISIONS:
        raise ValueError(f"is not one of {', '.join(PRECISIONS)}.")
    return name


def list_of(parse: Callable[[str], _T]) -> Callable[[str], list[_T]]:
    """For a flag that takes ``a,b`` as well as ``a b``."""

    def parse_list(typed: str) -> list[_T]:
        if re.fullmatch(r"\d\d?,\d{3}", typed.strip()):
            raise ArgumentTypeError(f"{typed!r} is ambiguous. Write {typed.replace(',', '')}, or use a space.")
        return [parse(word) for word in typed.split(",") if word.strip()] or [parse(typed)]

    return parse_list
