import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from fastabs import CompiledEnv, CompiledVectorEnv
from fastabs.envs import (
    Acrobot,
    CartPole,
    ContinuousMountainCar,
    ContinuousPendulum,
    MountainCar,
    Pendulum,
    Pinball,
    Playroom,
    PuddleWorld,
)
from fastabs.kernels import uniform
from tests.contract.example import Example

# Attributes that Gymnasium and its users assign and read.
WRITABLE_ATTRIBUTES = {"spec": EnvSpec("Other-v0"), "np_random": np.random.default_rng(5)}
SINGLE_ENV_ATTRIBUTES = WRITABLE_ATTRIBUTES | {
    "metadata": {"render_fps": 1},
    "action_space": gym.spaces.Discrete(1),
    "observation_space": gym.spaces.Box(-9, 9, (1,)),
}


def reset(state, random):
    state[0] = uniform(random, 0, 0.5)


def step(state, action, random):
    state[0] += state[1] * (2 * action - 1)
    return -1.0, state[0] > 0.9


def reset_env(env):
    env.reset(seed=0)
    return env


def record_steps(env, probe_states=()):
    """Step from the current state, after a reset, and from each of `probe_states`."""
    results = [repr((env.spec, env.metadata, env.action_space)), env.observation_space.low, env.observation_space.high]
    # Pinball is deterministic, so its generator is sampled directly.
    results += [np.asarray(env.render()).tobytes(), isinstance(env, Pinball) and env.np_random.random()]
    actions = range(env.n_actions) or [0, -1, 3]
    results += [env.step(actions[t % len(actions)]) for t in range(8)]
    results += [env.reset(), env.step(0)]
    for state in probe_states:
        env.state = state
        results += [env.step(0), env.step(actions[-1])]
    return results


def make_builtin_example(env_class, probe_states=(), **changes):
    return Example(
        lambda: reset_env(env_class(max_episode_steps=6, render_mode="rgb_array")),
        lambda env: record_steps(env, probe_states),
        SINGLE_ENV_ATTRIBUTES | {"render_mode": None} | changes,
    )


def record_vector_steps(envs):
    results = [repr(envs.spec), envs.closed, *(envs.step([t % 2, 1]) for t in range(4))]
    return [*results, envs.reset(), envs.get_attr("state")]


EXAMPLES = [
    Example(
        lambda: reset_env(CompiledEnv(reset, step, 0, 1, 2, hidden=[0.1], max_episode_steps=6)),
        record_steps,
        SINGLE_ENV_ATTRIBUTES,
    ),
    Example(lambda: reset_env(CompiledVectorEnv(CartPole(), 2)), record_vector_steps, WRITABLE_ATTRIBUTES),
    make_builtin_example(Playroom),
    make_builtin_example(MountainCar, [(0.5, 0.02)]),
    make_builtin_example(Acrobot, book_or_nips="nips"),
    make_builtin_example(CartPole, kinematics_integrator="semi-implicit euler"),
    make_builtin_example(Pendulum),
    make_builtin_example(ContinuousPendulum),
    make_builtin_example(ContinuousMountainCar, [(0.5, 0.02)]),
    make_builtin_example(PuddleWorld, [(0.3, 0.75)]),
    make_builtin_example(Pinball, start=(0.2, 0.7), target=(0.9, 0.25)),
]
