//! Kernels that reduce over each row of a matrix: softmax, losses and normalization.

use hetu_core::Result;
use hetu_core::device::Stream;
use hetu_core::device::cuda::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
use hetu_core::device::kernel::{KernelSource, LaunchConfig};

use super::label::LabelPolicy;
use super::launch::{BLOCK_SIZE, get_lane_count};
use super::stream::CudaStream;
use crate::tensor::View;
use crate::tensor::operands::{InPlace, with_contiguous};
use crate::tensor::shape::split_last_axis;

pub(super) static KERNELS: KernelSource = kernel_source!(
    shared["label.cu"],
    "rowwise.cu",
    "rowwise_softmax.cu",
    "rowwise_loss.cu",
    "rowwise_norm.cu"
);

/// How many elements of a row one thread caches in registers. The large cache is for rows that
/// exceed the small one, such as those with a column for each word of a vocabulary.
const SMALL_CACHE: usize = 16;
const LARGE_CACHE: usize = 32;
const MAX_SMALL_CACHE_THREADS: usize = 512;
const MAX_THREADS: usize = 1024;

pub struct RowwiseKernel {
    /// Indexed by [`Cache`], then by the base-2 logarithm of the pack length.
    entries: [[&'static str; 3]; 3],
    has_large_cache: bool,
    max_lane_count: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Cache {
    None,
    Small,
    Large,
}

/// `large_cache` is [`LARGE_CACHE`], or 0 for a kernel that does not use one. Such a kernel may
/// lower `max_lane_count` to 512: several blocks on a multiprocessor hide each other's barriers.
macro_rules! define_rowwise_kernels {
    ($(
        $name:ident = $kernel:literal, large_cache: $large_cache:literal
            $(, max_lane_count: $lanes:literal)?;
    )*) => {
        $(pub const $name: RowwiseKernel = RowwiseKernel {
            entries: [
                define_rowwise_kernels!(@entry_names $kernel, 0),
                define_rowwise_kernels!(@entry_names $kernel, 16),
                define_rowwise_kernels!(@entry_names $kernel, $large_cache),
            ],
            has_large_cache: $large_cache > 0,
            max_lane_count: [$($lanes,)? MAX_THREADS][0],
        };)*

        #[test]
        #[ignore = "needs NVRTC"]
        fn kernels_compile() {
            $(KERNELS.assert_compiles($name.entries.concat());)*
        }
    };
    (@entry_names $kernel:literal, $cache:literal) => {[
        concat!($kernel, "<Row<1, ", $cache, ">>"),
        concat!($kernel, "<Row<2, ", $cache, ">>"),
        concat!($kernel, "<Row<4, ", $cache, ">>"),
    ]};
}

define_rowwise_kernels! {
    SOFTMAX = "softmax", large_cache: 32;
    SOFTMAX_GRADIENT = "softmax_gradient", large_cache: 32;
    LOG_SOFTMAX = "log_softmax", large_cache: 32;
    LOG_SOFTMAX_GRADIENT = "log_softmax_gradient", large_cache: 32;
    SOFTMAX_CROSS_ENTROPY = "softmax_cross_entropy", large_cache: 32;
    SOFTMAX_CROSS_ENTROPY_GRADIENT = "softmax_cross_entropy_gradient", large_cache: 32;
    SPARSE_SOFTMAX_CROSS_ENTROPY =
        "sparse_softmax_cross_entropy", large_cache: 0, max_lane_count: 512;
    SPARSE_SOFTMAX_CROSS_ENTROPY_GRADIENT =
        "sparse_softmax_cross_entropy_gradient", large_cache: 32;
    CROSS_ENTROPY = "cross_entropy", large_cache: 0;
    CROSS_ENTROPY_GRADIENT = "cross_entropy_gradient", large_cache: 0;
    SPARSE_CROSS_ENTROPY = "sparse_cross_entropy", large_cache: 0;
    SPARSE_CROSS_ENTROPY_GRADIENT = "sparse_cross_entropy_gradient", large_cache: 0;
    NEGATIVE_LOG_LIKELIHOOD_GRADIENT = "negative_log_likelihood_gradient", large_cache: 0;
    NORMALIZE = "normalize", large_cache: 0;
    NORMALIZE_GRADIENT = "normalize_gradient", large_cache: 0;
}

#[repr(C)]
#[derive(Default)]
struct RowwiseArgs {
    outputs: [usize; 3],
    inputs: [usize; 5],
    row_count: usize,
    width: usize,
    label_policy: LabelPolicy,
    epsilon: f32,
}

impl RowwiseKernel {
    /// Runs a kernel that has one output and no parameters.
    ///
    /// # Safety
    /// The arrays have the sizes that the kernel accesses for the rows of `inputs[0]`.
    pub unsafe fn run<const I: usize>(
        &self,
        output: &View,
        inputs: [&View; I],
        stream: Option<Stream>,
    ) -> Result<()> {
        let cuda = CudaStream::from_stream(stream)?;
        let (leading_shape, width) = split_last_axis(inputs[0]);
        let matrix_shape = [leading_shape.iter().product(), width];
        with_contiguous([output], inputs, InPlace::Supported, stream, |outputs, inputs| {
            let launch = RowwiseLaunch::new(&outputs, &inputs, matrix_shape, 0.0);
            // SAFETY: the arrays are contiguous with the sizes that the kernel accesses, and each
            // input is disjoint from the output or identical to it.
            unsafe { launch.launch_kernel(self, cuda) }
        })
    }
}

/// Returns how many elements, up to four, one instruction can access in rows at `addresses`.
fn get_pack_len(width: usize, addresses: &[usize]) -> usize {
    let bits =
        addresses.iter().fold(width | 4, |bits, address| bits | (address / size_of::<f32>()));
    1 << bits.trailing_zeros()
}

/// A planned launch. Each group of `lane_count` threads processes one row at a time.
pub struct RowwiseLaunch {
    args: RowwiseArgs,
    pack_len: usize,
    cache: Cache,
    lane_count: usize,
    block_count: usize,
}

impl RowwiseLaunch {
    /// The addresses are in the kernel's order. Omitted trailing ones are null.
    pub fn new(
        outputs: &[usize],
        inputs: &[usize],
        [row_count, width]: [usize; 2],
        epsilon: f32,
    ) -> Self {
        let mut args = RowwiseArgs { row_count, width, epsilon, ..RowwiseArgs::default() };
        args.outputs[..outputs.len()].copy_from_slice(outputs);
        args.inputs[..inputs.len()].copy_from_slice(inputs);
        let pack_len = get_pack_len(width, outputs).min(get_pack_len(width, inputs));
        let lane_count = get_lane_count(width / pack_len, SMALL_CACHE / pack_len);
        let cache = if lane_count <= MAX_SMALL_CACHE_THREADS {
            Cache::Small
        } else if width <= LARGE_CACHE * MAX_THREADS {
            Cache::Large
        } else {
            Cache::None
        };
        let mut launch =
            Self { args, pack_len, cache, lane_count: lane_count.min(MAX_THREADS), block_count: 0 };
        launch.block_count = row_count.div_ceil(launch.get_groups_per_block()).min(1 << 20);
        launch
    }

    /// For a kernel with sparse labels.
    pub fn with_label_policy(mut self, label_policy: LabelPolicy) -> Self {
        self.args.label_policy = label_policy;
        self
    }

    fn get_groups_per_block(&self) -> usize {
        BLOCK_SIZE.div_ceil(self.lane_count)
    }

    /// Uses fewer thread groups, each with several rows, and returns their number.
    pub fn limit_group_count(&mut self) -> usize {
        const TARGET_THREAD_COUNT: usize = 1 << 16;
        let max_block_count = TARGET_THREAD_COUNT / self.lane_count.max(BLOCK_SIZE);
        self.block_count = self.block_count.div_ceil(4).min(max_block_count);
        self.block_count * self.get_groups_per_block()
    }

    /// Sets outputs 1 and 2 to aligned matrices with a row for each thread group.
    pub fn set_partial_sums(&mut self, addresses: [usize; 2]) {
        assert!(get_pack_len(self.args.width, &addresses) >= self.pack_len);
        self.args.outputs[1..].copy_from_slice(&addresses);
    }

    /// # Safety
    /// The addresses are of contiguous float32 device arrays of the sizes that `kernel` accesses.
    /// Each output is disjoint from each input, or identical to it.
    pub unsafe fn launch_kernel(&self, kernel: &RowwiseKernel, cuda: CudaStream) -> Result<()> {
        if self.block_count == 0 {
            return Ok(());
        }
        let mut block_count = self.block_count;
        if self.cache == Cache::Large && kernel.has_large_cache {
            // A block fills a multiprocessor, which would idle between two blocks.
            let limit = cuda.device.get_attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
            block_count = block_count.min(limit as usize);
        }
        let lane_count = self.lane_count.min(kernel.max_lane_count);
        let config = LaunchConfig {
            blocks: [block_count as u32, 1, 1],
            threads: [lane_count as u32, self.get_groups_per_block() as u32, 1],
            shared_bytes: 0,
        };
        let entry = kernel.entries[self.cache as usize][self.pack_len.ilog2() as usize];
        // SAFETY: the arrays have the sizes that `kernel` accesses, and are aligned for its packs.
        unsafe { KERNELS.launch(entry, cuda.stream, config, &self.args) }
    }
}
