"""SIMD and raw-memory primitives for Numba kernels.

Kernels access memory through int64 byte addresses, so they use no array objects or reference counts.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from trunkline.kernels.cpu.target import HAS_BF16_DOT, LANES

CACHE_LINE = 64
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
FLOATS = ir.VectorType(ir.FloatType(), LANES)
WORDS = ir.VectorType(I32, LANES)
HALVES = ir.VectorType(ir.HalfType(), LANES)
SHORTS = ir.VectorType(I16, LANES)


class _Vector(types.Type):
    """A register of `LANES` fp32 values."""


vector = _Vector("vector")
register_model(_Vector)(lambda manager, value_type: models.PrimitiveModel(manager, value_type, FLOATS))


def emit_load(builder: Any, address: Any, value_type: Any) -> Any:
    return builder.load(builder.inttoptr(address, value_type.as_pointer()), typ=value_type, align=1)


def emit_store(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


def emit_offset(builder: Any, address: Any, index: Any, stride: Any) -> Any:
    index, stride = (I64(value) if isinstance(value, int) else value for value in (index, stride))
    return builder.add(address, builder.mul(index, stride))


def emit_splat(builder: Any, value: Any, lane_count: int = LANES) -> Any:
    single = builder.insert_element(ir.VectorType(value.type, lane_count)(ir.Undefined), value, I32(0))
    return builder.shuffle_vector(single, single, ir.VectorType(I32, lane_count)(None))


def emit_call(builder: Any, name: str, return_type: Any, *args: Any, **options: Any) -> Any:
    signature = ir.FunctionType(return_type, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args, **options)


class _BFloat(ir.Type):
    """LLVM's `bfloat` type, for which llvmlite has no class."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)


def emit_pair_product(builder: Any, a: Any, b: Any, accumulator: Any) -> Any:
    """Add the dot product of the bf16 pairs in each lane of `a` and `b` to that lane of the fp32 accumulator."""
    a, b = (builder.bitcast(x, ir.VectorType(_BFloat(), 2 * LANES)) for x in (a, b))
    return emit_call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, accumulator, a, b)


def _emit_bf16_bits(builder: Any, value: Any) -> Any:
    """Convert `value` to bf16 bits. Without `HAS_BF16_DOT`, no kernel writes bf16, so the result is never used."""
    if not HAS_BF16_DOT:
        return SHORTS(None)
    narrow = emit_call(builder, "llvm.x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(_BFloat(), LANES), value)
    return builder.bitcast(narrow, SHORTS)


def _cast_argument(context: Any, builder: Any, value: Any, source_type: Any, target_type: Any) -> Any:
    if target_type is vector and source_type is not vector:
        return emit_splat(builder, context.cast(builder, value, source_type, types.float32))
    return context.cast(builder, value, source_type, target_type)


def _make_lowering(emit: Callable[..., Any], parameter_types: tuple[Any, ...]) -> Callable[..., Any]:
    def lower_call(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        triples = zip(args, signature.args, parameter_types, strict=True)
        result = emit(builder, *(_cast_argument(context, builder, *triple) for triple in triples))
        return context.get_dummy_value() if result is None else result

    return lower_call


def define_primitive(return_type: Any, *parameter_types: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that makes `emit(builder, *values)` callable from Numba.

    A scalar passed for a vector parameter is broadcast. Called from Python, the function still emits IR, so other
    primitives can reuse it.
    """

    def register_primitive(emit: Callable[..., Any]) -> Any:
        def infer_type(context: Any) -> Callable[..., Any]:
            return _make_typer(len(parameter_types), return_type)

        type_callable(emit)(infer_type)
        lower_builtin(emit, types.VarArg(types.Any))(_make_lowering(emit, parameter_types))
        return emit

    return register_primitive


def _make_typer(parameter_count: int, return_type: Any) -> Any:
    """Return a typer of fixed arity. Numba inspects a typer's signature, so it cannot take `*args`."""
    return [lambda a: return_type, lambda a, b: return_type, lambda a, b, c: return_type][parameter_count - 1]


def _register_operator(operation: Any, instruction: str) -> None:
    type_callable(operation)(lambda context: lambda a, b: vector if vector in (a, b) else None)
    lower = _make_lowering(lambda builder, a, b: getattr(builder, instruction)(a, b), (vector, vector))
    for pair in ((_Vector, _Vector), (_Vector, types.Number), (types.Number, _Vector)):
        lower_builtin(operation, *pair)(lower)


for _name in ("add", "sub", "mul"):
    _register_operator(getattr(operator, _name), f"f{_name}")
    _register_operator(getattr(operator, f"i{_name}"), f"f{_name}")
_register_operator(operator.truediv, "fdiv")


@intrinsic
def as_pointer(typing_context: Any, address: Any, dtype: Any) -> Any:
    """Cast `address` to an indexable pointer to the NumPy scalar type `dtype`."""
    value_type = types.CPointer(dtype.instance_type)
    return value_type(types.int64, dtype), lambda context, builder, _, args: builder.inttoptr(
        args[0], context.get_value_type(value_type)
    )


@intrinsic(prefer_literal=True)
def read_words(typing_context: Any, address: Any, count: Any) -> Any:
    """Read `count` int64 values as a tuple."""
    value_type = types.UniTuple(types.int64, count.literal_value)
    return value_type(types.int64, count), lambda context, builder, _, args: emit_load(
        builder, args[0], context.get_value_type(value_type)
    )


@intrinsic
def call_native(typing_context: Any, address: Any, arguments: Any) -> Any:
    """Call the `compile_native` function at `address` with a tuple of integer `arguments`."""

    def lower_call(context: Any, builder: Any, _: Any, args: Any) -> Any:
        pairs = zip(cgutils.unpack_tuple(builder, args[1]), arguments, strict=True)
        values = [context.cast(builder, value, source_type, types.int64) for value, source_type in pairs]
        signature = ir.FunctionType(ir.VoidType(), [I64] * len(values))
        builder.call(builder.inttoptr(args[0], signature.as_pointer()), values)
        return context.get_dummy_value()

    return types.void(types.int64, arguments), lower_call


@define_primitive(types.float32, types.int32)
def float_from_bits(builder: Any, bits: Any) -> Any:
    return builder.bitcast(bits, ir.FloatType())


@define_primitive(vector, vector)
def splat(builder: Any, value: Any) -> Any:
    return value


@define_primitive(vector, types.int64)
def load_f32(builder: Any, address: Any) -> Any:
    return emit_load(builder, address, FLOATS)


@define_primitive(types.void, types.int64, vector)
def store_f32(builder: Any, address: Any, value: Any) -> None:
    emit_store(builder, address, value)


def _emit_first_lanes(builder: Any, count: Any) -> Any:
    return builder.icmp_signed("<", WORDS(list(range(LANES))), emit_splat(builder, count))


@define_primitive(vector, vector, types.int32, vector)
def keep_first_lanes(builder: Any, value: Any, count: Any, fill_value: Any) -> Any:
    return builder.select(_emit_first_lanes(builder, count), value, fill_value)


@define_primitive(vector, vector, types.int32, vector)
def keep_masked_lanes(builder: Any, value: Any, bits: Any, fill_value: Any) -> Any:
    """Keep lane `i` of `value` if bit `i` of `bits` is set, and use `fill_value` otherwise."""
    lane_bits = builder.and_(emit_splat(builder, bits), WORDS([1 << lane for lane in range(LANES)]))
    return builder.select(builder.icmp_unsigned("!=", lane_bits, WORDS(None)), value, fill_value)


@define_primitive(vector, types.int64)
def load_f16(builder: Any, address: Any) -> Any:
    return builder.fpext(emit_load(builder, address, HALVES), FLOATS)


@define_primitive(types.void, types.int64, vector)
def store_f16(builder: Any, address: Any, value: Any) -> None:
    emit_store(builder, address, builder.fptrunc(value, HALVES))


@define_primitive(types.void, types.int64, vector)
def store_bf16(builder: Any, address: Any, value: Any) -> None:
    emit_store(builder, address, _emit_bf16_bits(builder, value))


@define_primitive(vector, vector)
def round_to_bf16(builder: Any, value: Any) -> Any:
    return builder.bitcast(builder.shl(builder.zext(_emit_bf16_bits(builder, value), WORDS), WORDS(16)), FLOATS)


@define_primitive(types.void, types.int64)
def prefetch(builder: Any, address: Any) -> None:
    """Prefetch the cache line at `address`, which need not be valid."""
    target = builder.inttoptr(address, cgutils.voidptr_t)
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), target, I32(0), I32(3), I32(1))


@define_primitive(types.float32, types.int64)
def read_f16(builder: Any, address: Any) -> Any:
    return builder.fpext(emit_load(builder, address, ir.HalfType()), ir.FloatType())


@define_primitive(types.void, types.int64, types.float32)
def write_f16(builder: Any, address: Any, value: Any) -> None:
    emit_store(builder, address, builder.fptrunc(value, ir.HalfType()))


@define_primitive(types.void, types.int64, types.int64, types.int64)
def copy_bytes(builder: Any, target: Any, source: Any, count: Any) -> None:
    target, source = (builder.inttoptr(address, cgutils.voidptr_t) for address in (target, source))
    cgutils.raw_memcpy(builder, target, source, count, 1)


@define_primitive(vector, vector, vector, vector)
def fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return emit_call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, a, b, c)


@define_primitive(vector, vector, vector)
def maximum(builder: Any, a: Any, b: Any) -> Any:
    """Return the lane-wise maximum, or `b` in lanes where either operand is NaN."""
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@define_primitive(vector, vector, vector, vector)
def select_at_least(builder: Any, x: Any, threshold: Any, value: Any) -> Any:
    """Return `value` in the lanes where `x >= threshold`, and zero in the others."""
    return builder.select(builder.fcmp_ordered(">=", x, threshold), value, FLOATS(None))


@define_primitive(types.float32, vector)
def reduce_sum(builder: Any, value: Any) -> Any:
    name = f"llvm.vector.reduce.fadd.v{LANES}f32"
    return emit_call(builder, name, ir.FloatType(), ir.FloatType()(-0.0), value, fastmath=("reassoc",))


@define_primitive(types.float32, vector)
def reduce_max(builder: Any, value: Any) -> Any:
    """Return the largest lane of `value`. A NaN may not propagate."""
    width = LANES // 2
    while width:
        other = builder.shuffle_vector(value, value, WORDS([lane ^ width for lane in range(LANES)]))
        value, width = maximum(builder, value, other), width // 2
    return builder.extract_element(value, I32(0))


@define_primitive(vector, vector)
def apply_lane_hadamard(builder: Any, value: Any) -> Any:
    """Apply the unnormalized Hadamard transform across the lanes of `value`."""
    for level in range(LANES.bit_length() - 1):
        partners = builder.shuffle_vector(value, value, WORDS([lane ^ 1 << level for lane in range(LANES)]))
        value = fma(builder, value, FLOATS([-1.0 if lane >> level & 1 else 1.0 for lane in range(LANES)]), partners)
    return value


def _emit_codes(builder: Any, value: Any, lowest: float, highest: float) -> Any:
    """Round `value` to the nearest integers in `[lowest, highest]`. NaN becomes `lowest`."""
    value = maximum(builder, value, FLOATS(lowest))
    value = builder.select(builder.fcmp_ordered(">", value, FLOATS(highest)), FLOATS(highest), value)
    return builder.fptosi(emit_call(builder, f"llvm.rint.v{LANES}f32", FLOATS, value), WORDS)


@define_primitive(types.void, types.int64, vector)
def store_int8(builder: Any, address: Any, value: Any) -> None:
    emit_store(builder, address, builder.trunc(_emit_codes(builder, value, -127.0, 127.0), ir.VectorType(I8, LANES)))


@define_primitive(types.void, types.int64, vector)
def store_nibbles(builder: Any, address: Any, value: Any) -> None:
    pairs_type = ir.VectorType(I64, LANES // 2)
    pairs = builder.bitcast(_emit_codes(builder, value, 0.0, 15.0), pairs_type)
    packed = builder.or_(pairs, builder.lshr(pairs, pairs_type(28)))
    emit_store(builder, address, builder.trunc(packed, ir.VectorType(I8, LANES // 2)))


# Polynomial approximations of 2**f on [-0.5, 0.5], highest power first. Their errors are below 2e-7 and 2e-4.
_EXP2_COEFFICIENTS = (1.54035304e-4, 1.33335581e-3, 9.61812911e-3, 5.55041087e-2, 0.240226507, 0.693147181, 1.0)
_APPROXIMATE_EXP2_COEFFICIENTS = (0.055009, 0.242211, 0.693283, 1.0)
# Adding this constant rounds a float to an integer, and leaves that integer plus the exponent bias in the low bits.
_ROUNDING_CONSTANT = 1.5 * 2**23 + 127


def _emit_exp2(builder: Any, x: Any, coefficients: tuple[float, ...]) -> Any:
    shifted = builder.fadd(x, FLOATS(_ROUNDING_CONSTANT))
    fraction = builder.fsub(x, builder.fsub(shifted, FLOATS(_ROUNDING_CONSTANT)))
    polynomial = FLOATS(coefficients[0])
    for coefficient in coefficients[1:]:
        polynomial = fma(builder, polynomial, fraction, FLOATS(coefficient))
    power = builder.bitcast(builder.shl(builder.bitcast(shifted, WORDS), WORDS(23)), FLOATS)
    negligible = builder.fcmp_ordered("<", x, FLOATS(-64.0))
    return builder.select(negligible, FLOATS(None), builder.fmul(polynomial, power))


@define_primitive(vector, vector)
def exp2(builder: Any, x: Any) -> Any:
    """Return `2**x` for `x < 128`. NaN propagates, and results below 2**-64 become zero to avoid slow subnormals."""
    return _emit_exp2(builder, x, _EXP2_COEFFICIENTS)


@define_primitive(vector, vector)
def approximate_exp2(builder: Any, x: Any) -> Any:
    """Return `2**x` with lower precision, for a result that is then rounded to bf16."""
    return _emit_exp2(builder, x, _APPROXIMATE_EXP2_COEFFICIENTS)
