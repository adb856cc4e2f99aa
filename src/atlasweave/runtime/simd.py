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

_INT32 = ir.IntType(32)


def _byte_distance(width: int, *, squared: bool) -> Callable[..., int]:
    wide = ir.VectorType(_INT32, width)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def load(position: int) -> Any:
            array = context.make_array(signature.args[position])
            data = array(context, builder, arguments[position]).data
            address = builder.gep(data, [arguments[position + 1]])
            pointer = builder.bitcast(address, ir.VectorType(ir.IntType(8), width).as_pointer())
            return builder.zext(builder.load(pointer, align=1), wide)

        difference = builder.sub(load(0), load(2))
        if squared:
            terms = builder.mul(difference, difference)
        else:
            negative = builder.icmp_signed("<", difference, ir.Constant(wide, None))
            terms = builder.select(negative, builder.neg(difference), difference)
        add = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(_INT32, [wide]), f"llvm.vector.reduce.add.v{width}i32"
        )
        return builder.call(add, [terms])

    def distance(_: Any, first: Any, first_at: Any, second: Any, second_at: Any) -> Any:
        return types.int32(first, types.intp, second, types.intp), emit

    return intrinsic(distance)


# Each takes (first, byte offset, second, byte offset), of C-contiguous uint8 arrays.
absolute_distance_32 = _byte_distance(32, squared=False)
absolute_distance_16 = _byte_distance(16, squared=False)
squared_distance_16 = _byte_distance(16, squared=True)
squared_distance_32 = _byte_distance(32, squared=True)
