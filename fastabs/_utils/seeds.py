"""Seeds: an integer, a generator, or None for a fresh one."""

import numpy as np

from fastabs._utils.validation import check_integer

Seed = int | np.random.Generator | None


def make_generator(seed: Seed) -> np.random.Generator:
    if seed is None or isinstance(seed, np.random.Generator):
        return np.random.default_rng(seed)
    return np.random.default_rng(check_integer("seed", seed))


def draw_run_seeds(seed: Seed, count: int) -> list[int]:
    """Draw one seed per run in advance, so that results do not depend on scheduling."""
    return make_generator(seed).integers(2**63, size=count).tolist()
