"""Size limits of a click log. Input is rejected as soon as it exceeds one."""

from fastabs.io import sizes

MAX_LINE_BYTES = sizes.MAX_LINE_BYTES
MAX_FEATURE_INDEX = 4096
MAX_POOL_SIZE = 10_000
MAX_POSITION = 1_000_000
MAX_ACTIONS = 1_000_000
MAX_CATEGORIES = 2_000_000
MAX_TABLE_FEATURES = 4_000_000
