"""Recover the hidden goals and forward map of a reaching task from rewards alone.

A planar arm with four joints is rewarded for moving its hand to a target. The learner observes joint angles,
a six-dimensional context that determines the target, and a noisy reward, but not the hand or the target.
"""

import numpy as np

from fastabs import PolynomialFeatures, QuadraticForm

rng = np.random.default_rng(0)
JOINT_COUNT, MAX_ANGLE = 4, 0.5
REST_ANGLES = np.array([0.2, 0.6, 0.6, 0.6])
CONTEXT_TO_TARGET = 0.05 * rng.normal(size=(6, 2))


def compute_hand_position(angles):
    directions = np.cumsum(REST_ANGLES + angles, axis=1)
    return np.column_stack([np.cos(directions).mean(axis=1), np.sin(directions).mean(axis=1)])


def compute_target(contexts):
    return compute_hand_position(np.zeros((1, JOINT_COUNT))) + contexts @ CONTEXT_TO_TARGET


def compute_explained_variance(latent, hidden):
    """Return the fraction of the variance of `hidden` that an affine map of `latent` explains."""
    inputs = np.column_stack([latent, np.ones(len(latent))])
    residual = hidden - inputs @ np.linalg.lstsq(inputs, hidden, rcond=None)[0]
    return 1 - residual.var(axis=0).sum() / hidden.var(axis=0).sum()


contexts, angles = rng.uniform(-1, 1, (20_000, 6)), rng.uniform(-MAX_ANGLE, MAX_ANGLE, (20_000, JOINT_COUNT))
rewards = -np.sum((compute_target(contexts) - compute_hand_position(angles)) ** 2, axis=1) + 0.002 * rng.normal(
    size=len(angles)
)

psi_c, psi_a = PolynomialFeatures(6, 1), PolynomialFeatures(JOINT_COUNT, 3)
latent = QuadraticForm.fit(psi_c(contexts), psi_a(angles), rewards).decompose(n_components=2)
print("singular values:", latent.singular_values[:4].round(3))

test_contexts = rng.uniform(-1, 1, (30, 6))
bound = np.full(JOINT_COUNT, MAX_ANGLE)
best_angles = latent.best_action(psi_c(test_contexts), features=psi_a, low=-bound, high=bound)
results = {
    "targets explained by the goals": compute_explained_variance(
        latent.goals(psi_c(contexts)), compute_target(contexts)
    ),
    "hands explained by the outcomes": compute_explained_variance(
        latent.outcomes(psi_a(angles)), compute_hand_position(angles)
    ),
    "miss of a random action": np.linalg.norm(compute_target(contexts) - compute_hand_position(angles), axis=1).mean(),
    "miss of the best action": np.linalg.norm(
        compute_target(test_contexts) - compute_hand_position(best_angles), axis=1
    ).mean(),
}
for name, value in results.items():
    print(f"{name}: {value:.4f}")
