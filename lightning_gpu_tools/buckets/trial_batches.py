"""Batches of one bucket at any size, for the finder to try."""

import numpy as np

from lightning_gpu_tools.buckets.batch import BucketBatch
from lightning_gpu_tools.buckets.census import Integers
from lightning_gpu_tools.buckets.sampler import BucketBatchSampler


class TrialBucket:
    """One entry of a sampler's configuration.

    Attributes:
        samples: That an epoch is expected to place in it.
        largest_group: The most of those that have one aspect ratio.
    """

    def __init__(self, sampler: BucketBatchSampler, number: int) -> None:
        census, self.entry, self._number = sampler.census, sampler.entries[number], number
        self._census, self._chances = census, census.chances[:, number]
        self._expected = np.bincount(census.aspect_of_kind, self._chances * census.population)
        self.samples, self.largest_group = float(self._expected.sum()), int(self._expected.max().round(6))

    def heaviest(self, size: int) -> BucketBatch:
        """The longest samples, or the shape that rounding has given the most pixels."""
        if self._census.has_clips:
            aspects = np.flatnonzero(self._expected).tolist()
            return self._drawn(
                max(aspects, key=lambda each: np.prod(self._census.bucket(self._number, each)[2:])), size
            )
        members = self._members(0)
        longest = members[np.argsort(self._census.lengths[members], kind="stable")[::-1][:size]]
        return BucketBatch(np.resize(longest, size).tolist(), self._census.bucket(self._number, 0))

    def ordinary(self, size: int) -> BucketBatch:
        return self._drawn(int(self._expected.argmax()), size)

    def _drawn(self, aspect: int, size: int) -> BucketBatch:
        members = self._members(aspect)
        drawn = np.random.default_rng(0).choice(members, size, replace=size > len(members))
        return BucketBatch(drawn.tolist(), self._census.bucket(self._number, aspect))

    def _members(self, aspect: int) -> Integers:
        kinds = self._census.of_kind()
        chosen = np.flatnonzero((self._chances > 0) & (self._census.aspect_of_kind == aspect))
        return np.concatenate([kinds[each] for each in chosen])


def used_buckets(sampler: BucketBatchSampler) -> list[TrialBucket]:
    """Those that any sample can reach, the lightest samples first."""
    buckets = (TrialBucket(sampler, number) for number in range(len(sampler.entries)))
    return sorted((each for each in buckets if each.samples), key=lambda each: each.entry.volume)
