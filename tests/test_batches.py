"""Counting samples and tokens in the batches that people use."""

from collections import UserDict, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from lightning_gpu_tools.trainer.batches import count_samples, count_tokens, tensor_bytes


@dataclass
class Example:
    image: torch.Tensor
    names: list


@pytest.mark.parametrize(
    "batch",
    [
        torch.ones(5, 3),
        np.ones((5, 3)),
        (torch.ones(5, 3), torch.ones(5)),
        namedtuple("Pair", "x y")(torch.ones(5, 3), torch.ones(5)),
        {"epoch": torch.tensor(1), "inputs": {"image": torch.ones(5, 3)}, "note": "text"},
        Example(torch.ones(5, 3), list("abcde")),
        (tuple(torch.ones(3, 8, side) for side in range(5)), (0, 1, 1, 0, 1)),
        ["a", "few", "raw", "text", "samples"],
        UserDict(position_ids=torch.ones(1, 9), input_ids=torch.ones(5, 9)),
        SimpleNamespace(num_graphs=5, x=torch.ones(700, 3)),
    ],
)
def test_samples(batch):
    assert count_samples(batch) == (5, False)


def test_parts_that_disagree_are_doubted():
    assert count_samples((torch.ones(9), torch.ones(5, 3), torch.ones(5))) == (5, True)


def test_tokens():
    ids, mask = torch.ones(2, 4), torch.tensor([[1, 1, 1, 0], [2, 0, 0, 0]])
    assert count_tokens({"input_ids": ids}) == 8
    assert count_tokens(({"input_ids": ids, "attention_mask": mask}, torch.ones(2))) == 4
    assert count_tokens({"input_ids": ids, "attention_mask": torch.ones(2, 1, 4, 4)}) == 8  # not a padding mask
    assert count_tokens((ids, ids)) is None


def test_bytes():
    assert tensor_bytes({"a": torch.ones(5, 3), "b": [np.ones(2), "text"]}) == 5 * 3 * 4 + 2 * 8
