"""Tests the KV quantization self-check: its measurements, precision promotion and stored reports."""

import errno
import json
import random
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from bench.kv_quality import compute_decode_logprobs
from testing.random_models import make_greedy_params, make_random_prompt, save_tiny_model
from tests.engine_helpers import SMOL, make_tiny_engine
from trunkline import StartupError
from trunkline.kernels.kv_layout import LayerFormat
from trunkline.models.loader.checkpoint import Checkpoint
from trunkline.worker.kv_quantization import format_selection
from trunkline.worker.kv_quantization.precision_search import promote_precision
from trunkline.worker.kv_quantization.self_check import KL_BUDGETS, compute_kl_divergences


@pytest.fixture(autouse=True)
def report_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return tmp_path / "state" / "trunkline" / "kv-checks"


def start_checked_engine(model_directory, kv_cache_type="q4", **options):
    return make_tiny_engine(model_directory, kv_cache_type=kv_cache_type, kv_self_check=True, **options)


def measure_held_out_kl(engine, baseline, text):
    expected, actual = (compute_decode_logprobs(instance, [text], 200) for instance in (baseline, engine))
    return float(compute_kl_divergences(expected, actual).mean())


def rewrite_checkpoint(source, target, modify):
    """Copy the checkpoint in `source` to `target`, applying `modify(tensors)`."""
    target.mkdir(exist_ok=True)
    tensors = load_file(source / "model.safetensors")
    modify(tensors)
    for path in source.glob("*.json") if source != target else ():
        (target / path.name).write_bytes(path.read_bytes())
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, target / "new")
    (target / "new").replace(target / "model.safetensors")
    return target


@pytest.mark.parametrize("seed", range(30))
def test_promotion_is_minimal_and_starts_with_the_most_sensitive_keys(seed):
    rng = random.Random(seed)
    sensitivity = [(rng.expovariate(1), rng.expovariate(10)) for _ in range(12)]

    def compute_loss(formats):
        pairs = zip(sum(sensitivity, ()), sum(formats, ()), strict=True)
        return sum(weight * {4: 1, 8: 1 / 256, 16: 0}[bits] for weight, bits in pairs)

    initial_formats = (LayerFormat(4, 4),) * 12
    budget = compute_loss(initial_formats) * 10 ** rng.uniform(-4, -0.01)
    result = promote_precision(initial_formats, lambda formats: compute_loss(formats) <= budget, compute_loss)
    assert compute_loss(result) <= budget
    assert all(layer.key_bits >= layer.value_bits for layer in result)
    field_index = (
        1 if len({layer.key_bits for layer in result}) == 1 and result[0].key_bits == max(map(min, result)) else 0
    )
    max_bits = max(layer[field_index] for layer in result)
    least_sensitive = min(
        (index for index in range(12) if result[index][field_index] == max_bits),
        key=lambda index: sensitivity[index][field_index],
    )
    assert all(
        sensitivity[index][field_index] < sensitivity[least_sensitive][field_index]
        for index in range(12)
        if result[index][field_index] < max_bits
    )
    demoted = list(map(list, result))
    demoted[least_sensitive][field_index] //= 2
    assert compute_loss([tuple(layer) for layer in demoted]) > budget


def test_layer_sensitive_to_q4_is_promoted_and_reported(tmp_path, caplog):
    save_tiny_model(tmp_path / "model", num_hidden_layers=4, head_dim=32)

    def sharpen_attention(tensors):
        for layer in range(4):
            tensors[f"model.layers.{layer}.self_attn.q_proj.weight"] *= 6 if layer == 2 else 0.1
            tensors[f"model.layers.{layer}.self_attn.o_proj.weight"] *= 0.7 if layer == 2 else 0.1
        tensors["lm_head.weight"] *= 0.6

    model_directory = rewrite_checkpoint(tmp_path / "model", tmp_path / "model", sharpen_attention)
    engine, baseline = start_checked_engine(model_directory, kv_cache_size="2MiB"), make_tiny_engine(model_directory)
    stats = engine.cache_stats()
    report = stats["kv_format"]
    assert (report["requested"], report["keys"], report["values"]) == ("q4", ["q4", "q4", "q8", "q4"], ["q4"] * 4)
    assert report["self_check"]["kl"] <= KL_BUDGETS[4] < report["self_check"]["requested_kl"]
    assert "Promoted to q4 (q8 in 1 of 4 layers) keys and q4 values" in caplog.text
    assert report["size_over_requested"] > 1.08 and stats["kv_bytes_total"] <= 2 << 20
    text = make_random_prompt(900, seed=5)
    assert (
        measure_held_out_kl(engine, baseline, text)
        <= KL_BUDGETS[4]
        < measure_held_out_kl(make_tiny_engine(model_directory, kv_cache_type="q4"), baseline, text)
    )
    cold, warm = (engine.generate(text, make_greedy_params(20), cache_salt="again")[0] for _ in range(2))
    assert warm.cached_tokens == 896 and warm.token_ids == cold.token_ids


def test_cache_is_unquantized_when_no_format_meets_the_budget(tiny_model):
    stats = start_checked_engine(tiny_model[0], kv_cache_max_kl=1e-12).cache_stats()
    assert stats["kv_cache_type"] == "float32" and stats["kv_format"]["self_check"]["kl"] == 0


def test_max_model_len_that_exceeds_the_promoted_capacity_is_rejected(tiny_model):
    with pytest.raises(StartupError, match="would fit"):
        start_checked_engine(tiny_model[0], kv_cache_max_kl=1e-12, kv_cache_size="400KiB", max_model_len=1024)


def test_report_is_reused_until_it_is_corrupted_or_its_inputs_change(tmp_path, report_directory, monkeypatch):
    runs, check = [], format_selection.run_self_check
    monkeypatch.setattr(format_selection, "run_self_check", lambda *args: runs.append(1) or check(*args))
    model_directory = tmp_path / "model"
    save_tiny_model(model_directory)
    first, second = start_checked_engine(model_directory), start_checked_engine(model_directory)
    assert len(runs) == 1 and first.cache_stats() == second.cache_stats()
    assert first.generate(make_random_prompt(200), make_greedy_params(9)) == second.generate(
        make_random_prompt(200), make_greedy_params(9)
    )

    [report_path] = report_directory.iterdir()
    intact = report_path.read_bytes()
    for count, corrupted in enumerate((b"", intact[:-9], intact[:-1] + bytes([intact[-1] ^ 1])), 2):
        report_path.write_bytes(corrupted)
        assert (
            start_checked_engine(model_directory).cache_stats()["kv_format"] == first.cache_stats()["kv_format"]
            and len(runs) == count
        )

    start_checked_engine(model_directory, cache_type_k="q8")
    start_checked_engine(
        rewrite_checkpoint(model_directory, model_directory, lambda tensors: tensors["model.norm.weight"].mul_(1.01))
    )
    config = json.loads((model_directory / "config.json").read_text())
    config["rope_parameters"]["rope_theta"] *= 2
    (model_directory / "config.json").write_text(json.dumps(config))
    start_checked_engine(model_directory)
    assert len(runs) == 7


def test_unreadable_report_is_not_overwritten(tiny_model, report_directory, monkeypatch, caplog):
    def read_bytes(path, read=Path.read_bytes):
        if path.parent == report_directory:
            raise OSError(errno.EIO, "injected")
        return read(path)

    start_checked_engine(tiny_model[0], "q8")
    [report_path] = report_directory.iterdir()
    expected = report_path.stat()
    monkeypatch.setattr(Path, "read_bytes", read_bytes)
    assert (
        start_checked_engine(tiny_model[0], "q8").cache_stats()["kv_format"]["self_check"]
        and "cannot be read" in caplog.text
    )
    assert (report_path.stat().st_ino, report_path.stat().st_mtime_ns) == (expected.st_ino, expected.st_mtime_ns)


def test_engine_starts_when_the_report_cannot_be_saved(tiny_model, report_directory, caplog):
    report_directory.parent.parent.touch()
    assert (
        start_checked_engine(tiny_model[0]).cache_stats()["kv_format"]["self_check"]
        and "cannot be saved" in caplog.text
    )


@pytest.mark.parametrize(("keys", "values"), [("q8_0", "q4_0"), ("f16", "q8"), ("q4", None)])
def test_key_and_value_cache_types_are_independent(tiny_model, keys, values):
    engine = make_tiny_engine(tiny_model[0], cache_type_k=keys, cache_type_v=values)
    names = {"q8_0": "q8", "q4_0": "q4", "f16": "float16", None: "float32"}
    assert (
        engine.cache_stats()["kv_cache_type"] == f"{names.get(keys, keys)} keys and {names.get(values, values)} values"
    )
    cold, warm = (engine.generate(make_random_prompt(129), make_greedy_params(20))[0] for _ in range(2))
    assert warm.cached_tokens == 128 and warm.token_ids == cold.token_ids


@pytest.mark.parametrize("kv_cache_type", ["q8", "q4"])
@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_outlier_key_channels_need_no_promotion(tmp_path, family, kv_cache_type):
    """Inject outliers as key biases in low-frequency rotary pairs (Qwen2) or as key norm weights (Qwen3)."""
    rope = {"rope_type": "default", "rope_theta": 1e6}
    save_tiny_model(tmp_path, family, head_dim=64, max_position_embeddings=32_768, rope_parameters=rope)

    def inject_outliers(tensors):
        tensors["lm_head.weight"] *= 0.25
        for layer in range(2):
            name = f"model.layers.{layer}.self_attn.{{}}".format
            if family == "qwen2":
                for pair, bias in ((21, 60.0), (25, -150.0), (30, 400.0)):
                    tensors[name("k_proj.bias")][pair::32] = bias
                    # Trained queries are small in these pairs. Otherwise the pairs would dominate attention.
                    tensors[name("q_proj.weight")][pair::32] *= 2 / bias
            else:
                tensors[name("k_norm.weight")][5::32] *= 300
                tensors[name("q_norm.weight")][5::32] /= 300

    engine = start_checked_engine(rewrite_checkpoint(tmp_path, tmp_path, inject_outliers), kv_cache_type)
    baseline = make_tiny_engine(tmp_path)
    assert engine.cache_stats()["kv_cache_type"] == kv_cache_type
    assert measure_held_out_kl(engine, baseline, make_random_prompt(3000, seed=5)) <= KL_BUDGETS[int(kv_cache_type[1])]


def test_real_weights_with_injected_outliers_stay_within_budget(tmp_path, pytestconfig):
    def inject_outliers(tensors):
        for layer in range(30):
            for pair, factor in ((layer, 256), (31, 32)):
                tensors[f"model.layers.{layer}.self_attn.k_proj.weight"][pair::32] *= factor
                tensors[f"model.layers.{layer}.self_attn.q_proj.weight"][pair::32] /= factor

    checkpoint = Checkpoint.from_pretrained(SMOL)
    model_directory = rewrite_checkpoint(
        checkpoint.fetch_weight_files()[0].parent, tmp_path / "modified", inject_outliers
    )
    text = checkpoint.load_tokenizer().encode((pytestconfig.rootpath / "LICENSE").read_text())[:900]
    original, modified = (make_tiny_engine(model, kv_cache_size="32MiB") for model in (SMOL, model_directory))
    assert torch.equal(*(compute_decode_logprobs(engine, [text[:99]], 9) for engine in (original, modified)))
    engine = start_checked_engine(model_directory, kv_cache_size="32MiB")
    assert engine.cache_stats()["kv_cache_type"] == "q4"
    assert measure_held_out_kl(engine, original, text) <= KL_BUDGETS[4]
