//! Gathers and scatters by float32 indices, and the lower triangles of matrices.

use hetu_core::Result;
use hetu_core::device::Stream;

use crate::cuda::CudaStream;
use crate::cuda::gather::{Addressing, Route, RowMap, ScatterMode};
use crate::cuda::triangle::Triangle;
use crate::tensor::shape::{ensure_shape, get_common_ndim, normalize_axis};
use crate::tensor::{Contiguous, Dims, View, fill_f32};

/// Index arrays for the first axis of a table, and optionally for its second.
pub type RowIndices<'a> = (&'a View<'a>, Option<&'a View<'a>>);

/// `rows[r] = table[major[r], minor[r]]`
pub fn gather_rows(
    table: &View,
    indices: RowIndices,
    rows: &View,
    stream: Option<Stream>,
) -> Result<()> {
    with_row_map(table, indices, rows, |map| {
        map.gather_rows(table, rows, CudaStream::from_stream(stream)?)
    })
}

/// The gradient of [`gather_rows`].
pub fn run_gather_rows_backward(
    drows: &View,
    indices: RowIndices,
    dtable: &View,
    stream: Option<Stream>,
) -> Result<()> {
    with_row_map(dtable, indices, drows, |map| {
        map.scatter_rows(drows, dtable, ScatterMode::Sum, CudaStream::from_stream(stream)?)
    })
}

/// `table[major[r], minor[r]] = rows[r]` for increasing `r`. The other rows become zeros.
pub fn scatter_rows(
    rows: &View,
    indices: RowIndices,
    table: &View,
    stream: Option<Stream>,
) -> Result<()> {
    with_row_map(table, indices, rows, |map| {
        map.scatter_rows(rows, table, ScatterMode::Replace, CudaStream::from_stream(stream)?)
    })
}

fn with_row_map(
    table: &View,
    (major, minor): RowIndices,
    rows: &View,
    body: impl FnOnce(RowMap) -> Result<()>,
) -> Result<()> {
    let (shape, indexed_ndim) = (table.shape(), 1 + usize::from(minor.is_some()));
    ensure!(
        shape.len() >= indexed_ndim,
        "the indexed array has shape {shape:?}; expected at least {indexed_ndim} axes"
    );
    let (indexed_shape, row_shape) = shape.split_at(indexed_ndim);
    ensure_shape(minor.unwrap_or(major), major.shape())?;
    ensure_shape(rows, &major.shape().iter().chain(row_shape).copied().collect::<Dims<_>>())?;
    let addressing = Addressing::ByRow {
        major_len: indexed_shape[0],
        minor_len: indexed_shape[1..].iter().product(),
        width: row_shape.iter().product(),
        can_drop: false,
    };
    body(RowMap { routes: &[Route { major, minor, weights: None }], addressing })
}

/// Each element of `y` is that of `x` whose index along `axis` is the element of `indices`.
pub fn gather_elements(
    x: &View,
    indices: &View,
    axis: i32,
    y: &View,
    stream: Option<Stream>,
) -> Result<()> {
    with_element_map(x, indices, axis, y, |map, x| {
        map.gather_rows(x, y, CudaStream::from_stream(stream)?)
    })
}

/// The gradient of [`gather_elements`].
pub fn run_gather_backward(
    dy: &View,
    indices: &View,
    axis: i32,
    dx: &View,
    stream: Option<Stream>,
) -> Result<()> {
    let cuda = CudaStream::from_stream(stream)?;
    let dy = Contiguous::for_input(dy, stream, dy.overlaps(dx))?;
    let indices = Contiguous::for_input(indices, stream, indices.overlaps(dx))?;
    let (dy, indices) = (dy.to_view(), indices.to_view());
    with_element_map(dx, &indices, axis, &dy, |map, indexed_part| {
        if indexed_part.element_count() < dx.element_count() {
            dx.ensure_writable()?;
            fill_f32(dx, 0.0, stream)?;
        }
        map.scatter_rows(&dy, indexed_part, ScatterMode::Sum, cuda)
    })
}

/// Writes `values` to the elements of `target` that [`gather_elements`] would read. Where an index
/// repeats, the last value stays.
pub fn scatter_elements(
    values: &View,
    indices: &View,
    axis: i32,
    target: &View,
    stream: Option<Stream>,
) -> Result<()> {
    with_element_map(target, indices, axis, values, |map, target| {
        map.scatter_rows(values, target, ScatterMode::Update, CudaStream::from_stream(stream)?)
    })
}

/// `body` also receives the part of `table` that `indices` covers along the other axes.
fn with_element_map(
    table: &View,
    indices: &View,
    axis: i32,
    values: &View,
    body: impl FnOnce(RowMap, &View) -> Result<()>,
) -> Result<()> {
    let (ndim, axis) = (get_common_ndim(table, indices)?, normalize_axis(table, axis)?);
    let shape = indices.shape();
    ensure_shape(values, shape)?;
    let mut part = table.clone();
    for other in (0..ndim).filter(|&other| other != axis && shape[other] != table.shape()[other]) {
        ensure!(
            shape[other] < table.shape()[other],
            "`indices` has shape {shape:?}; expected at most {:?}, except along axis {axis}",
            table.shape()
        );
        part = part.slice_axis(other, 0, shape[other])?;
    }
    let addressing = Addressing::AlongAxis {
        outer_len: shape[..axis].iter().product(),
        len: shape[axis],
        major_len: table.shape()[axis],
        inner_len: shape[axis + 1..].iter().product(),
    };
    let routes = &[Route { major: indices, minor: None, weights: None }];
    body(RowMap { routes, addressing }, &part)
}

/// Lists the elements of each square matrix up to `diagonal`, which is positive above the main one.
pub fn pack_triangles(
    matrices: &View,
    diagonal: i32,
    packed: &View,
    stream: Option<Stream>,
) -> Result<()> {
    let cuda = CudaStream::from_stream(stream)?;
    plan_triangle(matrices, diagonal, packed)?.pack_matrices(matrices, packed, cuda)
}

/// The gradient of [`pack_triangles`].
pub fn unpack_triangles(
    packed: &View,
    diagonal: i32,
    matrices: &View,
    stream: Option<Stream>,
) -> Result<()> {
    let cuda = CudaStream::from_stream(stream)?;
    plan_triangle(matrices, diagonal, packed)?.unpack_matrices(packed, matrices, cuda)
}

fn plan_triangle(matrices: &View, diagonal: i32, packed: &View) -> Result<Triangle> {
    let shape = matrices.shape();
    let (batch_shape, &[width, _]) =
        shape.split_last_chunk().filter(|(_, [height, width])| height == width).ok_or_else(
            || error!(Invalid, "the matrices have shape {shape:?}; expected two equal last axes"),
        )?;
    let triangle = Triangle::new(width, diagonal);
    let mut packed_shape = Dims::from_slice(batch_shape);
    packed_shape.push(triangle.get_element_count());
    ensure_shape(packed, &packed_shape)?;
    Ok(triangle)
}
