"""What to change after memory has run out: by the cause, the platform, and what the job was doing."""

import re
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from lightning_gpu_tools.core.finding import Fix, TrainerFix
from lightning_gpu_tools.core.holder import Holder
from lightning_gpu_tools.devices.oom_messages import Shortage
from lightning_gpu_tools.oom_guard.rules.memory_growth import Leak

Moment = Literal["loading", "evaluation"]  # otherwise it is taken for training

UNUSUAL_BATCH_FACTOR = 1.2
_MOSTLY_MODEL_SHARE = 0.8
_MIN_KEPT_SHARE = 0.2  # of this process's tensors, to be worth freeing
_LOADING = re.compile(r"torch\.load\(|torch[/\\]serialization\.py|load_state_dict|load_from_checkpoint|load_checkpoint")
_EVALUATION = re.compile(r"(?:validation|test|predict|prediction)_step|(?:evaluation|prediction)_loop")
_TOOLS = {"cuda": "nvidia-smi", "hip": "amd-smi or rocm-smi", "xpu": "xpu-smi"}
_VISIBLE_DEVICES = {"cuda": "CUDA_VISIBLE_DEVICES", "hip": "HIP_VISIBLE_DEVICES", "xpu": "ZE_AFFINITY_MASK"}


class RunFacts(NamedTuple):
    """What only a running job can tell."""

    place: str = ""  # such as "in training batch 3 of epoch 0"
    model_bytes: Mapping[str, int] = {}  # of each "weight", "gradient" and "optimizer_state"
    leak: Leak | None = None
    samples: int | None = None
    batch_bytes: int | None = None
    usual_batch_bytes: int | None = None
    is_full_precision: bool = True
    could_split: bool = False  # OOMGuard("split") would have run this batch in parts
    holders: Sequence[Holder] = ()  # the largest
    kept_bytes: int = 0  # of all holders that are kept

    @property
    def batch_factor(self) -> float | None:
        """The size of the batch over the usual size."""
        if self.batch_bytes and self.usual_batch_bytes:
            return self.batch_bytes / self.usual_batch_bytes
        return None


def moment_in(traceback: str) -> Moment | None:
    if _LOADING.search(traceback):
        return "loading"
    return "evaluation" if _EVALUATION.search(traceback) else None


_FREE_RAM = [
    Fix("free-memory", "End them, or ask for more RAM."),
    Fix("reduce-workers", "A lower num_workers in the loader frees some too."),
]
_ASK_SLURM = [
    Fix("change-launch", "Ask for more with --mem or --mem-per-cpu. sacct -o MaxRSS shows what the job had used."),
    Fix("reduce-workers", "Or use fewer loader workers (num_workers): each rank has its own, and each holds batches."),
    Fix("none", "This is the host's RAM, and not the GPU's memory."),
]
_LOAD_TO_CPU = [
    Fix(
        "change-code",
        'It was loading a checkpoint. Pass map_location="cpu" to torch.load or load_from_checkpoint: otherwise every '
        "rank puts a second copy of its tensors on the GPU that they were saved from.",
        {"map_location": "cpu"},
    ),
    Fix("free-memory", "Delete the loaded dict after load_state_dict."),
]
_LOAD_LAZILY = [
    Fix("change-code", "It was loading a checkpoint. With torch.load(mmap=True), RAM needs no whole copy of it."),
    Fix("change-launch", "Or ask for more RAM."),
]
_FIND_BAD_INDEX = Fix(
    "inspect",
    "Run it once with CUDA_LAUNCH_BLOCKING=1, or on the CPU. Check token ids against the embedding's size, and labels "
    "against the number of classes.",
)
_STOP_LEAK = [
    Fix("none", "A smaller batch would only delay this."),
    Fix(
        "change-code",
        "Look for a list, a running sum or a metric that keeps each batch's tensors, and keep .item() or "
        ".detach().cpu() of them instead.",
    ),
]
_CHECK_SHAPES = Fix(
    "inspect", "Check the shapes in the traceback's last line for a broadcast by mistake, or an n-by-n matrix."
)
_SHRINK_MODEL = [
    Fix("none", "A smaller batch would hardly help."),
    Fix(
        "change-code",
        "These would: an optimizer with less state (8-bit Adam, Adafactor), training fewer weights (frozen layers, "
        "LoRA), or sharding over several GPUs (FSDP).",
    ),
]
_SPLIT = Fix("set-argument", 'OOMGuard(action="split") runs such a batch in parts.', {"action": "split"})


def fixes(cause: str, shortage: Shortage, facts: RunFacts, moment: Moment | None, *, is_from_text: bool) -> list[Fix]:
    is_host = shortage.memory == "host"
    if shortage.platform == "slurm":
        return _ASK_SLURM
    if moment == "loading":
        others = _free_card(shortage)[1:2] if cause == "other-processes" else []
        return _LOAD_LAZILY if is_host else [*_LOAD_TO_CPU, *others]
    if cause == "other-processes":
        return _FREE_RAM if is_host else _free_card(shortage)
    if cause == "fragmentation":
        return _defragment(shortage)
    if cause == "leak":
        return _STOP_LEAK
    if cause == "single-allocation":
        return [_CHECK_SHAPES, *_ways_to_need_less(shortage, facts, moment)]
    if cause == "unknown":
        return _ways_to_learn_more(shortage, moment, is_from_text)
    found = []
    if shortage.is_capped:
        setter = "ulimit" if is_host else "set_per_process_memory_fraction"
        found.append(Fix("change-launch", f"Raise the cap that {setter} has set, or need less."))
    found += _free_what_is_kept(shortage, facts) + _ways_to_need_less(shortage, facts, moment)
    if shortage.memory == "unified":
        text = "PYTORCH_MPS_HIGH_WATERMARK_RATIO raises the limit, at the risk that macOS swaps or freezes."
        found.append(Fix("change-launch", text))
    if is_from_text:
        found.append(Fix("inspect", "If it ran for many steps first, OOMGuard() can tell whether it leaks."))
    return found


def _free_card(shortage: Shortage) -> list[Fix]:
    text = "End them, or move to a free GPU."
    if shortage.platform in _TOOLS:
        tool = _TOOLS[shortage.platform]
        variable = _VISIBLE_DEVICES[shortage.platform]
        text = f"See who they are with {tool}, and end them or move to a free GPU with {variable}."
    found = [Fix("none", "A larger card is not the fix."), Fix("free-memory", text)]
    if shortage.platform == "cuda":
        found.append(Fix("change-launch", "In a sweep, give each trial a card of its own with claim_gpus."))
    return found


def _defragment(shortage: Shortage) -> list[Fix]:
    variable = {"cuda": "PYTORCH_CUDA_ALLOC_CONF", "hip": "PYTORCH_HIP_ALLOC_CONF"}.get(shortage.platform)
    pad = Fix("change-data", "If shapes vary, pad them to a few sizes.")
    if variable is None:
        return [pad]
    text = f"Set {variable}=expandable_segments:True before the process starts."
    return [Fix("change-launch", text, {variable: "expandable_segments:True"}), pad]


def _ways_to_learn_more(shortage: Shortage, moment: Moment | None, is_from_text: bool) -> list[Fix]:
    found = [_FIND_BAD_INDEX] if shortage.is_unconfirmed else []
    if is_from_text:
        found.append(Fix("inspect", "Run it again with OOMGuard() among the callbacks, which reads the figures."))
    if shortage.memory == "host":
        found.append(Fix("inspect", "Check ulimit -v and the job's limit on RAM."))
    elif shortage.memory == "unified":
        found.append(_CHECK_SHAPES)
    elif shortage.platform in _TOOLS:
        found.append(Fix("inspect", f"Check {_TOOLS[shortage.platform]} for other processes."))
    if shortage.is_unconfirmed:
        return found
    which = "evaluation batch" if moment == "evaluation" else "batch"
    return [*found, Fix("lower-batch-size", f"Try a smaller {which}.")]


def _free_what_is_kept(shortage: Shortage, facts: RunFacts) -> list[Fix]:
    kept = [each for each in facts.holders if each.is_kept]
    if not kept or kept[0].size_bytes < _MIN_KEPT_SHARE * (shortage.allocated_bytes or 0):
        return []
    text = f"Delete {kept[0].name} once it has been used"
    if shortage.memory != "host":
        text += ', or keep it on the CPU, as torch.load does with map_location="cpu"'
    return [Fix("free-memory", f"{text}.")]


def _ways_to_need_less(shortage: Shortage, facts: RunFacts, moment: Moment | None) -> list[Fix]:
    model_bytes = sum(facts.model_bytes.values())
    requested_bytes = shortage.requested_bytes or 0
    is_mostly_model = model_bytes > _MOSTLY_MODEL_SHARE * ((shortage.allocated_bytes or 0) + requested_bytes) > 0
    found = []
    if (facts.batch_factor or 0) >= UNUSUAL_BATCH_FACTOR:
        text = "The usual batch fits: truncate or drop the largest samples, or batch them by size."
        found.append(Fix("change-data", text))
    elif facts.model_bytes and not facts.batch_bytes and model_bytes < requested_bytes:
        return [Fix("inspect", "No batch was running, so look at what the traceback's last line makes.")]
    elif is_mostly_model and moment != "evaluation":
        return _SHRINK_MODEL
    else:
        if facts.samples != 1 and moment == "evaluation":
            found.append(Fix("lower-batch-size", "Give that loader a smaller batch, which leaves training as it is."))
        elif facts.samples != 1:
            found.append(
                TrainerFix(
                    "lower-batch-size",
                    "Use a smaller batch with accumulate_grad_batches.",
                    otherwise="Use a smaller batch with gradient accumulation.",
                )
            )
        if facts.is_full_precision:
            found.append(
                TrainerFix(
                    "set-argument",
                    'Try precision="bf16-mixed".',
                    {"precision": "bf16-mixed"},
                    otherwise="Try torch.autocast with bfloat16.",
                )
            )
        if moment == "evaluation":
            found.append(Fix("change-code", "Move the outputs that you keep to the CPU, or use shorter samples."))
        else:
            found.append(Fix("change-code", "Activation checkpointing or shorter samples would need less."))
    return [*found, _SPLIT] if facts.could_split else found
