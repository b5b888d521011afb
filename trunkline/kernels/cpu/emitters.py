"""Compiles native functions whose bodies are emitted as LLVM IR, with one variant for each compile-time parameter."""

from collections.abc import Callable
from functools import cache
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from trunkline.kernels.cpu.target import compile_native

_BODIES: dict[str, Callable[..., None]] = {}


@intrinsic(prefer_literal=True)
def _emit_body(typing_context: Any, name: Any, arguments: Any) -> Any:
    def lower_call(context: Any, builder: Any, _: Any, values: Any) -> Any:
        _BODIES[name.literal_value](builder, *cgutils.unpack_tuple(builder, values[1]))
        return context.get_dummy_value()

    return types.void(name, arguments), lower_call


@cache
def compile_emitter(emit: Callable[..., None], parameters: tuple[Any, ...], argument_count: int) -> int:
    """Return the address of the function that `emit(builder, parameters, *int64_arguments)` defines."""
    # Numba's cache key includes a function's closure, which therefore holds only this name.
    name = "_".join(map(str, (emit.__name__, *parameters)))
    _BODIES[name] = lambda builder, *arguments: emit(builder, parameters, *arguments)

    # Numba compiles no variadic C function.
    def call_with_4(a: int, b: int, c: int, d: int) -> None:
        _emit_body(name, (a, b, c, d))

    def call_with_11(a: int, b: int, c: int, d: int, e: int, f: int, g: int, h: int, i: int, j: int, k: int) -> None:
        _emit_body(name, (a, b, c, d, e, f, g, h, i, j, k))

    return compile_native({4: call_with_4, 11: call_with_11}[argument_count], name).address
