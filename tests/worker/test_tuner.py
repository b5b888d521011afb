"""The self-test and the tuner, in Triton's interpreter."""

import json
from contextlib import suppress

import pytest
import torch

from testing.random_models import make_greedy_params, make_random_prompt, save_family, save_tiny_model
from tests.engine_helpers import assert_matches_oracle, make_tiny_engine
from trunkline.errors import StartupError
from trunkline.kernels.triton import configs
from trunkline.kernels.triton import ops as triton_ops
from trunkline.kernels.triton.ops import Op, TritonOps
from trunkline.kernels.triton.quantized import configs as quantized_configs
from trunkline.kernels.triton.quantized import runner as quantized_runner
from trunkline.worker.autotune import attention_variants, kernel_checks, tuner, variants
from trunkline.worker.autotune.attention_case import FORMATS, AttentionCase, HeadConfig, PrefixTree
from trunkline.worker.autotune.kernel_checks import KernelMismatchError
from trunkline.worker.autotune.results_file import Selection
from trunkline.worker.autotune.search import Search
from trunkline.worker.autotune.timing import Timing
from trunkline.worker.model_runner import ModelRunner


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "trunkline" / "kernels"


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    """One layer and one KV head, because the interpreter runs each program in Python."""
    directory, shape = tmp_path_factory.mktemp("tuned"), {"num_hidden_layers": 1, "num_key_value_heads": 1}
    return directory, save_tiny_model(directory, head_dim=32, intermediate_size=64, **shape)


@pytest.fixture(autouse=True)
def short_checks(monkeypatch):
    """test_against_reference.py runs these checks at full length."""
    monkeypatch.setattr(attention_variants, "_CHECKED_PREFIX", 64)
    monkeypatch.setattr(kernel_checks, "SAMPLING_SETTINGS", kernel_checks.SAMPLING_SETTINGS[:3])


def start_engine(model_directory, seconds=0, **options):
    return make_tiny_engine(
        model_directory, kernels="triton", kernel_tuning_seconds=seconds, max_model_len=256, **options
    )


def get_ops(engine):
    return engine.core.runner.decoder.ops


def plant_fault(monkeypatch, factory_name, is_affected, corrupt):
    """Make the launches that `is_affected` accepts compute something else."""
    make_launch = getattr(triton_ops, factory_name)

    def make_faulty_launch(*arguments):
        return make_launch(*(corrupt(list(arguments)) if is_affected(arguments) else arguments))

    monkeypatch.setattr(triton_ops, factory_name, make_faulty_launch)


def scale_scores(arguments):
    arguments[4] *= 1.05
    return arguments


def test_a_wrong_attention_kernel_is_replaced_by_the_plain_one(tiny_model, monkeypatch, caplog):
    plant_fault(monkeypatch, "make_attention_launch", lambda arguments: arguments[7].stages > 1, scale_scores)
    engine = start_engine(tiny_model[0])
    assert {config.stages for config in get_ops(engine).attention_configs.values()} == {1}
    assert "failed the self-test" in caplog.text and "plain fallback" in caplog.text
    assert_matches_oracle(tiny_model[1], engine.generate(make_random_prompt(70), make_greedy_params(3))[0])

    caplog.clear()
    restarted = start_engine(tiny_model[0])
    assert get_ops(restarted).attention_configs == get_ops(engine).attention_configs
    assert "failed the self-test" not in caplog.text and "plain fallback" in caplog.text


def test_the_engine_does_not_start_if_no_attention_kernel_passes(tiny_model, monkeypatch, cache_directory):
    plant_fault(monkeypatch, "make_attention_launch", lambda arguments: arguments[3].tile_size == 64, scale_scores)
    with pytest.raises(StartupError, match=r"No kernel passes the self-test of .*tile=64.*relative error"):
        start_engine(tiny_model[0])
    assert not cache_directory.exists()


def test_a_kernel_that_hangs_is_skipped_at_the_next_start(tiny_model, monkeypatch):
    def hang(arguments):
        raise TimeoutError("it did not end")

    plant_fault(
        monkeypatch, "make_attention_launch", lambda each: each[3].tile_size == 16 and each[7].stages == 5, hang
    )
    with pytest.raises(StartupError, match=r"crashed the GPU: it did not end\. Start again"):
        start_engine(tiny_model[0])
    engine = start_engine(tiny_model[0])
    assert_matches_oracle(tiny_model[1], engine.generate(make_random_prompt(40), make_greedy_params(3))[0])


def test_a_wrong_row_kernel_is_replaced_by_pytorch(tiny_model, monkeypatch):
    plant_fault(monkeypatch, "make_add_norm_launch", lambda arguments: True, lambda item: [*item[:3], 0.5, item[4]])
    engine = start_engine(tiny_model[0])
    assert get_ops(engine).reference_ops == {Op.ADD_NORM}
    assert_matches_oracle(tiny_model[1], engine.generate(make_random_prompt(40), make_greedy_params(3))[0])


def test_wrong_kernels_for_quantized_weights_are_replaced_by_the_plain_one(tmp_path, monkeypatch, caplog):
    def make_faulty_launch(x, layer, out, activation, config, *others):
        return make_launch(-x if config.stages > 1 else x, layer, out, activation, config, *others)

    make_launch = quantized_runner.make_quantized_matmul_launch
    monkeypatch.setattr(quantized_runner, "make_quantized_matmul_launch", make_faulty_launch)
    monkeypatch.setattr(quantized_configs, "ROW_LIMITS", (8,))
    monkeypatch.setattr(quantized_configs, "EXPERT_ROW_LIMITS", (4,))
    monkeypatch.setattr(tuner, "list_row_variants", lambda *_, **__: ())
    shape = {"num_hidden_layers": 1, "vocab_size": 32, "num_experts": 2, "mlp_only_layers": []}
    save_family(tmp_path / "model", "qwen3_moe", **shape)
    options = {"quantization": "int8", "load_format": "dummy", "max_num_batched_tokens": 8, "max_num_seqs": 1}
    ops = get_ops(start_engine(tmp_path / "model", **options))
    assert set(ops.quantized.configs.values()) == {quantized_configs.PLAIN_CONFIG} and "plain fallback" in caplog.text
    assert {bool(key.expert_count) for key in ops.quantized.configs} == {False, True}


def test_graphs_that_differ_from_eager_execution_are_turned_off(tiny_model, monkeypatch, caplog):
    def replay_stale_graph(graphs, shape):
        """Like a graph that kept the first tokens that it saw."""
        if shape not in seen:
            seen.add(shape)
            graphs._get_step(shape)()

    seen = set()
    assert make_tiny_engine(tiny_model[0], graphs=True).core.runner._graph_runner and "differ" not in caplog.text
    monkeypatch.setattr("trunkline.worker.cuda_graphs.CudaGraphRunner.run_step", replay_stale_graph)
    engine = make_tiny_engine(tiny_model[0], graphs=True)
    assert engine.core.runner._graph_runner is None and "differ from eager" in caplog.text
    assert_matches_oracle(tiny_model[1], engine.generate(make_random_prompt(40), make_greedy_params(3))[0])


def test_the_fastest_correct_candidate_is_selected_and_stored(tiny_model, monkeypatch, cache_directory):
    def measure_with_model(ops, run, call_count):
        """Later candidates are faster."""
        measurements.append(1 / (1 + len(measurements)))
        return Timing(measurements[-1], 0)

    measurements, faulty_config = [], configs.list_linear_configs(configs.LinearKey(64, 64, False, False, 16))[-1]
    for module in (variants, attention_variants):
        monkeypatch.setattr(module, "measure_ops", measure_with_model)
    plant_fault(
        monkeypatch, "make_linear_launch", lambda item: item[4] == faulty_config, lambda item: [-item[0], *item[1:]]
    )
    engine = start_engine(tiny_model[0], 1e6)
    ops = get_ops(engine)
    for key, config in ops.attention_configs.items():
        assert config == configs.list_attention_configs(ops.gpu, key)[-1]
    for key, config in ops.linear_configs.items():
        assert config == [item for item in configs.list_linear_configs(key) if item != faulty_config][-1]
    [(profile_key, profile)] = ops.attention_profiles.items()
    assert profile != configs.get_default_profile(ops.gpu, *profile_key)
    for result in engine.generate([make_random_prompt(70), make_random_prompt(5)], make_greedy_params(3)):
        assert_matches_oracle(tiny_model[1], result)

    count, restarted = len(measurements), get_ops(start_engine(tiny_model[0], 1e6))
    assert len(measurements) == count
    assert (restarted.linear_configs, restarted.attention_profiles) == (ops.linear_configs, ops.attention_profiles)
    [path] = cache_directory.iterdir()
    assert json.loads(path.read_text())["environment"]["device"].startswith("interpreter")


def test_results_are_measured_again_for_another_triton_or_a_corrupted_file(tiny_model, monkeypatch, cache_directory):
    searched = []
    monkeypatch.setattr(Search, "try_candidate", _make_unchecked_selector(searched))
    monkeypatch.setattr(ModelRunner, "warm_up", lambda *_, **__: None)
    for change, is_searched in (
        (lambda: None, True),
        (lambda: None, False),
        (lambda: next(cache_directory.iterdir()).write_text('{"selections": [1'), True),
        (lambda: monkeypatch.setattr("triton.__version__", "0.0"), True),
    ):
        searched.clear()
        change()
        start_engine(tiny_model[0])
        assert bool(searched) == is_searched


def _make_unchecked_selector(searched):
    def accept_candidate(search, candidate, *, timed):
        searched.append(search.variant.name)
        search._best, search.selection = candidate, Selection(repr(candidate), [], False)

    return accept_candidate


def test_an_expired_time_limit_skips_tuning_but_no_check(tiny_model, monkeypatch):
    trials, tune_kernels = [], tuner.tune_kernels
    monkeypatch.setattr(tuner, "tune_kernels", lambda *arguments: trials.extend(tune_kernels(*arguments)))
    monkeypatch.setattr("trunkline.worker.autotune.timing._SAMPLE_COUNT", 2)
    state = torch.manual_seed(5).get_state()
    engine = start_engine(tiny_model[0], 1e-9, kv_cache_type="q8", dtype="float16")
    assert len(trials) == len({trial.variant for trial in trials}) > 10
    assert not any(trial.error for trial in trials) and all(item > 0 for trial in trials for item in trial.timing[:2])
    assert get_ops(engine).attention_profiles and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt_oss", {"kv_cache_type": "q4"}),
        ("gemma4", {}),
        ("gemma4_moe", {"cache_type_k": "q8"}),
        ("qwen3_5_moe", {"kv_cache_type": "q8"}),
        ("gemma4_moe", {"quantization": "int4", "load_format": "dummy"}),
    ],
)
def test_the_self_test_covers_every_variant_that_the_engine_launches(tmp_path, monkeypatch, family, options):
    def record_launch(self, launch):
        present = [value is not None for value in launch.arguments]
        launched.add((launch.kernel, *present, *launch.constants.items(), launch.warps, launch.stages))
        if "VOCAB" in launch.constants:
            launch.arguments[-1].zero_()

    def run_check(search, candidate, *, timed):
        search.variant.select(candidate)
        for check in search.variant.checks:
            with suppress(KernelMismatchError):
                check()
        _make_unchecked_selector([])(search, candidate, timed=timed)
        checked.update(launched)

    launched, checked = set(), set()
    save_family(tmp_path / "model", family)
    monkeypatch.setattr(TritonOps, "submit_launch", record_launch)
    monkeypatch.setattr(Search, "try_candidate", run_check)
    monkeypatch.setattr("trunkline.worker.autotune.kernel_checks.assert_close", lambda *_: 0.0)
    runner = start_engine(tmp_path / "model", dtype="float16", **options).core.runner
    launched.clear()
    runner.warm_up(graphs=False)
    assert len(launched) > 10 and not launched - checked


@pytest.mark.parametrize("kv_cache_type", FORMATS)
@pytest.mark.parametrize("window", [None, 70])
def test_every_attention_candidate_matches_the_reference(kv_cache_type, window):
    """The prefix is longer than one product of key means, and unwritten slots hold NaN."""
    ops, bits = TritonOps(torch.device("cpu"), torch.float16), FORMATS[kv_cache_type]
    tree = PrefixTree(((1, 64 if window else 544), (2, 13)), row_counts=(1, 3))
    case = AttentionCase(ops, HeadConfig(1, 4, 64, window, sinks=bool(window)), bits, tree, fill_with_nan=True)
    kernel_checks.check_attention(case)
    candidates = {
        key: [*configs.list_attention_configs(ops.gpu, key)[1:], configs.get_plain_attention_config(ops.gpu, key)]
        for key in ops.attention_configs
    }
    for index in range(max(map(len, candidates.values()))):
        ops.attention_configs = {key: each[index % len(each)] for key, each in candidates.items()}
        kernel_checks.check_attention(case)
    assert len(candidates) >= 1 + (kv_cache_type == "q4")


@pytest.mark.parametrize("max_rows", configs.LINEAR_ROW_LIMITS)
@pytest.mark.parametrize(("input_size", "bias", "gated"), [(256, False, False), (304, True, True)])
def test_every_linear_candidate_matches_the_reference(max_rows, input_size, bias, gated):
    ops, launches = TritonOps(torch.device("cpu"), torch.float16), []
    key = configs.LinearKey(70 * (1 + gated), input_size, bias, gated, max_rows)
    for config in filter(None, configs.list_linear_configs(key)):
        ops.linear_configs[key] = config
        with ops.divert_launches(lambda launch: launches.append(launch.run(False, False))):
            kernel_checks.check_linear(ops, max(1, max_rows - 3), input_size, 70, bias=bias, gated=gated)
    assert len(launches) >= 2
