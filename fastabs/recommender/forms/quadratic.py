"""Any reward or Q-value as a quadratic form of context features and action features."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from fastabs._utils.arrays import pad_to_length
from fastabs._utils.errors import InputError
from fastabs._utils.linalg import (
    compute_compact_svd,
    compute_principal_axes,
    compute_pseudo_inverse,
    invert_nonzero,
)
from fastabs._utils.readonly import ReadOnlyAttributes, as_readonly
from fastabs._utils.validation import Floats, as_finite_array, check_integer
from fastabs.recommender.forms.latent import LatentGoals, as_feature_rows, evaluate_quadratic
from fastabs.recommender.forms.remainders import RemainderTerms, fit_balancing_transform

MAX_COMPONENTS = 4096
_MAX_DIRECT_UNKNOWNS = 2500
_MAX_ITERATIONS = 500
_BLOCK_ELEMENTS = 1 << 17


class QuadraticForm(ReadOnlyAttributes):
    """Any reward or Q-value as r(c, a) = cᵀ cc c + 2 cᵀ ca a + aᵀ aa a, where c and a are feature vectors.

    Parameters
    ----------
    cc : array of shape (p, p)
        The part that depends only on the context. Only its symmetric part is used.
    ca : array of shape (p, m)
        The interaction of context and action.
    aa : array of shape (m, m)
        The part that depends only on the action. Only its symmetric part is used.

    Examples
    --------
    >>> import numpy as np
    >>> from fastabs import QuadraticForm
    >>> contexts, actions = np.random.default_rng(0).normal(size=(2, 100, 1))
    >>> rewards = -((actions - 2 * contexts) ** 2).ravel()
    >>> latent = QuadraticForm.fit(contexts, actions, rewards).decompose()
    >>> latent.best_action([1.5]).round(6)
    array([3.])
    """

    def __init__(self, cc: ArrayLike, ca: ArrayLike, aa: ArrayLike) -> None:
        self._ca = as_finite_array("ca", ca, (None, None)).copy()
        p, m = self._ca.shape
        self._cc = _symmetrize_matrix(as_finite_array("cc", cc, (p, p)))
        self._aa = _symmetrize_matrix(as_finite_array("aa", aa, (m, m)))
        self._action_constants = np.full(m, np.nan)
        self._one_hot = False

    @property
    def cc(self) -> Floats:
        """The context block, of shape (p, p)."""
        return as_readonly(self._cc)

    @property
    def ca(self) -> Floats:
        """The interaction block, of shape (p, m)."""
        return as_readonly(self._ca)

    @property
    def aa(self) -> Floats:
        """The action block, of shape (m, m)."""
        return as_readonly(self._aa)

    @property
    def action_constants(self) -> Floats:
        """Each action feature's value if constant in `fit`, else NaN. `best_action` holds it fixed."""
        return as_readonly(self._action_constants)

    @property
    def one_hot(self) -> bool:
        """Whether the actions in `fit` were one-hot, so that `best_action` proposes only such actions."""
        return self._one_hot

    @classmethod
    def fit(cls, psi_c: ArrayLike, psi_a: ArrayLike, values: ArrayLike) -> QuadraticForm:
        """The least-squares form, with no regulariser.

        Parameters
        ----------
        psi_c : array of shape (n, p)
            The contexts' features.
        psi_a : array of shape (n, m)
            The actions' features.
        values : array of shape (n,)
            The reward or Q-value of each pair.

        Returns
        -------
        QuadraticForm
        """
        c = as_finite_array("psi_c", psi_c, (None, None))
        a = as_finite_array("psi_a", psi_a, (len(c), None))
        targets = as_finite_array("values", values, (len(c),))
        if c.size == 0 or a.size == 0:
            raise InputError(f"psi_c and psi_a must not be empty, but have shapes {c.shape} and {a.shape}")
        z = np.hstack([c, a])
        p, size = c.shape[1], z.shape[1]
        scale = invert_nonzero(np.sqrt(np.mean(z**2, axis=0)))
        is_direct = size * (size + 1) // 2 <= _MAX_DIRECT_UNKNOWNS
        k = (_solve_directly if is_direct else _solve_iteratively)(z * scale, p, targets) * np.outer(scale, scale)
        form = cls(k[:p, :p], k[:p, p:], k[p:, p:])
        form._action_constants = np.where(np.ptp(a, axis=0) == 0, a[0], np.nan)
        form._one_hot = bool(np.isin(a, (0, 1)).all() and (a.sum(axis=1) == 1).all())
        return form

    def __call__(self, psi_c: ArrayLike, psi_a: ArrayLike) -> Floats:
        """The value of each row of `psi_c` with the same row of `psi_a`. Either may be a single vector."""
        c, a = as_feature_rows("psi_c", psi_c, len(self.cc)), as_feature_rows("psi_a", psi_a, len(self.aa))
        if c.ndim == a.ndim == 2 and len(c) != len(a):
            raise InputError(f"psi_c has {len(c)} rows, but psi_a has {len(a)}")
        return evaluate_quadratic(c, self.cc) + 2 * np.sum(c @ self.ca * a, axis=-1) + evaluate_quadratic(a, self.aa)

    def decompose(self, n_components: int | None = None) -> LatentGoals:
        """Goals and outcomes in `n_components` dimensions: the SVD of `ca`, with the smallest remainders.

        Parameters
        ----------
        n_components : int, optional
            The default is the rank of `ca`.

        Returns
        -------
        LatentGoals
            With the maps `H` and `M`, the remainders `R_c` and `R_a`, and `best_action`.
        """
        left, values, right = compute_compact_svd(self.ca)
        if n_components is None:
            n_components = max(1, len(values))
        size = check_integer("n_components", n_components, 1, MAX_COMPONENTS)
        root = np.sqrt(values[:size])
        h, m = (left[:, :size] * root).T, (right[:, :size] * root).T
        t = fit_balancing_transform(RemainderTerms.from_block(self.cc, h), RemainderTerms.from_block(self.aa, m))
        h, m = pad_to_length(t @ h, size), pad_to_length(np.linalg.solve(t.T, m), size)
        return LatentGoals(h, m, self.cc + h.T @ h, self.aa + m.T @ m, values, self._action_constants, self._one_hot)

    def __repr__(self) -> str:
        return f"QuadraticForm({len(self.cc)} context features, {len(self.aa)} action features)"


def _symmetrize_matrix(matrix: Floats) -> Floats:
    return (matrix + matrix.T) / 2


def _solve_directly(z: Floats, p: int, values: Floats) -> Floats:
    """Least squares over products of features. `ca` fits only what `cc` and `aa` cannot express.

    With a constant feature on each side, an action-only term could otherwise enter `ca` and inflate its rank.
    """
    i, j = np.triu_indices(z.shape[1])
    is_cross = (i < p) & (j >= p)
    block_size = min(len(z), max(1000, _BLOCK_ELEMENTS // len(i)))

    def iter_product_blocks() -> Iterator[tuple[Floats, Floats]]:
        buffer = np.empty((len(i), block_size))
        for start in range(0, len(z), block_size):
            columns = z[start : start + block_size].T.copy()
            products = buffer[:, : columns.shape[1]]
            for feature, offset in enumerate(np.flatnonzero(i == j)):
                np.multiply(columns[feature], columns[feature:], out=products[offset:][: len(columns) - feature])
            yield products, values[start : start + block_size]

    gram, moment = np.zeros((len(i), len(i))), np.zeros(len(i))
    for products, target in iter_product_blocks():
        gram += products @ products.T
        moment += products @ target
    diagonal_inverse = compute_pseudo_inverse(gram[np.ix_(~is_cross, ~is_cross)])
    coupling = gram[np.ix_(~is_cross, is_cross)]
    explained = diagonal_inverse @ coupling
    cross_inverse = compute_pseudo_inverse(gram[np.ix_(is_cross, is_cross)] - coupling.T @ explained, gram.max())

    def solve_normal_equations(moment: Floats) -> Floats:
        weights = np.empty(len(i))
        weights[is_cross] = cross_inverse @ (moment[is_cross] - moment[~is_cross] @ explained)
        weights[~is_cross] = diagonal_inverse @ moment[~is_cross] - explained @ weights[is_cross]
        return weights

    weights = solve_normal_equations(moment)
    # One step of iterative refinement recovers the precision that the normal equations lose.
    weights += solve_normal_equations(
        np.sum([products @ (target - weights @ products) for products, target in iter_product_blocks()], axis=0)
    )
    k = np.zeros((z.shape[1], z.shape[1]))
    k[i, j] = weights
    return _symmetrize_matrix(k)


def _solve_iteratively(z: Floats, p: int, values: Floats) -> Floats:
    """Least squares by LSQR, which never forms the products of features. Whitening is the preconditioner."""
    from scipy.linalg import block_diag
    from scipy.sparse.linalg import LinearOperator, lsqr

    spectra = [compute_principal_axes(side.T @ side / len(z)) for side in (z[:, :p], z[:, p:])]
    whitening = block_diag(*(axes / np.sqrt(variances) for variances, axes in spectra))
    whitened, size = z @ whitening, whitening.shape[1]
    products = LinearOperator(
        (len(z), size * size),
        matvec=lambda k: evaluate_quadratic(whitened, k.reshape(size, size)),
        rmatvec=lambda weights: ((whitened.T * weights) @ whitened).ravel(),
        dtype=np.float64,
    )
    solution, _, _, residual, _, norm, _, gradient, *_ = lsqr(
        products, values, atol=1e-12, btol=1e-12, iter_lim=_MAX_ITERATIONS
    )
    # Non-convergence is tolerated only along ill-conditioned directions, where the gradient is small.
    if residual > 1e-3 * np.linalg.norm(values) and gradient > 1e-3 * norm * residual:
        raise InputError(
            f"the fit of {p} context and {z.shape[1] - p} action features did not converge in "
            f"{_MAX_ITERATIONS} iterations: use fewer features, or more samples"
        )
    return _symmetrize_matrix(whitening @ solution.reshape(size, size) @ whitening.T)
