"""Single-threaded routing passes over the votes of one cloud, in the caller's `[N, M * D]` layout.

    logit[i, j] = votes[i, j] . query[j] - penalty * |votes[i, j]|² + offset[j]
    coupling[i] = softmax(logit[i])

A pass takes one block of `LANES` children at a time. Each child has one lane of a parent's logits,
so the softmax needs no reduction across lanes, and any number of parents fills the vectors.

- A region, `(row_start, row_stop, column_start)`, locates a cloud's children in `votes`.
- A state is `[M * D + M]`: the query, then the offset. `loop.py` derives it.
- A block's weights are `[2, M, LANES]`: the couplings, then the logits' gradients.
"""

import numpy as np

from caps_plugins.ops.cpu.exponential import exp
from caps_plugins.ops.cpu.jit import inlined, kernel
from caps_plugins.ops.cpu.masked_memory import keep_first_lanes, load_masked, store_masked
from caps_plugins.ops.cpu.memory import borrow
from caps_plugins.ops.cpu.simd import (
    LANES,
    full,
    get_first_lane,
    lane_sum,
    load,
    maximum,
    prefetch,
    store,
    where_less,
)
from caps_plugins.ops.cpu.tiles import (
    load_column,
    load_tile,
    repeat_rows,
    store_tile,
    sum_over_columns,
    sum_over_rows,
    to_column,
)

UNIFORM, COUPLING, LOGIT_GRAD = range(3)

_MIN_LOGIT = -60.0  # Smaller couplings become 0, since their products would be slow denormals.

type Region = tuple[int, int, int]


@inlined
def _load_votes(votes: np.ndarray, block: Region, column: int, count: int) -> np.ndarray:
    return load_tile(votes, (block[0], block[2] + column), (block[1] - block[0], count))


@inlined
def _prefetch_half_block(votes: np.ndarray, block: Region, column: int, half: int) -> None:
    """Prefetch `column` of the first (0) or second (1) half of the next block's rows."""
    for row in range(LANES // 2):
        prefetch(votes, (block[0] + LANES + half * (LANES // 2) + row, block[2] + column))


@inlined
def _compute_agreement_terms(
    votes: np.ndarray,
    block: Region,
    column: int,
    count: int,
    query: np.ndarray,
    penalty: float | None,
) -> np.ndarray:
    tile, vector = _load_votes(votes, block, column, count), load_masked(query, (column,), count)
    if penalty is None:
        return tile * vector
    _prefetch_half_block(votes, block, column, 0)
    return tile * (vector - penalty * tile)


@inlined
def _compute_agreements(
    votes: np.ndarray, block: Region, start: int, dim: int, query: np.ndarray, penalty: float | None
) -> np.ndarray:
    """Return each child's `vote . (query - penalty * vote)` over `dim` columns from `start`."""
    totals, tail = repeat_rows(full(votes, 0)), dim % LANES
    column, stop = start, start + dim - tail
    while column < stop:
        totals += _compute_agreement_terms(votes, block, column, LANES, query, penalty)
        column += LANES
    if tail:
        totals += _compute_agreement_terms(votes, block, stop, tail, query, penalty)
    return sum_over_columns(totals)


@inlined
def _compute_coupling(
    votes: np.ndarray, block: Region, dim: int, state: np.ndarray, penalty: float, out: np.ndarray
) -> None:
    caps = out.shape[1]
    max_logit, min_logit, zero = full(out, -np.inf), full(out, _MIN_LOGIT), full(out, 0)
    for parent in range(caps):
        logit = _compute_agreements(votes, block, parent * dim, dim, state, penalty)
        logit += full(out, state[np.uintp(caps * dim + parent)])
        store(out, (0, parent, 0), logit)
        max_logit = maximum(max_logit, logit)
    total = zero
    for parent in range(caps):
        logit = load(out, (0, parent, 0)) - max_logit
        numerator = where_less(logit, min_logit, zero, exp(maximum(logit, min_logit)))
        store(out, (0, parent, 0), numerator)
        total += numerator
    inverse_total = keep_first_lanes(1 / total, min(LANES, block[1] - block[0]))
    for parent in range(caps):
        store(out, (0, parent, 0), inverse_total * load(out, (0, parent, 0)))


@inlined
def _compute_logit_grads(
    votes: np.ndarray, block: Region, dim: int, sum_grad: np.ndarray, weights: np.ndarray
) -> None:
    """Write `coupling * (grad - sum(coupling * grad))`, where `grad = vote . sum_grad`."""
    mean = full(weights, 0)
    for parent in range(weights.shape[1]):
        grad = _compute_agreements(votes, block, parent * dim, dim, sum_grad, None)
        store(weights, (1, parent, 0), grad)
        mean += load(weights, (0, parent, 0)) * grad
    for parent in range(weights.shape[1]):
        centered = load(weights, (1, parent, 0)) - mean
        store(weights, (1, parent, 0), load(weights, (0, parent, 0)) * centered)


@inlined
def _add_weighted_tile(
    votes: np.ndarray, block: Region, column: int, count: int, factors: np.ndarray, out: np.ndarray
) -> None:
    total = sum_over_rows(factors * _load_votes(votes, block, column, count))
    store_masked(out, (column,), count, load_masked(out, (column,), count) + total)
    _prefetch_half_block(votes, block, column, 1)


@kernel
def accumulate_weighted_sums(
    votes: np.ndarray,
    region: Region,
    dim: int,
    weighting: int,
    state: np.ndarray,
    penalty: float,
    sum_grad: np.ndarray,
    weights: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add `sum_i weight[i, j] * votes[i, j]` to the first `M * D` elements of `out`.

    `weighting` selects the weight: `1 / M`, the coupling or the logit's gradient. With the last,
    `out` is the gradient of `state`. `weights` receives the weights of every block, or is scratch
    memory for one block. If `out` is empty, only `weights` is written.
    """
    votes, state, sum_grad = borrow(votes), borrow(state), borrow(sum_grad)
    weights, out = borrow(weights), borrow(out)
    caps, tail, weight_index = weights.shape[2], dim % LANES, int(weighting == LOGIT_GRAD)
    for block_index, row_start in enumerate(range(region[0], region[1], LANES)):
        block = row_start, region[1], region[2]
        block_weights = weights[min(block_index, len(weights) - 1)]
        if weighting == UNIFORM:
            uniform = keep_first_lanes(full(votes, 1 / caps), min(LANES, block[1] - row_start))
            for parent in range(caps):
                store(block_weights, (0, parent, 0), uniform)
        else:
            _compute_coupling(votes, block, dim, state, penalty, block_weights)
        if weighting == LOGIT_GRAD:
            _compute_logit_grads(votes, block, dim, sum_grad, block_weights)
        for parent in range(caps if len(out) else 0):
            index = weight_index, parent, 0
            factors = load_column(block_weights, index)
            column, stop = parent * dim, (parent + 1) * dim - tail
            while column < stop:
                _add_weighted_tile(votes, block, column, LANES, factors, out)
                column += LANES
            if tail:
                _add_weighted_tile(votes, block, stop, tail, factors, out)
            if weighting == LOGIT_GRAD and penalty:
                offset_grad = get_first_lane(lane_sum(load(block_weights, index)))
                out[np.uintp(caps * dim + parent)] += offset_grad


@inlined
def _write_tile_grads(
    votes: np.ndarray,
    block: Region,
    column: int,
    count: int,
    states: np.ndarray,
    sum_grads: np.ndarray,
    weights: np.ndarray,
    block_index: int,
    parent: int,
    vote_factors: np.ndarray,
    out: np.ndarray,
) -> None:
    grad = to_column(vote_factors) * _load_votes(votes, block, column, count)
    grad += load_masked(sum_grads, (0, column), count) * (1 / weights.shape[3])
    for iteration in range(1, len(states)):
        coupling = load_column(weights, (iteration - 1, block_index, 0, parent, 0))
        grad += coupling * load_masked(sum_grads, (iteration, column), count)
        logit_grad = load_column(weights, (iteration - 1, block_index, 1, parent, 0))
        grad += logit_grad * load_masked(states, (iteration, column), count)
    store_tile(out, (block[0], block[2] + column), (block[1] - block[0], count), grad)
    _prefetch_half_block(out, block, column, 0)
    _prefetch_half_block(out, block, column, 1)


@kernel
def write_vote_grads(
    votes: np.ndarray,
    region: Region,
    dim: int,
    euclidean: bool,
    states: np.ndarray,
    sum_grads: np.ndarray,
    weights: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write the votes' gradient to `region` of `out`, which may be `votes`.

        grad = sum_t coupling[t] * sum_grad[t] + logit_grad[t] * (query[t] - 2 penalty[t] vote)

    `states` and `sum_grads` have one row per iteration `t`. `weights` has those that
    `accumulate_weighted_sums` wrote for each iteration but the first, whose coupling is uniform.
    """
    votes, states, sum_grads = borrow(votes), borrow(states), borrow(sum_grads)
    weights, out = borrow(weights), borrow(out)
    caps, tail = weights.shape[3], dim % LANES
    for block_index, row_start in enumerate(range(region[0], region[1], LANES)):
        block = row_start, region[1], region[2]
        for parent in range(caps):
            factor = full(votes, 0)
            for iteration in range(1, len(states) if euclidean else 0):
                factor -= 2 * iteration * load(weights, (iteration - 1, block_index, 1, parent, 0))
            operands = states, sum_grads, weights, block_index, parent, factor, out
            column, stop = parent * dim, (parent + 1) * dim - tail
            while column < stop:
                _write_tile_grads(votes, block, column, LANES, *operands)
                column += LANES
            if tail:
                _write_tile_grads(votes, block, stop, tail, *operands)
