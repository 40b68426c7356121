import errno
import json
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fastabs
from fastabs import FourierBasis, InputError, SarsaLambda
from fastabs._utils.atomic_files import lock_file, open_atomic
from fastabs._utils.serialization import FORMAT_VERSION, write_archive


@pytest.mark.parametrize("unnamed_files", [True, False])
@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_a_failed_write_leaves_the_earlier_file_and_nothing_else(tmp_path, monkeypatch, unnamed_files, error):
    if not unnamed_files:
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    path = tmp_path / "kept"
    with open_atomic(path) as file:
        file.write(b"earlier")
    with pytest.raises(type(error)), open_atomic(path) as file:
        file.write(b"later")
        raise error
    assert {entry.name: entry.read_bytes() for entry in tmp_path.iterdir()} == {"kept": b"earlier"}


def test_replacing_keeps_links_and_permissions(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch(0o600)
    link.symlink_to(target)
    with open_atomic(link) as file:
        file.write(b"new")
    assert link.is_symlink() and target.read_bytes() == b"new" and target.stat().st_mode & 0o777 == 0o600


def test_an_error_names_the_users_path(tmp_path):
    with pytest.raises(FileNotFoundError) as caught, open_atomic(tmp_path / "missing" / "file"):
        pass
    assert caught.value.filename == str(tmp_path / "missing" / "file")


def test_load_rejects_or_ignores_every_corruption(tmp_path):
    agent, path = SarsaLambda(FourierBasis(0, 1, 1), 1), tmp_path / "agent.npz"
    agent.weights = [[3, 4]]
    agent.save(path)
    content, refused = path.read_bytes(), 0
    for offset in range(0, len(content), 3):
        for damaged in (content[:offset], content[:offset] + bytes([content[offset] ^ 0x55]) + content[offset + 1 :]):
            path.write_bytes(damaged)
            try:
                assert fastabs.load(path).weights.tolist() == [[3, 4]]
            except InputError as error:
                refused += "damaged" in str(error)
    assert refused > len(content) // 2


def test_load_rejects_unknown_versions_and_classes(tmp_path):
    path = tmp_path / "file.npz"
    np.savez(path, header=np.frombuffer(json.dumps({"format": FORMAT_VERSION + 1}).encode(), np.uint8))
    with pytest.raises(InputError, match="from a newer fastabs"):
        fastabs.load(path)
    write_archive(path, "Unicorn", {}, {})
    with pytest.raises(InputError, match="class 'Unicorn'"):
        fastabs.load(path)
    np.savez(path, header=np.array([object()]))
    with pytest.raises(InputError, match="not a file saved by fastabs"):
        fastabs.load(path)


def test_lock_file_serializes_replacements(tmp_path):
    (path := tmp_path / "counter").write_text("0")

    def increment_counter(_):
        with lock_file(path, lambda: None):
            count = int(path.read_text())
            with open_atomic(path) as file:
                file.write(b"%d" % (count + 1))

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(increment_counter, range(40)))
    assert path.read_text() == "40"
