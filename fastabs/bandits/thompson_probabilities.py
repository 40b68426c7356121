"""The probability that each of some independent normal draws is the largest."""

import numpy as np

from fastabs._utils.validation import Floats

_Z_GRID = np.linspace(-6, 6, 97)  # In each draw's standard deviations, to resolve narrow distributions too.


def compute_thompson_probabilities(means: Floats, stds: Floats) -> Floats:
    """P(a) = ∫ Π_{b≠a} F_b dF_a, to about four decimals.

    In each cell of a fine grid, the increment of Π F is divided in proportion to those of each log F.
    """
    from scipy.special import log_ndtr

    stds = np.maximum(stds, 1e-9 * stds.max() or 1.0)
    grid = np.unique(means[:, None] + stds[:, None] * _Z_GRID)
    grid = grid[grid >= (means + stds * _Z_GRID[0]).max()]
    log_cdfs = log_ndtr((grid[:: len(grid) // 2000 + 1, None] - means) / stds)
    log_increments = np.diff(log_cdfs, axis=0, append=0.0)
    increments = np.diff(np.exp(log_cdfs.sum(axis=1)), append=1.0)
    probabilities = (increments / np.maximum(log_increments.sum(axis=1), 1e-300)) @ log_increments
    return probabilities / probabilities.sum()
