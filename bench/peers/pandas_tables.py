"""Baseline table readers in pandas, without validation."""

import numpy as np
import pandas as pd


def load_frame(paths, columns, time=None):
    """Read the files into one dataframe."""
    if paths[0].suffix == ".parquet":
        frames = [pd.read_parquet(path, columns=columns) for path in paths]
    else:
        frames = [pd.read_csv(path, usecols=columns) for path in paths]
    frame = frames[0] if len(frames) == 1 else pd.concat(frames)
    return frame if time is None else frame.assign(**{time: pd.to_datetime(frame[time], format="ISO8601")})


def read_log(paths, action, reward, context, time=None):
    """Return the actions, the rewards, the one-hot encoded contexts, and the times in seconds."""
    frame = load_frame(paths, [action, reward, *context, *filter(None, [time])], time)
    seconds = None if time is None else frame[time].to_numpy("datetime64[s]").astype(np.int64)
    contexts = pd.get_dummies(frame[context]).to_numpy(float)
    return frame[action].to_numpy(), frame[reward].to_numpy(float), contexts, seconds


def fit_ridge(paths, **columns):
    """Fit a ridge regression for each action."""
    from sklearn.linear_model import Ridge

    actions, rewards, contexts, _ = read_log(paths, **columns)
    groups = pd.Series(actions).groupby(actions).indices
    return {action: Ridge().fit(contexts[rows], rewards[rows]) for action, rows in groups.items()}
