"""The SIMD cosine, and the step compiler's indexing and fallback."""

import math
import subprocess
import sys
from fractions import Fraction

import numba
import numpy as np
import pytest

from fastabs import TileCoding
from fastabs._numba.cosine import cos_pi
from fastabs._numba.pipeline import StepCompiler
from fastabs._numba.simd import LANES, load_vector, store_vector


@numba.njit
def compute_cosines(xs, scalars, vectors):
    for i in range(len(xs)):
        scalars[i] = cos_pi(xs[i])
    for i in range(0, len(xs), LANES):
        store_vector(vectors, i, cos_pi(load_vector(xs, i)))


def test_cos_pi_is_accurate_for_large_arguments():
    rng = np.random.default_rng(0)
    xs = np.append(rng.uniform(-1, 1, 500 * LANES) * 10 ** rng.uniform(-3, 9, 500 * LANES), range(-4, 4))
    scalars, vectors = np.empty((2, len(xs)))
    compute_cosines(xs, scalars, vectors)
    expected = [math.cos(math.pi * ((Fraction(x) + 1) % 2 - 1)) for x in xs]
    np.testing.assert_allclose(vectors, expected, rtol=0, atol=6e-16)
    np.testing.assert_array_equal(vectors[-8:], [1, -1] * 4)
    np.testing.assert_array_equal(scalars, vectors)


def mix_elements(matrix, flags, row):
    matrix[row, 1] += matrix[0, row] + matrix[row][-1]
    flags[row] = not flags[0]
    return matrix[1:, 0].sum()


@pytest.mark.parametrize("row", [2, -2])
@pytest.mark.parametrize("order", "CF")
def test_indexing_matches_numpy(order, row):
    actual, expected = ((np.arange(12.0).reshape(3, 4).copy(order), np.zeros(3, bool), row) for _ in range(2))
    assert numba.njit(pipeline_class=StepCompiler)(mix_elements)(*actual) == mix_elements(*expected)
    np.testing.assert_equal(actual, expected)


@pytest.mark.parametrize("index", [-4, 3])
def test_boundscheck_rejects_an_index_past_either_end(index):
    get_item = numba.njit(pipeline_class=StepCompiler, boundscheck=True)(lambda array, i: array[i])
    with pytest.raises(IndexError):
        get_item(np.zeros(3), index)


@pytest.mark.parametrize(
    "removal",
    ["del numba.core.untyped_passes.FixupArgs", "import fastabs._numba.pipeline as pipeline; pipeline.binding = None"],
    ids=["at import", "at compilation"],
)
def test_kernels_fall_back_to_stock_numba_if_an_internal_is_missing(removal, tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    program = f"""
import numba.core.compiler
{removal}
from fastabs import TileCoding
print(TileCoding([0], [1], tilings=2, tiles=2)([0.9]).nonzero()[0].tolist())
"""
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert output.strip() == str(TileCoding([0], [1], tilings=2, tiles=2)([0.9]).nonzero()[0].tolist())
