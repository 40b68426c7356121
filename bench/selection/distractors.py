"""Distractors: irrelevant state variables that are added to a task's trajectories."""

import numpy as np
from scipy.signal import lfilter

from fastabs import Trajectory


def _reflect_into_unit_interval(values):
    return 1 - np.abs(values % 2 - 1)


def _encode_actions(actions, rng):
    """Return a scalar signal for each action, which drives the action-dependent distractors."""
    if actions.dtype.kind == "f":
        return actions.reshape(len(actions), -1)[:, 0]
    return rng.permutation(np.linspace(-1, 1, actions.max() + 1))[actions]


def _make_generators(stds, rng):
    """Return the distractor generators by family: functions of (states and final state, signal, rng)."""
    source = rng.integers(len(stds))
    noise, rate = stds[source] * rng.choice([0.05, 0.1, 0.3, 1]), 10 ** rng.uniform(-2, -1)
    basic = {
        "noise": lambda s, a, r: r.normal(size=len(s)),
        "walk": lambda s, a, r: _reflect_into_unit_interval(r.random() + np.cumsum(r.normal(0, rate, len(s)))),
        "follower": lambda s, a, r: r.normal(0, 0.3) + rate * np.cumsum(np.append(0, a)),
        "clock": lambda s, a, r: rate * np.arange(len(s)),
        "fixed": lambda s, a, r: np.full(len(s), r.random()),
        "copy": lambda s, a, r: s[:, source] + r.normal(0, noise, len(s)),
    }
    temporal = {
        "wave": lambda s, a, r: np.sin(r.uniform(0, 7) + 3 * rate * np.arange(len(s))),
        "switch": lambda s, a, r: (r.integers(2) + np.cumsum(r.random(len(s)) < rate)) % 2,
        "last action": lambda s, a, r: np.append(0, a),
        "heavy tails": lambda s, a, r: r.standard_t(2, len(s)),
        "lagged": lambda s, a, r: np.append(s[0, source], s[:-1, source]),
        "smoothed": lambda s, a, r: lfilter([0.2], [1, -0.8], s[:, source]),
        "fuel": lambda s, a, r: 1 - 0.001 * np.cumsum(np.append(0, np.abs(a))),
        "mixture": lambda s, a, r: s[:, source] / stds[source] + s[:, 0] / stds[0] + r.normal(0, 0.5, len(s)),
    }
    distorted = {
        "delayed": lambda s, a, r: np.append(np.full(3, s[0, source]), s[:, source])[: len(s)],
        "rounded": lambda s, a, r: np.round(s[:, source] / stds[source] * 2),
        "drifting copy": lambda s, a, r: (
            s[:, source] + lfilter([0.3], [1, -0.95], r.normal(0, noise + 0.1 * stds[source], len(s)))
        ),
        "decay": lambda s, a, r: r.normal() * np.exp(-rate * np.arange(len(s))),
        "spikes": lambda s, a, r: (r.random(len(s)) < rate) * r.exponential(size=len(s)),
        "driven spring": lambda s, a, r: lfilter([1], [1, -1.9, 0.95], np.append(r.normal(), a)),
        "odometer": lambda s, a, r: np.cumsum(np.abs(np.diff(s[:, source], prepend=s[0, source]))),
        "sawtooth": lambda s, a, r: (r.random() + rate * np.arange(len(s))) % 1,
    }
    # Held out for the final evaluation. Do not tune on these.
    held_out = {
        "saturated": lambda s, a, r: np.tanh(s[:, source] / stds[source]) + r.normal(0, 0.05, len(s)),
        "sampled": lambda s, a, r: s[np.arange(len(s)) // 4 * 4, source],
        "dropouts": lambda s, a, r: s[:, source] * (r.random(len(s)) > 0.1),
        "offset": lambda s, a, r: s[:, source] + r.normal(0, noise + 0.1 * stds[source]),
        "record": lambda s, a, r: np.maximum.accumulate(s[:, source]),
        "moving mean": lambda s, a, r: lfilter(np.full(8, 1 / 8), [1], s[:, source]),
        "leaky follower": lambda s, a, r: lfilter([1], [1, rate - 1], np.append(r.normal(), a)),
        "countdown": lambda s, a, r: r.integers(1000, 2000) - np.arange(len(s)),
        "chirp": lambda s, a, r: np.cos(r.uniform(0, 7) + rate * np.arange(len(s)) ** 1.2),
        "counter": lambda s, a, r: np.cumsum(r.random(len(s)) < 3 * rate),
        "product": lambda s, a, r: s[:, source] * r.lognormal(0, 0.3, len(s)),
        "regimes": lambda s, a, r: r.normal(size=len(s))[np.cumsum(r.random(len(s)) < rate) % len(s)],
    }
    return {"basic": basic, "temporal": temporal, "distorted": distorted, "held-out": held_out}


def add_distractors(trajectories, count, rng, family="basic"):
    """Return the trajectories with `count` distractors, the new index of each variable, and all names."""
    stds = np.concatenate([trajectory.states for trajectory in trajectories]).std(axis=0) + 1e-12
    names, generators = [f"true {i}" for i in range(len(stds))], []
    for i in range(count):
        choices = list(_make_generators(stds, rng)[family].items())
        name, generator = choices[i % len(choices)]
        names.append(name)
        generators.append((generator, rng.integers(2**32)))
    order, augmented = rng.permutation(len(names)), []
    actions = np.concatenate([trajectory.actions for trajectory in trajectories])
    boundaries = np.cumsum([len(trajectory) for trajectory in trajectories])[:-1]
    action_signals = [
        np.split(_encode_actions(actions, np.random.default_rng(seed)), boundaries) for _, seed in generators
    ]
    for k, trajectory in enumerate(trajectories):
        original = np.vstack([trajectory.states, trajectory.final_state])
        distractors = [
            generator(original, signal[k], rng)
            for (generator, _), signal in zip(generators, action_signals, strict=True)
        ]
        states = np.column_stack([original, *distractors])[:, order]
        augmented.append(
            Trajectory(states[:-1], trajectory.actions, trajectory.rewards, states[-1], trajectory.terminated)
        )
    return augmented, np.argsort(order)[: len(stds)], [names[i] for i in order]
