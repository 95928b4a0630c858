//! Reads, assigns and adds to the rows of a table.
//!
//! Ids are float32 or int32. An int32 id out of range is padding; a float32 one is an error.
//! Repeated ids are summed in a fixed order, so that replicas compute the same bits.

use hetu_core::Result;
use hetu_core::device::Stream;
use hetu_core::memory::DType;

use crate::cuda::CudaStream;
use crate::cuda::elementwise_ops::IDENTITY;
use crate::params::IndexAddParams;
use crate::tensor::operands::validate_operands;
use crate::tensor::shape::{get_table_shape, split_last_axis};
use crate::tensor::{Contiguous, Temporary, View, fill_f32};
use crate::{cpu, cuda, indexed_slices};

/// `rows[r] = table[ids[r]]`, or zeros for padding. The table has any dtype.
pub fn gather_rows(table: &View, ids: &View, rows: &View, stream: Option<Stream>) -> Result<()> {
    match CudaStream::from_stream_or_synchronize(stream)? {
        Some(cuda) => IDENTITY.gather_rows(rows, ids, table, cuda),
        None => cpu::embedding::gather_rows(table, ids, rows),
    }
}

/// `table[ids[r]] = rows[r]`. The table has any dtype. No id in range may repeat.
pub fn assign_rows(table: &View, ids: &View, rows: &View, stream: Option<Stream>) -> Result<()> {
    match CudaStream::from_stream_or_synchronize(stream)? {
        Some(cuda) => IDENTITY.scatter_rows([table], ids, rows, [], cuda),
        None => cpu::embedding::assign_rows(table, ids, rows),
    }
}

/// [`assign_rows`] after [`with_merged_rows`].
pub fn assign_merged_rows(
    table: &View,
    ids: &View,
    rows: &View,
    stream: Option<Stream>,
) -> Result<()> {
    with_merged_rows(table, ids, rows, CudaStream::from_stream(stream)?, |ids, rows| {
        assign_rows(table, ids, rows, stream)
    })
}

/// Calls `body` with each int32 id once, beside the sum of its rows, and then padding. Float32 ids
/// pass unchanged, because the versions of Hetu that use them have already merged them.
pub(crate) fn with_merged_rows(
    table: &View,
    ids: &View,
    rows: &View,
    cuda: CudaStream,
    body: impl FnOnce(&View, &View) -> Result<()>,
) -> Result<()> {
    let [_, width] = get_table_shape(table, ids, rows)?;
    if ids.dtype() != DType::I32 || rows.element_count() == 0 {
        return body(ids, rows);
    }
    let unique_ids = Temporary::new(DType::I32, &[ids.element_count()], cuda.stream)?;
    let sums = Temporary::new(DType::F32, &[ids.element_count(), width], cuda.stream)?;
    indexed_slices::reduce_slices(ids, rows, unique_ids.view(), sums.view(), Some(cuda.stream))?;
    body(unique_ids.view(), sums.view())
}

pub fn encode_one_hot(ids: &View, output: &View, stream: Option<Stream>) -> Result<()> {
    cuda::elementwise::encode_one_hot(ids, output, CudaStream::from_stream(stream)?)
}

/// `table[ids[r]] += scale * rows[r]` in each of `tables`. Ids may repeat.
pub fn add_to_tables(
    tables: &[&View],
    ids: &View,
    rows: &View,
    scale: f32,
    stream: Option<Stream>,
) -> Result<()> {
    with_disjoint_inputs(tables, ids, rows, stream, |ids, rows| {
        tables.iter().try_for_each(|table| add_scaled_rows(rows, scale, ids, table, stream))
    })
}

/// The gradient of [`gather_rows`].
pub fn run_backward(drows: &View, ids: &View, dtable: &View, stream: Option<Stream>) -> Result<()> {
    dtable.ensure_writable()?;
    with_disjoint_inputs(&[dtable], ids, drows, stream, |ids, drows| {
        fill_f32(dtable, 0.0, stream)?;
        add_rows(drows, ids, dtable, stream)
    })
}

/// `table[ids[r]] += rows[r]`, where a row is the last axis of `table`. Ids may repeat.
pub fn add_rows(rows: &View, ids: &View, table: &View, stream: Option<Stream>) -> Result<()> {
    add_scaled_rows(rows, 1.0, ids, table, stream)
}

fn add_scaled_rows(
    rows: &View,
    scale: f32,
    ids: &View,
    table: &View,
    stream: Option<Stream>,
) -> Result<()> {
    validate_operands(&[table], &[rows])?;
    cpu::embedding::ensure_id_dtype(ids)?;
    let id_dtype = ids.dtype();
    let (count, id_count, (_, width)) =
        (rows.element_count(), ids.element_count(), split_last_axis(table));
    ensure!(
        id_count.checked_mul(width) == Some(count),
        "{count} values are not {id_count} rows of {width} elements, one row for each id"
    );
    if count == 0 {
        return Ok(());
    }
    let (table_row_count, device) = (table.element_count() / width, table.location().cuda_device());
    let rows = Contiguous::for_input(rows, stream, device.is_some() && rows.overlaps(table))?;
    let ids = Contiguous::for_input(ids, stream, device.is_some() && ids.overlaps(table))?;
    let table = Contiguous::for_update(table, stream)?;
    if device.is_some() && id_count > cuda::index_add::MAX_ID_COUNT {
        let matrix = table.to_view().slice_as_matrix(0, [table_row_count, width])?;
        let rows = rows.to_view().slice_as_matrix(0, [id_count, width])?;
        sort_and_add_rows(&rows, scale, &ids.to_view(), &matrix, CudaStream::from_stream(stream)?)?;
        drop(matrix);
        return table.write_back();
    }
    let params = IndexAddParams {
        table: table.address(),
        rows: rows.address(),
        ids: ids.address(),
        id_count,
        width,
        table_row_count,
        scale,
    };
    for address in [params.table, params.rows, params.ids] {
        ensure!(
            address.is_multiple_of(align_of::<f32>()),
            "the data pointer {address:#x} is not aligned to 4 bytes"
        );
    }
    // SAFETY: the arrays are aligned and contiguous, with the sizes in `params`. The allocators do
    // not reuse their memory before the stream's queued work has ended.
    unsafe {
        match (stream, device) {
            (None, _) => cpu::index_add::add_rows(&params, id_dtype),
            (Some(stream), None) => {
                stream.queue_host_task(move || cpu::index_add::add_rows(&params, id_dtype))
            }
            (Some(_), Some(_)) => {
                cuda::index_add::add_rows(&params, id_dtype, CudaStream::from_stream(stream)?)
            }
        }
    }?;
    table.write_back()
}

fn sort_and_add_rows(
    rows: &View,
    scale: f32,
    ids: &View,
    table: &View,
    cuda: CudaStream,
) -> Result<()> {
    let convert_ids = || cuda::index_add::convert_ids(ids, table.shape()[0], cuda);
    let converted_ids = (ids.dtype() == DType::F32).then(convert_ids).transpose()?;
    let ids = converted_ids.as_ref().map_or(ids, Temporary::view);
    indexed_slices::add_to_table(table, ids, rows, scale, Some(cuda.stream))
}

/// Validates the shapes, and calls `body` with contiguous ids and rows that overlap no table.
fn with_disjoint_inputs(
    tables: &[&View],
    ids: &View,
    rows: &View,
    stream: Option<Stream>,
    body: impl FnOnce(&View, &View) -> Result<()>,
) -> Result<()> {
    tables.iter().try_for_each(|table| get_table_shape(table, ids, rows).map(drop))?;
    let overlaps_table = |view: &View| tables.iter().any(|table| table.overlaps(view));
    let ids = Contiguous::for_input(ids, stream, overlaps_table(ids))?;
    let rows = Contiguous::for_input(rows, stream, overlaps_table(rows))?;
    body(&ids.to_view(), &rows.to_view())
}
