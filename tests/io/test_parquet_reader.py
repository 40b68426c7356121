import io
from contextlib import suppress

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fastabs import InputError, read_clicks

OPTIONS = {"action": "a", "reward": "r", "context": "*"}


def write_parquet_bytes(columns):
    pq.write_table(pa.table(columns), file := io.BytesIO(), compression="none", store_schema=False)
    return file.getvalue()


def test_invalid_utf8_raises_input_error():
    data = write_parquet_bytes({"a": ["tea", "milk"], "r": [0, 1]})
    with pytest.raises(InputError, match="the stream"):
        read_clicks(io.BytesIO(data.replace(b"milk", b"mil\xff")), **OPTIONS)


def test_corrupt_footer_never_aborts():
    """These bytes hold the schema. If it contradicts a column chunk, pyarrow aborts on reading that metadata."""
    data = write_parquet_bytes({"a": [1], "r": [0], "x": [[1.5]]})
    footer_start, event_counts = len(data) - 8 - int.from_bytes(data[-8:-4], "little"), set()
    for index in range(footer_start, footer_start + 100):
        with suppress(InputError):
            event_counts.add(len(read_clicks(io.BytesIO(data[:index] + b"\0" + data[index + 1 :]), **OPTIONS)))
    assert event_counts == {1}
