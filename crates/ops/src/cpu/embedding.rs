//! Copies rows from and to a table on the CPU.

use hetu_core::Result;
use hetu_core::memory::DType;
use hetu_core::os::cache::prefetch_items;

use super::with_typed_slices;
use crate::tensor::View;
use crate::tensor::shape::get_table_shape;

pub fn ensure_id_dtype(ids: &View) -> Result<()> {
    let dtype = ids.dtype();
    ensure!(
        matches!(dtype, DType::I32 | DType::F32),
        "the ids have dtype {dtype}; expected i32 or f32"
    );
    Ok(())
}

/// Converts the bits of float32 or int32 ids to row indices. An int32 id outside `0..row_count` is
/// padding, which gives `None`; such a float32 id is an error.
pub fn decode_ids(bits: &[u32], dtype: DType, row_count: usize) -> Result<Vec<Option<usize>>> {
    let decode_id = |&bits: &u32| {
        if dtype == DType::I32 {
            return Ok(usize::try_from(bits as i32).ok().filter(|&index| index < row_count));
        }
        let id = f32::from_bits(bits);
        ensure!(
            id >= 0.0 && (id as usize) < row_count,
            "row index {id} is out of range for {row_count} rows"
        );
        Ok(Some(id as usize))
    };
    bits.iter().map(decode_id).collect()
}

/// [`decode_ids`] for an array.
pub fn read_row_indices(ids: &View, row_count: usize) -> Result<Vec<Option<usize>>> {
    ensure_id_dtype(ids)?;
    let mut indices = Ok(Vec::new());
    with_typed_slices([], [ids], |[], [bits]| indices = decode_ids(bits, ids.dtype(), row_count))?;
    indices
}

/// Yields `indices`, and prefetches the rows of `tables` that later ones select. Otherwise each row
/// of a table that exceeds the CPU's caches would cost the full memory latency.
pub fn iter_with_prefetch<T>(
    indices: &[Option<usize>],
    tables: &[*const T],
    width: usize,
) -> impl Iterator<Item = Option<usize>> {
    const DISTANCE_IN_ROWS: usize = 8;
    // The CPU's own prefetcher fetches the rest of a longer row.
    const MAX_PREFETCH_SIZE: usize = 512;
    let len = width.min(MAX_PREFETCH_SIZE / size_of::<T>());
    indices.iter().enumerate().map(move |(position, &index)| {
        if let Some(&Some(later)) = indices.get(position + DISTANCE_IN_ROWS) {
            let start = later * width;
            tables.iter().for_each(|&table| prefetch_items(table, start..start + len));
        }
        index
    })
}

/// `rows[r] = table[ids[r]]`, or zeros for padding.
pub fn gather_rows(table: &View, ids: &View, rows: &View) -> Result<()> {
    let [row_count, width] = get_table_shape(table, ids, rows)?;
    rows.ensure_dtype(table.dtype())?;
    let (indices, row_size) = (read_row_indices(ids, row_count)?, width * table.element_size());
    with_typed_slices::<u8, 1, 1>([rows], [table], |[rows], [table]| {
        let starts = [table.as_ptr()];
        let indices = iter_with_prefetch(&indices, &starts, row_size);
        for (row, index) in rows.chunks_exact_mut(row_size.max(1)).zip(indices) {
            match index {
                Some(index) => row.copy_from_slice(&table[index * row_size..][..row_size]),
                None => row.fill(0),
            }
        }
    })
}

/// `table[ids[r]] = rows[r]`
pub fn assign_rows(table: &View, ids: &View, rows: &View) -> Result<()> {
    let [row_count, width] = get_table_shape(table, ids, rows)?;
    rows.ensure_dtype(table.dtype())?;
    let (indices, row_size) = (read_row_indices(ids, row_count)?, width * table.element_size());
    with_typed_slices::<u8, 1, 1>([table], [rows], |[table], [rows]| {
        let starts = [table.as_ptr()];
        let indices = iter_with_prefetch(&indices, &starts, row_size);
        for (row, index) in rows.chunks_exact(row_size.max(1)).zip(indices) {
            if let Some(index) = index {
                table[index * row_size..][..row_size].copy_from_slice(row);
            }
        }
    })
}
