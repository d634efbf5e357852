"""The table of finding codes, by which the doctor ranks findings. ``docs/reference.md`` is checked against it."""

from collections.abc import Callable, Iterable, Mapping
from enum import IntEnum
from typing import Any, NamedTuple

from lightning_gpu_tools.core.finding import Finding, Fix, Severity, TrainerFix
from lightning_gpu_tools.core.run_record import Run

# The functions of a row may use any evidence as it comes. Where that is missing or ``None``, the answer is unknown.
Gain = Callable[[Finding, Run], float | None]
Link = Callable[[Finding, Finding], bool]  # of a cause and its effect

# For ``rank-stalled``, which the checker and the exchange between ranks can both find.
EVEN_OUT_BATCHES: Fix = TrainerFix(
    "change-data",
    "Give every rank the same number of batches, or end the epoch for all with limit_train_batches.",
    otherwise="Give every rank the same number of batches.",
)

# Where the advice is a guess.
MEASURE_WITH_TUNE = Fix("inspect", "`lightning-gpu-tools tune SCRIPT` measures what each change would bring.")

_MAX_LOST_SHARE = 0.99
_SUBJECTS = ("node", "gpu", "resource", "action")


class Cost(IntEnum):
    """What a finding costs a run. The verdict lists the lowest first."""

    ENDED = 0
    INVALID_RESULT = 1
    RISK = 2  # of ending the run
    UNSTABLE = 3  # an update may have harmed the model
    LOST_UPDATES = 4
    INVALID_METRIC = 5
    WASTE = 6  # of time or memory
    INFO = 7


class Code(NamedTuple):
    """One kind of finding. By default it is a warning of wasted time or memory.

    Attributes:
        evidence: The keys that its evidence always has. A value that is not known is ``None``.
        severity: The usual one. A rule may choose another, as where a guard ends the run.
        cost: Where its severity is ``"warning"``. An error ranks as `Cost.ENDED`, and information as `Cost.INFO`.
        per: It is reported again for each value of these keys, as it is for each of `_SUBJECTS`.
        gain: Returns the largest speedup that a fix can bring. If the message gives a gain, this is the same figure.
        gain_is_in_training: That speedup leaves validation and checkpoints as they are.
        explains: The codes that the verdict lists under this one, each with its condition. Of two findings that say
            the same, the one that says more is the cause.
        cost_in_run: Replaces ``cost`` where that depends on the evidence, or on what a guard did.
        is_marked: The charts mark it whatever it costs: at its evidence's ``began_at_sec``, or when it was found.
        is_revised: A later finding of the same condition takes its place, and is not announced.
    """

    evidence: tuple[str, ...]
    severity: Severity = "warning"
    cost: Cost = Cost.WASTE
    per: tuple[str, ...] = ()
    gain: Gain | None = None
    gain_is_in_training: bool = False
    explains: Mapping[str, Link] = {}
    cost_in_run: Callable[[Finding, Run], Cost] | None = None
    is_marked: bool = False
    is_revised: bool = False


def _stated_speedup(finding: Finding, run: Run) -> float | None:
    return float(finding.evidence["speedup"])


def _speedup_without(lost_share: float) -> float:
    return 1 / (1 - min(lost_share, _MAX_LOST_SHARE))


def _speedup_with_a_busy_gpu(finding: Finding, run: Run) -> float | None:
    if not finding.evidence["busy_fraction"]:  # NVML reads 0% for a small model, which gives no figure
        return None
    return _speedup_without(1 - finding.evidence["busy_fraction"])


def _speedup_at_full_clock(finding: Finding, run: Run) -> float | None:
    if finding.severity == "info":  # no card holds its highest clock under full load
        return None
    clock_share = finding.evidence["sm_clock_mhz"] / finding.evidence["max_sm_clock_mhz"]
    return _speedup_without(finding.evidence["fraction"] * (1 - clock_share))


def _speedup_with_idle_gpus(finding: Finding, run: Run) -> float | None:
    if run.on_cpu or finding.evidence["gpu"] is None:
        return None
    idle_gpus = sum(each.finding.code == finding.code for each in run.findings)
    return 1 + idle_gpus / run.world_size


def _speedup_with_unused_gpus(finding: Finding, run: Run) -> float | None:
    if any(each.finding.code == "input-bound" for each in run.findings):  # they would wait for data too
        return None
    return _speedup_with_idle_gpus(finding, run)


def _speedup_with_a_gpu_each(finding: Finding, run: Run) -> float | None:
    if finding.evidence["cause"] != "same-device":
        return None
    return len(finding.evidence["ranks"])


def _speedup_with_free_cores(finding: Finding, run: Run) -> float | None:
    if finding.evidence["cause"] == "own-threads":  # fewer threads have the same work to do
        return None
    return _speedup_without(finding.evidence["waiting_fraction"])


def _cost_of_survived_shortage(finding: Finding, run: Run) -> Cost:
    return Cost.LOST_UPDATES if finding.evidence.get("action") == "skip" else Cost.WASTE


def _cost_of_non_finite_update(finding: Finding, run: Run) -> Cost:
    cause = finding.evidence.get("cause")
    left_model_finite = finding.evidence.get("gradients_were_finite") or run.counts.get("nan_guard/skipped_steps")
    if left_model_finite and cause != "diverged":
        return Cost.LOST_UPDATES
    return Cost.INVALID_RESULT


def _cost_of_non_finite_metric(finding: Finding, run: Run) -> Cost:
    return Cost.INVALID_RESULT if finding.evidence.get("cause") == "diverged" else Cost.INVALID_METRIC


def _always(cause: Finding, effect: Finding) -> bool:
    return True


def _if_it_slows_steps(setting: Finding, effect: Finding) -> bool:
    return bool(setting.evidence["slows_steps"])


def _if_effect_is_from(name: str) -> Link:
    return lambda cause, effect: effect.evidence["cause"] == name


def _if_of_the_same_resource(cause: Finding, effect: Finding) -> bool:
    return bool(cause.evidence["resource"] == effect.evidence["resource"])


def _if_it_tells_of_growth(end: Finding, growth: Finding) -> bool:
    return bool(end.evidence["growing_resource"] == growth.evidence["resource"])


def _if_that_rank_is_late_from(name: str) -> Link:
    return lambda late, wait: late.evidence["cause"] == name and late.evidence["rank"] == wait.evidence["rank"]


def _if_hooks_take_most_idle_time(hooks: Finding, idle: Finding) -> bool:
    return bool(idle.evidence["other_fraction"] > (1 - idle.evidence["busy_fraction"]) / 2)


def _if_waits_take_most_idle_time(sync: Finding, idle: Finding) -> bool:
    return bool(sync.evidence["waiting_fraction"] > sync.evidence["idle_fraction"] / 2)


def _non_finite_update(evidence: tuple[str, ...], severity: Severity = "warning") -> Code:
    return Code(
        evidence,
        severity,
        per=("gradients_were_finite",),
        explains={
            "non-finite-metric": lambda cause, effect: effect.evidence["cause"] != "undefined",
            "loss-spike": lambda cause, effect: cause.evidence["cause"] == "diverged",
        },
        cost_in_run=_cost_of_non_finite_update,
    )


CODES = {
    # ThroughputMeter
    "input-bound": Code(
        ("rank", "data_wait_fraction", "speedup", "num_workers", "advised_num_workers", "limited_by", "location"),
        gain=_stated_speedup,
        gain_is_in_training=True,
        is_revised=True,
        explains={"compute-bound": _always, "step-pauses": lambda cause, effect: effect.evidence["part"] != "work"},
    ),
    "transfer-bound": Code(
        ("rank", "transfer_fraction", "speedup", "pin_memory", "batch_bytes"),
        gain=_stated_speedup,
        gain_is_in_training=True,
        explains={"compute-bound": _always},
    ),
    "compute-bound": Code(("samples_per_sec", "mfu"), "info"),
    "step-blocked": Code(("asleep_fraction", "step_time_ms"), "info"),
    "cpu-starved": Code(
        ("waiting_fraction", "cause", "rank"),
        gain=_speedup_with_free_cores,
        explains={
            **dict.fromkeys(("compute-bound", "launch-bound", "hooks-heavy", "straggler"), _always),
            "slowing-down": _if_effect_is_from("cpu-contention"),
        },
    ),
    "debug-mode": Code(
        ("setting", "slows_steps"),
        per=("setting",),
        explains=dict.fromkeys(("compute-bound", "launch-bound", "hooks-heavy"), _if_it_slows_steps),
    ),
    "launch-bound": Code(
        ("busy_fraction", "step_time_ms"),
        gain=_speedup_with_a_busy_gpu,
        gain_is_in_training=True,
        explains={"compute-bound": _always},
    ),
    "validation-heavy": Code(
        ("validation_fraction", "validation_sec", "every_batches", "speedup"), gain=_stated_speedup
    ),
    "checkpoint-heavy": Code(("checkpoint_fraction", "checkpoint_sec", "speedup"), gain=_stated_speedup),
    "hooks-heavy": Code(
        ("hooks_fraction", "speedup", "location"),
        gain=_stated_speedup,
        explains={"launch-bound": _if_hooks_take_most_idle_time},
        is_revised=True,
    ),
    "device-sync": Code(
        ("count", "location", "waiting_fraction", "idle_fraction", "speedup"),
        gain=_stated_speedup,
        gain_is_in_training=True,
        explains={"compute-bound": _always, "launch-bound": _if_waits_take_most_idle_time},
    ),
    "recompiling": Code(
        ("function", "count", "location", "guard", "compile_sec", "hit_limit"),
        explains={"compute-bound": _always},
        is_revised=True,
    ),
    "slowing-down": Code(
        ("first_step_ms", "recent_step_ms", "part", "since_step", "cause", "rank", "location"),
        gain=lambda finding, run: finding.evidence["recent_step_ms"] / finding.evidence["first_step_ms"],
        gain_is_in_training=True,
        explains={"compute-bound": _always, "launch-bound": _always},
        is_marked=True,
        is_revised=True,
    ),
    "step-pauses": Code(("pauses", "total_sec", "part"), "info"),
    "time-limit": Code(("limit_sec", "needed_sec", "last_step", "checkpoint_step"), cost=Cost.RISK, is_marked=True),
    # GPUUtilizationMonitor
    "gpu-throttled": Code(
        ("gpu", "node", "cause", "fraction"),
        gain=_speedup_at_full_clock,
        explains={"compute-bound": _always, "straggler": _if_effect_is_from("throttling")},
    ),
    "gpu-shared-with-others": Code(
        ("gpu", "node", "others_memory_mib", "pids"),
        gain=lambda finding, run: _speedup_without(finding.evidence["others_utilization_pct"] / 100),
    ),
    "host-memory-pressure": Code(("gpu", "node", "resource", "free_mib", "limit_mib"), cost=Cost.RISK),
    "memory-growing": Code(
        ("resource", "bytes_per_step", "steps_left", "seconds_left", "holder", "cause", "rank", "node"),
        cost=Cost.RISK,
        explains={"host-memory-pressure": _if_of_the_same_resource},
        is_marked=True,
    ),
    "gpu-unreadable": Code(("gpu", "node")),
    # NaNGuard
    "non-finite-loss": _non_finite_update(("step", "batch_idx", "rank")),
    "non-finite-gradient": _non_finite_update(("step", "batch_idx", "rank")),
    "non-finite-buffer": _non_finite_update(("step",)),
    "non-finite-weight": _non_finite_update(("step", "tensor"), "error"),
    "non-finite-metric": Code(
        ("metric", "cause", "reason", "step", "rank"), per=("metric", "cause"), cost_in_run=_cost_of_non_finite_metric
    ),
    "updates-dropped": Code(("dropped", "updates", "loss_scale"), cost=Cost.LOST_UPDATES),
    "synced-metrics-mixed": Code(("metrics", "ranks"), cost=Cost.INVALID_RESULT),
    "loss-spike": Code(
        ("step", "value", "typical", "quantity", "batch_idx", "rank", "recovered"),
        per=("recovered",),
        cost_in_run=lambda finding, run: Cost.LOST_UPDATES if finding.evidence.get("was_skipped") else Cost.UNSTABLE,
        is_marked=True,
    ),
    # MemoryAwareBatchSizeFinder
    "throughput-plateau": Code(
        ("batch_size", "samples_per_sec", "largest_batch_size", "largest_samples_per_sec", "waits_for_data"), "info"
    ),
    # OOMGuard
    "out-of-memory": Code(
        ("cause",),
        "error",
        cost_in_run=_cost_of_survived_shortage,
        explains={
            "gpu-shared-with-others": lambda cause, effect: cause.evidence["cause"] == "other-processes",
            "memory-growing": _if_it_tells_of_growth,
        },
    ),
    "worker-killed": Code(
        ("pid", "end", "resource"),
        "error",
        explains={"host-memory-pressure": _if_of_the_same_resource, "memory-growing": _if_it_tells_of_growth},
    ),
    # explain_oom
    "no-memory-error": Code((), "info"),
    # GPUDoctor, and the explain command
    "ended-early": Code(("cause", "error", "rank", "step"), "error"),
    "process-killed": Code(("cause", "signal", "rank"), "error"),
    "collective-timeout": Code(("backend", "operation", "timeout_sec", "rank"), "error"),
    "device-assert": Code(("cause", "rank"), "error"),
    "hardware-error": Code(("cause", "xid", "rank"), "error"),
    # claim_gpus
    "no-free-gpu": Code(("cause", "count", "gpus"), "error"),
    # GPUParticipationChecker
    "gpu-unused": Code(("gpu",), gain=_speedup_with_unused_gpus),
    "gpu-memory-only": Code(("gpu", "node", "held_mib"), gain=_speedup_with_idle_gpus),
    "gpus-take-turns": Code(
        ("gpu", "node", "gpus", "rank", "total_utilization_pct"),
        gain=lambda finding, run: 100 * len(finding.evidence["gpus"]) / finding.evidence["total_utilization_pct"],
        explains={"launch-bound": _always},
    ),
    "gpu-shared-by-ranks": Code(
        ("gpu", "node", "ranks", "cause"), gain=_speedup_with_a_gpu_each, explains={"gpu-unused": _always}
    ),
    "stray-context": Code(("gpu", "node", "rank", "ranks")),
    "straggler": Code(
        ("rank", "ranks", "cause", "late_ms", "batch_ms", "lost_fraction"),
        per=("rank",),
        gain=lambda finding, run: _speedup_without(finding.evidence["lost_fraction"]),
        gain_is_in_training=True,
        explains={
            "compute-bound": _always,
            "launch-bound": _always,
            "hooks-heavy": _always,
            "input-bound": _if_that_rank_is_late_from("loader"),
            "transfer-bound": _if_that_rank_is_late_from("transfer"),
        },
    ),
    "replicas-diverged": Code(("rank", "ranks", "step", "parameter"), cost=Cost.INVALID_RESULT),
    "duplicate-data": Code(
        ("rank", "ranks", "batches"), cost=Cost.INVALID_RESULT, gain=lambda finding, run: len(finding.evidence["ranks"])
    ),
    "world-size-mismatch": Code(
        ("rank", "world_size", "expected_world_size", "devices", "num_nodes"),
        gain=lambda finding, run: finding.evidence["expected_world_size"] / finding.evidence["world_size"],
        explains={"gpu-unused": _always},
    ),
    "rank-stalled": Code(
        ("rank", "cause", "stalled_sec", "stack"),
        cost=Cost.RISK,
        per=("rank",),
        explains={"launch-bound": _always, "step-pauses": _always},
        is_marked=True,
    ),
}
_UNKNOWN_CODE = Code(())


def row_of(finding: Finding) -> Code:
    """Return its row of the table. The record of a later release may hold a code that has none."""
    return CODES.get(finding.code, _UNKNOWN_CODE)


def new_finding(
    code: str,
    message: str,
    fixes: Iterable[Fix] = (),
    evidence: Mapping[str, Any] | None = None,
    *,
    severity: Severity | None = None,
) -> Finding:
    """Make a finding as the table declares it."""
    declared = CODES[code]
    whole_evidence = {**dict.fromkeys(declared.evidence), **(evidence or {})}
    return Finding(code, severity or declared.severity, message, evidence=whole_evidence, fixes=list(fixes))


def condition(finding: Finding) -> tuple[Any, ...]:
    """Return what two findings have in common if they report the same thing."""
    names = _SUBJECTS + row_of(finding).per
    return finding.code, finding.severity, *map(finding.evidence.get, names)
