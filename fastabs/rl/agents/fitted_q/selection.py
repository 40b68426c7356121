"""Policy selection without an environment, by rollouts in nearest-neighbour models of the data.

The regression's own error is no guide: the targets lie almost in the span of the features, so it favours the
smallest penalty, whose greedy policy follows the approximation error.
"""

from collections.abc import Sequence

import numpy as np

from fastabs._utils.validation import Floats, Ints
from fastabs.rl.agents.fitted_q.iteration import Candidates
from fastabs.rl.agents.fitted_q.transitions import TERMINAL, Transitions

_MODEL_COUNT, _ROLLOUT_COUNT = 8, 24
_MIN_Z_SCORE = 2.0
# In standard deviations. It makes a query sample among equal states, as a stochastic table needs.
_JITTER = 1e-6
# A neighbour may be 1 + this times as distant as the nearest, which keeps queries fast in high dimensions.
_NEIGHBOUR_TOLERANCE = 0.5


def select_candidate(
    families: Sequence[Candidates], transitions: Transitions, gamma: float, horizon: int, rng: np.random.Generator
) -> tuple[Candidates, int]:
    """Return the last candidate, unless the best one is significantly better, as a family and a ridge index.

    Each model has a random half of the transitions, so the standard deviation over models estimates the standard
    error that is due to the data (half-sampling; McCarthy, 1969).
    """
    candidates = [(family, index) for family in families for index in range(len(family.ridges))]
    if len(candidates) == 1:
        return candidates[0]
    # Half of the rollouts start anywhere, since the data may be a single episode.
    starts = [rng.choice(indices, _ROLLOUT_COUNT // 2) for indices in (transitions.initial_indices, len(transitions))]
    returns = np.array(
        [
            simulate_returns(families, transitions, np.concatenate(starts), gamma, horizon, rng)
            for _ in range(_MODEL_COUNT)
        ]
    )
    best = int(returns.mean(axis=0).argmax())
    gains = returns[:, best] - returns[:, -1]
    return candidates[best if gains.mean() > _MIN_Z_SCORE * gains.std(ddof=1) else -1]


def sample_transitions(transitions: Transitions, rng: np.random.Generator) -> list[Ints]:
    """Return the indices of a random half of each action's transitions, and of all terminal ones if those are rare.

    A model that omits one of a few terminal transitions may never terminate, and that variance hides the differences
    between policies. Rare means fewer than √n of n transitions, so the sample grows by less than √n / 2 on average,
    the standard deviation of a binomial half's size. Keeping frequent ones would make the models nearly identical.
    """
    is_terminal = transitions.successors == TERMINAL
    is_required = is_terminal & (is_terminal.sum() < len(transitions) ** 0.5)
    permutations = [rng.permutation(np.arange(rows.start, rows.stop)) for rows in transitions.action_slices.values()]
    return [indices[(np.arange(len(indices)) % 2 == 0) | is_required[indices]] for indices in permutations]


def simulate_returns(
    families: Sequence[Candidates],
    transitions: Transitions,
    starts: Ints,
    gamma: float,
    horizon: int,
    rng: np.random.Generator,
) -> Floats:
    """Return each policy's mean discounted return, in a model built from `sample_transitions`.

    A step copies the reward, the termination and the change of state from the nearest transition with the
    same action. This is model-free Monte Carlo (Fonteneau et al., 2010), with state differences so that small
    effects accumulate. All policies share the start states and the random numbers.
    """
    from scipy.spatial import KDTree

    recorded, policy_count = transitions.states, sum(len(family.ridges) for family in families)
    low, high = recorded.min(axis=0), recorded.max(axis=0)
    scale = np.where(high > low, recorded.std(axis=0), 1.0)
    points = (recorded - low) / scale + _JITTER * rng.random(recorded.shape)
    samples = sample_transitions(transitions, rng)
    trees = [KDTree(points[sample]) for sample in samples]
    states = np.tile(recorded[starts], (policy_count, 1))
    returns, running = np.zeros(len(states)), np.arange(len(states))
    for step in range(horizon):
        policies, rollouts = np.divmod(running, len(starts))
        actions = np.hstack([family.select_actions(states) for family in families])[np.arange(len(states)), policies]
        queries = (states - low) / scale + _JITTER * rng.random((len(starts), len(low)))[rollouts]
        nearest = np.empty(len(states), np.int64)
        for action in np.unique(actions):
            _, indices = trees[action].query(queries[actions == action], eps=_NEIGHBOUR_TOLERANCE)
            nearest[actions == action] = samples[action][indices]
        returns[running] += gamma**step * transitions.rewards[nearest]
        successors = transitions.successors[nearest]
        continues = successors != TERMINAL
        states = (states + (recorded[successors] - recorded[nearest])).clip(low, high)[continues]
        running = running[continues]
        if not len(running):
            break
    return returns.reshape(policy_count, -1).mean(axis=1)
