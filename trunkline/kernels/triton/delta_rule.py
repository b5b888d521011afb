"""The gated delta rule: a convolution kernel, then one that carries each head's state through a sequence's rows.

A decoded row updates the state directly. A prompt goes `_ROWS` rows at a time in matrix products: within those
rows, each one's correction depends on the earlier ones' through a small triangular system. The state is fp32
`[head_dim, head_dim]`, keys by values, and is read and written once a step.
"""

import triton
import triton.language as tl
from torch import Tensor

from trunkline.kernels import ops
from trunkline.kernels.ops import DeltaRuleParams, RecurrentMetadata
from trunkline.kernels.triton.launch import Launch, begin_kernel

_ROWS = tl.constexpr(16)
_L2_EPS = tl.constexpr(ops.L2_EPS)
_COLUMNS = 16


@triton.jit
def _load_conv_inputs(
    x: tl.tensor, history: tl.tensor, rows: tl.tensor, valid: tl.tensor, position: int, stride: int, width: int
) -> tl.tensor:
    """Load `rows` of the chunk. Negative rows come from the convolution state, which ends at `history`."""
    chunk_inputs = tl.load(x + rows.to(tl.int64) * stride, mask=valid & (rows >= 0), other=0).to(tl.float32)
    return chunk_inputs + tl.load(history + rows * width, mask=valid & (rows < 0) & (rows >= -position), other=0)


@triton.jit
def _convolve_kernel(
    segments: tl.tensor,
    segment_count: tl.tensor,
    projected: tl.tensor,
    states: tl.tensor,
    convolved: tl.tensor,
    weights: tl.tensor,
    query_scale: float,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TAPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    begin_kernel(PDL)
    WIDTH: tl.constexpr = (2 * KEY_HEADS + VALUE_HEADS) * HEAD_DIM
    STRIDE: tl.constexpr = WIDTH + VALUE_HEADS * (HEAD_DIM + 2)
    STATE: tl.constexpr = VALUE_HEADS * HEAD_DIM * HEAD_DIM + (TAPS - 1) * WIDTH
    head, segment = tl.program_id(0), segments + 4 * tl.program_id(1)
    if tl.program_id(1) < tl.load(segment_count):
        first_row, row_count, position = tl.load(segment).to(tl.int64), tl.load(segment + 1), tl.load(segment + 3)
        channels, ranks = head * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :], tl.arange(0, _ROWS)[:, None]
        x = projected + first_row * STRIDE + channels
        history = states + (tl.load(segment + 2).to(tl.int64) + 1) * STATE + channels
        for start in range(0, row_count, _ROWS):
            rows = start + ranks
            accumulator = tl.zeros([_ROWS, HEAD_DIM], tl.float32)
            for tap in tl.static_range(TAPS):
                tap_inputs = _load_conv_inputs(
                    x, history, rows - (TAPS - 1 - tap), rows < row_count, position, STRIDE, WIDTH
                )
                accumulator += tap_inputs * tl.load(weights + tap * WIDTH + channels)
            accumulator *= tl.sigmoid(accumulator)
            if head < 2 * KEY_HEADS:
                accumulator *= tl.rsqrt(tl.sum(accumulator * accumulator, 1, keep_dims=True) + _L2_EPS) * tl.where(
                    head < KEY_HEADS, query_scale, 1.0
                )
            tl.store(convolved + (first_row + rows) * WIDTH + channels, accumulator, mask=rows < row_count)
        conv_state = _load_conv_inputs(
            x, history, row_count - (TAPS - 1) + ranks, ranks < TAPS - 1, position, STRIDE, WIDTH
        )
        # Every thread must have read the old rows before any is replaced.
        tl.debug_barrier()
        tl.store(history + (ranks - (TAPS - 1)) * WIDTH, conv_state, mask=ranks < TAPS - 1)


@triton.jit
def _compute_gates(gate_inputs: tl.tensor, valid: tl.tensor, rates: tl.tensor, VALUE_HEADS: tl.constexpr) -> tl.tensor:
    """Return each row's log decay and beta. Masked rows get zeros, which leave the state unchanged."""
    step = tl.load(gate_inputs + VALUE_HEADS, mask=valid, other=0).to(tl.float32) + tl.load(rates + VALUE_HEADS)
    softplus = tl.maximum(step, 0.0) + tl.log(1 + tl.exp(-tl.abs(step)))
    beta = tl.sigmoid(tl.load(gate_inputs, mask=valid, other=0).to(tl.float32))
    return tl.where(valid, tl.load(rates) * softplus, 0.0), tl.where(valid, beta, 0.0)


@triton.jit
def _solve_lower_triangular(lower: tl.tensor, x: tl.tensor) -> tl.tensor:
    """Return `(1 + lower)^-1 @ x` by substitution. A series in `lower` would lose precision when keys repeat."""
    ranks = tl.arange(0, _ROWS)
    inverse = (ranks[:, None] == ranks[None, :]).to(tl.float32)
    for row in range(_ROWS - 1):
        column = tl.sum(tl.where(ranks[None, :] == row, lower, 0.0), 1, keep_dims=True)
        inverse -= column * tl.sum(tl.where(ranks[:, None] == row, inverse, 0.0), 0, keep_dims=True)
    return tl.dot(inverse, x, input_precision="ieee")


@triton.jit
def _recurrence_kernel(
    segments: tl.tensor,
    segment_count: tl.tensor,
    projected: tl.tensor,
    states: tl.tensor,
    convolved: tl.tensor,
    rates: tl.tensor,
    out: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TAPS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    begin_kernel(PDL)
    WIDTH: tl.constexpr = (2 * KEY_HEADS + VALUE_HEADS) * HEAD_DIM
    STRIDE: tl.constexpr = WIDTH + VALUE_HEADS * (HEAD_DIM + 2)
    STATE: tl.constexpr = VALUE_HEADS * HEAD_DIM * HEAD_DIM + (TAPS - 1) * WIDTH
    head, segment = tl.program_id(0) // (HEAD_DIM // COLUMNS), segments + 4 * tl.program_id(1)
    if tl.program_id(1) < tl.load(segment_count):
        first_row, row_count = tl.load(segment).to(tl.int64), tl.load(segment + 1)
        channels = tl.arange(0, HEAD_DIM)
        columns = head * HEAD_DIM + tl.program_id(0) % (HEAD_DIM // COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        slot = states + tl.load(segment + 2).to(tl.int64) * STATE
        state_pointers = slot + (head * HEAD_DIM + channels[:, None]) * HEAD_DIM + columns % HEAD_DIM
        state = tl.where(tl.load(segment + 3) > 0, tl.load(state_pointers), 0.0)
        queries = convolved + first_row * WIDTH + head // (VALUE_HEADS // KEY_HEADS) * HEAD_DIM + channels
        values = convolved + first_row * WIDTH + 2 * KEY_HEADS * HEAD_DIM + columns
        gate_inputs = projected + first_row * STRIDE + WIDTH + VALUE_HEADS * HEAD_DIM + head
        target = out + first_row * VALUE_HEADS * HEAD_DIM + columns
        if row_count == 1:
            log_decay, update_rate = _compute_gates(gate_inputs, row_count > 0, rates + head, VALUE_HEADS)
            key = tl.load(queries + KEY_HEADS * HEAD_DIM)[:, None]
            state *= tl.exp(log_decay)
            state += key * ((tl.load(values) - tl.sum(state * key, 0, keep_dims=True)) * update_rate)
            tl.store(target, tl.sum(state * tl.load(queries)[:, None], 0, keep_dims=True))
        else:
            ranks = tl.arange(0, _ROWS)
            for start in range(0, row_count, _ROWS):
                rows, valid = (start + ranks).to(tl.int64), start + ranks < row_count
                log_decays, beta = _compute_gates(gate_inputs + rows * STRIDE, valid, rates + head, VALUE_HEADS)
                k = tl.load(
                    queries[None, :] + rows[:, None] * WIDTH + KEY_HEADS * HEAD_DIM, mask=valid[:, None], other=0
                )
                v = tl.load(values + rows[:, None] * WIDTH, mask=valid[:, None], other=0)
                # The long products use the activation dtype, because fp32 operands would not fit in registers.
                k, cast_state = k.to(out.dtype.element_ty), state.to(out.dtype.element_ty)
                cumulative_log_decay, total_log_decay = tl.cumsum(log_decays, 0), tl.sum(log_decays)
                causal_mask = ranks[:, None] >= ranks[None, :]
                decays = tl.exp(
                    tl.where(causal_mask, cumulative_log_decay[:, None] - cumulative_log_decay[None, :], float("-inf"))
                )
                lower = tl.where(ranks[:, None] > ranks[None, :], beta[:, None] * decays * tl.dot(k, tl.trans(k)), 0.0)
                updates = _solve_lower_triangular(
                    lower, beta[:, None] * (v - tl.exp(cumulative_log_decay)[:, None] * tl.dot(k, cast_state))
                )
                q = tl.load(queries[None, :] + rows[:, None] * WIDTH, mask=valid[:, None], other=0).to(k.dtype)
                intra_chunk_output = tl.dot((decays * tl.dot(q, tl.trans(k))).to(k.dtype), updates.to(k.dtype))
                output = tl.exp(cumulative_log_decay)[:, None] * tl.dot(q, cast_state) + intra_chunk_output
                tl.store(target + rows[:, None] * (VALUE_HEADS * HEAD_DIM), output, mask=valid[:, None])
                state = tl.dot(
                    tl.trans(k),
                    (updates * tl.exp(total_log_decay - cumulative_log_decay)[:, None]).to(k.dtype),
                    state * tl.exp(total_log_decay),
                )
        tl.store(state_pointers, state)


def make_delta_rule_launches(
    projected: Tensor,
    rule: DeltaRuleParams,
    segments: RecurrentMetadata,
    states: Tensor,
    convolved: Tensor,
    out: Tensor,
) -> list[Launch]:
    common_arguments = (segments.chunk_table, segments.chunk_count, projected, states, convolved)
    shapes = {
        "KEY_HEADS": rule.num_key_heads,
        "VALUE_HEADS": rule.num_value_heads,
        "HEAD_DIM": rule.head_dim,
        "TAPS": len(rule.conv_weight),
    }
    heads, column_tile_count = (
        2 * rule.num_key_heads + rule.num_value_heads,
        rule.num_value_heads * rule.head_dim // _COLUMNS,
    )
    return [
        Launch(
            _convolve_kernel,
            (heads, segments.max_chunk_count),
            (*common_arguments, rule.conv_weight, rule.query_scale),
            shapes,
            warps=4,
        ),
        Launch(
            _recurrence_kernel,
            (column_tile_count, segments.max_chunk_count),
            (*common_arguments, rule.decay_params, out),
            shapes | {"COLUMNS": _COLUMNS},
            warps=8,
            max_registers=255,
        ),
    ]
