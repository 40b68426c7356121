"""The groups of events that `by=` breaks a report down into."""

from itertools import pairwise
from typing import Any

import numpy as np

from fastabs._utils.errors import InputError
from fastabs._utils.validation import Ints
from fastabs.clicklog.feature_names import group_by_column
from fastabs.clicklog.log import ClickLog
from fastabs.io.cells import format_list, normalize_column_name
from fastabs.off_policy.alignment import find_event_rows
from fastabs.off_policy.blocks import LogMetadata, iter_blocks

_MAX_GROUPS, _MAX_NUMERIC_GROUPS = 100, 12
UNIX_SECONDS = (3e8, 5e9)  # Timestamps in this range, 1979 to 2128, are formatted as dates.


def assign_groups(by: Any, metadata: LogMetadata) -> tuple[list[Any], Ints]:
    """Return the groups' labels, and each event's index into them."""
    values = _read_column(by, metadata) if isinstance(by, str) else _align_labels(by, metadata)
    labels, indices = np.unique(values, return_inverse=True)
    if labels.dtype.kind == "M":
        if len(labels) > _MAX_GROUPS:
            return _cut_at_quartiles((values - np.datetime64(0, "s")) / np.timedelta64(1, "s"), is_time=True)
        labels = np.where(np.isnat(labels), "", np.datetime_as_string(labels, "auto"))
    if labels.dtype.kind in "iuf" and len(labels) > (_MAX_NUMERIC_GROUPS if labels.dtype.kind == "f" else _MAX_GROUPS):
        is_time = isinstance(by, str) and by in ("time", metadata.log.provenance.get_option("time"))
        return _cut_at_quartiles(values, is_time)
    if len(labels) > _MAX_GROUPS:
        raise InputError(f"by has {len(labels):,} distinct values, which exceeds the limit of {_MAX_GROUPS}")
    return [_format_label(label) for label in labels.tolist()], indices


def _cut_at_quartiles(values: np.ndarray, is_time: bool) -> tuple[list[str], Ints]:
    """A group includes its upper edge, so a minimum that is also a quartile has its own group."""
    quantiles = np.nanquantile(values, [0, 0.25, 0.5, 0.75, 1], method="lower")
    edges = np.append(quantiles[0], np.unique(quantiles[1:]))
    indices = np.where(np.isnan(values), len(edges) - 1, edges[1:-1].searchsorted(values))
    labels = [low if low == high else f"{low} to {high}" for low, high in pairwise(_format_edges(edges, is_time))]
    return [*labels, "missing"], indices


def _format_edges(edges: np.ndarray, is_time: bool) -> list[str]:
    """Format with the fewest digits that tell the edges apart, or as UTC dates."""
    formats = [[f"{edge:.{digits}g}" for edge in edges.tolist()] for digits in (4, 7, 10, 19)]
    if is_time and UNIX_SECONDS[0] < edges[0] <= edges[-1] < UNIX_SECONDS[1]:
        formats.insert(0, [str(np.datetime64(int(edge), "s"))[:16].replace("T", " ") for edge in edges])
    return next((texts for texts in formats if len(set(texts)) == len(set(edges.tolist()))), formats[-1])


def _format_label(label: Any) -> Any:
    if isinstance(label, float):
        return "missing" if np.isnan(label) else int(label) if label.is_integer() else label
    return "missing" if label == "" else label


def _align_labels(by: Any, metadata: LogMetadata) -> np.ndarray:
    """Order a column of labels like the events, by aligning its row numbers."""
    if (values := np.asarray(by)).ndim != 1:
        raise InputError(f"by must be a column name or a label for each event, but its shape is {values.shape}")
    rows = find_event_rows("by", by, len(values), metadata)
    if values.dtype.kind in "iufbUM":
        return values[rows]
    return np.array(["" if value is None or str(value) in ("nan", "<NA>") else str(value) for value in values[rows]])


def _read_column(name: str, metadata: LogMetadata) -> np.ndarray:
    """Return a context column, the times, the positions or, for a scan, any column of its tables."""
    columns, log = group_by_column(metadata.features), metadata.log
    if (column := columns.get(normalize_column_name(name))) and (column.kind == "category" or None in column.positions):
        features = tuple(metadata.features[index] for index in column.positions.values())
        labels, parts = np.array([value or "" for value in column.positions] + [""]), []
        for block in iter_blocks(log):
            if column.kind == "category":
                rows, indices = block.events.context_matrix.select(features).to_sparse().nonzero()
                parts.append(labels[np.bincount(rows, indices + 1, len(block.events)).astype(int) - 1])
            else:
                contexts = metadata.get_contexts(block)
                is_missing = column.missing_position >= 0 and contexts.get_column(column.missing_position) > 0
                parts.append(np.where(is_missing, np.nan, contexts.get_column(column.positions[None])))
        return np.concatenate(parts)
    for role, field in (("position", "positions"), ("time", "timestamps")):
        if name in (role, log.provenance.get_option(role)) and getattr(next(iter(log)), field) is not None:
            return np.concatenate([getattr(chunk, field) for chunk in log])
    if isinstance(log, ClickLog):
        names = format_list([column.name for column in columns.values()])
        raise InputError(f"by={name!r} is not among the context columns ({names}): pass a label for each event")
    return log._read_table_column(name, as_labels=True)[metadata.get_source_rows()]  # type: ignore[attr-defined]
