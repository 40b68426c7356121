"""A script that reads the workbook on its standard input, and writes its sheets as a pickle.

calamine allocates a sheet's whole bounding box, and aborts if that fails. So it runs in a process of its own, with a
memory limit. The arguments are that limit in bytes and, optionally, the name of the only sheet to read.
"""

import pickle
import re
import sys
import zipfile
from contextlib import suppress
from typing import Any
from xml.etree import ElementTree

from python_calamine import CalamineError, CalamineWorkbook, MergedCellsNotSupported, SheetVisibleEnum

# A cell with a formula, and no value or an empty one. An empty result is stored as a string, with t="str".
_UNCOMPUTED_CELL = re.compile(
    rb'<(?:\w+:)?c (?![^>]*t="str")[^>]*?\br="([A-Z]+)(\d+)"[^>]*>\s*<(?:\w+:)?f\b(?:[^>]*/>|[^>]*>[^<]*<[^>]*>)'
    rb"\s*(?:<(?:\w+:)?v ?/>|<(?:\w+:)?v></|</)"
)


def read_sheets(file: Any, sheet_name: str | None) -> dict[str, dict[int, list[Any]]] | str:
    """Return the non-empty rows of each sheet by index, or an error message. An uncomputed formula is `...`."""
    try:
        with CalamineWorkbook.from_filelike(file) as workbook:
            names = [sheet.name for sheet in workbook.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
            if sheet_name not in (None, *workbook.sheet_names):
                return f"there is no sheet {sheet_name!r}. Its sheets are {', '.join(map(repr, workbook.sheet_names))}"
            sheets = {name: _read_rows(workbook, name) for name in (names if sheet_name is None else [sheet_name])}
    except CalamineError as error:
        return f"it cannot be read as a workbook: {error}"
    with suppress(zipfile.BadZipFile, KeyError):  # Only .xlsx files have these parts.
        _mark_uncomputed_formulas(zipfile.ZipFile(file), sheets)
    return sheets


def _read_rows(workbook: CalamineWorkbook, name: str) -> dict[int, list[Any]]:
    """The value of a vertically merged cell is repeated in each of its rows that has other values."""
    try:
        merged = (sheet := workbook.get_sheet_by_name(name, load_merged_cells=True)).merged_cell_ranges
    except MergedCellsNotSupported:
        sheet, merged = workbook.get_sheet_by_name(name, load_merged_cells=False), []
    rows = dict(enumerate(sheet.to_python(skip_empty_area=False)))
    rows = {index: row for index, row in rows.items() if row.count("") < len(row)}
    for (top, left), (bottom, _) in merged:
        for index in filter(rows.__contains__, range(top + 1, bottom + 1) if top in rows else ()):
            rows[index][left : left + 1] = rows[top][left : left + 1]
    return rows


def _mark_uncomputed_formulas(archive: zipfile.ZipFile, sheets: dict[str, dict[int, list[Any]]]) -> None:
    relationships = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    paths = {entry.get("Id"): re.sub("^(/?xl/)?", "xl/", entry.attrib["Target"]) for entry in relationships}
    for entry in ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet"):
        if (rows := sheets.get(entry.attrib["name"])) is None:
            continue
        text = archive.read(next(paths[value] for key, value in entry.items() if key.endswith("}id")))
        for letters, number in _UNCOMPUTED_CELL.findall(text) if re.search(rb"f[ >/]", text) else ():
            column = sum((letter - ord("@")) * 26**power for power, letter in enumerate(reversed(letters))) - 1
            row = rows.setdefault(int(number) - 1, [])
            row[:] = [*row[:column], *[""] * (column - len(row)), ..., *row[column + 1 :]]


if __name__ == "__main__":
    with suppress(ImportError, ValueError):  # Windows has no such limits, and macOS may refuse them.
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_DATA, (int(sys.argv[1]),) * 2)
    pickle.dump(read_sheets(sys.stdin.buffer, next(iter(sys.argv[2:]), None)), sys.stdout.buffer)
