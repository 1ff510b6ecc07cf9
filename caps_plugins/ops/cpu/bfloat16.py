"""Packs two bfloat16 values into one int32, the operand format of AVX-512's dot product."""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils, types
from torch import Tensor

from caps_plugins.ops.cpu.jit import intrinsic
from caps_plugins.ops.cpu.simd import LANES, Vector

_INT32_VECTOR = ir.VectorType(ir.IntType(32), LANES)


class _Bfloat16(ir.Type):
    """LLVM's `bfloat` type, for which llvmlite has no class."""

    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT16_VECTOR = ir.VectorType(_Bfloat16(), 2 * LANES)


def pack_pairs(tensor: Tensor, dim: int) -> np.ndarray:
    """Pack adjacent elements along `dim` into int32, padding an odd size with a zero."""
    values = tensor.bfloat16()
    if values.shape[dim] % 2:
        values = torch.cat([values, torch.zeros_like(values.narrow(dim, 0, 1))], dim)
    first, second = values.unflatten(dim, (-1, 2)).unbind(dim + 1)
    return torch.stack([first, second], dim=-1).view(torch.int32).squeeze(-1).numpy()


@intrinsic
def pack_vector_pair(_: Any, first: Any, second: Any) -> Any:
    """Round two float32 vectors to bfloat16 and pack them lane by lane into int32."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rounding_bias, shift, high_mask = (
            ir.Constant(_INT32_VECTOR, [n] * LANES) for n in (2**15, 16, -(2**16))
        )
        low, high = (
            builder.add(builder.bitcast(vector, _INT32_VECTOR), rounding_bias) for vector in args
        )
        return builder.or_(builder.lshr(low, shift), builder.and_(high, high_mask))

    return Vector(types.int32)(first, second), emit


def emit_pair_products(builder: Any, left: Any, right: Any, accumulator: Any) -> Any:
    """Emit `accumulator + left[0] * right[0] + left[1] * right[1]` for the pair in each lane."""
    function_type = ir.FunctionType(
        accumulator.type, [accumulator.type, _BFLOAT16_VECTOR, _BFLOAT16_VECTOR]
    )
    function = cgutils.get_or_insert_function(
        builder.module, function_type, "llvm.x86.avx512bf16.dpbf16ps.512"
    )
    return builder.call(
        function, [accumulator, *(builder.bitcast(v, _BFLOAT16_VECTOR) for v in (left, right))]
    )
