"""Tunes glibc's allocator to keep freed memory for the next tensor, instead of faulting it in again."""

import ctypes
import mmap
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # options of `mallopt`, from malloc.h


@contextmanager
def keep_freed_memory() -> Iterator[None]:
    """Stops glibc from returning each micro-batch's activations to the system, and asks it for huge pages."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    libc.mallopt(_MMAP_MAX, 0)
    libc.mallopt(_TRIM_THRESHOLD, -1)  # never trim
    # Stretch the heap once, without touching it, so that all of it can be marked for huge pages.
    size = psutil.virtual_memory().available // 2
    if start := libc.malloc(ctypes.c_size_t(size)):
        libc.madvise(ctypes.c_void_p(start & -mmap.PAGESIZE), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(start))
    try:
        yield
    finally:
        # Where glibc's own adjustment ends up in a process that uses torch.
        for option, value in ((_MMAP_MAX, 2**16), (_MMAP_THRESHOLD, 2**25), (_TRIM_THRESHOLD, 2**26)):
            libc.mallopt(option, value)
        libc.malloc_trim(0)


class _Mallinfo2(ctypes.Structure):
    """glibc's `struct mallinfo2`. Unused fields have a letter for a name."""

    _fields_ = tuple((name, ctypes.c_size_t) for name in "arena a b c mapped d e used free top".split())


def reusable_bytes() -> int:
    """Returns the resident bytes that the system counts as taken, although new tensors can reuse them."""
    if platform.libc_ver()[0] != "glibc" or not hasattr(libc := ctypes.CDLL(None), "mallinfo2"):
        return 0
    libc.mallinfo2.restype = _Mallinfo2
    heap, memory = libc.mallinfo2(), psutil.Process().memory_info()
    return int(max(0, min(heap.free, memory.rss - memory.shared - heap.used - heap.mapped)))
