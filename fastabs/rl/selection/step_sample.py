"""A bounded sample of the raw steps of any number of trajectories, by bottom-k sampling.

Each step gets a hash of its state and index, and the steps with the lowest hashes are retained. So the sample
is uniform, mergeable and deterministic. Rare steps have separate quotas: initial steps, terminal steps and
reward changes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastabs._utils.validation import Floats, Ints

type Mask = NDArray[np.bool_]

BLOCK_SIZE = 1024  # Trajectories are processed in blocks, so memory is independent of their length.
UNIFORM_STEPS = 2**14
EVENT_QUOTA = 128
TAIL_LENGTH = 4  # A terminal step is retained with its predecessors, which are the hardest negatives.
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2⁶⁴ over the golden ratio


class StepBlock(NamedTuple):
    """Consecutive steps of a trajectory. `states` has one more row if the state after them is known."""

    states: Floats
    actions: Floats  # (steps, 0) if they are unknown
    rewards: Floats

    def get_slice(self, start: int) -> StepBlock:
        """Return a view of at most BLOCK_SIZE steps from index `start`."""
        stop = start + BLOCK_SIZE
        return StepBlock(self.states[start : stop + 1], self.actions[start:stop], self.rewards[start:stop])


class Steps(NamedTuple):
    """Steps sorted by trajectory, then by time index."""

    states: Floats
    next_states: Floats
    has_next: Mask
    actions: Floats
    previous_actions: Floats  # NaN at the first step
    rewards: Floats
    previous_rewards: Floats  # At the first step, its own reward.
    ends: Mask
    trajectories: Ints
    times: Ints
    remaining_steps: Ints  # after this one, or -1 if the trajectory was truncated
    hashes: Floats
    tail_hashes: Floats  # the hash of the terminal step within TAIL_LENGTH steps, or infinity

    def select_rows(self, selected: Ints | Mask) -> Steps:
        return Steps._make(field[selected] for field in self)


def append_block(previous_steps: Steps | None, block: StepBlock, trajectory_index: int) -> Steps:
    """Return `previous_steps` extended by `block`, for the trajectory with `trajectory_index`."""
    count, start = len(block.rewards), 0 if previous_steps is None else previous_steps.times[-1] + 1
    indices = np.arange(count)
    states, times = block.states[:count].copy(), start + indices
    previous_rewards = np.append(
        block.rewards[0] if previous_steps is None else previous_steps.rewards[-1], block.rewards[:-1]
    )
    previous_action = np.full(block.actions.shape[1], np.nan) if previous_steps is None else previous_steps.actions[-1]
    steps = Steps(
        states=states,
        next_states=block.states[np.minimum(indices + 1, len(block.states) - 1)],
        has_next=indices + 1 < len(block.states),
        actions=block.actions.copy(),
        previous_actions=np.vstack([previous_action, block.actions[:-1]]),
        rewards=block.rewards.copy(),
        previous_rewards=previous_rewards,
        ends=np.zeros(count, bool),
        trajectories=np.zeros(count, np.int64),
        times=times,
        remaining_steps=np.full(count, -1),
        hashes=_hash_steps(states, times + (trajectory_index << 32)),
        tail_hashes=np.full(count, np.inf),
    )
    return steps if previous_steps is None else _limit_steps(_concatenate_steps([previous_steps, steps]))


class StepSample:
    """The step sample of all finished trajectories."""

    def __init__(self) -> None:
        self.trajectories = 0
        self._parts: list[Steps] = []
        self._row_count = 0

    def add_trajectory(self, steps: Steps, terminated: bool) -> None:
        if terminated:
            steps.ends[-1], steps.tail_hashes[-TAIL_LENGTH:] = True, steps.hashes[-1]
            steps.remaining_steps[:] = steps.times[-1] - steps.times
        self._append_steps(steps, 1)

    def merge(self, other: StepSample) -> None:
        if other.trajectories:
            self._append_steps(other.get_steps(), other.trajectories)

    def get_steps(self) -> Steps:
        return _subsample_steps(_concatenate_steps(self._parts))

    def _append_steps(self, steps: Steps, trajectory_count: int) -> None:
        self._parts.append(steps._replace(trajectories=steps.trajectories + self.trajectories))
        self.trajectories += trajectory_count
        self._row_count += len(steps.times)
        if self._row_count > 2 * UNIFORM_STEPS:
            self._parts = [self.get_steps()]
            self._row_count = len(self._parts[0].times)


def select_lowest_hashes(hashes: Floats, eligible: Mask, count: int) -> Mask:
    """Return a mask of the `count` eligible rows with the lowest hashes, or of all if there are fewer."""
    rows, selected = np.flatnonzero(eligible), np.zeros(len(hashes), bool)
    if len(rows) > count:
        row_hashes = hashes[rows]
        threshold = np.partition(row_hashes, count - 1)[count - 1]
        rows = np.concatenate([rows[row_hashes < threshold], rows[row_hashes == threshold]])[:count]
    selected[rows] = True
    return selected


def sample_stratified_rows(steps: Steps, eligible: Mask, count: int) -> Ints:
    """Return at most `count` eligible rows, stratified by trajectory and sorted by weighted hash."""
    rows = np.flatnonzero(eligible)
    trajectory_ids = steps.trajectories[rows]
    return rows[np.argsort(steps.hashes[rows] * np.bincount(trajectory_ids)[trajectory_ids])[:count]]


def select_uniform_sample(steps: Steps) -> Mask:
    return select_lowest_hashes(steps.hashes, np.ones(len(steps.hashes), bool), UNIFORM_STEPS)


def select_tail_steps(steps: Steps) -> Mask:
    return select_lowest_hashes(steps.tail_hashes, np.isfinite(steps.tail_hashes), EVENT_QUOTA * TAIL_LENGTH)


def _subsample_steps(steps: Steps, keep_last: int = 0) -> Steps:
    if len(steps.times) <= UNIFORM_STEPS:
        return steps
    is_retained = (
        select_uniform_sample(steps)
        | select_tail_steps(steps)
        | select_lowest_hashes(steps.hashes, steps.times == 0, EVENT_QUOTA)
    )
    is_retained |= select_lowest_hashes(steps.hashes, steps.rewards != steps.previous_rewards, 2 * EVENT_QUOTA)
    is_retained[len(is_retained) - keep_last :] = True
    return steps.select_rows(is_retained)


def _limit_steps(steps: Steps) -> Steps:
    return _subsample_steps(steps, TAIL_LENGTH) if len(steps.times) > 1.25 * UNIFORM_STEPS else steps


def _concatenate_steps(parts: Sequence[Steps]) -> Steps:
    if len({part.actions.shape[1] for part in parts}) > 1:  # Actions are used only if every step has one.
        parts = [part._replace(actions=part.actions[:, :0], previous_actions=part.actions[:, :0]) for part in parts]
    return Steps._make(np.concatenate(fields) for fields in zip(*parts, strict=True))


def _hash_steps(states: Floats, step_ids: Ints) -> Floats:
    # Hash as float32, so that a table saved with fewer digits gives the same sample.
    with np.errstate(over="ignore"):
        bits = states.astype(np.float32).view(np.uint32)
    mixed = bits @ np.arange(1, 2 * states.shape[1], 2, dtype=np.uint64) * _HASH_MULTIPLIER + step_ids.astype(np.uint64)
    for _ in range(2):
        mixed = (mixed ^ mixed >> np.uint64(32)) * _HASH_MULTIPLIER
    return mixed / 2.0**64
