"""The pieces of LLVM vector code that the intrinsics of `simd` and `lanes` are written from."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

INT32 = ir.IntType(32)


def vector_pointer(context: Any, builder: Any, kind: Any, array: Any, at: Any, width: int) -> Any:
    """The address of `width` values of an array of Numba type `kind`, from a flat offset on."""
    address = builder.gep(context.make_array(kind)(context, builder, array).data, [at])
    vector = ir.VectorType(context.get_data_type(kind.dtype), width)
    return builder.bitcast(address, vector.as_pointer())


def shuffle(builder: Any, first: Any, second: Any, order: Sequence[int]) -> Any:
    """The values at the indices `order` of two vectors laid end to end."""
    mask = ir.Constant(ir.VectorType(INT32, len(order)), list(order))
    return builder.shuffle_vector(first, second, mask)


def call_llvm(builder: Any, name: str, result: Any, arguments: Sequence[Any]) -> Any:
    """Call the built-in function `llvm.<name>`, which returns the type `result`."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}")
    return builder.call(function, arguments)
