"""Selects, validates and downloads GGUF files."""

import json
import shutil
import struct
import subprocess
import sys
import threading

import numpy as np
import pytest
from gguf import GGMLQuantizationType as TensorType
from huggingface_hub import constants

from testing.random_models import make_greedy_params, make_random_prompt, save_tiny_model
from tests.engine_helpers import make_tiny_engine
from tests.models.gguf_writer import convert_model, write_gguf
from tests.models.mock_hub import REPOSITORY, MockHub
from trunkline import StartupError
from trunkline.models.loader.checkpoint import Checkpoint, fetch_config
from trunkline.models.loader.gguf.file_selection import select_model

FILE_NAMES = [
    *(f"Model-{tag}.gguf" for tag in ("Q4_K_M", "Q4_K_S", "IQ4_XS", "UD-Q4_K_XL", "Q6_K", "UD-Q6_K", "BF16")),
    *(f"Q8_0/Model-Q8_0-0000{index}-of-00002.gguf" for index in (1, 2)),
    "model.f16.gguf",
    "mmproj-F16.gguf",
    "README.md",
]


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    model = save_tiny_model(tmp_path_factory.mktemp("original"), head_dim=32, intermediate_size=96)
    return convert_model(model, [TensorType.Q8_0])


@pytest.fixture
def hub(tmp_path, monkeypatch):
    (directory := tmp_path / "repository").mkdir()
    with MockHub(directory) as server:
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        (None, "Model-Q4_K_M.gguf"),
        ("q4_k_s", "Model-Q4_K_S.gguf"),
        ("Q4_K_XL", "Model-UD-Q4_K_XL.gguf"),
        ("Q6_K", "Model-Q6_K.gguf"),
        ("UD-Q6_K", "Model-UD-Q6_K.gguf"),
        ("F16", "model.f16.gguf"),
        ("Q8_0", "Q8_0/Model-Q8_0-00001-of-00002.gguf"),
        ("Model-BF16.gguf", "Model-BF16.gguf"),
    ],
)
def test_tag_selects_one_model(tag, expected):
    assert select_model(REPOSITORY, FILE_NAMES, tag) == expected


@pytest.mark.parametrize(("tag", "other_name"), [("Q4_K", "x"), ("Q4_XS", "x"), ("Q4_K_M", "Other-Q4_K_M.gguf")])
def test_absent_or_ambiguous_tag_lists_the_files(tag, other_name):
    with pytest.raises(StartupError, match=r"Model-Q4_K_M\.gguf"):
        select_model(REPOSITORY, [*FILE_NAMES, other_name], tag)


def test_directory_and_file_without_an_extension_load(converted, tmp_path):
    path = write_gguf(tmp_path / "model-Q8_0.gguf", *converted)
    names = (path, tmp_path, f"{tmp_path}:Q8_0", shutil.copy(path, tmp_path / "sha256-0123"))
    assert [fetch_config(str(name))["quantization_config"]["name"] for name in names] == ["Q8_0"] * 4


def test_unquantized_file_is_quantized_while_loading_like_safetensors(tmp_path):
    model = save_tiny_model(tmp_path / "original", head_dim=32, intermediate_size=96)
    names = (tmp_path / "original", write_gguf(tmp_path / "model.gguf", *convert_model(model)))
    engines = (make_tiny_engine(name, kernels="reference", quantization="int4") for name in names)
    expected, actual = (engine.generate(make_random_prompt(9), make_greedy_params(4))[0] for engine in engines)
    assert actual.choices[0].logprobs == expected.choices[0].logprobs


def test_every_truncation_is_named_in_the_error(converted, tmp_path):
    path = write_gguf(tmp_path / "model.gguf", *converted)
    content = path.read_bytes()
    for size in (*range(0, 3000, 29), len(content) - 40):
        path.write_bytes(content[:size])
        with pytest.raises(StartupError, match=r"model\.gguf is truncated"):
            Checkpoint.from_pretrained(str(path))


def test_corrupted_header_loads_or_raises_a_startup_error(converted, tmp_path):
    path = write_gguf(tmp_path / "model.gguf", *converted)
    content, rng, error_count = path.read_bytes(), np.random.default_rng(0), 0
    for offset, value in rng.integers((1200, 256), size=(150, 2)):
        path.write_bytes(content[:offset] + bytes([value]) + content[offset + 1 :])
        try:
            fetch_config(str(path))
        except StartupError:
            error_count += 1
    assert error_count > 75


@pytest.mark.parametrize(
    ("metadata_changes", "tensor_changes", "expected_message"),
    [
        ({"llama.block_count": None}, {}, "no metadata key llama.block_count"),
        ({"llama.attention.head_count": "four"}, {}, "num_attention_heads"),
        ({"llama.expert_count": 8}, {}, "Mixtral"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "longrope"),
        ({"llama.rope.dimension_count": 16}, {}, "partial_rotary_factor"),
        ({"llama.attention.causal": False}, {}, "is_causal"),
        ({"llama.feed_forward_length": 128}, {}, r"ffn_gate.weight has shape \[96, 64\]"),
        ({"split.count": 2}, {}, "split.count=2"),
        ({}, {"blk.1.attn_k.weight": None}, "missing the tensor blk.1.attn_k.weight"),
        ({}, {"blk.0.attn_q.scale": (np.ones(1, np.float32), None)}, "contains blk.0.attn_q.scale"),
        ({}, {"output_norm.weight": (np.ones(64, np.int32), None)}, "output_norm.weight in the tensor type with ID 26"),
    ],
)
def test_unsupported_file_is_rejected_by_name(converted, tmp_path, metadata_changes, tensor_changes, expected_message):
    architecture, metadata, tensors = converted
    changed = (
        {key: value for key, value in entries.items() if value is not None}
        for entries in (metadata | metadata_changes, tensors | tensor_changes)
    )
    with pytest.raises(StartupError, match=expected_message):
        fetch_config(str(write_gguf(tmp_path / "model.gguf", architecture, *changed)))


def test_missing_shard_and_other_version_are_named_in_the_error(converted, tmp_path):
    path = write_gguf(tmp_path / "model.gguf", *converted, split_max_tensors=8)
    (tmp_path / "model-00002-of-00003.gguf").rename(tmp_path / "other.gguf")
    with pytest.raises(StartupError, match="missing the shard model-00002-of-00003"):
        fetch_config(str(path))
    (tmp_path / "other.gguf").write_bytes(b"GGUF" + struct.pack("<I", 1) + bytes(16))
    with pytest.raises(StartupError, match="version 1"):
        fetch_config(str(tmp_path / "other.gguf"))


def test_plan_counts_the_stored_size_without_importing_pytorch_or_gguf(converted, tmp_path):
    path = write_gguf(tmp_path / "model.gguf", *converted)
    command = [sys.executable, "-X", "importtime", "-m", "trunkline", "plan", path, "--device", "cpu", "--json"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(result.stdout)["weight_bytes"] == sum(array.nbytes for array, _ in converted[2].values())
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "numpy" in imported and imported.isdisjoint({"torch", "gguf"})


@pytest.mark.parametrize("ignores_ranges", [False, True])
def test_hub_model_is_described_before_only_its_shards_are_downloaded(converted, hub, monkeypatch, ignores_ranges):
    architecture, metadata, tensors = converted
    divisors = np.linspace(1, 8, 16, dtype=np.float32)
    (hub.directory / "Q8_0").mkdir()
    tensors = tensors | {"rope_freqs.weight": (divisors, None)}
    path = write_gguf(hub.directory / "Q8_0/model-Q8_0.gguf", architecture, metadata, tensors, split_max_tensors=12)
    write_gguf(hub.directory / "model-Q4_K_M.gguf", *converted)
    hub.ignores_ranges = ignores_ranges
    assert fetch_config(f"hf.co/{REPOSITORY}:Q8_0")["rope_frequency_divisors"] == divisors.tolist()
    assert not hub.downloads

    def generate_tokens(name):
        engine = make_tiny_engine(name, kernels="reference")
        return engine.generate(make_random_prompt(9), make_greedy_params(4))[0].token_ids

    expected = generate_tokens(path)
    assert generate_tokens(f"{REPOSITORY}:Q8_0") == expected
    assert sorted(hub.downloads) == [f"Q8_0/model-Q8_0-0000{index}-of-00002.gguf" for index in (1, 2)]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert generate_tokens(f"{REPOSITORY}:Q8_0") == expected


def test_bad_hub_file_is_rejected_before_it_is_downloaded(converted, hub):
    write_gguf(hub.directory / "model-Q8_0.gguf", "mamba", *converted[1:])
    path = write_gguf(hub.directory / "model-Q4_K_M.gguf", *converted)
    path.write_bytes(path.read_bytes()[:-100])
    for name, expected_message in (
        (f"{REPOSITORY}:Q8_0", "architecture 'mamba'"),
        (REPOSITORY, "Q4_K_M.gguf is trunc"),
    ):
        with pytest.raises(StartupError, match=expected_message):
            make_tiny_engine(name)
    assert not hub.downloads


def test_interrupted_download_is_a_startup_error_and_can_be_repeated(tiny_model, hub, monkeypatch):
    shutil.copytree(tiny_model[0], hub.directory, dirs_exist_ok=True)
    hub.interrupted_suffix = ".safetensors"
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    with pytest.raises(StartupError, match=f"download of {REPOSITORY} was interrupted"):
        Checkpoint.from_pretrained(REPOSITORY).fetch_weight_files()
    hub.interrupted_suffix = None
    [path] = Checkpoint.from_pretrained(REPOSITORY).fetch_weight_files()
    assert path.read_bytes() == (tiny_model[0] / "model.safetensors").read_bytes()
