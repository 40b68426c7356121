import numpy as np
from numpy.typing import NDArray

def split_records(
    data: bytes, line_count: int, delimiter: int, slots: NDArray[np.int32], has_trailer: bool
) -> tuple[bytearray, NDArray[np.int32], NDArray[np.int32], int, int]: ...
