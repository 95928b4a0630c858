"""The optimizers in each of their signatures, on the GPU and the CPU."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytest
import reference_optimizers as reference
from operator_calls import (
    FixedInput,
    InOut,
    Out,
    check_operator,
    list_gpu_and_cpu,
    run_operator,
    sample_uniform,
)
from reference_optimizers import BETA_POWERS, BETAS, EPSILON, LEARNING_RATE, WEIGHT_DECAY
from test_invalid_operands import assert_rejected

gpu = pytest.mark.gpu
POWER_ARRAY = FixedInput(np.float32(BETA_POWERS))


@dataclass
class Optimizer:
    stem: str
    version: int
    state_count: int
    #: The arguments after the learning rate.
    hyperparameters: tuple
    apply_update: Callable
    #: The null arguments after the state.
    null_count: int = 0

    def create_state(self, shape):
        state = [InOut(sample_uniform(shape, 0, 4)) for _ in range(self.state_count)]
        return state + [None] * self.null_count

    def compute_update(self, parameter, gradient, arrays):
        return self.apply_update(parameter, gradient, *arrays[: self.state_count])


BY_VALUE, BY_ARRAY = (*BETAS, *BETA_POWERS, EPSILON), (*BETAS, POWER_ARRAY, EPSILON)
OPTIMIZERS = {
    "sgd": Optimizer("SGD", 6, 0, (), reference.apply_sgd),
    "adagrad": Optimizer("AdaGrad", 6, 1, (EPSILON,), reference.apply_adagrad),
    "adam": Optimizer("Adam", 6, 2, BY_ARRAY, reference.apply_adam, null_count=1),
    "amsgrad": Optimizer("Adam", 6, 3, BY_ARRAY, reference.apply_amsgrad),
    "adamw": Optimizer("AdamW", 6, 2, (*BY_ARRAY, WEIGHT_DECAY), reference.apply_adamw),
    "lamb": Optimizer("Lamb", 6, 2, (*BY_ARRAY, WEIGHT_DECAY), reference.apply_lamb),
    "adam_v5": Optimizer("Adam", 5, 2, BY_VALUE, reference.apply_adam),
    "adamw_v5": Optimizer("AdamW", 5, 2, (*BY_VALUE, WEIGHT_DECAY), reference.apply_adamw),
    "lamb_v5": Optimizer("Lamb", 5, 2, (*BY_VALUE, WEIGHT_DECAY), reference.apply_lamb),
}
CPU_KEYS = ["sgd", "adagrad", "adam", "amsgrad"]

parametrize_tables = pytest.mark.parametrize(
    ("table_shape", "id_shape"),
    [((5, 3), (0,)), ((9, 1), (8,)), ((20, 8), (3, 5)), ((300, 131), (200,))],
    ids=str,
)


def parametrize_optimizers(gpu_keys, cpu_keys, gpu_prefix=""):
    gpu_cases = [pytest.param(gpu_prefix, key, marks=gpu) for key in gpu_keys]
    return pytest.mark.parametrize(
        ("prefix", "key"), gpu_cases + [("cpu_", key) for key in cpu_keys]
    )


@pytest.mark.parametrize("shape", [(0,), (1,), (7, 3), (4, 8), (130, 257)], ids=str)
@parametrize_optimizers(OPTIMIZERS, [*CPU_KEYS, "adam_v5"])
def test_dense_update_matches_numpy(prefix, key, shape):
    optimizer = OPTIMIZERS[key]
    arrays = [InOut(sample_uniform(shape)), sample_uniform(shape), *optimizer.create_state(shape)]
    check_operator(
        f"{prefix}{optimizer.stem}OptimizerUpdate",
        [*arrays, LEARNING_RATE, *optimizer.hyperparameters],
        lambda parameter, gradient, *arrays: optimizer.compute_update(parameter, gradient, arrays),
        version=optimizer.version,
    )


@parametrize_tables
@parametrize_optimizers(OPTIMIZERS, CPU_KEYS)
def test_sparse_update_applies_the_summed_gradient_once(prefix, key, table_shape, id_shape):
    def compute_expected(parameter, ids, rows, *arrays):
        tables, ids = (parameter, *arrays[: optimizer.state_count]), ids.astype(int)
        is_selected = np.isin(np.arange(len(parameter)), ids)
        gradient = reference.sum_rows_by_id(ids, rows, table_shape)[is_selected]
        selected_rows = [table[is_selected] for table in tables]
        updated_rows = optimizer.compute_update(selected_rows[0], gradient, selected_rows[1:])
        for table, values in zip(tables, updated_rows, strict=True):
            table[is_selected] = values
        return tables

    optimizer = OPTIMIZERS[key]
    ids = reference.sample_padded_ids(id_shape, table_shape[0])
    if optimizer.version < 6:
        permutation = sample_uniform(table_shape[0]).argsort()
        ids = FixedInput(np.float32(permutation[: ids.values.size]).reshape(id_shape))
    arrays = [InOut(sample_uniform(table_shape)), ids, sample_uniform((*id_shape, table_shape[1]))]
    check_operator(
        f"{prefix}{optimizer.stem}OptimizerSparseUpdate",
        [*arrays, *optimizer.create_state(table_shape), LEARNING_RATE, *optimizer.hyperparameters],
        compute_expected,
        version=optimizer.version,
    )


def create_slice_arguments(optimizer, table_shape, id_shape):
    ids = reference.sample_padded_ids(id_shape, table_shape[0], is_unique=True)
    shape = (*id_shape, table_shape[1])
    arrays = [ids, sample_uniform(shape), sample_uniform(shape), Out(*shape)]
    state = optimizer.create_state(table_shape)
    return [*arrays, LEARNING_RATE, *state, *optimizer.hyperparameters]


@parametrize_tables
@parametrize_optimizers(CPU_KEYS, CPU_KEYS, gpu_prefix="DLGpu")
def test_update_of_slices_matches_numpy(prefix, key, table_shape, id_shape):
    def compute_expected(ids, rows, parameter_rows, *arrays):
        tables = arrays[: optimizer.state_count]
        if not tables:
            return optimizer.compute_update(parameter_rows, rows, ())
        is_valid, output = reference.get_valid_mask(ids, table_shape[0]), np.zeros(rows.shape)
        state = [table[ids[is_valid]] for table in tables]
        output[is_valid], *state = optimizer.compute_update(
            parameter_rows[is_valid], rows[is_valid], state
        )
        for table, values in zip(tables, state, strict=True):
            table[ids[is_valid]] = values
        return output, *tables

    optimizer = OPTIMIZERS[key]
    arguments = create_slice_arguments(optimizer, table_shape, id_shape)
    name = f"{prefix}{optimizer.stem}UpdateIndexedSlices"
    check_operator(name, arguments, compute_expected, version=6)


@gpu
@pytest.mark.parametrize("key", CPU_KEYS)
def test_cpu_and_gpu_updates_have_equal_bits(key):
    """Hetu's test_ops.py compares the two with a tolerance below the rounding error."""
    optimizer = OPTIMIZERS[key]
    arguments = create_slice_arguments(optimizer, (300, 64), (200,))
    arguments[4] = 100.1
    gpu_outputs, cpu_outputs = (
        run_operator(f"{prefix}{optimizer.stem}UpdateIndexedSlices", *arguments, version=6)
        for prefix in ("DLGpu", "cpu_")
    )
    for gpu_output, cpu_output in zip(gpu_outputs, cpu_outputs, strict=True):
        np.testing.assert_array_equal(gpu_output, cpu_output)


@pytest.mark.parametrize("name", list_gpu_and_cpu("BetatsUpdate", "cpu_BetatsUpdate"))
def test_beta_powers_are_multiplied_by_the_betas(name):
    arguments = [InOut(np.float32(BETA_POWERS)), *BETAS]
    check_operator(name, arguments, lambda powers: powers * BETAS, version=6)


@gpu
@pytest.mark.parametrize("zero_index", [0, 1], ids=["parameter", "direction"])
def test_lamb_has_trust_ratio_one_for_a_zero_norm(zero_index):
    optimizer, zeros = OPTIMIZERS["lamb"], np.zeros((4, 8), np.float32)
    arrays = [sample_uniform((4, 8)), sample_uniform((4, 8))]
    arrays[zero_index] = zeros
    arguments = [InOut(arrays[0]), arrays[1], InOut(zeros), InOut(zeros), LEARNING_RATE]
    check_operator(
        "LambOptimizerUpdate",
        [*arguments, *optimizer.hyperparameters],
        lambda parameter, gradient, *arrays: optimizer.compute_update(parameter, gradient, arrays),
        version=6,
    )


ADAM_ARGUMENTS = "InOut(x), x, InOut(x), InOut({}), None, 0.1, 0.9, 0.9, {}, 0.1"


@pytest.mark.parametrize(
    ("name", "arguments", "cause"),
    [
        ("cpu_BetatsUpdate", "InOut(x), 0.9, 0.9", "`beta_powers` has shape [2, 3]; expected [2]"),
        ("cpu_AdamOptimizerUpdate", ADAM_ARGUMENTS.format("x", "x"), "`beta_powers` has shape"),
        ("cpu_AdamOptimizerUpdate", ADAM_ARGUMENTS.format("x.T", "x[:, 0]"), "shape [3, 2] where"),
        ("cpu_EmbeddingLookup", "x, np.int8([0]), Out(1, 3)", "the ids have dtype i8"),
        ("cpu_EmbeddingLookup", "x, np.float32([2]), Out(1, 3)", "out of range for 2 rows"),
        ("cpu_EmbeddingLookup", "np.int8(x), np.int32([0]), Out(1, 3)", "dtype f32 where i8"),
        ("cpu_AssignWithIndexedSlices", "InOut(x), np.int32([0]), x", "is not 1 rows of 3"),
    ],
)
def test_invalid_operand_terminates_the_process(name, arguments, cause):
    assert_rejected(name, f"{arguments}, version=6", cause)
