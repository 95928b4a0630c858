//! Turns NCCL's sum into an average. `ncclAvg` multiplies each input by a rounded `1 / n`, which
//! differs from the sum divided once.

use hetu_control::CollectiveArgs;
use hetu_core::Result;
use hetu_core::device::kernel::{KernelSource, LaunchConfig};
use hetu_core::device::{Gpu, Stream};
use hetu_core::memory::{DType, Span};
use hetu_core::reduce::ReduceOp;

static KERNELS: KernelSource = KernelSource::new("average.cu", include_str!("average.cu"));

/// Mirrors the struct in average.cu.
#[repr(C)]
struct DivideArgs {
    address: usize,
    element_count: usize,
    divisor: usize,
}

/// The compute dtype and the stream, if `args` is an average with an output on this rank.
#[inline]
fn get_division_params(args: &CollectiveArgs) -> Option<(DType, Stream)> {
    let reduction =
        args.descriptor.reduction().filter(|reduction| reduction.op() == ReduceOp::Avg)?;
    Some((reduction.compute_dtype(), args.stream.filter(|_| !args.output.is_empty())?))
}

fn get_kernel_name(dtype: DType) -> &'static str {
    if dtype == DType::F32 { "divide<float>" } else { "divide<double>" }
}

pub fn load_all_kernels(gpu: Gpu) -> Result<()> {
    let Some(device) = gpu.cuda_device() else { return Ok(()) };
    [DType::F32, DType::F64]
        .into_iter()
        .try_for_each(|dtype| KERNELS.load(get_kernel_name(dtype), device))
}

/// Call it before queueing the sum: loading a kernel waits for the kernels that are running.
#[inline]
pub fn load_kernel(args: &CollectiveArgs) -> Result<()> {
    let Some((dtype, stream)) = get_division_params(args) else { return Ok(()) };
    stream.gpu().cuda_device().map_or(Ok(()), |device| KERNELS.load(get_kernel_name(dtype), device))
}

/// Queues the division of `args.output` by `rank_count`, if `args` is an average of f32 or f64.
#[inline]
pub fn divide_output(args: &CollectiveArgs, rank_count: usize) -> Result<()> {
    let Some((dtype, stream)) = get_division_params(args) else { return Ok(()) };
    let output = args.output;
    if stream.gpu().cuda_device().is_none() {
        // SAFETY: a span's memory stays valid until the work queued on it has completed.
        let output = unsafe { output.extend_lifetime() };
        return stream.queue_host_task(move || {
            divide_on_host(output, dtype, rank_count);
            Ok(())
        });
    }
    let element_count = output.len() / dtype.size();
    let divide_args = DivideArgs { address: output.address(), element_count, divisor: rank_count };
    let launch_config = LaunchConfig::for_items(output.len().div_ceil(16));
    // SAFETY: `DivideArgs` mirrors the kernel's struct, and `output` has `element_count` elements.
    unsafe { KERNELS.launch(get_kernel_name(dtype), stream, launch_config, &divide_args) }
}

fn divide_on_host(sums: Span, dtype: DType, divisor: usize) {
    for offset in (0..sums.len()).step_by(dtype.size()) {
        let element = sums.slice(offset, dtype.size());
        match dtype {
            DType::F32 => element.write(&[element.read::<f32>(0) / divisor as f32]),
            _ => element.write(&[element.read::<f64>(0) / divisor as f64]),
        }
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn kernels_compile() {
    KERNELS.assert_compiles([DType::F32, DType::F64].map(get_kernel_name));
}
