"""Sixteen float32 values as one, for use inside kernels.

Numba vectorises long loops only. With these, a loop body of any shape works on sixteen problems at
once. They are portable LLVM vector code, on flat offsets into C-contiguous float32 arrays, and
check no bounds.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from atlasweave.runtime.vector_code import INT32, call_llvm, shuffle, vector_pointer

Lanes = Any
"""What `load` gives. It has `+`, `-`, `*`, `min` and `max`."""

LANES = 16
RUN = 8

_VECTOR = ir.VectorType(ir.FloatType(), LANES)


class _LanesType(types.Type):
    def __init__(self) -> None:
        super().__init__("Lanes")


_LANES = _LanesType()
register_model(_LanesType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))
_operation: Callable[..., Callable[..., Any]] = intrinsic


@_operation
def load(_: Any, array: Any, at: Any) -> Any:
    """From float32 or bytes."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = vector_pointer(context, builder, array, arguments[0], arguments[1], LANES)
        values = builder.load(pointer, align=1)
        return builder.uitofp(values, _VECTOR) if array.dtype == types.uint8 else values

    return _LANES(array, types.intp), emit


@_operation
def store(_: Any, array: Any, at: Any, values: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = vector_pointer(context, builder, array, arguments[0], arguments[1], LANES)
        builder.store(arguments[2], pointer, align=4)

    return types.void(array, types.intp, _LANES), emit


@_operation
def repeated(_: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        single = builder.insert_element(ir.Constant(_VECTOR, None), arguments[0], INT32(0))
        return shuffle(builder, single, single, [0] * LANES)

    return _LANES(types.float32), emit


def _call(builder: Any, name: str, arguments: Any) -> Any:
    return call_llvm(builder, f"{name}.v{LANES}f32", _VECTOR, arguments)


@_operation
def root(_: Any, values: Any) -> Any:
    return _LANES(_LANES), lambda _, builder, __, arguments: _call(builder, "sqrt", arguments)


@_operation
def total(_: Any, values: Any) -> Any:
    return types.float32(_LANES), _folding(lambda builder, a, b: builder.fadd(a, b))


@_operation
def largest(_: Any, values: Any) -> Any:
    return types.float32(_LANES), _folding(_larger)


def _larger(builder: Any, first: Any, second: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", first, second), first, second)


def _folding(combine: Callable[..., Any]) -> Callable[..., Any]:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (values,) = arguments
        while half := values.type.count // 2:
            parts = (shuffle(builder, values, values, range(at, at + half)) for at in (0, half))
            values = combine(builder, *parts)
        return builder.extract_element(values, INT32(0))

    return emit


@_operation
def multiply_add(_: Any, first: Any, second: Any, added: Any) -> Any:
    signature = _LANES(_LANES, _LANES, _LANES)
    return signature, lambda _, builder, __, arguments: _call(builder, "fmuladd", arguments)


@_operation
def where_less(_: Any, first: Any, second: Any, chosen: Any, otherwise: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", *arguments[:2]), *arguments[2:])

    return _LANES(_LANES, _LANES, _LANES, _LANES), emit


def _transposed(builder: Any, block: list[Any]) -> list[Any]:
    """The transpose of RUN vectors of RUN values."""
    for bit in (1, 2, 4):  # swap this bit of each value's row and column
        block = [
            shuffle(
                builder,
                block[row & ~bit],
                block[row | bit],
                [(n & ~bit | row & bit) + RUN * bool(n & bit) for n in range(RUN)],
            )
            for row in range(RUN)
        ]
    return block


def _mover(*, into_lanes: bool) -> Callable[..., None]:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        array, starts, at, lanes, lanes_at = arguments
        table = context.make_array(signature.args[1])(context, builder, starts).data

        def run(kind: Any, values: Any, first: Any, second: Any) -> Any:
            return vector_pointer(context, builder, kind, values, builder.add(first, second), RUN)

        for half in range(0, LANES, RUN):
            offsets = (builder.load(builder.gep(table, [at.type(half + n)])) for n in range(RUN))
            runs = [run(signature.args[0], array, at, offset) for offset in offsets]
            rows = [
                run(signature.args[3], lanes, lanes_at, at.type(n * LANES + half))
                for n in range(RUN)
            ]
            sources, targets = (runs, rows) if into_lanes else (rows, runs)
            block = _transposed(builder, [builder.load(pointer, align=4) for pointer in sources])
            for values, pointer in zip(block, targets, strict=True):
                builder.store(values, pointer, align=4)

    def move(_: Any, array: Any, starts: Any, at: Any, lanes: Any, lanes_at: Any) -> Any:
        return types.void(array, starts, types.intp, lanes, types.intp), emit

    return _operation(move)


# Each takes (array, starts, at, lanes, lanes_at), and copies RUN values for each lane:
# `array[starts[lane] + at + n]` to or from `lanes[lanes_at + n * LANES + lane]`.
gather = _mover(into_lanes=True)
scatter = _mover(into_lanes=False)


def _define(function: Callable[..., Any], emit: Callable[..., Any]) -> None:
    def typer(first: Any, second: Any) -> Any:
        return _LANES if first == second == _LANES else None

    type_callable(function)(lambda _: typer)
    lower_builtin(function, _LANES, _LANES)(lambda _, builder, __, pair: emit(builder, *pair))


_define(operator.add, lambda builder, first, second: builder.fadd(first, second))
_define(operator.sub, lambda builder, first, second: builder.fsub(first, second))
_define(operator.mul, lambda builder, first, second: builder.fmul(first, second))
_define(min, lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))
_define(max, _larger)
