"""The operators of a mixture of experts."""

import numpy as np
import pytest
from operator_calls import FixedInput, Out, check_operator, run_operator, sample_ids, sample_uniform
from test_gradients import assert_matches_differences
from test_invalid_operands import assert_rejected

pytestmark = pytest.mark.gpu

# Token count, width, expert count and capacity. The last is too large for one block to link.
SIZES = [(13, 5, 3, 4), (33, 136, 4, 9), (1, 1, 1, 1), (0, 4, 2, 3), (5, 0, 2, 3), (1100, 4, 5, 90)]


def sample_choices(choice_count, token_count, expert_count, capacity):
    """Returns experts, then locations. Some tokens are dropped, and some share a slot."""
    experts = [sample_ids((token_count, 1), expert_count + 1) for _ in range(choice_count)]
    locations = [sample_ids(token_count, capacity + 1) for _ in range(choice_count)]
    return [FixedInput(ids.values - 1) for ids in experts] + locations


def iterate_routes(arrays, choice_count, capacity):
    """Yields the token, the slot and the gate of each choice that is not dropped."""
    for choice in range(choice_count):
        experts, locations, *gates = arrays[choice::choice_count]
        for token, (expert, location) in enumerate(zip(experts.flat, locations, strict=True)):
            if expert >= 0 and location < capacity:
                yield token, int(expert * capacity + location), gates[0][token] if gates else 1


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize(
    ("name", "choice_count", "has_gates", "is_gradient"),
    [
        ("DLGpuLayoutTransformTop1", 1, False, False),
        ("DLGpuLayoutTransformTop2", 2, False, False),
        ("DLGpuReverseLayoutTransformNoGateGradient", 1, False, True),
        ("DLGpuReverseLayoutTransformTop1GradientData", 1, True, True),
        ("DLGpuReverseLayoutTransformTop2GradientData", 2, True, True),
    ],
)
def test_tokens_move_to_slots(name, choice_count, has_gates, is_gradient, sizes):
    token_count, width, expert_count, capacity = sizes
    choices = sample_choices(choice_count, token_count, expert_count, capacity)
    choices += [sample_uniform(token_count) for _ in range(choice_count * has_gates)]
    shape = (expert_count * capacity, width)

    def compute_expected(tokens, *arrays):
        slots = np.zeros(shape)
        for token, slot, gate in iterate_routes(arrays, choice_count, capacity):
            slots[slot] = is_gradient * slots[slot] + gate * tokens[token]
        return slots

    arguments = [sample_uniform((token_count, width)), *choices, Out(*shape), capacity]
    check_operator(name, arguments, compute_expected, version=5)


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize(
    ("name", "choice_count", "has_gates"),
    [
        ("DLGpuLayoutTransformTop1Gradient", 1, False),
        ("DLGpuReverseLayoutTransformNoGate", 1, False),
        ("DLGpuReverseLayoutTransformTop1", 1, True),
        ("DLGpuReverseLayoutTransformTop2", 2, True),
    ],
)
def test_slots_combine_to_tokens(name, choice_count, has_gates, sizes):
    token_count, width, expert_count, capacity = sizes
    choices = sample_choices(choice_count, token_count, expert_count, capacity)
    choices += [sample_uniform(token_count) for _ in range(choice_count * has_gates)]

    def compute_expected(slots, *arrays):
        tokens = np.zeros((token_count, width))
        for token, slot, gate in iterate_routes(arrays, choice_count, capacity):
            tokens[token] += gate * slots[slot]
        return tokens

    slots = sample_uniform((expert_count * capacity, width))
    arguments = [slots, *choices, Out(token_count, width), capacity]
    check_operator(name, arguments, compute_expected, version=6)


@pytest.mark.parametrize("sizes", [*SIZES[:-1], (3, 1028, 2, 2)])
def test_gate_gradient(sizes):
    token_count, width, expert_count, capacity = sizes

    def compute_expected(dtokens, slots, *arrays):
        dgates = np.zeros(token_count)
        for token, slot, _ in iterate_routes(arrays, 1, capacity):
            dgates[token] = dtokens[token] @ slots[slot]
        return dgates

    arrays = [sample_uniform((count, width)) for count in (token_count, expert_count * capacity)]
    arrays += sample_choices(1, token_count, expert_count, capacity)
    name = "DLGpuReverseLayoutTransformTop1GradientGate"
    check_operator(name, [*arrays, Out(token_count), capacity], compute_expected, 1e-5, version=5)


def test_combination_gradients_match_finite_differences():
    name, choices = "DLGpuReverseLayoutTransformTop", sample_choices(2, 9, 2, 2)
    slots, dtokens, gates = sample_uniform((4, 3)), sample_uniform((9, 3)), sample_uniform((2, 9))

    def combine_tokens(slots, first_gates):
        return run_operator(f"{name}2", slots, *choices, first_gates, gates[1], Out(9, 3), 2)

    dslots = run_operator(f"{name}2GradientData", dtokens, *choices, *gates, Out(4, 3), 2)
    assert_matches_differences(dslots, lambda x: combine_tokens(x, gates[0]), slots, dtokens)
    dgates = run_operator(f"{name}1GradientGate", dtokens, slots, *choices[::2], Out(9), 2)
    assert_matches_differences(dgates, lambda x: combine_tokens(slots, x), gates[0], dtokens)


@pytest.mark.parametrize(("expert", "location"), [(2, 0), (0, -1), (np.nan, 0), (1e30, 0)])
def test_invalid_slot_is_skipped_and_reported(expert, location):
    choice, x = np.float32([[1, expert], [0, location]]), sample_uniform((2, 4))
    for name, expected in [
        ("DLGpuLayoutTransformTop1", [0 * x[0], x[0]]),
        ("DLGpuReverseLayoutTransformNoGate", [x[1], 0 * x[0]]),
    ]:
        actual = run_operator(name, x, *choice, Out(2, 4), 1, expects_index_error=True)
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(("nodes", "gpus", "rows", "width"), [(2, 3, 2, 5), (3, 2, 1, 8)])
def test_hierarchical_all_to_all_equals_the_flat_one(nodes, gpus, rows, width):
    """The rank (node, GPU) sends a block of `rows` rows to each rank."""
    sent = sample_uniform((nodes, gpus, nodes, gpus, rows, width))
    shape = (gpus * nodes * gpus * rows, width)

    def regroup_rows(name, buffers):
        results = [run_operator(name, x.reshape(shape), Out(*shape), nodes, gpus) for x in buffers]
        return np.reshape(results, (nodes, nodes, -1))

    exchanged = regroup_rows("DLGpuHA2ALayoutTransform", sent).swapaxes(0, 1)
    received = regroup_rows("DLGpuHA2AReverseLayoutTransform", exchanged)
    np.testing.assert_array_equal(received.reshape(sent.shape), sent.transpose(2, 3, 0, 1, 4, 5))
    check_operator(
        "DLGpuHA2ALayoutTransform",
        [sample_uniform(shape), Out(*shape), nodes, gpus],
        lambda x: x.reshape(gpus, nodes * gpus, -1).swapaxes(0, 1),
    )


@pytest.mark.parametrize(
    ("token_count", "width", "group_count"), [(7, 6, 3), (19, 16, 8), (3, 300, 2), (0, 4, 2)]
)
def test_group_sum_and_alignment_hinge(token_count, width, group_count):
    shape, group_width = (token_count, width), width // group_count
    gates, rows = sample_uniform(shape), np.arange(token_count)[:, None]
    indices = [sample_ids((token_count, 1), count) for count in (group_count, width)]

    def compute_hinge(gates, groups, experts):
        excess = np.maximum(gates - gates[rows, experts.astype(int)], 0)
        return excess * (np.arange(width) // group_width != groups)

    def compute_gradient(dy, gates, groups, experts):
        dgates = dy * (compute_hinge(gates, groups, experts) > 0)
        dgates[rows, experts.astype(int)] = -dgates.sum(1, keepdims=True)
        return dgates

    check_operator(
        "DLGpuSamGroupSum",
        [gates, Out(token_count, group_count), group_count],
        lambda x: x.reshape(token_count, group_count, group_width).sum(2),
    )
    arguments = [gates, *indices, Out(*shape), group_count]
    check_operator("DLGpuSamMax", arguments, compute_hinge)
    check_operator("DLGpuSamMaxGrad", [sample_uniform(shape), *arguments], compute_gradient, 1e-5)


def test_alignment_hinge_gradient_matches_finite_differences():
    gates, dy = np.float32([[1, 2, 0, 3], [4, 0, 1, 2]]), sample_uniform((2, 4))
    rest = [np.float32([0, 1]), np.float32([0, 3]), Out(2, 4), 2]
    dgates = run_operator("DLGpuSamMaxGrad", dy, gates, *rest)
    assert_matches_differences(dgates, lambda x: run_operator("DLGpuSamMax", x, *rest), gates, dy)


def test_alignment_hinge_reports_an_index_out_of_range():
    arguments = [sample_uniform((2, 4)), np.float32([2, 0]), np.float32([0, 4]), Out(2, 4), 2]
    assert not run_operator("DLGpuSamMax", *arguments, expects_index_error=True).any()


def test_capacity_must_divide_the_slot_count():
    assert_rejected(
        "DLGpuLayoutTransformTop1",
        "x, x[:, 0], x[:, 0], Out(5, 3), 2",
        "`capacity` is 2; expected a positive divisor of the 5 slots",
    )
