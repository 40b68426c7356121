import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks

from fastabs import (
    CustomBasis,
    FourierBasis,
    InputError,
    RadialBasis,
    SarsaLambda,
    SwitchedBasis,
    TableBasis,
    TileCoding,
)
from fastabs.rl.features.kernels import dispatch as kernels
from tests.naive import rl as naive


@given(st.integers(1, 8), st.integers(0, 18), st.booleans(), st.integers(0, 9), st.integers(0, 2**32))
def test_fourier_features_match_reference(variables, order, independent, count, seed):
    order = order if independent else min(order, int(5000 ** (1 / variables)) - 1)
    random = np.random.default_rng(seed)
    low = random.normal(0, 10, variables)
    high = low + random.uniform(0.1, 20, variables)
    # Few distinct values, so that variables repeat from row to row and touch their bounds.
    states = low + (high - low) * random.choice([0, 1, *random.random(3)], (count, variables))
    basis = FourierBasis(low, high, order, independent=independent)
    expected = naive.compute_fourier_features(states, low, high, order, independent)
    np.testing.assert_array_equal(basis.coefficients, naive.make_coefficients(variables, order, independent))
    np.testing.assert_allclose(basis(states), expected, rtol=0, atol=1e-11)
    for state, row in zip(states, basis(states), strict=True):
        np.testing.assert_array_equal(basis(state), row)


@pytest.mark.parametrize("order", [0, 2, 30])
def test_large_batch_matches_single_states(order):
    states = np.random.default_rng(0).random((2001, 2))
    for basis in (FourierBasis([0, 0], 1, order), TileCoding([0, 0], 1)):
        np.testing.assert_array_equal(basis(states), [basis(state) for state in states])


def test_coefficients_vary_first_variable_fastest():
    assert FourierBasis([0, 0], [1, 1], 1).coefficients.tolist() == [[0, 0], [1, 0], [0, 1], [1, 1]]


def test_switched_basis_activates_one_block():
    block = FourierBasis([0, 0], [1, 1], 2)
    features = SwitchedBasis(block, 3)([[0.2, 0.7, 2], [0.4, 0.1, 0]]).reshape(2, 3, 9)
    expected = np.zeros((2, 3, 9))
    expected[0, 2], expected[1, 0] = block([[0.2, 0.7], [0.4, 0.1]])
    np.testing.assert_array_equal(features, expected)


@pytest.mark.parametrize("switch", [-1, 0.5, 3, np.nan])
def test_switched_basis_rejects_invalid_block_index(switch):
    with pytest.raises(InputError, match="block from 0 to 2"):
        SwitchedBasis(FourierBasis(0, 1), 3)([0.5, switch])


def test_array_layouts_share_one_compilation():
    basis, states = FourierBasis([0, 0], [4, 4], 3), np.array([[1.0, 2], [3, 0], [4, 4]])
    readonly = states.copy()
    readonly.flags.writeable = False
    layouts = [states.tolist(), states.astype(np.float32), states.astype(int), states.astype(">f8"), readonly]
    for layout in [*layouts, np.asfortranarray(states), states.repeat(2, axis=1)[:, ::2]]:
        np.testing.assert_array_equal(basis(layout), basis(states))
        np.testing.assert_array_equal(basis(layout[1]), basis(states[1]))
    assert len(kernels.compute_features_with_gil.signatures) == 1


@pytest.mark.parametrize("index", [np.s_[1:4, :], np.s_[::2, :]])
def test_basis_writes_only_within_out(index):
    basis, states, buffer = FourierBasis(0, 1, 4), [[0.1], [0.5], [0.9]], np.full((5, 5), 7.0)
    expected, out = buffer.copy(), buffer[index]
    expected[index] = basis(states)
    assert basis(states, out=out) is out
    np.testing.assert_array_equal(buffer, expected)


def test_basis_is_thread_safe():
    basis, states = FourierBasis(np.zeros(3), 1, 9), np.random.default_rng(0).random((2000, 3))
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(basis, states)), basis(states))


def test_bounds_tolerate_float32_rounding():
    basis, space = FourierBasis([-1.2, -0.07], [0.6, 0.07]), gym.make("MountainCar-v0").observation_space
    np.testing.assert_array_equal(basis([space.low, space.high]), basis([basis.low, basis.high]))


def test_clip_mode_clips_states_and_rejects_nan():
    basis = FourierBasis(0, 1, out_of_bounds="clip")
    np.testing.assert_array_equal(basis([[-3], [1e300]]), basis([[0], [1]]))
    with pytest.raises(InputError, match="nan"):
        basis([np.nan])


@pytest.mark.parametrize(
    ("x", "message"),
    [
        ([0.5, 1.5], r"x\[1\] is 1.5, outside its bounds \[0, 1\]"),
        ([[0, 0], [np.nan, 0]], r"x\[1, 0\] is nan"),
        ([0.5], r"shape \(2,\) or \(n, 2\), not \(1,\)"),
        (np.zeros((1, 1, 2)), "shape"),
        (["a", "b"], "real numbers"),
        ([1j, 0], "real numbers"),
    ],
)
def test_fourier_basis_rejects_invalid_states(x, message):
    with pytest.raises(InputError, match=message):
        FourierBasis([0, 0], [1, 1])(x)


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: FourierBasis(np.zeros(18), 1), r"18,014,398,509,481,984 features"),
        (lambda: FourierBasis(np.zeros(5000), 1), r"e\+4515 features"),
        (lambda: FourierBasis([0, 1], [1, 1]), "variable 1 .* low must be less than high"),
        (lambda: FourierBasis([0, 0], [1, 1, 1]), "high must have shape"),
        (lambda: FourierBasis(0, 1, -1), "order"),
        (lambda: FourierBasis(0, 1, out_of_bounds="wrap"), "out_of_bounds"),
        (lambda: FourierBasis.from_space(gym.make("CartPole-v1").observation_space), "both must be finite"),
        (lambda: FourierBasis.from_space(gym.spaces.Discrete(3)), "Box"),
        (lambda: FourierBasis(0, 1)([0.5], out=np.empty(7)), r"out must .* \(8,\)"),
    ],
)
def test_fourier_basis_rejects_invalid_arguments(invalid_call, message):
    with pytest.raises(InputError, match=message):
        invalid_call()


def test_fourier_basis_works_in_sklearn_pipeline():
    points = np.random.default_rng(0).random((200, 2))
    targets = np.cos(np.pi * points @ [2, 1])
    pipeline = make_pipeline(FourierBasis([0, 0], [1, 1], 1), Ridge(1e-9))
    finer = clone(pipeline).set_params(fourierbasis__order=2)
    assert pipeline.fit(points, targets).score(points, targets) < 0.9
    np.testing.assert_allclose(finer.fit(points, targets).predict(points), targets, atol=1e-6)


def test_set_params_does_not_affect_agents():
    basis = FourierBasis(0, 1, 1)
    agent = SarsaLambda(basis, 2)
    basis.set_params(order=50)
    assert agent.weights.shape == (2, 2)
    for frozen_basis in (agent.basis, SwitchedBasis(basis, 2).basis):
        with pytest.raises(InputError, match="cannot be changed"):
            frozen_basis.set_params(order=200)
    assert clone(agent.basis).set_params(order=3).size == 4


@estimator_checks.parametrize_with_checks(
    [FourierBasis(-5, 5, 2, coupling=2, out_of_bounds="clip")],
    expected_failed_checks=lambda _: {
        "check_do_not_raise_errors_in_init_or_set_params": "a basis needs no fit, so __init__ validates"
    },
)
def test_fourier_basis_passes_sklearn_checks(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("ignore:X (does not have valid|has) feature names")
@pytest.mark.parametrize(
    "name",
    [
        "dataframe_column_names_consistency",
        "transformer_get_feature_names_out_pandas",
        "set_output_transform",
        "set_output_transform_pandas",
        "global_output_transform_pandas",
        "set_output_transform_polars",
    ],
)
def test_fourier_basis_passes_sklearn_dataframe_checks(name):
    getattr(estimator_checks, f"check_{name}")("FourierBasis", FourierBasis(-5, 5, 1, 1, out_of_bounds="clip"))


def test_transform_rejects_reordered_columns():
    frame = pd.DataFrame({"x": [0.1, 0.9], "v": [0.3, 0.2]})
    basis = FourierBasis([0, 0], [1, 1], 2).fit(frame)
    for call in (basis.transform, basis):
        np.testing.assert_array_equal(call(frame), basis(frame.to_numpy()))
        with pytest.raises(InputError, match="same order"):
            call(frame[["v", "x"]])


@given(st.integers(1, 6), st.integers(0, 9), st.integers(1, 4))
def test_coupling_limits_variables_per_term(variables, order, coupling):
    order = min(order, int(5000 ** (1 / variables)) - 1)
    basis, all_terms = (
        FourierBasis(np.zeros(variables), 1, order, coupling),
        naive.make_coefficients(variables, order),
    )
    assert sorted(basis.coefficients.tolist()) == sorted(all_terms[(all_terms > 0).sum(axis=1) <= coupling].tolist())
    states = np.random.default_rng(0).random((3, variables))
    np.testing.assert_allclose(basis(states), np.cos(np.pi * states @ basis.coefficients.T), atol=1e-11)
    np.testing.assert_allclose(basis.compute_frequencies(), np.linalg.norm(basis.coefficients, axis=1))


@pytest.mark.parametrize(("variables", "order", "coupling"), [(300, 3, 1), (12, 3, 2), (5, 9, 2), (8, 2, 4)])
def test_large_coupled_basis_matches_direct_cosines(variables, order, coupling):
    basis = FourierBasis(np.zeros(variables), 1, order, coupling)
    states = np.random.default_rng(0).random((3, variables))
    np.testing.assert_allclose(basis(states), np.cos(np.pi * states @ basis.coefficients.T), atol=1e-12)


def test_agent_memory_is_linear_in_weight_count():
    tracemalloc.start()
    agent = SarsaLambda(FourierBasis(np.zeros(3000), 1, 3, coupling=1), 2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30 * agent.weights.nbytes


@pytest.mark.parametrize("variables", [1, 3])
def test_unnormalized_radial_basis_approximates_constant(variables):
    basis = RadialBasis(np.zeros(variables), 2, 6, normalized=False)
    features = basis(np.random.default_rng(0).uniform(0, 2, (5000, variables)))
    best = np.linalg.lstsq(features, np.ones(5000), rcond=None)[0]
    assert np.linalg.norm(features @ basis.compute_constant_weights() - 1) < 1.1 * np.linalg.norm(features @ best - 1)


@given(st.integers(1, 3), st.integers(1, 9), st.integers(2, 6), st.booleans())
def test_tile_coding_and_radial_basis_match_reference(variables, tilings, count, normalized):
    low, high = -np.ones(variables), 1 + np.arange(variables)
    states = np.vstack([low, np.random.default_rng(count).uniform(low, high, (5, variables))])
    expected_tiles = [naive.compute_tile_features(state, low, high, tilings, count) for state in states]
    np.testing.assert_array_equal(TileCoding(low, high, tilings, count)(states), expected_tiles)
    expected_radial = [
        naive.compute_radial_features(state, low, high, count, tilings / 4, normalized) for state in states
    ]
    radial = RadialBasis(low, high, count, width=tilings / 4, normalized=normalized)
    np.testing.assert_allclose(radial(states), expected_radial, atol=1e-14)


def test_hashed_tiles_have_low_collision_rate():
    active = TileCoding(np.zeros(12), 1).active(np.random.default_rng(0).random((1000, 12)))
    assert len(np.unique(active)) > 0.99 * active.size


def test_focus_rescales_states_piecewise_linearly():
    focused = FourierBasis(0, 100, 3, focus=[[10], [20]])
    units = [[0], [0.025], [0.0375 + 0.375], [0.8], [1]]
    np.testing.assert_allclose(focused([[0], [10], [15], [20], [100]]), FourierBasis(0, 1, 3)(units), atol=1e-12)


def write_state(x, out):
    out[0] = x[0]


def write_logarithm(x, out):
    out[0] = np.log(x[0])


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: TableBasis(0, 3)([1.5]), "an integer from 0 to 3"),
        (lambda: TableBasis(0, 3)([4]), "an integer from 0 to 3"),
        (lambda: TableBasis(np.zeros(9), 9), "limit"),
        (lambda: TileCoding(0, 1)([2]), "outside its bounds"),
        (lambda: FourierBasis(0, 1, focus=[[0], [2]]), "within the bounds"),
        (lambda: CustomBasis(write_state, 0, 9, 3, active=1)([3]), "indices from 0"),
        (lambda: CustomBasis(write_state, 0, 9, 3, active=2)([1]), "indices from 0"),
        (lambda: CustomBasis(write_logarithm, 0, 9, 1)([0]), "NaN or infinite"),
    ],
)
def test_bases_reject_invalid_input(invalid_call, message):
    with pytest.raises(InputError, match=message):
        invalid_call()
