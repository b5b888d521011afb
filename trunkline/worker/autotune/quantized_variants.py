"""Lists the kernel variants that a model's quantized matrices launch, with a check and a benchmark for each."""

from collections.abc import Iterator
from functools import partial

from trunkline.kernels.quantization.weight_format import WeightFormat
from trunkline.kernels.triton.ops import TritonOps
from trunkline.kernels.triton.quantized import configs
from trunkline.kernels.triton.quantized.configs import PLAIN_CONFIG, QuantizedConfig, QuantizedKey
from trunkline.models.config import ModelConfig, MoeSpec
from trunkline.models.loader.weight_specs import PER_LAYER_EMBEDDING, LinearShape
from trunkline.models.weights import ModelSpec
from trunkline.worker.autotune.kernel_checks import ExpertsCase, check_experts, make_scaled_weight
from trunkline.worker.autotune.quantized_checks import check_quantized_embedding, check_quantized_linear
from trunkline.worker.autotune.timing import measure_ops
from trunkline.worker.autotune.variants import ExpertFormats, Variant, list_expert_shapes, measure_linear

# Few rows are timed, because that is where the smallest tile of experts spends its time.
_TIMED_DECODE_ROWS = 4


def _make_linear_variant(ops: TritonOps, model: ModelConfig, key: QuantizedKey, exhaustive: bool) -> Variant:
    activation = model.activation if key.gated else None

    def check_product() -> None:
        weight = make_scaled_weight(ops, key.format, key.outputs, key.inputs)
        # This row count selects `key`, and leaves the last tile partly empty.
        previous_limit = max((limit for limit in configs.ROW_LIMITS if limit < key.max_rows), default=2)
        check_quantized_linear(ops, weight, previous_limit + 3, bias=key.has_bias, activation=activation)

    return Variant(
        f"{key} {activation}" if activation else str(key),
        configs.list_quantized_configs(ops.gpu, key, exhaustive=exhaustive),
        partial(ops.quantized.configs.__setitem__, key),
        [check_product],
        [PLAIN_CONFIG],
        partial(measure_linear, ops, key, model.activation),
    )


def _make_experts_variant(
    ops: TritonOps, model: ModelConfig, spec: MoeSpec, formats: ExpertFormats, max_rows: int, exhaustive: bool
) -> Variant:
    """Both matrices of the experts share one configuration."""
    shapes = ((2 * spec.intermediate_size, model.hidden_size), (model.hidden_size, spec.intermediate_size))
    keys = [
        QuantizedKey(weight_format, *shapes[index], spec.has_bias, not index, max_rows, spec.num_experts)
        for index, weight_format in enumerate(formats)
        if weight_format
    ]
    row_count = max_rows * spec.num_experts // spec.top_k
    timed_row_count = min(row_count, _TIMED_DECODE_ROWS) if max_rows == configs.EXPERT_ROW_LIMITS[0] else row_count
    arguments = (model.hidden_size, spec, model.activation)

    def select_config(config: QuantizedConfig) -> None:
        ops.quantized.configs |= dict.fromkeys(keys, config)

    def measure_experts() -> list[float]:
        run_experts, _ = ExpertsCase(ops, timed_row_count, *arguments, formats=formats).prepare_call(ops)
        return [measure_ops(ops, lambda _: run_experts(), 1).seconds]

    widest_key = max(keys, key=lambda key: key.format.code_type.bits)
    return Variant(
        f"experts {keys} {model.activation}",
        configs.list_quantized_configs(ops.gpu, widest_key, exhaustive=exhaustive),
        select_config,
        [partial(check_experts, ops, row_count, *arguments, scaled=model.post_norms, formats=formats)],
        [PLAIN_CONFIG],
        measure_experts,
    )


def _make_embedding_variant(ops: TritonOps, weight_format: WeightFormat, vocab_size: int, width: int) -> Variant:
    """The lookup is as plain as a fallback, so it has none."""

    def check_lookup() -> None:
        check_quantized_embedding(ops, make_scaled_weight(ops, weight_format, vocab_size, width))

    return Variant(f"embedding {weight_format} {vocab_size, width}", ["Triton"], lambda _: None, [check_lookup])


def list_quantized_variants(ops: TritonOps, model: ModelConfig, *, exhaustive: bool) -> Iterator[Variant]:
    model_spec, multiplied_shapes = ModelSpec(model), dict[tuple[WeightFormat, LinearShape], None]()
    for matrix in model_spec.matrices:
        if not matrix.format or matrix.expert_count:
            continue
        if matrix.is_embedding:
            yield _make_embedding_variant(ops, matrix.format, matrix.shape.outputs, matrix.shape.inputs)
        if not matrix.is_embedding or (model.tied_embeddings and matrix.modules[0][0] != PER_LAYER_EMBEDDING):
            multiplied_shapes[matrix.format, matrix.shape] = None
    for max_rows in configs.ROW_LIMITS:
        for weight_format, shape in multiplied_shapes:
            yield _make_linear_variant(ops, model, QuantizedKey(weight_format, *shape, max_rows), exhaustive)
    for spec, formats in list_expert_shapes(model, model_spec):
        for max_rows in configs.EXPERT_ROW_LIMITS if any(formats) else ():
            yield _make_experts_variant(ops, model, spec, formats, max_rows, exhaustive)
