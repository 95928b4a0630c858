//! Unique ids, and the rows that belong to them. No sum uses atomics.

use hetu_core::Result;
use hetu_core::device::MemoryLocation;
use hetu_core::device::kernel::KernelSource;
use hetu_core::memory::DType;

use super::divisor::Divisor;
use super::launch::{BLOCK_SIZE, are_vector_aligned};
use super::sort::{
    KeyOrder, MAX_TILE_SIZE, SortInput, SortOutput, TileEntries, Workspace, create_config,
    select_tile_kernel, sort_kernel_source, sort_rows,
};
use super::stream::CudaStream;
use crate::params::segments::{SegmentOperation, SegmentRows, SegmentTable};
use crate::tensor::{View, fill_bytes};

pub(super) static KERNELS: KernelSource = sort_kernel_source!("indexed_slices.cu");

const UNSORTED_ENTRIES: TileEntries = [
    "find_unique<512, false>",
    "find_unique<1024, false>",
    "find_unique<2048, false>",
    "find_unique<4096, false>",
];
const SORTED_ENTRIES: TileEntries = ["find_unique<4096, true>"; 4];

/// A kernel that takes [`SegmentRowsArgs`].
struct RowKernel {
    /// Indexed by whether the kernel is vectorized.
    entries: [&'static str; 2],
    /// The number of rows for each thread.
    group_size: usize,
}

const SUM_TREE_LEVEL: RowKernel =
    RowKernel { entries: ["sum_tree_level<1>", "sum_tree_level<4>"], group_size: 1 };
const SELECT_FIRST: RowKernel = RowKernel {
    entries: ["reduce_segments<1, 4, SELECT_FIRST>", "reduce_segments<4, 4, SELECT_FIRST>"],
    group_size: 4,
};
const SUM: RowKernel = RowKernel {
    entries: ["reduce_segments<1, 4, SUM>", "reduce_segments<4, 4, SUM>"],
    group_size: 4,
};
const ADD_TO_TABLE: RowKernel = RowKernel {
    entries: ["reduce_segments<1, 4, ADD_TO_TABLE>", "reduce_segments<4, 4, ADD_TO_TABLE>"],
    group_size: 4,
};
const EXPAND: RowKernel =
    RowKernel { entries: ["expand_segments<1, 8>", "expand_segments<4, 8>"], group_size: 8 };

const MAX_LEVEL_COUNT: usize = 6;

#[repr(C)]
struct FindUniqueArgs {
    ids: SortInput,
    unique_ids: usize,
    table: usize,
    tile_status: usize,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct SegmentRowsArgs {
    table: usize,
    unique_ids: usize,
    bad_index_flag: usize,
    levels: [usize; MAX_LEVEL_COUNT],
    output: usize,
    width: Divisor,
    group_count: usize,
    id_count: u32,
    top_level: u32,
    output_row_count: u32,
    scale: f32,
}

/// # Safety
/// The addresses are of disjoint, contiguous device arrays for `table.id_count` ids, which is below
/// 2^31.
pub unsafe fn find_unique_ids(
    ids: usize,
    unique_ids: usize,
    table: SegmentTable,
    cuda: CudaStream,
) -> Result<()> {
    let id_count = table.id_count;
    if id_count == 0 {
        let location = MemoryLocation::Gpu(cuda.stream.gpu());
        // SAFETY: the table of no ids has two elements.
        let table =
            unsafe { View::from_raw_parts(location, table.address, DType::I32, &[2], None) };
        return fill_bytes(&table?, &[0; 4], Some(cuda.stream));
    }
    let ids = SortInput::new(ids, 1, id_count, KeyOrder::ASCENDING_INT);
    let mut args = FindUniqueArgs { ids, unique_ids, table: table.address, tile_status: 0 };
    let tile_count = id_count.div_ceil(MAX_TILE_SIZE);
    let sizes = [tile_count * size_of::<u64>(), id_count * size_of::<i32>()];
    let workspace = (tile_count > 1).then(|| Workspace::new(sizes, 1, cuda)).transpose()?;
    if let Some(workspace) = &workspace {
        [args.tile_status, args.ids.values] = workspace.addresses;
        let positions = table.address + size_of::<i32>();
        let output = SortOutput { values: args.ids.values, indices: positions, len: id_count };
        // SAFETY: the sorted ids and the table's positions each have `id_count` elements.
        unsafe { sort_rows(ids, output, cuda) }?;
    }
    let entries = if workspace.is_some() { &SORTED_ENTRIES } else { &UNSORTED_ENTRIES };
    let (entry, config) = select_tile_kernel(entries, id_count, tile_count);
    // SAFETY: the arrays have the sizes for `id_count` ids, and each tile has its cleared status.
    unsafe { KERNELS.launch(entry, cuda.stream, config, &args) }
}

/// A value out of range in `table` sets the bad-index flag.
///
/// # Safety
/// As for [`find_unique_ids`]. The arrays are not empty.
pub unsafe fn apply_to_segments(
    operation: SegmentOperation,
    table: SegmentTable,
    rows: SegmentRows,
    cuda: CudaStream,
) -> Result<()> {
    let launcher = RowLauncher::new(table, rows, cuda)?;
    // SAFETY: the input and the output have one row for each id.
    unsafe {
        match operation {
            SegmentOperation::SelectFirst => launcher.launch_kernel(&SELECT_FIRST, table.id_count),
            SegmentOperation::Sum => launcher.launch_with_tree(&SUM),
            SegmentOperation::Expand => launcher.launch_kernel(&EXPAND, table.id_count),
        }
    }
}

/// # Safety
/// The addresses are of disjoint, contiguous device arrays: `id_count` ids and input rows, which is
/// below 2^31, and `row_count` output rows.
pub unsafe fn add_to_table(
    ids: usize,
    id_count: usize,
    rows: SegmentRows,
    row_count: usize,
    scale: f32,
    cuda: CudaStream,
) -> Result<()> {
    if id_count * rows.width == 0 {
        return Ok(());
    }
    let sizes = [id_count, SegmentTable::get_len(id_count)].map(|len| len * size_of::<i32>());
    let workspace = Workspace::new(sizes, 0, cuda)?;
    let [unique_ids, address] = workspace.addresses;
    let table = SegmentTable { address, id_count };
    let mut launcher = RowLauncher::new(table, rows, cuda)?;
    // As unsigned numbers, negative ids are at least 2^31.
    let output_row_count = row_count.min(1 << 31) as u32;
    launcher.args = SegmentRowsArgs { unique_ids, output_row_count, scale, ..launcher.args };
    // SAFETY: the workspace has the sizes for `id_count` ids, and the kernel checks each id.
    unsafe {
        find_unique_ids(ids, unique_ids, table, cuda)?;
        launcher.launch_with_tree(&ADD_TO_TABLE)
    }
}

#[derive(Clone, Copy)]
struct RowLauncher {
    args: SegmentRowsArgs,
    table: SegmentTable,
    pack_count: usize,
    is_vectorized: bool,
    cuda: CudaStream,
}

impl RowLauncher {
    fn new(table: SegmentTable, rows: SegmentRows, cuda: CudaStream) -> Result<Self> {
        let SegmentRows { input, output, width } = rows;
        let is_vectorized = width.is_multiple_of(4) && are_vector_aligned(&[input, output]);
        let pack_count = if is_vectorized { width / 4 } else { width };
        let args = SegmentRowsArgs {
            table: table.address,
            bad_index_flag: cuda.get_bad_index_flag()?,
            levels: [input; MAX_LEVEL_COUNT],
            output,
            width: Divisor::new(pack_count),
            id_count: table.id_count as u32,
            output_row_count: table.id_count as u32,
            ..SegmentRowsArgs::default()
        };
        Ok(Self { args, table, pack_count, is_vectorized, cuda })
    }

    /// # Safety
    /// The arrays in `self.args` have the sizes that `kernel` needs for `row_count` rows.
    unsafe fn launch_kernel(self, kernel: &RowKernel, row_count: usize) -> Result<()> {
        let group_count = row_count.div_ceil(kernel.group_size);
        let config =
            create_config((group_count * self.pack_count).div_ceil(BLOCK_SIZE), BLOCK_SIZE);
        let entry = kernel.entries[usize::from(self.is_vectorized)];
        let args = SegmentRowsArgs { group_count, ..self.args };
        // SAFETY: the caller guarantees the sizes, and the kernel clamps the table's values.
        unsafe { KERNELS.launch(entry, self.cuda.stream, config, &args) }
    }

    /// Computes the levels of the tree, and then launches `kernel`.
    ///
    /// # Safety
    /// As for [`Self::launch_kernel`], with one row for each id.
    unsafe fn launch_with_tree(mut self, kernel: &RowKernel) -> Result<()> {
        let (table, top_level) = (self.table, self.table.get_top_level());
        let row_bytes = self.pack_count * if self.is_vectorized { 16 } else { 4 };
        let sizes: [usize; MAX_LEVEL_COUNT - 1] =
            std::array::from_fn(|index| table.get_node_count(index + 1) * row_bytes);
        let workspace = (top_level > 0).then(|| Workspace::new(sizes, 0, self.cuda)).transpose()?;
        if let Some(workspace) = &workspace {
            self.args.levels[1..].copy_from_slice(&workspace.addresses);
        }
        for level in 1..=top_level {
            let args = SegmentRowsArgs { output: self.args.levels[level], ..self.args };
            let node_count = table.get_node_count(level);
            // SAFETY: this level and the one below it have a row for each of their nodes.
            unsafe { Self { args, ..self }.launch_kernel(&SUM_TREE_LEVEL, node_count) }?;
            self.args.top_level = level as u32;
        }
        // SAFETY: the caller guarantees the sizes of the input and the output.
        unsafe { self.launch_kernel(kernel, table.id_count) }
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn kernels_compile() {
    let row_entries = [SUM_TREE_LEVEL, SELECT_FIRST, SUM, ADD_TO_TABLE, EXPAND].map(|k| k.entries);
    KERNELS.assert_compiles(
        [row_entries.as_flattened(), &UNSORTED_ENTRIES, &SORTED_ENTRIES[..1]].concat(),
    );
}
