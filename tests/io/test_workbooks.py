import io
import sys

import openpyxl
import pytest

from fastabs import InputError, SkippedLinesWarning, read_clicks


def make_workbook(*rows):
    workbook = openpyxl.Workbook()
    for row in (["a", "r", "x", "note"], *rows):
        workbook.active.append(row)
    return workbook


def read_workbook(workbook, **options):
    workbook.save(file := io.BytesIO())
    return read_clicks(io.BytesIO(file.getvalue()), action="a", reward="r", **options)


@pytest.mark.parametrize("state", ["hidden", "veryHidden"])
def test_hidden_sheet_is_read_only_if_named(state):
    workbook = make_workbook([1, 0])
    backup = workbook.copy_worksheet(workbook.active)
    backup.title, backup.sheet_state, backup["A2"] = "Backup", state, 2
    assert read_workbook(workbook).actions.tolist() == [1]
    assert read_workbook(workbook, sheet="Backup").actions.tolist() == [2]
    with pytest.raises(InputError, match=r"no sheet 'Copy'. Its sheets are 'Sheet', 'Backup'"):
        read_workbook(workbook, sheet="Copy")


def test_formula_without_cached_value_is_an_error_in_selected_column():
    workbook = make_workbook([1, 0, "b", "=A2"], [2, 1, '=IF(A3<3,"c","d")', "ok"])
    assert len(read_workbook(workbook)) == 2
    with pytest.raises(InputError, match="row 3: the column 'x' has a formula with no cached value"):
        read_workbook(workbook, context="x")
    with pytest.warns(SkippedLinesWarning):
        assert read_workbook(workbook, context="x", on_error="skip").feature_names == ["x=b"]


def test_merged_cell_is_repeated_and_stray_space_is_ignored():
    workbook = make_workbook([1, 0], [None, 1])
    workbook.active.merge_cells("A2:A3")
    workbook.active["Z5000"] = " "
    assert read_workbook(workbook).actions.tolist() == [1, 1]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the memory limit")
@pytest.mark.parametrize(("cell", "message"), [("Z1048576", "limit of 300 MiB"), ("XFD1048576", "limit")])
def test_distant_cell_exceeds_memory_limit(cell, message):
    workbook = make_workbook([1, 0])
    workbook.active[cell] = " "
    with pytest.raises(InputError, match=message):
        read_workbook(workbook)
