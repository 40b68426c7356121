"""The third step of LGA: of all H = T H₀ and M = T⁻ᵀ M₀, the pair with the smallest remainders.

HᵀM does not depend on T. The remainders R_c = K_cc + HᵀH and R_a = K_aa + MᵀM depend on it only through
TᵀT, so a triangular T with a positive diagonal reaches every value of ‖R_c‖ + ‖R_a‖ (Frobenius norms).
"""

from typing import NamedTuple

import numpy as np

from fastabs._utils.validation import Floats

# The infimum may lie at a singular T. Bounds keep T well conditioned.
_LOG_DIAGONAL_BOUND = 5.0
_OFF_DIAGONAL_BOUND = 100.0


class RemainderTerms(NamedTuple):
    """The terms of a block K and a factor F that determine ‖K + FᵀXF‖."""

    squared_norm: float
    projected: Floats  # F K Fᵀ
    gram: Floats  # F Fᵀ

    @classmethod
    def from_block(cls, block: Floats, factor: Floats) -> RemainderTerms:
        """A one-dimensional `block` is a diagonal."""
        weighted = factor * block if block.ndim == 1 else factor @ block
        return cls(float(np.sum(block**2)), weighted @ factor.T, factor @ factor.T)

    def compute_norm_and_gradient(self, metric: Floats, epsilon: float) -> tuple[float, Floats]:
        half_gradient = self.projected + self.gram @ metric @ self.gram
        squared = self.squared_norm + np.sum(metric * (self.projected + half_gradient))
        norm = np.sqrt(max(squared, 0) + epsilon**2)  # `epsilon` smooths the cusp at a zero remainder.
        return norm, half_gradient / norm


def fit_balancing_transform(context: RemainderTerms, action: RemainderTerms) -> Floats:
    from scipy.optimize import minimize

    rank = len(context.gram)
    if rank == 0:
        return np.eye(0)
    upper = np.triu_indices(rank)
    on_diagonal = upper[0] == upper[1]
    scale = np.sqrt(np.linalg.norm(context.gram) * np.linalg.norm(action.gram))

    def unpack_transform(parameters: Floats) -> Floats:
        result = np.zeros((rank, rank))
        result[upper] = np.where(on_diagonal, np.exp(parameters), parameters)
        return result

    def compute_loss(parameters: Floats) -> tuple[float, Floats]:
        t = unpack_transform(parameters)
        inverse = np.linalg.inv(t)
        inverse_metric = inverse @ inverse.T
        context_norm, context_gradient = context.compute_norm_and_gradient(t.T @ t, 1e-6 * scale)
        action_norm, action_gradient = action.compute_norm_and_gradient(inverse_metric, 1e-6 * scale)
        gradient = 2 * t @ (context_gradient - inverse_metric @ action_gradient @ inverse_metric)
        jacobian = np.where(on_diagonal, t[upper], 1.0)
        return (context_norm + action_norm) / scale, gradient[upper] * jacobian / scale

    bounds = np.where(on_diagonal, _LOG_DIAGONAL_BOUND, _OFF_DIAGONAL_BOUND)
    result = minimize(
        compute_loss,
        np.zeros(len(bounds)),
        jac=True,
        method="L-BFGS-B",
        bounds=np.column_stack([-bounds, bounds]),
        options={"maxiter": 500, "ftol": 1e-13, "gtol": 1e-9},
    )
    return unpack_transform(result.x)
