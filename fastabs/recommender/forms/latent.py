"""A reward function seen as a control problem: r = −‖h(c) − f(a)‖² + e_c(c) + e_a(a)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastabs._utils.errors import InputError
from fastabs._utils.readonly import as_readonly
from fastabs._utils.validation import Floats, as_finite_array, as_float_array

FeatureFunction = Callable[[Floats], ArrayLike]

_SEARCH_POINTS_LOG2 = 10
_SEARCH_STARTS = 4
# Curvature below this fraction of the maximum is treated as estimation noise along a redundant direction.
_CURVATURE_TOLERANCE = 0.05


def as_feature_rows(name: str, value: ArrayLike, size: int) -> Floats:
    """Validate `value` as one vector of `size` features, or as a matrix of such rows."""
    array = as_float_array(name, value)
    return as_finite_array(name, array, (size,) if array.ndim == 1 else (None, size))


def evaluate_quadratic(rows: Floats, matrix: Floats) -> Floats:
    return np.einsum("...i,...i->...", rows @ matrix, rows)


@dataclass(frozen=True, eq=False, repr=False)
class LatentGoals:
    """The goals and outcomes of a `QuadraticForm`, which `decompose` returns.

    Its matrices give h(c) = H ψ_c, f(a) = M ψ_a, e_c = ψ_cᵀ R_c ψ_c and e_a = ψ_aᵀ R_a ψ_a. `singular_values`
    are those of the form's `ca` before truncation. Methods take one vector or a matrix of rows.
    """

    H: Floats
    M: Floats
    R_c: Floats
    R_a: Floats
    singular_values: Floats
    _action_constants: Floats
    _one_hot: bool

    def __post_init__(self) -> None:
        self.__setstate__(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(
            {name: as_readonly(value) if isinstance(value, np.ndarray) else value for name, value in state.items()}
        )

    def goals(self, psi_c: ArrayLike) -> Floats:
        """h(c), from the context's features."""
        return as_feature_rows("psi_c", psi_c, len(self.R_c)) @ self.H.T

    def outcomes(self, psi_a: ArrayLike) -> Floats:
        """f(a), from the action's features."""
        return as_feature_rows("psi_a", psi_a, len(self.R_a)) @ self.M.T

    def context_term(self, psi_c: ArrayLike) -> Floats:
        """e_c(c), the part of the value that is independent of the action."""
        return evaluate_quadratic(as_feature_rows("psi_c", psi_c, len(self.R_c)), self.R_c)

    def action_term(self, psi_a: ArrayLike) -> Floats:
        """e_a(a), the part of the value that is independent of the context."""
        return evaluate_quadratic(as_feature_rows("psi_a", psi_a, len(self.R_a)), self.R_a)

    def best_action(
        self,
        psi_c: ArrayLike,
        *,
        candidates: ArrayLike | None = None,
        features: FeatureFunction | None = None,
        low: ArrayLike | None = None,
        high: ArrayLike | None = None,
    ) -> Floats:
        """The action of highest value in each context: `reach` for the context's goal."""
        return self.reach(self.goals(psi_c), candidates=candidates, features=features, low=low, high=high)

    def reach(
        self,
        goals: ArrayLike,
        *,
        candidates: ArrayLike | None = None,
        features: FeatureFunction | None = None,
        low: ArrayLike | None = None,
        high: ArrayLike | None = None,
    ) -> Floats:
        """The action that maximises e_a(a) − ‖goal − f(a)‖², for each goal.

        `features` maps rows of actions to ψ_a; the default is the identity. The result is the best row of
        `candidates` if they are given, else the best point found between `low` and `high`, else the exact
        maximum over all ψ_a.
        """
        targets = as_feature_rows("goals", goals, len(self.H))
        rows = np.atleast_2d(targets)
        is_bounded = low is not None or high is not None
        if candidates is None and not is_bounded and self._one_hot:
            candidates = np.eye(len(self.R_a))
        if candidates is not None:
            if is_bounded:
                raise InputError("candidates cannot be combined with low and high")
            actions = as_finite_array("candidates", candidates, (None, None))
            if len(actions) == 0:
                raise InputError("candidates must contain at least one action")
            best = actions[self._score_actions(rows, actions, features).argmax(axis=1)]
        elif is_bounded or features is not None:
            best = self._maximize_in_box(rows, features, low, high)
        else:
            best = self._maximize_exactly(rows)
        return best if targets.ndim == 2 else best[0]

    def _score_actions(self, goals: Floats, actions: Floats, features: FeatureFunction | None) -> Floats:
        """Return the values without their action-independent terms, with shape (goals, actions)."""
        psi = as_finite_array("psi_a", features(actions) if features else actions, (len(actions), len(self.R_a)))
        outcomes = psi @ self.M.T
        return 2 * goals @ outcomes.T + evaluate_quadratic(psi, self.R_a) - np.sum(outcomes**2, axis=1)

    def _maximize_exactly(self, goals: Floats) -> Floats:
        """Return the stationary point, or the one of minimum norm if it is not unique."""
        is_free = np.isnan(self._action_constants)
        fixed = np.nan_to_num(self._action_constants)
        aa = self.R_a - self.M.T @ self.M
        curvatures, axes = np.linalg.eigh(-aa[np.ix_(is_free, is_free)])
        slopes = (goals @ self.M + aa @ fixed)[:, is_free] @ axes
        max_curvature, max_convexity = np.abs(curvatures).max(initial=0), -curvatures.min(initial=0)
        is_concave = curvatures > max(
            min(3 * max_convexity, _CURVATURE_TOLERANCE * max_curvature), 1e-9 * max_curvature
        )
        max_slope = max(np.abs(slopes).max(initial=0), np.abs(self.M.T @ self.M).max())
        if (
            max_convexity > _CURVATURE_TOLERANCE * max_curvature
            or (np.abs(slopes[:, ~is_concave]) > _CURVATURE_TOLERANCE * max_slope).any()
        ):
            raise InputError(
                "the value grows without bound in some direction of the action: pass low and high, or candidates"
            )
        best = np.tile(fixed, (len(goals), 1))
        best[:, is_free] = slopes[:, is_concave] / curvatures[is_concave] @ axes[:, is_concave].T
        return best

    def _maximize_in_box(
        self, goals: Floats, features: FeatureFunction | None, low: ArrayLike | None, high: ArrayLike | None
    ) -> Floats:
        """Run multi-start L-BFGS-B from the best points of a Sobol sequence."""
        from scipy.optimize import minimize
        from scipy.stats import qmc

        if low is None or high is None:
            raise InputError("a search over continuous actions needs both low and high")
        lower = as_finite_array("low", low, (None,))
        span = as_finite_array("high", high, lower.shape) - lower
        if (span < 0).any():
            raise InputError(f"low must not exceed high, but low={low} and high={high}")
        points = qmc.Sobol(len(lower), scramble=False).random_base2(_SEARCH_POINTS_LOG2)
        scores = self._score_actions(goals, lower + span * points, features)
        steps = 1e-6 * np.eye(len(lower))

        def compute_loss(point: Floats, goal: Floats, scale: float) -> tuple[float, Floats]:
            forward, backward = np.minimum(point + steps, 1), np.maximum(point - steps, 0)
            actions = lower + span * np.vstack([point, forward, backward])
            losses = -self._score_actions(goal[None], actions, features)[0] / scale
            return losses[0], np.subtract(*losses[1:].reshape(2, -1)) / np.diag(forward - backward)

        best = np.empty((len(goals), len(lower)))
        options = {"jac": True, "bounds": [(0, 1)] * len(lower), "method": "L-BFGS-B", "tol": 1e-11}
        for row, (goal, goal_scores) in enumerate(zip(goals, scores, strict=True)):
            starts = points[np.argsort(goal_scores)[-_SEARCH_STARTS:]]
            results = [minimize(compute_loss, start, (goal, np.ptp(goal_scores) or 1.0), **options) for start in starts]
            best[row] = min(results, key=lambda result: result.fun).x
        return lower + span * best

    def __repr__(self) -> str:
        return (
            f"LatentGoals({len(self.H)} components, {len(self.R_c)} context features, {len(self.R_a)} action features)"
        )
