from collections.abc import Callable
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

class Kind(IntEnum):
    EMPTY = 1
    EXPANDED = 2
    INTEGER = 4
    FLOAT = 8
    LITERAL = 16
    STRING = 32
    ESCAPED = 64
    ARRAY = 128
    OBJECT = 256

class Status(IntEnum):
    VALID = 0
    MALFORMED = 1
    TOO_DEEP = 2

class Tokenizer:
    text: bytes
    def __init__(self, data: bytes, resolve_key: Callable[[int, bytes], tuple[int, bool]], max_depth: int) -> None: ...
    def read_records(self) -> tuple[NDArray[np.int32], NDArray[np.int32]]: ...
    def split_arrays(self, cells: NDArray[np.int32]) -> tuple[NDArray[np.int32], NDArray[np.int32]]: ...

def merge_kinds(tokens: NDArray[np.int32], column_count: int) -> list[int]: ...
def tabulate_tokens(tokens: NDArray[np.int32], offsets: NDArray[np.int32], column_count: int) -> NDArray[np.int32]: ...
