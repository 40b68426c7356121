"""Load trajectories from a list, a table, a file, or a data set in Minari's layout."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fastabs._utils.errors import InputError
from fastabs._utils.validation import as_float_array
from fastabs.io.parse_options import ParseOptions
from fastabs.rl.core.step_tables import ColumnRoles, read_step_table
from fastabs.rl.core.trajectories import Trajectory

NamedTrajectories = tuple[list[Trajectory], tuple[str, ...] | None]
_MINARI_FIELDS = ("observations", "actions", "rewards", "terminations")
_JPEG_MAGIC = b"\xff\xd8\xff\xe0"


def load_trajectories(
    source: Any, roles: ColumnRoles, *, needs_action_ids: bool = False, **options: Any
) -> NamedTrajectories:
    """Return the trajectories, and the names of the state variables if `source` has them.

    The `options` for a table in a file are `format`, `sheet`, `encoding` and `decimal`.
    """
    if isinstance(source, str | os.PathLike):
        source = _read_minari_path(Path(source)) or source
    if isinstance(source, Trajectory) or (_has_episode_fields(source) and _has_final_observation(source)):
        source = [source]
    is_table = any(hasattr(source, name) for name in ("collect_schema", "columns", "read"))
    if not is_table and not isinstance(source, str | os.PathLike | Mapping):
        if not isinstance(source, Iterable):
            raise InputError(f"expected trajectories, a table or a path, not {source!r}")
        source = list(source)
        if source and all(isinstance(item, Mapping) and not _has_episode_fields(item) for item in source):
            keys = dict.fromkeys(key for row in source for key in row)
            source = {key: [row.get(key) for row in source] for key in keys}
    if isinstance(source, Mapping):
        source = {name: part for key, value in source.items() for name, part in _split_containers(str(key), value)}
    if not isinstance(source, list) or (source and all(isinstance(item, str | os.PathLike) for item in source)):
        return read_step_table(source, roles, ParseOptions(**options), needs_action_ids)
    if roles != ColumnRoles():
        raise InputError("column names apply only to a table with one row per step")
    parsed = []
    for index, item in enumerate(source):
        try:
            parsed.append((item, None) if isinstance(item, Trajectory) else _parse_minari_episode(item))
        except InputError as error:
            raise InputError(f"the episode at index {index}: {error}") from None
    return [trajectory for trajectory, _ in parsed], parsed[0][1] if parsed else None


def _split_containers(name: str, value: Any) -> list[tuple[str, Any]]:
    """Split nested dicts and tuples of arrays into the arrays, in the order of `as_vector`."""
    if not isinstance(value, Mapping | tuple) or (isinstance(value, tuple) and all(map(np.isscalar, value))):
        return [(name, value)]
    parts = sorted(value.items(), key=lambda item: str(item[0])) if isinstance(value, Mapping) else enumerate(value)
    return [leaf for key, part in parts for leaf in _split_containers(f"{name}[{key}]", part)]


def _get_field(episode: Any, name: str) -> Any:
    return episode.get(name) if isinstance(episode, Mapping) else getattr(episode, name, None)


def _get_length(values: Any) -> int | None:
    return len(values) if hasattr(values, "__len__") and getattr(values, "ndim", None) != 0 else None


def _has_episode_fields(item: Any) -> bool:
    fields = {name: _get_field(item, name) for name in _MINARI_FIELDS}
    return all(field is not None for field in fields.values()) and _get_length(fields["rewards"]) is not None


def _has_final_observation(item: Any) -> bool:
    """In Minari's layout an episode has one observation more than it has rewards, unlike a table."""
    parts = _split_containers("", _get_field(item, "observations"))
    return all(_get_length(part) == len(_get_field(item, "rewards")) + 1 for _, part in parts)


def _parse_minari_episode(episode: Any) -> tuple[Trajectory, tuple[str, ...]]:
    if not _has_episode_fields(episode):
        raise InputError(f"expected a Trajectory or the fields {_MINARI_FIELDS}, not {type(episode).__name__}")
    step_count = len(_get_field(episode, "rewards"))
    observations, actions, rewards, terminations = (
        _read_columns(name, _get_field(episode, name), step_count + (name == "observations")) for name in _MINARI_FIELDS
    )
    states = np.column_stack([*observations.values()]).astype(float)
    # The dtype decides, so that an episode whose continuous actions are all whole numbers is like the others.
    is_integer = all(column.dtype.kind in "biu" for column in actions.values())
    action_array = np.column_stack([*actions.values()]).astype(np.int64 if is_integer else float)
    action_array = action_array[:, 0] if is_integer and [*actions] == ["actions"] else action_array
    terminated = any(column[-1:].any() for column in terminations.values())
    steps = states[:-1], action_array, np.ravel([*rewards.values()]).astype(float)
    return Trajectory(*steps, states[-1], terminated), tuple(observations)


def _read_columns(field: str, value: Any, row_count: int) -> dict[str, np.ndarray]:
    """Split a field of an episode into scalar columns."""
    columns: dict[str, np.ndarray] = {}
    for name, part in _split_containers(field, value):
        if _get_length(part) != row_count:
            raise InputError(
                f"{name} has length {_get_length(part)}, not {row_count}. "
                "An episode with n rewards needs n + 1 observations, n actions and n terminations"
            )
        first: Any = next(iter(part), None)
        is_encoded = isinstance(first, bytes) or (np.ndim(first) == 1 and getattr(first, "dtype", None) == np.uint8)
        if is_encoded and bytes(first[:4]) == _JPEG_MAGIC:
            raise InputError(f"{name} holds JPEG images, but a state must be a vector of state variables")
        try:
            array = np.asarray(part if getattr(part, "dtype", object) != object else [*part])  # noqa: E721
        except ValueError:
            raise InputError(f"the rows of {name} must all have the same length") from None
        array = array if array.dtype.kind in "biuf" else as_float_array(name, array)
        rows = array.reshape(row_count, int(np.prod(array.shape[1:])))
        columns |= {f"{name}[{index}]" if array.ndim > 1 else name: column for index, column in enumerate(rows.T)}
    return columns


def _read_minari_path(path: Path) -> Any:
    """Return the episodes or the table in an HDF5 file or a Minari directory, or None for any other path."""
    directory = path / "data" if (path / "data").is_dir() else path
    file = directory / "main_data.hdf5" if path.is_dir() else path
    if file.suffix.lower() in (".hdf5", ".h5") and file.exists():
        return _read_hdf5(file)
    if not path.is_dir():
        return None
    from pyarrow import dataset

    metadata = json.loads(file.read_bytes()) if (file := directory / "metadata.json").exists() else {}
    spaces = {f"{name}s": json.loads(metadata.get(f"{name}_space", "{}")) for name in ("observation", "action")}
    episodes = []
    for _, episode in sorted((int(entry.name), entry) for entry in directory.iterdir() if entry.name.isdecimal()):
        files = [str(file) for file in sorted(episode.glob("*")) if file.suffix in (".arrow", ".parquet")]
        table = dataset.dataset(files, format="parquet" if any(".parquet" in f for f in files) else "arrow").to_table()
        if not set(_MINARI_FIELDS) <= set(table.column_names):
            raise InputError(f"{episode} does not hold an episode in Minari's layout")
        # All but the observations are padded by one row.
        columns = {name: (table if name == "observations" else table[:-1])[name] for name in _MINARI_FIELDS}
        episodes.append({name: _convert_arrow_column(cells, spaces.get(name, {})) for name, cells in columns.items()})
    return episodes


def _convert_arrow_column(column: Any, space: dict[str, Any]) -> Any:
    """A tuple is stored as a struct with the fields "0", "1", …, so only `space` distinguishes it from a dict."""
    if not str(column.type).startswith("struct"):
        return np.asarray(column)
    subspaces = space.get("subspaces", {})
    subspaces = subspaces if isinstance(subspaces, dict) else {str(index): part for index, part in enumerate(subspaces)}
    fields = zip(column.type.names, column.flatten(), strict=True)
    parts = {name: _convert_arrow_column(part, subspaces.get(name, {})) for name, part in fields}
    is_tuple = space.get("type", "Tuple") == "Tuple" and [*parts] == [*map(str, range(len(parts)))]
    return (*parts.values(),) if is_tuple else parts


def _read_hdf5(path: Path) -> Any:
    try:
        import h5py  # type: ignore
    except ImportError:
        raise InputError(f"{path} is an HDF5 file, which needs h5py: pip install h5py") from None

    def read_node(node: Any) -> Any:
        if not isinstance(node, h5py.Group):
            return node[()]
        tuple_keys = [f"_index_{index}" for index in range(len(node))]  # Minari's encoding of a tuple.
        if {*tuple_keys} == {*node}:
            return tuple(read_node(node[key]) for key in tuple_keys)
        return {key: read_node(part) for key, part in node.items()}

    with h5py.File(path, "r") as file:
        episode_ids = sorted(int(key[8:]) for key in file if key.startswith("episode_") and key[8:].isdecimal())
        if not episode_ids:  # D4RL's layout: a single table of steps.
            return {key: part[()] for key, part in file.items() if isinstance(part, h5py.Dataset)}
        groups = (file[f"episode_{episode_id}"] for episode_id in episode_ids)
        return [{name: read_node(group[name]) for name in _MINARI_FIELDS if name in group} for group in groups]
