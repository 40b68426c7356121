from typing import Any

import numpy as np
from numpy.typing import NDArray

PADDING: int

class LineError(Exception): ...

class Parser:
    line_count: int
    events: int
    skipped: int
    has_values: bool
    def __init__(
        self, *, skip: bool, max_features: int, max_pool_size: int, max_actions: int, max_events: int, max_cells: int
    ) -> None: ...
    def feed(self, data: bytes | bytearray, start: int, stop: int, unterminated: bool = False) -> int: ...
    def drain_events(self) -> dict[str, Any]: ...
    def get_articles(self, numbers: NDArray[np.int32]) -> tuple[bytearray, bytearray]: ...
