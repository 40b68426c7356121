"""Decompose the Q-function of a trained Sarsa(λ) agent into goals and outcomes.

Q(s, a) = w_a·φ(s) is already a quadratic form of the Fourier features and a one-hot action. The mean over
actions, V(s), depends only on the context; the remainder, the advantage, determines the greedy action.
"""

import numpy as np

from fastabs import FourierBasis, QuadraticForm, SarsaLambda, rollouts
from fastabs.envs import MountainCar

env = MountainCar()
basis = FourierBasis.from_space(env.observation_space, order=5)
agent = SarsaLambda(basis, 3, seed=0)
agent.learn(env, episodes=300)

value_weights = agent.weights.mean(axis=0)
constant = np.eye(basis.size)[0]  # The first Fourier feature is 1, so φᵀ(constant value_weightsᵀ)φ is V.
form = QuadraticForm(np.outer(constant, value_weights), (agent.weights - value_weights).T / 2, np.zeros((3, 3)))

states = np.concatenate([episode.states for episode in rollouts(env, episodes=20, policy=agent, seed=1)])
features, q_values, actions = basis(states), agent.q_values(states), np.eye(3)
results = {}
for n_components in (1, 2):
    latent = form.decompose(n_components)
    distances = np.sum((latent.goals(features)[:, None] - latent.outcomes(actions)) ** 2, axis=2)
    reconstruction = latent.context_term(features)[:, None] + latent.action_term(actions) - distances
    best_actions = latent.best_action(features, candidates=actions).argmax(axis=1)
    agreement, error = (np.mean(best_actions == q_values.argmax(axis=1)), np.abs(reconstruction - q_values).max())
    results[n_components] = agreement, error
    print(f"{basis.size} features -> {n_components}: the agent's choice in {agreement:.0%} of states,", end=" ")
    print(f"largest error of Q {error:.2g}")
    print("  outcomes of left, coast, right:", latent.outcomes(actions).round(2).tolist())
