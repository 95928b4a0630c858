"""Trains an embedding table on the CPU, and checks its rows and the allocations of a step."""

import argparse
import tracemalloc

import numpy as np

import hetu as ht

ROW_COUNT, WIDTH, LEARNING_RATE, STEP_COUNT = 100_000, 16, 0.125, 3

parser = argparse.ArgumentParser()
parser.add_argument("--id-dtype", type=np.dtype, required=True)
parser.add_argument("--lookup-count", type=int, default=1)
arguments = parser.parse_args()

context, rng = ht.cpu(0), np.random.default_rng(0)
expected = rng.uniform(-1, 1, (ROW_COUNT, WIDTH)).astype(np.float32)
table = ht.Variable("table", value=expected.copy(), ctx=context)
id_nodes = [
    ht.Variable(f"ids{index}", trainable=False, dtype=arguments.id_dtype.type, ctx=context)
    for index in range(arguments.lookup_count)
]
lookups = [ht.embedding_lookup_op(table, ids) for ids in id_nodes]
squares = [ht.mul_op(rows, rows) for rows in lookups]
loss = ht.reduce_sum_op(sum(squares[1:], squares[0]), [0, 1])
updates = ht.optim.SGDOptimizer(LEARNING_RATE).minimize(loss)
executor = ht.Executor([loss, *(updates if isinstance(updates, list) else [updates])], ctx=context)

tracemalloc.start()
for _ in range(STEP_COUNT):
    ids = rng.integers(0, 20, (arguments.lookup_count, 32))
    executor.run(feed_dict=dict(zip(id_nodes, ids.astype(arguments.id_dtype), strict=True)))
    np.subtract.at(expected, ids, 2 * LEARNING_RATE * expected[ids])
_, peak_bytes = tracemalloc.get_traced_memory()

assert peak_bytes < expected.nbytes / 4, f"a step allocated {peak_bytes} bytes in numpy"
actual = executor.config.placeholder_to_arr_map[table].asnumpy()
np.testing.assert_allclose(actual, expected, atol=1e-5)
