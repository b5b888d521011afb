import os
import random
from dataclasses import replace
from unittest.mock import patch

# These variables are read at import time, so they are set before any test module is imported.
os.environ["TRITON_INTERPRET"] = "1"
os.environ["TQDM_DISABLE"] = "1"

import pytest
import torch
from triton.runtime import interpreter

from testing.random_models import save_tiny_model

torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def _isolate_state_directory(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session", autouse=True)
def _speed_up_interpreter():
    """The interpreter patches all of `triton.language` at every call of a device function, where it spends most of its
    time. A launch patches it too, so once for each module is enough. It also computes an overflow check for every
    integer operation, whose result it ignores outside debug mode."""
    call_function, patched_modules = interpreter.InterpretedFunction.__call__, set()

    def call_without_patching(self, *arguments, **keywords):
        if self.fn.__module__ in patched_modules:
            return self.rewrite()(*arguments, **keywords)
        patched_modules.add(self.fn.__module__)
        return call_function(self, *arguments, **keywords)

    builder = interpreter.interpreter_builder
    with (
        patch.object(interpreter.InterpretedFunction, "__call__", call_without_patching),
        patch.object(builder, "options", replace(builder.options, sanitize_overflow=False)),
    ):
        yield


@pytest.fixture(autouse=True)
def _seed_random(request):
    """Seed `random` with the test's id, so that its prompts are reproducible and differ from other tests' prompts."""
    random.seed(request.node.nodeid)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Return the directory of a tiny Llama checkpoint, and the same model loaded in transformers."""
    directory = tmp_path_factory.mktemp("tiny")
    return directory, save_tiny_model(directory, head_dim=32)
