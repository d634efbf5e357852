"""Whether the ranks train one model together: as many as were asked for, with equal weights, on different data."""

from collections import defaultdict
from collections.abc import Sequence

from lightning_gpu_tools.core.codes import new_finding
from lightning_gpu_tools.core.finding import Finding, Fix, TrainerFix
from lightning_gpu_tools.core.units import counted, named_ranks
from lightning_gpu_tools.participation.rules.reports import JobSettings, RankReport


def find_world_size_mismatch(job: JobSettings) -> Finding | None:
    asked = job.devices * job.nodes
    running = job.ranks
    if asked == running == 1 and job.launched is not None:
        running = max(job.launched, 1)
    if running == asked:
        return None
    source = f"{job.launcher} started" if job.launcher else "the job has"
    message = (
        f"The Trainer has devices={job.devices} and num_nodes={job.nodes}, which makes {counted(asked, 'rank')}, but "
        f"{source} {counted(running, 'process', 'processes')}."
    )
    if running < asked:
        skips_data = job.splits_data and not job.streams_data
        message += " The global batch is smaller than planned"
        message += f", and an epoch covers only {running} in {asked} samples." if skips_data else "."
    if running != job.ranks:
        message += " Each trains a model of its own on all the data."
        fix = Fix("set-argument", f"To train one model, make devices times num_nodes {running}.")
    elif job.launcher == "srun":
        flags = f"--nodes={job.nodes} --ntasks-per-node={job.devices}"
        fix = Fix("change-launch", f"Submit with {flags}, and start the script with srun.")
    elif job.launcher == "torchrun":
        fix = Fix("change-launch", f"Start it with --nnodes={job.nodes} --nproc-per-node={job.devices}.")
    else:
        fix = Fix("change-launch", "Start one process for each device, or change devices and num_nodes to match.")
    evidence = {"world_size": running, "expected_world_size": asked, "devices": job.devices, "num_nodes": job.nodes}
    return new_finding("world-size-mismatch", message, [fix], evidence)


def find_divergence(reports: Sequence[RankReport], job: JobSettings) -> Finding | None:
    if all(each.weights == reports[0].weights for each in reports):
        return None
    copies: defaultdict[tuple[int, str], dict[str, list[int]]] = defaultdict(dict)
    for rank, report in enumerate(reports):
        for key, fingerprint in report.weights.items():
            copies[report.weights_step, key].setdefault(fingerprint, []).append(rank)
    for (step, key), ranks_by_fingerprint in copies.items():
        if len(ranks_by_fingerprint) > 1:
            group_names = job.parameter_groups.get(key.partition("@")[0], ())
            return _divergence(step, ranks_by_fingerprint, group_names, job)
    return None


def _divergence(step: int, ranks_with: dict[str, list[int]], group_names: Sequence[str], job: JobSettings) -> Finding:
    usual = max(ranks_with, key=lambda fingerprint: len(ranks_with[fingerprint]))
    unusual = [fingerprint for fingerprint in ranks_with if fingerprint != usual]
    ranks = sorted(rank for fingerprint in unusual for rank in ranks_with[fingerprint])
    if len(ranks_with[usual]) > len(ranks):
        whose = f"{named_ranks(ranks)} differ from those of {named_ranks(ranks_with[usual])}"
    else:  # without a majority, any may be the one that is wrong
        ranks = sorted(ranks + ranks_with[usual])
        whose = f"{named_ranks(ranks)} differ"
    is_equal = [one == other for one, other in zip(unusual[0].split(), usual.split(), strict=True)]
    extent = f"{is_equal.count(False)} of {len(is_equal)}" if any(is_equal) else "all"
    message = f"At step {step:,}, the weights of {whose}, in {extent} groups of parameters"
    parameter = None
    if group_names:
        parameter = group_names[is_equal.index(False)]
        message += f", first in that of {parameter}"
    message += ". The ranks train different models, and a checkpoint keeps only one."
    evidence = {"rank": ranks[0] if len(ranks) == 1 else None, "ranks": ranks, "step": step, "parameter": parameter}
    return new_finding("replicas-diverged", message, [_fix_divergence(job)], evidence)


def _fix_divergence(job: JobSettings) -> Fix:
    if job.unfrozen:
        return TrainerFix(
            "change-code",
            f"{job.unfrozen[0]} was frozen when DDP was set up, so its gradients are never exchanged. Freeze it later, "
            "in on_train_start and with find_unused_parameters=True, or start a new fit when you unfreeze it.",
            otherwise=f"{job.unfrozen[0]} was frozen when DDP was set up. Wrap the model anew when you unfreeze it.",
        )
    if job.unsharded:
        text = f"Put {job.unsharded[0]} in a module that fully_shard gets, or its gradients are never exchanged."
        return Fix("change-code", text)
    if job.optimizes_manually:
        return TrainerFix(
            "change-code", "Call self.manual_backward(loss): loss.backward() exchanges no gradients.", otherwise=""
        )
    return TrainerFix(
        "inspect",
        "Look for what changes weights, gradients or the learning rate on each rank by itself, such as a "
        "ReduceLROnPlateau whose metric lacks sync_dist=True, or an update in place from the batch.",
        otherwise="Look for a forward pass that bypasses DDP, or for what changes weights on each rank by itself.",
    )


def find_duplicate_data(reports: Sequence[RankReport], job: JobSettings) -> Finding | None:
    compared = sorted(set(reports[0].data).intersection(*(each.data for each in reports)))
    if not compared or len({each.data[compared[0]] for each in reports}) == len(reports):  # as in nearly every job
        return None
    ranks_with: defaultdict[tuple[str, ...], list[int]] = defaultdict(list)
    for rank, report in enumerate(reports):
        ranks_with[tuple(map(report.data.__getitem__, compared))].append(rank)

    def count_copies(ranks: list[int]) -> int:
        return len({reports[rank].data_rank for rank in ranks})

    # A batch that never changes is a placeholder, as where the step makes its own data.
    groups = [ranks for batches, ranks in ranks_with.items() if count_copies(ranks) > 1 and len(set(batches)) > 1]
    if not groups:
        return None
    largest = max(groups, key=len)
    message = f"{named_ranks(largest).capitalize()} got the same data in all {len(compared)} batches that were compared"
    if len(groups) > 1:
        message += f", and so did {counted(len(groups) - 1, 'more group')} of ranks"
    copies = count_copies(largest)
    times = "twice" if copies == 2 else f"{copies:,} times"
    message += f". They do the same work {times}, and the true global batch is smaller than it seems."
    ranks = sorted(rank for group in groups for rank in group)
    evidence = {"rank": ranks[1] if len(ranks) == 2 else None, "ranks": ranks, "batches": len(compared)}
    return new_finding("duplicate-data", message, [_fix_duplicate_data(job)], evidence)


def _fix_duplicate_data(job: JobSettings) -> Fix:
    if job.streams_data:
        return TrainerFix(
            "change-data",
            "Lightning can't split an IterableDataset or a plain iterable. Have it yield only its rank's share, as in "
            "itertools.islice(samples, trainer.global_rank, None, trainer.world_size).",
            otherwise="Have the dataset yield only the share of its rank.",
        )
    if not job.splits_data:
        text = "Drop use_distributed_sampler=False, or give the loader a sampler that splits by rank."
        return TrainerFix(
            "set-argument", text, {"use_distributed_sampler": True}, otherwise="Give the loader a DistributedSampler."
        )
    text = "Check that the sampler has each rank's number, and that generated samples are seeded by rank."
    return Fix("inspect", text)
