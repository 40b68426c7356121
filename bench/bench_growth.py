"""The latency of an agent's step, and the growth of time and memory with a tenfold input."""

import tracemalloc
from functools import partial

import gymnasium as gym
import numpy as np
import pytest

from bench.bench_sarsa import jump, scatter
from fastabs import (
    CompiledEnv,
    CompiledVectorEnv,
    FourierBasis,
    Option,
    OptionAgent,
    RadialBasis,
    SarsaLambda,
    TileCoding,
    envs,
    rollouts,
    run_suite,
)


def make_env(variables=2, actions=3, length=200):
    return CompiledEnv(scatter, jump, np.zeros(variables), 1, actions, max_episode_steps=length)


def make_learning_workload(basis, actions=3, steps=2000):
    env = make_env(len(basis.low), actions)
    return lambda: SarsaLambda(basis, actions, gamma=0.9, seed=0).learn(env, steps=steps)


def make_option_workload(count):
    env, basis = make_env(), FourierBasis([0, 0], 1, 3)
    options = [Option(str(n), SarsaLambda(basis, 3, alpha=0.001, gamma=0.9), max_steps=5) for n in range(count)]
    return lambda: OptionAgent(basis, options, gamma=0.9, seed=0).learn(env, steps=20_000)


def make_vector_workload(env_count):
    vector_env = CompiledVectorEnv(envs.CartPole(), env_count)
    vector_env.reset(seed=0)
    return partial(vector_env.step, np.arange(env_count) % 2)


def make_suite_workload(**budget):
    return partial(run_suite, make_env(length=10), {"order": 3, "gamma": 0.9}, workers=1, **{"seeds": 2} | budget)


# Maps each dimension to a function that builds the workload for a size, and the base size.
WORKLOADS = {
    "steps": (lambda n: make_learning_workload(FourierBasis([0, 0], 1), steps=n), 20_000),
    "actions": (lambda n: make_learning_workload(FourierBasis([0, 0], 1), actions=n), 20),
    "variables, independent": (
        lambda n: make_learning_workload(FourierBasis(np.zeros(n), 1, independent=True), steps=200),
        300,
    ),
    "variables, coupling 1": (lambda n: make_learning_workload(FourierBasis(np.zeros(n), 1, 3, 1), steps=200), 300),
    "variables for for_env": (lambda n: partial(SarsaLambda.for_env, make_env(n), seed=0), 100),
    "Fourier features": (lambda n: make_learning_workload(FourierBasis([0, 0], 1, round(n**0.5) - 1)), 400),
    "Gaussians": (lambda n: make_learning_workload(RadialBasis([0, 0], 1, round(n**0.5), normalized=False)), 400),
    "tilings": (lambda n: make_learning_workload(TileCoding([0, 0], 1, n)), 16),
    "options": (make_option_workload, 15),
    "episodes of rollouts": (lambda n: partial(rollouts, envs.CartPole(), n, seed=0), 500),
    "states of lookahead": (lambda n: partial(envs.Pinball().lookahead, np.full((n, 4), 0.2), 1), 2000),
    "copies in a vector step": (make_vector_workload, 1000),
    "seeds of a suite": (lambda n: make_suite_workload(seeds=n), 10),
    "episodes of a suite": (lambda n: make_suite_workload(episodes=n), 1000),
    "evaluations of a suite": (lambda n: make_suite_workload(steps=1000 * n, evaluations=n), 10),
}


def measure_peak_bytes(workload):
    tracemalloc.start()
    workload()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


@pytest.mark.parametrize("name", WORKLOADS)
def test_cost_scales_linearly(record_metric, seconds_per_call, name):
    make_workload, size = WORKLOADS[name]
    small, large = make_workload(size), make_workload(10 * size)
    for metric, measure in (("time", seconds_per_call), ("memory", measure_peak_bytes)):
        record_metric(f"Ten times {size:,} {name}: {metric}", measure(large) / measure(small), "×", upper_limit=11)


@pytest.mark.parametrize("name", ["MountainCar", "PuddleWorld", "CartPole", "Acrobot", "Pinball", "Pendulum"])
@pytest.mark.parametrize("basis", [None, "tiles"])
def test_compiled_step_latency(record_metric, seconds_per_call, name, basis):
    env = getattr(envs, name)()
    agent = SarsaLambda.for_env(env, seed=0, basis=basis)
    step = seconds_per_call(lambda: agent.learn(env, steps=50_000)) / 50_000
    record_metric(f"A step on {name}, {agent.basis.kind}, {agent.basis.size:,} features", 1e9 * step, "ns")


@pytest.mark.parametrize("name", ["CartPole-v1", "Taxi-v4"])
def test_gymnasium_step_latency(record_metric, seconds_per_call, name):
    """Taxi gives an action mask at each step."""
    env = gym.make(name)
    agent = SarsaLambda.for_env(env, seed=0)
    record_metric(f"A step on {name}", 1e6 * seconds_per_call(lambda: agent.learn(env, steps=5000)) / 5000, "µs")
