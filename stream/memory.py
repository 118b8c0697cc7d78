"""The allocator and the collector, set for a process that fetches megabytes and soon frees them."""

import ctypes
import gc
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h


def tune() -> None:
    # Posts make many objects and few cycles, and what exists by now will never be garbage.
    gc.freeze()
    gc.set_threshold(20_000)
    if platform.libc_ver()[0] == "glibc":
        # Or each fetch's buffers go back to the kernel, and the next one faults every page in.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 * 2**20)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
