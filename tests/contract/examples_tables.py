import io

import numpy as np
import scipy.sparse

from fastabs import LGA, ClickLog, SyntheticClicks, scan_clicks, summarize
from tests.contract.example import Example


def fit_and_predict(log):
    return LGA(2).fit(log).predict(log[:5])


def make_array_log(contexts):
    rng = np.random.default_rng(0)
    actions, action_features = rng.integers(3, size=40), dict(enumerate(np.eye(3) * 2))
    other_columns = rng.random(40), np.full(40, 1 / 3), None, rng.permutation(40)
    return ClickLog.from_arrays(contexts, actions, *other_columns, action_features=action_features).in_time_order()


def make_scan():
    return scan_clicks(io.BytesIO(b"1 id-1 0 |user 1 |id-1 |id-2\n2 id-2 1 |user 1 2 |id-1 |id-2\n"))


def get_click_probabilities(days):
    return days.click_probabilities(days.log())


EXAMPLES = [
    Example(lambda: SyntheticClicks(200, features=8, seed=0).log(), fit_and_predict),
    Example(lambda: make_array_log(np.arange(80.0).reshape(40, 2) % 7), fit_and_predict),
    Example(lambda: make_array_log(scipy.sparse.eye(40)), lambda log: log.contexts()),
    Example(make_scan, lambda scan: [summarize(scan).clicks, scan.split(0.5)[0].workers or 0], {"workers": 1}),
    Example(lambda: summarize(make_scan()), lambda counts: counts.events),
    Example(lambda: SyntheticClicks(50, features=8, seed=0), get_click_probabilities),
]
