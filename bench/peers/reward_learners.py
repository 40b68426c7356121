"""Baseline reward models. Each function takes a log's arrays, and returns a greedy policy."""

import numpy as np
from sklearn.dummy import DummyRegressor
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.preprocessing import StandardScaler

# The best of seven settings that were tried. Without flags, accuracy on the letter data set is below 10%.
_BEST_FLAGS = "--cb_type dm --cb_force_legacy -l 0.1"


def fit_per_action(make_model, contexts, actions, rewards):
    """Fit a model per action on standardised contexts. An action with constant reward gets its mean."""
    scaler, ids, models = StandardScaler().fit(contexts), np.unique(actions), []
    scaled = scaler.transform(contexts)
    for action in ids:
        mask = actions == action
        models.append((make_model() if np.ptp(rewards[mask]) else DummyRegressor()).fit(scaled[mask], rewards[mask]))

    def choose_actions(users):
        x = scaler.transform(users)
        scores = [m.predict_proba(x)[:, 1] if hasattr(m, "predict_proba") else m.predict(x) for m in models]
        return ids[np.argmax(scores, axis=0)]

    return choose_actions


def fit_ridge(contexts, actions, rewards, propensities):
    return fit_per_action(lambda: RidgeCV(np.logspace(-2, 4, 13)), contexts, actions, rewards)


def fit_logistic(contexts, actions, rewards, propensities):
    """Return None unless the rewards are binary."""
    if np.isin(rewards, (0, 1)).all():
        return fit_per_action(lambda: LogisticRegression(max_iter=1000), contexts, actions, rewards)


def fit_boosting(contexts, actions, rewards, propensities):
    return fit_per_action(lambda: HistGradientBoostingRegressor(random_state=0), contexts, actions, rewards)


def fit_joint_boosting(contexts, actions, rewards, propensities):
    """Fit one model, with the action as a categorical feature."""
    model = HistGradientBoostingRegressor(categorical_features=[0], random_state=0)
    model.fit(np.column_stack([actions, contexts]), rewards)
    ids = np.unique(actions)
    return lambda users: ids[np.argmax([model.predict(np.insert(users, 0, a, axis=1)) for a in ids], axis=0)]


def fit_vowpal_wabbit(contexts, actions, rewards, propensities):
    """Run one pass of `--cb` on standardised contexts. Return None if Vowpal Wabbit is not installed."""
    try:
        from vowpalwabbit import Workspace
    except ImportError:
        return None
    scaler, learner = (StandardScaler().fit(contexts), Workspace(f"--cb {actions.max() + 1} {_BEST_FLAGS} --quiet"))

    def format_examples(rows):
        return ("| " + " ".join(f"{i}:{x:.5g}" for i, x in enumerate(row)) for row in scaler.transform(rows))

    for action, reward, propensity, line in zip(actions, rewards, propensities, format_examples(contexts), strict=True):
        learner.learn(f"{action + 1}:{-reward}:{propensity} {line}")
    return lambda users: np.array([learner.predict(line) - 1 for line in format_examples(users)])


PEERS = {
    "ridge": fit_ridge,
    "logistic": fit_logistic,
    "boosting": fit_boosting,
    "joint boosting": fit_joint_boosting,
    "Vowpal Wabbit": fit_vowpal_wabbit,
}
