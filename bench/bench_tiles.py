"""Tile coding compared with other implementations, and the overhead of adaptive step sizes."""

from functools import partial
from statistics import median

import numpy as np
import pytest

from bench.peers import numba_tiles
from fastabs import FourierBasis, RadialBasis, SarsaLambda, TileCoding
from fastabs.envs import Acrobot, CartPole, MountainCar, Playroom, PuddleWorld
from tests.naive.rl import SplitMix

LABEL = "Sarsa(λ) with tile coding, Mountain Car"
LOW, HIGH = [-1.2, -0.07], [0.6, 0.07]
TILES, CAR, EPISODES = TileCoding(LOW, HIGH), MountainCar(), 1000
CARTPOLE_BOUNDS = [-2.4, -3, -0.21, -3.5], [2.4, 3, 0.21, 3.5]
HAND_BALL = Playroom.abstractions()[-1]


def learn(episodes=EPISODES, record=None):
    agent = SarsaLambda(TILES, 3, alpha=0.05, traces="replacing", seed=0)
    return agent.learn(CAR, episodes, record=record).steps, agent.weights


def learn_in_numba(episodes=EPISODES, trace_cutoff=numba_tiles.TRACE_CUTOFF):
    random = np.array([SplitMix.from_seed(0).state], np.uint64)
    return numba_tiles.learn(episodes, 200, 0.05, 0.9, trace_cutoff, random)


def test_tiles_vs_numba(compare_with_peer):
    """The peer is timed with its trace cutoff, and verified with a negligible one, as fastabs uses."""
    compare_with_peer(
        LABEL,
        ours=learn,
        peer=learn_in_numba,
        peer_name="plain Numba, sparse traces",
        goal=3,
        check_equal=lambda *_: np.allclose(learn(3)[1], learn_in_numba(3, 1e-14)[1], atol=1e-9),
        peer_scale=learn()[0].sum() / learn_in_numba()[0].sum(),
    )


@pytest.mark.peers
def test_tiles_vs_swiftsarsa(compare_with_peer, remote_peer):
    """It adapts its step sizes, so the weights differ. Its time excludes the dynamics and the tile coding."""
    swift, episodes = remote_peer("swiftsarsa", "swift_tiles"), []
    learn(record=episodes)
    swift.call(
        "store_episodes",
        [list(zip(TILES.active(e.states).tolist(), e.actions.tolist(), strict=True)) for e in episodes],
    )
    compare_with_peer(
        LABEL,
        ours=learn,
        peer=lambda: swift.call("learn", TILES.size),
        peer_name="swiftsarsa",
        goal=10,
        check_equal=None,
    )


@pytest.mark.parametrize(
    ("name", "env", "basis", "abstraction", "alpha"),
    [
        ("Playroom option", Playroom(("hand", "ball")), HAND_BALL.basis(7), HAND_BALL, 0.0025),
        ("Mountain Car", CAR, FourierBasis(LOW, HIGH, 5), None, 0.001),
        ("Acrobot", Acrobot(), Acrobot.angles().basis(3), Acrobot.angles(), 0.001),
        ("Mountain Car, tiles", CAR, TILES, None, 0.01),
        ("CartPole, tiles", CartPole(), TileCoding(*CARTPOLE_BOUNDS, out_of_bounds="clip"), None, 0.01),
        ("CartPole", CartPole(), FourierBasis(*CARTPOLE_BOUNDS, 3, out_of_bounds="clip"), None, 0.001),
        ("Puddle World, Gaussians", PuddleWorld(), RadialBasis([0, 0], 1), None, 0.1),
    ],
)
def test_adaptive_overhead(record_metric, seconds_per_call, name, env, basis, abstraction, alpha):
    def measure_seconds(alpha):
        agent = partial(SarsaLambda, basis, env.action_space, alpha=alpha, abstraction=abstraction, seed=0)
        return seconds_per_call(lambda: agent().learn(env, steps=100_000))

    ratio = median(measure_seconds(None) / measure_seconds(alpha) for _ in range(3))
    record_metric(f"An adaptive step over a textbook step, {name}", ratio, "×", upper_limit=1.5)
