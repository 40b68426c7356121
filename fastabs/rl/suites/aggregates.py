"""Scores across environments, with stratified bootstrap confidence intervals (Agarwal et al., 2021)."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import permutations
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastabs._utils.errors import InputError
from fastabs._utils.seeds import Seed, make_generator
from fastabs._utils.validation import Floats, as_finite_array, check_integer
from fastabs.rl.suites.results import Row, SettingRuns, format_captions, group_by_setting
from fastabs.rl.suites.statistics import compute_run_scores

METRICS = ("iqm", "median", "mean", "optimality_gap")
_THRESHOLD_COUNT = 101

type Normalization = bool | Mapping[Any, tuple[float, float]] | Callable[[Any, Floats], ArrayLike]


@dataclass(frozen=True, eq=False)
class SuiteAggregate:
    """The result of `aggregate_suite`. Its tables are lists of dicts, ready for `pandas.DataFrame`.

    Each estimate `x` has its 95% confidence interval in the columns `x_low` and `x_high`.

    Parameters
    ----------
    metrics : list of dict
        A row for each `setting`: its labels, `runs`, `failed`, the interquartile mean `iqm`, the `median` and
        `mean` of the environments' means, and the `optimality_gap`, the mean shortfall from a score of 1.
    improvements : list of dict
        A row for each ordered pair of `setting` and `baseline`: the `probability` that a run of the first beats
        a run of the second in a random environment. A tie counts half.
    profiles : list of dict
        A row for each `setting` and `threshold`: the `fraction` of runs with a higher score.
    scores : dict
        The normalized score of each run, as `scores[setting][env]`.

    Examples
    --------
    >>> from fastabs import aggregate_suite, run_suite
    >>> rows = run_suite("CartPole-v1", {"basis": ["fourier", "tiles"]}, seeds=3, steps=500)
    >>> list(aggregate_suite(rows).scores)
    ['basis=fourier', 'basis=tiles']
    """

    metrics: list[Row]
    improvements: list[Row]
    profiles: list[Row]
    scores: dict[str, dict[Any, Floats]]

    def __str__(self) -> str:
        width = max(map(len, [*self.scores, "setting"]))
        lines = [f"{'setting':{width}}  {'runs':>5}  failed" + "".join(f"  {name:26}" for name in METRICS)]
        for row in self.metrics:
            cells = (f"{row[name]:.3g} [{row[f'{name}_low']:.3g}, {row[f'{name}_high']:.3g}]" for name in METRICS)
            counts = f"{row['setting']:{width}}  {row['runs']:5}  {row['failed']:6}"
            lines.append(counts + "".join(f"  {cell:26}" for cell in cells))
        return "\n".join(map(str.rstrip, lines))

    def __repr__(self) -> str:
        env_count = len(next(iter(self.scores.values())))
        return f"<SuiteAggregate of {len(self.scores)} settings in {env_count} environments>"


def aggregate_suite(
    rows: Iterable[Row] | Any,
    *,
    score: str = "average",
    normalize: Normalization = True,
    thresholds: ArrayLike | None = None,
    resamples: int = 2000,
    seed: Seed = 0,
) -> SuiteAggregate:
    """Compare settings across environments: interquartile mean, probability of improvement, performance profiles.

    The intervals are percentile intervals of a bootstrap that resamples the runs within each environment
    (Agarwal et al., 2021). They are NaN unless each environment has two runs, and too narrow below about ten.
    Every environment has the same weight. A failed run gets the lowest score of any run in its environment, and
    loses to every successful run. Runs on fresh seeds are ignored.

    Parameters
    ----------
    rows : list of dict, or a frame
        The result of `run_suite`. Each setting must have runs in every environment.
    score : str
        The score of a run: "average", "final" or "greedy", as in `summarize_suite`.
    normalize : bool, dict or function
        True maps each environment's lowest score to 0 and its highest to 1, so the result depends on the
        settings that are compared. `{env: (low, high)}` maps fixed reference scores to 0 and 1. A function
        `(env, scores)` returns the normalized scores. False keeps the returns.
    thresholds : array, optional
        The normalized scores at which the profiles are computed. By default 101 that span all runs.
    resamples : int
        The number of bootstrap samples.
    seed : int, numpy.random.Generator or None
        Seeds the bootstrap.

    Returns
    -------
    SuiteAggregate
        Print it for a table.

    Examples
    --------
    >>> from fastabs import aggregate_suite, run_suite
    >>> rows = run_suite(["CartPole-v1", "Acrobot-v1"], {"order": [0, 2]}, seeds=3, steps=3000)
    >>> constant, quadratic = aggregate_suite(rows).metrics
    >>> quadratic["iqm"] > constant["iqm"]
    True
    """
    resamples, rng = check_integer("resamples", resamples, 2), make_generator(seed)
    labels, groups = _tabulate_groups(rows)
    envs = list(next(iter(groups.values())))
    scores: dict[str, dict[Any, Floats]] = {setting: {} for setting in groups}
    ranked: dict[str, list[Floats]] = {setting: [] for setting in groups}
    for env in envs:
        successful = {setting: compute_run_scores(groups[setting][env], score) for setting in groups}
        normalized = _normalize_scores(env, np.concatenate([*successful.values()]), normalize)
        boundaries = np.cumsum([len(values) for values in successful.values()])[:-1]
        for setting, values in zip(groups, np.split(normalized, boundaries), strict=True):
            # Sorting makes the intervals independent of the order of the rows.
            ranked[setting].append(np.sort(np.append(values, [-np.inf] * groups[setting][env].failed_count)))
            scores[setting][env] = ranked[setting][-1].clip(normalized.min())
    if thresholds is None:
        pooled = np.concatenate([values for by_env in scores.values() for values in by_env.values()])
        thresholds = np.unique(np.linspace(pooled.min(), pooled.max(), _THRESHOLD_COUNT))
    thresholds = as_finite_array("thresholds", thresholds, (None,))
    counts = {setting: [_draw_counts(len(values), resamples, rng) for values in ranked[setting]] for setting in groups}
    has_interval = {setting: min(map(len, ranked[setting])) > 1 for setting in groups}
    metrics, profiles, improvements = [], [], []
    for setting, by_env in groups.items():
        values = np.concatenate([*scores[setting].values()])
        weights = np.hstack([count / (count.shape[1] * len(envs)) for count in counts[setting]])
        failed_count = sum(group.failed_count for group in by_env.values())
        row = {"setting": setting} | labels[setting] | {"runs": len(values), "failed": failed_count}
        for name, replicates in _compute_metrics(values, weights, [len(runs) for runs in ranked[setting]]).items():
            row |= _summarize_replicates(name, replicates, has_interval[setting])
        metrics.append(row)
        for threshold, fractions in zip(thresholds.tolist(), (values > thresholds[:, None]) @ weights.T, strict=True):
            interval = _summarize_replicates("fraction", fractions.clip(0, 1), has_interval[setting])
            profiles.append({"setting": setting, "threshold": threshold} | interval)
    for setting, baseline in permutations(groups, 2):
        by_env_wins = map(
            _compute_win_rates, ranked[setting], counts[setting], ranked[baseline], counts[baseline], strict=True
        )
        is_replicated = has_interval[setting] and has_interval[baseline]
        interval = _summarize_replicates("probability", np.mean([*by_env_wins], axis=0), is_replicated)
        improvements.append({"setting": setting, "baseline": baseline} | interval)
    return SuiteAggregate(metrics, improvements, profiles, scores)


def _tabulate_groups(rows: Any) -> tuple[dict[str, Row], dict[str, dict[Any, SettingRuns]]]:
    """Return the labels of each setting and its runs in each environment, both keyed by a unique caption."""
    labels_by_key: dict[str, Row] = {}
    groups_by_key: dict[str, dict[Any, SettingRuns]] = {}
    for group in group_by_setting(rows):
        if not group.fresh:
            labels = {name: value for name, value in group.labels.items() if name != "env"}
            labels_by_key[repr(labels)] = labels
            groups_by_key.setdefault(repr(labels), {})[group.labels.get("env")] = group
    if not groups_by_key:
        raise InputError("rows has only runs on fresh seeds, which aggregate_suite ignores")
    captions = format_captions([*labels_by_key.values()])
    if len(set(captions)) < len(captions):  # Captions round their numbers.
        captions = list(labels_by_key)
    envs = dict.fromkeys(env for by_env in groups_by_key.values() for env in by_env)
    for caption, by_env in zip(captions, groups_by_key.values(), strict=True):
        for env in envs.keys() - by_env:
            raise InputError(f"rows has no run of {caption} in env={env!r}; each setting needs every environment")
    groups = [{env: by_env[env] for env in envs} for by_env in groups_by_key.values()]
    return dict(zip(captions, labels_by_key.values(), strict=True)), dict(zip(captions, groups, strict=True))


def _normalize_scores(env: Any, scores: Floats, normalize: Normalization) -> Floats:
    if not len(scores):
        raise InputError(f"every run in env={env!r} failed, so it has no score")
    scores = as_finite_array(f"the scores of env={env!r}", scores)
    if normalize is False:
        return scores
    if normalize is True:
        # Equal returns of episodes of different lengths can differ by rounding.
        is_constant = math.isclose(scores.min(), scores.max(), rel_tol=1e-9)
        return np.full_like(scores, 0.5) if is_constant else (scores - scores.min()) / np.ptp(scores)
    if callable(normalize):
        return as_finite_array(f"normalize({env!r}, scores)", normalize(env, scores), scores.shape)
    if not isinstance(normalize, Mapping):
        raise InputError(f"normalize must be a bool, a dict of (low, high) or a function, not {normalize!r}")
    # A suite of one environment does not record its name.
    key = next(iter(normalize)) if env is None and len(normalize) == 1 else env
    if key not in normalize:
        raise InputError(f"normalize has no (low, high) for env={env!r}, only for {list(normalize)}")
    low, high = as_finite_array(f"normalize[{key!r}]", normalize[key], (2,))
    if low >= high:
        raise InputError(f"normalize[{key!r}] must have low < high, not {normalize[key]!r}")
    return (scores - low) / (high - low)


def _draw_counts(run_count: int, resamples: int, rng: np.random.Generator) -> Floats:
    """Return the multiplicity of each run: first in the original sample, and then in each bootstrap sample."""
    return np.vstack([np.ones(run_count), rng.multinomial(run_count, np.full(run_count, 1 / run_count), resamples)])


def _compute_metrics(scores: Floats, weights: Floats, run_counts: list[int]) -> dict[str, Floats]:
    """Compute `METRICS` for each row of `weights`, which gives each environment an equal total."""
    env_means = np.add.reduceat(weights * scores, np.cumsum([0, *run_counts[:-1]]), axis=1) * len(run_counts)
    # As in scipy.stats.trim_mean, a whole number of runs is trimmed from each end.
    order, trimmed = np.argsort(scores), len(scores) // 4 / len(scores)
    central_weights = np.diff(weights[:, order].cumsum(axis=1).clip(trimmed, 1 - trimmed), axis=1, prepend=trimmed)
    iqm = central_weights @ scores[order] / (1 - 2 * trimmed)
    values = iqm, np.median(env_means, axis=1), env_means.mean(axis=1), weights @ (1 - scores).clip(0)
    return dict(zip(METRICS, values, strict=True))


def _compute_win_rates(scores: Floats, counts: Floats, baseline_scores: Floats, baseline_counts: Floats) -> Floats:
    """Compute the Mann–Whitney U statistic, as a fraction of all pairs, for each row of the counts."""
    wins = (scores[:, None] > baseline_scores) + 0.5 * (scores[:, None] == baseline_scores)
    return (counts @ wins * baseline_counts).sum(axis=1) / wins.size


def _summarize_replicates(name: str, replicates: Floats, has_interval: bool) -> Row:
    low, high = np.quantile(replicates[1:], [0.025, 0.975]).tolist() if has_interval else (math.nan, math.nan)
    return {name: float(replicates[0]), f"{name}_low": low, f"{name}_high": high}
