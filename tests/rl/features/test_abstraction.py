import numpy as np
import pytest

from fastabs import Abstraction, Angles, InputError

STATES = np.random.default_rng(0).normal(size=(6, 4))
MATRIX = np.array([[1, 0, -1, 0], [0, 0, 0, 0], [0.5, 2, 3, 4]])


@pytest.mark.parametrize(
    ("project", "expected"),
    [
        ([3, 0], STATES[:, [3, 0]]),
        (MATRIX, STATES @ MATRIX.T),
        (np.asfortranarray(MATRIX), STATES @ MATRIX.T),
        (Angles([(1, 2)], [0]), np.column_stack([np.arctan2(STATES[:, 2], STATES[:, 1]), STATES[:, 0]])),
        (lambda states: states.sum(axis=1), STATES.sum(axis=1, keepdims=True)),
    ],
)
def test_projection_matches_numpy(project, expected):
    abstraction = Abstraction("some", project, -20, 20)
    np.testing.assert_allclose(abstraction(STATES), expected)
    np.testing.assert_allclose(abstraction(STATES[2]), expected[2])
    assert abstraction.basis(2).size == 3 ** expected.shape[1]


def test_abstraction_rejects_nan_in_unused_variable():
    abstraction = Abstraction("first", [0], 0, 1)
    assert abstraction([0.5, 1]) == [0.5]
    for states in ([0.5, np.nan], [[0.5, np.nan]]):
        with pytest.raises(InputError, match="is nan"):
            abstraction(states)


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: Abstraction("a", [4], 0, 1)(STATES), "at least 5 variables, not 4"),
        (lambda: Abstraction("a", np.eye(3), 0, 1)(STATES), "3 variables, not 4"),
        (lambda: Abstraction("a", lambda s: s, [0, 0], [1, 1])(STATES), "projection of 'a' must have shape"),
        (lambda: Abstraction("a", lambda s: s[:, 0] * np.nan, 0, 1)(STATES), "must be finite"),
        (lambda: Abstraction("a", [-1], 0, 1), "an index"),
        (lambda: Abstraction("a", [0.5], 0, 1), "an index"),
        (lambda: Abstraction("a", [], 0, 1), "project must be"),
        (lambda: Abstraction("a", [0, 1], [0], [1]), r"low must have shape \(2,\)"),
        (lambda: Abstraction("a", [0], 0, 1, actions=[1, 1]), "distinct"),
    ],
)
def test_abstraction_rejects_invalid_input(invalid_call, message):
    with pytest.raises(InputError, match=message):
        invalid_call()
