"""Resolution of the `source` argument into files and dataframes."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fastabs._utils import progress
from fastabs._utils.errors import InputError
from fastabs.io.paths import Partition
from fastabs.io.streams import Member, Source, find_sources, iter_members


@dataclass(frozen=True, eq=False)
class Frame:
    """A pandas, polars or Arrow frame, or a dict of columns."""

    data: Any
    name: str = "the dataframe"
    partition: Partition = ()


Input = Source | Frame


def find_inputs(source: Any) -> list[Input]:
    if isinstance(source, (str, os.PathLike)):
        return [*find_sources(source)]
    if isinstance(source, Mapping) or hasattr(source, "__arrow_c_stream__") or hasattr(source, "collect_schema"):
        return [Frame(source)]
    if hasattr(source, "read"):
        return [*find_sources(source)]
    if isinstance(source, (bytes, bytearray)) or hasattr(source, "shape") or not hasattr(source, "__iter__"):
        raise InputError(f"source must be paths, open files or dataframes, not {type(source).__name__}")
    inputs = [entry for item in source for entry in find_inputs(item)]
    if not inputs:
        raise InputError("source is empty: there is no input to read")
    return inputs


def describe_inputs(inputs: Sequence[Input]) -> str:
    return inputs[0].name + (f" and {len(inputs) - 1} more" if len(inputs) > 1 else "")


def iter_contents(inputs: Sequence[Input]) -> Iterator[Member | Frame]:
    """Yield every file and dataframe, and report progress. Consume each before requesting the next."""
    total_bytes = sum(entry.size or 0 for entry in inputs if isinstance(entry, Source))
    with progress.track_task("Reading", total_bytes or None, "bytes") as advance:
        for source in inputs:
            yield from iter_members(source, advance) if isinstance(source, Source) else [source]
