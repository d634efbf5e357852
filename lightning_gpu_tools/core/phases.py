"""Where a fit's time goes."""

from enum import IntEnum

# The first steps compile, tune kernels, allocate optimizer state and rebuild DDP's buckets.
WARM_UP_STEPS = 3


class Phase(IntEnum):
    """A list of seconds is indexed by these."""

    WORK = 0  # on a batch; in a step that is split, what is none of the next three
    FORWARD = 1
    BACKWARD = 2
    OPTIMIZER = 3
    DATA = 4
    FIRST_BATCH = 5  # the wait for an epoch's first batch, with the start of loader workers
    VALIDATION = 6
    # Checkpoints, by what they follow, since that says how many are to come.
    BATCH_CHECKPOINT = 7
    VALIDATION_CHECKPOINT = 8
    EPOCH_CHECKPOINT = 9
    EPOCH_START = 10
    EPOCH_END = 11
    SETUP = 12
    TRANSFER = 13  # the copy of a training batch to the device


PARTS = (Phase.FORWARD, Phase.BACKWARD, Phase.OPTIMIZER)
WORKING = (Phase.WORK, *PARTS)
WAITING = (Phase.DATA, Phase.FIRST_BATCH)
TRAINING = (*WORKING, *WAITING, Phase.TRANSFER)
BETWEEN_EPOCHS = (Phase.EPOCH_START, Phase.EPOCH_END)
CHECKPOINTS = (Phase.BATCH_CHECKPOINT, Phase.VALIDATION_CHECKPOINT, Phase.EPOCH_CHECKPOINT)
# For the parts of a step or a fit whose key is not their title.
PART_TITLES = {
    "data_wait": "waiting for data",
    "transfer": "copying to the GPU",
    "passes": "forward and backward",
    "warm_up": "warm-up",
    "other": "hooks and logging",
    "out_of_memory": "out of memory",
}
STAGE_TITLES = {"validate": "validation", "validation": "validation", "test": "test", "predict": "prediction"}
_CHECKPOINT_AFTER = {Phase.VALIDATION: Phase.VALIDATION_CHECKPOINT, Phase.EPOCH_END: Phase.EPOCH_CHECKPOINT}


def following(current: Phase, signalled: Phase) -> Phase:
    """Return the phase that a signal begins. A loop gives the same ones in training, validation and between epochs."""
    if signalled is Phase.WORK:  # any other batch is a validation's
        return signalled if current in (*WAITING, Phase.TRANSFER) else current
    if signalled is Phase.EPOCH_START:  # each later batch begins in the same way
        return signalled if current is Phase.FIRST_BATCH else current
    if signalled is Phase.TRANSFER:
        return signalled if current in WAITING else current
    if signalled is Phase.DATA and current in (Phase.EPOCH_START, Phase.FIRST_BATCH):
        return Phase.FIRST_BATCH
    if signalled is Phase.BATCH_CHECKPOINT and current not in WORKING:
        return _CHECKPOINT_AFTER.get(current, current)
    return signalled


def total_sec(seconds: list[float], phases: tuple[Phase, ...]) -> float:
    return sum(map(seconds.__getitem__, phases))


class Part(IntEnum):
    """The parts of a rank's own time, in the order in which they follow an exchange of gradients."""

    OPTIMIZER = 0
    HOOKS = 1
    LOADER = 2
    TRANSFER = 3
    FORWARD = 4
    BACKWARD = 5
