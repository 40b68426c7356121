import pytest

from fastabs import SyntheticClicks
from fastabs.clicklog.formats.webscope import reader as webscope
from fastabs.clicklog.scanning import chunk_store, external_sort
from fastabs.io import sizes


@pytest.fixture
def small_pieces(monkeypatch):
    """Shrink chunks, byte ranges, buckets and the memory budget, so that a few events exceed each."""
    monkeypatch.setattr(sizes, "MAX_BATCH_ROWS", 50)
    monkeypatch.setattr(webscope, "MAX_BATCH_ROWS", 50)
    monkeypatch.setattr(webscope, "RANGE_BYTES", 40_000)
    monkeypatch.setattr(chunk_store, "MEMORY_BYTES", 8000)
    monkeypatch.setattr(external_sort, "BUCKET_BYTES", 4000)


@pytest.fixture(scope="session")
def days(tmp_path_factory):
    """Three uncompressed files of 300 events each."""
    directory, synthetic = tmp_path_factory.mktemp("days"), SyntheticClicks(300, days=3, seed=1)
    paths = [directory / f"day{day}.txt" for day in range(3)]
    for day, path in enumerate(paths):
        synthetic.write(path, day)
    return paths
