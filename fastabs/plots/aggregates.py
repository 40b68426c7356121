"""Plots of a suite's scores across environments."""

from itertools import combinations
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fastabs._utils.errors import InputError
from fastabs._utils.validation import check_choice
from fastabs.plots.figures import create_figure, draw_curve_with_band
from fastabs.plots.panels import add_side_legend, get_line_style
from fastabs.rl.suites.aggregates import METRICS, SuiteAggregate, aggregate_suite
from fastabs.rl.suites.results import Row

_TITLES = dict(zip(METRICS, ("Interquartile mean", "Median", "Mean", "Optimality gap"), strict=True))
_INTERVAL_NOTE = "with 95% stratified bootstrap intervals"
_ROW_INCHES, _CHARACTER_INCHES = 0.35, 0.08


def plot_aggregates(aggregate: SuiteAggregate | Any) -> Figure:
    """Plot each setting's interquartile mean, median, mean and optimality gap across environments.

    Parameters
    ----------
    aggregate : SuiteAggregate, or the result of `run_suite`
        Rows are aggregated with the defaults of `aggregate_suite`.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> from fastabs import plots, run_suite
    >>> rows = run_suite("CartPole-v1", {"basis": ["fourier", "tiles"]}, seeds=3, steps=500)
    >>> plots.save_figure(plots.plot_aggregates(rows), "aggregates.png")
    """
    rows = _as_aggregate(aggregate).metrics
    figure, panels = _create_interval_panels([_format_setting(row) for row in rows], len(METRICS), 2.2)
    for axes, name in zip(panels, METRICS, strict=True):
        _draw_intervals(axes, rows, name, [f"C{index}" for index in range(len(rows))])
        axes.set_title(_TITLES[name])
    figure.supxlabel(f"Normalized score, {_INTERVAL_NOTE}", fontsize="medium")
    return figure


def plot_improvement(aggregate: SuiteAggregate | Any, baseline: str | None = None) -> Figure:
    """Plot the probability that a run of one setting beats a run of another in a random environment.

    Parameters
    ----------
    aggregate : SuiteAggregate, or the result of `run_suite`
        Rows are aggregated with the defaults of `aggregate_suite`.
    baseline : str, optional
        The `setting` to compare the others with, such as "order=3". By default each pair is drawn once.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> from fastabs import plots, run_suite
    >>> rows = run_suite("CartPole-v1", {"basis": ["fourier", "tiles"]}, seeds=3, steps=500)
    >>> plots.save_figure(plots.plot_improvement(rows, "basis=tiles"), "improvement.png")
    """
    aggregate = _as_aggregate(aggregate)
    settings = list(aggregate.scores)
    if len(settings) < 2:
        raise InputError(f"plot_improvement needs at least two settings, not only {settings}")
    if baseline is None:
        pairs = set(combinations(settings, 2))
    else:
        pairs = {(setting, check_choice("baseline", baseline, settings)) for setting in settings}
    rows = [row for row in aggregate.improvements if (row["setting"], row["baseline"]) in pairs]
    figure, (axes,) = _create_interval_panels([f"{row['setting']}  >  {row['baseline']}" for row in rows], 1, 5.5)
    axes.axvline(0.5, color="gray", linestyle="--", linewidth=1)
    _draw_intervals(axes, rows, "probability", [f"C{settings.index(row['setting'])}" for row in rows])
    axes.set(xlim=(-0.02, 1.02), title="Probability of improvement", xlabel=f"Probability, {_INTERVAL_NOTE}")
    return figure


def plot_performance_profiles(aggregate: SuiteAggregate | Any) -> Figure:
    """Plot the fraction of each setting's runs whose normalized score exceeds a threshold.

    Parameters
    ----------
    aggregate : SuiteAggregate, or the result of `run_suite`
        Rows are aggregated with the defaults of `aggregate_suite`.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> from fastabs import plots, run_suite
    >>> rows = run_suite("CartPole-v1", {"basis": ["fourier", "tiles"]}, seeds=3, steps=500)
    >>> plots.save_figure(plots.plot_performance_profiles(rows), "profiles.png")
    """
    aggregate = _as_aggregate(aggregate)
    figure, (axes,) = create_figure(size=(10, max(4.5, 1 + 0.2 * len(aggregate.metrics))))
    columns = "threshold", "fraction", "fraction_low", "fraction_high"
    for index, metrics in enumerate(aggregate.metrics):
        points = sorted([row[c] for c in columns] for row in aggregate.profiles if row["setting"] == metrics["setting"])
        x, y, low, high = zip(*points, strict=True)
        draw_curve_with_band(axes, x, y, low, high, label=_format_setting(metrics), **get_line_style(index))
    axes.set(xlabel="Normalized score τ", ylabel="Fraction of runs with a score above τ", ylim=(-0.02, 1.02))
    axes.set_title(f"Performance profiles, {_INTERVAL_NOTE}")
    add_side_legend(axes)
    return figure


def _as_aggregate(aggregate: Any) -> SuiteAggregate:
    return aggregate if isinstance(aggregate, SuiteAggregate) else aggregate_suite(aggregate)


def _format_setting(row: Row) -> str:
    return row["setting"] + (f" ({row['failed']} of {row['runs']} failed)" if row["failed"] else "")


def _create_interval_panels(labels: list[str], columns: int, panel_inches: float) -> tuple[Figure, list[Axes]]:
    width = columns * panel_inches + _CHARACTER_INCHES * max(map(len, labels))
    figure, panels = create_figure(columns, size=(width, 1.3 + min(_ROW_INCHES * len(labels), 60)))
    for axes in panels:
        axes.set_yticks(range(len(labels)), labels if axes is panels[0] else [""] * len(labels), parse_math=False)
        axes.set_ylim(len(labels) - 0.5, -0.5)
        axes.use_sticky_edges = False
    return figure, panels


def _draw_intervals(axes: Axes, rows: list[Row], name: str, colors: list[str]) -> None:
    estimates, lows, highs = ([row[column] for row in rows] for column in (name, f"{name}_low", f"{name}_high"))
    axes.hlines(range(len(rows)), lows, highs, colors, linewidth=12, alpha=0.7)
    axes.plot(estimates, range(len(rows)), "k|", markersize=14)
