"""A fastabs basis in a scikit-learn pipeline: choose the order by cross-validation."""

import numpy as np
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

from fastabs import FourierBasis

points = np.random.default_rng(0).uniform(-1, 1, (1000, 2))
targets = np.exp(-8 * np.square(points).sum(axis=1))

pipeline = make_pipeline(FourierBasis([-1, -1], [1, 1]), Ridge(1e-3))
search = GridSearchCV(pipeline, {"fourierbasis__order": [1, 3, 7]}).fit(points, targets)
print(f"Order {search.best_params_['fourierbasis__order']} is best, with R² {search.best_score_:.3f}")
