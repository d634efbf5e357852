"""The search on made-up memory curves, against the limit that brute force finds."""

import math
import random

import pytest

from lightning_gpu_tools.diagnosis.batch_search import Measurement, Search
from lightning_gpu_tools.diagnosis.memory_budget import Gauge

MiB = 1 << 20


def searched(used_bytes, floor_bytes, ceiling_bytes, fatal_bytes=None):
    search = Search(1, None)
    while (size := search.next_size()) is not None:
        gauge = Gauge("device-memory", "memory", used_bytes(size), floor_bytes, ceiling_bytes, fatal_bytes=fatal_bytes)
        search.measurements.append(Measurement(size, [gauge]))
    return search


def curve(shape, generator):
    """Memory by batch size, its floor, and a ceiling that allows between 3 and 5,000 samples."""
    floor_bytes, sample_bytes = generator.randrange(100, 9000) * MiB, generator.uniform(2, 50) * MiB
    limit = int(math.exp(generator.uniform(math.log(3), math.log(5000))))
    fixed_bytes = generator.uniform(0, 0.9) * limit * sample_bytes
    growth_bytes = {
        "linear": lambda size: size * sample_bytes,
        "with a fixed part": lambda size: fixed_bytes + size * sample_bytes,
        "optimizer's peak first": lambda size: max(fixed_bytes, size * sample_bytes),
        "quadratic": lambda size: size**2 * sample_bytes,
    }[shape]

    def used_bytes(size):
        return floor_bytes + math.ceil(growth_bytes(size) / (2 * MiB)) * 2 * MiB  # as an allocator rounds

    return used_bytes, floor_bytes, used_bytes(limit) + MiB, limit


@pytest.mark.parametrize("shape", ["linear", "with a fixed part", "optimizer's peak first", "quadratic"])
def test_it_ends_near_the_true_limit_and_never_passes_what_is_fatal(shape):
    generator = random.Random(0)
    for _ in range(300):
        used_bytes, floor_bytes, ceiling_bytes, limit = curve(shape, generator)
        fatal_bytes = floor_bytes + int(1.5 * (ceiling_bytes - floor_bytes))
        search = searched(used_bytes, floor_bytes, ceiling_bytes, fatal_bytes)
        assert 0.95 * limit - 1 <= search.best.batch_size <= limit
        assert search.limited_by() == "device-memory"
        if shape != "quadratic":  # one trial can't show a bend
            assert max(used_bytes(each.batch_size) for each in search.measurements) <= fatal_bytes


def test_linear_memory_takes_few_trials_and_none_goes_past_the_margin():
    generator = random.Random(0)
    for _ in range(300):
        search = searched(*curve("linear", generator)[:3])
        assert len(search.measurements) <= 6
        assert all(each.gauges[0].used_bytes <= each.gauges[0].ceiling_bytes + 4 * MiB for each in search.measurements)


def test_memory_that_hardly_grows_with_the_batch_does_not_end_the_search_early():
    search = searched(lambda size: 9000 * MiB + size * MiB // 10, 100 * MiB, 9100 * MiB)
    assert search.best.batch_size > 950
