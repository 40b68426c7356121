"""Kernels that format events as Webscope text."""

from typing import NamedTuple

import numpy as np

from fastabs._numba.decorators import helper, no_nrt_kernel
from fastabs._numba.random import RandomState, integer


class StringTable(NamedTuple):
    """Entry k is `text[starts[k]:starts[k + 1]]`."""

    text: np.ndarray
    starts: np.ndarray


class EventArrays(NamedTuple):
    times: np.ndarray
    action_index: np.ndarray
    clicks: np.ndarray
    flags: np.ndarray  # R6B's features, a byte each.
    millionths: np.ndarray  # R6A's features, in fixed point.
    pool_index: np.ndarray
    pool_starts: np.ndarray
    pool_members: np.ndarray


@helper
def _write_integer(out: np.ndarray, position: int, number: int, width: int) -> int:
    """Write `number`, zero-padded to `width` digits, and return the new position."""
    remaining, digit_count = np.uint64(number), 1
    while remaining >= np.uint64(10):
        remaining, digit_count = remaining // np.uint64(10), digit_count + 1
    remaining, digit_count = np.uint64(number), max(digit_count, width)
    for index in range(digit_count - 1, -1, -1):
        out[np.uint64(position + index)] = np.uint64(48) + remaining % np.uint64(10)
        remaining //= np.uint64(10)
    return position + digit_count


@helper
def _write_string(out: np.ndarray, position: int, table: StringTable, entry: int) -> int:
    start, stop = table.starts[entry], table.starts[entry + 1]
    for offset in range(stop - start):
        out[np.uint64(position + offset)] = table.text[np.uint64(start + offset)]
    return position + stop - start


@helper
def _shuffle_range(items: np.ndarray, first: int, stop: int, random: RandomState) -> None:
    for last in range(stop - 1, first, -1):
        other = first + integer(random, last - first + 1)
        items[last], items[other] = items[other], items[last]


@no_nrt_kernel
def write_lines(
    events: EventArrays,
    prefixes: StringTable,
    pool_entries: StringTable,
    shuffle_pools: bool,
    random: RandomState,
    order: np.ndarray,
    out: np.ndarray,
) -> int:
    """Fill `out` and return the byte count. `order` is a scratch buffer for a pool or a row of features.

    `prefixes` has " id click |user" at 2 * action + click. `pool_entries` has each action's text in a pool.
    """
    position, pool_start, pool_bytes = 0, 0, 0
    for event in range(len(events.times)):
        position = _write_integer(out, position, events.times[event], 1)
        position = _write_string(out, position, prefixes, 2 * events.action_index[event] + events.clicks[event])

        count = 0
        for column in range(events.flags.shape[1]):
            order[count] = column
            count += events.flags[event, column]
        _shuffle_range(order, 1, count, random)
        for index in range(count):
            out[position] = ord(" ")
            position = _write_integer(out, position + 1, order[index] + 1, 1)

        width = events.millionths.shape[1]
        for index in range(width):
            column = (index + 1) % width  # The constant comes last.
            out[position] = ord(" ")
            position = _write_integer(out, position + 1, column + 1, 1)
            out[position] = ord(":")
            position = _write_integer(out, position + 1, events.millionths[event, column] // 1_000_000, 1)
            out[position] = ord(".")
            position = _write_integer(out, position + 1, events.millionths[event, column] % 1_000_000, 6)

        pool, start = events.pool_index[event], position
        if event and pool == events.pool_index[event - 1] and not shuffle_pools:
            for offset in range(pool_bytes):
                out[np.uint64(position + offset)] = out[np.uint64(pool_start + offset)]
            position += pool_bytes
        else:
            count = events.pool_starts[pool + 1] - events.pool_starts[pool]
            for index in range(count):
                order[index] = events.pool_members[events.pool_starts[pool] + index]
            _shuffle_range(order, 0, count * shuffle_pools, random)
            for index in range(count):
                position = _write_string(out, position, pool_entries, order[index])
        pool_start, pool_bytes = start, position - start
        out[position] = ord("\n")
        position += 1
    return position
