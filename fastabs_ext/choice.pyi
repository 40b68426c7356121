import numpy as np

Array = np.ndarray

def add_bit_products(context_bytes: Array, weights: Array, out: Array) -> None: ...
def add_entry_products(starts: Array, columns: Array, values: Array, weights: Array, out: Array) -> None: ...
def choose_actions(
    goals: Array,
    weights: Array,
    bias: Array,
    starts: Array,
    pool_actions: Array,
    pool_index: Array,
    out: Array,
) -> None: ...
def rank_pools(
    goals: Array,
    weights: Array,
    bias: Array,
    starts: Array,
    pool_actions: Array,
    pool_index: Array,
    top_indices: Array,
    scores: Array,
) -> None: ...
def score_pools(
    goals: Array,
    weights: Array,
    bias: Array,
    starts: Array,
    pool_actions: Array,
    pool_index: Array,
    scores: Array,
) -> None: ...

class Similarities:
    def __init__(self, columns: Array, centre: Array, scale: Array, metric: Array, points: Array) -> None: ...
    def prepend_similarities(self, context: Array) -> Array: ...

class Ranker:
    def __init__(self, goal_map: Array, offset: Array, weights: Array, bias: Array) -> None: ...
    def rank(self, context: Array, pool: Array, top: Array) -> bool: ...
    def score(self, context: Array, pool: Array, scores: Array) -> bool: ...
