"""The second paper's Figure 2 for any log: nCTR against the number of components, for each method."""

from collections.abc import Sequence
from typing import Any

from fastabs.clicklog.events import Events
from fastabs.off_policy.estimators import EstimatorName, get_estimator
from fastabs.off_policy.evaluation import compare_policies
from fastabs.off_policy.report import ComponentCurves
from fastabs.recommender.solvers.paper.baselines import DEFAULT, METHODS, fit_baselines

DEFAULT_COMPONENT_COUNTS = (1, 2, 3, 5, 8, 16)


def compare_components(
    train: Events,
    test: Events | None = None,
    *,
    components: Sequence[int] = DEFAULT_COMPONENT_COUNTS,
    estimator: EstimatorName | None = None,
    workers: int | None = None,
) -> ComponentCurves:
    """Fit every method on `train` in memory, and evaluate all of them in one pass over `test`.

    If `test` is None, they are evaluated in-sample, which biases the estimates upward.
    """
    get_estimator(estimator)
    train_log = train.collect()
    baselines = fit_baselines(train_log, components, workers=workers)
    policies: dict[Any, Any] = {**baselines.policies, "single": baselines.best_single}
    scores = compare_policies(policies, train_log if test is None else test, estimator, workers=workers)
    counts = sorted({count for _, count in baselines.policies})
    return ComponentCurves(
        counts,
        {method: [scores[method, count] for count in counts] for method in METHODS},
        {
            method: [scores.difference((DEFAULT, count), (method, count)) for count in counts]
            for method in METHODS
            if method != DEFAULT
        },
        scores["single"],
        test is None,
        baselines.lowered_steps,
    )
