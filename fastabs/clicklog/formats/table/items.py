"""Tables with a row for each action."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastabs._utils.errors import InputError
from fastabs.clicklog.feature_matrix import FeatureMatrix, stack_matrices
from fastabs.clicklog.formats.detection import require_table_format
from fastabs.clicklog.formats.table.action_columns import ActionColumns
from fastabs.clicklog.formats.table.context_columns import ContextColumns
from fastabs.clicklog.ids import Ids
from fastabs.clicklog.read_options import ReadOptions
from fastabs.io.batches import RowErrors, TableBatch, read_batches
from fastabs.io.cells import normalize_column_name
from fastabs.io.column_selection import ColumnSelection, match_columns
from fastabs.io.inputs import describe_inputs, find_inputs, iter_contents
from fastabs.io.numbers import DecimalMark
from fastabs.io.total_rows import flag_total_rows


class Items(NamedTuple):
    """The sorted ids, a row of features for each, and the type of each source column."""

    ids: Ids
    matrix: FeatureMatrix
    columns: dict[str, str | None]


def get_declared_types(options: ReadOptions, names: Sequence[str], strict: bool) -> dict[str, str]:
    """Return the types set by `categories` and `lists`. If `strict`, each pattern must match `names`."""
    column_types: dict[str, str] = {}
    for option, column_type in (("categories", "category"), ("lists", "tag")):
        normalized_names = {*map(normalize_column_name, names)}
        for pattern_list in getattr(options, option) or ():
            for pattern in (
                [pattern_list] if normalize_column_name(pattern_list) in normalized_names else pattern_list.split(",")
            ):
                try:
                    matched_names = (
                        [pattern]
                        if normalize_column_name(pattern) in normalized_names
                        else match_columns(option, [pattern], names)
                    )
                except InputError:
                    if strict:
                        raise InputError(
                            f"{option} names {pattern!r}, which is not among the context columns"
                        ) from None
                else:
                    column_types |= dict.fromkeys(map(normalize_column_name, matched_names), column_type)
    return column_types


def read_action_features(options: ReadOptions) -> Items:
    """Read the table `options.action_features`."""
    assert options.action is not None
    inputs, patterns = find_inputs(options.action_features), options.action_columns or ("*",)
    selection, strict_options = (
        ColumnSelection((options.action,), patterns),
        replace(options, on_error="raise", format=None, sheet=None),
    )
    batches = [
        *filter(len, read_batches(iter_contents(inputs), selection, strict_options, detect_format=require_table_format))
    ]
    if not batches:
        raise InputError(f"action_features must be a non-empty table, but {describe_inputs(inputs)} has no rows")
    names = match_columns(describe_inputs(inputs), patterns, batches[0].table.column_names, [options.action])
    contexts = ContextColumns.from_names(names, get_declared_types(options, names, strict=False))
    return build_items(describe_inputs(inputs), batches, options.action, contexts, options.decimal)


def build_items(
    name: str, batches: Iterable[TableBatch], action: str, contexts: ContextColumns, decimal: str | None
) -> Items:
    """The features are inferred from the rows, unless `contexts` already has those of a model."""
    actions, encoded_batches = ActionColumns(action), []
    decimal_marks: dict[str | None, DecimalMark] = {}
    for batch in batches:
        if missing_names := [
            column.name for column in contexts.columns if normalize_column_name(column.name) not in batch.names
        ]:
            raise InputError(f"{batch.locate_row(0)}: there is no column {missing_names[0]!r}")
        errors, decimal_mark = (
            RowErrors(batch),
            decimal_marks.setdefault(batch.delimiter, DecimalMark(decimal, batch.delimiter)),
        )
        flag_total_rows(errors)
        codes, cells = actions.read_actions(errors, action), contexts.read(errors, decimal_mark)
        if errors:
            raise errors.to_exception()
        actions.vocabulary.update_counts(codes)
        contexts.count_rows(cells)
        encoded_batches.append((codes, cells))
    if (counts := actions.vocabulary.counts).max() > 1:
        raise InputError(f"{name} has more than one row for the action {actions.vocabulary.texts[counts.argmax()]}")
    if not contexts.features:
        contexts.finalize_features("Name the columns that are features with action_columns= (--action-columns)")
    ids, index_by_code = actions.get_sorted_ids()
    matrix = stack_matrices([contexts.build_matrix(cells, len(codes)) for codes, cells in encoded_batches])
    order = index_by_code[np.concatenate([codes for codes, _ in encoded_batches])].argsort()
    return Items(ids, matrix[order], {column.name: column.column_type for column in contexts.columns})
