//! Lookups in a table that is stored as a sparse matrix.

use hetu_core::Result;
use hetu_core::device::Stream;

use crate::cuda::CudaStream;
pub use crate::cuda::compression::sparse_lookup::SparseFormat;
use crate::cuda::compression::sparse_lookup::{SparseLookupArgs, gather_rows};
use crate::tensor::View;
use crate::tensor::operands::{InPlace, with_contiguous_and_indices};
use crate::tensor::shape::{ensure_shape, split_last_axis};

pub struct SparseTable<'a> {
    pub format: SparseFormat,
    pub values: &'a View<'a>,
    /// Int32 values, whose meaning depends on `format`.
    pub rows: &'a View<'a>,
    /// The int32 column of each value.
    pub columns: &'a View<'a>,
}

impl SparseTable<'_> {
    /// `y[r] = self[ids[r]]`, where the last axis of `y` gives the width of the table.
    pub fn gather_rows(&self, ids: &View, y: &View, stream: Option<Stream>) -> Result<()> {
        let cuda = CudaStream::from_stream(stream)?;
        let (nnz, id_count) = (self.values.element_count(), ids.element_count());
        let (leading_shape, width) = split_last_axis(y);
        ensure_shape(self.columns, &[nnz])?;
        if self.format == SparseFormat::Coo {
            ensure_shape(self.rows, &[nnz])?;
        }
        ensure!(
            leading_shape.iter().product::<usize>() == id_count,
            "shape {:?} does not have one row for each of {id_count} ids",
            y.shape()
        );
        if y.element_count() == 0 {
            return Ok(());
        }
        let (rows_len, bad_index_flag) = (self.rows.element_count(), cuda.get_bad_index_flag()?);
        with_contiguous_and_indices(
            [y],
            [self.values],
            [self.rows, self.columns, ids],
            InPlace::Unsupported,
            stream,
            |[output], [values], indices| {
                let args = SparseLookupArgs {
                    output,
                    values,
                    indices,
                    bad_index_flag,
                    id_count,
                    width,
                    nnz,
                    rows_len,
                };
                // SAFETY: the arrays are contiguous with the validated sizes, and `y` is disjoint.
                unsafe { gather_rows(self.format, &args, cuda) }
            },
        )
    }
}
