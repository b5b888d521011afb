"""Tests `trunkline tune` with a stub for the search, which is too slow in Triton's interpreter."""

import json
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from testing.random_models import BASE_CONFIG, FAMILY_CONFIGS
from tests.cli.helpers import run_cli
from trunkline.cli import tune
from trunkline.config.engine_options import EngineOptions
from trunkline.engine import factory
from trunkline.kernels.triton.ops import TritonOps
from trunkline.models.loader import hub
from trunkline.worker.autotune import tuner
from trunkline.worker.autotune.results_file import ResultsFile, Selection
from trunkline.worker.autotune.search import Trial

# The trials of different variants are interleaved. "within_noise" is the fastest of "linear", but is not selected.
TRIALS = [
    Trial("linear", "default", [3.0, 1.0], ""),
    Trial("attention", "default", [], "out of shared memory"),
    Trial("linear", "wrong", [], "mismatch"),
    Trial("linear", "faster", [2.0, 9.0], ""),
    Trial("linear", "within_noise", [1.999, 1.0], ""),
    Trial("attention", "plain", [4.0], ""),
    Trial("norm", "Triton", [], ""),
]
SELECTIONS = {
    "linear": Selection("faster", [2.0, 9.0], False),
    "attention": Selection("plain", [4.0], True),
    "norm": Selection("Triton", [], False),
}


@pytest.fixture
def config_directory(tmp_path):
    """Return a directory that contains only the config.json of a model with a sliding window."""
    model_type, settings = FAMILY_CONFIGS["mistral"]
    # Triton's interpreter does not support bfloat16.
    config = BASE_CONFIG | settings | {"model_type": model_type, "dtype": "float16"}
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "config.json").write_text(json.dumps(config))
    return tmp_path / "model"


@pytest.fixture
def tuner_calls(tmp_path, monkeypatch):
    """Replace the search and the GPU check, and return the list that records the search's arguments."""
    calls = []

    def record_and_store(ops, config, layout, **kwargs):
        calls.append(SimpleNamespace(ops=ops, config=config, layout=layout, kwargs=kwargs))
        ResultsFile(ops).update(SELECTIONS)
        return TRIALS

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(tuner, "tune_kernels", record_and_store)
    monkeypatch.setattr(tune, "_require_gpu", lambda device_name: None)
    return calls


def test_tune_prints_each_stored_selection_with_its_speedup_and_the_results_path(config_directory, tuner_calls):
    result = run_cli("tune", config_directory, "--device", "cpu")
    assert result.exit_code == 0, result.output
    *table_lines, last_line = (line.strip() for line in result.stdout.splitlines() if line.strip())
    assert [re.split(r"\s+", line, maxsplit=2) for line in table_lines[2:]] == [
        ["linear", "faster", "1.50x"],
        ["attention", "plain", "default failed"],
        ["norm", "Triton", "not timed"],
    ]
    [call] = tuner_calls
    assert call.kwargs == {"exhaustive": True} and last_line.endswith(f" {ResultsFile(call.ops).path}")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": "float32"},
        {"kv_cache_type": "q8", "cache_type_v": "q4"},
        {"cache_type_k": "q8", "max_model_len": 8},
    ],
)
def test_tune_uses_the_same_ops_and_layout_as_the_engine(config_directory, tuner_calls, monkeypatch, options):
    class StopStartupError(Exception):
        pass

    def stop_startup(ops, options, config, layout):
        raise StopStartupError(ops, config, layout)

    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    assert run_cli("tune", config_directory, "--device", "cpu", *flags).exit_code == 0
    monkeypatch.setattr(factory, "prepare_kernels", stop_startup)
    with pytest.raises(StopStartupError) as exc_info:
        factory.start_engine(
            EngineOptions(
                config_directory, device="cpu", kernels="triton", load_format="dummy", kv_cache_size="16MiB", **options
            )
        )
    [call], (ops, config, layout) = tuner_calls, exc_info.value.args
    assert isinstance(call.ops, TritonOps) and call.ops.precision == ops.precision
    assert call.layout == layout and repr(call.config) == repr(config)


def test_tune_downloads_only_the_config_of_the_given_revision(config_directory, tuner_calls, monkeypatch):
    downloads = []

    def record_download(name, revision, allow_patterns):
        downloads.append((name, revision, allow_patterns))
        return config_directory

    monkeypatch.setattr(hub, "snapshot_download", record_download)
    assert run_cli("tune", "some/model", "--revision", "v2", "--device", "cpu").exit_code == 0
    assert downloads == [("some/model", "v2", ["config.json", "hf_quant_config.json", "quantize_config.json"])]


@pytest.mark.parametrize("has_stale_results", [False, True])
def test_tune_fails_if_its_results_are_not_stored(config_directory, tuner_calls, monkeypatch, has_stale_results):
    def raise_permission_error(*args):
        raise PermissionError

    if has_stale_results:
        ops = TritonOps(torch.device("cpu"), torch.float16)
        ResultsFile(ops).update(SELECTIONS | {"linear": Selection("default", [3.1, 1.0], False)})
    monkeypatch.setattr(Path, "replace", raise_permission_error)
    result = run_cli("tune", config_directory, "--device", "cpu")
    assert result.exit_code == 1 and "were not stored" in result.stderr and not result.stdout


@pytest.mark.parametrize(
    ("device", "message"),
    [("auto", "GPU, but PyTorch sees none"), ("cpu", "GPU, but --device is cpu"), ("cuda", "PyTorch sees 0 GPUs")],
)
def test_tune_fails_without_a_gpu(config_directory, monkeypatch, device, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    result = run_cli("tune", config_directory, "--device", device)
    assert result.exit_code == 1 and message in result.stderr


def test_loading_the_commands_imports_neither_pytorch_nor_triton():
    script = "import sys, trunkline.cli.main; print(*{'torch', 'triton'} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "\n"
