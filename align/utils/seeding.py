"""Every random choice is a function of the seed and the step, so checkpoints hold no RNG state."""

from enum import IntEnum
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray


class RandomStream(IntEnum):
    PROMPT_ORDER = 0
    CALIBRATION = 1
    ROLLOUT = 2
    HELD_OUT = 3
    PREFERENCES = 4
    DISTILLATION = 5


def make_generator(seed: int, stream: RandomStream, step: int = 0) -> np.random.Generator:
    return np.random.default_rng([seed, stream, step])


def make_noise_seeds(seed: int, stream: RandomStream, count: int, step: int = 0) -> NDArray:
    """Return one seed for each prompt's sampling noise."""
    return make_generator(seed, stream, step).integers(2**63, size=count)


def get_prompt_indices(seed: int, prompt_count: int, start: int, count: int) -> list[int]:
    """Return `count` items from `start` of the infinite sequence of shuffled epochs."""
    locations = (divmod(index, prompt_count) for index in range(start, start + count))
    return [int(_shuffle_epoch(seed, prompt_count, epoch)[offset]) for epoch, offset in locations]


@lru_cache(maxsize=1)
def _shuffle_epoch(seed: int, prompt_count: int, epoch: int) -> NDArray:
    return make_generator(seed, RandomStream.PROMPT_ORDER, epoch).permutation(prompt_count)
