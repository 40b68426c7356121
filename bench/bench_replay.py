"""Benchmarks of the bandits: replay throughput, and per-event latency."""

import numpy as np
import pytest

from bench.peers import numba_linucb, vowpal_replay
from fastabs import LGA, LinUCB, SyntheticClicks, replay

PEER_STRIDE = 40  # Vowpal Wabbit gets one event in this many.


@pytest.fixture(scope="module")
def day():
    return SyntheticClicks(seed=0).log()


def test_replay_speed_against_plain_numba(compare_with_peer, day):
    compare_with_peer(
        "LinUCB in replay, a day",
        ours=lambda: replay(LinUCB(0.2, 1.0), day).report,
        peer=lambda: numba_linucb.replay_log(day, 0.2, 1.0),
        peer_name="Plain Numba, scoring every action",
        goal=5,
        check_equal=lambda report, counts: [report.matches, report.matched_clicks] == counts.tolist(),
        rounds=2,
    )


@pytest.mark.peers
@pytest.mark.parametrize("variant, goal", [("with α and ridge given", 20), ("by default", 20), ("on goals", 100)])
def test_replay_speed_against_vowpal_wabbit(compare_with_peer, remote_peer, day, tmp_path, variant, goal):
    subset, vowpal = day[::PEER_STRIDE], remote_peer("vowpalwabbit", "vowpal_replay")
    vowpal_replay.write_with_pools(subset, tmp_path / "day.vw")
    policy = LinUCB(goals=LGA().fit(day[:480_000])) if "goals" in variant else LinUCB(*[0.2, 1.0] * ("α" in variant))
    compare_with_peer(
        f"LinUCB in replay, a day, {variant}",
        ours=lambda: replay(policy, day),
        peer=lambda: vowpal.call("explore_eval", str(tmp_path / "day.vw")),
        peer_scale=len(day) / len(subset),
        peer_name=f"Vowpal Wabbit's --explore_eval, from a {PEER_STRIDE}th of the events",
        goal=goal,
        check_equal=None,
        rounds=3,
    )


def test_per_event_latency(record_metric, seconds_per_call, day):
    log, rng = day[:200_000], np.random.default_rng(0)
    model, context, pool = LGA().fit(log), log[:1].contexts()[0], log.pool(0).tolist()
    bandit = replay(LinUCB(), log).policy
    calls = {
        "`model.explore`": (lambda: model.explore(context), 10),
        "`model.explore` in a pool of 38, with a generator": (lambda: model.explore(context, pool, rng), 10),
        "`LinUCB.choose` in a pool of 38": (lambda: bandit.choose(context, pool), None),
        "`LinUCB.update`": (lambda: bandit.update(context, pool[0], 0), None),
    }
    for name, (call, max_microseconds) in calls.items():
        record_metric(name, 1e6 * seconds_per_call(call), "µs", upper_limit=max_microseconds)
