"""Projection of contexts to goals, and the first argmax over a pool of bias[a] + weights[a]·goal.

Goals have shape (components, events).
"""

cimport cython
from libc.math cimport INFINITY, asinh, isfinite
from libc.stdint cimport int32_t, int64_t, uint8_t

from fastabs_ext.processor cimport SIMD_WIDTH, Vectorised, add_scaled, align_pointer, dot

import numpy as np

cdef enum:
    TILE = 32  # Events with the same pool that are scored together with SIMD.
    MIN_RUN_LENGTH = 4

ctypedef fused ActionIndex:
    int32_t
    int64_t


cdef Vectorised sum_subsets(const double* weights, Py_ssize_t prefix_size, double* table) noexcept nogil:
    """Extend a table of subset sums over a byte's lower bits with the subsets that include the next bit."""
    cdef Py_ssize_t row, k
    cdef double step[SIMD_WIDTH]
    for k in range(SIMD_WIDTH):
        step[k] = weights[k]
    for row in range(prefix_size):
        for k in range(SIMD_WIDTH):
            table[(prefix_size + row) * SIMD_WIDTH + k] = table[row * SIMD_WIDTH + k] + step[k]


cdef Vectorised add_table_lookups(
    const uint8_t* row, Py_ssize_t stride, Py_ssize_t size, const double* table, Py_ssize_t components,
    Py_ssize_t events, double* out,
) noexcept nogil:
    cdef Py_ssize_t event, byte, k
    cdef double goal[SIMD_WIDTH]
    cdef const double* table_row
    for event in range(events):
        for k in range(SIMD_WIDTH):
            goal[k] = 0
        for byte in range(size):
            table_row = table + (256 * byte + row[event * stride + byte]) * SIMD_WIDTH
            for k in range(SIMD_WIDTH):
                goal[k] += table_row[k]
        for k in range(components):
            out[k * events + event] += goal[k]


def add_bit_products(const uint8_t[:, ::1] context_bytes, const double[:, :] weights, double[:, ::1] out):
    """out += weights @ contextsᵀ, with a 256-entry lookup table per byte, SIMD_WIDTH components at a time."""
    cdef Py_ssize_t size = (weights.shape[1] + 7) // 8, group, j, components, bit, k
    cdef double[::1] buffer = np.empty((256 * size + 1) * SIMD_WIDTH)
    cdef double* table = align_pointer(&buffer[0])
    cdef double column[SIMD_WIDTH]
    with nogil:
        for group in range((weights.shape[0] + SIMD_WIDTH - 1) // SIMD_WIDTH):
            j = group * SIMD_WIDTH
            components = min(<Py_ssize_t>SIMD_WIDTH, weights.shape[0] - j)
            for bit in range(weights.shape[1]):
                for k in range(SIMD_WIDTH):
                    column[k] = weights[j + k, bit] if k < components else 0
                    table[256 * SIMD_WIDTH * (bit >> 3) + k] = 0
                sum_subsets(column, 1 << (bit & 7), table + 256 * SIMD_WIDTH * (bit >> 3))
            add_table_lookups(
                &context_bytes[0, 0], context_bytes.shape[1], size, table, components, out.shape[1], &out[j, 0]
            )


def add_entry_products(
    const int64_t[::1] starts,
    const int32_t[::1] columns,
    const double[::1] values,
    const double[:, :] weights,
    double[:, ::1] out,
):
    """out += weights @ contextsᵀ, for contexts in CSR format."""
    cdef Py_ssize_t j, event, entry
    with nogil:
        for j in range(weights.shape[0]):
            for event in range(starts.shape[0] - 1):
                for entry in range(starts[event], starts[event + 1]):
                    out[j, event] += weights[j, columns[entry]] * values[entry]


cdef struct Terms:
    const double* weights
    const double* bias
    Py_ssize_t components


cdef inline double compute_score(
    Terms terms, Py_ssize_t action, const double* goal, Py_ssize_t stride
) noexcept nogil:
    cdef double score = terms.bias[action]
    cdef Py_ssize_t j
    for j in range(terms.components):
        score += terms.weights[action * terms.components + j] * goal[j * stride]
    return score


cdef inline int32_t find_best_action(
    Terms terms, const int32_t* pool, Py_ssize_t size, const double* goal, Py_ssize_t stride
) noexcept nogil:
    cdef int32_t best = pool[0]
    cdef double score, best_score = -INFINITY
    cdef Py_ssize_t position
    for position in range(size):
        score = compute_score(terms, pool[position], goal, stride)
        best = pool[position] if score > best_score else best
        best_score = score if score > best_score else best_score
    return best


cdef Vectorised find_best_actions_in_tile(
    Terms terms, const int32_t* pool, Py_ssize_t size, const double* goals, Py_ssize_t stride, int32_t* out
) noexcept nogil:
    """`find_best_action` for TILE consecutive events."""
    cdef double scores[TILE]
    cdef double best_scores[TILE]
    cdef Py_ssize_t best[TILE]
    cdef Py_ssize_t position, index, j, event, action
    for event in range(TILE):
        best[event], best_scores[event] = 0, -INFINITY
    for position in range(size):
        action = pool[position]
        for event in range(TILE):
            scores[event] = terms.bias[action]
        for j in range(terms.components):
            add_scaled(scores, terms.weights[action * terms.components + j], goals + j * stride, TILE)
        # Positions increase, so a maximum replaces a conditional, which would compile to a masked store.
        for event in range(TILE):
            index = position if scores[event] > best_scores[event] else 0
            best[event] = index if index > best[event] else best[event]
            best_scores[event] = scores[event] if scores[event] > best_scores[event] else best_scores[event]
    for event in range(TILE):
        out[event] = pool[best[event]]


cdef inline void find_top_k(
    Terms terms, const ActionIndex* pool, Py_ssize_t size, const double* goal, Py_ssize_t stride,
    Py_ssize_t count, int64_t* top, double* scores,
) noexcept nogil:
    """Write the `count` best positions in `pool` to `top`, stably sorted, and their scores to `scores`."""
    cdef Py_ssize_t position, index
    cdef double score
    for position in range(size):
        score, index = compute_score(terms, pool[position], goal, stride), min(position, count)
        while index > 0 and score > scores[index - 1]:
            if index < count:
                top[index], scores[index] = top[index - 1], scores[index - 1]
            index -= 1
        if index < count:
            top[index], scores[index] = position, score


def choose_actions(
    const double[:, ::1] goals,
    const double[:, ::1] weights,
    const double[::1] bias,
    const int64_t[::1] starts,
    const int32_t[::1] pool_actions,
    const int32_t[::1] pool_index,
    int32_t[::1] out,
):
    cdef Terms terms = Terms(&weights[0, 0], &bias[0], weights.shape[1])
    cdef Py_ssize_t events = out.shape[0], first = 0, run_length, size
    cdef const int32_t* pool
    with nogil:
        while first < events:
            pool, run_length = &pool_actions[starts[pool_index[first]]], 1
            size = starts[pool_index[first] + 1] - starts[pool_index[first]]
            while (
                first + TILE <= events
                and run_length < TILE
                and pool_index[first + run_length] == pool_index[first]
            ):
                run_length += 1
            if run_length >= MIN_RUN_LENGTH:  # Outputs past `run_length` are overwritten by later iterations.
                find_best_actions_in_tile(terms, pool, size, &goals[0, first], events, &out[first])
                first += run_length
            else:
                out[first] = find_best_action(terms, pool, size, &goals[0, first], events)
                first += 1


def rank_pools(
    const double[:, ::1] goals,
    const double[:, ::1] weights,
    const double[::1] bias,
    const int64_t[::1] starts,
    const int32_t[::1] pool_actions,
    const int32_t[::1] pool_index,
    int64_t[:, ::1] top_indices,
    double[:, ::1] scores,
):
    """`find_top_k` for each event, as indices into `pool_actions`. Surplus columns are not written."""
    cdef Terms terms = Terms(&weights[0, 0], &bias[0], weights.shape[1])
    cdef Py_ssize_t events = top_indices.shape[0], count = top_indices.shape[1], event, first, size, index
    with nogil:
        for event in range(events):
            first = starts[pool_index[event]]
            size = starts[pool_index[event] + 1] - first
            find_top_k(
                terms, &pool_actions[first], size, &goals[0, event], events, count,
                &top_indices[event, 0], &scores[event, 0]
            )
            for index in range(min(count, size)):
                top_indices[event, index] += first


def score_pools(
    const double[:, ::1] goals,
    const double[:, ::1] weights,
    const double[::1] bias,
    const int64_t[::1] starts,
    const int32_t[::1] pool_actions,
    const int32_t[::1] pool_index,
    double[:, ::1] scores,
):
    """Write each event's scores in pool order. Columns past a pool's size are not written."""
    cdef Terms terms = Terms(&weights[0, 0], &bias[0], weights.shape[1])
    cdef Py_ssize_t events = scores.shape[0], event, first, entry
    with nogil:
        for event in range(events):
            first = starts[pool_index[event]]
            for entry in range(first, starts[pool_index[event] + 1]):
                scores[event, entry - first] = compute_score(
                    terms, pool_actions[entry], &goals[0, event], events
                )


cdef Vectorised add_products(
    const double* matrix, Py_ssize_t rows, const double* vector, Py_ssize_t size, double* out
) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(rows):
        out[j] += dot(matrix + j * size, vector, size)


cdef Vectorised write_similarities(
    const double* z, Py_ssize_t size, const double* points, Py_ssize_t count, double* out
) noexcept nogil:
    cdef Py_ssize_t j, point
    for point in range(count):
        out[point] = 1
    for j in range(size):
        for point in range(count):
            out[point] += (z[j] - points[j * count + point]) * (z[j] - points[j * count + point])
    for point in range(count):
        out[point] = 1 / out[point]


@cython.final
cdef class Similarities:
    """Cauchy kernel between one context and the landmarks, which are the columns of `points`."""

    cdef const int64_t[::1] columns
    cdef const double[::1] centre, scale
    cdef const double[:, ::1] metric, points

    def __cinit__(self, columns, centre, scale, metric, points):
        self.columns, self.centre, self.scale, self.metric, self.points = columns, centre, scale, metric, points

    def prepend_similarities(self, const double[::1] context):
        """Return 1 / (1 + ‖z − point‖²) for each point, followed by `context`."""
        cdef Py_ssize_t size = self.points.shape[0], count = self.points.shape[1], i
        cdef bytearray scratch = bytearray(8 * size)
        cdef double* z = <double*><char*>scratch
        result = np.empty(count + context.shape[0])
        cdef double[::1] out = result
        for i in range(self.columns.shape[0]):
            add_scaled(
                z, asinh((context[self.columns[i]] - self.centre[i]) / self.scale[i]), &self.metric[i, 0], size
            )
        write_similarities(z, size, &self.points[0, 0], count, &out[0])
        for i in range(context.shape[0]):
            out[count + i] = context[i]
        return result


@cython.final
cdef class Ranker:
    """Scores and ranks actions for one context. It caches the model's memoryviews to cut the call overhead.

    Each method returns whether the goal is finite, which is False if the context contains NaN or infinity.
    """

    cdef const double[:, ::1] goal_map, weights
    cdef const double[::1] offset, bias
    cdef Terms terms

    def __cinit__(self, goal_map, offset, weights, bias):
        self.goal_map, self.offset, self.weights, self.bias = goal_map, offset, weights, bias
        self.terms = Terms(&self.weights[0, 0], &self.bias[0], self.weights.shape[1])

    cdef bint project_context(self, const double* context, double* goal) noexcept nogil:
        cdef Py_ssize_t j, size = self.goal_map.shape[1]
        for j in range(self.terms.components):
            goal[j] = self.offset[j]
        add_products(&self.goal_map[0, 0], self.terms.components, context, size, goal)
        if self.terms.components:
            return isfinite(goal[0])
        for j in range(size):
            if not isfinite(context[j]):
                return False
        return True

    def rank(self, const double[::1] context, const int64_t[::1] pool, int64_t[::1] top):
        """Write the highest-scoring positions in `pool` to `top`."""
        cdef bytearray scratch = bytearray(8 * (self.terms.components + top.shape[0]))
        cdef double* goal = <double*><char*>scratch
        if not self.project_context(&context[0], goal):
            return False
        with nogil:
            find_top_k(
                self.terms, &pool[0], pool.shape[0], goal, 1, top.shape[0], &top[0], goal + self.terms.components
            )
        return True

    def score(self, const double[::1] context, const int64_t[::1] pool, double[::1] scores):
        """Write the score of each action in `pool` to `scores`."""
        cdef bytearray scratch = bytearray(8 * self.terms.components)
        cdef double* goal = <double*><char*>scratch
        cdef Py_ssize_t position
        if not self.project_context(&context[0], goal):
            return False
        with nogil:
            for position in range(pool.shape[0]):
                scores[position] = compute_score(self.terms, pool[position], goal, 1)
        return True
