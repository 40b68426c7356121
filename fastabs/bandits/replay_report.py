"""Learning curves of a replay, and confidence intervals that include the variance due to learning.

A learning policy's matches are not independent: an early click changes its later choices. Its estimate
therefore varies between runs by several times the sampling noise of the clicks.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastabs._utils.readonly import as_readonly
from fastabs._utils.validation import Floats
from fastabs.clicklog.log import ClickLog
from fastabs.off_policy.intervals import Interval
from fastabs.off_policy.report import Report, get_metric

_POINT_COUNT, _BATCH_COUNT = 200, 10
# The fraction of the between-run variance that averaging does not remove, because the runs share one log.
# Without it, UCB's intervals undercover in tests/bandits/agreement.py.
_SHARED_VARIANCE_FRACTION = 0.1


@dataclass(frozen=True, eq=False)
class Curve:
    """A learning curve: a policy's cumulative estimates at about 200 points of the log.

    Attributes
    ----------
    events : ndarray
        The number of events up to each point.
    times : ndarray or None
        The time of each point, if the log has times.
    value, nctr : ndarray
        (runs, points): the mean reward, and its ratio to the uniform policy's. NaN while undefined.
    """

    events: np.ndarray
    times: np.ndarray | None
    value: Floats
    nctr: Floats


class Timeline:
    """Sums over consecutive segments of a log of `event_count` events."""

    def __init__(self, event_count: int, run_count: int) -> None:
        self._count, point_count = event_count, min(_POINT_COUNT, event_count)
        self._edges = np.arange(point_count + 1) * event_count // point_count
        self._reward_sums, self._matches = np.zeros((2, run_count, point_count))
        self._uniform_reward_sums = np.zeros(point_count)
        self._times = np.full(point_count, np.nan)

    def add_events(self, events: ClickLog, event_indices: np.ndarray, matched: Sequence[np.ndarray]) -> None:
        rewards, point_count = events.rewards, len(self._times)
        points = np.repeat(np.arange(point_count), np.diff(event_indices.searchsorted(self._edges)))
        clicked = np.flatnonzero(rewards != 0)
        sizes = events.pools.sizes[events.pool_index[clicked]]
        self._uniform_reward_sums += np.bincount(points[clicked], rewards[clicked] / sizes, point_count)
        for reward_sums, matches, rows in zip(
            self._reward_sums, self._matches, map(np.flatnonzero, matched), strict=True
        ):
            reward_sums += np.bincount(points[rows], rewards[rows], point_count)
            matches += np.bincount(points[rows], minlength=point_count)
        if events.timestamps is not None:
            last_indices = np.flatnonzero(np.diff(points, append=-1))
            self._times[points[last_indices]] = events.timestamps[last_indices]

    def make_curve(self, runs: slice, has_nctr: bool) -> Curve:
        reward_sums = self._reward_sums[runs].cumsum(axis=1)
        value, nctr = (
            np.divide(reward_sums, denominator, np.full_like(reward_sums, np.nan), where=denominator > 0)
            for denominator in (self._matches[runs].cumsum(axis=1), has_nctr * self._uniform_reward_sums.cumsum())
        )
        times = None if np.isnan(self._times).all() else as_readonly(np.fmax.accumulate(self._times))
        return Curve(as_readonly(self._edges[1:]), times, as_readonly(value), as_readonly(nctr))

    def widen_intervals(self, report: Report, run: int) -> Report:
        """Widen the intervals to at least those of the batch means method, with `_BATCH_COUNT` batches."""
        if len(self._times) < _BATCH_COUNT:
            return report
        batch_starts, changes = np.arange(_BATCH_COUNT) * len(self._times) // _BATCH_COUNT, {}
        for name, denominator in (("value", self._matches[run]), ("nctr", self._uniform_reward_sums)):
            value, interval = get_metric(report, name == "nctr")
            if value is not None and interval is not None:
                residuals = (
                    np.add.reduceat(self._reward_sums[run] - value * denominator, batch_starts) / denominator.sum()
                )
                margin = _compute_t_margin(_BATCH_COUNT * residuals)
                low, high = min(interval[0], value - margin), max(interval[1], value + margin)
                changes[f"{name}_interval"] = _clip_interval(low, high, interval)
        return replace(report, **changes)  # type: ignore[arg-type]


def average_reports(runs: Sequence[Report], notes: tuple[str, ...]) -> Report:
    """Return the mean of `runs`. Its intervals add the between-run variance to the log's sampling noise."""
    changes: dict[str, Any] = {
        name: round(sum(getattr(run, name) for run in runs) / len(runs))
        for name in ("matches", "matched_clicks", "effective_sample_size")
    }
    for name in ("value", "nctr"):
        estimates = [get_metric(run, name == "nctr") for run in runs]
        changes[name] = changes[f"{name}_interval"] = None
        table = np.array([(value, *interval) for value, interval in estimates if interval is not None])
        if len(table) == len(runs):
            mean, *bounds = table.mean(axis=0).tolist()
            run_margin = _compute_t_margin(table[:, 0]) * np.sqrt(1 + _SHARED_VARIANCE_FRACTION * len(runs))
            below, above = np.hypot(np.subtract(bounds, mean), run_margin)
            changes[name], changes[f"{name}_interval"] = (mean, _clip_interval(mean - below, mean + above, bounds))
    return replace(runs[0], **changes, notes=notes)


def _compute_t_margin(values: Floats) -> float:
    """Return the half-width of Student's 95% confidence interval for the mean of `values`."""
    from scipy.special import stdtrit

    return float(stdtrit(len(values) - 1, 0.975) * values.std(ddof=1) / np.sqrt(len(values)))


def _clip_interval(low: float, high: float, original: Sequence[float]) -> Interval:
    return float(max(low, 0) if original[0] >= 0 else low), float(high)
