"""Baseline: Vowpal Wabbit trains in one pass of `--cb`, and then chooses from the pools of test events."""

import subprocess

import numpy as np
from isal import igzip_threaded

from bench.peers.remote import get_peer_python

# The best for a synthetic day, by true nCTR, of `dm` at rates from 0.002 to 0.1 and of `ips`. The default
# reduction is slower, and can choose an action outside the pool.
FLAGS = "--cb_type dm --cb_force_legacy -l 0.003"


def _write_examples(path, log, format_labels):
    names = np.array([f" {number}" for number in range(1, len(log.features) + 1)], object)
    with igzip_threaded.open(path, "wt", compresslevel=1, threads=1) as file:
        for chunk in log:
            rows = zip(format_labels(chunk), chunk.context_matrix.unpack_bits().view(bool), strict=True)
            file.writelines(f"{label} |{''.join(names[mask])}\n" for label, mask in rows)


def _format_labels(chunk):
    """The labels omit the pools, which makes Vowpal Wabbit faster."""
    rows = zip(chunk.action_index, chunk.rewards, chunk.pool_sizes, strict=True)
    return [f"{action + 1}:{-int(reward)}:{1 / size:.4f}" for action, reward, size in rows]


def _format_pools(chunk):
    texts = [" ".join(map(str, pool + 1)) for pool in np.split(chunk.pools.actions, chunk.pools.starts[1:-1])]
    return map(texts.__getitem__, chunk.pool_index)


class Job:
    """A training and prediction job. The constructor writes its gzipped input files to `directory`."""

    def __init__(self, train, test, directory):
        self._ids, self._directory = test.action_ids, directory
        _write_examples(directory / "train.gz", train, _format_labels)
        _write_examples(directory / "test.gz", test, _format_pools)

    def run(self):
        """Run two processes, since a single one would also write a prediction for each training event."""
        program = [get_peer_python("vowpalwabbit"), "-m", "vowpalwabbit", "--quiet"]
        for flags in (f"--cb {len(self._ids)} {FLAGS} -d train.gz -f model", "-t -i model -d test.gz -p chosen"):
            subprocess.run(program + flags.split(), cwd=self._directory, check=True)

    def read_choices(self):
        return self._ids[np.loadtxt(self._directory / "chosen", int) - 1]
