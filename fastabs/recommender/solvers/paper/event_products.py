"""Forward and transposed passes of the full quadratic model over events in memory.

Events are sorted by action. For a context c with logged action a, the value is cᵀ cc c + c·ca[:, a] + aa[a].
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations_with_replacement, pairwise

import numpy as np

from fastabs._utils.validation import Floats
from fastabs.clicklog.feature_matrix import FeatureMatrix
from fastabs.clicklog.ids import Ids, Indices, find_ids
from fastabs.clicklog.log import ClickLog

_BLOCK_ELEMENTS = 1 << 15
_BITS_OF_BYTE = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little") * 1.0


@dataclass(frozen=True, eq=False)
class DistinctEvents:
    """Unique (context, action) pairs, with their event counts and reward sums divided by the log's length."""

    contexts: FeatureMatrix
    actions: Indices
    fractions: Floats
    rewards: Floats

    @classmethod
    def from_log(cls, log: ClickLog, action_ids: Ids) -> DistinctEvents:
        matrix, actions = log.context_matrix, find_ids(log.action_ids, action_ids)[log.action_index]
        if matrix.binary_mask.all():  # Sorting by hash makes equal rows adjacent; collisions are not merged.
            key = np.zeros(len(log), np.uint64)
            for word in matrix.bits.T:
                key = (key ^ word ^ (key >> np.uint64(29))) * np.uint64(0x9E3779B97F4A7C15)
            order = np.argsort(actions.astype(np.uint64) << np.uint64(40) | key >> np.uint64(24))
            differs = np.diff(actions[order]).astype(bool) | np.diff(matrix.bits[order], axis=0).any(axis=1)
            group_starts = np.flatnonzero(np.append(True, differs))
        else:
            order, group_starts = np.argsort(actions, kind="stable"), np.arange(len(log))
        rewards = np.add.reduceat(log.stored_rewards[order].astype(np.float64), group_starts)
        counts = np.diff(group_starts, append=len(log))
        return cls(matrix[order[group_starts]], actions[order[group_starts]], counts / len(log), rewards / len(log))


class DensePass:
    """Matrix products over blocks of one action. `columns` is (features, rows)."""

    def __init__(self, columns: Floats, actions: Indices) -> None:
        self._columns, self._actions = columns, actions
        action_starts = np.flatnonzero(np.diff(actions)) + 1
        block_starts = np.arange(0, len(actions), max(256, _BLOCK_ELEMENTS // max(1, len(columns))))
        self._boundaries = np.unique(np.concatenate([action_starts, block_starts, [len(actions)]])).tolist()

    def _iter_blocks(self) -> Iterator[tuple[slice, int, Floats]]:
        for start, stop in pairwise(self._boundaries):
            yield slice(start, stop), self._actions[start], self._columns[:, start:stop]

    def predict_values(self, cc: Floats, ca: Floats) -> Floats:
        out = np.empty(len(self._actions))
        for rows, action, block in self._iter_blocks():
            out[rows] = np.einsum("ij,ij->j", cc @ block, block) + ca[:, action] @ block
        return out

    def add_transposed(self, values: Floats, cc: Floats, ca: Floats) -> None:
        for rows, action, block in self._iter_blocks():
            cc += block * values[rows] @ block.T
            ca[:, action] += block @ values[rows]


class BitPass:
    """Table lookups: about p² / 128 per row, where a matrix product takes p² multiply-adds."""

    def __init__(self, matrix: FeatureMatrix, actions: Indices) -> None:
        size = len(matrix.features)
        self._bytes = np.ascontiguousarray(matrix.bits.view(np.uint8)[:, : -(-size // 8)].T)
        self._actions = actions
        self._spans = [slice(start, start + 8) for start in range(0, size, 8)]
        self._bits = [np.ascontiguousarray(_BITS_OF_BYTE[:, : size - span.start]) for span in self._spans]
        self._pairs = list(combinations_with_replacement(range(len(self._spans)), 2))

    def predict_values(self, cc: Floats, ca: Floats) -> Floats:
        from fastabs.recommender.solvers.paper import kernels

        out = np.zeros(len(self._actions))
        for i, j in self._pairs:
            block = cc[self._spans[i], self._spans[j]] * (1 if i == j else 2)
            table = self._bits[i] @ block @ self._bits[j].T
            kernels.gather_from_table(table.ravel(), self._bytes[i], self._bytes[j], out)
        for span, bits, column in zip(self._spans, self._bits, self._bytes, strict=True):
            kernels.gather_from_table((ca[span].T @ bits.T).ravel(), self._actions, column, out)
        return out

    def add_transposed(self, values: Floats, cc: Floats, ca: Floats) -> None:
        from fastabs.recommender.solvers.paper import kernels

        for i, j in self._pairs:
            table = np.zeros((256, 256))
            kernels.scatter_to_table(values, self._bytes[i], self._bytes[j], table.ravel())
            block = self._bits[i].T @ table @ self._bits[j]
            cc[self._spans[i], self._spans[j]] += block
            if i != j:
                cc[self._spans[j], self._spans[i]] += block.T
        for span, bits, column in zip(self._spans, self._bits, self._bytes, strict=True):
            table = np.zeros((ca.shape[1], 256))
            kernels.scatter_to_table(values, self._actions, column, table.ravel())
            ca[span] += (table @ bits).T
