"""Abstraction selection by BIC in NumPy and BLAS."""

import numpy as np
from scipy.linalg.lapack import dpstrf, dtrtrs


class Candidate:
    def __init__(self, abstraction, order):
        project, span = abstraction.project, abstraction.high - abstraction.low
        self.project = project.T.copy() if project.ndim == 2 else project
        # The scaling to the unit box is folded into the frequencies.
        self.frequencies = np.pi * (abstraction.basis(order).coefficients / span).T
        self.low = abstraction.low
        feature_count = self.frequencies.shape[1]
        self.A = np.zeros((feature_count, feature_count))
        self.b = np.zeros(feature_count)
        self.z = np.zeros(feature_count)

    def compute_features(self, states):
        projected = states @ self.project if self.project.ndim == 2 else states[..., self.project]
        angles = (projected - self.low) @ self.frequencies
        return np.cos(angles, out=angles)


class Selector:
    def __init__(self, library, order, rho=0.99):
        self.candidates = [Candidate(abstraction, order) for abstraction in library]
        self.rho, self.R_c, self.samples = rho, 0.0, 0
        self.R_z, self.g = 0.0, 1.0

    def add_trajectory(self, states, rewards):
        sqrt_weights = np.sqrt(self.rho) ** np.arange(len(rewards) - 1, -1, -1.0)
        returns = np.cumsum(rewards[::-1])[::-1] * sqrt_weights
        for candidate in self.candidates:
            features = candidate.compute_features(states)
            features *= sqrt_weights[:, None]
            candidate.A += features.T @ features
            candidate.b += returns @ features
        self.R_c += returns @ returns
        self.samples += len(rewards)

    def observe(self, state, reward):
        """Figure 1, for a single trajectory."""
        for candidate in self.candidates:
            features = candidate.compute_features(state)
            candidate.A *= self.rho
            candidate.A += features[:, None] * features
            candidate.z *= self.rho
            candidate.z += features
            candidate.b *= self.rho
            candidate.b += reward * candidate.z
        self.R_c = self.rho * self.R_c + self.g * reward**2 + self.rho * reward * self.R_z
        self.R_z, self.g = self.rho * self.R_z + 2 * self.g * reward, self.rho * self.g + 1
        self.samples += 1

    def compute_scores(self):
        m, scores = self.samples, []
        for candidate in self.candidates:
            factor, pivots, rank, _ = dpstrf(candidate.A, tol=1e-13 * candidate.A.diagonal().max(), lower=1)
            explained, _ = dtrtrs(factor[:rank, :rank], candidate.b[pivots[:rank] - 1], lower=1)
            error = self.R_c - explained @ explained
            scores.append(m / 2 * (np.log(m / error) - 1) - len(candidate.b) / 2 * np.log(m))
        return np.array(scores)
