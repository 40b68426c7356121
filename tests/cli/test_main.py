import platform
import subprocess
import sys

import pytest

# Runs `main`, then prints the page faults of repeatedly allocating and freeing a chunk's buffers.
PAGE_FAULT_SCRIPT = """
import contextlib, resource
from fastabs.cli.main import main
with contextlib.suppress(SystemExit):
    main()
start = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
for _ in range(50):
    buffers = [b"x" * (1 << 20) for _ in range(8)]
    del buffers
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - start)
"""


@pytest.mark.parametrize("group", [[], ["clicks"], ["playroom"], ["reproduce"]])
def test_group_without_subcommand_prints_help(cli, group):
    result = cli(*group)
    assert (result.status, result.out, result.err) == (2, "", cli(*group, "--help").out)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="requires glibc's allocator")
def test_log_commands_reuse_freed_memory():
    def count_page_faults(command):
        output = subprocess.check_output([sys.executable, "-c", PAGE_FAULT_SCRIPT, command, "--help"])
        return int(output.split()[-1])

    assert 10 * max(count_page_faults("clicks"), count_page_faults("demo")) < count_page_faults("playroom")
