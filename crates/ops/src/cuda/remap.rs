//! Copies that pad, crop or roll, and copies whose index mapping is a table in GPU memory.

use hetu_core::Result;
use hetu_core::device::kernel::{KernelSource, LaunchConfig};
use hetu_core::memory::DType;

use super::divisor::Divisor;
use super::stream::CudaStream;
use crate::tensor::operands::{InPlace, with_contiguous, with_contiguous_and_indices};
use crate::tensor::{Dims, View, copy_elements, fill_f32};

pub(super) static KERNELS: KernelSource = kernel_source!("remap.cu");

// Each is indexed by whether the kernel's index has 32 bits.
const NO_TABLE_ENTRIES: [&str; 2] = ["remap<ignore_table, u64>", "remap<ignore_table, unsigned>"];
const ROLL_ENTRIES: [&str; 2] =
    ["remap<ignore_table, u64, true>", "remap<ignore_table, unsigned, true>"];
const SLICE_ENTRIES: [&str; 2] = ["remap<read_starts, u64>", "remap<read_starts, unsigned>"];
const BROADCAST_ENTRIES: [&str; 2] =
    ["remap<read_broadcast_axes, u64>", "remap<read_broadcast_axes, unsigned>"];
const PERMUTE_ENTRIES: [&str; 2] =
    ["remap<read_permutation, u64>", "remap<read_permutation, unsigned>"];

const MAX_AXES: usize = 8;
/// Each block reads the table once, so few blocks amortize that better.
const MAX_BLOCKS: u32 = 8192;

/// Maps output indices to input indices. A table holds one int32 for each axis of the output.
#[derive(Clone, Copy)]
pub enum Mapping<'a> {
    /// The input is placed at `starts` of the output, and the rest is `fill_value`.
    Pad { starts: &'a [usize], fill_value: f32 },
    /// The output is the part of the input at `starts`.
    Crop { starts: &'a [usize] },
    /// As `Crop` for equal shapes, with indices that wrap around. Each start is within its axis.
    Roll { starts: &'a [usize] },
    /// As `Pad` with the value 0; the table holds the starts.
    PadByTable(&'a View<'a>),
    /// As `Crop`; the table holds the starts.
    CropByTable(&'a View<'a>),
    /// The table holds 1 for each axis along which the input is broadcast.
    BroadcastByTable(&'a View<'a>),
    /// The table holds the input axis of each output axis.
    PermuteByTable(&'a View<'a>),
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Axis {
    len: Divisor,
    input_len: usize,
    input_stride: usize,
    shift: isize,
    table_index: u32,
}

#[repr(C)]
#[derive(Default)]
struct RemapArgs {
    output: usize,
    input: usize,
    /// This and `bad_index_flag` are 0 for a mapping without a table, whose kernel uses neither.
    table: usize,
    bad_index_flag: usize,
    count: usize,
    input_count: usize,
    fill_value: f32,
    axis_count: u32,
    axes: [Axis; MAX_AXES],
}

/// Unless `mapping` broadcasts, the arrays have the same number of axes. It moves the bits of any
/// dtype of 4 bytes.
pub fn remap_elements(
    input: &View,
    output: &View,
    mapping: Mapping,
    cuda: CudaStream,
) -> Result<()> {
    let (input, output) = (&*input.view_bits_as(DType::F32)?, &*output.view_bits_as(DType::F32)?);
    let (entries, table, fill_value) = match mapping {
        Mapping::Pad { fill_value, .. } => (NO_TABLE_ENTRIES, None, fill_value),
        Mapping::Crop { .. } => (NO_TABLE_ENTRIES, None, 0.0),
        Mapping::Roll { .. } => (ROLL_ENTRIES, None, 0.0),
        Mapping::PadByTable(table) | Mapping::CropByTable(table) => {
            (SLICE_ENTRIES, Some(table), 0.0)
        }
        Mapping::BroadcastByTable(table) => (BROADCAST_ENTRIES, Some(table), 0.0),
        Mapping::PermuteByTable(table) => (PERMUTE_ENTRIES, Some(table), 0.0),
    };
    let (ndim, stream) = (output.ndim(), Some(cuda.stream));
    let (count, input_count) = (output.element_count(), input.element_count());
    if let Some(len) = table.map(View::element_count) {
        ensure!(len == ndim, "`table` has {len} elements; expected {ndim}, one for each axis");
    }
    if input_count == 0 && matches!(mapping, Mapping::Pad { .. } | Mapping::PadByTable(_)) {
        return fill_f32(output, fill_value, stream);
    }
    if count == 0 {
        return Ok(());
    }
    if ndim == 0 {
        return copy_elements(input, output, stream);
    }
    let axes = mapping.plan_axes(input, output);
    let axis_count = axes.len();
    ensure!(
        axis_count <= MAX_AXES,
        "the arrays have {axis_count} axes that cannot be merged; the maximum is {MAX_AXES}"
    );
    let mut args = RemapArgs {
        count,
        input_count,
        fill_value,
        axis_count: axis_count as u32,
        ..RemapArgs::default()
    };
    args.axes[1] = Axis { len: Divisor::new(1), input_len: 1, ..Axis::default() };
    args.axes[..axis_count].copy_from_slice(&axes);
    let entry = entries[usize::from(count.max(input_count) < 1 << 30)];
    let mut config = LaunchConfig::for_items(count.div_ceil(4));
    config.blocks[0] = config.blocks[0].min(MAX_BLOCKS);
    if table.is_some() {
        args.bad_index_flag = cuda.get_bad_index_flag()?;
    }
    let mut launch = |[output]: [usize; 1], [input]: [usize; 1], [table]: [usize; 1]| {
        (args.output, args.input, args.table) = (output, input, table);
        // SAFETY: the arrays are contiguous and the output is disjoint. The kernel validates the
        // table, and then checks each input index against `input_len`.
        unsafe { KERNELS.launch(entry, cuda.stream, config, &args) }
    };
    let in_place = InPlace::Unsupported;
    match table {
        Some(table) => {
            with_contiguous_and_indices([output], [input], [table], in_place, stream, launch)
        }
        None => with_contiguous([output], [input], in_place, stream, |outputs, inputs| {
            launch(outputs, inputs, [0])
        }),
    }
}

impl Mapping<'_> {
    /// Returns the kernel's axes, innermost first.
    fn plan_axes(self, input: &View, output: &View) -> Dims<Axis> {
        let input_shape =
            if matches!(self, Self::BroadcastByTable(_)) { output.shape() } else { input.shape() };
        let (mut axes, mut input_stride, mut merged_len) = (Dims::new(), 1, 1);
        for (axis, (&len, &input_len)) in output.shape().iter().zip(input_shape).enumerate().rev() {
            let (shift, can_merge) = match self {
                Self::Pad { starts, .. } => (-(starts[axis] as isize), true),
                Self::Crop { starts } => (starts[axis] as isize, true),
                Self::Roll { starts } => (starts[axis] as isize, starts[axis] == 0),
                Self::PadByTable(_) => (-1, true),
                Self::CropByTable(_) => (1, true),
                Self::BroadcastByTable(_) | Self::PermuteByTable(_) => (0, false),
            };
            // An axis that is neither padded nor cropped merges into the next outer one.
            if can_merge && len == input_len && axis > 0 {
                merged_len *= len;
                continue;
            }
            let input_len = input_len * merged_len;
            axes.push(Axis {
                len: Divisor::new(len * merged_len),
                input_len,
                input_stride,
                shift: shift * merged_len as isize,
                table_index: axis as u32,
            });
            (input_stride, merged_len) = (input_stride * input_len, 1);
        }
        axes
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn kernels_compile() {
    let entries =
        [NO_TABLE_ENTRIES, ROLL_ENTRIES, SLICE_ENTRIES, BROADCAST_ENTRIES, PERMUTE_ENTRIES];
    KERNELS.assert_compiles(entries.concat());
}
