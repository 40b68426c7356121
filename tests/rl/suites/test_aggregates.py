import numpy as np
import pandas as pd
import pytest
from scipy import stats

from fastabs import InputError, aggregate_suite, plots

SCORES = dict(zip("ab", np.random.default_rng(0).gamma(2, [[[0.3]], [[0.4]]], (2, 7, 3)).round(1), strict=True))


def make_rows(scores):
    """Return a suite's rows from a (runs, environments) matrix for each name. NaN is a failed run."""
    return [
        {"env": f"env{env}", "name": name, "seed": seed, "episode": 1, "steps": 1, "return": value, "diverged": False}
        for name, matrix in scores.items()
        for (seed, env), value in np.ndenumerate(np.array(matrix, float))
    ]


def compute_reference(a, b):
    """The definitions of Agarwal et al. (2021), on (..., runs, environments) arrays."""
    pooled, env_means = a.reshape(*a.shape[:-2], -1), a.mean(axis=-2)
    return {
        "iqm": stats.trim_mean(pooled, 0.25, axis=-1),
        "median": np.median(env_means, axis=-1),
        "mean": env_means.mean(axis=-1),
        "optimality_gap": 1 - np.minimum(pooled, 1).mean(axis=-1),
        "fraction": (pooled > 0.55).mean(axis=-1),
        "probability": stats.mannwhitneyu(a, b, axis=-2, method="asymptotic").statistic.mean(axis=-1)
        / a.shape[-2] ** 2,
    }


def test_estimates_and_intervals_match_naive_bootstrap():
    result = aggregate_suite(make_rows(SCORES), normalize=False, thresholds=[0.55], resamples=20_000)
    row = result.metrics[0] | result.profiles[0] | result.improvements[0]
    rng = np.random.default_rng(1)
    samples = [scores[rng.integers(7, size=(20_000, 7, 3)), range(3)] for scores in SCORES.values()]
    replicates = compute_reference(*samples)
    for name, expected in compute_reference(*SCORES.values()).items():
        assert row[name] == pytest.approx(expected)
        interval = np.quantile(replicates[name], [0.025, 0.975])
        assert [row[f"{name}_low"], row[f"{name}_high"]] == pytest.approx(interval, abs=0.015)


def test_default_ignores_units_and_row_order():
    expected = aggregate_suite(make_rows(SCORES))
    rows = make_rows({name: scores[::-1] * [1, 1000, 0.01] - [5, 0, 3] for name, scores in SCORES.items()})
    result = aggregate_suite(pd.DataFrame(rows))
    assert result.metrics == [pytest.approx(row) for row in expected.metrics]
    assert str(result).splitlines()[1].split()[:3] == ["name=a", "21", "0"]


def test_normalization_is_overridable():
    rows = make_rows({"a": [[10, -3], [30, -3]]})
    for normalize, expected in [
        (True, [[0, 1], [0.5, 0.5]]),
        ({"env0": (0, 20), "env1": (-4, 0)}, [[0.5, 1.5], [0.25, 0.25]]),
        (lambda env, scores: scores + int(env[-1]), [[10, 30], [-2, -2]]),
    ]:
        np.testing.assert_allclose([*aggregate_suite(rows, normalize=normalize).scores["name=a"].values()], expected)


def test_failed_run_scores_lowest_and_loses():
    result = aggregate_suite(make_rows({"a": [[np.nan], [np.nan]], "b": [[4], [4]]}), normalize=False)
    assert [(row["failed"], row["mean"]) for row in result.metrics] == [(2, 4), (0, 4)]
    assert [row["probability"] for row in result.improvements] == [0, 1]


def test_environments_have_equal_weight():
    rows = [row for row in make_rows({"a": [[0, 1]] * 6}) if row["env"] == "env0" or row["seed"] < 2]
    (row,) = aggregate_suite(rows, normalize=False).metrics
    assert (row["runs"], row["mean"], row["iqm"]) == pytest.approx((8, 0.5, 0.5))


def test_single_run_has_no_interval():
    (row,) = aggregate_suite(make_rows({"a": [[1, 2]]}), normalize=False).metrics
    np.testing.assert_allclose([row["iqm"], row["iqm_low"], row["iqm_high"]], [1.5, np.nan, np.nan])


def test_settings_with_equal_captions_stay_distinct():
    assert len(aggregate_suite(make_rows({0.12345678: [[1]], 0.12345679: [[2]]})).scores) == 2


@pytest.mark.parametrize(
    ("scores", "settings", "message"),
    [
        ({"a": [[1, 2]], "b": [[1]]}, {}, "no run of name=b in env='env1'"),
        ({"a": [[np.nan]]}, {}, "every run in env='env0' failed"),
        ({"a": [[1]]}, {"normalize": {"other": (0, 1)}}, r"no \(low, high\) for env='env0'"),
        ({"a": [[1]]}, {"normalize": {"env0": (1, 1)}}, "low < high"),
        ({"a": [[1]]}, {"normalize": "range"}, "normalize must be"),
        ({"a": [[1]]}, {"score": "best"}, "score"),
    ],
)
def test_invalid_input_raises(scores, settings, message):
    with pytest.raises(InputError, match=message):
        aggregate_suite(make_rows(scores), **settings)


def test_plots_draw_estimates_with_literal_labels():
    result = aggregate_suite(make_rows({"$x^$": SCORES["a"], "b": SCORES["b"]}))
    figures = plots.plot_aggregates(result), plots.plot_improvement(result), plots.plot_performance_profiles(result)
    for figure in figures:
        figure.draw_without_rendering()  # It raises if a label is parsed as mathtext.
    metrics, improvement, profiles = (figure.axes[0] for figure in figures)
    assert list(metrics.lines[0].get_xdata()) == [row["iqm"] for row in result.metrics]
    assert list(improvement.lines[-1].get_xdata()) == [result.improvements[0]["probability"]]
    assert list(profiles.lines[0].get_ydata()) == [row["fraction"] for row in result.profiles[:101]]
    (label,) = plots.plot_improvement(result, "name=$x^$").axes[0].get_yticklabels()
    assert label.get_text() == "name=b  >  name=$x^$"
