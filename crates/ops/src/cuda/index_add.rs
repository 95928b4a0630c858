//! Adds rows to a table in one launch, for few ids, and converts float32 ids for the sort.

use hetu_core::Result;
use hetu_core::device::kernel::{KernelSource, LaunchConfig};
use hetu_core::memory::DType;

use super::launch::{BLOCK_SIZE, are_vector_aligned};
use super::stream::CudaStream;
use crate::params::IndexAddParams;
use crate::tensor::operands::{InPlace, with_contiguous_typed};
use crate::tensor::{Temporary, View};

static KERNELS: KernelSource = kernel_source!("index_add.cu");

/// Indexed by whether the kernel is vectorized.
const ENTRIES: [&str; 2] = ["index_add<1>", "index_add<4>"];
const CONVERT_IDS_ENTRY: &str = "convert_ids";

/// The limit of [`add_rows`], which compares each id with all others.
pub const MAX_ID_COUNT: usize = 1024;

#[repr(C)]
struct IndexAddArgs {
    table: usize,
    rows: usize,
    ids: usize,
    /// 0 for int32 ids.
    bad_index_flag: usize,
    id_count: u32,
    width: usize,
    table_row_count: usize,
    scale: f32,
}

#[repr(C)]
struct ConvertIdsArgs {
    output: usize,
    ids: usize,
    bad_index_flag: usize,
    id_count: usize,
    table_row_count: usize,
}

/// Skips an id that is out of range, and sets the bad-index flag if the ids are float32.
///
/// # Safety
/// The addresses in `params` are of aligned, contiguous, non-empty device arrays of the sizes that
/// it states.
pub unsafe fn add_rows(params: &IndexAddParams, id_dtype: DType, cuda: CudaStream) -> Result<()> {
    let &IndexAddParams { table, rows, ids, id_count, width, table_row_count, scale } = params;
    assert!(id_count <= MAX_ID_COUNT);
    let is_vectorized = width.is_multiple_of(4) && are_vector_aligned(&[table, rows]);
    let (width, id_count) = (if is_vectorized { width / 4 } else { width }, id_count as u32);
    let bad_index_flag = if id_dtype == DType::F32 { cuda.get_bad_index_flag()? } else { 0 };
    let args =
        IndexAddArgs { table, rows, ids, bad_index_flag, id_count, width, table_row_count, scale };
    let block_size = width.next_multiple_of(32).min(BLOCK_SIZE);
    let config = LaunchConfig {
        blocks: [width.div_ceil(block_size) as u32, id_count, 1],
        threads: [block_size as u32, 1, 1],
        shared_bytes: 0,
    };
    // SAFETY: the arrays have the sizes in `args`, and the kernel checks each id.
    unsafe { KERNELS.launch(ENTRIES[usize::from(is_vectorized)], cuda.stream, config, &args) }
}

/// Converts float32 ids to int32. One out of range becomes -1, and sets the bad-index flag.
pub fn convert_ids(ids: &View, table_row_count: usize, cuda: CudaStream) -> Result<Temporary> {
    ensure!(
        table_row_count <= 1 << 31,
        "the table has {table_row_count} rows; the maximum for more than {MAX_ID_COUNT} ids is 2^31"
    );
    let converted = Temporary::new(DType::I32, ids.shape(), cuda.stream)?;
    let (id_count, bad_index_flag) = (ids.element_count(), cuda.get_bad_index_flag()?);
    let (outputs, inputs) = ([(converted.view(), DType::I32)], [(ids, DType::F32)]);
    let launch = |[output]: [usize; 1], [ids]: [usize; 1]| {
        let args = ConvertIdsArgs { output, ids, bad_index_flag, id_count, table_row_count };
        let config = LaunchConfig::for_items(id_count);
        // SAFETY: both arrays have `id_count` contiguous elements.
        unsafe { KERNELS.launch(CONVERT_IDS_ENTRY, cuda.stream, config, &args) }
    };
    with_contiguous_typed(outputs, inputs, InPlace::Unsupported, Some(cuda.stream), launch)?;
    Ok(converted)
}

#[test]
#[ignore = "needs NVRTC"]
fn kernels_compile() {
    KERNELS.assert_compiles(ENTRIES.into_iter().chain([CONVERT_IDS_ENTRY]));
}
