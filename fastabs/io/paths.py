"""Paths inside a directory or an archive: which files are ignored, and Hive-style partition columns."""

import re
from pathlib import PurePath
from urllib.parse import unquote

type Partition = tuple[tuple[str, str], ...]

_AUXILIARY_FILE = re.compile(
    r"(.*readme|readme[-_ ][^.]*|licen[cs]es?(-\w+)?|copying|notice|(md5|sha\d+)sums?)(\.txt|\.rst)?"
    r"|.*\.(md|md5|sha256|pdf|html|crc)|thumbs\.db|desktop\.ini"
)
# Hidden files, workbook lock files, and the metadata of Spark, Delta Lake and macOS.
_HIDDEN = re.compile(
    r"\.(?!\.?$).*|~\$.*|_(success|temporary|(common_|spark_)?metadata|delta_log|_macosx)|_(started|committed)_.*"
)


def is_ignored_path(path: str, is_directory: bool = False) -> bool:
    """Whether `path`, inside a directory or an archive, is hidden, documentation or metadata."""
    parts = PurePath(path.lower()).parts
    return any(map(_HIDDEN.fullmatch, parts)) or (not is_directory and bool(_AUXILIARY_FILE.fullmatch(parts[-1])))


def parse_partition(*directories: str) -> Partition:
    """Return the (column, value) pairs in directory names such as `country=no`."""
    pairs = (directory.split("=", 1) for directory in directories if "=" in directory[1:])
    return tuple((unquote(key), unquote(value).replace("__HIVE_DEFAULT_PARTITION__", "")) for key, value in pairs)
