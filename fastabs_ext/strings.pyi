import numpy as np
from numpy.typing import NDArray

def gather_spans(
    text: bytes | bytearray, spans: NDArray[np.int32]
) -> tuple[NDArray[np.int32], NDArray[np.uint8], int]: ...
def parse_decimals(offsets: NDArray[np.int32], data: NDArray[np.uint8], mark: int) -> NDArray[np.float64] | None: ...

class StringEncoder:
    def encode(self, offsets: NDArray[np.int32], data: NDArray[np.uint8]) -> tuple[NDArray[np.int64], list[bytes]]: ...
