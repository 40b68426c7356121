"""Detection of a report's total rows, which are not events, by their label or by their sum."""

import re
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastabs._utils.validation import Ints
from fastabs.io.arrow_arrays import is_text, match_pattern, to_plain_array
from fastabs.io.batches import RowErrors

TOTAL_ROW_MESSAGE = "so the row seems to be a total. Remove it, or skip it with on_error='skip'"
# These labels are never action ids, in any row.
SUBTOTAL_LABELS = tuple(
    variant
    for word in ("subtotal", "sub-total", "sub total", "grand total")
    for variant in (word, word.upper(), word.title(), word.capitalize())
)
_TOTAL = re.compile(r"((grand|sub|overall)[- ]?)?(totals?|sum|summe|gesamt|totaal|totale|totalt)( \(.*\))?:?", re.I)
_STATISTIC = re.compile(r"(average|avg|mean|median|count|min(imum)?|max(imum)?):?", re.I)
_MAX_SUMMARY_ROWS = 5
_MIN_SUMMED_REWARDS = 10  # The sum of fewer rewards may equal the next reward by coincidence.


def flag_total_rows(
    errors: RowErrors,
    is_category: Callable[[str, str], bool] = lambda name, text: False,
    message: str = TOTAL_ROW_MESSAGE,
) -> None:
    """Flag trailing rows with a label such as Total that is unique in its column, and adjacent statistics."""
    batch = errors.batch
    file_ranges = [(start, end) for start, end in pairwise((0, *batch.file_ends)) if start < end]
    if not file_ranges:
        return
    last_rows = np.array([end - 1 for _, end in file_ranges])
    for name, dtype in zip(batch.table.column_names, batch.table.schema.types, strict=True):
        if is_text(dtype) or pa.types.is_dictionary(dtype):
            cells, labels_by_row = batch[name], dict[int, str]()
            last_cells = cells.take(last_rows).tolist() if len(last_rows) > 1 else [cells[int(last_rows[0])].as_py()]
            for (start, end), cell in zip(file_ranges, last_cells, strict=True):
                if _is_summary_label(cell) and not is_category(name, cell):
                    labels_by_row |= _find_summary_rows(cells, max(start, end - _MAX_SUMMARY_ROWS), end)
            if labels_by_row and _are_labels_exclusive(to_plain_array(cells), list(labels_by_row.values())):
                errors.add(np.isin(np.arange(len(batch)), list(labels_by_row)), name, message)


def _is_summary_label(cell: Any) -> bool:
    return isinstance(cell, str) and bool(_TOTAL.fullmatch(cell.strip()) or _STATISTIC.fullmatch(cell.strip()))


def _find_summary_rows(cells: Any, start: int, end: int) -> dict[int, str]:
    labels_by_row: dict[int, str] = {}
    for row in reversed(range(start, end)):
        if not _is_summary_label(cell := cells[row].as_py()) or cell in labels_by_row.values():
            break
        labels_by_row[row] = cell
    return labels_by_row if any(_TOTAL.fullmatch(cell.strip()) for cell in labels_by_row.values()) else {}


def _are_labels_exclusive(cells: Any, labels: list[str]) -> bool:
    """Whether each of `labels` occurs only in the summary rows, or the rest of the column is numeric."""
    is_label = pc.is_in(cells, pa.array(labels))
    others = cells.filter(pc.invert(is_label))[:100]
    return pc.sum(is_label).as_py() == len(labels) or bool(match_pattern(others, r"[\d./: -]+").all())


class RewardTotalDetector:
    """Detects a total in any language: a file's last row, with an unseen action and the sum of rewards."""

    def __init__(self, name: str) -> None:
        self._name, self._sum, self._nonzero_count = name, 0.0, 0

    def flag_totals(
        self, errors: RowErrors, action_codes: np.ndarray, rewards: np.ndarray, action_counts: Ints
    ) -> None:
        """`action_counts` has the event count of each action in the earlier batches."""
        ends = errors.batch.file_ends
        rewards = np.where(errors.mask, 0, rewards) if errors else rewards
        for file_index, (start, stop) in enumerate(pairwise((0, *ends, len(rewards)))):
            with np.errstate(over="ignore", invalid="ignore"):
                self._sum += float(rewards[start:stop].sum())
            self._nonzero_count += int(np.count_nonzero(rewards[start:stop]))
            if file_index == len(ends):
                return
            if self._nonzero_count > _MIN_SUMMED_REWARDS and len(
                valid_rows := start + np.flatnonzero(~errors.mask[start:stop])
            ):
                row, last_reward, action = (
                    valid_rows[-1],
                    float(rewards[valid_rows[-1]]),
                    int(action_codes[valid_rows[-1]]),
                )
                is_new = not action_counts[action : action + 1].any() and action not in action_codes[start:row]
                if is_new and abs(self._sum - 2 * last_reward) < 1e-6 * abs(last_reward):
                    is_last = np.arange(len(rewards)) == row
                    errors.add(is_last, self._name, f"the sum of the rows above it, {TOTAL_ROW_MESSAGE}")
            self._sum, self._nonzero_count = 0.0, 0
