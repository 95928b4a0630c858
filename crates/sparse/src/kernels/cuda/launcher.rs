//! The CUDA source, its kernels' entry names, and their launch geometry.

use hetu_core::Result;
use hetu_core::device::Stream;
use hetu_core::device::kernel::{KernelSource, LaunchConfig};
use hetu_core::memory::DType;

use super::args::*;
use crate::context::ExecutionContext;
use crate::entries::KeyLayout;

static SOURCE: KernelSource = KernelSource::new(
    "sparse.cu",
    constcat::concat!(
        hetu_primitives::SOURCE,
        include_str!("common.cu"),
        include_str!("keys.cu"),
        include_str!("merge.cu"),
        include_str!("reduce.cu"),
        include_str!("matmul.cu")
    ),
);

// These match common.cu.
const BLOCK_SIZE: u32 = 256;
pub const ITEMS_PER_THREAD: usize = 8;
pub const TILE_SIZE: usize = BLOCK_SIZE as usize * ITEMS_PER_THREAD;

/// The block size of `sort_tiles`.
pub const SORT_BLOCK: [u32; 3] = [512, 1, 1];
/// The block size of `scan_counts`.
pub const MAX_BLOCK: [u32; 3] = [1024, 1, 1];

/// Returns a launch with one block per tile, and at least one block.
pub fn get_tile_config(item_count: usize) -> LaunchConfig {
    let block_count = item_count.div_ceil(TILE_SIZE).max(1) as u32;
    LaunchConfig { blocks: [block_count, 1, 1], threads: [BLOCK_SIZE, 1, 1], shared_bytes: 0 }
}

/// Associates an argument struct with the kernel that takes it.
pub trait KernelArgs {
    const KERNEL_NAME: &str;
    /// Whether the kernel's first template parameter is the key type.
    const HAS_KEY_TYPE: bool;

    /// `dtype` is the index or value type, for a kernel that has such a template parameter.
    fn format_entry_name(key_size: usize, dtype: Option<DType>) -> String {
        let (name, key_bits) = (Self::KERNEL_NAME, key_size * 8);
        match (Self::HAS_KEY_TYPE, dtype) {
            (true, Some(dtype)) => format!("{name}<u{key_bits}, {dtype}>"),
            (true, None) => format!("{name}<u{key_bits}>"),
            (false, Some(dtype)) => format!("{name}<{dtype}>"),
            (false, None) => name.into(),
        }
    }
}

macro_rules! impl_kernel_args {
    (has_key_type = $has_key_type:literal; $($args:ty => $name:literal,)*) => {$(
        impl KernelArgs for $args {
            const KERNEL_NAME: &str = $name;
            const HAS_KEY_TYPE: bool = $has_key_type;
        }
    )*};
}

impl_kernel_args! {
    has_key_type = true;
    EncodeKeysArgs => "encode_keys",
    SampleKeysArgs => "sample_keys",
    FindLowerBoundsArgs => "find_lower_bounds",
    DecodeEntriesArgs => "decode_entries",
    SortTilesArgs => "sort_tiles",
    MergePass => "partition_tiles",
    MergePairsArgs => "merge_pairs",
    MergeReduceScalarsArgs => "merge_reduce_scalars",
    FindSegmentsArgs => "find_segments",
    Factors => "count_products",
    ExpandProductsArgs => "expand_products",
}

impl_kernel_args! {
    has_key_type = false;
    ReduceRowsArgs => "reduce_rows",
    ScanCountsArgs => "scan_counts",
}

#[derive(Clone, Copy)]
pub struct KernelLauncher<'a> {
    pub context: ExecutionContext<'a>,
    pub stream: Stream,
    pub key_layout: KeyLayout,
}

impl KernelLauncher<'_> {
    /// Enqueues the kernel that takes `args`. See [`KernelArgs::format_entry_name`] for `dtype`.
    pub fn launch_kernel<A: KernelArgs>(
        &self,
        dtype: Option<DType>,
        config: LaunchConfig,
        args: &A,
    ) -> Result<()> {
        let entry_name = A::format_entry_name(self.key_layout.key_size, dtype);
        // SAFETY: `A` has the layout of the kernel's parameter. The `cuda` module fills it with
        // spans of the stated lengths, which are not reused before the kernel has completed.
        unsafe { SOURCE.launch(&entry_name, self.stream, config, args) }
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn kernels_compile() {
    use DType::{C128, F32, F64, I32, I64};
    let mut entry_names = vec![ScanCountsArgs::format_entry_name(0, None)];
    for (key_size, index_dtype, value_dtype) in [(4, F32, F32), (8, I32, F64), (16, I64, C128)] {
        entry_names.extend([
            EncodeKeysArgs::format_entry_name(key_size, Some(index_dtype)),
            SampleKeysArgs::format_entry_name(key_size, None),
            FindLowerBoundsArgs::format_entry_name(key_size, None),
            DecodeEntriesArgs::format_entry_name(key_size, None),
            SortTilesArgs::format_entry_name(key_size, None),
            MergePass::format_entry_name(key_size, None),
            MergePairsArgs::format_entry_name(key_size, None),
            MergeReduceScalarsArgs::format_entry_name(key_size, Some(value_dtype)),
            FindSegmentsArgs::format_entry_name(key_size, None),
            ReduceRowsArgs::format_entry_name(key_size, Some(value_dtype)),
            Factors::format_entry_name(key_size, None),
            ExpandProductsArgs::format_entry_name(key_size, Some(value_dtype)),
        ]);
    }
    SOURCE.assert_compiles(entry_names);
}
