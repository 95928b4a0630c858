//! Sorting, top-k and scans.

use hetu_ops::{indexing, scan, sort};

use crate::boundary::to_usize;
use crate::hetu::exports::Export;
use crate::hetu::parameters::*;

pub const EXPORTS: &[Export] = exports! {
    Exit,
    /// Stable. `indices` are float32. NaN sorts above every number, and -0 is stored as 0.
    DLGpuArgsort = |
        x: Input, sorted: Output, _workspace: Unused, indices: Output, axis: i32,
        is_descending: i32, stream: Stream
    | sort::sort_axis(x, sorted, indices, axis, is_descending != 0, stream),
    /// The float32 indices of the `k` largest values of each row, in descending order of value.
    /// Among equal values the lowest index comes first.
    DLGpuTopKIdx = |x: Input, indices: Output, k: i32, stream: Stream| {
        sort::find_top_k(x, indices, to_usize(k, "k")?, stream)
    },
    /// `y[r, i] = x[r, indices[r, i]]`
    DLGpuTopKVal = |x: Input, indices: Input, y: Output, _k: i32, stream: Stream| {
        indexing::gather_elements(x, indices, -1, y, stream)
    },
    /// `DLGpuTopKIdx` within group `groups[r]` of the `group_count` equal ranges of row `r`.
    /// The indices refer to the whole row.
    DLGpuGroupTopKIdx = |
        x: Input, groups: Input, indices: Output, k: i32, group_count: i32, stream: Stream
    | {
        let (k, group_count) = (to_usize(k, "k")?, to_usize(group_count, "group_count")?);
        sort::find_top_k_in_groups(x, groups, indices, k, group_count, stream)
    },
    /// `y[i] = x[0] + ... + x[i] + bias` along `axis`
    DLGpuCumsumWithBias = |x: Input, y: Output, bias: f32, axis: i32, stream: Stream| {
        scan::compute_cumulative_sum(x, y, bias, axis, stream)
    },
};
