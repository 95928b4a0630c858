//! Stable sorts of the rows of a matrix, and the definitions that top-k and unique share with them.

use hetu_core::Result;
use hetu_core::device::kernel::{KernelSource, LaunchConfig};
use hetu_core::memory::DType;

use super::stream::CudaStream;
use crate::tensor::{Temporary, fill_bytes};

/// `kernel_source!` with the shared primitives and sort_keys.cu.
macro_rules! sort_kernel_source {
    ($name:literal) => {
        hetu_core::device::kernel::KernelSource::new(
            $name,
            constcat::concat!(
                hetu_primitives::SOURCE,
                include_str!("../dependent_launch.cu"),
                include_str!("common.cu"),
                include_str!("sort_keys.cu"),
                include_str!($name)
            ),
        )
        .with_dependent_launch()
    };
}
pub(super) use sort_kernel_source;

pub(super) static KERNELS: KernelSource = sort_kernel_source!("sort.cu");

const WARP_ENTRY: &str = "sort_in_warp<128>";
const BLOCK_ENTRIES: TileEntries =
    ["sort_in_block<512>", "sort_in_block<1024>", "sort_in_block<2048>", "sort_in_block<4096>"];
const COUNT_ENTRY: &str = "count_digits<256>";
const SCATTER_ENTRY: &str = "scatter_by_digit<4096>";

const WARP_SORT_BLOCK_SIZE: usize = 128;
const NETWORK_ITEMS: usize = 8;
pub const MAX_WARP_SORT_LEN: usize = 32 * NETWORK_ITEMS;
const MIN_TILE_SIZE: usize = 512;
/// The longest row that one block holds.
pub const MAX_TILE_SIZE: usize = 4096;
const DIGIT_COUNT: usize = 256;
const PASS_COUNT: usize = 4;
/// Enough blocks to fill a large GPU. More would only merge more histograms.
const TARGET_CHUNK_COUNT: usize = 2048;

/// A kernel for each power of two from [`MIN_TILE_SIZE`] to [`MAX_TILE_SIZE`].
pub type TileEntries = [&'static str; 4];

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct KeyOrder {
    is_float: u32,
    inversion_mask: u32,
}

impl KeyOrder {
    pub const ASCENDING_INT: Self = Self { is_float: 0, inversion_mask: 0 };

    pub fn for_floats(is_descending: bool) -> Self {
        Self { is_float: 1, inversion_mask: if is_descending { u32::MAX } else { 0 } }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct SortInput {
    pub values: usize,
    pub indices: usize,
    pub groups: usize,
    pub bad_index_flag: usize,
    pub row_count: usize,
    pub row_stride: u32,
    pub len: u32,
    pub order: KeyOrder,
}

impl SortInput {
    /// For a contiguous matrix whose rows have fewer than 2^31 elements.
    pub fn new(values: usize, row_count: usize, len: usize, order: KeyOrder) -> Self {
        let len = len as u32;
        Self { values, row_count, row_stride: len, len, order, ..Self::default() }
    }
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct SortOutput {
    pub values: usize,
    pub indices: usize,
    pub len: usize,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct RowChunks {
    count: u32,
    len: u32,
}

impl RowChunks {
    pub fn for_tiles(input: &SortInput) -> Self {
        Self::new(input, 1)
    }

    pub fn for_histograms(input: &SortInput) -> Self {
        let tiles = Self::for_tiles(input);
        let tile_count = tiles.get_block_count(input).div_ceil(TARGET_CHUNK_COUNT);
        Self::new(input, tile_count.min(tiles.count as usize))
    }

    fn new(input: &SortInput, tiles_per_chunk: usize) -> Self {
        let len = (tiles_per_chunk * MAX_TILE_SIZE) as u32;
        Self { count: input.len.div_ceil(len), len }
    }

    pub fn get_block_count(self, input: &SortInput) -> usize {
        input.row_count * self.count as usize
    }
}

#[repr(C)]
#[derive(Clone, Copy)]
struct SortArgs {
    input: SortInput,
    output: SortOutput,
}

#[repr(C)]
struct CountDigitsArgs {
    input: SortInput,
    chunks: RowChunks,
    histograms: usize,
}

#[repr(C)]
struct ScatterByDigitArgs {
    sort: SortArgs,
    tiles: RowChunks,
    histograms: usize,
    statuses: usize,
    source: usize,
    destination: usize,
    pass: u32,
}

pub fn create_config(block_count: usize, block_size: usize) -> LaunchConfig {
    let blocks = [u32::try_from(block_count).unwrap_or(u32::MAX), 1, 1];
    LaunchConfig { blocks, threads: [block_size as u32, 1, 1], shared_bytes: 0 }
}

/// Returns the kernel whose tile best fits rows of `len` keys, and its launch configuration.
pub fn select_tile_kernel(
    entries: &TileEntries,
    len: usize,
    block_count: usize,
) -> (&'static str, LaunchConfig) {
    let tile_size = len.next_power_of_two().clamp(MIN_TILE_SIZE, MAX_TILE_SIZE);
    let entry = entries[(tile_size / MIN_TILE_SIZE).ilog2() as usize];
    (entry, create_config(block_count, (tile_size / 8).max(128)))
}

/// One allocation of several arrays, each aligned to 8 bytes.
pub struct Workspace<const N: usize> {
    pub addresses: [usize; N],
    _memory: Temporary,
}

impl<const N: usize> Workspace<N> {
    /// `sizes` are in bytes. The first `zeroed_count` arrays are cleared.
    pub fn new(sizes: [usize; N], zeroed_count: usize, cuda: CudaStream) -> Result<Self> {
        let get_word_offset =
            |index: usize| sizes[..index].iter().map(|size| size.div_ceil(8) * 2).sum();
        let memory = Temporary::new(DType::I32, &[get_word_offset(N)], cuda.stream)?;
        let zeroed = memory.view().slice_axis(0, 0, get_word_offset(zeroed_count))?;
        if zeroed.element_count() > 0 {
            fill_bytes(&zeroed, &[0; 4], Some(cuda.stream))?;
        }
        let addresses = std::array::from_fn(|index| zeroed.address() + 4 * get_word_offset(index));
        drop(zeroed);
        Ok(Self { addresses, _memory: memory })
    }
}

/// # Safety
/// `input` and `output` describe disjoint device arrays that are not empty, and `output.len` is at
/// most `input.len`.
pub unsafe fn sort_rows(input: SortInput, output: SortOutput, cuda: CudaStream) -> Result<()> {
    let (args, len) = (SortArgs { input, output }, input.len as usize);
    let (entry, config) = if len <= MAX_WARP_SORT_LEN {
        let lane_count = len.div_ceil(NETWORK_ITEMS).next_power_of_two();
        let block_count = (input.row_count * lane_count).div_ceil(WARP_SORT_BLOCK_SIZE);
        (WARP_ENTRY, create_config(block_count, WARP_SORT_BLOCK_SIZE))
    } else if len <= MAX_TILE_SIZE {
        select_tile_kernel(&BLOCK_ENTRIES, len, input.row_count)
    } else {
        // SAFETY: the requirements are the same.
        return unsafe { sort_long_rows(args, cuda) };
    };
    // SAFETY: the arrays have the sizes in `args`, and the kernel holds a whole row.
    unsafe { KERNELS.launch(entry, cuda.stream, config, &args) }
}

/// # Safety
/// As for [`sort_rows`].
unsafe fn sort_long_rows(sort: SortArgs, cuda: CudaStream) -> Result<()> {
    let input = sort.input;
    let (tiles, chunks) = (RowChunks::for_tiles(&input), RowChunks::for_histograms(&input));
    let tile_count = tiles.get_block_count(&input);
    let counter_bytes = DIGIT_COUNT * size_of::<u32>();
    let entry_bytes = input.row_count * input.len as usize * size_of::<[u32; 2]>();
    let sizes = [input.row_count, tile_count].map(|count| count * PASS_COUNT * counter_bytes);
    let workspace = Workspace::new([sizes[0], sizes[1], entry_bytes, entry_bytes], 2, cuda)?;
    let [histograms, statuses, buffers @ ..] = workspace.addresses;

    let args = CountDigitsArgs { input, chunks, histograms };
    let config = create_config(chunks.get_block_count(&input), DIGIT_COUNT);
    // SAFETY: the input has the size in `args`, and each row has its histograms.
    unsafe { KERNELS.launch(COUNT_ENTRY, cuda.stream, config, &args) }?;
    (0..PASS_COUNT).try_for_each(|pass| {
        let args = ScatterByDigitArgs {
            sort,
            tiles,
            histograms,
            statuses: statuses + pass * tile_count * counter_bytes,
            source: buffers[(pass + 1) % 2],
            destination: buffers[pass % 2],
            pass: pass as u32,
        };
        let config = create_config(tile_count, DIGIT_COUNT);
        // SAFETY: each buffer holds all entries, and each tile has its cleared statuses.
        unsafe { KERNELS.launch(SCATTER_ENTRY, cuda.stream, config, &args) }
    })
}

#[test]
#[ignore = "needs NVRTC"]
fn kernels_compile() {
    KERNELS
        .assert_compiles([&BLOCK_ENTRIES[..], &[WARP_ENTRY, COUNT_ENTRY, SCATTER_ENTRY]].concat());
}
