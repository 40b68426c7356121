"""Fourier features compared with NumPy's cos(π X Cᵀ)."""

from functools import partial

import numpy as np
import pytest

from bench.peers import numpy_rl
from fastabs import FourierBasis
from fastabs.envs import Playroom

# Variables, order, independent, and the target speedups for a batch and for one state.
SHAPES = [(2, 7, False, 20, 2), (5, 3, False, 17, 2)]
SHAPES += [(*shape, 1, 1) for shape in [(1, 1, False), (1, 15, False), (3, 2, False), (8, 1, False)]]
SHAPES += [(*shape, 1, 1) for shape in [(5, 9, False), (8, 1, True), (30, 7, True)]]


@pytest.mark.parametrize("batch", [True, False])
@pytest.mark.parametrize(("variables", "order", "independent", "batch_goal", "single_goal"), SHAPES)
def test_features_vs_numpy(compare_with_peer, batch, variables, order, independent, batch_goal, single_goal):
    basis = FourierBasis(np.full(variables, -1.0), 2, order, independent=independent)
    states = np.random.default_rng(0).uniform(-1, 2, (1_000_000 // basis.size, variables))
    x, peer = states if batch else states[0], numpy_rl.Fourier(basis)
    shape = f"{variables} variables, {'independent ' * independent}order {order}"
    compare_with_peer(
        f"Fourier features, {'a batch' if batch else 'one state'}, {shape}",
        ours=lambda: basis(x),
        peer=lambda: peer(x),
        peer_name="NumPy",
        goal=batch_goal if batch else single_goal,
        check_equal=lambda ours, theirs: np.allclose(ours, theirs, rtol=0, atol=1e-12),
    )


def test_features_memory_bandwidth(record_metric, seconds_per_call):
    basis, states = FourierBasis([0, 0], [1, 1]), np.random.default_rng(0).random((400_000, 2))
    out = basis(states)
    fraction = seconds_per_call(lambda: out.fill(1.0)) / seconds_per_call(lambda: basis(states, out=out))
    record_metric("Fourier features, 2 variables, order 7, 200 MB", 100 * fraction, "% of memory's write speed")


@pytest.mark.parametrize("shape", [(), (10_000,)])
def test_projection_vs_numpy(compare_with_peer, shape):
    abstraction, states = Playroom.abstractions()[-1], np.random.default_rng(0).random((*shape, 18))
    matrix = abstraction.project.T.copy()
    compare_with_peer(
        f"An abstraction's projection, {'10,000 states' if shape else 'one state'}",
        ours=lambda: abstraction(states),
        peer=lambda: states @ matrix,
        peer_name="NumPy",
        goal=1,
        check_equal=np.allclose,
    )


@pytest.mark.parametrize(
    ("variables", "order", "coupling"), [(2, 3, None), (2, 8, None), (3, 4, None), (6, 2, 2), (9, 3, 2)]
)
def test_direct_cosines_vs_products(record_metric, seconds_per_call, monkeypatch, variables, order, coupling):
    """`_MAX_DIRECT_SIZE` is the basis size at which this time ratio exceeds 1."""
    states, seconds = np.random.default_rng(0).random((1000, variables)), []
    for max_direct_size in (10**6, 0):
        monkeypatch.setattr("fastabs.rl.features.fourier_basis._MAX_DIRECT_SIZE", max_direct_size)
        basis = FourierBasis(np.zeros(variables), 1, order, coupling)
        seconds.append(seconds_per_call(partial(basis, states, out=basis(states))))
    record_metric(f"Cosines' time over products', {basis.size} features", seconds[0] / seconds[1], "×")
