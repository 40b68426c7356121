"""Five policies on fifteen synthetic days: `python -m bench.scale_replay DIRECTORY`, as for scale_goals."""

import sys
from pathlib import Path

from bench.scale_goals import run_command, write_missing_days

if __name__ == "__main__":
    directory = Path(sys.argv[1])
    directory.mkdir(parents=True, exist_ok=True)
    days, model = write_missing_days(directory, "r6b", 15, 1_870_000), directory / "goals.npz"
    if not model.exists():
        run_command("fit", days[0], "-o", model)
    result, seconds, peak_megabytes = run_command("replay", *days, "--goals", model)
    for name, report in result["reports"].items():
        print(f"{name}: nCTR {report['nctr']:.2f} on {report['events']:,} events")
    print(f"{seconds:.1f} s, {peak_megabytes:.0f} MB")
