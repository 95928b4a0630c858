//! Applies a formula to arrays of one shape.

use hetu_core::Result;
use hetu_core::device::Stream;
use smallvec::SmallVec;

use super::op::{
    Access, ElementwiseArgs, ElementwiseOp, Formula, MAX_OPERANDS, get_vector_len,
    is_vector_aligned,
};
use crate::cuda::divisor::Divisor;
use crate::cuda::stream::CudaStream;
use crate::tensor::operands::ensure_disjoint;
use crate::tensor::shape::ensure_shape;
use crate::tensor::{Temporary, View};

const MAX_AXES: usize = 8;

#[repr(C)]
#[derive(Default)]
struct StridedArgs {
    base: ElementwiseArgs,
    axis_count: u32,
    /// A bit for each operand whose innermost stride is 0.
    broadcast_mask: u32,
    axes: [Axis; MAX_AXES],
}

#[repr(C)]
#[derive(Default)]
struct Axis {
    len: Divisor,
    strides: [isize; MAX_OPERANDS],
}

impl<const O: usize, const I: usize, const C: usize> ElementwiseOp<O, I, C> {
    /// The arrays have one shape and any strides. An input may overlap an output in any way.
    #[inline]
    pub fn apply(
        self,
        outputs: [&View; O],
        inputs: [&View; I],
        constants: [f32; C],
        stream: Option<Stream>,
    ) -> Result<()> {
        let stream = CudaStream::from_stream(stream)?.stream;
        let mut operands = [outputs[0]; MAX_OPERANDS];
        operands[..O].copy_from_slice(&outputs);
        operands[O..O + I].copy_from_slice(&inputs);
        launch_formula(self.formula, &operands[..O + I], O, self.create_args(constants), stream)
    }
}

/// Launches the contiguous or the strided kernel. `operands` starts with the outputs.
fn launch_formula(
    formula: &Formula,
    operands: &[&View],
    output_count: usize,
    base: ElementwiseArgs,
    stream: Stream,
) -> Result<()> {
    let (outputs, inputs) = operands.split_at(output_count);
    let (shape, count) = (outputs[0].shape(), outputs[0].element_count());
    operands[1..].iter().try_for_each(|view| ensure_shape(view, shape))?;
    let instance = formula.select_instance(operands)?;
    ensure_disjoint(outputs)?;
    if count == 0 {
        return Ok(());
    }
    let has_conflict = |input: &&View| {
        outputs.iter().any(|output| output.overlaps(input) && !input.has_same_elements(output))
    };
    if let Some(index) = inputs.iter().position(has_conflict) {
        let input_copy = Temporary::from_copy(inputs[index], stream)?;
        let mut operands = operands.to_vec();
        operands[output_count + index] = input_copy.view();
        return launch_formula(formula, &operands, output_count, base, stream);
    }
    let (base, vector_len) = (base.with_operands(operands, count), get_vector_len(operands));
    if operands.iter().all(|view| is_vector_aligned(view, vector_len) && view.is_contiguous()) {
        let config = Access::for_contiguous(operands).configure_launch(count);
        // SAFETY: each operand has `count` contiguous elements of its dtype, aligned for vectors.
        return unsafe { formula.source.launch(instance.contiguous, stream, config, &base) };
    }
    outputs.iter().try_for_each(|output| output.ensure_writable())?;
    let (args, access) = StridedArgs::plan_axes(base, operands)?;
    let config = access.configure_launch(count);
    let entry = instance.strided[access.get_entry_index()];
    // SAFETY: the axes address only the operands' elements, as vectors only where aligned.
    unsafe { formula.source.launch(entry, stream, config, &args) }
}

impl StridedArgs {
    /// Merges the axes that are contiguous with each other in every operand.
    fn plan_axes(base: ElementwiseArgs, operands: &[&View]) -> Result<(Self, Access)> {
        let mut axes = SmallVec::<[(usize, [isize; MAX_OPERANDS]); MAX_AXES]>::new();
        for (operand, view) in operands.iter().enumerate() {
            let view_axes = view.get_axes().into_iter().rev().filter(|&(len, _)| len != 1);
            for (index, (len, stride)) in view_axes.enumerate() {
                if operand == 0 {
                    axes.push((len, [0; MAX_OPERANDS]));
                }
                let (_, strides) = &mut axes[index];
                strides[operand] = stride;
            }
        }
        axes.dedup_by(|(outer_len, outer_strides), (inner_len, inner_strides)| {
            let can_merge =
                inner_strides.map(|stride| stride * *inner_len as isize) == *outer_strides;
            if can_merge {
                *inner_len *= *outer_len;
            }
            can_merge
        });
        let axis_count = axes.len();
        ensure!(
            axis_count <= MAX_AXES,
            "the strided arrays have {axis_count} axes that cannot be merged; \
             the maximum is {MAX_AXES}"
        );
        let vector_len = get_vector_len(operands);
        let is_vectorized =
            axes.split_first().is_some_and(|(&(len, inner_strides), outer_axes)| {
                let has_aligned_vectors = |operand: usize| {
                    inner_strides[operand] == 1
                        && is_vector_aligned(operands[operand], vector_len)
                        && outer_axes.iter().all(|(_, strides)| {
                            strides[operand].unsigned_abs().is_multiple_of(vector_len)
                        })
                };
                (outer_axes.is_empty() || len.is_multiple_of(vector_len))
                    && (0..operands.len())
                        .all(|operand| inner_strides[operand] == 0 || has_aligned_vectors(operand))
            });
        let (width, inner_strides) = axes.first().copied().unwrap_or((1, [0; MAX_OPERANDS]));
        let access = Access::for_rows(operands, width, is_vectorized);
        let mut args = Self { base, axis_count: axis_count as u32, ..Self::default() };
        let len = Divisor::new(width / access.item_count);
        args.axes[0] = Axis { len, strides: inner_strides };
        for (axis, (len, strides)) in args.axes.iter_mut().zip(axes).skip(1) {
            *axis = Axis { len: Divisor::new(len), strides };
        }
        args.broadcast_mask = (0..MAX_OPERANDS)
            .map(|operand| u32::from(args.axes[0].strides[operand] == 0) << operand)
            .sum();
        Ok((args, access))
    }
}
