"""The options that the table parsers share."""

import codecs
from dataclasses import dataclass

from fastabs._utils.errors import InputError

# For each unit: its epoch in Unix seconds, and its ticks per second.
TIME_UNITS = {
    "s": (0, 1),
    "ms": (0, 10**3),
    "us": (0, 10**6),
    "ns": (0, 10**9),
    "spreadsheet": (-25_569 * 86_400, 1 / 86_400),
}


@dataclass(frozen=True, eq=False, kw_only=True)
class ParseOptions:
    format: str | None = None
    sheet: str | None = None
    encoding: str | None = None
    decimal: str | None = None
    on_error: str = "raise"
    workers: int | None = None

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise InputError(f"decimal must be one of '.', ',', not {self.decimal!r}")
        try:
            "".encode(codecs.lookup(self.encoding or "utf-8").name)
        except LookupError:
            raise InputError(f"encoding must be a text encoding such as 'cp1252', not {self.encoding!r}") from None

    @property
    def skip_errors(self) -> bool:
        return self.on_error == "skip"
