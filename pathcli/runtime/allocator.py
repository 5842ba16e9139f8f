"""Two requests to glibc's allocator, which suits large tensors badly. Elsewhere they do nothing."""

import ctypes
import platform

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8


def keep_freed_memory() -> None:
    """By default each large tensor is handed back, and paid for again in page faults."""
    if _GLIBC:
        _GLIBC.mallopt(_TRIM_THRESHOLD, 1 << 29)
        _GLIBC.mallopt(_MMAP_THRESHOLD, 1 << 29)
        _GLIBC.mallopt(_ARENA_MAX, 1)


def release_free_memory() -> None:
    """Gaps in the heap otherwise stay resident, and add up over a slide."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)
