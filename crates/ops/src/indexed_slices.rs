//! Sparse gradients: int32 ids with one row each, and the merging of the rows of repeated ids.
//!
//! Unique ids ascend and are padded with -1. See `SegmentTable` for the layout of `segments`.

use hetu_core::Result;
use hetu_core::device::Stream;
use hetu_core::memory::DType::{self, F32, I32};
use hetu_core::memory::Scratch;

use crate::cuda::CudaStream;
pub use crate::params::segments::SegmentOperation;
use crate::params::segments::{SegmentRows, SegmentTable};
use crate::tensor::View;
use crate::tensor::operands::{InPlace, with_contiguous_typed};
use crate::tensor::shape::{get_table_shape, split_last_axis};
use crate::{cpu, cuda};

/// Positions and segment starts are int32.
const MAX_ID_COUNT: usize = i32::MAX as usize;

pub fn find_unique_ids(
    ids: &View,
    unique_ids: &View,
    segments: &View,
    stream: Option<Stream>,
) -> Result<()> {
    let id_count = count_ids(ids)?;
    ensure_element_count(unique_ids, "unique_ids", id_count)?;
    ensure_element_count(segments, "segments", SegmentTable::get_len(id_count))?;
    let backend = Backend::select(stream)?;
    let (outputs, inputs) = ([(unique_ids, I32), (segments, I32)], [(ids, I32)]);
    let find_unique = |[unique_ids, address]: [usize; 2], [ids]: [usize; 1]| {
        // SAFETY: the arrays are contiguous and disjoint, and their lengths were checked.
        unsafe { backend.find_unique_ids(ids, unique_ids, SegmentTable { address, id_count }) }
    };
    with_contiguous_typed(outputs, inputs, InPlace::Unsupported, backend.stream(), find_unique)
}

/// Applies `operation` to `rows`, with the `segments` from [`find_unique_ids`].
pub fn apply_to_segments(
    operation: SegmentOperation,
    rows: &View,
    segments: &View,
    output: &View,
    stream: Option<Stream>,
) -> Result<()> {
    let len = segments.element_count();
    ensure!(
        len >= 2 && len.is_multiple_of(2) && len / 2 - 1 <= MAX_ID_COUNT,
        "`segments` has {len} elements; expected 2 * n + 2 for n ids, with n below 2^31"
    );
    let id_count = len / 2 - 1;
    let width = get_row_width(rows, id_count)?;
    ensure_element_count(output, "output", rows.element_count())?;
    let backend = Backend::select(stream)?;
    let (outputs, inputs) = ([(output, F32)], [(rows, F32), (segments, I32)]);
    let apply = |[output]: [usize; 1], [input, address]: [usize; 2]| {
        let (table, rows) =
            (SegmentTable { address, id_count }, SegmentRows { input, output, width });
        // SAFETY: the arrays are contiguous and disjoint, and their lengths were checked.
        unsafe { backend.apply_to_segments(operation, table, rows) }
    };
    with_contiguous_typed(outputs, inputs, InPlace::Unsupported, backend.stream(), apply)
}

/// Writes the unique ids, and the sum of the rows of each.
pub fn reduce_slices(
    ids: &View,
    rows: &View,
    unique_ids: &View,
    sums: &View,
    stream: Option<Stream>,
) -> Result<()> {
    let outputs = [(unique_ids, I32), (sums, F32)];
    reduce_by_id(outputs, [(ids, I32), (rows, F32)], &[SegmentOperation::Sum], stream)
}

/// [`reduce_slices`], which also writes the first of the `lookups` of each id.
pub fn reduce_slices_with_lookups(
    [ids, rows, lookups]: [&View; 3],
    [unique_ids, sums, unique_lookups]: [&View; 3],
    stream: Option<Stream>,
) -> Result<()> {
    let outputs = [(unique_ids, I32), (sums, F32), (unique_lookups, F32)];
    let operations = [SegmentOperation::Sum, SegmentOperation::SelectFirst];
    reduce_by_id(outputs, [(ids, I32), (rows, F32), (lookups, F32)], &operations, stream)
}

/// `table[id] += scale * sum` on a GPU, with the sum of the `rows` of each of the int32 `ids` as in
/// [`reduce_slices`]. Skips an id that is out of range.
pub fn add_to_table(
    table: &View,
    ids: &View,
    rows: &View,
    scale: f32,
    stream: Option<Stream>,
) -> Result<()> {
    let ([row_count, width], id_count) = (get_table_shape(table, ids, rows)?, count_ids(ids)?);
    let cuda = CudaStream::from_stream(stream)?;
    let add = |[output]: [usize; 1], [ids, input]: [usize; 2]| {
        let rows = SegmentRows { input, output, width };
        // SAFETY: the arrays are contiguous and disjoint, and their shapes were checked.
        unsafe { cuda::indexed_slices::add_to_table(ids, id_count, rows, row_count, scale, cuda) }
    };
    let inputs = [(ids, I32), (rows, F32)];
    with_contiguous_typed([(table, F32)], inputs, InPlace::Unsupported, stream, add)
}

/// The first input and output are ids. Each other pair has one of `operations`.
fn reduce_by_id<const N: usize>(
    outputs: [(&View, DType); N],
    inputs: [(&View, DType); N],
    operations: &[SegmentOperation],
    stream: Option<Stream>,
) -> Result<()> {
    let id_count = count_ids(inputs[0].0)?;
    ensure_element_count(outputs[0].0, "unique_ids", id_count)?;
    let mut widths = [1; N];
    for index in 1..N {
        let (rows, output) = (inputs[index].0, outputs[index].0);
        widths[index] = get_row_width(rows, id_count)?;
        ensure_element_count(output, "output", rows.element_count())?;
    }
    let backend = Backend::select(stream)?;
    let segments = Scratch::new(backend.stream(), SegmentTable::get_len(id_count) * I32.size())?;
    let table = SegmentTable { address: segments.span().address(), id_count };
    let reduce = |outputs: [usize; N], inputs: [usize; N]| {
        // SAFETY: the arrays are contiguous and disjoint, and their lengths were checked.
        unsafe { backend.find_unique_ids(inputs[0], outputs[0], table) }?;
        (1..N).zip(operations).try_for_each(|(i, &operation)| {
            let rows = SegmentRows { input: inputs[i], output: outputs[i], width: widths[i] };
            // SAFETY: the arrays are contiguous and disjoint, and their lengths were checked.
            unsafe { backend.apply_to_segments(operation, table, rows) }
        })
    };
    with_contiguous_typed(outputs, inputs, InPlace::Unsupported, backend.stream(), reduce)
}

/// A CUDA stream, or `None` for the CPU.
#[derive(Clone, Copy)]
struct Backend(Option<CudaStream>);

impl Backend {
    fn select(stream: Option<Stream>) -> Result<Self> {
        CudaStream::from_stream_or_synchronize(stream).map(Self)
    }

    fn stream(self) -> Option<Stream> {
        self.0.map(|cuda| cuda.stream)
    }

    /// # Safety
    /// The addresses are of disjoint, contiguous arrays of this backend for `table.id_count` ids.
    unsafe fn find_unique_ids(
        self,
        ids: usize,
        unique_ids: usize,
        table: SegmentTable,
    ) -> Result<()> {
        // SAFETY: both backends require what the caller guarantees.
        unsafe {
            match self.0 {
                Some(cuda) => cuda::indexed_slices::find_unique_ids(ids, unique_ids, table, cuda)?,
                None => cpu::indexed_slices::find_unique_ids(ids, unique_ids, table),
            }
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Self::find_unique_ids`].
    unsafe fn apply_to_segments(
        self,
        operation: SegmentOperation,
        table: SegmentTable,
        rows: SegmentRows,
    ) -> Result<()> {
        // SAFETY: both backends require what the caller guarantees.
        unsafe {
            match self.0 {
                _ if table.id_count * rows.width == 0 => Ok(()),
                Some(cuda) => cuda::indexed_slices::apply_to_segments(operation, table, rows, cuda),
                None => cpu::indexed_slices::apply_to_segments(operation, table, rows),
            }
        }
    }
}

fn count_ids(ids: &View) -> Result<usize> {
    let id_count = ids.element_count();
    ensure!(id_count <= MAX_ID_COUNT, "`ids` has {id_count} elements; the limit is 2^31 - 1");
    Ok(id_count)
}

/// A row is the last axis, or one element if that axis was dropped.
fn get_row_width(rows: &View, id_count: usize) -> Result<usize> {
    let (count, (_, width)) = (rows.element_count(), split_last_axis(rows));
    let width = if count == id_count { 1 } else { width };
    ensure!(
        id_count.checked_mul(width) == Some(count),
        "`rows` has shape {:?}; expected one row for each of {id_count} ids",
        rows.shape()
    );
    Ok(width)
}

fn ensure_element_count(view: &View, name: &str, expected: usize) -> Result<()> {
    let shape = view.shape();
    ensure!(
        view.element_count() == expected,
        "`{name}` has shape {shape:?}; expected {expected} elements"
    );
    Ok(())
}
