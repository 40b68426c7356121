import gc
import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numba import njit
from scipy import stats

from fastabs import (
    CustomBasis,
    FourierBasis,
    HashedTable,
    RadialBasis,
    RandomTilings,
    SwitchedBasis,
    TableBasis,
    TileCoding,
    envs,
    kernels,
)
from fastabs._numba.addresses import get_function_address
from fastabs.kernels import fourier_features, integer, normal, uniform
from fastabs.rl.features import registry
from tests.naive import rl as naive


@njit
def call_from_user_kernel(basis, states, out):
    fourier_features(basis, states, out)


def test_fourier_features_run_in_user_kernel():
    basis, states, out = FourierBasis([0, -1], [2, 1], 4), np.array([[0.3, 0.2], [2, -1]]), np.empty((2, 25))
    call_from_user_kernel(basis.compiled, states.ravel(), out.ravel())
    np.testing.assert_allclose(out, naive.compute_fourier_features(states, [0, -1], [2, 1], 4), atol=1e-13)
    with pytest.raises(ValueError, match="wrong length"):
        call_from_user_kernel(basis.compiled, states.ravel(), out[0])
    with pytest.raises(ValueError, match="outside"):
        call_from_user_kernel(basis.compiled, np.array([3.0, 0]), out[0])


def test_fourier_features_write_only_within_strided_out():
    basis, matrix = FourierBasis(0, 1, 11), np.full((12, 3), 7.0)
    call_from_user_kernel(basis.compiled, np.array([0.3]), matrix[:, 1])
    np.testing.assert_array_equal(matrix.T, [np.full(12, 7), basis([0.3]), np.full(12, 7)])


@njit
def draw_samples(random, count):
    return [(uniform(random, 2, 5), integer(random, 7), normal(random, 1, 3)) for _ in range(count)]


def test_random_functions_match_distributions():
    uniforms, integers, normals = np.transpose(draw_samples(np.array([42], np.uint64), 20_000))
    reference = naive.SplitMix(42)
    assert (uniforms[0], integers[0]) == (2 + 3 * reference.uniform(), reference.integer(7))
    assert stats.kstest(uniforms, stats.uniform(2, 3).cdf).pvalue > 0.01
    assert stats.kstest(normals, stats.norm(1, 3).cdf).pvalue > 0.01
    assert stats.chisquare(np.bincount(integers.astype(int), minlength=7)).pvalue > 0.01


def write_monomials(x, out):
    out[0], out[1] = 1.0, x[0] * x[1]


def write_repeated_index(x, out):
    out[0], out[1] = int(x[0]), int(x[1])


BASES = {
    "fourier": lambda: FourierBasis([0, 0], [3, 3], 3),
    "switched": lambda: SwitchedBasis(FourierBasis(0, 3, 2), 4),
    "radial": lambda: RadialBasis([0, 0], [3, 3], 5),
    "tiles": lambda: TileCoding([0, 0], [3, 3], 11, 4),
    "table": lambda: TableBasis([0, 0], [3, 3]),
    "random-tiles": lambda: RandomTilings([0, 0], [3, 3], 11),
    "hashed-table": lambda: HashedTable([0, 0], [3, 3], 101),
    "custom": lambda: CustomBasis(write_monomials, [0, 0], [3, 3], 2),
    "custom-sparse": lambda: CustomBasis(write_repeated_index, [0, 0], [3, 3], 4, active=2),
}
STATES = np.random.default_rng(0).integers(4, size=(9, 2)).astype(float)


def test_bases_cover_registry():
    assert set(registry.BASES) <= set(BASES)


@pytest.mark.parametrize("name", BASES)
def test_compiled_basis_matches_basis_after_collection(name):
    basis = BASES[name]()
    compiled, expected = basis.compiled, basis(STATES)
    expected_indices = basis.active(STATES) if basis.sparse else None
    del basis
    get_function_address.cache_clear()
    gc.collect()
    out = np.full(expected.size + 8, 7.0)
    kernels.compute_features(compiled, STATES.ravel(), out[:-8])
    np.testing.assert_allclose(out, np.append(expected, [7.0] * 8), atol=1e-13)
    if expected_indices is not None:
        indices = np.empty_like(expected_indices)
        kernels.compute_active_indices(compiled, STATES.ravel(), indices.ravel())
        np.testing.assert_array_equal(indices, expected_indices)


def test_compiled_basis_runs_in_user_kernel_with_strided_arrays():
    basis = BASES["radial"]()
    frozen = basis.compiled

    @njit
    def compute_columns(states):
        out = np.empty((frozen.size, states.shape[1]))
        for n in range(states.shape[1]):
            kernels.compute_features(frozen, states[:, n], out[:, n])
        return out

    np.testing.assert_array_equal(compute_columns(STATES.T.copy()).T, basis(STATES))


def test_compiled_basis_is_thread_safe():
    basis, batches = BASES["tiles"](), np.random.default_rng(0).uniform(0, 3, (4, 50_000, 2))
    compiled, out = basis.compiled, np.empty((4, 50_000, basis.active_count), np.int64)
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(lambda x, y: kernels.compute_active_indices(compiled, x.ravel(), y.ravel()), batches, out))
    np.testing.assert_array_equal(out, [basis.active(batch) for batch in batches])


def test_compiled_basis_pickles_unless_custom():
    basis, out = BASES["table"](), np.empty(16)
    kernels.compute_features(pickle.loads(pickle.dumps(basis.compiled)), STATES[0], out)
    np.testing.assert_array_equal(out, basis(STATES[0]))
    with pytest.raises(TypeError, match="pickle the basis instead"):
        pickle.dumps(BASES["custom"]().compiled)


def test_compiled_basis_rejects_invalid_arguments():
    table = BASES["table"]().compiled
    for states, out in ((np.zeros(3), np.empty(16)), (np.zeros(2), np.empty(15))):
        with pytest.raises(ValueError, match="wrong length"):
            kernels.compute_features(table, states, out)
    for value in (4.0, 0.5, np.nan):
        with pytest.raises(ValueError, match="outside"):
            kernels.compute_features(table, np.array([0, value]), np.empty(16))
    for name in ("fourier", "radial"):
        with pytest.raises(ValueError, match="requires a sparse basis"):
            kernels.compute_active_indices(BASES[name]().compiled, STATES[0], np.empty(25, np.int64))


@pytest.mark.parametrize("class_name", envs.__all__)
def test_environment_kernels_match_environment(class_name):
    env, name = getattr(envs, class_name)(), re.sub(r"\B([A-Z])", r"_\1", class_name).lower()
    state, random = env.copy_full_state(), np.array([3], np.uint64)
    observation, _ = env.reset(seed=3)
    getattr(kernels, f"reset_{name}")(state, random)
    env.action_space.seed(0)
    for _ in range(5):
        np.testing.assert_array_equal(state[: len(observation)], observation)
        action = env.action_space.sample()
        observation, reward, terminated, *_ = env.step(action)
        argument = action.astype(float) if np.ndim(action) else int(action)
        assert getattr(kernels, f"step_{name}")(state, argument, random) == (reward, terminated)
