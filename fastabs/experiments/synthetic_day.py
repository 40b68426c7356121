"""An end-to-end run on a synthetic day, with the ground truth beside the estimates."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

from fastabs._utils.atomic_files import FilePath
from fastabs._utils.seeds import Seed
from fastabs.clicklog.log import ClickLog
from fastabs.clicklog.reading import read_clicks
from fastabs.clicklog.synthetic.days import SyntheticClicks
from fastabs.off_policy.evaluation import evaluate
from fastabs.off_policy.report import Report
from fastabs.recommender.lga import LGA


@dataclass(frozen=True, eq=False)
class SyntheticDay:
    """`true_nctr` is the model's true nCTR on `test`, and `best_nctr` is that of the optimal policy."""

    path: Path
    events: int
    model: LGA
    test: ClickLog
    report: Report
    true_nctr: float
    best_nctr: float
    seconds: dict[str, float]


def run_synthetic_day(directory: FilePath, *, events: int | None = None, seed: Seed = 0) -> SyntheticDay:
    """Write a gzipped R6B day into `directory`, read it, fit on its first 70%, and evaluate on the rest."""
    seconds = {}

    def run_timed[Result](name: str, function: Callable[[], Result]) -> Result:
        start = perf_counter()
        result = function()
        seconds[name] = perf_counter() - start
        return result

    generator, path = SyntheticClicks(events, seed=seed), Path(directory) / "synthetic-day.gz"
    run_timed("write", lambda: generator.write(path))
    log = run_timed("read", lambda: read_clicks(path))
    train, test = log.split(0.7)
    model = run_timed("fit", lambda: LGA().fit(train))
    report = run_timed("score", lambda: evaluate(model, test))
    true_nctr, best_nctr = (
        generator.true_nctr(test, choices) for choices in (model.choose(test), generator.best_choices(test))
    )
    return SyntheticDay(path, len(log), model, test, report, true_nctr, best_nctr, seconds)
