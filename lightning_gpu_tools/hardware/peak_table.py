"""The rated speed of known cards: dense TFLOP/s with FP32 accumulation, never the doubled figure for sparsity.

No row was read from NVIDIA's own documents. ``source`` says who quotes the figure, or how it was derived.
"""

import re
from typing import Literal, NamedTuple, get_args

from lightning_gpu_tools.figures import plain_text

Precision = Literal["fp32", "tf32", "fp16", "bf16"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)


class Card(NamedTuple):
    """``driver_names`` are whole names, as nvidia-smi prints them. A precision that the card lacks is ``None``."""

    name: str
    driver_names: tuple[str, ...]
    fp32: float
    tf32: float | None
    fp16: float
    bf16: float | None
    source: str

    def tflops(self, precision: str) -> float | None:
        return getattr(self, precision) if precision in PRECISIONS else None


def _geforce(name: str, fp32: float, tensor: float, source: str) -> Card:
    return Card(name, (f"NVIDIA GeForce {name}",), fp32, fp32, tensor, tensor, source)


_SYSRQMTS = "sysrqmts.com; no tensor cores, so fp16 takes the fp32 figure"
_AMPERE = "NVIDIA's Ampere comparison table, as quoted"
_BLACKWELL = "NVIDIA's RTX Blackwell whitepaper, table 3, as quoted"
_ML_ENGINEERING = "stas00/ml-engineering, quoting NVIDIA's datasheet"
_V100_SXM = ("Tesla V100-SXM2-16GB", "Tesla V100-SXM2-32GB")
_V100_PCIE = ("Tesla V100-PCIE-16GB", "Tesla V100-PCIE-32GB")
_A100 = ("NVIDIA A100-SXM4-40GB", "NVIDIA A100-SXM4-80GB", "NVIDIA A100-PCIE-40GB", "NVIDIA A100 80GB PCIe")

CARDS = (
    Card("P40", ("Tesla P40",), 11.8, None, 11.8, None, _SYSRQMTS),
    Card("P100 PCIe", ("Tesla P100-PCIE-16GB",), 9.5, None, 9.5, None, _SYSRQMTS),
    Card("P100 SXM", ("Tesla P100-SXM2-16GB",), 10.6, None, 10.6, None, f"{_AMPERE}; fp16 takes the fp32 figure"),
    Card("V100 SXM", _V100_SXM, 15.7, None, 125, None, _AMPERE),
    Card("V100 PCIe", _V100_PCIE, 14, None, 112, None, "Lightning's table, citing NVIDIA's datasheet"),
    Card("T4", ("Tesla T4",), 8.1, None, 65, None, "Lightning's table and sysrqmts.com"),
    Card("RTX 2080 Ti", ("GeForce RTX 2080 Ti",), 13.4, None, 53.8, None, "NVIDIA's Turing whitepaper, as quoted"),
    _geforce("RTX 3060", 12.7, 25.5, "derived, not published: 28 SMs x 512 x 1.777 GHz"),
    _geforce("RTX 3090", 35.6, 71.2, _BLACKWELL),
    _geforce("RTX 4060 Ti", 22.1, 44.1, "derived, not published: 34 SMs x 512 x 2.535 GHz"),
    _geforce("RTX 4090", 82.6, 165.2, _BLACKWELL),
    _geforce("RTX 5090", 104.8, 209.5, _BLACKWELL),
    Card("A10", ("NVIDIA A10",), 31.2, 62.5, 125, 125, "NVIDIA's datasheet, as quoted"),
    Card("A10G", ("NVIDIA A10G",), 35, 35, 70, 70, "unverified; baseten.co confirms only that it is below the A10"),
    Card("A100", _A100, 19.5, 156, 312, 312, _AMPERE),
    Card("L4", ("NVIDIA L4",), 30.3, 60, 121, 121, "Lightning's table, citing NVIDIA's Ada whitepaper"),
    Card("L40S", ("NVIDIA L40S",), 91.6, 183, 362, 362, _ML_ENGINEERING),
    Card("H100 SXM", ("NVIDIA H100 80GB HBM3",), 66.9, 494.7, 989.4, 989.4, _ML_ENGINEERING),
    Card("H100 PCIe", ("NVIDIA H100 PCIe",), 51.2, 378, 756, 756, _ML_ENGINEERING),
    Card("H100 NVL", ("NVIDIA H100 NVL",), 60, 417.5, 835, 835, "half of NVIDIA's sparse figure; fp32 unverified"),
    Card("H200", ("NVIDIA H200",), 67, 494.5, 989, 989, _ML_ENGINEERING),
    Card("H200 NVL", ("NVIDIA H200 NVL",), 60, 418, 835, 835, "half of the sparse figure in Lightning's table"),
    Card("B200", ("NVIDIA B200",), 80, 1125, 2250, 2250, f"{_ML_ENGINEERING}; fp32 unverified"),
)


def card_named(driver_name: str) -> Card | None:
    """By whole name alone: an L40 is no L4, and neither a laptop's 4090 nor a MIG slice is the whole card."""
    key = name_key(driver_name)
    return next((card for card in CARDS if key in map(name_key, card.driver_names)), None)


def cards_meant_by(typed: str) -> list[Card]:
    """For ``4090``, ``rtx4060ti`` or ``A100 80GB``, that card. For ``H100``, each kind of it."""
    if card := card_named(typed):
        return [card]
    # Within one row the peak is the same whatever the memory, and an A100's whatever the socket.
    key = name_key(re.sub(r"(?<![a-z\d])\d\d? ?gi?b?\b", "", plain_text(typed)))
    key = re.sub(r"^a100(sxm|pcie)$", "a100", re.sub(r"sxm\d$", "sxm", key).removesuffix("hbm3"))
    exact = [card for card in CARDS if key in (name_key(card.name), name_key(card.name) + "sxm")]
    return exact or [card for card in CARDS if re.sub("(sxm|pcie|nvl)$", "", name_key(card.name)) == key]


def name_key(name: str) -> str:
    """A name without case, punctuation, and the brand words that drivers and people leave out."""
    return re.sub(r"nvidia|geforce|tesla|rtx|[^a-z\d]", "", plain_text(name))
