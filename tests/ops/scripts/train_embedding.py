"""Trains a classifier over int32 embeddings with Adam at a1cb1bc, and a float64 copy in numpy."""

import numpy as np
from training import report_result, run_steps

import hetu as ht

ROW_COUNT, WIDTH, FIELD_COUNT, HIDDEN_SIZE, BATCH_SIZE = 1000, 12, 5, 32, 96
LEARNING_RATE, BETAS, EPSILON, STEP_COUNT = 0.01, (0.9, 0.999), 1e-6, 20


def train_with_hetu(weights, ids, labels, device):
    id_node = ht.Variable("ids", trainable=False, dtype=np.int32)
    label_node = ht.Variable("labels", trainable=False)
    table = ht.Variable("table", value=weights[0])
    first, second = (ht.Variable(f"weight{i}", value=weights[i]) for i in (1, 2))
    x = ht.embedding_lookup_op(table, id_node)
    x = ht.tanh_op(ht.matmul_op(ht.array_reshape_op(x, (BATCH_SIZE, -1)), first))
    losses = ht.binarycrossentropywithlogits_op(ht.matmul_op(x, second), label_node)
    loss = ht.reduce_mean_op(losses, [0])
    steps = ht.optim.AdamOptimizer(LEARNING_RATE, *BETAS, EPSILON).minimize(loss)
    executor = ht.Executor([loss, *steps], ctx=device, seed=1)
    return run_steps(executor, {id_node: ids, label_node: labels}, STEP_COUNT)


def compute_loss_and_gradients(table, first, second, ids, labels):
    is_valid = (ids >= 0)[..., None]
    x = (table[ids] * is_valid).reshape(BATCH_SIZE, -1)
    hidden = np.tanh(x @ first)
    logits = hidden @ second
    logit_gradient = (1 / (1 + np.exp(-logits)) - labels) / BATCH_SIZE
    hidden_gradient = logit_gradient @ second.T * (1 - hidden**2)
    table_gradient = np.zeros_like(table)
    np.add.at(table_gradient, ids, (hidden_gradient @ first.T).reshape(*ids.shape, -1) * is_valid)
    loss = np.mean(np.logaddexp(0, logits) - labels * logits)
    return loss, [table_gradient, x.T @ hidden_gradient, hidden.T @ logit_gradient]


def train_with_numpy(weights, ids, labels):
    """Every step has the same ids, so dense Adam equals Adam on the looked-up rows."""
    weights, losses = [weight.astype(np.float64) for weight in weights], []
    moments = [np.zeros((2, *weight.shape)) for weight in weights]
    betas = np.reshape(BETAS, (2, 1, 1))
    for step in range(1, STEP_COUNT + 1):
        loss, gradients = compute_loss_and_gradients(*weights, ids, labels)
        losses.append(loss)
        for weight, moment, gradient in zip(weights, moments, gradients, strict=True):
            moment += (1 - betas) * ([gradient, gradient**2] - moment)
            mean, variance = moment / (1 - betas**step)
            weight -= LEARNING_RATE * mean / (np.sqrt(variance) + EPSILON)
    return losses


def main():
    rng = np.random.default_rng(0)
    shapes = (ROW_COUNT, WIDTH), (FIELD_COUNT * WIDTH, HIDDEN_SIZE), (HIDDEN_SIZE, 1)
    weights = [rng.normal(0, 0.2, shape).astype(np.float32) for shape in shapes]
    ids = rng.integers(0, ROW_COUNT, (BATCH_SIZE, FIELD_COUNT), np.int32)
    labels = rng.integers(0, 2, (BATCH_SIZE, 1)).astype(np.float32)
    padded_ids = np.where(ids % 7 == 0, -1, ids)
    for name, device, batch in ("gpu", ht.gpu(0), padded_ids), ("cpu", ht.cpu(0), ids):
        report_result(
            name,
            losses=train_with_hetu(weights, batch, labels, device),
            reference_losses=train_with_numpy(weights, batch, labels),
        )


if __name__ == "__main__":
    main()
