//! The kernels that most training steps use, on aligned float32 arrays. They compile in parallel
//! when the cache lacks one of them.

use hetu_core::device::kernel::{KernelGroup, set_common_kernels};

use super::elementwise::op::Formula;
use super::elementwise_ops::*;
use super::optimizer::{ADAM_BY_VALUE, MOMENTUM, SGD};
use super::random_ops::{DROPOUT, NORMAL, TRUNCATED_NORMAL, UNIFORM};
use super::{batch_norm, conv, indexed_slices, reduce, remap, rowwise, sort};
use crate::tensor::strided_copy;

/// The kernels for contiguous arrays of formulas that are defined in one file.
macro_rules! create_contiguous_group {
    ($first:ident $(, $other:ident)*) => {
        $first.formula.source.create_group(
            &[$first.formula $(, $other.formula)*].map(|formula| formula.instances[0].contiguous),
        )
    };
}

pub fn register_common_kernels() {
    set_common_kernels(|| vec![list_basic_groups(), list_transformer_groups()]);
}

/// For any model, and for convolutional ones. A call waits for the slowest group that it compiles,
/// so they are of similar size.
fn list_basic_groups() -> Vec<KernelGroup> {
    vec![
        create_contiguous_group!(NORMAL, TRUNCATED_NORMAL, UNIFORM),
        conv::CONVOLVE_SOURCE.create_group(&[conv::CONVOLVE_ENTRY]),
        batch_norm::KERNELS.create_group(&batch_norm::FORWARD_ENTRIES[1..]),
        create_contiguous_group!(IDENTITY, ADD, MULTIPLY_BY_CONSTANT, RELU, RELU_GRADIENT),
        IDENTITY.formula.source.create_group(&IDENTITY.formula.instances[0].strided),
        rowwise::KERNELS.create_group(&[
            "softmax_cross_entropy<Row<2, 16>>",
            "softmax_cross_entropy_gradient<Row<2, 16>>",
        ]),
        reduce::KERNELS
            .create_group(&["reduce<DividedSum, 4, true>", "reduce<ScaledSum, 1, false>"]),
        batch_norm::KERNELS.create_group(&batch_norm::GRADIENT_ENTRIES[1..]),
        conv::FILTER_GRADIENT_SOURCE.create_group(&[conv::FILTER_GRADIENT_ENTRY]),
        reduce::KERNELS.create_group(&["reduce<ScaledSum, 4, false>"]),
        strided_copy::get_common_kernels(),
        create_contiguous_group!(SGD, MOMENTUM, ADAM_BY_VALUE),
        remap::KERNELS
            .create_group(&["remap<ignore_table, unsigned>", "remap<read_starts, unsigned>"]),
    ]
}

/// For embeddings, attention, and losses over a vocabulary.
fn list_transformer_groups() -> Vec<KernelGroup> {
    let get_indexed_entry = |formula: &Formula| formula.instances[0].indexed[3];
    let create_row_group = |entries| rowwise::KERNELS.create_group(entries);
    vec![
        IDENTITY.formula.source.create_group(&[get_indexed_entry(IDENTITY.formula)]),
        sort::KERNELS.create_group(&["count_digits<256>", "scatter_by_digit<4096>"]),
        indexed_slices::KERNELS.create_group(&["find_unique<4096, false>"]),
        create_row_group(&["normalize<Row<4, 16>>", "normalize_gradient<Row<4, 16>>"]),
        create_row_group(&["softmax<Row<4, 16>>", "softmax_gradient<Row<4, 16>>"]),
        create_row_group(&["softmax<Row<2, 32>>", "sparse_cross_entropy<Row<1, 16>>"]),
        create_row_group(&[
            "softmax_gradient<Row<2, 32>>",
            "sparse_cross_entropy_gradient<Row<1, 16>>",
        ]),
        create_row_group(&["softmax<Row<2, 16>>", "softmax_gradient<Row<2, 16>>"]),
        create_contiguous_group!(GELU, GELU_GRADIENT, TANH, TANH_GRADIENT, ZERO),
        reduce::KERNELS.create_group(&["reduce<ScaledSum, 4, true>"]),
        reduce::KERNELS.create_group(&[
            "reduce<Merge<ScaledSum>, 4, false>",
            "reduce<Merge<ScaledSum>, 1, false>",
        ]),
        indexed_slices::KERNELS.create_group(&[
            "find_unique<4096, true>",
            "sum_tree_level<4>",
            "reduce_segments<4, 4, ADD_TO_TABLE>",
        ]),
        SGD.formula
            .source
            .create_group(&[SGD.formula, ADAM_BY_VALUE.formula].map(get_indexed_entry)),
        create_contiguous_group!(ADD_CONSTANT, MULTIPLY, DIVIDE, DIVIDE_CONSTANT_BY),
        create_contiguous_group!(DROPOUT),
    ]
}

#[test]
#[ignore = "needs NVRTC"]
fn kernels_compile() {
    let groups = list_basic_groups().into_iter().chain(list_transformer_groups());
    groups.for_each(|group| group.assert_compiles());
}
