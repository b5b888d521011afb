"""Runs a `trunkline` command, and appends the bytes that its process has allocated to a file once a second.

    python -m bench.common.heap_recorder OUTPUT_FILE serve ...

Resident memory cannot distinguish a leak from freed memory that glibc's and Python's allocators keep.
"""

import ctypes
import sys
import threading
import time
from pathlib import Path

from trunkline.cli.main import app

# Python's allocator reports only the number of its blocks. This is their mean size in the server.
_PYTHON_BLOCK_BYTES = 80
_MALLINFO_FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class _Mallinfo2(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in _MALLINFO_FIELDS.split()]


def get_allocated_bytes() -> int:
    get_mallinfo = ctypes.CFUNCTYPE(_Mallinfo2)(("mallinfo2", ctypes.CDLL(None)))
    mallinfo = get_mallinfo()
    return mallinfo.uordblks + mallinfo.hblkhd + _PYTHON_BLOCK_BYTES * sys.getallocatedblocks()


def _record_periodically(path: Path) -> None:
    with path.open("a", buffering=1) as output:
        while True:
            print(get_allocated_bytes(), file=output)
            time.sleep(1)


if __name__ == "__main__":
    threading.Thread(target=_record_periodically, args=(Path(sys.argv.pop(1)),), daemon=True).start()
    app()
