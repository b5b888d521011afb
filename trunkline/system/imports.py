"""Prevents importing PyTorch in processes that do not use it."""

import atexit
import gc
import os
import sys


def import_transformers_without_torch() -> None:
    """Import transformers with PyTorch hidden, which saves one second and 200 MB.

    transformers imports PyTorch if it is installed, and checks for it only once.
    """
    if "torch" in sys.modules:
        return
    # Garbage collection during the following imports and at exit would add 20% to a short command's run time.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"
    sys.modules["torch"] = None  # type: ignore[assignment]
    import transformers  # noqa: F401

    # SciPy treats any `torch` entry in `sys.modules` as the real module.
    del sys.modules["torch"]
