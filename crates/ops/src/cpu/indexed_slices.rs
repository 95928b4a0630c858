//! Unique ids, and the rows that belong to them, on the CPU.

use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use hetu_core::Result;

use crate::params::segments::{SegmentOperation, SegmentRows, SegmentTable, TREE_ARITY};

/// # Safety
/// The addresses are of disjoint, aligned, contiguous host arrays for `table.id_count` ids.
pub unsafe fn find_unique_ids(ids: usize, unique_ids: usize, table: SegmentTable) {
    let id_count = table.id_count;
    // SAFETY: the table has this length, and no other array overlaps it.
    let table =
        unsafe { from_raw_parts_mut(table.address as *mut i32, SegmentTable::get_len(id_count)) };
    if id_count == 0 {
        return table.fill(0);
    }
    // SAFETY: both arrays have `id_count` elements, and they are disjoint.
    let (ids, unique_ids) = unsafe {
        (
            from_raw_parts(ids as *const i32, id_count),
            from_raw_parts_mut(unique_ids as *mut i32, id_count),
        )
    };
    let mut entries: Vec<i64> =
        ids.iter().zip(0..).map(|(&id, position)| i64::from(id) << 32 | position).collect();
    entries.sort_unstable();
    let (positions, starts) = table[1..].split_at_mut(id_count);
    let mut segment_count = 0;
    for (index, &entry) in entries.iter().enumerate() {
        let id = (entry >> 32) as i32;
        positions[index] = entry as i32;
        if index == 0 || id != unique_ids[segment_count - 1] {
            (unique_ids[segment_count], starts[segment_count]) = (id, index as i32);
            segment_count += 1;
        }
    }
    unique_ids[segment_count..].fill(-1);
    starts[segment_count..].fill(id_count as i32);
    table[0] = segment_count as i32;
}

/// Writes nothing if the table is invalid.
///
/// # Safety
/// As for [`find_unique_ids`]. The arrays are not empty.
pub unsafe fn apply_to_segments(
    operation: SegmentOperation,
    table: SegmentTable,
    rows: SegmentRows,
) -> Result<()> {
    let (SegmentTable { id_count, .. }, SegmentRows { width, .. }) = (table, rows);
    // SAFETY: the arrays have these lengths, and the output overlaps no input.
    let (values, input, output) = unsafe {
        (
            from_raw_parts(table.address as *const u32, SegmentTable::get_len(id_count)),
            from_raw_parts(rows.input as *const f32, id_count * width),
            from_raw_parts_mut(rows.output as *mut f32, id_count * width),
        )
    };
    let (positions, starts) = split_table(values, id_count)?;
    let sorted_rows = SortedRows { input, positions, width };
    let segments = starts.windows(2).map(|bounds| bounds[0] as usize..bounds[1] as usize);
    if operation == SegmentOperation::Expand {
        for (segment, row) in segments.zip(input.chunks_exact(width)) {
            for &position in &positions[segment] {
                output[position as usize * width..][..width].copy_from_slice(row);
            }
        }
        return Ok(());
    }
    let top_level = table.get_top_level();
    output.fill(0.0);
    for (segment, row) in segments.zip(output.chunks_exact_mut(width)) {
        match operation {
            SegmentOperation::Sum => sorted_rows.add_range(row, 0, top_level, segment),
            _ => row.copy_from_slice(sorted_rows.get_row(segment.start)),
        }
    }
    Ok(())
}

/// Returns the positions, and the bounds of the segments.
fn split_table(table: &[u32], id_count: usize) -> Result<(&[u32], &[u32])> {
    let (segment_count, (positions, starts)) = (table[0] as usize, table[1..].split_at(id_count));
    let is_valid = segment_count <= id_count
        && positions.iter().all(|&position| (position as usize) < id_count)
        && starts[..=segment_count].is_sorted_by(|start, end| start < end)
        && starts[segment_count] as usize <= id_count;
    ensure!(
        is_valid,
        "`segments` is not a table for {id_count} ids: its count, a position or a segment start is \
         out of range"
    );
    Ok((positions, &starts[..=segment_count]))
}

struct SortedRows<'a> {
    input: &'a [f32],
    positions: &'a [u32],
    width: usize,
}

impl SortedRows<'_> {
    fn get_row(&self, index: usize) -> &[f32] {
        &self.input[self.positions[index] as usize * self.width..][..self.width]
    }

    /// Adds the `nodes` of `level` at both ends that have no parent, and then the parents.
    fn add_range(&self, sum: &mut [f32], level: usize, top_level: usize, nodes: Range<usize>) {
        let parents = nodes.start.div_ceil(TREE_ARITY)..nodes.end / TREE_ARITY;
        if level == top_level || parents.is_empty() {
            return self.add_nodes(sum, level, nodes);
        }
        self.add_nodes(sum, level, nodes.start..parents.start * TREE_ARITY);
        self.add_nodes(sum, level, parents.end * TREE_ARITY..nodes.end);
        self.add_range(sum, level + 1, top_level, parents);
    }

    fn add_nodes(&self, sum: &mut [f32], level: usize, nodes: Range<usize>) {
        let mut add_row = |row: &[f32]| sum.iter_mut().zip(row).for_each(|(sum, x)| *sum += x);
        if level == 0 {
            return nodes.for_each(|index| add_row(self.get_row(index)));
        }
        let mut node_sum = vec![0.0; self.width];
        for node in nodes {
            node_sum.fill(0.0);
            self.add_nodes(&mut node_sum, level - 1, node * TREE_ARITY..(node + 1) * TREE_ARITY);
            add_row(&node_sum);
        }
    }
}
