"""MushroomRL's `SARSALambdaContinuous` with its own Fourier basis, on a Playroom option."""

import math
import random

import numpy as np
from mushroom_rl.algorithms.value import SARSALambdaContinuous
from mushroom_rl.approximators.parametric import LinearApproximator
from mushroom_rl.core import Core, Environment, MDPInfo
from mushroom_rl.features import Features
from mushroom_rl.features.basis import FourierBasis
from mushroom_rl.policy import EpsGreedy
from mushroom_rl.utils import spaces
from mushroom_rl.utils.parameters import Parameter

LOW, HIGH = np.full(2, -1.0), np.full(2, 1.0)


class HandToBall(Environment):
    """Simulates only the hand and the ball, so that the agent dominates the run time."""

    def __init__(self):
        super().__init__(MDPInfo(spaces.Box(LOW, HIGH), spaces.Discrete(4), gamma=1.0, horizon=5000))

    def reset(self, state=None):
        self.hand = [random.random(), random.random()]
        self.ball = np.array([random.uniform(0.05, 0.95), random.uniform(0.05, 0.95)])
        return self.ball - self.hand

    def step(self, action):
        axis, forward = divmod(int(action[0]), 2)
        self.hand[axis] = min(max(self.hand[axis] + (0.05 if forward else -0.05), 0.0), 1.0)
        difference = self.ball - self.hand
        return difference, -1.0, math.hypot(*difference) <= 0.09, {}


def make_agent():
    features = Features(basis_list=FourierBasis.generate(LOW, HIGH, 7))
    shapes = {"input_shape": (features.size,), "output_shape": (4,), "n_actions": 4}
    policy = EpsGreedy(Parameter(0.01))
    return SARSALambdaContinuous(
        HandToBall().info, policy, LinearApproximator, Parameter(0.0025), 0.9, features, shapes
    )


def learn(steps):
    Core(make_agent(), HandToBall()).learn(n_steps=steps, n_steps_per_fit=1, quiet=True)


def replay(differences, actions):
    """Return the weights after one recorded episode."""
    agent, states = make_agent(), np.array([*differences, differences[-1]])
    next_actions = iter([*actions[1:], 0])
    agent.policy.draw_action = lambda state: np.array([next(next_actions)])
    for t, action in enumerate(actions):
        terminated, agent.next_action = t + 1 == len(actions), None
        agent.fit([(states[t], np.array([action]), -1.0, states[t + 1], terminated, terminated)])
    return agent.Q.get_weights().reshape(4, -1).tolist()
