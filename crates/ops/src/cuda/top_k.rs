//! The first `k` entries of each row in sorted order: a radix selection, then a sort of those.

use hetu_core::Result;
use hetu_core::device::kernel::KernelSource;

use super::launch::BLOCK_SIZE;
use super::sort::{
    MAX_TILE_SIZE, MAX_WARP_SORT_LEN, RowChunks, SortInput, SortOutput, TileEntries, Workspace,
    create_config, select_tile_kernel, sort_kernel_source, sort_rows,
};
use super::stream::CudaStream;

static KERNELS: KernelSource = sort_kernel_source!("top_k.cu");

const DIGIT_ENTRY: &str = "find_threshold_digit<256>";
const SELECT_ENTRIES: TileEntries =
    ["select_keys<512>", "select_keys<1024>", "select_keys<2048>", "select_keys<4096>"];

/// The positions of a key's 11-bit digits.
const DIGIT_SHIFTS: [u32; 3] = [21, 10, 0];
/// The size of `RowSelection`.
const ROW_SELECTION_BYTES: usize = 16 + (4 << 11) + 8;
/// Up to this many keys, sorting whole tiles takes less time than a second launch.
const MAX_SORTED_KEY_COUNT: usize = 1 << 16;

#[repr(C)]
#[derive(Clone, Copy)]
struct SelectArgs {
    input: SortInput,
    chunks: RowChunks,
    selections: usize,
    tile_status: usize,
    selected_values: usize,
    selected_indices: usize,
    k: u32,
    shift: u32,
}

/// Gives the result of [`sort_rows`], in less time if `output.len` is small.
///
/// # Safety
/// As for [`sort_rows`].
pub unsafe fn find_top_k(input: SortInput, output: SortOutput, cuda: CudaStream) -> Result<()> {
    let (row_count, len, k) = (input.row_count, input.len as usize, output.len);
    let is_small = len <= MAX_TILE_SIZE && row_count * len <= MAX_SORTED_KEY_COUNT;
    if len <= MAX_WARP_SORT_LEN || is_small || k > len / 2 {
        // SAFETY: the requirements are the same.
        return unsafe { sort_rows(input, output, cuda) };
    }
    let (tiles, is_long) = (RowChunks::for_tiles(&input), len > MAX_TILE_SIZE);
    let (tile_count, selected_bytes) = (tiles.get_block_count(&input), row_count * k * 4);
    let sizes = match is_long {
        true => [row_count * ROW_SELECTION_BYTES, tile_count * size_of::<u64>()],
        false => [0, 0],
    };
    let workspace = Workspace::new([sizes[0], sizes[1], selected_bytes, selected_bytes], 2, cuda)?;
    let [selections, tile_status, selected_values, selected_indices] = workspace.addresses;
    let args = SelectArgs {
        input,
        chunks: tiles,
        selections: if is_long { selections } else { 0 },
        tile_status,
        selected_values,
        selected_indices,
        k: k as u32,
        shift: 0,
    };
    if is_long {
        let chunks = RowChunks::for_histograms(&input);
        let config = create_config(chunks.get_block_count(&input), BLOCK_SIZE);
        for shift in DIGIT_SHIFTS {
            let args = SelectArgs { chunks, shift, ..args };
            // SAFETY: the input has the size in `args`, and each row has its `RowSelection`.
            unsafe { KERNELS.launch(DIGIT_ENTRY, cuda.stream, config, &args) }?;
        }
    }
    let (entry, config) = select_tile_kernel(&SELECT_ENTRIES, len, tile_count);
    let selected = SortInput::new(selected_values, row_count, k, input.order);
    // SAFETY: the kernel writes `k` values and indices for each row, which the sort then reads.
    unsafe {
        KERNELS.launch(entry, cuda.stream, config, &args)?;
        sort_rows(SortInput { indices: selected_indices, ..selected }, output, cuda)
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn kernels_compile() {
    KERNELS.assert_compiles([&SELECT_ENTRIES[..], &[DIGIT_ENTRY]].concat());
}
