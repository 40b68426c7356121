import numpy as np
import pytest

from fastabs import HashedTable, InputError, RandomTilings
from fastabs.rl.features.hashed_bases import _draw_grids
from tests.naive.rl import compute_random_tiles


@pytest.mark.parametrize(("variable_count", "tilings"), [(1, 3), (2, 8), (5, 64), (30, 11)])
def test_random_tilings_match_naive(variable_count, tilings):
    rng = np.random.default_rng(0)
    mean, std, is_discrete = rng.normal(size=variable_count), rng.random(variable_count), np.arange(variable_count) == 1
    basis = RandomTilings(mean - 1, mean + 1, tilings, mean=mean, std=std, discrete=is_discrete, grid_seed=7)
    states = rng.standard_cauchy((50, variable_count))
    grids = _draw_grids(tilings, is_discrete, 7).reshape(tilings, 4, -1)
    expected = [compute_random_tiles(state, mean, std, is_discrete, grids) for state in states]
    assert basis.active(states).tolist() == expected


def test_random_tilings_of_a_seed_never_change():
    """Saved agents store only the seed."""
    assert RandomTilings([0, 0], [1, 1], 3, grid_seed=1).active([0.2, 0.9]).tolist() == [400, 1530, 2361]


def test_hashed_table_index_never_changes():
    assert HashedTable([0, 0], [1, 1]).active([0.5, -3]).tolist() == [1047336]


def test_hashed_table_separates_one_hot_and_signed_states():
    states = np.vstack([np.eye(100), -np.eye(100), np.zeros(100)])
    basis = HashedTable(np.zeros(100), 1)
    assert len(np.unique(basis.active(states))) == len(states)
    assert basis.active(-states[-1]) == basis.active(states[-1])


@pytest.mark.parametrize("basis", [RandomTilings([0, 0], 1), HashedTable([0, 0], 1, 1000)], ids=["tilings", "table"])
def test_hashed_basis_accepts_every_finite_state(basis):
    indices = basis.active([[1e308, -1e308], [5e-324, 0]])
    assert ((indices >= 0) & (indices < basis.size)).all()
    with pytest.raises(InputError, match="must be finite"):
        basis([np.nan, 0])
