from typing import Any

import numpy as np

Array = np.ndarray
VECTOR_WIDTH: int

def add_gradient(
    arrays: Any,
    first: int,
    actions: Array,
    rewards: Array,
    weights: Array,
    goals: Array,
    feature_terms: Array,
    action_terms: Array,
    feature_gradient: Array,
    action_gradient: Array,
) -> float: ...
