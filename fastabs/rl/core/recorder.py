"""Convert the compiled loop's recording buffers to trajectories."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastabs._utils.validation import Ints
from fastabs.rl.core.spaces import Spaces
from fastabs.rl.core.trajectories import Trajectory

_BUFFER_VALUES = 2**17  # The buffers stay in the L2 cache until they are copied.


class Recorder:
    """Holds a `LoopState`'s observation, action, reward and final state `buffers`, of `capacity` rows."""

    def __init__(self, record: list[Trajectory] | None, spaces: Spaces) -> None:
        self.capacity = 0 if record is None else _BUFFER_VALUES // spaces.n_variables + 1
        observations, final_states = np.empty((2, self.capacity, spaces.n_variables))
        self.buffers: tuple[Any, ...] = (
            observations,
            np.empty((self.capacity, len(spaces.action_vector) or 1)),
            np.empty(self.capacity),
            final_states,
        )
        self._record, self._spaces = record, spaces
        # The recorded steps of the unfinished episode, and their count.
        self._pending_chunks: list[list[np.ndarray]] = []
        self._pending_steps = 0

    def flush(self, steps: Ints, terminated: NDArray[np.bool_]) -> None:
        """Drain the buffers. `steps` covers each episode in them, and `terminated` each completed one."""
        if self._record is None:
            return
        total_steps = int(steps.sum())
        states, actions, rewards = (column[: total_steps - self._pending_steps] for column in self.buffers[:3])
        self._pending_chunks.append([states.copy(), self._spaces.format_recorded_actions(actions), rewards.copy()])
        start = 0
        if len(terminated):
            states, actions, rewards = (
                np.concatenate(chunks) if len(chunks) > 1 else chunks[0]
                for chunks in zip(*self._pending_chunks, strict=True)
            )
            final_states = self.buffers[3][: len(terminated)].copy()
            for end, final_state, is_terminated in zip(
                steps.cumsum().tolist(), final_states, terminated.tolist(), strict=False
            ):
                self._record.append(
                    Trajectory(states[start:end], actions[start:end], rewards[start:end], final_state, is_terminated)
                )
                start = end
            self._pending_chunks = [[states[start:], actions[start:], rewards[start:]]]
        self._pending_steps = total_steps - start
