"""``lightning-gpu-tools estimate``: how long a job will take on a card, as a range."""

import difflib
import json
import re
import textwrap
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import Any

from lightning_gpu_tools.cli import values
from lightning_gpu_tools.cli.tables import table
from lightning_gpu_tools.diagnosis import estimate
from lightning_gpu_tools.figures import format_count, format_duration, rounded
from lightning_gpu_tools.hardware import peak_store, peak_table
from lightning_gpu_tools.hardware.peak_table import CARDS, PRECISIONS, name_key
from lightning_gpu_tools.hardware.peaks import Peak
from lightning_gpu_tools.notices import counted
from lightning_gpu_tools.sizes import format_bytes

SUMMARY = "estimate the time and cost of training a transformer"
DESCRIPTION = (
    "Estimates how long it takes to train all the weights of a transformer, as a range, and lists what that assumes. "
    'For example: lightning-gpu-tools estimate --params 26.9M --tokens 2.74B --gpu "RTX 4090" --gpus 2'
)


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--params", type=values.count, required=True, metavar="N", help="the model's parameters, such as 26.9M")
    add("--tokens", type=values.count, required=True, metavar="N", help="over all epochs, with padding, such as 2.74B")
    add("--gpu", action="append", nargs="+", default=[], metavar="NAME", help="a card; repeat the flag for a table")
    add("--gpus", type=values.whole_number, default=1, metavar="N", help="how many of them (default: 1)")
    add("--mfu", type=values.share, metavar="SHARE", help="throughput/mfu of a short run, such as 0.35 or 35%%")
    add(
        "--price-per-hour",
        type=values.price,
        action="append",
        default=[],
        metavar="PRICE",
        help="for one GPU; give it once, or once for each --gpu",
    )
    add("--precision", type=values.precision, help=f"{', '.join(PRECISIONS)} (default: the fastest)")
    add("--peak-tflops", type=values.tflops, metavar="TFLOPS", help="the dense peak of a card that is not known")


def run(options: Namespace) -> None:
    names = [name for words in options.gpu for name in _names(words)]
    if options.peak_tflops is not None and len(names) > 1:
        raise ArgumentTypeError("--peak-tflops describes one card, and there are several --gpu.")
    if options.peak_tflops is None and not names:
        raise ArgumentTypeError(f"Name a card with --gpu, or give --peak-tflops. {_known_cards()}")
    prices = options.price_per_hour or [None]
    if len(prices) not in (1, len(names)):
        raise ArgumentTypeError(
            f"There are {len(prices)} --price-per-hour for {len(names)} --gpu. Give one, or one for each."
        )
    flops = estimate.training_flops(options.params, options.tokens)
    mfu = estimate.job_mfu(options.params, options.gpus, options.mfu)
    rows = []
    for index, typed in enumerate(names or ["This GPU"]):
        price = prices[index % len(prices)]
        for name, peak in _peaks(typed, options):
            seconds = estimate.training_sec(flops, peak.tflops, options.gpus, mfu)
            costs = [None if price is None else price * options.gpus * each / 3600 for each in seconds]
            rows.append(
                {"gpu": name, "precision": peak.precision, "peak_tflops": peak.tflops, "peak_source": peak.source}
                | {"low_sec": seconds.low, "high_sec": seconds.high}
                | {"price_per_hour": price, "low_cost": costs[0], "high_cost": costs[1]}
            )
    result = {"params": options.params, "tokens": options.tokens, "gpus": options.gpus, "flops": flops}
    result |= {"low_mfu": mfu.low, "high_mfu": mfu.high, "estimates": rows, "assumptions": _assumptions(options, rows)}
    print(json.dumps(result, indent=2) if options.json else _as_text(result))


def _names(words: list[str]) -> list[str]:
    """The words after one ``--gpu``: a name without its quotes, or several names."""
    if all(map(peak_table.cards_meant_by, words)):
        return words
    return [name.strip() for name in " ".join(words).split(",") if name.strip()]


def _peaks(typed: str, options: Namespace) -> list[tuple[str, Peak]]:
    if options.peak_tflops is not None:
        return [(typed, Peak(options.peak_tflops, options.precision or "given", "--peak-tflops"))]
    known: list[tuple[str, dict[str, float], str]] = [
        (card.name, {each: rated for each in PRECISIONS if (rated := card.tflops(each))}, card.source)
        for card in peak_table.cards_meant_by(typed)
    ] or [
        (name, measured, peak_store.SOURCE)
        for name, measured in peak_store.load().items()
        if measured and name_key(name) == name_key(typed)
    ]
    if not known and (several := re.fullmatch(r"(\d\d?) ?[x\u00d7*] ?(.+)", typed, re.IGNORECASE)):
        raise ArgumentTypeError(f"--gpu {typed!r} holds a count. Write --gpu {several[2]!r} --gpus {several[1]}.")
    if not known:
        by_key = {name_key(card.name): card.name for card in CARDS}
        near = [by_key[key] for key in difflib.get_close_matches(name_key(typed), by_key, n=1, cutoff=0.8)]
        raise ArgumentTypeError(
            f"--gpu {typed!r} is not a known card{f' (the nearest name is {near[0]})' if near else ''}. "
            f"Give its --peak-tflops, or run lightning-gpu-tools bench on it first. {_known_cards()}"
        )
    peaks = []
    for name, tflops, source in known:
        fastest_first = sorted(PRECISIONS, key=lambda each: (-tflops.get(each, 0), each))  # bf16 in a tie
        wanted = [options.precision] if options.precision else fastest_first
        if (precision := next((each for each in wanted if each in tflops), None)) is None:
            raise ArgumentTypeError(f"{name} has no {options.precision} peak. Use one of {', '.join(tflops)}.")
        peaks.append((name, Peak(tflops[precision], precision, source)))
    return peaks


def _known_cards() -> str:
    measured = f" Measured here: {', '.join(names)}." if (names := peak_store.load()) else ""
    return f"The table has: {', '.join(card.name for card in CARDS)}.{measured}"


def _assumptions(options: Namespace, rows: list[dict[str, Any]]) -> list[str]:
    if options.mfu is None:
        low, high = estimate.assumed_mfu(options.params)
        speed = [
            f"A model of this size reaches {low:.0%} to {high:.0%} of the peak (its MFU), which is why 6ND over the "
            "datasheet rate is far too short. To narrow this, run ThroughputMeter for a minute and pass --mfu."
        ]
        if options.gpus > 1:
            low, high = estimate.SCALING
            speed.append(f"Exchanging gradients leaves {low:.0%} to {high:.0%} of the speed of each GPU.")
    else:
        margin = f"give or take {estimate.GIVEN_MFU_MARGIN:.0%} of the time"
        speed = [f"The whole job runs at {rounded(options.mfu * 100)}% MFU, {margin}."]
    state = format_bytes(options.params * estimate.STATE_BYTES_PER_PARAMETER)
    return [
        "Training takes 6 FLOPs for each parameter and token (6ND). Attention over long sequences adds to that.",
        "The tokens are those that the model really processes: all epochs, after truncation, and with padding.",
        *speed,
        "Validation, checkpoints and waits for data are not included.",
        f"The job fits in memory. Weights, gradients and Adam's state alone take {state}.",
        *dict.fromkeys(f"Peak of {row['gpu']}: {row['peak_source']}." for row in rows),
    ]


def _as_text(result: dict[str, Any]) -> str:
    priced = result["estimates"][0]["price_per_hour"] is not None
    rows = [["GPU", "peak TFLOP/s", "training time", *["cost"] * priced]]
    for row in result["estimates"]:
        precision = f" {row['precision']}" if row["precision"] in PRECISIONS else ""
        times = f"{format_duration(row['low_sec'])} to {format_duration(row['high_sec'])}"
        costs = [f"{row['low_cost']:,.2f} to {row['high_cost']:,.2f}"] if priced else []
        rows.append([row["gpu"], f"{row['peak_tflops']:.4g}{precision}", times, *costs])
    job = f"{format_count(result['params'])} parameters, {format_count(result['tokens'])} tokens"
    notes = [textwrap.fill(each, 100, initial_indent="- ", subsequent_indent="  ") for each in result["assumptions"]]
    title = f"{job}, {counted(result['gpus'], 'GPU')}: {result['flops']:.3g} FLOPs"
    return "\n".join([title, "", table(rows), "", "This assumes:", *notes])
