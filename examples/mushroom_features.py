"""A fastabs basis in MushroomRL, which pins an old NumPy: install both in a separate virtual environment."""

import numpy as np
from mushroom_rl.algorithms.value import TrueOnlineSARSALambda
from mushroom_rl.core import Core
from mushroom_rl.environments import PuddleWorld
from mushroom_rl.features import Features
from mushroom_rl.features.basis import FourierBasis as MushroomFourier
from mushroom_rl.policy import EpsGreedy
from mushroom_rl.utils.parameters import Parameter

from fastabs import FourierBasis

env = PuddleWorld()
low, high, n_actions = (env.info.observation_space.low, env.info.observation_space.high, env.info.action_space.n)


def train_weights(features):
    np.random.seed(0)  # noqa: NPY002  (MushroomRL draws from the global generator)
    shapes = {"input_shape": (features.size,), "output_shape": (n_actions,), "n_actions": n_actions}
    agent = TrueOnlineSARSALambda(env.info, EpsGreedy(Parameter(0.1)), Parameter(0.005), 0.9, features, shapes)
    Core(agent, env).learn(n_steps=2000, n_steps_per_fit=1, quiet=True)
    return agent.Q.get_weights()


basis = FourierBasis(low, high, order=5)
fastabs_weights = train_weights(Features(n_outputs=basis.size, function=basis))
mushroom_weights = train_weights(Features(basis_list=MushroomFourier.generate(low, high, 5)))
np.testing.assert_allclose(fastabs_weights, mushroom_weights, atol=1e-9)
print(f"Both bases lead to the same weights, within {np.abs(fastabs_weights - mushroom_weights).max():.0e}")
