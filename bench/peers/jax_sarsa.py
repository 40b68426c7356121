"""Sarsa(λ) on a Playroom option in JAX: `scan` over steps, `vmap` over agents, float32, one core."""

import os
from functools import partial

import jax
import jax.numpy as jnp

# Before the first array, when JAX starts its threads.
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])

ALPHA, LAMBDA, EPSILON = 0.0025, 0.9, 0.01
FREQUENCIES = jnp.pi * jnp.array([(i, j) for j in range(8) for i in range(8)], jnp.float32)
MOVES = 0.05 * jnp.array([(-1, 0), (1, 0), (0, -1), (0, 1)], jnp.float32)


def compute_features(difference):
    return jnp.cos(FREQUENCIES @ ((difference + 1) / 2))


def update(weights, traces, features, action, next_value, terminated):
    delta = -1 + jnp.where(terminated, 0, next_value) - weights[action] @ features
    traces = LAMBDA * traces + jax.nn.one_hot(action, 4)[:, None] * features
    return weights + ALPHA * delta * traces, jnp.where(terminated, 0, traces)


def step(carry, draws):
    weights, traces, hand, ball, features, action = carry
    hand = jnp.clip(hand + MOVES[action], 0, 1)
    terminated = jnp.sum((ball - hand) ** 2) <= 0.09**2
    hand, ball = jnp.where(terminated, draws[:2], hand), jnp.where(terminated, 0.05 + 0.9 * draws[2:4], ball)
    next_features = compute_features(ball - hand)
    values = weights @ next_features
    next_action = jnp.where(draws[4] < EPSILON, (4 * draws[5]).astype(jnp.int32), jnp.argmax(values))
    weights, traces = update(weights, traces, features, action, values[next_action], terminated)
    return (weights, traces, hand, ball, next_features, next_action), terminated


def train_agent(steps, key):
    zeros, hand, ball = jnp.zeros((4, 64)), jnp.full(2, 0.2), jnp.full(2, 0.7)
    start = zeros, zeros, hand, ball, compute_features(ball - hand), jnp.int32(0)
    return jax.lax.scan(step, start, jax.random.uniform(key, (steps, 6)))[1].sum()


@partial(jax.jit, static_argnums=(0, 1))
def train_agents(agents, steps):
    return jax.vmap(partial(train_agent, steps))(jax.random.split(jax.random.key(0), agents))


def learn(agents, steps):
    return train_agents(agents, steps).tolist()


def replay(differences, actions):
    """Return the weights after one recorded episode."""
    weights = traces = jnp.zeros((4, 64))
    features = [compute_features(jnp.array(difference)) for difference in differences]
    for t, action in enumerate(actions):
        terminated = t + 1 == len(actions)
        next_value = 0.0 if terminated else weights[actions[t + 1]] @ features[t + 1]
        weights, traces = update(weights, traces, features[t], action, next_value, terminated)
    return weights.tolist()
