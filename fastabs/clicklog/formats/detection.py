"""The log formats that are not tables, and their detection.

The module of each has `load_chunks`, and may have `read_users` and `make_parts`. The last returns independently
readable partitions, or None.
"""

import re

from fastabs._utils.errors import InputError
from fastabs.clicklog.read_options import ReadOptions
from fastabs.io.formats import DELIMITED, JSON_LINES, PARQUET, WORKBOOK, Format, decode_head, detect_table_format
from fastabs.io.inputs import Frame
from fastabs.io.streams import Member

# Distinguished from other Parquet files by its metadata, and only if no column is named.
CONVERTED = Format("a converted log", b"", "clicklog.formats.parquet.events", is_table=False)
WEBSCOPE = Format(
    "Webscope text", rb"(?m)(^|\r)[^,;|\r\n]*\|user\s", "clicklog.formats.webscope.reader", is_table=False
)
# Matches a label, the first word of a multi-line example, or an unlabelled first line.
VOWPAL_WABBIT = Format(
    "Vowpal Wabbit text",
    rb"(?mi)^([^|\t\n]*\t)? *(\d+(:[^\s|:]+)? +)*\d+:[-+.\de]+:\+?(0?\.\d+|1(\.0*)?|[\d.]+e[-+]?\d+)"
    rb"( [^;|\t\n]*)?\t?\|"
    rb"|^ *(shared|(ccb|slates) (shared|action))( [^,;|\n]*\||\| )|\A\s*(\d+ +){2,}\|(?!user\s)|\A\s*\|\w* +[^|\s]",
    "clicklog.formats.vowpal_wabbit.reader",
    is_table=False,
)
# JSON Lines with these keys, unless `action` names a column.
DSJSON = Format("dsjson", rb'"(_label_cost|_multi)"\s*:', VOWPAL_WABBIT.module, is_table=False)
_FORMAT_BY_NAME = {"csv": DELIMITED, "jsonl": JSON_LINES, "parquet": PARQUET, "workbook": WORKBOOK}
_FORMAT_BY_NAME |= {"webscope": WEBSCOPE, "vw": VOWPAL_WABBIT, "vw-eval": VOWPAL_WABBIT, "dsjson": DSJSON}


def detect_format(source: Member | Frame, options: ReadOptions) -> Format:
    if options.format is not None and not isinstance(source, Frame):
        return _FORMAT_BY_NAME[options.format]
    table_format = detect_table_format(source, options)
    if isinstance(source, Frame) or table_format not in (DELIMITED, JSON_LINES):
        return table_format
    head = decode_head(source, options.encoding)
    if table_format is JSON_LINES:
        return DSJSON if options.action is None and re.search(DSJSON.pattern, head) else JSON_LINES
    for candidate in (VOWPAL_WABBIT, WEBSCOPE):
        if b"|" in head and re.search(candidate.pattern, head):
            return candidate
    # Text without a delimiter goes to the Webscope parser, which reports why it is malformed.
    return DELIMITED if options.has_column_names or re.search(rb"[,;]|\A\W*[^\W\d].*[\t|]", head) else WEBSCOPE


def require_table_format(source: Member | Frame, options: ReadOptions) -> Format:
    """Return the format of `source`, or raise InputError if it is not a table format."""
    if not (file_format := detect_format(source, options)).is_table:
        raise InputError(
            f"{source.name} is {file_format.name}: it takes no column names, and cannot be read with tables"
        )
    return file_format
