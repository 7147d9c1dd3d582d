"""Settings of the C allocator, from which TensorFlow takes every tensor on a CPU."""

import ctypes
import platform

# The parameters of glibc's mallopt(3), and their values in bytes.
_M_MXFAST, _M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = 1, -1, -2, -3
_SETTINGS = {
    _M_MXFAST: 0,  # no fast bins: each large allocation would coalesce a freed graph's nodes
    _M_MMAP_THRESHOLD: 2**25,  # the largest that glibc accepts
    _M_TRIM_THRESHOLD: 2**28,
    _M_TOP_PAD: 2**26,  # one heap of a thread's arena, which is otherwise unmapped when empty
}


def retain_freed_memory() -> None:
    """Keep glibc from returning a step's tensors to the kernel, only to fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        for parameter, value in _SETTINGS.items():
            ctypes.CDLL(None).mallopt(parameter, value)
