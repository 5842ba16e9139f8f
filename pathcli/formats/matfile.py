"""The numeric arrays of a MATLAB file. Damage crashes scipy, so it gets only sound ones."""

import io
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

HEADER_BYTES = 128
MATRIX, COMPRESSED = 14, 15
NUMBER_TYPES = {1, 2, 3, 4, 5, 6, 7, 9, 12, 13}
NUMBER_CLASSES = range(6, 16)
COMPLEX = 0x800


def read_arrays(path: Path) -> dict[str, Any]:
    from scipy.io import loadmat

    data = path.read_bytes()
    if data[HEADER_BYTES - 4 : HEADER_BYTES] != b"\0\1IM":
        raise ValueError("this is not a MATLAB file of version 5 to 7; save it with -v7")
    sound = [data[:HEADER_BYTES]]
    for kind, body in _elements(data[HEADER_BYTES:]):
        if kind == COMPRESSED:
            kind, body = next(_elements(zlib.decompress(body)), (0, b""))
        if kind != MATRIX or len(parts := list(_elements(body))) < 3 or len(parts[0][1]) != 8:
            raise ValueError("it is damaged; copy it again")
        if (flags := int.from_bytes(parts[0][1][:4], "little")) & 0xFF in NUMBER_CLASSES:
            if flags & COMPLEX or len(parts) != 4 or parts[3][0] not in NUMBER_TYPES:
                raise ValueError("it is damaged; copy it again")
            sound += [struct.pack("<II", MATRIX, len(body)), body]
    return loadmat(io.BytesIO(b"".join(sound)))


def _elements(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Each one's type and content. One of up to four bytes is packed into its tag."""
    at = 0
    while at < len(data):
        kind, size = struct.unpack("<II", data[at : at + 8].ljust(8, b"\xff"))
        start, kind, size = (
            (at + 4, kind & 0xFFFF, kind >> 16) if kind >> 16 else (at + 8, kind, size)
        )
        if start + size > len(data):
            raise ValueError("it is cut short; copy it again")
        yield kind, data[start : start + size]
        at = start + size + (0 if kind == COMPRESSED else -(start + size - at) % 8)
