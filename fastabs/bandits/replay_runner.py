"""Replay (Li, Chu, Langford and Schapire, 2010): a policy chooses at each event of a uniform log, and is
rewarded and updated only where its choice matches the logged action."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from fastabs._utils import progress
from fastabs._utils.blas import limit_blas_threads
from fastabs._utils.errors import InputError
from fastabs._utils.executors import get_worker_count, map_in_order
from fastabs._utils.seeds import Seed, draw_run_seeds
from fastabs._utils.validation import check_integer
from fastabs.bandits.base import Bandit, BanditPolicy
from fastabs.bandits.rejection_sampling import RejectionSampler
from fastabs.bandits.replay_report import Curve, Timeline, average_reports
from fastabs.clicklog.events import Events
from fastabs.clicklog.log import replace_fields
from fastabs.off_policy import estimators
from fastabs.off_policy.blocks import Block, LogMetadata
from fastabs.off_policy.estimates import Estimates
from fastabs.off_policy.policies import Policy, as_policy
from fastabs.off_policy.report import Report, align_columns, format_estimate
from fastabs.off_policy.scorer import count_unseen
from fastabs.off_policy.totals import FIRST_POLICY, Scores, Totals
from fastabs.recommender.lga import check_events

_SHUFFLE_WINDOW_COUNT = 50


class _GeneralNote(str):
    """A note that `Replay.notes` does not prefix with policy names."""

    __slots__ = ()


_SINGLE_RUN_NOTE = _GeneralNote(
    "A learning policy's interval covers this run only. Results also vary between runs: pass several seeds "
    "(seeds=, --seeds) for an interval of their mean."
)


@dataclass(frozen=True, eq=False, repr=False)
class Replay:
    """The results of `replay`, by policy name. It prints as a table.

    Attributes
    ----------
    reports : mapping
        Each policy's `Report`. With several seeds, a learning policy's has the means over its runs.
    policies : mapping
        Each policy's state after its first run.
    runs : mapping
        The report of each run of each policy.
    curves : mapping
        Each policy's learning `Curve`.
    """

    reports: Mapping[Any, Report]
    policies: Mapping[Any, Any]
    runs: Mapping[Any, tuple[Report, ...]]
    curves: Mapping[Any, Curve]

    @property
    def report(self) -> Report:
        """The report of the only policy."""
        return self._get_single(self.reports, "reports")

    @property
    def policy(self) -> Any:
        """The only policy, in its state after the first run."""
        return self._get_single(self.policies, "policies")

    @staticmethod
    def _get_single(mapping: Mapping[Any, Any], name: str) -> Any:
        if len(mapping) > 1:
            raise InputError(f"{len(mapping)} policies were replayed: index {name} by a policy's name")
        return next(iter(mapping.values()))

    def format_rows(self) -> list[tuple[str, ...]]:
        """Format a header row, and a row of estimates for each policy."""
        return [
            ("policy", "nCTR (95% interval)", "mean reward (95% interval)", "matches", "runs"),
            *(
                (
                    str(name),
                    format_estimate(report.nctr, report.nctr_interval, ".2f"),
                    format_estimate(report.value, report.value_interval, ".4g"),
                    f"{report.matches:,}",
                    str(len(self.runs[name])),
                )
                for name, report in self.reports.items()
            ),
        ]

    def notes(self) -> list[str]:
        """Return the distinct notes, each prefixed with its policies' names unless it applies to all."""
        names_by_note: dict[str, list[str]] = {}
        for name, report in self.reports.items():
            for note in report.notes:
                names_by_note.setdefault(note, []).append(str(name))
        return [
            note if len(names) == len(self.reports) or isinstance(note, _GeneralNote) else f"{', '.join(names)}: {note}"
            for note, names in names_by_note.items()
        ]

    def __repr__(self) -> str:
        return "\n".join([*align_columns(self.format_rows()), *self.notes()])

    def __reduce__(self) -> tuple[Any, ...]:
        return _make_replay, tuple(map(dict, vars(self).values()))


def _make_replay(*fields: dict[Any, Any]) -> Replay:
    return Replay(*map(MappingProxyType, fields))


class _Run(NamedTuple):
    """If `shuffle_window` is not 0, the run shuffles the events within windows of that size."""

    name: Any
    user_policy: Any
    policy: Policy
    rng: np.random.Generator
    shuffle_window: int

    def replay_block(self, block: Block, accepted_indices: np.ndarray | None) -> np.ndarray:
        if not self.policy.is_learning:
            return self.policy.replay_block(block, self.rng)[
                slice(None) if accepted_indices is None else accepted_indices
            ]
        events = block.events if accepted_indices is None else block.events[accepted_indices]
        if not self.shuffle_window:
            return self.policy.replay_block(Block(events, block.start), self.rng)
        order, matched = np.arange(len(events)), np.empty(len(events), bool)
        for start in range(0, len(order), self.shuffle_window):
            self.rng.shuffle(order[start : start + self.shuffle_window])
        matched[order] = self.policy.replay_block(Block(events[order], block.start), self.rng)
        return matched


def replay(policy: Any, log: Events, *, seeds: int = 1, seed: Seed = None, workers: int | None = None) -> Replay:
    """Train policies on a log as if online, and estimate their mean reward (the replay method).

    A policy chooses at each event, in time order. Where its choice matches the logged action, it receives the
    reward and is updated. With pools of k actions it learns from about 1/k of the events.

    Parameters
    ----------
    policy : policy, or dict of policies by name
        A bandit such as `LinUCB()`. An object with `probabilities(context, pool)`, which gives a probability
        for each id of the pool, and optionally `update(context, action, reward)`. Or anything else that
        `evaluate` takes. The policy is copied, and is not changed.
    log : ClickLog or ClickScan
        Events whose actions were drawn uniformly from their pools. A log with other propensities, logged or
        estimated, or with weights, is first reduced to a uniform subset by rejection sampling.
    seeds : int
        The number of runs of each learning policy. Runs after the first use other random numbers, and
        shuffle the events within each fiftieth of the log.
    seed : int or numpy.random.Generator, optional
        Seeds the shuffles, the rejection sampling, and policies that have no seed.
    workers : int, optional
        The number of threads for the runs. The default is one per core.

    Returns
    -------
    Replay
        For one policy, its `report` and the trained `policy`. For several, `reports` and `policies` by name.
        nCTR, the normalised click-through rate, is the mean reward divided by the uniform policy's.

    Examples
    --------
    >>> from fastabs import UCB, LinUCB, SyntheticClicks, replay
    >>> log = SyntheticClicks(100_000, articles=6, features=12, seed=0).log()
    >>> result = replay(LinUCB(), log)
    >>> result.report.nctr > 1, result.policy.updates == result.report.matches
    (True, True)
    >>> print(replay({"LinUCB": LinUCB(), "UCB": UCB()}, log, seeds=5, seed=0))
    policy  nCTR (95% interval)  mean reward (95% interval)  matches  runs
    LinUCB  ...
    """
    seeds, thread_count = check_integer("seeds", seeds, 1, 1000), get_worker_count(workers)
    policies_by_name = policy if isinstance(policy, Mapping) else {type(policy).__name__: policy}
    if not policies_by_name:
        raise InputError("there are no policies to replay")
    sorted_log = check_events(log).in_time_order()
    metadata, (sampling_seed, *run_seeds) = LogMetadata(sorted_log), draw_run_seeds(seed, 1 + seeds)
    if not metadata.event_count:
        raise InputError("the log holds no events to replay")
    runs = [
        run
        for name, user_policy in policies_by_name.items()
        for run in _make_runs(name, user_policy, log, metadata, run_seeds)
    ]
    thread_count = min(thread_count, len(runs)) if all(run.policy.is_compiled for run in runs) else 1
    sampler, rng = RejectionSampler(metadata), np.random.default_rng(sampling_seed)
    totals, timeline = Totals(len(runs), estimators.Replay()), Timeline(metadata.event_count, len(runs))
    with limit_blas_threads(), progress.track_task("Replaying", metadata.event_count, "events") as advance:
        for block in metadata.iter_blocks(sampler.needs_keys):
            accepted_indices = sampler.sample_indices(block, rng)
            block = block._replace(events=replace_fields(block.events, weights=None))  # Sampling has applied them.
            if accepted_indices is None or len(accepted_indices):
                replay_block = partial(_Run.replay_block, block=block, accepted_indices=accepted_indices)
                _accumulate_block(
                    totals,
                    timeline,
                    runs,
                    block,
                    accepted_indices,
                    [*map_in_order(replay_block, runs, workers=thread_count)],
                )
            advance(len(block.events))
    return _summarize_runs(runs, totals, timeline, metadata.event_count if sampler.is_needed else None)


def _make_runs(name: Any, user_policy: Any, log: Events, metadata: LogMetadata, seeds: list[int]) -> Iterator[_Run]:
    is_per_event = isinstance(user_policy, list | tuple | np.ndarray) and metadata.log is not log
    if is_per_event and (metadata.get_source_rows() != LogMetadata(log).get_source_rows()).any():
        raise InputError(f"{name} has a row for each event, but replay sorts them: pass log.in_time_order()")
    for index, seed in enumerate(seeds):
        policy_copy = user_policy
        if isinstance(user_policy, Bandit):
            policy_copy = user_policy._copy_for_run(index, seed)
        elif hasattr(user_policy, "probabilities") and hasattr(user_policy, "update"):
            policy_copy = copy.deepcopy(user_policy)
        policy = (
            BanditPolicy(policy_copy)
            if isinstance(policy_copy, Bandit)
            else as_policy(str(name), policy_copy, metadata)
        )
        shuffle_window = max(metadata.event_count // _SHUFFLE_WINDOW_COUNT, 2) if index else 0
        yield _Run(name, policy_copy, policy, np.random.default_rng(seed), shuffle_window)
        if not policy.is_learning:
            return


def _accumulate_block(
    totals: Totals, timeline: Timeline, runs: list[_Run], block: Block, accepted_indices: Any, matched: list[np.ndarray]
) -> None:
    events = block.events if accepted_indices is None else block.events[accepted_indices]
    totals.add(events, Scores(matched))
    timeline.add_events(
        events, block.start + (np.arange(len(events)) if accepted_indices is None else accepted_indices), matched
    )
    for index, run in enumerate(runs, FIRST_POLICY):
        if run.policy.model is not None:
            count_unseen(totals, index, run.policy.model, events)


def _summarize_runs(runs: list[_Run], totals: Totals, timeline: Timeline, original_event_count: int | None) -> Replay:
    estimates, indices_by_name = Estimates(totals, [run.policy.model for run in runs], False), dict[Any, list[int]]()
    for index, run in enumerate(runs):
        indices_by_name.setdefault(run.name, []).append(index)
        estimates.check_support(FIRST_POLICY + index, run.name)
    reports, policies, reports_by_name, curves = {}, {}, {}, {}
    for name, run_indices in indices_by_name.items():
        reports_by_name[name] = run_reports = tuple(
            estimates.make_report(FIRST_POLICY + index) for index in run_indices
        )
        report, first_run, notes = run_reports[0], runs[run_indices[0]], list[str]()
        if len(run_indices) > 1:
            report = average_reports(run_reports, estimates.get_notes(FIRST_POLICY + run_indices[0]))
        elif first_run.policy.is_learning:
            report = timeline.widen_intervals(report, run_indices[0])
            notes.append(_SINGLE_RUN_NOTE)
        if original_event_count is not None:
            notes.append(
                f"The log was not uniform, so rejection sampling kept {totals.event_count:,} of its "
                f"{original_event_count:,} events."
            )
        reports[name], policies[name] = replace(report, notes=(*report.notes, *notes)), first_run.user_policy
        curves[name] = timeline.make_curve(slice(run_indices[0], run_indices[-1] + 1), report.nctr is not None)
    return _make_replay(reports, policies, reports_by_name, curves)
