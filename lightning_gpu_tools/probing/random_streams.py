"""Reads and sets every random generator that a step may draw from."""

import ctypes
import random
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_gpu_tools.hardware.accelerator import Accelerator

_MT19937_BYTES = 4 * (624 + 1)  # its key, and its position in that
_PYTHON_LAYOUT = struct.Struct("i624I")  # CPython puts the position first
_numpy_bits: Any = np.random.get_bit_generator  # type: ignore[attr-defined]


class _PythonCopy(NamedTuple):
    """The memory of Python's generator. Making 625 integers of it can wait until a step has failed."""

    memory: bytes
    spare_deviate: float | None

    def unpacked(self) -> tuple[Any, ...]:
        position, *key = _PYTHON_LAYOUT.unpack_from(self.memory)
        return random.Random.VERSION, (*key, position), self.spare_deviate


class RandomState(NamedTuple):
    python: Any
    numpy: Any
    torch: Tensor
    device: Tensor | None
    own: list[Any]  # of the generators that the model holds

    def as_plain_dict(self) -> dict[str, Any]:
        """Without NumPy's types, which ``torch.load(weights_only=True)`` refuses."""
        return {name: _plain(state) for name, state in self._asdict().items()}


class RandomStreams:
    """The global generators of Python, NumPy, torch and the device, and any ``own`` ones. No method waits.

    Asking Python or NumPy for its state takes longer than checking a small model's gradients. So `read` copies the
    memory of Python's generator, where that is laid out as expected, and asks NumPy only if its memory has changed.
    """

    def __init__(self, accelerator: Accelerator, own: Sequence[Any] = ()) -> None:
        self._device, self._own = accelerator.device, own
        self._module = accelerator.module if accelerator.has("get_rng_state", "set_rng_state") else None
        self._python: Any = random.random.__self__  # type: ignore[attr-defined]
        self._python_memory = _memory_of_python(self._python)
        self._numpy_bits = _numpy_bits()
        is_known = type(self._numpy_bits) is np.random.MT19937
        self._numpy_memory = _memory_at(self._numpy_bits.ctypes.state_address, _MT19937_BYTES) if is_known else None
        self._numpy_bytes = b""
        self._numpy_state: Any = None

    def read(self) -> RandomState:
        memory = self._python_memory
        python = _PythonCopy(memory.raw, self._python.gauss_next) if memory else random.getstate()
        # NumPy keeps a spare normal deviate elsewhere, which comes and goes without a change in that memory.
        now = self._numpy_memory.raw if self._numpy_memory and _numpy_bits() is self._numpy_bits else b""
        if not now or now != self._numpy_bytes or self._numpy_state["has_gauss"]:
            self._numpy_bytes, self._numpy_state = now, np.random.get_state(legacy=False)
        device = self._module and self._module.get_rng_state(self._device)
        own = list(map(generator_state, self._own)) if self._own else []
        return RandomState(python, self._numpy_state, torch.default_generator.get_state(), device, own)

    def write(self, state: RandomState) -> None:
        random.setstate(_plain(state.python))
        np.random.set_state(state.numpy)
        torch.set_rng_state(state.torch)
        if self._module is not None and state.device is not None:
            self._module.set_rng_state(state.device, self._device)
        for generator, own_state in zip(self._own, state.own, strict=False):
            set_generator_state(generator, own_state)


def _memory_at(address: int, size_bytes: int) -> Any:
    return (ctypes.c_char * size_bytes).from_address(address)


def _memory_of_python(generator: Any) -> Any:
    """``None`` unless it unpacks to the state that the generator tells."""
    header_bytes, all_bytes = object.__basicsize__, random.Random.__mro__[1].__basicsize__
    if all_bytes - header_bytes < _PYTHON_LAYOUT.size:
        return None
    memory = _memory_at(id(generator) + header_bytes, _PYTHON_LAYOUT.size)
    return memory if _PythonCopy(memory.raw, generator.gauss_next).unpacked() == generator.getstate() else None


def generator_state(value: Any) -> Any:
    """``None`` for what is no generator."""
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return value.getstate()
    if isinstance(value, torch.Generator):
        return value.get_state()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    return value.get_state(legacy=False) if isinstance(value, np.random.RandomState) else None


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def _plain(state: Any) -> Any:
    if isinstance(state, _PythonCopy):
        return state.unpacked()
    if isinstance(state, dict):
        return {key: _plain(value) for key, value in state.items()}
    if isinstance(state, list):
        return list(map(_plain, state))
    return state.tolist() if isinstance(state, np.ndarray | np.generic) else state
