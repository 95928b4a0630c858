//! Reduces over any axes with any operator. There are no atomics, so the same input gives the same
//! bits in every run.

use hetu_core::Result;
use hetu_core::device::kernel::{KernelSource, LaunchConfig};
use hetu_core::memory::DType;

use super::divisor::Divisor;
use super::label::LabelPolicy;
use super::launch::{BLOCK_SIZE, are_vector_aligned, get_lane_count};
use super::stream::CudaStream;
use crate::tensor::{Dims, Temporary};

pub(super) static KERNELS: KernelSource =
    kernel_source!(shared ["label.cu", "power.cu", "reductions.cu"], "reduce.cu");

const MAX_AXES: usize = 6;
/// Enough blocks to saturate a large GPU several times over.
const TARGET_BLOCK_COUNT: usize = 4096;
/// Splitting the terms needs a second launch, so each thread of the first must keep this many.
const MIN_TERMS_PER_THREAD: usize = 32;

/// Indexed by whether the kernel is vectorized, then by whether the innermost axis is reduced.
type EntryNames = [[&'static str; 2]; 2];

/// An operator of `reductions.cu`.
pub struct Reduction {
    pub(super) entries: EntryNames,
    /// For the passes after the first.
    pub(super) merge_entries: EntryNames,
    pub(super) state_dtype: DType,
    pub output_dtype: DType,
    /// The result for no terms.
    pub empty_result: f32,
}

/// Each operator of `reductions.cu` states which fields it reads.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct ReductionParams {
    pub table: usize,
    pub label_policy: LabelPolicy,
    pub outputs_per_entry: Divisor,
    pub integer: u32,
    pub constant: f32,
}

/// An axis of the input.
#[derive(Clone, Copy)]
pub struct InputAxis {
    pub len: usize,
    pub is_reduced: bool,
}

#[repr(C)]
#[derive(Default)]
struct AxisGroup {
    index_count: usize,
    axis_count: u32,
    axes: [Axis; MAX_AXES],
}

#[repr(C)]
#[derive(Default)]
struct Axis {
    len: Divisor,
    stride: usize,
}

#[repr(C)]
struct ReduceArgs {
    output: usize,
    input: usize,
    kept: AxisGroup,
    reduced: AxisGroup,
    params: ReductionParams,
}

impl Reduction {
    /// # Safety
    /// `input` and `output` are disjoint, contiguous device arrays of float32 and of
    /// `self.output_dtype`. `input` has the shape `axes`, with no length 0, and `output` has the
    /// axes that are not reduced. `params.table` is valid for what the operator reads.
    pub unsafe fn launch(
        &self,
        output: usize,
        input: usize,
        axes: &[InputAxis],
        params: ReductionParams,
        cuda: CudaStream,
    ) -> Result<()> {
        // SAFETY: the first pass has the same requirements.
        unsafe { self.launch_pass(false, output, input, axes, params, cuda) }
    }

    /// # Safety
    /// As for [`Self::launch`], but if `is_merge`, `input` holds the states of an earlier pass.
    unsafe fn launch_pass(
        &self,
        is_merge: bool,
        output: usize,
        input: usize,
        axes: &[InputAxis],
        params: ReductionParams,
        cuda: CudaStream,
    ) -> Result<()> {
        let mut axes: Dims<_> = axes.iter().copied().rev().filter(|axis| axis.len != 1).collect();
        axes.dedup_by(|outer, inner| {
            let can_merge = inner.is_reduced == outer.is_reduced;
            if can_merge {
                inner.len *= outer.len;
            }
            can_merge
        });
        ensure!(
            axes.len() <= 2 * MAX_AXES,
            "the input has {} alternating groups of reduced and kept axes; the maximum is {}",
            axes.len(),
            2 * MAX_AXES
        );
        let output_count =
            axes.iter().filter(|axis| !axis.is_reduced).map(|axis| axis.len).product();
        let inner = axes.first().copied().unwrap_or(InputAxis { len: 1, is_reduced: true });
        // Eight packs of 64-bit states would not fit in the registers.
        let is_vectorized = !(is_merge && self.state_dtype.size() > 4)
            && inner.len.is_multiple_of(4)
            && are_vector_aligned(&[input, if inner.is_reduced { 0 } else { output }]);
        if is_vectorized {
            axes[0].len /= 4;
        }
        let (kept, reduced) = (AxisGroup::new(&axes, false), AxisGroup::new(&axes, true));
        let mut args = ReduceArgs { output, input, kept, reduced, params };
        let config = args.plan_launch(inner.is_reduced);
        let entries = if is_merge { &self.merge_entries } else { &self.entries };
        let entry = entries[usize::from(is_vectorized)][usize::from(inner.is_reduced)];
        let split_count = config.blocks[1] as usize;
        if split_count == 1 {
            // SAFETY: the axes in `args` address exactly the elements of `input` and `output`.
            return unsafe { KERNELS.launch(entry, cuda.stream, config, &args) };
        }
        let states = Temporary::new(self.state_dtype, &[split_count, output_count], cuda.stream)?;
        args.output = states.view().address();
        let state_axes = get_column_axes([split_count, output_count]);
        // SAFETY: `states` has a row of `output_count` states for each split.
        unsafe {
            KERNELS.launch(entry, cuda.stream, config, &args)?;
            self.launch_pass(true, output, args.output, &state_axes, params, cuda)
        }
    }

    #[cfg(test)]
    pub(super) fn assert_compiles(&self) {
        KERNELS.assert_compiles([self.entries, self.merge_entries].concat().concat());
    }
}

/// Returns the axes that reduce each column of a matrix.
pub fn get_column_axes([row_count, width]: [usize; 2]) -> [InputAxis; 2] {
    [InputAxis { len: row_count, is_reduced: true }, InputAxis { len: width, is_reduced: false }]
}

impl ReductionParams {
    pub fn from_constant(constant: f32) -> Self {
        Self { constant, ..Self::default() }
    }
}

impl AxisGroup {
    /// Selects the reduced or the kept axes of `input_axes`, which are innermost first.
    fn new(input_axes: &[InputAxis], is_reduced: bool) -> Self {
        let (mut group, mut stride) = (Self { index_count: 1, ..Self::default() }, 1);
        for axis in input_axes {
            if axis.is_reduced == is_reduced {
                group.axes[group.axis_count as usize] =
                    Axis { len: Divisor::new(axis.len), stride };
                group.index_count *= axis.len;
                group.axis_count += 1;
            }
            stride *= axis.len;
        }
        Self { axis_count: group.axis_count.max(1), ..group }
    }
}

impl ReduceArgs {
    fn plan_launch(&self, is_inner_reduced: bool) -> LaunchConfig {
        let (output_count, term_count) = (self.kept.index_count, self.reduced.index_count);
        // A large input needs long reads and few barriers, and a small one many threads.
        let is_large = output_count * term_count >= 1 << 20;
        let lane_count = if is_inner_reduced {
            let has_many_outputs = is_large && output_count >= TARGET_BLOCK_COUNT;
            get_lane_count(term_count, 8).min(if has_many_outputs { 32 } else { BLOCK_SIZE })
        } else {
            let min_group_count =
                output_count.min(if is_large { 32 } else { 8 }).next_power_of_two();
            term_count.div_ceil(8).next_power_of_two().min(BLOCK_SIZE / min_group_count)
        };
        let group_count = BLOCK_SIZE / lane_count;
        let block_count = output_count.div_ceil(group_count).min(1 << 20);
        let split_count = (TARGET_BLOCK_COUNT / block_count)
            .min(term_count / (lane_count * MIN_TERMS_PER_THREAD))
            .max(1);
        let threads = if is_inner_reduced {
            [lane_count, group_count, 1]
        } else {
            [group_count, lane_count, 1]
        };
        LaunchConfig {
            blocks: [block_count as u32, split_count as u32, 1],
            threads: threads.map(|count| count as u32),
            shared_bytes: 0,
        }
    }
}
