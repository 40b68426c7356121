import io
from compression import zstd

import numpy as np
import pytest

from fastabs import InputError
from fastabs.io.parse_options import ParseOptions
from fastabs.io.tables import Table


def read_table(source, **options):
    return Table(source, lambda name: True, ParseOptions(**options))


@pytest.mark.parametrize("compress", [bytes, zstd.compress])
def test_table_parses_numbers_booleans_and_vectors(compress):
    table = read_table(io.BytesIO(compress(b"x;done;name;v\n0,5;True;a;[[1.5, 2], [3, 4]]\n;False;b;\n")))
    assert table.names == ["x", "done", "name", "v[0]", "v[1]", "v[2]", "v[3]"]
    values = [table.parse_floats(name) for name in ("x", "done", "v[0]", "v[3]")]
    np.testing.assert_array_equal(values, [[0.5, np.nan], [1, 0], [1.5, np.nan], [4, np.nan]])
    assert not table.is_numeric("name")


def test_table_joins_files_whose_types_differ():
    table = read_table([io.StringIO('{"x": 1.5}'), io.StringIO("x,y\n2,3\n"), {"x": [4]}])
    np.testing.assert_array_equal([*map(table.parse_floats, "xy")], [[1.5, 2, 4], [np.nan, 3, np.nan]])


@pytest.mark.parametrize(("name", "value"), [("decimal", ";"), ("encoding", "hex"), ("format", "vw")])
def test_table_rejects_invalid_options(name, value):
    with pytest.raises(InputError, match=f"{name} must .* not '{value}'"):
        read_table(io.StringIO("x\n1\n"), **{name: value})
