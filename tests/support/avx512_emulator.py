"""Checks the AVX-512 code paths of CPU routing on any processor. It needs its own process.

LLVM splits the 16-lane vectors into the host's registers, and shifts replace the bfloat16 product.
"""

import torch
from llvmlite import ir

from caps_plugins.ops.cpu import simd

simd.LANES, simd.REGISTER_COUNT, simd.HAS_BFLOAT16_DOT_PRODUCT = 16, 32, True

from caps_plugins.ops import route_points  # noqa: E402
from caps_plugins.ops.cpu import matmul  # noqa: E402
from caps_plugins.ops.verification import compare_with_reference  # noqa: E402


def emit_pair_products(builder, left, right, accumulator):
    for operation, operand in ((builder.shl, 16), (builder.and_, -(2**16))):
        constant = ir.Constant(left.type, [operand] * simd.LANES)
        halves = (builder.bitcast(operation(v, constant), accumulator.type) for v in (left, right))
        accumulator = builder.fadd(accumulator, builder.fmul(*halves))
    return accumulator


matmul.emit_pair_products = emit_pair_products
torch.manual_seed(0)
for sizes, caps, dim, channels in (([40, 0, 9], 5, 4, 8), ([301, 77], 40, 15, 49)):
    weight = torch.randn(caps, dim, channels) / (dim * channels) ** 0.5
    tensors = torch.randn(sum(sizes), channels), weight, 0.1 * torch.randn(caps, dim)
    inputs = *(tensor.bfloat16() for tensor in tensors), torch.tensor([0, *sizes]).cumsum(0)
    print(compare_with_reference(route_points, *inputs, backend="numba"))
