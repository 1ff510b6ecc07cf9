"""The exponential of vectors."""

import math
from typing import Any

from llvmlite import ir

from caps_plugins.ops.cpu.jit import intrinsic
from caps_plugins.ops.cpu.simd import emit_call

_INT32 = ir.IntType(32)
# Interpolates `e**r` at the Chebyshev nodes of `|r| <= ln(2) / 2`, with a relative error of 1e-7.
_EXP_COEFFICIENTS = (1.00000008, 1.00000001, 0.499988694, 0.166665053, 0.0419175072, 0.00836914849)


@intrinsic
def exp(_: Any, vector: Any) -> Any:
    """Return `e ** vector`. In float32, every lane must be in [-87, 87]."""
    return vector(vector), lambda _, builder, __, args: _emit_exp(builder, args[0])


def _make_constant(like: Any, value: float) -> Any:
    return like.type([float(value)] * like.type.count)


def _emit_exp(builder: Any, x: Any) -> Any:
    """Emit `2**n * e**r`, with integer `n`, `|r| <= ln(2) / 2` and a polynomial for `e**r`."""
    if isinstance(x.type.element, ir.DoubleType):
        return emit_call(builder, "exp", x)
    # Adding this leaves the biased exponent of 2**n in the low mantissa bits.
    rounding_bias = _make_constant(x, 1.5 * 2**23 + 127)
    shifted = emit_call(builder, "fmuladd", x, _make_constant(x, 1 / math.log(2)), rounding_bias)
    integer_part = builder.fsub(shifted, rounding_bias)
    remainder = emit_call(builder, "fmuladd", integer_part, _make_constant(x, -math.log(2)), x)
    series = _make_constant(x, _EXP_COEFFICIENTS[-1])
    for coefficient in reversed(_EXP_COEFFICIENTS[:-1]):
        series = emit_call(builder, "fmuladd", series, remainder, _make_constant(x, coefficient))
    integer_type = ir.VectorType(_INT32, x.type.count)
    exponent = builder.shl(
        builder.bitcast(shifted, integer_type), integer_type([23] * x.type.count)
    )
    return builder.fmul(series, builder.bitcast(exponent, x.type), flags=["contract"])
