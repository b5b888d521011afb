"""Lists the kernel variants that a model launches, apart from attention's, with a check and a benchmark for each."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from trunkline.kernels.ops import Activation
from trunkline.kernels.quantization.weight_format import WeightFormat
from trunkline.kernels.triton import configs
from trunkline.kernels.triton.configs import LinearConfig, LinearKey
from trunkline.kernels.triton.ops import Op, TritonOps
from trunkline.kernels.triton.quantized.configs import QuantizedKey
from trunkline.models.config import ModelConfig, MoeSpec
from trunkline.models.weights import ModelSpec
from trunkline.worker.autotune import kernel_checks
from trunkline.worker.autotune.kernel_checks import make_random_tensor, make_scaled_weight
from trunkline.worker.autotune.timing import CACHE_FLUSH_BYTES, measure_ops

_MAX_LINEAR_COPIES = 32
_NARROW_EXPERT_SIZE = 64

ExpertFormats = tuple[WeightFormat | None, WeightFormat | None]


@dataclass(frozen=True)
class Variant:
    """An op at one shape, and the kernel configurations that can compute it."""

    name: str
    candidates: Sequence[Any]
    """The first is the default."""
    select: Callable[[Any], None]
    """Makes the ops use a candidate, or the fallback."""
    checks: Sequence[Callable[[], object]]
    """Each raises `KernelMismatchError` if the selected candidate differs from the reference."""
    fallbacks: Sequence[Any] = ()
    """Plain implementations, which are tried only if no candidate passes."""
    measure: Callable[[], list[float]] | None = None
    """Times the selected candidate. The one whose first figure is lowest wins."""


def make_op_variant(ops: TritonOps, op: Op, shape: object, checks: Sequence[Callable[[], object]]) -> Variant:
    """Return a variant with one Triton kernel, whose fallback is PyTorch."""

    def select_implementation(implementation: str) -> None:
        if implementation == "PyTorch":
            ops.reference_ops.add(op)

    return Variant(f"{op} {shape}", ["Triton"], select_implementation, checks, ["PyTorch"])


def measure_linear(ops: TritonOps, key: LinearKey | QuantizedKey, activation: Activation) -> list[float]:
    """Each product follows a norm, as it does in a model, so that the time includes what prefetching hides."""
    dtype, on_gpu = ops.precision.weights, ops.device.type == "cuda"
    shape = (key.outputs, key.inputs)
    weight = (
        make_scaled_weight(ops, key.format, *shape)
        if isinstance(key, QuantizedKey)
        else make_random_tensor(ops, dtype, *shape)
    )
    bias = make_random_tensor(ops, dtype, key.outputs) if key.has_bias else None
    layer = ops.pack_weight(weight, bias)
    copy_count = min(_MAX_LINEAR_COPIES, math.ceil(CACHE_FLUSH_BYTES / layer.weight.nbytes)) if on_gpu else 1
    layers = [layer, *(copy.deepcopy(layer) for _ in range(copy_count - 1))]
    x, residual = (make_random_tensor(ops, dtype, key.max_rows, key.inputs) for _ in range(2))
    out, norm_weight = x.new_empty(key.max_rows, key.outputs // (1 + key.gated)), x[0].float()
    product = partial(ops.run_gated_linear, activation=activation) if key.gated else ops.run_linear

    def run_layer(index: int) -> None:
        ops.fused_add_rms_norm(residual, None, norm_weight, 1e-5, x)
        product(x, layers[index], out)

    return [measure_ops(ops, run_layer, copy_count).seconds]


def _make_linear_variant(ops: TritonOps, key: LinearKey, activation: Activation, exhaustive: bool) -> Variant:
    def select_config(config: LinearConfig | None) -> None:
        ops.linear_configs[key] = config

    shape = (max(1, key.max_rows - 1), key.inputs, key.outputs // (1 + key.gated))
    return Variant(
        f"{key} {activation}" if key.gated else str(key),
        configs.list_linear_configs(key, exhaustive=exhaustive),
        select_config,
        [partial(kernel_checks.check_linear, ops, *shape, bias=key.has_bias, gated=key.gated, activation=activation)],
        measure=partial(measure_linear, ops, key, activation),
    )


def list_expert_shapes(model: ModelConfig, model_spec: ModelSpec) -> list[tuple[MoeSpec, ExpertFormats]]:
    """Return each distinct layer of experts at its size in memory, with its gated and its down matrices' formats."""
    stacks = [matrix for matrix in model_spec.matrices if matrix.expert_count]
    layers = zip((layer.moe for layer in model.layers if layer.moe), stacks[::2], stacks[1::2], strict=True)
    shapes = (
        (replace(moe, intermediate_size=down.shape.inputs), (gate_up.format, down.format))
        for moe, gate_up, down in layers
    )
    return list(dict.fromkeys(shapes))


def list_row_variants(ops: TritonOps, model: ModelConfig, *, exhaustive: bool) -> Iterator[Variant]:
    model_spec, activation = ModelSpec(model), model.activation
    gated_matrices = [matrix for matrix in model_spec.matrices if matrix.gated]
    norm_widths = {
        model.hidden_size,
        model.per_layer_input_size,
        *(delta_net.padded_head_dim for delta_net in model.delta_net_layers.values()),
    }
    for width in sorted(norm_widths - {0}):
        checks = [
            partial(kernel_checks.check_add_norm, ops, 3, width, add_residual=add_residual)
            for add_residual in (False, True)
        ]
        yield make_op_variant(ops, Op.ADD_NORM, width, checks)
    for width in sorted({matrix.shape.outputs // 2 for matrix in gated_matrices if not matrix.expert_count}):
        check = partial(kernel_checks.check_linear, ops, 3, 8, width, bias=False, gated=True, activation=activation)
        yield make_op_variant(ops, Op.GATED_ACTIVATION, (width, activation), [check])
    yield make_op_variant(
        ops, Op.SAMPLE, model.vocab_size, [partial(kernel_checks.check_sample, ops, model.vocab_size, 2)]
    )
    for delta_net in set(model.delta_net_layers.values()):
        yield make_op_variant(
            ops, Op.DELTA_RULE, delta_net, [partial(kernel_checks.check_delta_rule, ops, delta_net, (1, 19, 2))]
        )
    for experts, formats in list_expert_shapes(model, model_spec):
        # Quantized experts have variants of their own, so only their routing is checked here.
        spec = replace(experts, intermediate_size=_NARROW_EXPERT_SIZE) if any(formats) else experts
        # The second row count has enough pairs for the wider tile.
        row_counts = (3, 16 * experts.num_experts // experts.top_k + 1)
        check = partial(
            kernel_checks.check_experts, ops, hidden_size=model.hidden_size, spec=spec, activation=activation
        )
        checks = [partial(check, rows=row_count, scaled=model.post_norms) for row_count in row_counts]
        yield make_op_variant(ops, Op.EXPERTS, (model.hidden_size, spec, activation, model.post_norms), checks)
    for max_rows in configs.LINEAR_ROW_LIMITS:
        for matrix in sorted(model_spec.linear_shapes):
            yield _make_linear_variant(ops, LinearKey(*matrix, max_rows), activation, exhaustive)
