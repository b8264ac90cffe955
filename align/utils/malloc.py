"""glibc's allocator. Only a program that owns its process may change its settings."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # from malloc.h


def disable_malloc_trimming() -> None:
    """Stop glibc from returning each pass's activations to the OS and faulting them in again."""
    _set_malloc_options({M_TRIM_THRESHOLD: -1, M_MMAP_MAX: 0})


def enable_malloc_mmap() -> None:
    """Make glibc return each freed block of 1 MiB or more to the OS."""
    _set_malloc_options({M_MMAP_THRESHOLD: 2**20, M_MMAP_MAX: 2**16})


def trim_heap() -> None:
    """Return freed memory to the OS."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _set_malloc_options(options: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)
