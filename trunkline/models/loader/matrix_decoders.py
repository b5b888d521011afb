"""Recognizes the layouts in which safetensors checkpoints store a matrix, and decodes them to `QuantizedWeight`."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from trunkline.errors import StartupError
from trunkline.kernels.quantization.quantized_weight import QuantizedWeight
from trunkline.kernels.quantization.weight_format import MXFP4, NVFP4, CodeType, OffsetType, ScaleType, WeightFormat
from trunkline.models.loader.matrix_transforms import Matrix, get_group_slice
from trunkline.models.loader.safetensors_file import FLOAT_DTYPES, StoredTensor
from trunkline.models.quantization_scheme import QuantizationScheme

_SCALE_TYPES = {"F32": ScaleType.FP32, "F16": ScaleType.FP16, "BF16": ScaleType.BF16}
_EXPONENT_DTYPES = ("U8", "F8_E8M0")
_DEFAULT_BLOCK_SIZE = 128
# The position of each of eight consecutive outputs among the nibbles of an AWQ word.
_AWQ_NIBBLE_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]

ReadMatrix = Callable[[slice, slice], Matrix]


class StoredMatrix(NamedTuple):
    format: WeightFormat | None
    read: ReadMatrix
    """Reads rows and columns, as `TensorSource.read_matrix` does."""


@dataclass(frozen=True)
class ModuleTensors:
    """The tensors of one linear layer, by their names within the module."""

    module: str
    tensors: dict[str, StoredTensor]
    out_features: int
    in_features: int

    def pop_tensor(self, key: str, dtypes: Collection[str], shape: tuple[int, ...] | None = None) -> StoredTensor:
        if key not in self.tensors:
            raise StartupError(f"The checkpoint is missing {self.module}.{key}.")
        return check_tensor(self.tensors.pop(key), dtypes, shape)


def check_tensor(stored: StoredTensor, dtypes: Collection[str], shape: tuple[int, ...] | None) -> StoredTensor:
    if stored.dtype not in dtypes:
        raise StartupError(f"{stored.name} has dtype {stored.dtype}, but must have one of {', '.join(dtypes)}.")
    if shape is not None and shape != stored.shape:
        raise StartupError(f"{stored.name} has shape {list(stored.shape)}, but config.json implies {list(shape)}.")
    return stored


def _unpack_columns(words: Tensor, bits: int, columns: slice) -> Tensor:
    """Return `columns` of a matrix whose `words` each hold consecutive columns, starting in the lowest bits."""
    selected_words = words[:, get_group_slice(columns, 8 * words.itemsize // bits)]
    # A copy has a stride of 1 even in a dimension of size 1, which `view` requires.
    codes = selected_words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    if bits == 4:
        # Widening each byte to two is vectorized, unlike interleaving two tensors of nibbles.
        pairs = codes.to(torch.int16)
        codes = pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)
    return codes[:, : columns.stop - columns.start]


def _unpack_rows(words: Tensor, bits: int, rows: slice, order: Sequence[int] = ()) -> Tensor:
    """Return `rows` of a matrix whose int32 `words` each hold consecutive rows, in the bit fields `order`."""
    rows_per_word = 32 // bits
    shifts = bits * torch.tensor(order or range(rows_per_word), dtype=torch.int32)[:, None]
    selected_words = words[get_group_slice(rows, rows_per_word)].contiguous()
    codes = (selected_words[:, None] >> shifts).to(torch.uint8).bitwise_and_(2**bits - 1).flatten(0, 1)
    return codes.narrow(0, rows.start % rows_per_word, rows.stop - rows.start)


def _infer_group_size(scales: StoredTensor, length: int, group_count: int, configured_size: int) -> int:
    """Return the size of the `group_count` groups along an axis of `length`, or 0 if one group spans it."""
    if group_count == 1 and not configured_size:
        return 0
    for size in (configured_size, _DEFAULT_BLOCK_SIZE, length // max(1, group_count)):
        if size and math.ceil(length / size) == group_count:
            return size
    if group_count == 1:
        return 0
    raise StartupError(f"{scales.name} has shape {list(scales.shape)}, which does not divide {length} features.")


class _BlockScales:
    """Scales for the whole tensor, for each row, or for each group or block."""

    def __init__(self, module: ModuleTensors, stored: StoredTensor, block_size: tuple[int, ...]) -> None:
        self._stored = stored
        # ModelOpt stores block scales as [row_blocks, 1, column_blocks, 1].
        self._shape = (math.prod(stored.shape[:1]), math.prod(stored.shape[1:]))
        configured_rows, configured_columns = block_size or (0, 0)
        self._row_count = module.out_features
        self._block_rows = _infer_group_size(stored, module.out_features, self._shape[0], configured_rows)
        self.group_size = _infer_group_size(stored, module.in_features, self._shape[1], configured_columns)

    def read_scales(self, rows: slice, columns: slice, stored: StoredTensor | None = None) -> Tensor:
        """Return `[rows, groups]` of the scales, or of `stored`, which has the same shape."""
        blocks = (stored or self._stored).map_tensor().view(self._shape)[:, get_group_slice(columns, self.group_size)]
        return blocks[torch.arange(rows.start, rows.stop) // (self._block_rows or self._row_count)]


def _decode_fp8(module: ModuleTensors, scheme: QuantizationScheme) -> StoredMatrix:
    codes = module.pop_tensor("weight", ["F8_E4M3"], (module.out_features, module.in_features))
    # Despite its name, `weight_scale_inv` also multiplies the codes.
    scale_key = "weight_scale" if "weight_scale" in module.tensors else "weight_scale_inv"
    stored_scales = module.pop_tensor(scale_key, (*FLOAT_DTYPES, *_EXPONENT_DTYPES))
    scales = _BlockScales(module, stored_scales, scheme.block_size)
    is_exponent = stored_scales.dtype in _EXPONENT_DTYPES
    is_mxfp8 = is_exponent and scales.group_size == MXFP4.group_size
    weight_format = WeightFormat(CodeType.FP8, scales.group_size, ScaleType.E8M0 if is_mxfp8 else ScaleType.FP32)

    def read_matrix(rows: slice, columns: slice) -> Matrix:
        values = scales.read_scales(rows, columns)
        if not is_mxfp8:
            values = torch.exp2(values.float() - 127) if is_exponent else values.float()
        return QuantizedWeight(weight_format, codes.map_tensor().view(torch.uint8)[rows, columns], values)

    return StoredMatrix(weight_format, read_matrix)


def _decode_fp4(module: ModuleTensors, key: str) -> StoredMatrix:
    out_features, in_features = module.out_features, module.in_features
    packed = module.pop_tensor(key, ["U8"], (out_features, in_features // 2))
    # ModelOpt multiplies by `weight_scale_2`, and compressed-tensors divides by `weight_global_scale`.
    outer_key = next((name for name in ("weight_scale_2", "weight_global_scale") if name in module.tensors), None)
    weight_format, scale_dtypes = (NVFP4, ("F8_E4M3",)) if outer_key else (MXFP4, _EXPONENT_DTYPES)
    scales = module.pop_tensor("weight_scale", scale_dtypes, (out_features, weight_format.count_groups(in_features)))
    outer_scales = _BlockScales(module, module.pop_tensor(outer_key, FLOAT_DTYPES), ()) if outer_key else None

    def read_matrix(rows: slice, columns: slice) -> Matrix:
        weight = QuantizedWeight(
            weight_format,
            _unpack_columns(packed.map_tensor()[rows], 4, columns),
            scales.map_tensor()[rows, get_group_slice(columns, weight_format.group_size)],
        )
        if outer_scales is None:
            return weight
        factors = outer_scales.read_scales(rows, columns).float()
        return replace(weight, outer_scales=factors if outer_key == "weight_scale_2" else 1 / factors)

    return StoredMatrix(weight_format, read_matrix)


def _get_integer_type(stored: StoredTensor, word_count: int, code_count: int) -> CodeType:
    """Return the type of `code_count` codes that are packed into `word_count` int32 words."""
    for code_type in (CodeType.INT4, CodeType.INT8):
        if math.ceil(code_count * code_type.bits / 32) == word_count:
            return code_type
    raise StartupError(
        f"{stored.name} has shape {list(stored.shape)}, which does not hold {code_count} codes of 4 or 8 bits."
    )


def _decode_compressed_integers(module: ModuleTensors, key: str, configured: WeightFormat | None) -> StoredMatrix:
    """Decode compressed-tensors' signed `int-quantized` codes, or its `pack-quantized` ones, which have a bias."""
    out_features, in_features, is_packed = module.out_features, module.in_features, key == "weight_packed"
    codes = module.tensors[key]
    code_type = _get_integer_type(codes, math.prod(codes.shape[1:]), in_features) if is_packed else CodeType.INT8
    bits = code_type.bits
    module.pop_tensor(key, ["I32", "I8"], (out_features, codes.shape[1] if is_packed else in_features))
    module.tensors.pop("weight_shape", None)
    stored_scales = module.pop_tensor("weight_scale", FLOAT_DTYPES)
    scales = _BlockScales(module, stored_scales, (0, configured.group_size if configured else 0))
    zero_points = None
    if "weight_zero_point" in module.tensors:
        shape = stored_scales.shape
        if module.tensors["weight_zero_point"].dtype == "I32":
            shape = (math.ceil(out_features * bits / 32), math.prod(shape[1:]))
        zero_points = module.pop_tensor("weight_zero_point", ["I32", "I8"], shape)
    offset_type = OffsetType.ZERO_POINT if zero_points else OffsetType.NONE
    weight_format = WeightFormat(code_type, scales.group_size, _SCALE_TYPES[stored_scales.dtype], offset_type)

    def add_bias(signed: Tensor) -> Tensor:
        return signed.view(torch.uint8) + 2 ** (bits - 1)

    def read_matrix(rows: slice, columns: slice) -> Matrix:
        offsets = None
        if zero_points and zero_points.dtype == "I32":
            offsets = _unpack_rows(zero_points.map_tensor()[:, get_group_slice(columns, scales.group_size)], bits, rows)
        elif zero_points:
            offsets = add_bias(scales.read_scales(rows, columns, zero_points))
        stored_rows = codes.map_tensor()[rows]
        values = _unpack_columns(stored_rows, bits, columns) if is_packed else add_bias(stored_rows[:, columns])
        return QuantizedWeight(weight_format, values, scales.read_scales(rows, columns), offsets)

    if "weight_g_idx" not in module.tensors:
        return StoredMatrix(weight_format, read_matrix)
    return _dequantize_reordered(module, "weight_g_idx", read_matrix)


def _decode_gptq_or_awq(
    module: ModuleTensors, scheme: QuantizationScheme, configured: WeightFormat | None
) -> StoredMatrix:
    """GPTQ packs its words along the inputs, and AWQ along the outputs. Both store the transposed matrix."""
    out_features, in_features, is_awq = module.out_features, module.in_features, scheme.method == "awq"
    if scheme.method not in ("awq", "gptq"):
        raise StartupError(f"The checkpoint has {module.module}.qweight, but config.json names neither GPTQ nor AWQ.")
    scales, zero_points = module.pop_tensor("scales", FLOAT_DTYPES), module.pop_tensor("qzeros", ["I32"])
    code_type = _get_integer_type(zero_points, math.prod(zero_points.shape[1:]), out_features)
    bits, group_count, word_count = code_type.bits, zero_points.shape[0], zero_points.shape[1]
    check_tensor(scales, FLOAT_DTYPES, (group_count, out_features))
    packed_shape = (in_features, word_count) if is_awq else (math.ceil(in_features * bits / 32), out_features)
    packed = module.pop_tensor("qweight", ["I32"], packed_shape)
    group_size = _infer_group_size(scales, in_features, group_count, configured.group_size if configured else 0)
    offset_type = configured.offset_type if configured else OffsetType.ZERO_POINT
    weight_format = WeightFormat(code_type, group_size, _SCALE_TYPES[scales.dtype], offset_type)
    # Version 1 subtracts this from each word of zero points, so a zero point of 0 borrows from its neighbor.
    zero_point_bias = (2**32 - 1) // (2**bits - 1) * scheme.is_gptq_v1
    order = _AWQ_NIBBLE_ORDER if is_awq else ()

    def read_matrix(rows: slice, columns: slice) -> Matrix:
        groups = get_group_slice(columns, group_size)
        offsets = _unpack_rows(zero_points.map_tensor()[groups].T + zero_point_bias, bits, rows, order)
        if offset_type == OffsetType.NONE and (offsets != 2 ** (bits - 1)).any():
            raise StartupError(
                f"config.json describes symmetric GPTQ version {2 - scheme.is_gptq_v1}, but {zero_points.name} holds "
                "other zero points. Check sym and checkpoint_format in its quantization_config."
            )
        words = packed.map_tensor()
        codes = (
            _unpack_rows(words[columns].T, bits, rows, order)
            if is_awq
            else _unpack_columns(words.T[rows], bits, columns)
        )
        return QuantizedWeight(
            weight_format,
            codes,
            scales.map_tensor().T[rows, groups],
            None if offset_type == OffsetType.NONE else offsets,
        )

    if "g_idx" in module.tensors:
        group_indices = check_tensor(module.tensors["g_idx"], ["I32"], (in_features,)).map_tensor()
        if (group_indices != torch.arange(in_features) // (group_size or in_features)).any():
            return _dequantize_reordered(module, "g_idx", read_matrix)
        del module.tensors["g_idx"]
    return StoredMatrix(weight_format, read_matrix)


def _dequantize_reordered(module: ModuleTensors, key: str, read_matrix: ReadMatrix) -> StoredMatrix:
    """Read a matrix with activation ordering as floats: its groups are scattered, and the kernels' are consecutive."""
    stored_indices = module.pop_tensor(key, ["I32"], (module.in_features,))

    def read_floats(rows: slice, columns: slice) -> Matrix:
        weight = read_matrix(rows, slice(0, module.in_features))
        assert isinstance(weight, QuantizedWeight)
        groups = stored_indices.map_tensor()[columns]
        if groups.min() < 0 or groups.max() >= weight.scales.shape[1]:
            raise StartupError(f"{stored_indices.name} has an index outside its {weight.scales.shape[1]} groups.")
        offsets = None if weight.offsets is None else weight.offsets[:, groups]
        per_column = weight.format._replace(group_size=1)
        return QuantizedWeight(per_column, weight.codes[:, columns], weight.scales[:, groups], offsets).dequantize()

    return StoredMatrix(None, read_floats)


def decode_matrix(module: ModuleTensors, scheme: QuantizationScheme, configured: WeightFormat | None) -> StoredMatrix:
    """Validate the tensors of the matrix, and remove them from `module.tensors`.

    The tensors determine the layout. `configured`, the format that config.json implies, resolves what they leave open.
    """
    if "qweight" in module.tensors:
        return _decode_gptq_or_awq(module, scheme, configured)
    key = "weight_packed" if "weight_packed" in module.tensors else "weight"
    has_scales = "weight_scale" in module.tensors
    match key, module.tensors[key].dtype:
        case "weight", "F8_E4M3":
            return _decode_fp8(module, scheme)
        case _, "U8" if has_scales:
            return _decode_fp4(module, key)
        case ("weight", "I8") | ("weight_packed", "I32") if has_scales:
            return _decode_compressed_integers(module, key, configured)
    stored = module.pop_tensor(key, FLOAT_DTYPES, (module.out_features, module.in_features))
    return StoredMatrix(None, lambda rows, columns: stored.map_tensor()[rows, columns])
