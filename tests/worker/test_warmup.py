"""Tests that no prompt length or batch size triggers a kernel compilation after warmup."""

import pytest
import torch

from testing.random_models import make_greedy_params, make_random_prompt, save_family
from tests.engine_helpers import make_tiny_engine
from trunkline import SamplingParams
from trunkline.kernels.cpu.target import compile_native
from trunkline.kernels.triton.ops import TritonOps

SETTINGS = [(None, "auto"), (None, "q8"), (None, "q4"), ("gpt_oss", "q4"), ("gemma4", "auto"), ("qwen3_5_moe", "auto")]


def send_varied_traffic(engine):
    system = make_random_prompt(600, seed=99)
    for count, length in ((1, 1), (1, 16), (3, 17), (24, 40), (2, 300)):
        prompts = [system[: 600 * (count > 1)] + make_random_prompt(length, seed) for seed in range(count)]
        engine.generate(prompts, SamplingParams(3, top_k=5, top_p=0.5, ignore_eos=True))
    engine.generate(system, make_greedy_params(1, prompt_logprobs=1))


@pytest.fixture
def model_directory(tiny_model, tmp_path, family):
    return tmp_path if family and save_family(tmp_path, family) else tiny_model[0]


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize(("family", "kv_cache_type"), SETTINGS)
def test_warmup_launches_every_triton_variant_that_requests_use(model_directory, monkeypatch, kv_cache_type, graphs):
    variants = set()

    def record_launch(self, launch):
        """Record the values that Triton specializes on, without running the kernel."""
        unspecialized = launch.kernel.kwargs["do_not_specialize"] or ()
        unaligned = launch.kernel.kwargs["do_not_specialize_on_alignment"] or ()
        specializations = [
            (x.dtype, name in unaligned or x.data_ptr() % 16)
            if torch.is_tensor(x)
            else x
            if type(x) is int and name not in unspecialized
            else type(x)
            for name, x in zip(launch.kernel.arg_names, launch.arguments, strict=False)
        ]
        variants.add((launch.kernel, *specializations, *launch.constants.items(), *launch.get_options(False).items()))
        if "VOCAB" in launch.constants:
            launch.arguments[-1].zero_()

    monkeypatch.setattr(TritonOps, "submit_launch", record_launch)
    engine = make_tiny_engine(
        model_directory,
        max_model_len=1024,
        kernels="triton",
        dtype="float16",
        kv_cache_type=kv_cache_type,
        graphs=graphs,
    )
    at_startup, variants = variants, set()
    send_varied_traffic(engine)
    assert len(variants) >= 9 and variants <= at_startup


@pytest.mark.parametrize(("family", "kv_cache_type"), SETTINGS)
def test_warmup_loads_every_cpu_kernel_that_requests_use(model_directory, monkeypatch, kv_cache_type):
    used = set()
    monkeypatch.setattr("trunkline.kernels.cpu.program.compile_native", lambda f: used.add(f) or compile_native(f))
    engine = make_tiny_engine(model_directory, max_model_len=1024, kv_cache_type=kv_cache_type)
    at_startup, used, compiled = used, set(), compile_native.cache_info().currsize
    send_varied_traffic(engine)
    assert len(used) >= 8 and used <= at_startup and compile_native.cache_info().currsize == compiled
