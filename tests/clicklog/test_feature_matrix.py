import dataclasses
import pickle

import numpy as np
import pytest
import scipy.sparse

from fastabs import ClickLog, InputError, SyntheticClicks, scan_clicks
from fastabs.clicklog.encoding import Encoder
from fastabs.clicklog.feature_builder import MatrixBuilder
from fastabs.clicklog.feature_matrix import stack_matrices
from fastabs.clicklog.feature_names import Feature, make_numbered_features
from fastabs.clicklog.pools import Pools

USERS = tuple(Feature("user", "category", f"u{number}") for number in range(300))
FEATURES = (Feature("age"), *USERS, *(Feature("city", "category", name) for name in ("Lima", "Oslo")))


def make_mixed_matrix(seed, count=30):
    """Return a matrix that uses all three blocks, and the equivalent dense array."""
    rng = np.random.default_rng(seed)
    age, user, city = rng.normal(size=count), rng.integers(300, size=count), rng.integers(2, size=count)
    columns = {"age": age, "user": [f"u{n}" for n in user], "city": np.array(["Lima", "Oslo"])[city]}
    return Encoder(FEATURES)(columns), np.column_stack([age, np.eye(300)[user], np.eye(2)[city]])


def assert_matrix_equal(matrix, dense):
    assert np.array_equal(matrix.to_dense(), dense) and np.array_equal(matrix.to_sparse().toarray(), dense)
    assert matrix.validate("matrix", len(dense)) == matrix == pickle.loads(pickle.dumps(matrix))


@pytest.mark.parametrize(
    "rows", [slice(3, 9), slice(9, 3), slice(None, None, -2), np.array([4, -1, 4]), np.arange(30) % 3 == 0]
)
def test_getitem_selects_rows_of_all_blocks(rows):
    matrix, dense = make_mixed_matrix(0)
    assert (matrix.binary_mask.sum(), matrix.sparse_mask.sum(), matrix.dense_mask.sum(), matrix.values_per_row) == (
        2,
        300,
        1,
        4,
    )
    assert_matrix_equal(matrix[rows], dense[rows])


@pytest.mark.parametrize("seed", range(8))
def test_select_and_stack_match_dense_arrays(seed):
    (matrix, dense), (other, other_dense) = make_mixed_matrix(seed), make_mixed_matrix(seed + 100)
    indices = np.random.default_rng(seed).permutation(304)[: (2, 100, 304)[seed % 3]]
    features = tuple((*FEATURES, Feature("new"))[index] for index in indices)
    assert_matrix_equal(matrix.select(features), np.pad(dense, ((0, 0), (0, 1)))[:, indices])
    assert_matrix_equal(stack_matrices([matrix, other]), np.vstack([dense, other_dense]))
    assert_matrix_equal(stack_matrices([matrix, Encoder(FEATURES)(other_dense)]), np.vstack([dense, other_dense]))
    assert matrix != other


@pytest.mark.parametrize("count", [3, 300])
def test_builder_encodes_duplicate_tag_once(count):
    builder = MatrixBuilder(tuple(Feature("x", "tag", str(n)) for n in range(count)), 2)
    builder.set_one_hot(np.array([2, -1, 0]), np.array([0, 0, 1, 2]), np.array([0, 0, 1, 1]))
    assert_matrix_equal(builder.build_matrix(), np.eye(count)[[2, 0]])


def test_from_arrays_keeps_sparse_contexts_sparse():
    users = np.random.default_rng(0).integers(100_000, size=100_000)
    contexts = scipy.sparse.coo_array((np.ones(100_000), (np.arange(100_000), users)), (100_000, 100_000))
    log = ClickLog.from_arrays(contexts, users % 5, users % 2, timestamps=users)
    assert log.nbytes < 50 * len(log) and len(list(log)) == 2
    later = log.split(0.5)[1]
    assert (later.contexts(sparse=True) != contexts.tocsr()[later.source_rows]).nnz == 0
    assert later == pickle.loads(pickle.dumps(later)) != log[:50_000]
    assert Encoder(log.features)(contexts) == log.context_matrix


def test_encoder_prefers_exact_category_to_fuzzy_match():
    features = tuple(Feature("x", "category", value) for value in ("", "0150", "1.5", "Oslo", "oslo", "true"))
    cells = ["NA", None, 150, "1.50", "Oslo", "oslo", "OSLO", True]
    encoded = Encoder(features)({"x": np.array(cells, object)})
    assert encoded.to_dense().argmax(axis=1).tolist() == [0, 0, 1, 2, 3, 4, 3, 5]
    assert encoded.select(features[3:4]).to_dense().ravel().tolist() == [0, 0, 0, 0, 1, 1, 1, 0]


@pytest.mark.parametrize("name", ["featur_19", "feature19", "feature_019", "f19", 19])
def test_encoder_rejects_misspelled_feature(name):
    encode = Encoder(make_numbered_features(20, "sparse"))
    with pytest.raises(InputError, match="did you mean 'feature_19'"):
        encode({"feature_1": 1, name: 1})
    assert encode({"feature_1": 1, "feature_99": 1, "user_id": 5}).to_dense().sum() == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda log: {"action_index": log.action_index + 10**6},
        lambda log: {"action_ids": log.action_ids[:3]},
        lambda log: {"pool_index": log.pool_index - 1},
        lambda log: {"pools": Pools(log.pools.starts * 2, log.pools.actions)},
        lambda log: {"stored_rewards": log.rewards[:5]},
        lambda log: {"context_matrix": log.context_matrix[:5]},
        lambda log: {"context_matrix": dataclasses.replace(log.context_matrix, bits=np.ones((50, 1), "u8"))},
        lambda log: {"timestamps": [1]},
    ],
)
def test_click_log_constructor_validates_fields(change):
    log = SyntheticClicks(50, seed=0).log()
    with pytest.raises(InputError):
        dataclasses.replace(log, **change(log))


def test_click_log_arrays_are_read_only():
    log = SyntheticClicks(50, seed=0).log()
    external_index = log.action_index.copy()
    built = dataclasses.replace(log, action_index=external_index)
    external_index[0] = 10**9
    assert built == log
    for candidate in (built, log[::2], pickle.loads(pickle.dumps(log, 4))):
        arrays = (
            candidate.action_index,
            candidate.pool_index,
            *candidate.pools,
            candidate.context_matrix.bits,
            candidate.rewards,
        )
        assert not any(array.flags.writeable for array in arrays)


def test_split_preserves_source_rows(days, small_pieces):
    scan = scan_clicks([days[1], days[0]])
    full_log = scan.collect()
    for events in (full_log, scan, scan_clicks([days[0], days[1], days[0]])):
        later, source = events.split(0.3)[1], events.collect()
        assert source[later.source_rows].context_matrix == later.collect().context_matrix
        assert np.array_equal(pickle.loads(pickle.dumps(later)).source_rows, later.source_rows)
    assert full_log.split(0.5)[0][[1, -1]].source_rows.tolist() == [301, 599]
