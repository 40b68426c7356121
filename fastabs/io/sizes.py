"""Bounds on the size and nesting of a row and on the size of a batch, which limit the readers' memory use."""

MAX_LINE_BYTES = 1 << 20
MAX_RECORD_BYTES = 8 << 20  # A CSV record whose quoted cells span lines.
MAX_NESTING_DEPTH = 64  # Of lists and objects.
MAX_FIELDS = 1 << 14  # Selected keys of objects: as many as a worksheet has columns.
MAX_BATCH_ROWS = 1 << 16
MAX_BATCH_CELLS = 9_000_000  # 72 MB as float64.


def get_max_batch_rows(cells_per_row: int) -> int:
    return max(1, min(MAX_BATCH_ROWS, MAX_BATCH_CELLS // max(1, cells_per_row)))
