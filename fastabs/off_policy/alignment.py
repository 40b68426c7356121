"""Alignment of users' arrays, columns and frames with a log's events and actions, by label."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fastabs._utils.errors import InputError
from fastabs._utils.validation import Floats, Ints, as_finite_array
from fastabs.clicklog.ids import Ids, as_ids, find_ids
from fastabs.io.cells import format_list
from fastabs.off_policy.blocks import LogMetadata


class ActionTable(NamedTuple):
    """A row for each event, and a column for each of `ids`."""

    values: Floats
    ids: Ids

    def select_rows(self, rows: slice | Ints) -> ActionTable:
        return ActionTable(self.values[rows], self.ids)

    def select_columns(self, ids: Ids) -> Floats:
        """Return the columns for `ids`, with zeros for an id that is not in the table."""
        if np.array_equal(ids, self.ids):
            return self.values
        indices = find_ids(ids, self.ids)
        return np.where(indices >= 0, self.values[:, indices], 0.0)


PolicyOutput = Ids | ActionTable


def as_policy_output(name: str, values: Any, action_ids: Ids) -> PolicyOutput:
    """Convert to one id per row, or to a table. Unlabelled columns are in the order of `action_ids`."""
    labels = _get_column_labels(values)
    if labels is None:
        try:
            dimensions = np.ndim(values)
        except ValueError as error:
            raise InputError(f"{name} must be a model or an array: {error}") from None
        if dimensions == 1:
            return as_ids(name, values)
        if dimensions == 0:
            raise InputError(f"{name} must be a model, a function or an array, not {values!r}")
        return ActionTable(as_finite_array(name, values, (None, len(action_ids))), action_ids)
    ids = as_ids(f"the column names of {name}", labels)
    if (find_ids(ids, action_ids) < 0).all():
        if len(labels) == 1:
            return as_ids(name, values[labels[0]])
        raise InputError(
            f"the columns of {name} must be named after the actions, {format_list(action_ids.tolist(), 5)}, "
            f"but they are {format_list(labels, 5)}"
        )
    if len(np.unique(ids)) < len(ids):
        raise InputError(f"two columns of {name} name the same action: {format_list(labels, 20)}")
    columns = [as_finite_array(f"{name}[{label!r}]", values[label], (None,)) for label in labels]
    return ActionTable(as_finite_array(name, columns).T, ids)


def _get_column_labels(values: Any) -> list[Any] | None:
    if isinstance(values, Mapping):
        return list(values)
    labels = getattr(values, "column_names", getattr(values, "columns", None))
    # pandas labels unnamed columns with a RangeIndex.
    has_default_labels = type(labels).__name__ == "RangeIndex" and (labels.start, labels.step) == (0, 1)  # type: ignore[union-attr]
    return None if labels is None or has_default_labels else list(labels)


def get_output_length(output: PolicyOutput) -> int:
    return len(output.values if isinstance(output, ActionTable) else output)


def select_output_rows(output: PolicyOutput, rows: slice | Ints) -> PolicyOutput:
    return output.select_rows(rows) if isinstance(output, ActionTable) else output[rows]


def align_to_events(name: str, values: Any, metadata: LogMetadata) -> PolicyOutput:
    """Convert with `as_policy_output`, and order the rows like the log's events.

    An array or a list is already in that order. A frame or a series may be in the order of the log's source.
    """
    output = as_policy_output(name, values, metadata.action_ids)
    return select_output_rows(output, find_event_rows(name, values, get_output_length(output), metadata))


def find_event_rows(name: str, values: Any, length: int, metadata: LogMetadata) -> slice | Ints:
    """Map each event to one of the `length` rows of `values`."""
    event_count = metadata.event_count
    if length >= event_count and not isinstance(values, np.ndarray | list | tuple | Mapping):
        index = getattr(values, "index", None)
        labels = np.asarray(index) if np.iterable(index) else np.arange(length)
        return _match_frame_rows(name, labels, metadata.get_source_rows())
    if length != event_count:
        raise InputError(
            f"{name} must hold {event_count:,} ids, or {event_count:,} rows with a number for each action, "
            f"not {length:,}"
        )
    return slice(None)


def _match_frame_rows(name: str, labels: np.ndarray, source_rows: Ints) -> slice | Ints:
    """Map each event to its row in a frame whose index is `labels`."""
    is_range = labels.dtype.kind in "iu" and bool((np.diff(labels) == 1).all())
    is_slice = is_range and labels[:1].any()  # As in frame[7000:], the labels are source row numbers.
    if len(labels) > len(source_rows):
        # A log of the first rows, in order, is indistinguishable from a full log of another source.
        is_prefix = np.array_equal(source_rows, np.arange(len(source_rows)))
        if not is_slice and source_rows.max(initial=0) < len(labels) and not is_prefix:
            return source_rows
        raise InputError(
            f"{name} has {len(labels):,} rows for {len(source_rows):,} events: "
            "select the events' rows with frame.iloc[log.source_rows]"
        )
    is_ascending = bool((np.diff(source_rows) > 0).all())
    if np.array_equal(labels, source_rows) or (is_ascending and not (is_slice and source_rows[0])):
        return slice(None)
    if (is_slice or not is_range) and np.array_equal(np.sort(labels), np.sort(source_rows)):
        return find_ids(source_rows, labels.astype(np.int64)).astype(np.int64)
    raise InputError(
        f"the rows of {name} differ from the log's source rows, or are in another order (split sorts by "
        "time). Select them with frame.iloc[log.source_rows], or pass a NumPy array or a dict of columns "
        "if they are already in the log's order"
    )
