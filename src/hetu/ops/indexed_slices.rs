//! Sparse gradients: unique ids, and the merging of the rows of repeated ids.

use hetu_core::Result;
use hetu_ops::indexed_slices::SegmentOperation::{Expand, SelectFirst, Sum};
use hetu_ops::indexed_slices::{
    apply_to_segments, find_unique_ids, reduce_slices, reduce_slices_with_lookups,
};

use crate::hetu::exports::Export;
use crate::hetu::parameters::*;

pub const EXPORTS: &[Export] = exports! {
    Exit,
    /// Writes the distinct `ids` in ascending order, padded with -1. For n ids, `segments` gets
    /// 2n + 2 values: the number of distinct ids, the n positions of the ids in stable sorted
    /// order, and the n + 1 starts of the runs of equal ids in that order, padded with n.
    DLGpuUniqueIndices[6..] = |
        ids: IntInput, unique_ids: IntOutput, segments: IntOutput, _workspace: Unused,
        _workspace_size: usize, _id_bits: i32, stream: Stream
    | find_unique_ids(ids, unique_ids, segments, stream),
    cpu_UniqueIndices[6..] = |ids: IntInput, unique_ids: IntOutput, segments: IntOutput| {
        find_unique_ids(ids, unique_ids, segments, None)
    },
    /// The first of the `rows` of each distinct id, then zeros. See `DLGpuUniqueIndices`.
    DLGpuDedupLookup[6..] = |rows: Input, segments: IntInput, output: Output, stream: Stream| {
        apply_to_segments(SelectFirst, rows, segments, output, stream)
    },
    cpu_DedupLookup[6..] = |rows: Input, segments: IntInput, output: Output| {
        apply_to_segments(SelectFirst, rows, segments, output, None)
    },
    /// The sum of the `rows` of each distinct id, then zeros. See `DLGpuUniqueIndices`.
    DLGpuDedupGrad[6..] = |rows: Input, segments: IntInput, output: Output, stream: Stream| {
        apply_to_segments(Sum, rows, segments, output, stream)
    },
    cpu_DedupGrad[6..] = |rows: Input, segments: IntInput, output: Output| {
        apply_to_segments(Sum, rows, segments, output, None)
    },
    /// The inverse of `DLGpuDedupLookup`: copies each distinct id's row to all of its positions.
    DLGPUReorderIntoLookup[6..] = |
        segments: IntInput, rows: Input, output: Output, stream: Stream
    | apply_to_segments(Expand, rows, segments, output, stream),
    /// `DLGpuUniqueIndices`, then `DLGpuDedupGrad`.
    DLGpuReduceIndexedSlice[6..] = |
        ids: IntInput, rows: Input, unique_ids: IntOutput, sums: Output, _workspace: Unused,
        _workspace_size: usize, _id_bits: i32, stream: Stream
    | reduce_slices(ids, rows, unique_ids, sums, stream),
    cpu_ReduceIndexedSlice[6..] = |
        ids: IntInput, rows: Input, unique_ids: IntOutput, sums: Output
    | reduce_slices(ids, rows, unique_ids, sums, None),
    /// `DLGpuReduceIndexedSlice`, and `DLGpuDedupLookup` of `lookups`.
    DLGpuReduceIndexedSliceWithEmbedding[6..] = |
        ids: IntInput, rows: Input, lookups: Input, unique_ids: IntOutput, sums: Output,
        unique_lookups: Output, _workspace: Unused, _workspace_size: usize, _id_bits: i32,
        stream: Stream
    | reduce_slices_with_lookups([ids, rows, lookups], [unique_ids, sums, unique_lookups], stream),
    cpu_ReduceIndexedSliceWithEmbedding[6..] = |
        ids: IntInput, rows: Input, lookups: Input, unique_ids: IntOutput, sums: Output,
        unique_lookups: Output
    | reduce_slices_with_lookups([ids, rows, lookups], [unique_ids, sums, unique_lookups], None),
    /// The operators allocate their own temporary memory, so the size does not depend on the ids.
    DLGpuGetUniqueWorkspaceSize[6..] = |_id_count: usize, size: *mut usize| {
        // SAFETY: `size` is null or valid for a write.
        unsafe { write_workspace_size(size) }
    },
    DLGpuReduceIndexedSliceGetWorkspaceSize[6..] = |_id_count: usize, size: *mut usize| {
        // SAFETY: `size` is null or valid for a write.
        unsafe { write_workspace_size(size) }
    },
};

/// Reports one element, so that the array that Hetu allocates is not empty.
///
/// # Safety
/// `size` is null or valid for a write.
unsafe fn write_workspace_size(size: *mut usize) -> Result<()> {
    // SAFETY: `size` is null or valid for a write.
    let size = unsafe { size.as_mut() }.ok_or_else(|| error!(Invalid, "`size` is null"))?;
    *size = size_of::<f32>();
    Ok(())
}
