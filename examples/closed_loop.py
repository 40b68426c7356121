"""Serve, log, update, evaluate: a model starts untrained, and learns online from the log that it generates.

Each context is a row of scikit-learn's digits, and the reward is 1 for choosing its label. For other data,
pass an .npz file that has `contexts` and every action's `rewards`.
"""

import sys

import numpy as np

from fastabs import LGA, ClickLog, evaluate


def serve_users(model, contexts, rewards, events, rng):
    """Serve random users and return the log, with the propensities that off-policy evaluation requires."""
    users, pool = rng.integers(len(contexts), size=events), list(range(rewards.shape[1]))
    actions, propensities = zip(*(model.explore(contexts[user], pool, rng) for user in users), strict=True)
    return ClickLog.from_arrays(contexts[users], actions, rewards[users, actions], propensities, [pool] * events)


def learn_online(contexts, rewards, rng, events=10_000, batch_size=250):
    """Update a model after each batch. Return it and its mean online reward."""
    model, mean_rewards = LGA(), []
    for _ in range(events // batch_size):
        log = serve_users(model, contexts, rewards, batch_size, rng)
        model.partial_fit(log)
        mean_rewards.append(log.rewards.mean())
    return model, np.mean(mean_rewards)


def main(path=None):
    if path is None:
        from sklearn.datasets import load_digits

        contexts, labels = load_digits(return_X_y=True)
        rewards = np.eye(10)[labels]
    else:
        contexts, rewards = (np.load(path)[name].astype(float) for name in ("contexts", "rewards"))
    rng = np.random.default_rng(0)
    model, online_reward = learn_online(contexts, rewards, rng)
    print(f"Mean online reward: {online_reward:.3f}; uniform policy: {rewards.mean():.3f}.")

    report = evaluate(model, serve_users(model, contexts, rewards, 5000, rng))
    (low, high), true_value = (report.value_interval, rewards[np.arange(len(contexts)), model.choose(contexts)].mean())
    print(f"Greedy policy value from 5,000 more events: {low:.3f} to {high:.3f}; true value: {true_value:.3f}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
