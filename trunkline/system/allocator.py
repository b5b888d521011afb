"""Controls when glibc's allocator returns freed memory to the system."""

import ctypes
import platform
import sys
import threading
import time

_TRIM_INTERVAL_SECONDS = 5
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def trim_freed_memory() -> None:
    """Return the free pages between live blocks to the system."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def start_memory_trimming() -> None:
    """Return freed memory periodically.

    Each thread has an arena, whose free pages stay resident if a live block follows them. Large requests run on several
    worker threads in turn, so the HTTP process would grow to the sum of their peaks, and never shrink.

    `malloc_trim` skips the free space at the end of a thread's arena, so each thread can still keep up to 64 MiB.

    The `mallopt` settings cost more: a fixed mmap threshold makes large requests 2.5 times as slow through page faults,
    and a single arena makes concurrent tokenization 4 times as slow.
    """

    def trim_periodically() -> None:
        while True:
            time.sleep(_TRIM_INTERVAL_SECONDS)
            trim_freed_memory()

    threading.Thread(target=trim_periodically, name="trunkline-trim", daemon=True).start()


def retain_freed_memory() -> None:
    """glibc returns each layer's activations to the kernel, and faulting them in again takes 10 to 25% of a pass."""
    if sys.platform == "linux":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 256 << 20)
