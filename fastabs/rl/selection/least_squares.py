"""Step 3 of Figure 1 for a possibly singular A, which is common after a few short trajectories."""

import numpy as np
from scipy.linalg.lapack import dpstrf, dtrtrs

from fastabs._utils.validation import Floats

_PIVOT_TOLERANCE = 1e-13  # relative to the largest diagonal entry, the constant feature's


class PivotedCholeskySolver:
    """Solves w = (A + ηI)⁻¹b by pivoted Cholesky. Linearly dependent features get zero weight.

    `system` is the upper triangle of [[A, b], [bᵀ, 0]], and is overwritten. Its zero is never a pivot, so the
    last row of the factor L comes out as L⁻¹b.
    """

    def __init__(self, system: Floats, eta: float) -> None:
        if eta:
            np.einsum("ii->i", system)[:-1] += eta
        tolerance = _PIVOT_TOLERANCE * system[0, 0]
        self._factor, self._pivots, rank, _ = dpstrf(system.T, tolerance, 1, 1)  # lower, in place
        self._eta, self._whitened = eta, self._factor[-1, :rank]

    def compute_explained_sum(self) -> float:
        """Return the explained sum of squares: R_c minus the error e = wᵀAw − 2w·b + R_c."""
        explained = self._whitened.dot(self._whitened)
        return explained + self._eta * np.sum(self.compute_weights() ** 2) if self._eta else explained

    def compute_weights(self) -> Floats:
        rank, weights = len(self._whitened), np.zeros(len(self._factor) - 1)
        weights[self._pivots[:rank] - 1], _ = dtrtrs(self._factor[:rank, :rank], self._whitened, lower=1, trans=1)
        return weights
