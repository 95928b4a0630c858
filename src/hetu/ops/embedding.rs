//! Embedding tables.

use hetu_ops::embedding;

use crate::hetu::exports::Export;
use crate::hetu::parameters::*;

pub const EXPORTS: &[Export] = exports! {
    Exit,
    DLGpuOneHot = |ids: Input, y: Output, stream: Stream| embedding::encode_one_hot(ids, y, stream),
    /// `rows` has the dtype of `table`. An int32 id out of range gives a row of zeros.
    DLGpuEmbeddingLookUp = |table: Input, ids: Input, rows: Output, stream: Stream| {
        embedding::gather_rows(table, ids, rows, stream)
    },
    DLGpuEmbeddingLookUp_Gradient = |drows: Input, ids: Input, dtable: Output, stream: Stream| {
        embedding::run_backward(drows, ids, dtable, stream)
    },
    /// `table[ids[r]] += rows[r]`
    IndexedSlicesOneSideAdd = |ids: Input, rows: Input, table: Output, stream: Stream| {
        embedding::add_to_tables(&[table], ids, rows, 1.0, stream)
    },
    /// `table[ids[r]] = rows[r]`, and the other rows are unchanged. The rows of a repeated int32 id
    /// are summed; a float32 id must not repeat.
    IndexedSlices2Dense[2..] = |rows: Input, ids: Input, table: Output, stream: Stream| {
        embedding::assign_merged_rows(table, ids, rows, stream)
    },
    /// `table[ids[r]] = rows[r]`. No id in range may repeat.
    DLGpuAssignWithIndexedSlices[6..] = |table: Output, ids: Input, rows: Input, stream: Stream| {
        embedding::assign_rows(table, ids, rows, stream)
    },
    cpu_EmbeddingLookup = |table: Input, ids: Input, rows: Output| {
        embedding::gather_rows(table, ids, rows, None)
    },
    /// `table[ids[r]] += rows[r]`
    cpu_SparseAddToDense[6..] = |ids: Input, rows: Input, table: Output| {
        embedding::add_to_tables(&[table], ids, rows, 1.0, None)
    },
    /// Clears `table`, and then `table[ids[r]] += rows[r]`.
    cpu_IndexedSlices2Dense[6..] = |ids: Input, rows: Input, table: Output| {
        embedding::run_backward(rows, ids, table, None)
    },
    /// `table[ids[r]] = rows[r]`
    cpu_AssignWithIndexedSlices[6..] = |table: Output, ids: Input, rows: Input| {
        embedding::assign_rows(table, ids, rows, None)
    },
};
