"""Time and peak memory of the commands at the full data sets' size, on synthetic logs.

    python -m bench.scale_goals DIRECTORY [r6b|r6a] [--events N]

The logs take about 2 GB in DIRECTORY, and are reused by the next run.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from time import perf_counter

# A child inherits its parent's peak RSS, so the command is started by a small intermediate process.
_PEAK_MEMORY_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def run_command(*arguments):
    """Run `fastabs clicks ...`. Return its JSON output, wall time in seconds and peak memory in MB."""
    argv = [
        sys.executable,
        "-c",
        _PEAK_MEMORY_SCRIPT,
        sys.executable,
        "-m",
        "fastabs",
        "clicks",
        *map(str, arguments),
        "--json",
    ]
    start = perf_counter()
    result, peak = subprocess.run(argv, stdout=subprocess.PIPE, check=True, text=True).stdout.splitlines()
    return (json.loads(result), perf_counter() - start, int(peak) * (1 if sys.platform == "darwin" else 1024) / 1e6)


def write_missing_days(directory, format, days, events):
    from fastabs.clicklog.synthetic.days import SyntheticClicks

    generator = SyntheticClicks(events, days=days, format=format, seed=0)
    paths = [directory / f"{format}-{events}-{day:02}.gz" for day in range(days)]
    for day, path in enumerate(paths):
        if not path.exists():
            generator.write(path, day)
    return paths


def measure_commands(name, paths, directory):
    model = directory / "model.npz"
    for arguments in (["evaluate"], ["fit", "-o", model], ["recommend", model, "-o", os.devnull]):
        result, seconds, peak = run_command(*arguments, *paths)
        events = result.get("users") or result["events"] + result.get("fitted_events", 0)
        print(
            f"| {name} | {arguments[0]} | {events:,} | {seconds:.1f} |",
            f"{1e9 * seconds / events:.0f} | {peak:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("format", nargs="?", choices=["r6b", "r6a"])
    parser.add_argument("--events", type=int, help="events per day; the default is that of the real data")
    options = parser.parse_args()
    options.directory.mkdir(parents=True, exist_ok=True)
    print("| Log | Command | Events | Seconds | ns an event | Peak MB |\n|---|---|---|---|---|---|")
    if options.format != "r6a":
        days = write_missing_days(options.directory, "r6b", 15, options.events or 1_870_000)
        measure_commands("2 R6B days", days[:2], options.directory)
        measure_commands("15 R6B days", days, options.directory)
    if options.format != "r6b":
        measure_commands(
            "1 R6A day", write_missing_days(options.directory, "r6a", 1, options.events or 4_700_000), options.directory
        )
