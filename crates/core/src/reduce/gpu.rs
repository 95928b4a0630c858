//! Launches the reduction kernel on a CUDA stream.

use super::kernel_selection::{load_unless_blocked, select_entry};
use super::{ReduceOp, Reduction, Scaling};
use crate::Result;
use crate::device::cuda::CudaDevice;
use crate::device::flags::SkipCondition;
use crate::device::kernel::{KernelSource, LaunchConfig};
use crate::device::{Gpu, Stream};
use crate::memory::{DType, Span};

pub(super) static KERNELS: KernelSource = KernelSource::new("reduce.cu", include_str!("reduce.cu"));
/// `Scale` in the kernel's `ReduceOp`.
const SCALE_OP: u32 = ReduceOp::ALL.len() as u32;

/// The maximum number of targets of the kernel, and of sources unless they are evenly spaced.
pub const MAX_KERNEL_BUFFERS: usize = 64;

/// Mirrors the struct in `reduce.cu`.
#[repr(C)]
struct ReduceArgs {
    byte_count: usize,
    source_stride: usize,
    source_count: u32,
    target_count: u32,
    address_bits: usize,
    skip_flag: usize,
    skip_value: u32,
    skip_stride: u32,
    dtype_index: u32,
    op: u32,
    factor: f64,
    sources: [usize; MAX_KERNEL_BUFFERS],
    targets: [usize; MAX_KERNEL_BUFFERS],
}

#[derive(Clone, Copy)]
enum Kernel {
    Copy,
    Reduce(Reduction),
    Scale(Scaling),
}

impl Kernel {
    fn format_entry(self) -> String {
        match self {
            Self::Copy => "copy_to_targets".into(),
            Self::Reduce(reduction) => {
                format!("reduce<{}, {:?}>", reduction.compute_dtype(), reduction.op())
            }
            Self::Scale(scaling) => format!("scale<{}>", scaling.dtype),
        }
    }
}

/// Without a `reduction`, copies the single source. All spans have one length.
pub fn reduce_or_copy(
    reduction: Option<Reduction>,
    sources: &[Span],
    targets: &[Span],
    stream: Stream,
    skip: Option<SkipCondition>,
) -> Result<()> {
    let (first_address, byte_count) = (sources[0].address(), sources[0].len());
    if reduction.is_none() && skip.is_none() {
        for target in targets.iter().filter(|target| target.address() != first_address) {
            // SAFETY: a span's memory stays valid until the work queued on it has completed.
            unsafe { stream.queue_copy(target.address(), first_address, byte_count) }?;
        }
        return Ok(());
    }
    launch_kernel(reduction.map_or(Kernel::Copy, Kernel::Reduce), sources, targets, stream, skip)
}

fn launch_kernel(
    kernel: Kernel,
    sources: &[Span],
    targets: &[Span],
    stream: Stream,
    skip: Option<SkipCondition>,
) -> Result<()> {
    let (first_address, byte_count) = (sources[0].address(), sources[0].len());
    assert!(targets.len() <= MAX_KERNEL_BUFFERS);
    let mut source_stride = 0;
    if sources.len() > MAX_KERNEL_BUFFERS {
        source_stride = sources[1].address() - first_address;
        assert!(
            sources.windows(2).all(|pair| pair[1].address() == pair[0].address() + source_stride)
        );
    }
    let list_addresses = |spans: &[Span]| {
        std::array::from_fn(|index| spans.get(index).map_or(0, |span| span.address()))
    };
    let (skip_flag, skip_value) = skip.map_or((0, 0), |skip| (skip.address(), skip.value()));
    let (dtype, op, factor) = match kernel {
        Kernel::Copy => (DType::U8, 0, 0.0),
        Kernel::Reduce(reduction) => (reduction.compute_dtype(), reduction.op() as u32, 0.0),
        Kernel::Scale(scaling) => (scaling.dtype, SCALE_OP, scaling.factor),
    };
    let args = ReduceArgs {
        byte_count,
        source_stride,
        source_count: sources.len() as u32,
        target_count: targets.len() as u32,
        address_bits: sources.iter().chain(targets).fold(0, |bits, span| bits | span.address()),
        skip_flag,
        skip_value,
        skip_stride: skip.map_or(0, |skip| skip.replica_stride),
        dtype_index: iter_compute_dtypes().take_while(|&other| other != dtype).count() as u32,
        op,
        factor,
        sources: list_addresses(sources),
        targets: list_addresses(targets),
    };
    let entry = match (kernel, stream.gpu().cuda_device()) {
        (Kernel::Copy, _) | (_, None) => kernel.format_entry(),
        (_, Some(device)) => {
            select_entry(kernel.format_entry(), device).unwrap_or_else(format_generic_entry)
        }
    };
    // SAFETY: `ReduceArgs` mirrors the kernel's struct, and each span has `byte_count` bytes.
    unsafe {
        KERNELS.launch(&entry, stream, LaunchConfig::for_items(byte_count.div_ceil(16)), &args)
    }
}

/// Loads the kernel for `reduction`. Call it before queueing a wait for a peer: loading
/// synchronizes the device, so a first launch after that wait would block the host.
pub fn load_reduce_kernel(reduction: Reduction, stream: Option<Stream>) -> Result<()> {
    let device = stream.and_then(|stream| stream.gpu().cuda_device());
    device.map_or(Ok(()), |device| {
        load_unless_blocked(Kernel::Reduce(reduction).format_entry(), device)
    })
}

/// Loads the kernel of [`super::copy_unless`], and the one that runs under a [`super::LoadBlocker`].
pub fn load_generic_kernels(gpu: Gpu) -> Result<()> {
    let Some(device) = gpu.cuda_device() else { return Ok(()) };
    KERNELS.load(&Kernel::Copy.format_entry(), device)?;
    KERNELS.load(&format_generic_entry(), device)
}

/// The spans have one length.
pub fn scale_span(scaling: Scaling, source: Span, target: Span, stream: Stream) -> Result<()> {
    launch_kernel(Kernel::Scale(scaling), &[source], &[target], stream, None)
}

pub fn load_scale_kernel(scaling: Scaling, device: CudaDevice) -> Result<()> {
    load_unless_blocked(Kernel::Scale(scaling).format_entry(), device)
}

fn iter_compute_dtypes() -> impl Iterator<Item = DType> {
    DType::ALL.into_iter().filter(|&dtype| dtype != DType::Bool)
}

fn format_generic_entry() -> String {
    let names: Vec<_> = iter_compute_dtypes().map(|dtype| dtype.to_string()).collect();
    format!("reduce_generic<{}>", names.join(", "))
}

#[test]
#[ignore = "needs NVRTC"]
fn kernels_compile() {
    let ops = || ReduceOp::ALL.into_iter();
    let dtypes = DType::ALL.into_iter();
    let scalings = dtypes.clone().filter_map(|dtype| Scaling::new(dtype, 1.0).ok());
    let reductions =
        dtypes.flat_map(|dtype| ops().filter_map(move |op| Reduction::new(dtype, op).ok()));
    let kernels = reductions.map(Kernel::Reduce).chain(scalings.map(Kernel::Scale));
    let entries = kernels.chain([Kernel::Copy]).map(Kernel::format_entry);
    KERNELS.assert_compiles(std::collections::BTreeSet::from_iter(
        entries.chain([format_generic_entry()]),
    ));
}
