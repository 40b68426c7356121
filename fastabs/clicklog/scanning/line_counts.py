"""Counters for one pass over a source."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from fastabs.clicklog.log import ClickLog
from fastabs.clicklog.scanning.duplicate_files import LogFile, iter_file_hashes
from fastabs.clicklog.scanning.fingerprints import Fingerprint
from fastabs.io.provenance import UNKNOWN_PROVENANCE, Provenance


@dataclass
class LineCounts:
    """`options` is the table read options, as JSON. `fingerprints` is filled only if `computes_fingerprints`."""

    events: int = 0
    skipped: int = 0
    unlabelled: int = 0
    options: str = UNKNOWN_PROVENANCE.options
    file_rows: list[tuple[range, LogFile]] = field(default_factory=list)
    computes_fingerprints: bool = False
    fingerprints: dict[LogFile, Fingerprint] = field(default_factory=lambda: defaultdict(Fingerprint))

    def count_chunks(self, chunks: Iterable[ClickLog]) -> Iterator[ClickLog]:
        """Count the events and skipped lines of `chunks`, and yield the non-empty chunks."""
        for chunk in chunks:
            self.events += len(chunk)
            self.skipped += chunk.skipped
            if len(chunk):
                for file, hashes in iter_file_hashes(chunk, self.file_rows) if self.computes_fingerprints else ():
                    self.fingerprints[file] += Fingerprint.from_hashes(hashes)
                yield chunk

    def add_files(self, provenance: Provenance, rows: range) -> None:
        """Record the source rows of a file whose chunks do not carry its provenance."""
        self.file_rows.append((rows, LogFile.from_provenance(provenance)))

    def add(self, other: LineCounts) -> None:
        self.events += other.events
        self.skipped += other.skipped
        for file, fingerprint in other.fingerprints.items():
            self.fingerprints[file] += fingerprint
