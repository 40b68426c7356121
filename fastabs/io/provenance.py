"""The record of which files were read and with which options. It contains none of their rows."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fastabs._utils.errors import InputError


@dataclass(frozen=True)
class Provenance:
    """`options` has the reader's arguments, as JSON. `files` has a digest of each file."""

    options: str = "{}"
    files: tuple[str, ...] = ()
    names: tuple[str, ...] = field(default=(), compare=False)  # File names, set only during reading.
    row_count: int = field(default=0, compare=False)  # The row count of all files. A slice has fewer.

    def get_option(self, name: str) -> Any:
        """Return the value of the reader's argument `name`, or None."""
        return json.loads(self.options).get(name)

    def merge(self, later: Provenance) -> Provenance:
        """Return the provenance after the `later` data has been appended."""
        options = later.options if self.options == UNKNOWN_PROVENANCE.options else self.options
        return Provenance(options, tuple(dict.fromkeys(self.files + later.files)))

    def to_json(self) -> dict[str, Any]:
        return {"options": json.loads(self.options), "files": list(self.files)}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any] | None) -> Provenance:
        """Files of format 1 have no provenance, so `saved` may be None."""
        if saved is None:
            return UNKNOWN_PROVENANCE
        if not isinstance(saved["options"], dict) or not all(isinstance(digest, str) for digest in saved["files"]):
            raise InputError("its provenance record is corrupt")
        return cls(json.dumps(saved["options"]), tuple(saved["files"]))


UNKNOWN_PROVENANCE = Provenance()
