//! Adds rows to a table on the CPU.

use hetu_core::Result;
use hetu_core::memory::DType;

use super::embedding::{decode_ids, iter_with_prefetch};
use crate::params::IndexAddParams;

/// Skips padding, and writes nothing if a float32 id is out of range.
///
/// # Safety
/// The addresses in `params` are of aligned, contiguous host arrays of the sizes that it states.
pub unsafe fn add_rows(params: &IndexAddParams, id_dtype: DType) -> Result<()> {
    let &IndexAddParams { id_count, width, table_row_count, scale, .. } = params;
    // SAFETY: `params.ids` holds `id_count` aligned 4-byte values.
    let ids = unsafe { std::slice::from_raw_parts(params.ids as *const u32, id_count) };
    let indices = decode_ids(ids, id_dtype, table_row_count)?;
    let (table, rows) = (params.table as *mut f32, params.rows as *const f32);
    for (row, index) in iter_with_prefetch(&indices, &[table.cast_const()], width).enumerate() {
        let Some(index) = index else { continue };
        let (dst_offset, src_offset) = (index * width, row * width);
        for column in 0..width {
            // SAFETY: `index` is below `table_row_count`, and `row` below `id_count`.
            unsafe { *table.add(dst_offset + column) += scale * *rows.add(src_offset + column) };
        }
    }
    Ok(())
}
