"""Slow references for policy search, written from the equations."""

import numpy as np


def compute_outputs(model, state):
    inputs = np.append(np.clip((state - model.mean) * model.inverse_scale, -10, 10), 1)
    cosines = [
        np.sqrt(2 * len(state) / len(model.frequencies)) * np.cos(np.pi * row @ inputs) for row in model.frequencies
    ]
    return model.weights @ np.append(inputs, cosines)


def compute_episode_advantages(rewards, values, terminated, gamma, lam):
    """`values` has one more entry than `rewards`, for the final state."""
    next_values = np.append(values[1:-1], 0.0 if terminated else values[-1])
    errors = rewards + gamma * next_values - values[:-1]
    return [sum((gamma * lam) ** k * error for k, error in enumerate(errors[t:])) for t in range(len(errors))]


def compute_ars_step(perturbations, returns, top_count, step_size):
    top = sorted(range(len(returns)), key=lambda index: -max(returns[index]))[:top_count]
    deviation = np.std([returns[index] for index in top])
    return step_size / (top_count * deviation) * sum((returns[i][0] - returns[i][1]) * perturbations[i] for i in top)
