import json
from dataclasses import dataclass

import pytest
from hypothesis import settings

from fastabs.cli.main import run

# No deadline: an example may have to compile a kernel.
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@dataclass
class CommandResult:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    """Run a command in this process."""

    def run_command(*arguments):
        status = run([str(argument) for argument in arguments])
        return CommandResult(status, *capsys.readouterr())

    return run_command
