"""What a search has found, for a terminal or for a script."""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from lightning_gpu_tools.core.tables import printable, table
from lightning_gpu_tools.core.units import counted, format_duration, rounded
from lightning_gpu_tools.tune.edits import Edits, edits_for
from lightning_gpu_tools.tune.messages import Profile, Script
from lightning_gpu_tools.tune.rules import checks
from lightning_gpu_tools.tune.rules.trials import Gain, Trial
from lightning_gpu_tools.tune.search import Outcome, Row, Search
from lightning_gpu_tools.tune.settings import Changes, Effect, described, effect_of

_LISTED = 3
_LISTED_IN_JSON = 20
_MIN_LISTED_SHARE = 0.05
_WIDTH = 100


def progress_line(number: int, trial: Trial) -> str:
    what = described(trial.changes)
    if trial.failure or trial.result is None:
        return printable(f"Trial {number}, {what}: {trial.failure}")
    what += ", profiled" if trial.result.profile else ""
    return f"Trial {number}, {what}: {rounded(trial.timing.samples_per_sec)} {_unit(trial.result.script)}"


def as_text(search: Search, trace: Path | None) -> str:
    outcome = search.outcome()
    changes = _recommended(search, outcome)
    sections = [
        _baseline(search, outcome),
        _table(search),
        _conclusion(search, outcome, changes),
        _edits(edits_for(changes, search.script)) if changes else "",
        _profile(search.first.profile, trace),
    ]
    text = "\n\n".join(filter(None, sections))
    return "\n".join("\t".join(map(printable, line.split("\t"))) for line in text.split("\n"))


def as_json(search: Search, trace: Path | None) -> dict[str, Any]:
    outcome = search.outcome()
    changes = _recommended(search, outcome)
    edits = edits_for(changes, search.script) if changes else Edits()
    profile = search.first.profile or Profile([], [], [])
    last_rows = {name: row for row in search.rows if row.is_kept for name in row.changes}
    gain = outcome.gain if changes else None
    return {
        "baseline_samples_per_sec": outcome.baseline_samples_per_sec,
        "best_samples_per_sec": outcome.best_samples_per_sec,
        "speedup": gain.speedup if gain else 1.0,
        "interval": gain and [gain.low, gain.high],
        "baseline_sec": outcome.baseline_sec,
        "best_sec": outcome.best_sec,
        "changes": [
            {"setting": name, "value": value, "speedup": _speedup_of(name, search.rows)}
            | {"effect": effect_of({name: value}).value, "losses": _row_as_json(last_rows[name])["losses"]}
            for name, value in changes.items()
        ],
        "diff": edits.diff,
        "config": edits.config,
        "by_hand": edits.by_hand,
        "candidates": list(map(_row_as_json, search.rows)),
        "trials": len(search.trials),
        "elapsed_sec": search.elapsed_sec,
        "device": search.script.device,
        "ranks": search.script.ranks,
        "loader_lines": [
            {"location": each.location, "source": each.source, "fraction": each.share}
            for each in profile.loader_lines[:_LISTED_IN_JSON]
        ],
        "modules": dict(profile.modules[:_LISTED_IN_JSON]),
        "operators": dict(profile.operators[:_LISTED_IN_JSON]),
        "trace": trace and str(trace),
    }


def _recommended(search: Search, outcome: Outcome) -> Changes:
    return search.kept if outcome.gain and outcome.gain.is_sure else {}


def _speedup_of(name: str, rows: Sequence[Row]) -> float:
    """A setting may have been raised more than once."""
    speedup = 1.0
    for row in rows:
        if row.is_kept and row.gain and name in row.changes:
            speedup *= row.gain.speedup
    return speedup


def _row_as_json(row: Row) -> dict[str, Any]:
    return {
        "changes": row.changes,
        "effect": effect_of(row.changes).value,
        "samples_per_sec": row.samples_per_sec,
        "speedup": row.gain and row.gain.speedup,
        "interval": row.gain and [row.gain.low, row.gain.high],
        "losses": row.losses and row.losses._asdict(),
        "kept": row.is_kept,
        "remark": row.remark,
    }


def _unit(script: Script) -> str:
    return "samples/s" if script.counts_samples else "batches/s"


def _ratio(gain: Gain) -> str:
    return f"{gain.speedup:.2f}x ({gain.low:.2f} to {gain.high:.2f})"


def _baseline(search: Search, outcome: Outcome) -> str:
    script = search.script
    device = "the CPU" if script.on_cpu else script.device
    ranks = f", as {script.ranks} ranks" if script.ranks > 1 else ""
    text = (
        f"As it is: {rounded(outcome.baseline_samples_per_sec)} {_unit(script)} on {device}{ranks}, waiting for data "
        f"{search.trials[0].timing.wait_fraction:.0%} of the time. "
        f"{counted(len(search.trials), 'trial')} took {format_duration(search.elapsed_sec)}."
    )
    if checks.reads_whole_stream_in_each_worker(search.first):
        text += " Its IterableDataset never asks get_worker_info(), so each of its workers may read the same data."
    return textwrap.fill(text, _WIDTH)


def _table(search: Search) -> str:
    rows = [["Change", _unit(search.script), "gain (95% interval)", ""]]
    for effect in Effect:
        own = [row for row in search.rows if effect_of(row.changes) is effect]
        if own:
            rows.append([f"{effect.value.capitalize()}:", "", "", ""])
        for row in own:
            rate = rounded(row.samples_per_sec) if row.samples_per_sec else ""
            rows.append([f"  {described(row.changes)}", rate, _ratio(row.gain) if row.gain else "", _remark(row)])
    return table(rows, ends_in_text=True) if search.rows else ""


def _remark(row: Row) -> str:
    effect = effect_of(row.changes)
    if not row.is_kept:
        return row.remark or "your choice: fewer updates"
    remarks = ["kept", row.remark]
    if row.losses and effect is Effect.ROUNDING:
        remarks.append(f"loss {row.losses.after:.5g}, was {row.losses.before:.5g}")
    elif effect is Effect.ROUNDING:
        remarks.append("no loss on the same batches to compare")
    elif row.has_other_batches:
        remarks.append("other random draws or another order")
    return "; ".join(filter(None, remarks))


def _conclusion(search: Search, outcome: Outcome, changes: Changes) -> str:
    unsettled = sum(row.has_timed_out or row.remark in (Row.NO_TIME, Row.UNFINISHED) for row in search.rows)
    if changes and outcome.gain:
        text = f"Together: {rounded(outcome.best_samples_per_sec)} {_unit(search.script)}, {_ratio(outcome.gain)}."
        if outcome.baseline_sec and outcome.best_sec:
            text += (
                f" The fit's training would take {format_duration(outcome.best_sec)} in place of "
                f"{format_duration(outcome.baseline_sec)}, which saves "
                f"{format_duration(max(0.0, outcome.baseline_sec - outcome.best_sec))}."
            )
        if search.later_epochs_may_differ:
            text += (
                " That holds for the first epoch: a sample loads much faster the second time. If the dataset caches "
                "samples in memory, each worker has a cache of its own, and loses it unless it is persistent."
            )
        if changes.get("persistent_workers"):
            text += " Persistent workers don't see what the script changes in its dataset between epochs."
    elif outcome.gain:
        text = f"Nothing to change: measured again, the kept changes gave {_ratio(outcome.gain)}."
    else:
        text = "Nothing to change among these." if any(not row.gain for row in search.rows) else "Nothing to change."
    if unsettled:
        text += f" A larger --budget-sec would try {counted(unsettled, 'more change')}."
    return textwrap.fill(text, _WIDTH)


def _edits(edits: Edits) -> str:
    parts = [edits.diff.rstrip("\n")]
    if edits.config:
        parts.append("In the config:\n" + yaml.safe_dump(edits.config).rstrip())
    return "\n\n".join(filter(None, [*parts, "\n".join(edits.by_hand)]))


def _profile(profile: Profile | None, trace: Path | None) -> str:
    if profile is None:
        return ""
    lists = {
        "the loader's time": [(str(each), each.share) for each in profile.loader_lines],
        "the operators' time, by module": profile.modules,
        "the operators' time": profile.operators,
    }
    lines = []
    for title, shares in lists.items():
        listed = [f"  {share:4.0%}  {name}" for name, share in shares[:_LISTED] if share >= _MIN_LISTED_SHARE]
        lines += [f"Of {title}:", *listed] if listed else []
    if trace is not None:
        lines.append(f"Trace, for ui.perfetto.dev: {trace}")
    return "\n".join(lines)
