"""A bounded random sample of a log's events (bottom-k sampling), which merges across chunks."""

import numpy as np

from fastabs.clicklog.event_hashes import Hashes
from fastabs.clicklog.log import ClickLog, concatenate_logs
from fastabs.off_policy.blocks import Block

_MAX_KEY = np.iinfo(np.uint64).max


class Sample:
    """The `capacity` events with the smallest keys. A block without keys gets random ones."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._max_key = capacity, _MAX_KEY
        self._blocks: list[tuple[ClickLog, Hashes]] = []

    def add(self, block: Block) -> None:
        keys = block.keys
        if keys is None:  # Seeded by the content, since the parts of a scan do not know their offsets.
            seed = [int.from_bytes(b"fastabs"), block.start, *block.events.action_index[:64].tolist()]
            keys = np.random.PCG64(seed).random_raw(len(block.events))
        if len(keys) > self._capacity and self._max_key == _MAX_KEY:
            self._max_key = np.partition(keys, self._capacity - 1)[self._capacity - 1]
        rows = np.flatnonzero(keys <= self._max_key)
        self._blocks.append((block.events, keys) if len(rows) == len(keys) else (block.events[rows], keys[rows]))
        self._drop_excess()

    def merge(self, other: Sample) -> None:
        self._blocks += other._blocks
        self._drop_excess()

    def _drop_excess(self) -> None:
        if sum(len(keys) for _, keys in self._blocks) <= 3 * self._capacity:
            return
        all_keys = np.concatenate([keys for _, keys in self._blocks])
        self._max_key = np.partition(all_keys, self._capacity - 1)[self._capacity - 1]
        selections = ((events, keys, np.flatnonzero(keys <= self._max_key)) for events, keys in self._blocks)
        self._blocks = [(events[rows], keys[rows]) for events, keys, rows in selections]

    def get_block(self) -> Block:
        """Return the sampled events in the order of their keys, so that any prefix is a random sample too."""
        keys = np.concatenate([keys for _, keys in self._blocks])
        order = keys.argsort()[: self._capacity]
        return Block(concatenate_logs([events for events, _ in self._blocks])[order], keys=keys[order])
