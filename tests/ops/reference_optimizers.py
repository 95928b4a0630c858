"""Float64 references for sparse gradients and the optimizers, and ids with padding."""

import numpy as np
from operator_calls import FixedInput, sample_uniform

LEARNING_RATE, WEIGHT_DECAY, EPSILON = 0.25, 0.375, 0.125
BETAS, BETA_POWERS = (0.75, 0.875), (0.75**3, 0.875**3)


def sample_padded_ids(shape, row_count, is_unique=False):
    """Returns int32 ids, of which about a fifth are out of range."""
    count = int(np.prod(shape))
    if is_unique:
        ids = sample_uniform(row_count).argsort()[:count]
    else:
        ids = sample_uniform(count, 0, row_count).astype(int) % row_count
    ids[1::5] = np.resize([-1, row_count, -(2**31), 2**31 - 1], len(ids[1::5]))
    return FixedInput(ids.astype(np.int32).reshape(shape))


def get_valid_mask(ids, row_count):
    return (ids >= 0) & (ids < row_count)


def sum_rows_by_id(ids, rows, table_shape):
    is_valid, table = get_valid_mask(ids, table_shape[0]), np.zeros(table_shape)
    np.add.at(table, ids[is_valid], rows[is_valid])
    return table


def apply_sgd(p, g):
    return (p - LEARNING_RATE * g,)


def apply_adagrad(p, g, square_sum):
    square_sum = square_sum + g * g
    return p - LEARNING_RATE * g / (np.sqrt(square_sum) + EPSILON), square_sum


def compute_adam_direction(g, m, v, max_v=0):
    m, v = BETAS[0] * m + (1 - BETAS[0]) * g, BETAS[1] * v + (1 - BETAS[1]) * g * g
    max_v = np.maximum(max_v, v / (1 - BETA_POWERS[1]))
    return m / (1 - BETA_POWERS[0]) / (np.sqrt(max_v) + EPSILON), m, v, max_v


def apply_amsgrad(p, g, m, v, max_v):
    direction, *state = compute_adam_direction(g, m, v, max_v)
    return p - LEARNING_RATE * direction, *state


def apply_adam(p, g, m, v):
    return apply_amsgrad(p, g, m, v, 0)[:3]


def apply_adamw(p, g, m, v):
    direction, m, v, _ = compute_adam_direction(g, m, v)
    return p - LEARNING_RATE * (direction + WEIGHT_DECAY * p), m, v


def apply_lamb(p, g, m, v):
    direction, m, v, _ = compute_adam_direction(g, m, v)
    norms = np.linalg.norm(p), np.linalg.norm(direction)
    trust_ratio = norms[0] / norms[1] if all(norms) else 1
    return p - LEARNING_RATE * trust_ratio * (direction + WEIGHT_DECAY * p), m, v
