"""Many epochs of batch gradient descent on a squared error, at the cost of a few dozen passes.

With Hessian 2𝓗 and residual gradient 2(g − 𝓗K₀), N epochs of step η lead from K₀ to
K₀ + 𝓗⁻¹(I − (I − 2η𝓗)ᴺ)(g − 𝓗K₀). Lanczos evaluates that function of 𝓗 from products with 𝓗 alone.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastabs._utils import progress
from fastabs._utils.arrays import pad_to_length
from fastabs._utils.errors import DivergenceError
from fastabs._utils.validation import Floats

MAX_HESSIAN_PRODUCTS = 1500


@dataclass(frozen=True)
class Stage:
    """`epochs` of descent at `step`. An `adaptive` stage lowers a step that would diverge."""

    name: str
    step: float
    epochs: int
    adaptive: bool = False

    def to_arguments(self, prefix: str) -> dict[str, Any]:
        """Return the keyword arguments of `LGA` that specify this stage."""
        return {f"{prefix}step": "auto" if self.adaptive else self.step, f"{prefix}epochs": self.epochs}


def run_descent(
    hessian: Callable[[Floats], Floats], residual: Floats, stage: Stage, tolerance: float = 1e-4
) -> tuple[Floats, float]:
    """Return the change in the parameters over `stage`, and the step size used."""
    length = np.linalg.norm(residual)
    if length == 0 or stage.epochs == 0:
        return np.zeros_like(residual), stage.step
    basis = np.empty((16, residual.size))
    basis[0] = residual.ravel() / length
    diagonal: list[float] = []
    off_diagonal: list[float] = []
    weights, converged_count = np.zeros(0), 0
    with progress.track_task("Fitting by descent", unit="passes") as advance:
        for size in range(1, MAX_HESSIAN_PRODUCTS):
            vector = hessian(basis[size - 1].reshape(residual.shape)).ravel()
            diagonal.append(vector @ basis[size - 1])
            for _ in range(2):  # Two passes restore orthogonality to machine precision.
                vector = vector - (basis[:size] @ vector) @ basis[:size]
            residual_norm = float(np.linalg.norm(vector))
            values, vectors = np.linalg.eigh(np.diag(diagonal) + np.diag(off_diagonal, -1))
            is_invariant = residual_norm <= 1e-12 * values[-1] or size == residual.size
            advance(1)
            if not is_invariant and residual_norm * abs(vectors[-1, -1]) > 1e-3 * values[-1]:
                converged_count = 0  # The largest eigenvalue, which bounds the step size, has not converged.
            else:
                step = _get_stable_step(stage, values[-1])
                previous = weights
                weights = vectors @ (_compute_spectral_filter(values, step, stage.epochs) * vectors[0])
                change = np.linalg.norm(weights - pad_to_length(previous, size))
                converged_count = converged_count + 1 if change <= tolerance * np.linalg.norm(weights) else 0
                if is_invariant or converged_count == 3:
                    return (length * weights @ basis[:size]).reshape(residual.shape), step
            if size == len(basis):
                basis = np.concatenate([basis, np.empty_like(basis)])
            basis[size] = vector / residual_norm
            off_diagonal.append(residual_norm)
    raise DivergenceError(f"{stage.epochs:,} epochs could not be evaluated in {MAX_HESSIAN_PRODUCTS:,} passes")


def _compute_spectral_filter(values: Floats, step: float, epochs: int) -> Floats:
    """(1 − (1 − 2ηλ)ᴺ) / λ, which tends to 2ηN as λ tends to 0."""
    rate = 2 * step * values
    is_small = rate * epochs < 1e-6
    return 2 * step * np.where(is_small, epochs, (1 - (1 - rate) ** epochs) / np.where(is_small, 1, rate))


def _get_stable_step(stage: Stage, max_eigenvalue: float) -> float:
    if stage.step * max_eigenvalue < 1:
        return stage.step
    unit = 10.0 ** (math.floor(math.log10(0.95 / max_eigenvalue)) - 1)
    stable = float(f"{math.floor(0.95 / max_eigenvalue / unit) * unit:.2g}")
    if stage.adaptive:
        return stable
    raise DivergenceError(
        f"descent at {stage.name}={stage.step:g} diverges on these contexts: the largest curvature is "
        f"{max_eigenvalue:.4g}, and its product with the step must stay below 1. "
        f"{stage.name}={stable:g} would work"
    )
