"""The softmax over parents and its gradient, for tiles that hold all parents or only some.

With more than one tile of parents, a first launch stores three statistics per child and tile,
`[tile_count, 3, child_count]`: the largest logit, the sum of exponentials, and that sum weighted
by each vote's product with the gradient of the sums. The second launch combines them.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

# What a pass weights the votes by.
UNIFORM = constexpr(0)  # 1 / M
COUPLING = constexpr(1)
LOGIT_GRAD = constexpr(2)


@triton.jit
def _reduce_parents(logits: tensor, products: tensor, AXIS: constexpr) -> tl.tuple:
    max_logit = tl.max(logits, AXIS)
    exponentials = tl.exp(logits - tl.expand_dims(max_logit, AXIS))
    return max_logit, tl.sum(exponentials, AXIS), tl.sum(exponentials * products, AXIS)


@triton.jit
def store_statistics(
    logits: tensor,
    products: tensor,
    statistics_ptrs: tensor,
    child_mask: tensor,
    child_count: tensor,
    AXIS: constexpr,
) -> None:
    """Store the statistics of tile `program_id(1)`, whose parents run along `AXIS`."""
    max_logit, denominator, numerator = _reduce_parents(logits, products, AXIS)
    statistics_ptrs += tl.program_id(1).to(tl.int64) * 3 * child_count
    tl.store(statistics_ptrs, max_logit, mask=child_mask)
    tl.store(statistics_ptrs + child_count, denominator, mask=child_mask)
    tl.store(statistics_ptrs + child_count + child_count, numerator, mask=child_mask)


@triton.jit
def compute_softmax(
    logits: tensor,
    products: tensor,
    statistics_ptrs: tensor,
    child_mask: tensor,
    child_count: tensor,
    AXIS: constexpr,
    TILE_COUNT: constexpr,
) -> tl.tuple:
    """Return the couplings and the gradient of the logits. Both are 0 outside `child_mask`."""
    if TILE_COUNT == 1:
        max_logit, denominator, numerator = _reduce_parents(logits, products, AXIS)
    else:
        max_logit = tl.full(child_mask.shape, -3e38, tl.float32)
        denominator = tl.zeros(child_mask.shape, tl.float32)
        numerator = tl.zeros(child_mask.shape, tl.float32)
        for _ in range(TILE_COUNT):
            tile_max = tl.load(statistics_ptrs, mask=child_mask, other=3e38)
            statistics_ptrs += child_count
            new_max = tl.maximum(max_logit, tile_max)
            decay, weight = tl.exp(max_logit - new_max), tl.exp(tile_max - new_max)
            denominator = denominator * decay + weight * tl.load(statistics_ptrs, child_mask, 1)
            statistics_ptrs += child_count
            numerator = numerator * decay + weight * tl.load(statistics_ptrs, child_mask, 0)
            statistics_ptrs += child_count
            max_logit = new_max
    reciprocal = tl.where(child_mask, 1 / denominator, 0)
    coupling = tl.exp(logits - tl.expand_dims(max_logit, AXIS)) * tl.expand_dims(reciprocal, AXIS)
    return coupling, coupling * (products - tl.expand_dims(numerator * reciprocal, AXIS))
