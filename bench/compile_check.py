"""Compiles the Triton kernel variants that the engine can launch, without a GPU, and inspects the code.

    python -m bench.compile_check [--quick]

A default configuration must fit in shared memory and spill no register (attention: none within its loop over keys).
Attention must use the tensor cores, load the cache 16 bytes at a time, and decode it without integer-to-float
conversions. Quantized decoding may take 25 instructions for each key. The tuner's other candidates must compile, and
meet the rules on tensor cores, loads and conversions.

A product with quantized weights must use the tensor cores and 16-byte loads, and keep the decoded weights in registers.
With up to 8 rows, its loop must have fewer instructions than an H100 can issue while it reads those weights.
"""

import argparse
import itertools
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource
from triton.runtime.jit import mangle_type

from bench.common.report import Report
from testing.weight_formats import WEIGHT_FORMATS
from trunkline.kernels.kv_layout import LayerFormat
from trunkline.kernels.ops import GELU, SILU, Activation, HeadNorm, Linear, SamplingMetadata, format_dtype
from trunkline.kernels.quantization.weight_format import MXFP4
from trunkline.kernels.triton import configs
from trunkline.kernels.triton.configs import Gpu, LinearKey
from trunkline.kernels.triton.launch import Launch
from trunkline.kernels.triton.linear import make_linear_launch
from trunkline.kernels.triton.ops import TritonOps
from trunkline.kernels.triton.quantized.configs import (
    EXPERT_ROW_LIMITS,
    PLAIN_CONFIG,
    ROW_LIMITS,
    LibraryMatmul,
    MatmulConfig,
    QuantizedKey,
    list_quantized_configs,
)
from trunkline.kernels.triton.quantized.conversion import make_dequantize_launch, make_quantize_rows_launch
from trunkline.kernels.triton.quantized.matmul import MatmulWorkspace, make_quantized_matmul_launch
from trunkline.models.config import DeltaNetSpec, MoeSpec
from trunkline.system.resource_limits import count_usable_cores
from trunkline.worker.autotune.attention_case import ALL_FORMATS, FORMATS, AttentionCase, HeadConfig, PrefixTree
from trunkline.worker.autotune.kernel_checks import (
    KernelMismatchError,
    check_delta_rule,
    check_experts,
    make_scaled_weight,
)

# The shared memory that a block may use, by compute capability. sm_80 has 163 KiB, but shares its defaults.
SHARED_MEMORY = {80: 99 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}
MAX_INSTRUCTIONS_PER_KEY = 25
# 132 multiprocessors issue for 128 threads in each cycle at 1.75 GHz, and read 3.0 TB/s.
ISSUE_SLOTS_PER_BYTE = 132 * 128 * 1.75e9 / 3.0e12
_WIDE_LOAD = r"ld\.global\.v4\.b32|cp\.async\.cg\.shared\.global.*0x10|cp\.async\.bulk\.tensor"
# The widths of Qwen3-30B-A3B, Gemma 4 26B-A4B and gpt-oss, with few experts.
_EXPERTS = (
    (2048, MoeSpec(4, 2, 768), SILU),
    (2816, MoeSpec(4, 2, 704), GELU),
    (2880, MoeSpec(4, 2, 2880, has_bias=True), Activation(1.702, 0, 7, 1)),
)


class CompileScope(NamedTuple):
    """Head counts and row counts are run-time values, so a scope covers all models of its sizes."""

    capability: int
    dtype: torch.dtype
    head_dims: tuple[int, ...]
    widths: tuple[int, ...]
    formats: tuple[LayerFormat, ...]
    windows: tuple[int | None, ...] = (None, 48)
    all_candidates: bool = False
    quantized_keys: tuple[QuantizedKey, ...] = ()
    all_quantized_candidates: bool = False


def _launch_attention(ops: TritonOps, scope: CompileScope, candidate_index: int) -> None:
    for head_dim, bits, window in itertools.product(scope.head_dims, scope.formats, scope.windows):
        if window and (bits not in FORMATS.values() or head_dim > 256 or candidate_index):
            continue
        case = AttentionCase(
            ops, HeadConfig(2, 4, head_dim, window, sinks=bool(window)), bits, PrefixTree(((1, 64),), row_counts=(64,))
        )
        layer, floats = case.cache.layers[0], torch.zeros(3, 1)
        metadata = case.buffers.get_metadata(64, (1,) * case.buffers.launch_group_count)[1]
        for rows in (1, 64):
            ops.run_paged_attention(case.queries[:rows], layer, metadata, 1.0, case.out[:rows], case.sinks)
        for norm in (None, HeadNorm(floats[:2], 1e-5, head_dim), HeadNorm(floats, 1e-5, head_dim)):
            ops.write_kv(case.queries, floats, norm, case.slot_mapping, layer, case.queries)


def _launch_row_kernels(ops: TritonOps, scope: CompileScope) -> None:
    # Nothing runs, so the comparisons fail after the launches have been collected.
    for rows, (hidden_size, experts, activation) in itertools.product((1, 70), _EXPERTS):
        with suppress(KernelMismatchError):
            check_experts(ops, rows, hidden_size, experts, activation)
    for head_dim in {min(head_dim, 128) for head_dim in scope.head_dims}:
        with suppress(KernelMismatchError):
            check_delta_rule(ops, DeltaNetSpec(16, 32, head_dim, head_dim, 4), (1,))
    for width in scope.widths:
        x = torch.zeros(1, width, dtype=scope.dtype)
        for hidden_states in (None, x):
            ops.fused_add_rms_norm(x, hidden_states, x[0].float(), 1e-5, x)
        for _, _, activation in _EXPERTS:
            ops.run_gated_linear(x[:, :1], Linear(x.T, None), x, activation)
    token = torch.zeros(1, dtype=torch.int32)
    for vocab_size in (128_256, 32_001):
        ops.sample_tokens(torch.zeros(1, vocab_size), SamplingMetadata(torch.zeros(1, 4), token), token)


def _launch_linear_candidates(ops: TritonOps, scope: CompileScope) -> None:
    for width, max_rows, gated in itertools.product(scope.widths, configs.LINEAR_ROW_LIMITS, (False, True)):
        x = torch.zeros(1, width, dtype=scope.dtype)
        layer, key = Linear(x.expand(width * (1 + gated), -1), None), LinearKey(width, width, False, gated, max_rows)
        for config in filter(None, configs.list_linear_configs(key)):
            ops.submit_launch(make_linear_launch(x, layer, x, SILU if gated else None, config))


def _list_quantized_launches(ops: TritonOps, scope: CompileScope) -> Iterator[tuple[Launch, bool]]:
    indices = torch.zeros(1, dtype=torch.int32)
    workspace = MatmulWorkspace(torch.zeros(1), indices, indices)
    for key in scope.quantized_keys:
        expert_shape, activation = (key.expert_count,) * bool(key.expert_count), SILU if key.gated else None
        row = ops.pack_weight(make_scaled_weight(ops, key.format, 1, key.inputs))
        x = torch.zeros(1, key.inputs, dtype=scope.dtype)
        layer = replace(row, weight=row.weight.expand(*expert_shape, key.outputs, -1), bias=x if key.has_bias else None)
        out, routing = x.new_zeros(1, key.outputs // (1 + key.gated)), (indices, indices) if expert_shape else None
        candidates = [*list_quantized_configs(ops.gpu, key), *[PLAIN_CONFIG] * (key.max_rows == 8)]
        for index, config in enumerate(candidates if scope.all_quantized_candidates else candidates[:1]):
            if isinstance(config, MatmulConfig):
                yield make_quantized_matmul_launch(x, layer, out, activation, config, workspace, routing), not index
            elif config == LibraryMatmul.FP8:
                yield make_quantize_rows_launch(x, x.to(torch.float8_e4m3fn), x.float()), True
            else:
                yield make_dequantize_launch(layer, 0, x), True
                yield from [(make_dequantize_launch(layer, indices, x), True)] * scope.all_quantized_candidates


def _list_launches(scope: CompileScope) -> Iterator[tuple[Launch, bool]]:
    """Yield each launch, and whether it is a default. Defaults come first."""
    ops, launches = TritonOps(torch.device("cpu"), scope.dtype, Gpu(scope.capability, 100)), list[Launch]()
    with ops.divert_launches(launches.append):
        _launch_attention(ops, scope, 0)
        _launch_row_kernels(ops, scope)
        yield from ((launch, True) for launch in launches)
        yield from _list_quantized_launches(ops, scope)
        if not scope.all_candidates:
            return
        launches.clear()
        _launch_linear_candidates(ops, scope)
        candidates = {
            key: [configs.get_plain_attention_config(ops.gpu, key), *configs.list_attention_configs(ops.gpu, key)[1:]]
            for key in ops.attention_configs
        }
        for index in range(max(map(len, candidates.values()))):
            ops.attention_configs = {key: item[min(index, len(item) - 1)] for key, item in candidates.items()}
            _launch_attention(ops, scope, index + 1)
        yield from ((launch, False) for launch in launches)


def _make_source(launch: Launch, pdl: bool) -> ASTSource:
    """As Triton would specialize the launch: absent tensors are constants, and present ones are aligned."""
    arguments = dict(zip(launch.kernel.arg_names, launch.arguments, strict=False))
    constants = {name: None for name, value in arguments.items() if value is None} | launch.constants | {"PDL": pdl}
    signature = {
        name: "constexpr" if name in constants else mangle_type(arguments[name]) for name in launch.kernel.arg_names
    }
    aligned = {(index,): [["tt.divisibility", 16]] for index, x in enumerate(launch.arguments) if torch.is_tensor(x)}
    return (GluonASTSource if launch.kernel.is_gluon() else ASTSource)(launch.kernel, signature, constants, aligned)


def _dump_binary(binary: bytes, flag: str) -> str:
    tool = Path(triton.knobs.nvidia.cuobjdump.path)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(binary)
        # cuobjdump looks for the disassembler on the PATH.
        return subprocess.check_output([tool, flag, file.name], text=True, env={"PATH": str(tool.parent)})


def _find_loop(binary: bytes, *opcodes: str) -> list[str]:
    """Return the instructions of the shortest loop that holds each of `opcodes`."""
    assembly = _dump_binary(binary, "-sass")
    instructions = [(int(address, 16), text) for address, text in re.findall(r"/\*(\w{4,5})\*/\s+(.*?);", assembly)]
    loops = (
        [text for address, text in instructions if int(target[1], 16) <= address <= end]
        for end, branch in instructions
        if (target := re.search(r"BRA.* 0x(\w+)", branch))
    )
    return min((loop for loop in loops if all(any(name in text for text in loop) for name in opcodes)), key=len)


@dataclass(frozen=True)
class KernelStats:
    registers: int
    spilled_bytes: int
    shared_bytes: int
    instructions_per_key: float | None
    """Warp instructions for one key of one KV head, in the transposed loop."""
    instructions_per_weight: float | None
    """Thread instructions in the loop of a product with quantized weights."""
    problems: str


def _get_allowed_spill_bytes(launch: Launch, capability: int) -> int:
    """No configuration that was tried fits these two variants in registers."""
    if (launch.constants.get("HEAD_DIM"), launch.constants.get("KEY_BITS")) == (512, 4):
        return 192
    return 16 if (launch.kernel.__name__, capability) == ("_recurrence_kernel", 120) else 0


def _inspect_kernel(launch: Launch, capability: int, is_default: bool) -> KernelStats:
    pdl, constants = Gpu(capability, 1).supports_pdl, launch.constants
    target = GPUTarget("cuda", capability, 32)
    kernel = triton.compile(_make_source(launch, pdl), target=target, options=launch.get_options(pdl))
    usage, ptx, per_key = _dump_binary(kernel.asm["cubin"], "-res-usage"), kernel.asm["ptx"], None
    registers, stack = (int(re.findall(rf"{name}:(\d+)", usage)[0]) for name in ("REG", "STACK"))
    has_spills = stack > _get_allowed_spill_bytes(launch, capability)
    if constants.get("TRANSPOSED") or (has_spills and "TILE" in constants):
        loop = _find_loop(kernel.asm["cubin"], "MMA", "EX2")
        per_key = len(loop) * launch.warps / constants["KEYS"] if constants.get("TRANSPOSED") else None
        # A value that is spilled around the loop over keys costs one load for each task.
        has_spills &= any(re.search(r"\b(LDL|STL)\b", text) for text in loop)
    checks = {}
    if is_default:
        is_decoding = (constants.get("TILE"), constants.get("HEAD_DIM")) == (8, 128)
        checks = {
            "spills": not has_spills,
            "too much shared memory": kernel.metadata.shared <= SHARED_MEMORY[capability],
            "too many instructions": not (is_decoding and per_key) or per_key <= MAX_INSTRUCTIONS_PER_KEY,
        }
    if "TILE" in constants or constants.get("ASSEMBLY"):
        checks |= {
            "no tensor cores": bool(re.search(r"mma\.sync|wgmma\.mma_async|tcgen05\.mma", ptx)),
            "no 16-byte loads": bool(re.search(_WIDE_LOAD, ptx)),
        }
    if "TILE" in constants:
        # Integer division needs a few.
        checks["integer-to-float conversions"] = len(re.findall(r"cvt\.rn\.b?f(16|32)\.[su]\d", ptx)) < 16
    per_weight = None
    if constants.get("ASSEMBLY"):
        loop = _find_loop(kernel.asm["cubin"], "MMA", "LOP3")
        per_weight = len(loop) * 32 * launch.warps / (constants["COLUMNS"] * constants["DEPTH"])
        checks["weights pass through shared memory"] = not any(re.search(r"\bSTSM?\b", text) for text in loop)
        if is_default and capability == 90 and constants["ROWS"] == 8:
            layout = constants["LAYOUT"]
            bytes_per_weight = layout.bits / 8 + 4 * layout.scale_word_count / layout.inputs
            checks["too many instructions"] = per_weight < ISSUE_SLOTS_PER_BYTE * bytes_per_weight
    problems = ", ".join(problem for problem, passed in checks.items() if not passed)
    return KernelStats(registers, stack, kernel.metadata.shared, per_key, per_weight, problems)


def _describe_variant(launch: Launch) -> str:
    is_windowed = dict(zip(launch.kernel.arg_names, launch.arguments, strict=False)).get("entry_key_starts") is not None
    constants = {name: value.format if name == "LAYOUT" else value for name, value in launch.constants.items()}
    return " ".join([f"{name.lower()}={value}" for name, value in constants.items()] + ["window"] * is_windowed)


def _list_quantized_keys(capability: int, *, quick: bool) -> tuple[QuantizedKey, ...]:
    """The linear layers have Llama-3.1-8B's shapes, and the experts gpt-oss-20b's."""

    def make_key(name: str, max_rows: int, *, gated: bool = False) -> QuantizedKey:
        return QuantizedKey(
            WEIGHT_FORMATS[name], *((28_672, 4096) if gated else (4096, 14_336)), False, gated, max_rows
        )

    expert_keys = [QuantizedKey(MXFP4, 5760, 2880, True, True, max_rows, 32) for max_rows in EXPERT_ROW_LIMITS]
    if not quick:
        linear_keys = [make_key(name, rows, gated=rows == 16) for name in WEIGHT_FORMATS for rows in ROW_LIMITS]
        return (*linear_keys, *expert_keys)
    if capability != 90:
        return (make_key("AWQ", 8),) * (capability == 80)
    decode_keys = [make_key(name, 8, gated=name == "Q4_K") for name in ("FP8", "AWQ", "Q4_K", "Q6_K")]
    return (*decode_keys, make_key("FP8", 2048), make_key("NVFP4", 2048), *expert_keys[::2])


def _list_scopes(capabilities: list[int], *, quick: bool) -> Iterator[CompileScope]:
    """sm_80 and sm_90 get every candidate. The other architectures reuse sm_80's, and get the defaults."""
    uniform_formats, sizes = tuple(FORMATS.values()), ((32, 64, 128, 256, 512), (576, 4096, 16384))
    for capability in capabilities:
        is_main, keys = capability in (80, 90), _list_quantized_keys(capability, quick=quick)
        if quick:
            formats, windows = (*uniform_formats, *[LayerFormat(8, 4)] * is_main), (None, 48)[: 1 + is_main]
            yield CompileScope(capability, torch.bfloat16, (128,), (4096,), formats, windows, capability == 90, keys)
        else:
            formats = tuple(ALL_FORMATS.values()) if is_main else uniform_formats
            yield CompileScope(capability, torch.bfloat16, *sizes, formats, (None, 48), is_main, keys, is_main)
            yield from [CompileScope(capability, torch.float16, *sizes, uniform_formats, quantized_keys=keys)] * is_main


def _compile_variant(scope: CompileScope, launch: Launch, is_default: bool) -> dict[str, Any]:
    return {
        "kernel": launch.kernel.__name__.strip("_").removesuffix("_kernel"),
        "target": f"sm_{scope.capability}",
        "dtype": format_dtype(scope.dtype),
        "default": is_default,
        **asdict(_inspect_kernel(launch, scope.capability, is_default)),
        "variant": _describe_variant(launch),
    }


def compile_all(scopes: Iterator[CompileScope]) -> Iterator[dict[str, Any]]:
    # Compiler passes and the assembler run outside the GIL.
    with ThreadPoolExecutor(count_usable_cores()) as executor:
        for scope in scopes:
            compiling = {}
            for launch, is_default in _list_launches(scope):
                if (key := (_make_source(launch, False).hash(), launch.warps, launch.stages)) not in compiling:
                    compiling[key] = executor.submit(_compile_variant, scope, launch, is_default)
            yield from (future.result() for future in compiling.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="only bfloat16 at head size 128")
    parser.add_argument("--targets", type=int, nargs="+", choices=SHARED_MEMORY, help="compute capabilities")
    parser.add_argument("--output", help="also write the results to this JSON file")
    args = parser.parse_args()
    # sm_86 and sm_89 get the code of sm_80, which is held to their smaller shared memory.
    targets = args.targets or [each for each in SHARED_MEMORY if not (args.quick and each in (86, 89))]
    report = Report(args.output, torch.device("cpu"))
    rows = report.write_section("compiled", compile_all(_list_scopes(targets, quick=args.quick)))
    failed = sum(bool(row["problems"]) for row in rows)
    print(f"Triton {triton.__version__}: {len(rows)} variants compiled, {failed} with problems")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
