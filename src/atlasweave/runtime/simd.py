"""Distances between runs of bytes, for use inside kernels.

Numba widens bytes to 64 bits before it subtracts them, which defeats the CPU's byte
instructions. These are written as portable LLVM vector code instead. They check no bounds.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from atlasweave.runtime.vector_code import INT32, call_llvm, shuffle, vector_pointer


def _joined(builder: Any, parts: list[Any]) -> Any:
    while len(parts) > 1:
        order = range(2 * parts[0].type.count)
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [shuffle(builder, first, second, order) for first, second in pairs]
    return parts[0]


def _byte_distance(width: int, *, squared: bool) -> Callable[..., int]:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def widened(position: int) -> Any:
            kind, array, at = signature.args[position], arguments[position], arguments[position + 1]
            is_tuple = isinstance(signature.args[position + 1], types.UniTuple)
            offsets = cgutils.unpack_tuple(builder, at) if is_tuple else [at]
            pointers = [vector_pointer(context, builder, kind, array, at, width) for at in offsets]
            runs = [builder.load(pointer, align=1) for pointer in pointers]
            return builder.zext(_joined(builder, runs), ir.VectorType(INT32, width * len(runs)))

        difference = builder.sub(widened(0), widened(2))
        wide = difference.type
        if squared:
            terms = builder.mul(difference, difference)
        else:
            negative = builder.icmp_signed("<", difference, ir.Constant(wide, None))
            terms = builder.select(negative, builder.neg(difference), difference)
        return call_llvm(builder, f"vector.reduce.add.v{wide.count}i32", INT32, [terms])

    def distance(_: Any, first: Any, first_at: Any, second: Any, second_at: Any) -> Any:
        is_tuple = isinstance(first_at, types.BaseTuple)
        at = types.UniTuple(types.intp, len(first_at)) if is_tuple else types.intp
        return types.int32(first, at, second, at), emit

    return intrinsic(distance)


# Each takes (first, byte offset, second, byte offset), of C-contiguous uint8 arrays. With tuples of
# 2 or 4 offsets, it sums over that many runs.
absolute_distance_16 = _byte_distance(16, squared=False)
absolute_distance_32 = _byte_distance(32, squared=False)
squared_distance_32 = _byte_distance(32, squared=True)
