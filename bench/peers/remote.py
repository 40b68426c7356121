"""Remote calls to a peer's module that runs in a separate virtual environment."""

import os
import pickle
import subprocess
import sys
from importlib import import_module
from pathlib import Path

ROOT = Path(__file__).parents[2]


def get_peer_python(environment):
    return sys.executable if environment is None else ROOT / ".peers" / environment / "bin" / "python"


class RemotePeer:
    """`peer.call("name", *arguments)`. Pass lists and paths: the two sides' NumPy versions may differ."""

    def __init__(self, python, module):
        thread_limits = dict.fromkeys(["OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "POLARS_MAX_THREADS"], "1")
        self._process = subprocess.Popen(
            [python, "-m", "bench.peers.remote", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=ROOT,
            env=os.environ | thread_limits,
        )

    def call(self, function, *arguments):
        pickle.dump((function, arguments), self._process.stdin)
        self._process.stdin.flush()
        return pickle.load(self._process.stdout)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self._process.communicate()


def serve_calls(module_name):
    with os.fdopen(os.dup(1), "wb") as replies:
        os.dup2(2, 1)  # Redirect the peer's stdout, which would corrupt the pickled replies.
        module = import_module(f"bench.peers.{module_name}")
        while sys.stdin.buffer.peek(1):
            function, arguments = pickle.load(sys.stdin.buffer)
            pickle.dump(getattr(module, function)(*arguments), replies)
            replies.flush()


if __name__ == "__main__":
    serve_calls(sys.argv[1])
