"""Parse trajectories from a table with one row per step."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastabs._utils.errors import InputError
from fastabs._utils.validation import Floats, Ints
from fastabs.io.cells import format_list, normalize_column_name
from fastabs.io.parse_options import ParseOptions
from fastabs.rl.core.trajectories import Trajectory

if TYPE_CHECKING:
    from fastabs.io.tables import Table

ColumnNames = str | Sequence[str] | None

_ROLE_PATTERNS = {
    "reward": r"rewards?",
    "action": r"actions?([_ .]?\d+|[\[.].*)?",
    "episode": r"(episode|trajectory)([_ ]?(id|index|number))?",
    "step": r"(time[_ ]?)?step([_ ]?(id|index|number))?",
    "terminated": r"terminated|terminations?|terminals?|dones?",
    "truncated": r"truncated|truncations?|timeouts?",
}
_OBSERVATION_PATTERN = r"(observations?|obs|states?)[\[.].*"
_INDEX_PATTERN = r"|index|unnamed: \d+|__index_level_\d+__"
_NEXT_STATE_PATTERN = r"next[_ .].*|.*[_ .]next"


class ColumnRoles(NamedTuple):
    """The user's column names for each role. A role that is None is matched against `_ROLE_PATTERNS`."""

    state: ColumnNames = None
    action: ColumnNames = None
    reward: str | None = None
    episode: str | None = None
    step: str | None = None
    terminated: str | None = None
    truncated: str | None = None


def read_step_table(
    source: Any, roles: ColumnRoles, options: ParseOptions, needs_action_ids: bool
) -> tuple[list[Trajectory], tuple[str, ...]]:
    """Return the trajectories, and the names of the state variables."""
    from fastabs.io.tables import Table  # Arrow is slow to import.

    named = [name for names in roles if names is not None for name in ([names] if isinstance(names, str) else names)]
    stems = {_get_stem(name) for name in named}
    pattern = "|".join([*_ROLE_PATTERNS.values(), _NEXT_STATE_PATTERN, "t"])

    def is_selected(name: str) -> bool:
        is_default_state = roles.state is None and not _match_columns([name], _INDEX_PATTERN)
        return is_default_state or _get_stem(name) in stems or bool(_match_columns([name], pattern))

    table = _StepTable(Table(source, is_selected, options), roles, needs_action_ids)
    return [table.make_trajectory(rows) for rows in table.split_episodes()], tuple(table.state_names)


class _StepTable:
    def __init__(self, table: Table, roles: ColumnRoles, needs_action_ids: bool) -> None:
        self._needs_action_ids = needs_action_ids
        from fastabs.io.numbers import BOOLEAN_WORDS

        self._table = table
        matches = {role: _find_columns(table.names, role, getattr(roles, role)) for role in _ROLE_PATTERNS}
        if not matches["reward"] and not matches["terminated"]:
            raise InputError(f"the table needs a reward or a terminated column; name one of {format_list(table.names)}")
        self._role_columns = {role: names[0] for role, names in matches.items() if names}
        self._episodes = self._rank_episodes() if matches["episode"] else np.zeros(len(table), np.int64)
        assigned = {name for names in matches.values() for name in names}
        candidates = _find_state_columns(table.names, roles.state, assigned)
        unassigned = [name for name in table.names if name not in assigned and not (roles.state and name in candidates)]
        counters = [name for name in _match_columns(unassigned, "t") if self._is_step_counter(name)]
        self._role_columns = dict(zip(["step"], counters, strict=False)) | self._role_columns
        self.state_names = [name for name in candidates if name not in counters]
        if not self.state_names:
            raise InputError(f"the table has no state column, only {format_list(table.names)}; see state= (--state)")
        hint = "; select the state columns with state= (--state)"
        self._states = np.column_stack([self._parse_floats(name, hint) for name in self.state_names])
        next_names = [_find_next_state_column(table.names, name) for name in self.state_names]
        self._next_states = np.column_stack([*map(self._parse_floats, next_names)]) if all(next_names) else None
        self._rewards, terminated, truncated = (
            table.parse_floats(matches[role][0], BOOLEAN_WORDS) if matches[role] else np.zeros(len(table))
            for role in ("reward", "terminated", "truncated")
        )
        for role, flags in (("terminated", terminated), ("truncated", truncated)):
            is_invalid = ~np.isin(flags, (0, 1)) & ~np.isnan(flags)
            table.check_cells(self._role_columns.get(role, ""), is_invalid, "but must be true or false")
        self._terminated, self._truncated = terminated == 1, truncated == 1
        if self._role_columns.get("terminated", "").lower().startswith("done"):  # `done` includes truncation.
            self._terminated &= ~self._truncated
        actions = {name: self._parse_actions(name) for name in matches["action"]}
        self._step_values = actions | dict.fromkeys(matches["reward"][:1], self._rewards)
        self._actions: Any = np.nan_to_num(np.column_stack([np.empty((len(table), 0)), *actions.values()]))
        if actions and (np.abs(self._actions) < 2**53).all() and not (self._actions % 1).any():
            is_vector = len(actions) > 1 or matches["action"][0].endswith("]")
            self._actions = (self._actions if is_vector else self._actions[:, 0]).astype(np.int64)

    def _parse_floats(self, name: str, hint: str = "") -> Floats:
        values = self._table.parse_floats(name)
        requirement = "but must be a finite number, or a vector of the same length in each row"
        self._table.check_cells(name, ~np.isfinite(values), requirement + hint)
        return values

    def _parse_actions(self, name: str) -> Floats:
        """Named actions are numbered from 0 in sorted order. A missing action is NaN."""
        if self._table.is_numeric(name):
            return self._table.parse_floats(name)
        if self._needs_action_ids:
            raise InputError(f"column {name!r} must hold the environment's action ids, not text")
        codes, texts = self._table.encode_values(name)
        return np.where(codes > 0, np.argsort(np.argsort(texts))[codes] - 1, np.nan)

    def _rank_episodes(self) -> Ints:
        """Numeric ids are in ascending order, and others in order of first occurrence."""
        codes, texts = self._table.encode_values(name := self._role_columns["episode"])
        self._table.check_cells(name, codes == 0, "but must identify an episode")
        _, first_rows, indices = np.unique(codes, return_index=True, return_inverse=True)
        keys = first_rows
        with suppress(ValueError):
            keys = np.array([float(texts[code]) for code in codes[first_rows]])
        return np.lexsort((first_rows, keys)).argsort()[indices]

    def _is_step_counter(self, name: str) -> bool:
        """Whether the column `t` or `T` is a time, and not a state variable such as a temperature."""
        values = self._table.parse_floats(name)
        if len(values) < 2 or not np.isfinite(values).all():
            return False
        if "episode" not in self._role_columns:  # A time increases, and each episode resets it to the same start.
            increments = np.diff(values)[values[1:] > values.min()]
            is_ordered = bool((increments > 0).all())
        else:
            is_same_episode = np.diff(np.sort(self._episodes)) == 0
            increments = np.diff(values[np.lexsort((values, self._episodes))])[is_same_episode]
            is_ordered = bool((np.diff(values[self._episodes.argsort(kind="stable")])[is_same_episode] > 0).all())
        if not len(increments) or (increments <= 0).any():
            return False
        return np.allclose(increments, increments[0]) or (name == "t" and (is_ordered or not (values % 1).any()))

    def split_episodes(self) -> Iterator[Ints]:
        """Return the row indices of each episode, in step order."""
        row_numbers = np.arange(len(self._states))
        step = self._parse_floats(self._role_columns["step"]) if "step" in self._role_columns else row_numbers
        has_episodes = "episode" in self._role_columns
        order = np.lexsort((step, self._episodes)) if has_episodes else row_numbers
        is_boundary = np.diff(self._episodes[order]) != 0 if has_episodes else np.diff(step) <= 0
        for index in np.flatnonzero(~is_boundary & (np.diff(step[order]) == 0))[:1]:
            first, second = map(self._table.locate_row, order[index : index + 2].tolist())
            raise InputError(f"{first} and {second} have the same episode and step")
        # A row with no reward holds the final state of the episode that the row before it ended.
        is_final = np.isnan(self._rewards[order])
        is_boundary |= ((self._terminated | self._truncated)[order][:-1] & ~is_final[1:]) | (
            is_final[:-1] & self._is_at_or_after_end(order)
        )
        is_step = np.empty(len(order), bool)
        is_step[order] = ~(is_final & np.append(is_boundary, True) & ~np.append(True, is_boundary))
        for name, values in self._step_values.items():
            self._table.check_cells(name, is_step & ~np.isfinite(values), "but a step needs a finite value there")
        return iter(np.split(order, np.flatnonzero(is_boundary) + 1))

    def _is_at_or_after_end(self, order: Ints) -> np.ndarray:
        is_done = (self._terminated | self._truncated)[order]
        return is_done[:-1] | np.append(False, is_done[:-2])[: len(is_done) - 1]

    def make_trajectory(self, rows: Ints) -> Trajectory:
        if "terminated" in self._role_columns:
            terminated = bool(self._terminated[rows].any())
        else:
            terminated = not self._truncated[rows].any()
        final_state: Any = None if self._next_states is None else self._next_states[rows[-1]]
        if len(rows) > 1 and np.isnan(self._rewards[rows[-1]]):
            rows, final_state = rows[:-1], self._states[rows[-1]]
        return Trajectory(self._states[rows], self._actions[rows], self._rewards[rows], final_state, terminated)


def _find_columns(names: list[str], role: str, requested: ColumnNames) -> list[str]:
    if requested is not None:
        return _expand_column_names(names, role, requested)
    matches = _match_columns(names, _ROLE_PATTERNS[role])
    if role == "terminated" and len(matches) > 1:
        matches = [name for name in matches if not name.lower().startswith("done")] or matches
    if role != "action" and len(matches) > 1:
        raise InputError(f"both {matches[0]!r} and {matches[1]!r} match the {role} column; select one with {role}=")
    return matches


def _find_state_columns(names: list[str], requested: ColumnNames, assigned: set[str]) -> list[str]:
    if requested is not None:
        return _expand_column_names(names, "state", requested)
    pattern = "|".join([_INDEX_PATTERN, _NEXT_STATE_PATTERN, *_ROLE_PATTERNS.values()])
    excluded = assigned.union(_match_columns(names, pattern))
    return [name for name in _match_columns(names, _OBSERVATION_PATTERN) or names if name not in excluded]


def _expand_column_names(names: list[str], role: str, requested: str | Sequence[str]) -> list[str]:
    """Resolve `requested`, in any letter case if no name matches exactly. A vector or a struct gives all its parts."""
    expanded = []
    for name in [requested] if isinstance(requested, str) else requested:
        pattern = re.escape(name) + ("" if name in names else r"([\[.].*)?")
        matches = [other for other in names if re.fullmatch(pattern, other)] or _match_columns(names, pattern)
        if not matches:
            raise InputError(f"there is no {role} column {name!r}; the columns read are {format_list(names)}")
        expanded += matches
    return expanded


def _get_stem(name: str) -> str:
    return re.split(r"[\[.]", normalize_column_name(name))[0]


def _match_columns(names: list[str], pattern: str) -> list[str]:
    return [name for name in names if re.fullmatch(pattern, name.strip(), re.IGNORECASE)]


def _find_next_state_column(names: list[str], name: str) -> str:
    candidates = [variant for separator in "_ ." for variant in (f"next{separator}{name}", f"{name}{separator}next")]
    return next((candidate for candidate in candidates if candidate in names), "")
