"""A stable external sort of chunks by time.

The events are partitioned into buckets of consecutive times, and a bucket is sorted whenever it is read.
"""

import threading
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from itertools import pairwise

import numpy as np

from fastabs._utils import progress
from fastabs._utils.errors import InputError
from fastabs._utils.executors import get_worker_count, map_in_order
from fastabs._utils.validation import Ints
from fastabs.clicklog.log import ClickLog, concatenate_logs
from fastabs.clicklog.scanning.chunk_store import ChunkStore, StoredChunk, TimeOrder
from fastabs.io.sizes import get_max_batch_rows
from fastabs.io.times import Times

BUCKET_BYTES = 8 << 20
_BUCKETS_PER_RUN = 4
_MAX_THREADS = 2  # Each thread holds two copies of a run.


def sort_by_time(chunks: Sequence[StoredChunk], workers: int | None) -> Sequence[StoredChunk]:
    orders = [chunk.order for chunk in chunks if chunk.order is not None]
    if not orders:
        return chunks
    if len(orders) < len(chunks):
        raise InputError("logs with times cannot be joined with logs that have none")
    indices = sorted(range(len(chunks)), key=lambda index: orders[index].span[0])
    if all(order.is_sorted for order in orders) and all(
        orders[a] is orders[b] or (orders[a].span[1], a) < (orders[b].span[0], b) for a, b in pairwise(indices)
    ):
        return [chunks[index] for index in indices]  # At most the files were out of order.
    return list(_iter_sorted_chunks(_partition_chunks(chunks, _find_bucket_edges(chunks, orders), workers)))


def _find_bucket_edges(chunks: Sequence[StoredChunk], orders: Sequence[TimeOrder]) -> tuple[Times, Ints]:
    """Return the time and the position of the first event of each bucket except the first."""
    samples, first_position = [], 0
    for chunk, order in zip(chunks, orders, strict=True):
        offsets = order.step * np.arange(len(order.sample)) - chunk.start
        in_range = (offsets >= 0) & (offsets < len(chunk))
        weights = np.full(in_range.sum(), chunk.nbytes / max(1, int(in_range.sum())))
        samples.append((order.sample[in_range], first_position + offsets[in_range], weights))
        first_position += len(chunk)
    times, positions, weights = map(np.concatenate, zip(*samples, strict=True))
    sort_order = times.argsort(kind="stable")
    edges = sort_order[1:][np.diff(weights[sort_order].cumsum() // BUCKET_BYTES) > 0]
    return times[edges], positions[edges]


def _assign_buckets(times: Times, first_position: int, edge_times: Times, edge_positions: Ints) -> Ints:
    indices = edge_times.searchsorted(times)
    if len(edge_times) and len(tied := np.flatnonzero(edge_times.take(indices, mode="clip") == times)):
        # Ties are broken by position: complex numbers compare lexicographically.
        edges = edge_times.searchsorted(edge_times) + 1j * edge_positions
        indices[tied] = edges.searchsorted(indices[tied] + 1j * (first_position + tied), "right")
    return indices


def _iter_runs(chunks: Sequence[StoredChunk]) -> Iterator[tuple[int, list[StoredChunk]]]:
    """Yield (first position, chunks) for groups of chunks, so that a bucket gets many events from each."""
    run, size, first_position = [], 0, 0
    for chunk in chunks:
        run.append(chunk)
        size += chunk.nbytes
        if size >= _BUCKETS_PER_RUN * BUCKET_BYTES or chunk is chunks[-1]:
            yield first_position, run
            run, size, first_position = [], 0, first_position + sum(map(len, run))


def _partition_chunks(
    chunks: Sequence[StoredChunk], edges: tuple[Times, Ints], workers: int | None
) -> list[list[StoredChunk]]:
    store, bucket_count = ChunkStore(memory=BUCKET_BYTES), len(edges[0]) + 1

    def partition_run(run: tuple[int, list[StoredChunk]]) -> list[StoredChunk | None]:
        log = concatenate_logs([chunk.load() for chunk in run[1]])
        assert log.timestamps is not None
        indices = _assign_buckets(log.timestamps, run[0], *edges).astype(np.min_scalar_type(bucket_count))
        bucket_rows = np.split(
            indices.argsort(kind="stable"), np.bincount(indices, minlength=bucket_count).cumsum()[:-1]
        )
        bucket_chunks = [store.add_chunk(log[rows]) if len(rows) else None for rows in bucket_rows]
        advance(len(log))
        return bucket_chunks

    with progress.track_task("Sorting by time", sum(map(len, chunks)), "events") as advance:
        partitions = list(
            map_in_order(partition_run, _iter_runs(chunks), workers=min(get_worker_count(workers), _MAX_THREADS))
        )
    buckets = (
        [chunk for chunk in bucket_chunks if chunk is not None] for bucket_chunks in zip(*partitions, strict=True)
    )
    return [*filter(None, buckets)]


def _iter_sorted_chunks(buckets: list[list[StoredChunk]]) -> Iterator[StoredChunk]:
    locks = [threading.Lock() for _ in buckets]

    @lru_cache(4)
    def sort_bucket(index: int) -> ClickLog:
        return concatenate_logs([chunk.load() for chunk in buckets[index]]).in_time_order()

    def load_bucket(index: int) -> ClickLog:
        with locks[index]:  # Concurrent readers of a bucket sort it only once.
            return sort_bucket(index)

    for index, bucket in enumerate(buckets):
        spans = [chunk.order.span for chunk in bucket if chunk.order is not None]
        event_count, nbytes = sum(map(len, bucket)), sum(chunk.nbytes for chunk in bucket)
        order = TimeOrder((min(spans)[0], max(last for _, last in spans)), True, np.empty(0), 1)
        load_this_bucket = partial(load_bucket, index)
        size = get_max_batch_rows(max(chunk.values_per_row for chunk in bucket))
        for start in range(0, event_count, size):
            yield StoredChunk(load_this_bucket, start, min(start + size, event_count), nbytes / event_count, order)
